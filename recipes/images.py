"""Fine-tune a vision-language model on conversations with images, save it, and let it answer a few held-out ones.

python recipes/images.py pages.jsonl --image-size 512

A row has `messages`, with its images in their parts or in a column `images`. Paths begin in the data's folder.
"""

from __future__ import annotations

import json
from pathlib import Path

import common
import transformers

import hfpad


def main() -> None:
    model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    parser = common.training_options(__doc__, model, "images", learning_rate=2e-5, epochs=1, max_tokens=4096)
    parser.add_argument("--image-size", type=int, help="scale each image's longer side to this; less is faster")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    args = parser.parse_args()

    root = Path(args.data).parent if Path(args.data).is_file() else None
    size = {"size": {"longest_edge": args.image_size}} if args.image_size else {}
    proc = hfpad.PolicyProcessor.from_pretrained(args.model, common.policy(args), media_root=root, **size)
    data = common.train_and_test(args.data)
    prepared = proc.prepare(data, hfpad.tasks.Chat())
    trainer = hfpad.Trainer(
        transformers.AutoModelForImageTextToText.from_pretrained(args.model, dtype="float32"),
        common.training_arguments(args),
        train_dataset=prepared["train"],
        processing_class=proc,
        max_tokens=args.max_tokens,
    )
    trainer.train()
    trainer.save_model()
    print(json.dumps({"test_loss": trainer.evaluate(prepared["test"])["eval_loss"]}))

    saved = transformers.AutoModelForImageTextToText.from_pretrained(args.out).to(trainer.args.device)
    held_out = data["test"][:4]
    answers = hfpad.generate(
        saved,
        hfpad.PolicyProcessor.from_pretrained(args.out, media_root=root),
        [messages[:-1] for messages in held_out["messages"]],
        images=held_out.get("images", held_out.get("image")),
        max_new_tokens=args.max_new_tokens,
    )
    for messages, answer in zip(held_out["messages"], answers, strict=True):
        print(json.dumps({"answer": answer.strip(), "expected": messages[-1]["content"]}))


if __name__ == "__main__":
    main()
