"""What earlier releases pickled opens, and works like the same object made today."""

import pickle
import subprocess
import sys
from functools import cache

import pytest
import torch

import hfpad
from tests.stored import make, make_pickles
from tests.support import ROOT, assert_close, skip_if_old

pytestmark = pytest.mark.filterwarnings("ignore:.* cut, .* dropped:hfpad.errors.HfpadWarning")  # The limit is 10.

FILES = sorted((ROOT / "tests" / "stored").glob("*/pickles/*.pickle"))
IDS = torch.tensor([[5, 6, 7, 8, 9], [9, 8, 7, 0, 0]])


def tokenized(tok):
    return {name: values.tolist() for name, values in tok(make.TEXTS[:3]).items()}


def plain(batch):
    return {name: torch.as_tensor(values).tolist() for name, values in batch.items()}


USES = {
    "batch": lambda batch: (plain(batch), batch.ledger + hfpad.Ledger(tokens_unknown=1), batch.word_ids(1)),
    "flat_batch": lambda batch: (plain(batch), type(batch["input_ids"])),
    "record": lambda record: (record.policy, record.task, record.ledger, record.label_names),
    "chat_task": lambda task: task.to_dict(),
    "report": lambda report: (report.tokens, report.loss, report.packing, report.recommended, report.to_dict()["rows"]),
    "tokenizer": tokenized,
    "watched_tokenizer": tokenized,
    "auto_tokenizer": lambda tok: (dict(tok(make.TEXTS[:3])), tok.policy),
    "collator": lambda collate: plain(collate([{"input_ids": [5, 6]}, {"input_ids": [7, 8, 9]}])),
    "mapper": lambda mapper: mapper({"text": make.TEXTS}, range(len(make.TEXTS))),
    "sampler": lambda sampler: (list(sampler), list(sampler)),
    "loader": lambda loader: [plain(batch) for _ in range(2) for batch in loader],
    "stream": list,
}


@cache
def todays():
    return {name: pickle.dumps(each) for name, each in make_pickles.objects(make.tokenizer, make.TEXTS).items()}


@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parents[1].name}-{file.stem}")
def test_it_works_like_todays(file):
    skip_if_old(file.stem not in ("flat_batch", "record", "chat_task", "report"), "its classes, and NumPy's, differ")
    stored = pickle.loads(file.read_bytes())
    if file.stem in USES:
        assert USES[file.stem](stored) == USES[file.stem](pickle.loads(todays()[file.stem]))
        return
    if file.stem == "encoder":
        together = stored(input_ids=IDS, attention_mask=IDS != 0)[0][IDS != 0]
    else:
        together = stored(input_ids=IDS[IDS != 0][None], position_ids=torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2]]))[0][0]
    hfpad.padding_free(stored, enabled=False)
    assert_close(together, torch.cat([stored(input_ids=row[row != 0][None])[0][0] for row in IDS]))


def test_a_new_process_needs_no_import_first():
    script = "import pickle; print(pickle.loads(b'chfpad.data.packing\\nPacking\\n.').__module__)"
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
        == "hfpad.packing.counts\n"
    )
