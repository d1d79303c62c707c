"""A resumed run trains each row as often as an unbroken one, or is refused."""

import json
import os
import shutil
from functools import cache

import pytest

import hfpad
from hfpad import HfpadError, HfpadWarning
from hfpad.training.resuming import STATE_FILE
from tests.training.jobs import arguments, job


def stream(data, seed=0):
    return data.to_iterable_dataset(2).shuffle(seed=seed, buffer_size=5)


def run(folder, form=None, resume_at=None, **options):
    """The rows that a run trains on, in order."""
    model, tokenizer, data = job("classification", 16)
    usual = {"per_device_train_batch_size": 2, "save_strategy": "steps", "save_steps": 2, "learning_rate": 0.01}
    args = arguments(folder, **{**usual, "max_steps": 4, **options})
    trainer, rows = hfpad.Trainer(model, args, None, form(data) if form else data, None, tokenizer), []
    model.register_forward_pre_hook(
        lambda _, __, kwargs: rows.extend(kwargs["input_ids"][:, :2].tolist()), with_kwargs=True
    )
    trainer.train(resume_at and str(folder / f"checkpoint-{resume_at}"))
    return rows


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    @cache
    def folder_of(**options):
        run(folder := tmp_path_factory.mktemp("saved"), **options)
        return folder

    return folder_of


@pytest.mark.parametrize(
    ("saved", "changed", "message"),
    [
        ({}, {"gradient_accumulation_steps": 2}, "step 2 was at epoch 0.25, and would be at 0.5"),
        ({"gradient_accumulation_steps": 2}, {"gradient_accumulation_steps": 1}, "gradient_accumulation_steps=1"),
        ({"dataloader_drop_last": True}, {"gradient_accumulation_steps": 2}, "would be at 0.5"),
        ({}, {"form": lambda data: data.shuffle(0)}, "other data"),
        ({"form": stream}, {"data_seed": 1}, "seed=42, not 1"),
        ({"form": stream}, {"per_device_train_batch_size": 4}, "batch_size=2, not 4"),
        ({"form": stream}, {"form": lambda data: stream(data, seed=1)}, "another order"),
        ({"form": stream}, {"form": lambda data: stream(data.select(range(2)))}, "other data"),
        ({"form": stream}, {"form": None}, "rows=None"),
    ],
)
def test_what_would_repeat_or_miss_rows_is_refused(saved, changed, message, saved_run, tmp_path):
    shutil.copytree(saved_run(**saved), tmp_path, dirs_exist_ok=True)
    with pytest.raises(HfpadError, match=f"{message}.*ignore_data_skip"):
        run(tmp_path, resume_at=2, **{**saved, **changed})
    assert run(tmp_path, resume_at=2, ignore_data_skip=True, save_strategy="no", **{**saved, **changed})


def test_a_stream_goes_on_with_its_next_row_under_another_accumulation(tmp_path):
    unbroken = run(tmp_path, stream, max_steps=8)
    assert run(tmp_path, stream, 2, max_steps=5, gradient_accumulation_steps=2) == unbroken[4:]


def test_a_checkpoint_of_an_earlier_release_resumes(tmp_path):
    """Those have no checksum for a dataset, and no state for a stream."""
    path, unbroken = tmp_path / "checkpoint-2" / STATE_FILE, run(tmp_path)
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "sample"}))
    assert run(tmp_path, resume_at=2) == unbroken[4:]
    options = {"max_steps": 6, "gradient_accumulation_steps": 3}
    unbroken = run(tmp_path, stream, **options)
    (tmp_path / "checkpoint-4" / STATE_FILE).unlink()
    with pytest.warns(HfpadWarning, match="cannot verify"):
        assert run(tmp_path, stream, 4, **options) == unbroken[22:]


def test_a_kill_while_the_state_is_written_leaves_the_old_one(tmp_path, monkeypatch):
    def killed(descriptor):
        raise KeyboardInterrupt

    unbroken, path = run(tmp_path), tmp_path / "checkpoint-2" / STATE_FILE
    before = path.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", killed)
        with pytest.raises(KeyboardInterrupt):
            run(tmp_path, data_seed=1)
    assert path.read_bytes() == before
    assert run(tmp_path, resume_at=2) == unbroken[4:]
    path.write_bytes(before[:20])
    with pytest.raises(HfpadError, match="is damaged"):
        run(tmp_path, resume_at=2)
