"""What the benchmarks share: the workloads, and a fair way to time two things."""

from __future__ import annotations

import csv
import json
import os
import re
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import datasets
import transformers

import hfpad

DATA = Path(os.environ.get("HFPAD_DATA", Path(__file__).parents[3] / "shared" / "data"))

datasets.disable_progress_bars()
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
warnings.simplefilter("ignore", hfpad.HfpadWarning)


def data_file(name: str) -> Path:
    if not (DATA / name).is_file():
        sys.exit(f"There is no {DATA / name}. Set HFPAD_DATA to the folder that docs/benchmarks.md describes.")
    return DATA / name


def workloads() -> dict[str, list[str]]:
    """Short, middling and long-tailed texts."""

    def lines(name: str) -> list[dict[str, str]]:
        with data_file(name).open(encoding="utf-8") as file:
            return [json.loads(line) for line in file]

    with data_file("banking77_train.csv").open(encoding="utf-8", newline="") as file:
        banking = [row["text"] for row in csv.DictReader(file)]
    paragraphs = [piece for pep in lines("peps.jsonl") for piece in re.split(r"\n\s*\n", pep["text"])]
    return {
        "Banking77": banking,
        "GSM8K text": [f"{row['question']}\n{row['answer']}" for row in lines("gsm8k_train_3000.jsonl")],
        "PEP paragraphs": [paragraph for paragraph in paragraphs if paragraph.strip()],
    }


def use_one_core() -> None:
    """Each engine has its own setting for threads, or none, so the process is pinned."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def race(*runs: Callable[[], object], rounds: int = 5) -> list[float]:
    """The best time of each, in seconds. They take turns, so that a busy moment hits them alike."""
    best = [float("inf")] * len(runs)
    for _ in range(rounds):
        for number, run in enumerate(runs):
            started = time.perf_counter()
            run()
            best[number] = min(best[number], time.perf_counter() - started)
    return best


def table(*rows: tuple[object, ...]) -> None:
    """Print a Markdown table whose first row is the header."""
    for row in (rows[0], ("---",) * len(rows[0]), *rows[1:]):
        print("| " + " | ".join(map(str, row)) + " |")
    print()
