"""Fine-tune a question-answering model, and score it by exact match and F1.

python recipes/answer.py dev.json --train train.json --model distilbert/distilbert-base-cased
python recipes/answer.py rajpurkar/squad        # only evaluates, on the validation split
"""

from __future__ import annotations

import argparse
import json

import datasets
import transformers
from sources import CONFIGS, load

import hfpad


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="the questions to score: SQuAD JSON, another file, or a hub dataset's name")
    parser.add_argument("--train", help="the questions to train on first")
    parser.add_argument("--model", default="distilbert/distilbert-base-cased-distilled-squad")
    parser.add_argument("--config", default=CONFIGS / "qa.yaml", help="the policy")
    parser.add_argument("--out", default="runs/answer")
    parser.add_argument("--epochs", type=float, default=2)
    parser.add_argument("--max-steps", type=int, default=-1)
    parser.add_argument("--max-tokens", type=int, default=4096)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    return parser.parse_args()


def questions(source: str, split: str) -> datasets.Dataset:
    return hfpad.read_squad(source) if source.lower().endswith(".json") else load(source, split)


def main() -> None:
    args = parse_arguments()
    examples = questions(args.data, "validation")
    tok = hfpad.PolicyTokenizer.from_pretrained(args.model, hfpad.Policy.from_file(args.config))
    task = hfpad.tasks.QuestionAnswering(answers="answers")
    trainer = hfpad.Trainer(
        transformers.AutoModelForQuestionAnswering.from_pretrained(args.model),
        transformers.TrainingArguments(
            args.out,
            num_train_epochs=args.epochs,
            max_steps=args.max_steps,
            learning_rate=args.learning_rate,
            save_strategy="no",
            report_to="none",
        ),
        train_dataset=tok.prepare(questions(args.train, "train"), task) if args.train else None,
        processing_class=tok,
        max_tokens=args.max_tokens,
    )
    if args.train:
        trainer.train()
        trainer.save_model()

    prepared = tok.prepare(examples, task)
    may_decline = any(not answers["text"] for answers in examples["answers"])
    logits = trainer.predict(prepared).predictions
    answers = hfpad.decode_answers(prepared, examples, *logits, handle_impossible_answer=may_decline)
    print(json.dumps(hfpad.squad_metrics(answers, examples["answers"])))


if __name__ == "__main__":
    main()
