"""`hfpad inspect`: the length report of a file."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

import typer
from rich.console import Console

from hfpad.cli.console import CHECK_FAILED, say
from hfpad.cli.job import Job
from hfpad.report.length_report import LengthReport
from hfpad.report.measure import length_report


def run_inspect(
    job: Job, batch_size: int, max_tokens: int | None, *, as_json: bool, html: Path | None, save_config: Path | None
) -> LengthReport:
    packing = job.config.packing
    rules = packing.to_dict() if packing else None
    report = length_report(job.dataset, job.tok, job.task, batch_size=batch_size, max_tokens=max_tokens, packing=rules)
    if as_json:
        typer.echo(json.dumps(report.to_dict(), indent=2))
    else:
        console = Console()
        console.width = console.width if console.is_terminal else 100
        console.print(report)
    if html is not None:
        html.parent.mkdir(parents=True, exist_ok=True)
        html.write_text(report.to_html(), encoding="utf-8")
        say(f"wrote {html}")
    if save_config is not None:
        if packing and not packing.concatenate and packing.too_long != "split":
            packing = replace(packing, max_length=max(packing.max_length, report.recommended.max_length or 0))
        task = job.task.settled([job.dataset]).for_split(job.dataset)
        replace(job.config, policy=report.recommended, task=task, packing=packing).save(save_config)
        say(f"wrote {save_config}")
    return report


def check(report: LengthReport, fraction: float) -> None:
    if report.dropped > fraction:
        say(f"a share of {report.dropped:.4g} would be dropped, more than --fail-if-dropped {fraction:g}")
        raise typer.Exit(CHECK_FAILED)
