"""Fine-tune a question-answering model, and score it by exact match and F1.

python recipes/answer.py dev.json --train train.json --model distilbert/distilbert-base-cased
python recipes/answer.py rajpurkar/squad        # only evaluates, on the validation split
"""

from __future__ import annotations

import argparse
import json

import common
import transformers

import hfpad


def parse_arguments() -> argparse.Namespace:
    model = "distilbert/distilbert-base-cased-distilled-squad"
    parser = common.training_options(__doc__, model, "qa", learning_rate=5e-5, epochs=2, max_tokens=4096)
    parser.add_argument("--train", help="the questions to train on; `data` holds those to score")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    examples = common.load(args.data, "validation")
    tok, training = common.tokenizer(args), common.training_arguments(args)
    task = hfpad.tasks.QuestionAnswering(answers="answers")
    trainer = hfpad.Trainer(
        transformers.AutoModelForQuestionAnswering.from_pretrained(args.model),
        training,
        train_dataset=tok.prepare(common.load(args.train, "train"), task) if args.train else None,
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
