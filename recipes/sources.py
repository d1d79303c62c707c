"""What the recipes share: opening a file or a hub dataset."""

from __future__ import annotations

import sys
from pathlib import Path

import datasets

CONFIGS = Path(__file__).parent.parent / "configs"
BUILDERS = {".csv": "csv", ".tsv": "csv", ".json": "json", ".jsonl": "json", ".parquet": "parquet", ".txt": "text"}


def load(source: str, split: str = "train") -> datasets.Dataset:
    """All of a UTF-8 file, or one split of a hub dataset (`name`, or `name:config`)."""
    suffix = Path(source).suffix.lower()
    if not Path(source).is_file():
        if suffix in BUILDERS:
            sys.exit(f"There is no file {source}.")
        name, _, config = source.partition(":")
        return datasets.load_dataset(name, config or None, split=split)
    if suffix not in BUILDERS:
        sys.exit(f"Cannot read {source}. The file types are {', '.join(BUILDERS)}.")
    if BUILDERS[suffix] != "csv":
        return datasets.load_dataset(BUILDERS[suffix], data_files=source, split="train")

    import pandas as pd  # `datasets` brings it

    # Left to guess, a CSV reader turns the text "NA" into None, and "007" into 7.
    try:
        frame = pd.read_csv(source, sep="\t" if suffix == ".tsv" else ",", dtype=str, na_filter=False)
    except ValueError as error:
        sys.exit(f"Cannot read {source} as UTF-8 with a header row: {error}")
    if not isinstance(frame.index, pd.RangeIndex):
        sys.exit(f"The rows of {source} have more fields than its first line, which must be the header.")
    return datasets.Dataset.from_pandas(frame)
