"""The classifier recipe on Banking77: through the stock Trainer; and random batches against a token budget.

python recipes/benchmarks/train.py stock | times | seeds
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

from harness import data_file, table, workloads

import hfpad

SEEDS, EPOCHS = (0, 1), 5


def run(*options: object) -> dict[str, float]:
    data = [data_file("banking77_train.csv"), "--test", data_file("banking77_test.csv"), "--label", "category"]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, Path(__file__).parents[1] / "classify.py", *data, "--out", folder, *options]
        output = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout
    print(*options, output.splitlines()[-1], file=sys.stderr)
    return json.loads(output.splitlines()[-1])


def budget() -> tuple[int, int]:
    """The steps of an epoch at 32 rows, and the least `max_tokens` that takes no more."""
    tok = hfpad.PolicyTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    lengths = tok(workloads()["Banking77"])["attention_mask"].sum(1)
    steps = -(-len(lengths) // 32)
    return steps, next(n for n in range(128, 4096) if len(hfpad.LengthBatchSampler(lengths, max_tokens=n)) <= steps)


def stock() -> None:
    result = run("--stock")
    table(
        ("stock Trainer", "test accuracy", "padding"),
        ("length grouping", *(f"{result[key]:.1%}" for key in ("accuracy", "padding"))),
    )


def times() -> None:
    steps, tokens = 100, budget()[1]
    random, grouped = (run(*way, "--max-steps", steps) for way in (["--random"], ["--max-tokens", tokens]))
    cells = (f"{result['seconds']:.0f} s, {result['padding']:.1%} padding" for result in (random, grouped))
    header = ("all-MiniLM-L6-v2", "32 random rows", f"max_tokens={tokens}", "times as fast")
    table(header, (f"{steps} steps", *cells, f"{random['seconds'] / grouped['seconds']:.1f}"))


def seeds() -> None:
    steps, tokens = budget()
    # Without padding, random batches give the same gradients in less time.
    ways = {"32 random rows": ["--random", "--padding-free"], f"max_tokens={tokens}": ["--max-tokens", tokens]}
    runs = [
        [run(*way, "--max-steps", steps * EPOCHS, "--seed", seed)["accuracy"] for way in ways.values()]
        for seed in SEEDS
    ]
    by_way = dict(zip(ways, zip(*runs, strict=True), strict=True))
    rows = ((name, steps * EPOCHS, ", ".join(f"{each:.1%}" for each in results)) for name, results in by_way.items())
    table(("batches", "steps", "test accuracy by seed"), *rows)
    random, grouped = by_way.values()
    gap, spread = mean(random) - mean(grouped), max(max(each) - min(each) for each in (random, grouped))
    print(f"Random minus grouped is {gap:.2%}, and seeds spread over {spread:.2%}.")


if __name__ == "__main__":
    {"stock": stock, "times": times, "seeds": seeds}[sys.argv[1]]()
