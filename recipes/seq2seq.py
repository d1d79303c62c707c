"""Fine-tune an encoder-decoder, and show what it makes of a few held-out sources.

python recipes/seq2seq.py pairs.jsonl --source question --target answer
"""

from __future__ import annotations

import json

import common
import transformers

import hfpad


def main() -> None:
    parser = common.training_options(
        __doc__, "google-t5/t5-small", "seq2seq", learning_rate=3e-4, epochs=3, max_tokens=2048
    )
    parser.add_argument("--source", default="source", help="the source column")
    parser.add_argument("--target", default="target", help="the target column")
    parser.add_argument("--max-target-length", type=int, default=128)
    args = parser.parse_args()

    tok, splits = common.tokenizer(args), common.train_and_test(args.data)
    task = hfpad.tasks.Seq2Seq(args.source, target=args.target, target_policy=hfpad.Policy(args.max_target_length))
    prepared = tok.prepare(splits, task)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(args.model)
    training = common.training_arguments(args)
    trainer = hfpad.Trainer(
        model, training, train_dataset=prepared["train"], processing_class=tok, max_tokens=args.max_tokens
    )
    trainer.train()
    trainer.save_model()
    samples = hfpad.generate(model, tok, splits["test"][:3][args.source], max_new_tokens=args.max_target_length)
    print(json.dumps({"test_loss": trainer.evaluate(prepared["test"])["eval_loss"], "samples": samples}))


if __name__ == "__main__":
    main()
