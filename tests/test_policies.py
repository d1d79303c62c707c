import dataclasses
import pickle

import pytest

from hfpad import HfpadError, Padding, PadToken, Policy, Truncation, Windows
from tests.support import ROOT

FULL = Policy(
    64,
    padding=Padding("buckets", side="left", multiple_of=8, buckets=[32, 16]),
    truncation=Truncation("only_second", side="left"),
    windows=Windows(4),
    pad_token=PadToken("add"),
    special_text="escape",
)


@pytest.mark.parametrize("policy", [Policy(), FULL, Policy.for_qa(), Policy.for_generation(10)])
def test_survives_yaml_and_pickle(policy, tmp_path):
    policy.save(tmp_path / "new" / "policy.yaml")
    assert {policy, Policy.from_file(tmp_path / "new" / "policy.yaml"), pickle.loads(pickle.dumps(policy))} == {policy}


def test_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        FULL.max_length = 1


@pytest.mark.parametrize(
    ("build", "fix"),
    [
        (lambda: Policy(max_lenght=8), "Did you mean 'max_length'"),
        (lambda: Policy(0), "at least 1"),
        (lambda: Policy(True), "whole number"),
        (lambda: Policy(8.5), "whole number"),
        (lambda: Policy(padding="max_length"), r"padding=Padding\('max_length'\)"),
        (lambda: Policy(windows=16), r"windows=Windows\(16\)"),
        (lambda: Policy(special_text="escaped"), "Did you mean 'escape'"),
        (lambda: Policy(64, windows=Windows(64)), "Lower the stride"),
        (lambda: Policy(windows=Windows(), truncation=Truncation("error")), "Leave out one"),
        (lambda: Policy(windows=Windows(), truncation=Truncation(side="middle")), "Leave out one"),
        (lambda: Policy(16, padding=Padding("buckets", buckets=[32])), "raise max_length"),
        (lambda: Padding("longes"), "Did you mean 'longest'"),
        (lambda: Padding("buckets"), "needs its widths"),
        (lambda: Padding("buckets", buckets=8), "needs its widths"),
        (lambda: Padding(buckets=[8]), r"Padding\('buckets'"),
        (lambda: Padding("buckets", buckets=[12], multiple_of=8), "not multiples of 8"),
        (lambda: Padding(multiple_of=0), "at least 1"),
        (lambda: Truncation(side="both"), "'right', 'left', 'middle'"),
        (lambda: Windows(-1), "at least 0"),
        (lambda: PadToken("bos"), "'eos', 'unk', 'add', 'error'"),
    ],
)
def test_a_bad_policy_fails_when_built_and_gives_the_fix(build, fix):
    with pytest.raises(HfpadError, match=fix):
        build()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "max_lenght: 8",
            "policy.yaml: There is no setting 'max_lenght' at the top of a config. Did you mean 'max_length'",
        ),
        ("padding: {sid: left}", "Did you mean 'side'"),
        ("padding: longest", "{strategy: ...}"),
        ("max_length: 8\nmax_length: 9", "line 2 sets 'max_length' a second time"),
        ("format_version: 2", "Upgrade hfpad"),
        ("", "must hold a mapping"),
        ("a: [", "Cannot read"),
        ("a: !!python/object/apply:os.getcwd []", "Cannot read"),
    ],
)
def test_a_bad_file_is_explained(content, message, tmp_path):
    (tmp_path / "policy.yaml").write_text(content)
    with pytest.raises(HfpadError, match=message):
        Policy.from_file(tmp_path / "policy.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_reads_files_saved_on_windows(encoding, tmp_path):
    (tmp_path / "policy.yaml").write_bytes("# é\r\nmax_length: 8\r\n".encode(encoding))
    assert Policy.from_file(tmp_path / "policy.yaml") == Policy(8)


def test_every_config_loads():
    configs = {path.stem: Policy.from_file(path) for path in (ROOT / "configs").glob("*.yaml")}
    assert configs["qa"] == Policy.for_qa()
    assert configs["generation"] == Policy.for_generation(512)
    assert configs["classification"].max_length == 128
