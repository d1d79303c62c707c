"""A language model's perplexity on texts of any length. Each token, and the EOS after each text, is scored once.

python recipes/perplexity.py documents.jsonl
"""

from __future__ import annotations

import json
import math
import tempfile

import common
import transformers

import hfpad


def main() -> None:
    parser = common.options(__doc__, "distilbert/distilgpt2", "perplexity")
    parser.add_argument("--split", default="test", help="the split of a hub dataset")
    parser.add_argument("--text", default="text", help="the text column")
    parser.add_argument("--max-tokens", type=int, default=2048)
    args = parser.parse_args()

    tok = common.tokenizer(args)
    prepared = tok.prepare(common.load(args.data, args.split), hfpad.tasks.CausalLM(args.text), on_invalid="skip")
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(folder, report_to="none")
        metrics = hfpad.Trainer(model, settings, processing_class=tok, max_tokens=args.max_tokens).evaluate(prepared)
    print(json.dumps({"perplexity": math.exp(metrics["eval_loss"])}))


if __name__ == "__main__":
    main()
