"""A cache is never the reason for a wrong result or a raw error."""

import errno
import os
import tempfile
from pathlib import Path

import datasets
import pyarrow as pa
import pytest

import hfpad
from hfpad import HfpadError, Ledger, tasks
from hfpad.storage import write_atomically
from tests.support import tok

ROWS = 2500


@pytest.fixture
def source(tmp_path):
    datasets.Dataset.from_dict({"text": [f"row {row}" for row in range(ROWS)]}).save_to_disk(tmp_path / "source")
    return datasets.load_from_disk(tmp_path / "source")


def after_first_block(content):
    """Where Arrow itself would take the file for a whole one."""
    stream = pa.BufferReader(content)
    pa.ipc.open_stream(stream).read_next_batch()
    return content[: stream.tell()]


damages = pytest.mark.parametrize(
    "damage",
    [after_first_block, lambda content: content[: len(content) // 2], lambda _: b"", lambda old: b"x" * len(old)],
    ids=["between blocks", "inside a block", "empty", "overwritten"],
)


def spoil(dataset, damage):
    """Replace the dataset's last file, leaving alone the one that is mapped into memory."""
    path = Path(dataset.cache_files[-1]["filename"])
    content = path.read_bytes()
    path.unlink()
    path.write_bytes(damage(content))


@damages
def test_a_damaged_result_of_prepare_is_made_again(source, damage):
    first = tok().prepare(source, tasks.Classification())
    spoil(first, damage)
    again = tok().prepare(source, tasks.Classification())
    assert (again.to_dict(), Ledger.of(again)) == (first.to_dict(), Ledger.of(first))


def test_one_shard_of_several_is_cut_short(source):
    first = tok().prepare(source, tasks.Classification(), num_proc=2)
    spoil(first, after_first_block)
    assert tok().prepare(source, tasks.Classification(), num_proc=2)["example_index"][:] == list(range(ROWS))


@damages
def test_a_damaged_result_of_pack_is_made_again(source, damage):
    prepared = tok().prepare(source, tasks.Classification())
    first = hfpad.pack(prepared, 16)
    spoil(first, damage)
    assert hfpad.pack(prepared, 16).to_dict() == first.to_dict()


@damages
def test_a_damaged_copy_of_a_file_is_made_again(tmp_path, damage):
    (tmp_path / "a.csv").write_text("text,label\n" + "Chai is life,joy\n" * 30)
    spoil(hfpad.read_dataset(tmp_path / "a.csv"), damage)
    assert hfpad.read_dataset(tmp_path / "a.csv")["label"][:] == ["joy"] * 30


def make_read_only(monkeypatch, *folders):
    """As a read-only mount does. Permission bits would not stop root."""
    create = tempfile._mkstemp_inner
    open_file = os.open

    def refuse(path):
        if any(Path(os.fsdecode(path)).is_relative_to(folder) for folder in folders):
            raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(tempfile, "_mkstemp_inner", lambda folder, *args: refuse(folder) or create(folder, *args))
    monkeypatch.setattr(os, "open", lambda path, *args, **kwargs: refuse(path) or open_file(path, *args, **kwargs))


def test_a_source_in_a_read_only_folder(source, tmp_path, monkeypatch):
    before = sorted((tmp_path / "source").iterdir())
    make_read_only(monkeypatch, tmp_path / "source")
    first, again = (tok().prepare(source, tasks.Classification()) for _ in range(2))
    assert first["example_index"][:] == list(range(ROWS))
    assert again.cache_files == first.cache_files
    assert sorted((tmp_path / "source").iterdir()) == before


def test_nowhere_to_write(source, tmp_path, monkeypatch):
    tokenizer = tok()
    make_read_only(monkeypatch, tmp_path)
    with pytest.raises(HfpadError, match="Set HF_DATASETS_CACHE"):
        tokenizer.prepare(source, tasks.Classification())


def test_a_write_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    write_atomically(tmp_path / "new" / "state", "old")
    monkeypatch.setattr(os, "fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        write_atomically(tmp_path / "new" / "state", "new")
    assert [(path.name, path.read_text()) for path in (tmp_path / "new").iterdir()] == [("state", "old")]
