"""Ray gives the rows and the ledger of the local path. It runs on loopback, and asks no other address."""

import os
import signal
import subprocess
import sys

import datasets
import pytest
from typer.testing import CliRunner

import hfpad
from hfpad import HfpadError, Ledger, Packing, Policy, Record, Windows, tasks
from hfpad.cli import app
from hfpad.data.ray_blocks import ordered_blocks
from hfpad.data.ray_cluster import connected
from tests.chat.helpers import reply, user
from tests.chat.real_templates import real
from tests.support import LONG, NAMES, ROOT, expects_losses, tok

ray = pytest.importorskip("ray")

DATA = datasets.Dataset.from_dict(
    {
        "text": [None if row % 17 == 9 else f"{row} {LONG[: row * 7 % 60]}" for row in range(60)],
        "label": [f"class {(60 - row) // 20}" for row in range(60)],  # No block has them all.
    }
)


@pytest.fixture(scope="module", autouse=True)
def network_log(tmp_path_factory):
    """Every Python process that these tests start is refused other hosts, and says here what it asked for."""
    log = tmp_path_factory.mktemp("network") / "log"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HFPAD_TEST_NETWORK_LOG", str(log))
        patch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT / "tests" / "data" / "loopback_only"), str(ROOT)]))
        yield log
    assert not log.exists() or "refused" not in log.read_text()


def test_the_guard_refuses_and_notes_other_hosts(tmp_path, monkeypatch):
    monkeypatch.setenv("HFPAD_TEST_NETWORK_LOG", str(tmp_path / "log"))
    script = "import sys; sys.audit('socket.getaddrinfo', 'example.invalid', 80, 0, 0, 0)"  # the event, and no request
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode
    assert "refused example.invalid" in (tmp_path / "log").read_text()


def test_a_ray_that_could_not_be_kept_quiet_is_not_started(monkeypatch):
    monkeypatch.delattr(ray._private.node.Node, "start_api_server")
    monkeypatch.delattr(ray, "init")
    with pytest.raises(HfpadError, match="Start a cluster yourself"), connected("local"):
        pass


def test_ray_is_not_left_to_start_itself():
    with pytest.raises(HfpadError, match=r"Call ray\.init first"):
        ordered_blocks(object())


def test_the_command_starts_a_ray_and_writes_parquet(tmp_path, monkeypatch, network_log):
    monkeypatch.chdir(tmp_path)
    DATA.to_json("data.jsonl")
    config = "max_length: 9\ntask: {name: classification, label: label}\non_invalid: skip\npacking: {max_length: 32}"
    (tmp_path / "job.yaml").write_text(f"tokenizer: {NAMES['bert']}\n{config}")
    for flags in (["--out", "local"], ["--ray", "--out", "shards"]):
        result = CliRunner().invoke(app, ["prepare", "data.jsonl", "--config", "job.yaml", *flags])
        assert result.exit_code == 0, result.output
    local, shards = datasets.load_from_disk("local"), datasets.load_dataset("shards", split="train")
    assert list(tmp_path.glob("shards/*.parquet"))
    assert (shards.to_list(), shards.features) == (local.to_list(), local.features)
    assert (Record.of(shards), Packing.of(shards)) == (Record.of(local), Packing.of(local))
    assert Record.of(hfpad.read_dataset("shards")) == Record.of(local)
    started = network_log.read_text()
    assert "default_worker.py" in started
    assert "dashboard.py" not in started  # the API server, which asks cloud metadata addresses
    assert "refused" not in started


@pytest.fixture(scope="class")
def source():
    with connected("local", num_cpus=2, log_to_driver=False):
        yield ray.data.from_arrow(list(DATA.with_format("arrow").iter(13)))


class TestOnTwoWorkers:
    @pytest.mark.usefixtures("source")
    def test_weights_that_only_one_block_has(self):
        chats = [[user("Tea?"), reply("Yes.", weight=weight)] for weight in (1.0, 1.0, 0.5, 1.0)]
        data = datasets.Dataset.from_dict({"messages": chats, "loss_weight": [2.0, None, 1.0, 3.0]})
        blocks = ray.data.from_arrow(list(data.with_format("arrow").iter(2)))
        local, remote = (real("qwen3").prepare(rows, tasks.Chat()) for rows in (data, blocks))
        assert [max(row["token_weight"]) * row["loss_weight"] for row in remote.take_all()] == [2, 1, 0.5, 3]
        assert hfpad.pack(remote, 99).take_all() == hfpad.pack(local, 99).to_list()

    @expects_losses
    def test_prepare_and_pack(self, source, monkeypatch):
        monkeypatch.setattr("hfpad.packing.ray_shards._SHARD_TOKENS", 200)
        tokenizer, task = tok(policy=Policy(8, windows=Windows(2))), tasks.Classification(label="label")
        local, remote = (
            tokenizer.prepare(rows, task, on_invalid="skip", keep_columns=["text"]) for rows in (DATA, source)
        )
        assert remote.take_all() == local.to_list()
        assert Record.of(remote) == Record.of(local)
        local, remote = (hfpad.pack(rows, 20, seed=3) for rows in (local, remote))
        assert remote.num_blocks() > 1
        assert remote.take_all() == local.to_list()
        assert (Packing.of(remote), Ledger.of(remote)) == (Packing.of(local), Ledger.of(local))

    def test_an_error_names_the_first_bad_row(self, source):
        with pytest.raises(HfpadError, match=r"^Row 9 of column 'text'"):
            tok().prepare(source, tasks.Classification())
        with pytest.raises(HfpadError, match=r"^There is no column 'txt'"):
            tok().prepare(source, tasks.Classification("txt"))

    @expects_losses
    def test_a_worker_is_killed_midway(self, source, tmp_path):
        driver, mark = os.getpid(), tmp_path / "killed"

        def pieces(row):
            if str(row["text"]).startswith("33") and os.getpid() != driver and not mark.exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return [(row["text"], True)]

        task = tasks.Custom(pieces, reads=["text"])
        local, remote = (tok("gpt2", Policy(8)).prepare(rows, task, on_invalid="skip") for rows in (DATA, source))
        assert mark.exists()
        assert remote.take_all() == local.to_list()
        assert Ledger.of(remote) == Ledger.of(local)
