"""Run benchmarks, each in a process of its own, and write their tables and the chart into the docs.

python recipes/benchmarks/run.py [NAME ...]

The page says what there is to run: `<!-- pack -->` holds the output of pack.py, and `<!-- answer speed -->` that of
`answer.py speed`. `chart` alone only draws.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import matplotlib.pyplot as plt

HERE = Path(__file__).parent
PAGE, CHART = HERE.parents[1] / "docs" / "benchmarks.md", HERE.parents[1] / "docs" / "images" / "benchmarks.png"
BLOCK = re.compile(r"<!-- (?P<command>[a-z ]+) -->\n(?P<output>.*?)<!-- end -->", re.DOTALL)


def run(command: str) -> None:
    script, *arguments = command.split()
    done = subprocess.run([sys.executable, HERE / f"{script}.py", *arguments], check=True, stdout=subprocess.PIPE)
    output = done.stdout.decode().strip()
    print(f"## {command}\n\n{output}\n", flush=True)
    filled = f"<!-- {command} -->\n\n{output}\n\n<!-- end -->"
    page = BLOCK.sub(lambda block: filled if block["command"] == command else block[0], PAGE.read_text("utf-8"))
    PAGE.write_text(page, "utf-8")


def ratios() -> Iterator[tuple[str, float]]:
    """From the page: every row with a figure under "times as fast", named by the first heading and its first cell."""
    for table in re.findall(r"(?:^\|.*\n)+", PAGE.read_text("utf-8"), re.MULTILINE):
        header, _, *rows = ([cell.strip("` ") for cell in line[1:-1].split("|")] for line in table.splitlines())
        for column in [place for place, heading in enumerate(header) if heading.endswith("times as fast")]:
            yield from ((f"{header[0]}: {row[0]}".replace("`", ""), float(row[column])) for row in rows if row[column])


def draw() -> None:
    names, values = zip(*ratios(), strict=True)
    figure, axes = plt.subplots(figsize=(10, 0.24 * len(names) + 0.8), layout="constrained")
    bars = axes.barh(names, [value - 1 for value in values], left=1, color="#3b7dd8")
    axes.bar_label(bars, [f"{value:g}" for value in values], padding=3, fontsize=8)
    axes.set(xscale="log", xlabel="times as fast as the peer, in the same run", ylim=(len(names) - 0.4, -0.6))
    axes.set_xticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0, labelsize=8)
    figure.savefig(CHART, dpi=100)


def main(*names: str) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    commands = [block["command"] for block in BLOCK.finditer(PAGE.read_text("utf-8"))]
    if unknown := set(names) - {"chart", *(word for command in commands for word in command.split())}:
        sys.exit(f"There is no benchmark {min(unknown)!r}. There are: {', '.join(commands)}.")
    for command in commands:
        if not names or set(command.split()) & set(names):
            run(command)
    draw()


if __name__ == "__main__":
    main(*sys.argv[1:])
