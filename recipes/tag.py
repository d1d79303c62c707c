"""Fine-tune a tagger on lists of words and their tags, of any length.

python recipes/tag.py train.jsonl --test test.jsonl
"""

from __future__ import annotations

import json

import common
import transformers

import hfpad


def main() -> None:
    model = "google-bert/bert-base-cased"
    parser = common.training_options(__doc__, model, "tagging", learning_rate=5e-5, epochs=3, max_tokens=1024)
    parser.add_argument("--test", help="a test file or a hub split; by default a tenth of the data is held out")
    parser.add_argument("--words", default="tokens", help="the column of words")
    parser.add_argument("--tags", default="ner_tags", help="the column of tags: names, or a ClassLabel")
    args = parser.parse_args()

    tok, training = common.tokenizer(args), common.training_arguments(args)
    task = hfpad.tasks.TokenClassification(args.words, tags=args.tags)
    prepared = tok.prepare(common.train_and_test(args.data, args.test), task)
    names = hfpad.Record.of(prepared).label_names
    if names is None:
        parser.error("the tags are bare numbers; give them as names")
    model = transformers.AutoModelForTokenClassification.from_pretrained(
        args.model, id2label=dict(enumerate(names)), label2id={name: i for i, name in enumerate(names)}
    )
    trainer = hfpad.Trainer(
        model, training, train_dataset=prepared["train"], processing_class=tok, max_tokens=args.max_tokens
    )
    trainer.train()
    trainer.save_model()

    test = prepared["test"]
    found, gold = (hfpad.decode_tags(test, rows) for rows in (trainer.predict(test).predictions, test["labels"]))
    right = [a == b for tags in zip(found, gold, strict=True) for a, b in zip(*tags, strict=True) if b is not None]
    print(json.dumps({"word_accuracy": sum(right) / len(right)}))


if __name__ == "__main__":
    main()
