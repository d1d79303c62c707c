"""From an export of doccano, Prodigy, Label Studio or spaCy to a saved tagger, and on to the entities in a new text.

python recipes/spans.py export.jsonl --tag report.txt
"""

from __future__ import annotations

import json
from pathlib import Path

import common
from transformers import AutoModelForTokenClassification, AutoTokenizer

import hfpad


def main() -> None:
    model = "google-bert/bert-base-cased"
    parser = common.training_options(__doc__, model, "spans", learning_rate=5e-5, epochs=5, max_tokens=1024)
    parser.add_argument("--test", help="a test file or a hub split; by default a tenth of the data is held out")
    parser.add_argument("--tag", type=Path, help="a UTF-8 text file of any length, to find entities in")
    args = parser.parse_args()
    text = args.tag and args.tag.read_text(encoding="utf-8")

    tok, training = common.tokenizer(args), common.training_arguments(args)
    rows = tok.prepare(common.train_and_test(args.data, args.test), hfpad.tasks.Spans())
    model = AutoModelForTokenClassification.from_pretrained(
        args.model, num_labels=len(hfpad.Record.of(rows).label_names)
    )
    options = {"compute_metrics": "auto", "max_tokens": args.max_tokens}
    trainer = hfpad.Trainer(model, training, train_dataset=rows["train"], processing_class=tok, **options)
    trainer.train()
    trainer.save_model()
    metrics = trainer.evaluate(rows["test"])
    print(json.dumps({name: metrics[f"eval_{name}"] for name in ("precision", "recall", "f1")}))

    if text:  # The folder holds all that serving needs: the labels, the windows and how to read the pieces.
        tagger = AutoModelForTokenClassification.from_pretrained(args.out), AutoTokenizer.from_pretrained(args.out)
        for entity in hfpad.tag(*tagger, text):
            print(json.dumps(entity))


if __name__ == "__main__":
    main()
