"""`keep_empty` leaves out windows that hold no target, in training alone."""

import datasets
import pytest

import hfpad
from hfpad import HfpadError, Ledger, Policy, Windows, tasks
from tests.support import tiny, tok
from tests.training.jobs import arguments

WORDS = [[*map(str, range(first, first + 40)), "Ida", *map(str, range(first + 40, first + 80))] for first in range(20)]
TEXTS = [" ".join(words) for words in WORDS]
DATA = datasets.Dataset.from_list(
    [
        {
            "text": text,
            "spans": [{"start": text.index("Ida"), "end": text.index("Ida") + 3, "label": "PER"}],
            "tokens": words,
            "ner_tags": ["B-PER" if word == "Ida" else "O" for word in words],
            "question": "Who?",
            "context": text,
            "answers": {"text": ["Ida"], "answer_start": [text.index("Ida")]},
        }
        for text, words in zip(TEXTS, WORDS, strict=True)
    ]
)
POLICY = Policy(12, windows=Windows(2))
KINDS = {  # the task, its policy, and whether a row has a target
    "spans": (tasks.Spans, {}, POLICY, lambda row: max(row["labels"]) > 0),
    "tags": (tasks.TokenClassification, {"label_names": ["O", "B-PER"]}, POLICY, lambda row: max(row["labels"]) > 0),
    "answers": (
        tasks.QuestionAnswering,
        {"answers": "answers"},
        Policy.for_qa(14, 2),
        lambda row: row["start_positions"] > 0,
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_seeded_share_is_kept_and_the_rest_counted(kind):
    task, options, policy, has_target = KINDS[kind]
    whole, kept, other = (
        tok("bert", policy).prepare(DATA, task(**options, keep_empty=share, seed=seed))
        for share, seed in [(1, 0), (0.25, 0), (0.25, 1)]
    )
    whole_rows, kept_rows = whole.to_list(), kept.to_list()
    targets = list(filter(has_target, whole_rows))
    assert list(filter(has_target, kept_rows)) == targets
    assert all(row in whole_rows for row in kept_rows)
    assert 0.1 < (len(kept) - len(targets)) / (len(whole) - len(targets)) < 0.4
    assert Ledger.of(kept).windows_left_out == len(whole) - len(kept)
    assert other.to_list() != kept_rows
    stream = tok("bert", policy).prepare(DATA.to_iterable_dataset(), hfpad.Record.of(kept).task)
    assert list(stream) == kept_rows


def test_evaluation_never_loses_a_window(tmp_path):
    model, tokenizer = tiny("bert", "ForTokenClassification", POLICY, num_labels=3)
    splits = tokenizer.prepare(datasets.DatasetDict(train=DATA, validation=DATA), tasks.Spans(keep_empty=0))
    assert (len(splits["train"]), len(splits["validation"])) == (20, len(tokenizer.prepare(DATA, tasks.Spans())))
    with pytest.raises(HfpadError, match="prepared with keep_empty"):
        hfpad.Trainer(model, arguments(tmp_path), eval_dataset=splits["train"], processing_class=tokenizer)


@pytest.mark.parametrize("share", [-0.1, 2, "0.5", True, float("nan")])
def test_keep_empty_is_a_share(share):
    with pytest.raises(HfpadError, match="from 0 to 1"):
        tasks.Spans(keep_empty=share)
