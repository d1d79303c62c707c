"""Continue every prompt of a file or a hub dataset, in batches. Prints JSON Lines, in the order of the input.

python recipes/generate.py prompts.txt
python recipes/generate.py openai/gsm8k:main --split test --text question --limit 64
"""

from __future__ import annotations

import argparse
import json

import common
import transformers

import hfpad


def parse_arguments() -> argparse.Namespace:
    parser = common.options(__doc__, "distilbert/distilgpt2", "generation")
    parser.add_argument("--split", default="train", help="the split of a hub dataset")
    parser.add_argument("--text", default="text", help="the prompt column")
    parser.add_argument("--limit", type=int, help="use only the first rows")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--max-new-tokens", type=int, default=32)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    prompts = common.load(args.data, args.split)[: args.limit][args.text]
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, device_map="auto")
    options = {"batch_size": args.batch_size, "max_new_tokens": args.max_new_tokens, "do_sample": False}
    continuations = hfpad.generate(model, common.tokenizer(args), prompts, **options)
    for prompt, continuation in zip(prompts, continuations, strict=True):
        print(json.dumps({"prompt": prompt, "continuation": continuation}))


if __name__ == "__main__":
    main()
