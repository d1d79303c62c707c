"""Continue every prompt of a file or a hub dataset, in batches. Prints JSON Lines, in the order of the input.

python recipes/generate.py prompts.txt
python recipes/generate.py openai/gsm8k:main --split test --text question --limit 64
"""

from __future__ import annotations

import argparse
import json

import transformers
from sources import CONFIGS, load
from tqdm import tqdm

import hfpad


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a file, or a hub dataset's name")
    parser.add_argument("--split", default="train", help="the split of a hub dataset")
    parser.add_argument("--text", default="text", help="the prompt column")
    parser.add_argument("--limit", type=int, help="use only the first rows")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--config", default=CONFIGS / "generation.yaml", help="the policy")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--max-new-tokens", type=int, default=32)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    prompts = load(args.data, args.split)[: args.limit][args.text]
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    tok = hfpad.PolicyTokenizer.from_pretrained(args.model, hfpad.Policy.from_file(args.config))
    tok.configure(model)

    for start in tqdm(range(0, len(prompts), args.batch_size)):
        texts = prompts[start : start + args.batch_size]
        batch = tok(texts).to(model.device)
        output = model.generate(**batch, max_new_tokens=args.max_new_tokens, do_sample=False)
        continuations = tok.batch_decode(output[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
        for prompt, continuation in zip(texts, continuations, strict=True):
            print(json.dumps({"prompt": prompt, "continuation": continuation}))


if __name__ == "__main__":
    main()
