"""Time and memory at ten times the data: each stage in the library, and `hfpad prepare` on a file.

python recipes/benchmarks/scale.py
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count, cycle, islice
from pathlib import Path

import datasets
import numpy as np
import psutil
from harness import race, table, workloads

import hfpad

MODEL = "distilbert/distilgpt2"
CONFIG = f"tokenizer: {MODEL}\nmax_length: 512\nwindows: {{stride: 0}}\ntask: causal_lm\n"
PACKING = "packing: {max_length: 512}\n"
ROWS = 20_000


def lines() -> Iterator[str]:
    """PEP paragraphs without end, numbered so that no two are equal."""
    texts = cycle(workloads()["PEP paragraphs"])
    return (json.dumps({"text": f"{number} {text}"}) + "\n" for number, text in enumerate(texts))


def stages(folder: Path, rows: int) -> dict[str, Callable[[], object]]:
    file, tries = folder / f"{rows}.jsonl", count()
    file.write_text("".join(islice(lines(), rows)))

    def read() -> datasets.Dataset:
        datasets.config.HF_DATASETS_CACHE = folder / f"cache-{rows}-{next(tries)}"
        return hfpad.read_dataset(file)

    tok, task = hfpad.PolicyTokenizer.from_pretrained(MODEL, hfpad.Policy(512)), hfpad.tasks.CausalLM()
    data = datasets.Dataset.from_dict(read().to_dict())  # in memory, where nothing is cached
    prepared = tok.prepare(data, task)
    lengths = np.array(prepared["length"][:])
    return {
        "`read_dataset`": read,
        "`length_report`": lambda: hfpad.length_report(data, tok, task),
        "`prepare`": lambda: tok.prepare(data, task),
        "`pack`": lambda: hfpad.pack(prepared, 512),
        "`choose_buckets`": lambda: hfpad.choose_buckets(lengths, 8),
        "`LengthBatchSampler`": lambda: deque(hfpad.LengthBatchSampler(lengths, max_tokens=2048), maxlen=0),
        "`make_loader`, an epoch": lambda: deque(hfpad.make_loader(prepared, tok, max_tokens=2048), maxlen=0),
    }


def command(megabytes: int, config: str) -> tuple[float, float]:
    """The seconds and peak megabytes of `hfpad prepare`. Pages of mapped files, which can be dropped, do not count."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.yaml").write_text(config)
        with Path(folder, "data.jsonl").open("w") as file:
            size, source = 0, lines()
            while size < megabytes * 1e6:
                size += file.write(next(source))
        arguments = [sys.executable, "-m", "hfpad", "prepare", "data.jsonl", "--config", "job.yaml", "--out", "out"]
        environment = {**os.environ, "HF_DATASETS_CACHE": f"{folder}/cache"}
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(arguments, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.02)
        assert process.returncode == 0
        return time.perf_counter() - started, peak / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        small, large = (stages(Path(folder), rows) for rows in (ROWS, ROWS * 10))
        times = {name: race(small[name], large[name], rounds=4) for name in small}
    table(
        ("stage", f"{ROWS:,} rows", f"{ROWS * 10:,} rows", "times the time"),
        *((n, f"{a * 1000:,.0f} ms", f"{b * 1000:,.0f} ms", f"{b / a:.1f}") for n, (a, b) in times.items()),
    )
    rows = []
    for size in (1, 50, 500):
        results = (command(size, config) for config in (CONFIG, CONFIG + PACKING))
        rows.append((f"{size} MB", *(f"{seconds:.0f} s, {peak:,.0f} MB" for seconds, peak in results)))
    table(("`hfpad prepare`: time, peak memory", "alone", "with packing"), *rows)


if __name__ == "__main__":
    main()
