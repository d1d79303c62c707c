"""`hfpad inspect` as a whole process, against a process that only loads the stock tokenizer.

python recipes/benchmarks/command.py [CHECKOUT]

With a checkout of another version of hfpad, it also times that version's command.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from functools import partial

from harness import data_file, race, table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def python(*arguments: object, checkout: str | None = None) -> None:
    """Run a new process with an empty `datasets` cache."""
    with tempfile.TemporaryDirectory() as cache:
        env = {**os.environ, "HF_DATASETS_CACHE": cache}
        subprocess.run([sys.executable, *map(str, arguments)], cwd=checkout, env=env, check=True, capture_output=True)


def main(*checkouts: str) -> None:
    inspect = ("-m", "hfpad", "inspect", data_file("sgd_chat.jsonl"), "--tokenizer", MODEL, "--max-length", 256)
    loading = f"import datasets, transformers; transformers.AutoTokenizer.from_pretrained({MODEL!r})"
    runs = {
        "importing `datasets` and loading the stock tokenizer": partial(python, "-c", loading),
        "`hfpad inspect sgd_chat.jsonl --max-length 256`": partial(python, *inspect),
        **{f"the same in {checkout}": partial(python, *inspect, checkout=checkout) for checkout in checkouts},
    }
    times = race(*runs.values(), rounds=2)
    rows = ((name, f"{time:.1f} s", f"{time / times[0]:.2f}") for name, time in zip(runs, times, strict=True))
    table(("a whole process", "time", "times the first"), *rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
