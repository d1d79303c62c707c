"""Fine-tune a text classifier with the stock Trainer and length grouping.

python recipes/classify.py banking77_train.csv --test banking77_test.csv --label category
python recipes/classify.py fancyzhx/ag_news
"""

from __future__ import annotations

import argparse
import json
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
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


class CountingTrainer(transformers.Trainer):
    """The stock Trainer, counting the cells of its training batches."""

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
    trainer = CountingTrainer(
        model,
        transformers.TrainingArguments(
            args.out,
            train_sampling_strategy="group_by_length",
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
    seconds = trainer.train().metrics["train_runtime"]
    accuracy = trainer.evaluate(prepared["test"])["eval_accuracy"]
    trainer.save_model()
    print(json.dumps({"accuracy": accuracy, "padding": 1 - trainer.real / trainer.cells, "seconds": seconds}))


if __name__ == "__main__":
    main()
