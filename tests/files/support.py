"""What the tests of the readers share."""

import warnings
from pathlib import Path

import pytest

from hfpad import HfpadError, read_dataset


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    (tmp_path / "files").mkdir()
    monkeypatch.chdir(tmp_path / "files")


def save(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def read(source, **options):
    """The rows, and the warning or an empty string."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rows = read_dataset(source, **options).to_list()
    [warning] = [str(warning.message) for warning in caught] or [""]
    return rows, warning


def refusal(source, **options):
    with pytest.raises(HfpadError) as caught:
        read_dataset(source, **options)
    return str(caught.value)
