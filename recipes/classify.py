"""Fine-tune a text classifier, in batches of similar lengths.

python recipes/classify.py banking77_train.csv --test banking77_test.csv --label category
python recipes/classify.py fancyzhx/ag_news --max-tokens 2048
"""

from __future__ import annotations

import argparse
import json
from functools import partial

import common
import transformers

import hfpad


def parse_arguments() -> argparse.Namespace:
    model = "sentence-transformers/all-MiniLM-L6-v2"
    parser = common.training_options(__doc__, model, "classification", learning_rate=3e-4, epochs=5, max_tokens=None)
    parser.add_argument("--test", help="a test file or a hub split; by default a tenth of the data is held out")
    parser.add_argument("--text", default="text", help="the text column")
    parser.add_argument("--label", default="label", help="the label column")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--random", action="store_true", help="do not group by length")
    parser.add_argument("--stock", action="store_true", help="use transformers.Trainer, with hfpad's collator")
    args = parser.parse_args()
    if args.max_tokens and (args.stock or args.random):
        parser.error("--max-tokens goes with neither --stock nor --random")
    if args.stock and args.padding_free:
        parser.error("--padding-free needs hfpad's Trainer")
    return args


class StockTrainer(transformers.Trainer):
    """The stock Trainer, counting the padding that hfpad.Trainer would log."""

    real = cells = 0

    def training_step(self, model, inputs, *args, **kwargs):
        self.real += int(inputs["attention_mask"].sum())
        self.cells += inputs["attention_mask"].numel()
        return super().training_step(model, inputs, *args, **kwargs)


def main() -> None:
    args = parse_arguments()
    training = common.training_arguments(
        args,
        train_sampling_strategy="random" if args.random else "group_by_length",
        per_device_train_batch_size=args.batch_size,
        per_device_eval_batch_size=args.batch_size,
    )
    tok, splits = common.tokenizer(args), common.train_and_test(args.data, args.test)
    prepared = tok.prepare(splits, hfpad.tasks.Classification(args.text, label=args.label))
    print(hfpad.Ledger.of(prepared))
    names = hfpad.Record.of(prepared).label_names or [str(i) for i in range(max(prepared["train"]["labels"]) + 1)]

    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        args.model, id2label=dict(enumerate(names)), label2id={name: i for i, name in enumerate(names)}
    )
    tok.configure(model)
    make_trainer = StockTrainer if args.stock else partial(hfpad.Trainer, max_tokens=args.max_tokens)
    trainer = make_trainer(
        model,
        training,
        data_collator=hfpad.Collator(tok),
        train_dataset=prepared["train"],
        compute_metrics=lambda result: {"accuracy": (result.predictions.argmax(-1) == result.label_ids).mean()},
    )
    metrics = trainer.train().metrics
    padding = 1 - trainer.real / trainer.cells if args.stock else metrics["padding_share"]
    accuracy = trainer.evaluate(prepared["test"])["eval_accuracy"]
    trainer.save_model()
    print(json.dumps({"accuracy": accuracy, "padding": padding, "seconds": metrics["train_runtime"]}))


if __name__ == "__main__":
    main()
