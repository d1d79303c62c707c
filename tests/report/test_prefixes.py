"""What the report says that sharing prefixes would save."""

import datasets
import pytest

import hfpad
from hfpad import Padding, Policy, make_loader, tasks
from hfpad.report import prefixes
from tests.support import LONG, tok

FREE = Policy(padding=Padding("free"))


def test_the_report_gives_what_the_loaders_batches_share(monkeypatch):
    data = datasets.Dataset.from_list([{"prompt": f"{LONG} {n % 3}", "completion": f" {n}"} for n in range(40)])
    free, task = tok("gpt2", FREE), tasks.Completion()
    report = hfpad.length_report(data, free, task, max_tokens=100)
    prepared, distinct = free.prepare(data, task), 0
    for batch in make_loader(prepared, free, max_tokens=100):
        rows = prepared[batch.indices]["input_ids"]
        distinct += len({tuple(row[: stop + 1]) for row in rows for stop in range(len(row))})
    assert report.shared == pytest.approx(1 - distinct / sum(prepared["length"]))
    assert f"would save {report.shared:.1%}" in " ".join(repr(report).split())
    assert hfpad.length_report(data, free, tasks.Classification("prompt")).shared is None
    monkeypatch.setattr(prefixes, "SAMPLE_TOKENS", 400)
    assert hfpad.length_report(data, free, task, max_tokens=100).shared == pytest.approx(report.shared, abs=0.05)
