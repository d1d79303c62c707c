"""Fine-tune a chat model on what the assistant says.

python recipes/chat.py dialogues.jsonl
"""

from __future__ import annotations

import json

import common
import transformers

import hfpad


def main() -> None:
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    parser = common.training_options(__doc__, model, "chat", learning_rate=5e-5, epochs=1, max_tokens=2048)
    parser.add_argument("--messages", default="messages", help="the column of conversations")
    args = parser.parse_args()

    tok = common.tokenizer(args)
    prepared = tok.prepare(common.train_and_test(args.data), hfpad.tasks.Chat(args.messages), on_invalid="skip")
    trainer = hfpad.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype="float32"),
        common.training_arguments(args),
        train_dataset=prepared["train"],
        processing_class=tok,
        max_tokens=args.max_tokens,
    )
    trainer.train()
    trainer.save_model()
    print(json.dumps({"test_loss": trainer.evaluate(prepared["test"])["eval_loss"]}))


if __name__ == "__main__":
    main()
