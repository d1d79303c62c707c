"""What the meter counts in each kind of batch, and over which stretch of a run."""

import pytest
import torch

from hfpad.training import meter
from hfpad.training.meter import Meter, countable, size_of

IDS = torch.ones(2, 3, dtype=torch.int64)
FLAT = {"input_ids": IDS.view(1, 6), "position_ids": torch.tensor([[0, 1, 2, 3, 0, 1]])}


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        ({"input_ids": IDS, "attention_mask": torch.tensor([[1, 1, 1], [1, 0, 0]])}, (4, 6)),
        ({"input_ids": IDS, "attention_mask": torch.tensor([[1, 2, 2], [1, 2, 0]])}, (5, 6)),
        (FLAT, (6, 6)),
        ({"input_ids": [[1], [1, 2]]}, (0, 0)),
    ],
    ids=["padded", "numbered mask", "flat", "unknown"],
)
def test_size(batch, size):
    assert size_of(batch, skips_padding=False) == size
    assert size_of(batch, skips_padding=True) == (size[0], size[0])


def test_a_batch_that_is_flat_by_its_positions_alone_is_counted_whole():
    assert countable(FLAT, "non_padding")["attention_mask"].sum() == 6


def test_each_log_covers_its_own_stretch_without_the_pauses(monkeypatch):
    now, logs = [100.0], [{"loss": 1}, {"eval_loss": 1}, {"loss": 1}, {"train_loss": 1}]
    monkeypatch.setattr(meter.time, "perf_counter", lambda: now[0])
    running = Meter()
    for each, tokens in zip(logs, [(8, 10, 4), (0, 0, 0), (12, 30, 0), (0, 0, 0)], strict=True):
        running.add(tokens)
        now[0] += 1
        with running.paused():
            now[0] += 50
        running.write_to(each, shares_prefixes=True)
    assert [list(each.values())[1:] for each in logs] == [[0.2, 8, 0.5], [], [0.6, 6, 1], [0.5, 5, 0.8]]
