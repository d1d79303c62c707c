"""`hfpad inspect`: the length report of a file."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

import typer
from rich.console import Console

from hfpad.cli.console import CHECK_FAILED, say
from hfpad.cli.job import Job
from hfpad.report.figures import LengthReport
from hfpad.report.measure import length_report


def run_inspect(
    job: Job, batch_size: int, max_tokens: int | None, *, as_json: bool, html: Path | None, save_config: Path | None
) -> LengthReport:
    report = length_report(job.dataset, job.tok, job.task, batch_size=batch_size, max_tokens=max_tokens)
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
        replace(job.config, policy=report.recommended).save(save_config)
        say(f"wrote {save_config}")
    return report


def check(report: LengthReport, fraction: float) -> None:
    if report.dropped > fraction:
        say(f"the policy drops {report.dropped:.4g}, more than --fail-if-dropped {fraction:g}: {report.loss.ledger}")
        raise typer.Exit(CHECK_FAILED)
