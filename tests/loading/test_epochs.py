"""Each pass over a loader is a new epoch, whoever drives it and however it ends."""

import json
import sys
import types
from itertools import chain, islice

import datasets
import lightning
import pytest
import torch

from hfpad import HfpadError, LengthBatchSampler, make_loader
from tests.support import tok

ROWS = datasets.Dataset.from_dict({"input_ids": [[5 + row] * (1 + row % 3) for row in range(24)]})
either_form = pytest.mark.parametrize(
    "form", [lambda rows: rows, datasets.Dataset.to_iterable_dataset], ids=["stored", "stream"]
)


def rows_in(batch):
    return (batch["input_ids"][:, 0] - 5).tolist()


def loader_of(rows=ROWS, **options):
    return make_loader(rows, tok(), batch_size=4, **options)


def whole_epochs(rows, count, **options):
    loader = loader_of(rows, **options)
    return [list(map(rows_in, loader)) for _ in range(count)]


@either_form
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("calls", [2, 3])
def test_each_iter_is_the_next_epoch(form, ranks, calls):
    expected = whole_epochs(form(ROWS), 3, rank=0, world_size=ranks)
    loader = loader_of(form(ROWS), rank=0, world_size=ranks)
    assert [list(map(rows_in, islice(loader, calls))) for _ in range(3)] == [epoch[:calls] for epoch in expected]
    assert expected[0] != expected[1]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sampler_that_is_read_len_times_moves_on(ranks):
    sampler, whole = (LengthBatchSampler([3] * 24, batch_size=4, world_size=ranks) for _ in range(2))
    assert [list(islice(sampler, len(sampler))) for _ in range(3)] == [list(whole) for _ in range(3)]


@either_form
def test_a_rank_that_looks_at_a_batch_stays_in_step(form):
    loaders = [loader_of(form(ROWS), rank=rank, world_size=2) for rank in range(2)]
    next(iter(loaders[0]))
    assert sorted(row for batch in chain(*loaders) for row in rows_in(batch)) == list(range(24))


@either_form
@pytest.mark.parametrize("stop", [0, 4, 6])
def test_a_state_resumes_and_refuses_another_run(form, stop):
    expected, broken, resumed = whole_epochs(form(ROWS), 3), loader_of(form(ROWS)), loader_of(form(ROWS))
    list(broken)
    seen = list(map(rows_in, islice(broken, stop)))
    state = json.loads(json.dumps(broken.state_dict()))
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state or not stop
    assert [seen + list(map(rows_in, resumed)), list(map(rows_in, resumed))] == expected[1:]
    with pytest.raises(HfpadError, match="seed=0, not 1"):
        loader_of(form(ROWS), seed=1).load_state_dict(state)


def test_a_streams_state_refuses_other_rows_of_the_same_lengths():
    saved = loader_of(ROWS.to_iterable_dataset())
    next(iter(saved))
    other = loader_of(ROWS.select([0, 4, 2, 3, 1, *range(5, 24)]).to_iterable_dataset())
    other.load_state_dict(saved.state_dict())
    with pytest.raises(HfpadError, match="other data"):
        next(iter(other))


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), {}

    def training_step(self, batch):
        self.seen.setdefault(self.current_epoch, []).append(rows_in(batch))
        return self.weight * batch["attention_mask"].sum()

    def predict_step(self, batch):
        return batch.indices, rows_in(batch)

    def predict_dataloader(self):
        return loader_of()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def lightning_trainer(folder, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(default_root_dir=folder, accelerator="cpu", **quiet, **options)


@either_form
@pytest.mark.parametrize("batches", [None, 2])
def test_lightning_fits_and_resumes(form, batches, tmp_path):
    expected = dict(enumerate(epoch[:batches] for epoch in whole_epochs(form(ROWS), 4)))
    first, second = Recorder(), Recorder()
    trainer = lightning_trainer(tmp_path, max_epochs=2, limit_train_batches=batches)
    trainer.fit(first, loader_of(form(ROWS)))
    resumed = lightning_trainer(tmp_path, max_epochs=4, limit_train_batches=batches)
    resumed.fit(second, loader_of(form(ROWS)), ckpt_path=trainer.checkpoint_callback.best_model_path)
    seen = {**first.seen, **second.seen}
    if (
        form(ROWS) is not ROWS and batches is None
    ):  # Lightning begins to read a resumed stream before it sets the epoch.
        assert sorted(chain(*seen.pop(2))) == sorted(chain(*expected.pop(2)))
    assert seen == expected


@pytest.mark.parametrize("rows", [ROWS, ROWS.to_iterable_dataset(), None], ids=["stored", "stream", "from a hook"])
def test_lightning_predicts_every_row(rows, tmp_path):
    outputs = lightning_trainer(tmp_path).predict(Recorder(), None if rows is None else loader_of(rows))
    assert all(indices == found for indices, found in outputs)
    assert sorted(row for indices, _ in outputs for row in indices) == list(range(24))


def test_a_loader_from_before_the_processes_were_started_is_not_taken_for_a_share(monkeypatch):
    early, whole = loader_of(), loader_of(world_size=1)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    whole.sampler.set_epoch(1)
    assert list(map(rows_in, whole)) == whole_epochs(ROWS, 2, world_size=1)[1]
    with pytest.raises(HfpadError, match="before the 2 processes"):
        early.sampler.set_epoch(1)


def test_a_ray_dataset_is_refused_with_a_way_that_works(monkeypatch, tmp_path):
    class Dataset:
        def __iter__(self):
            raise TypeError("`Dataset` objects aren't iterable.")

    monkeypatch.setitem(sys.modules, "ray.data", types.SimpleNamespace(Dataset=Dataset))
    with pytest.raises(HfpadError, match=r"Ray dataset.*write_parquet"):
        loader_of(Dataset())
    ROWS.to_parquet(tmp_path / "rows.parquet")
    stored = datasets.Dataset.from_parquet(str(tmp_path / "*.parquet"))
    assert whole_epochs(stored, 1, task="causal_lm") == whole_epochs(ROWS, 1)
