"""Documents of several windows each, in the word tokenizer's words, with a model and a task for every kind of label."""

from dataclasses import replace
from functools import cache

import datasets
import numpy as np
from seqeval.metrics.sequence_labeling import get_entities

import hfpad
from hfpad import Policy, Windows, tasks
from tests.training.jobs import arguments, small

TAGS = ["O", "B-A", "I-A", "B-B", "I-B"]
CLASSES = ["calm", "glad", "sad"]
WINDOWS = Policy(12, windows=Windows(4))
KINDS = {  # the head, its number of labels, and the task
    "spans": ("ForTokenClassification", 5, tasks.Spans()),
    "tags": ("ForTokenClassification", 5, tasks.TokenClassification(label_names=TAGS)),
    "classes": ("ForSequenceClassification", 3, tasks.Classification(label="class")),
    "multi_label": ("ForSequenceClassification", 3, tasks.Classification(label="classes")),
    "numbers": ("ForSequenceClassification", 1, tasks.Classification(label="number")),
    "answers": ("ForQuestionAnswering", 2, tasks.QuestionAnswering(answers="answers")),
}


@cache
def documents():
    rng = np.random.default_rng(0)

    def document(size):
        words, tags = [f"t{word}" for word in rng.integers(10, 100, size)], rng.choice(TAGS, size).tolist()
        text, answer = " ".join(words), int(rng.integers(size - 1)) * 4
        return {
            "text": text,
            "tokens": words,
            "ner_tags": tags,
            "spans": [{"start": 4 * a, "end": 4 * b + 3, "label": kind} for kind, a, b in get_entities(tags)],
            "class": CLASSES[size % 3],
            "classes": [name for name in CLASSES if rng.random() < 0.5],
            "number": rng.normal(),
            "question": "t5",
            "context": text,
            "answers": {"text": [text[answer : answer + 7], text[:3]], "answer_start": [answer, 0]},
        }

    return datasets.Dataset.from_list([document(size) for size in (3, 40, 7, 23, 11, 2, 30, 18, 5, 26, 14)])


def trainer_for(kind, folder, policy=WINDOWS, *, max_tokens=None, metrics="auto", **options):
    """A Trainer that has the documents as its training and evaluation set."""
    head, labels, task = KINDS[kind]
    if kind == "answers" and policy.windows:
        policy = replace(policy, truncation=hfpad.Truncation("only_second"))
    model, tokenizer = small("bert", head, policy, num_labels=labels)
    rows, args = tokenizer.prepare(documents(), task), arguments(folder, **options)
    return hfpad.Trainer(model, args, None, rows, rows, tokenizer, compute_metrics=metrics, max_tokens=max_tokens)


def scores_of(trainer, *args):
    """The metrics of an evaluation, less the loss and the timings."""
    left_out = ("loss", "runtime", "second", "time", "epoch", "share")
    return {name: value for name, value in trainer.evaluate(*args).items() if not name.endswith(left_out)}


def all_scores(folder):
    return [scores_of(trainer_for(kind, folder, max_tokens=40)) for kind in KINDS]
