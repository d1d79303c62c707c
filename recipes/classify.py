"""Fine-tune a text classifier, in batches of similar lengths.

python recipes/classify.py banking77_train.csv --test banking77_test.csv --label category
python recipes/classify.py fancyzhx/ag_news --max-tokens 2048
"""

from __future__ import annotations

import argparse
import json
from functools import partial
from pathlib import Path

import datasets
import transformers
from sources import CONFIGS, load

import hfpad


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a file, or a hub dataset's name")
    parser.add_argument("--test", help="a test file or a hub split; by default a tenth of the data is held out")
    parser.add_argument("--text", default="text", help="the text column")
    parser.add_argument("--label", default="label", help="the label column")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--config", default=CONFIGS / "classification.yaml", help="the policy")
    parser.add_argument("--out", default="runs/classify")
    parser.add_argument("--epochs", type=float, default=5)
    parser.add_argument("--max-steps", type=int, default=-1)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--max-tokens", type=int, help="fill batches up to this many tokens, whatever their rows")
    parser.add_argument("--random", action="store_true", help="do not group by length")
    parser.add_argument("--stock", action="store_true", help="use transformers.Trainer, with hfpad's collator")
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.max_tokens and (args.stock or args.random):
        parser.error("--max-tokens goes with neither --stock nor --random")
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
    transformers.set_seed(args.seed)
    if args.test:
        test = load(args.test) if Path(args.data).is_file() else load(args.data, args.test)
        splits = datasets.DatasetDict(train=load(args.data), test=test)
    else:
        splits = load(args.data).train_test_split(0.1, seed=args.seed)

    tok = hfpad.PolicyTokenizer.from_pretrained(args.model, hfpad.Policy.from_file(args.config))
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
        transformers.TrainingArguments(
            args.out,
            train_sampling_strategy="random" if args.random else "group_by_length",
            num_train_epochs=args.epochs,
            max_steps=args.max_steps,
            per_device_train_batch_size=args.batch_size,
            per_device_eval_batch_size=args.batch_size,
            learning_rate=args.learning_rate,
            warmup_steps=0.1,
            seed=args.seed,
            save_strategy="no",
            report_to="none",
        ),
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
