"""The GPU benchmark, at a tiny size."""

import importlib
import shutil

import pytest

from tests.gpu.support import DEVICE
from tests.support import ROOT


@pytest.mark.filterwarnings("error::hfpad.errors.HfpadWarning")
def test_every_way_trains_to_the_same_loss_and_the_table_finds_its_place(monkeypatch, capsys, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "recipes" / "benchmarks")
    gpu = importlib.import_module("gpu")
    monkeypatch.setattr(gpu.transformers.TrainingArguments, "n_gpu", int(DEVICE.type == "cuda"))
    gpu.report(gpu.Scale(DEVICE.type, (64, 32, 32, 1, 4), length=8, warm_up=1, rows=4, steps=1))
    printed = capsys.readouterr().out
    for table in printed.strip().split("\n\n")[1:]:
        losses = [float(loss) for line in table.splitlines()[2:] if (loss := line.split("|")[-2].strip())]
        assert len(losses) == 4 + bool(gpu.installed_flash_attention())
        assert max(losses) - min(losses) < 0.01
    assert printed.count("tokens a second") == 2

    gpu.write(printed, page := shutil.copy(gpu.PAGE, tmp_path / "gpu.md"))
    before, after = gpu.PAGE.read_text("utf-8").split("<!-- gpu -->")[0], page.read_text("utf-8")
    assert after.startswith(f"{before}<!-- gpu -->\n\n{printed.strip()}\n\n<!-- end -->")
