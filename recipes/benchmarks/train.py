"""The classifier recipe on Banking77: random batches against a token budget, with as many steps.

python recipes/benchmarks/train.py [EPOCHS]
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

from harness import data_file, table, verdict, workloads

import hfpad

SEEDS = (0, 1, 2)


def run(*options: object) -> dict[str, float]:
    data = [data_file("banking77_train.csv"), "--test", data_file("banking77_test.csv"), "--label", "category"]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, Path(__file__).parents[1] / "classify.py", *data, "--out", folder, *options]
        output = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout
    print(*options, output.splitlines()[-1], file=sys.stderr)
    return json.loads(output.splitlines()[-1])


def main(epochs: str = "5") -> None:
    tok = hfpad.PolicyTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    lengths = tok(workloads()["Banking77"])["attention_mask"].sum(1)
    steps = -(-len(lengths) // 32)
    budget = next(n for n in range(128, 4096) if len(hfpad.LengthBatchSampler(lengths, max_tokens=n)) <= steps)

    # Without padding, random batches give the same gradients in a third of the time. epoch.py times them with it.
    ways = {"32 random rows": ["--random", "--padding-free"], f"max_tokens={budget}": ["--max-tokens", budget]}
    runs = [[run(*way, "--max-steps", steps * int(epochs), "--seed", seed) for way in ways.values()] for seed in SEEDS]
    rows, accuracies = [], []
    for name, results in zip(ways, zip(*runs, strict=True), strict=True):
        accuracies.append([result["accuracy"] for result in results])
        by_seed = ", ".join(f"{accuracy:.1%}" for accuracy in accuracies[-1])
        rows.append((name, steps * int(epochs), by_seed))
    table(("batches", "steps", "test accuracy by seed"), *rows)
    gap, spread = mean(accuracies[0]) - mean(accuracies[1]), max(max(each) - min(each) for each in accuracies)
    print(f"Random is ahead by {gap:.2%}, and seeds spread over {spread:.2%}: {verdict(gap <= spread)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
