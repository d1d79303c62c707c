"""A fast engine never changes an id."""

import copy
import importlib.metadata
import json
import pickle
import random
from dataclasses import replace
from functools import cache
from pathlib import Path

import datasets
import pytest
from datasets.fingerprint import Hasher
from tokenizers import AddedToken, normalizers

from hfpad import EngineError, HfpadError, HfpadWarning, Ledger, Policy, PolicyTokenizer, tasks
from hfpad.encoding.engines import checked as checked_engine
from hfpad.encoding.engines import verdicts
from hfpad.encoding.engines.fast import FAST_ENGINES
from hfpad.encoding.engines.rust import RustEngine
from hfpad.encoding.engines.unsafe_text import MAX_BYTES, unsafe_rows
from tests.encoding.engines.tokenizer_cases import (
    KINDS,
    added_token_differences,
    differences,
    long_texts,
    of_kind,
    random_texts,
    small_batch_differences,
)
from tests.support import LONG, ROOT, TEXTS, expects_losses, stock, tok

pytestmark = pytest.mark.skipif(
    not all(engine.is_installed for engine in FAST_ENGINES.values()), reason="needs hfpad[fast]"
)
TASK = tasks.Classification()
TRAP = "It's a trap"


@cache
def forced(name, engine):
    return PolicyTokenizer(stock(name), engine=engine)


def ids_of(prepared):
    return prepared.to_dict()["input_ids"]


def dataset_of(texts):
    return datasets.Dataset.from_dict({"text": texts})


@pytest.fixture
def faulty(monkeypatch):
    """Makes `tokie` misread some texts, and loads it for any job."""

    def install(misread=TRAP):
        real = FAST_ENGINES["tokie"]

        def load(spec):
            to_ids = real.load(spec)
            return lambda texts: to_ids(["wrong" if misread in text else text for text in texts])

        monkeypatch.setitem(FAST_ENGINES, "tokie", replace(real, load=load))
        monkeypatch.setattr(checked_engine, "LOAD_AFTER_CHARS", 0)

    return install


@pytest.mark.parametrize("kind", KINDS)
def test_every_allowed_kind_gives_stock_ids(kind):
    texts = random_texts(of_kind(kind), 3000)
    assert unsafe_rows(texts, b"").mean() < 0.5
    assert differences(of_kind(kind), texts) == []


@pytest.mark.parametrize("kind", ["gpt2 pattern", "bert, uncased"])
def test_long_texts_in_small_batches_give_stock_ids(kind):
    texts = long_texts(of_kind(kind), (MAX_BYTES, 2**16 + 1), ("ACGT", "今天下雨"))
    assert unsafe_rows(texts, b"").tolist() == [False] * 3 + [True] * 3
    assert small_batch_differences(of_kind(kind), texts) == []


@expects_losses
@pytest.mark.parametrize(("start", "letters", "size"), [("", "今天下雨", 25_001), ("hello ", "ACGT", 70_000)])
def test_a_long_text_without_spaces_after_a_block_of_short_ones(start, letters, size):
    text = start + "".join(random.Random(0).choices(letters, k=size))
    rows = [f"{number} {LONG * 9}"[:580] for number in range(1000)]
    auto = PolicyTokenizer(stock("distilbert"), Policy(100_000))
    prepared = auto.prepare(dataset_of([*rows, text]), TASK)
    assert prepared[-1]["input_ids"] == stock("distilbert")(text)["input_ids"]
    assert auto.engine == "tokie"


@pytest.fixture
def panicking(monkeypatch):
    """Makes `tokie` end in a real Rust panic on some texts."""

    def install(trigger):
        real = FAST_ENGINES["tokie"]

        def load(spec):
            to_ids = real.load(spec)
            return lambda texts: to_ids(texts) if all(trigger not in text for text in texts) else _panic()

        monkeypatch.setitem(FAST_ENGINES, "tokie", replace(real, load=load))
        monkeypatch.setattr(checked_engine, "LOAD_AFTER_CHARS", 0)

    return install


def _panic():
    normalizers.Precompiled(b"\0\0\0\0").normalize_str("a")


def test_after_a_panic_the_backend_takes_over(panicking):
    panicking(TRAP)
    auto, texts = PolicyTokenizer(stock("bert")), [TRAP, *TEXTS]
    with pytest.warns(HfpadWarning, match="tokie panicked"):
        rows = list(auto.prepare(dataset_of(texts).to_iterable_dataset(), TASK))
    assert [row["input_ids"] for row in rows] == stock("bert")(texts)["input_ids"]
    assert auto.engine == "tokenizers"


def test_a_panic_in_the_probe_rules_the_engine_out(panicking):
    panicking("camelCase")
    assert PolicyTokenizer(stock("bert")).engine == "tokenizers"
    with pytest.raises(HfpadError, match="tokie cannot read this tokenizer"):
        PolicyTokenizer(stock("bert"), engine="tokie")


def test_every_allowed_set_of_added_tokens_gives_stock_ids():
    results = list(added_token_differences(60))
    assert len(results) > 15
    assert [(added, wrong) for added, wrong in results if wrong] == []


@expects_losses
@pytest.mark.parametrize(("name", "engine"), [("smollm", "fastokens"), ("bert", "tokie")])
@pytest.mark.parametrize("special_text", ["parse", "escape"])
def test_prepare_gives_stock_ids(name, engine, special_text):
    texts = [f"{text} a" for text in random_texts(stock(name), 1000)] + ["a byte \x04 that SmolLM lacks"]
    fast = forced(name, engine).with_policy(Policy(special_text=special_text))
    assert fast.engine == engine
    expected = stock(name)(texts, split_special_tokens=special_text == "escape")["input_ids"]
    assert ids_of(fast.prepare(dataset_of(texts), TASK)) == expected


def test_added_tokens_that_could_overlap_are_left_to_the_backend():
    spec = json.loads(stock("gpt2").backend_tokenizer.to_str())
    (end,) = spec["added_tokens"]

    def fits_with(content):
        added = [{**end, "normalized": True}, {**end, "content": content, "normalized": False}]
        return FAST_ENGINES["fastokens"].supports({**spec, "added_tokens": added})

    assert [fits_with(content) for content in ("<|pad|>", ">>", "a<", "of")] == [True, False, False, False]


def test_a_tokenizer_that_splits_its_control_tokens_still_does():
    tokenizer, texts = copy.deepcopy(stock("bert")), ["a [SEP] b", LONG]
    tokenizer.split_special_tokens = True
    prepared = PolicyTokenizer(tokenizer, engine="tokie").prepare(dataset_of(texts), TASK)
    assert ids_of(prepared) == tokenizer(texts)["input_ids"]


def test_recent_and_invisible_characters_go_to_the_backend():
    texts = ["plain\n", "naïve 中文 😀", "", "\x7f", "\u061d", "\U00011f00", "it'ſ", "]^-\\", "é"]
    assert unsafe_rows(texts, b"").nonzero()[0].tolist() == [3, 4, 5, 6]
    assert unsafe_rows(texts[-2:], b"\xa9").tolist() == [False, True]


def test_auto_leaves_other_kinds_to_the_backend():
    whole_word, stripping = copy.deepcopy(stock("bert")), copy.deepcopy(stock("bert"))
    whole_word.add_tokens([AddedToken("chai", single_word=True)])
    stripping.backend_tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False, strip_accents=True)
    assert [tok(name).engine for name in ("bert", "roberta", "t5")] == ["tokie", "fastokens", "tokenizers"]
    assert {PolicyTokenizer(tokenizer).engine for tokenizer in (whole_word, stripping)} == {"tokenizers"}
    with pytest.raises(HfpadError, match="fastokens is not known to be exact"):
        PolicyTokenizer(stock("bert"), engine="fastokens")


@pytest.mark.parametrize("installed", ["0.0.1", None])
def test_without_the_proven_release_everything_works(monkeypatch, installed):
    def version(name):
        if installed is None:
            raise importlib.metadata.PackageNotFoundError(name)
        return installed

    with monkeypatch.context() as patch:
        patch.setattr(importlib.metadata, "version", version)
        monkeypatch.setitem(FAST_ENGINES, "tokie", replace(FAST_ENGINES["tokie"]))
        plain = PolicyTokenizer(stock("bert"))
        assert plain.engine == "tokenizers"
    assert ids_of(plain.prepare(dataset_of(TEXTS), TASK)) == stock("bert")(TEXTS)["input_ids"]
    with pytest.raises(HfpadError, match=r"Install hfpad\[fast\]"):
        PolicyTokenizer(stock("bert"), engine="tokie")


def test_the_extra_pins_the_proven_releases():
    project = (ROOT / "pyproject.toml").read_text()
    assert all(f'"{engine.name}=={engine.version}"' in project for engine in FAST_ENGINES.values())


def test_only_a_large_job_loads_the_engine_and_no_cache_key_changes(monkeypatch):
    loads, real = [], FAST_ENGINES["tokie"]
    monkeypatch.setitem(FAST_ENGINES, "tokie", replace(real, load=lambda spec: loads.append(1) or real.load(spec)))
    auto = PolicyTokenizer(stock("bert"))
    auto.prepare(dataset_of(TEXTS), TASK)
    key = Hasher.hash(auto.mapper(TASK))
    assert loads == []
    auto.prepare(dataset_of([f"{number} {LONG * 8}" for number in range(2000)]), TASK)
    assert loads == [1]
    assert Hasher.hash(auto.mapper(TASK)) == key


def test_a_large_dataset_gets_the_fast_engine_from_its_first_row(monkeypatch):
    seen, real = [], FAST_ENGINES["tokie"]

    def load(spec):
        to_ids = real.load(spec)
        return lambda texts: seen.extend(texts) or to_ids(texts)

    monkeypatch.setitem(FAST_ENGINES, "tokie", replace(real, load=load))
    auto, source = PolicyTokenizer(stock("bert")), dataset_of([f"{number} {LONG * 3}" for number in range(3000)])
    auto.prepare(source.shuffle(seed=0).select(range(100)), TASK)
    assert seen == []
    auto.prepare(source, TASK)
    assert set(source["text"]) <= set(seen)


def test_the_choice_survives_pickling_and_another_policy():
    for engine in ("tokie", "tokenizers"):
        assert pickle.loads(pickle.dumps(forced("bert", engine))).with_policy(Policy(8)).engine == engine


def test_engines_do_not_share_a_cache():
    source = dataset_of(TEXTS)
    assert len({forced("bert", engine).prepare(source, TASK)._fingerprint for engine in ("tokie", "tokenizers")}) == 2


def test_the_probe_tries_the_users_added_tokens(faulty):
    faulty("<chai>")
    tokenizer = copy.deepcopy(stock("bert"))
    tokenizer.add_tokens(["<chai>"])
    assert PolicyTokenizer(tokenizer).engine == "tokenizers"
    with pytest.raises(HfpadError, match="tokie gives wrong ids for '<chai>"):
        PolicyTokenizer(tokenizer, engine="tokie")


@pytest.fixture
def probes(monkeypatch):
    """Grows by one each time that an engine is probed."""
    seen, probe_texts = [], checked_engine._probe_texts
    monkeypatch.setattr(checked_engine, "_probe_texts", lambda backend: seen.append(1) or probe_texts(backend))
    return seen


def engine_of(tokenizer):
    return checked_engine.CheckedEngine(RustEngine(tokenizer), "auto").name


def test_a_verdict_holds_for_one_tokenizer_and_one_release(probes, monkeypatch):
    assert [engine_of(stock("bert")), engine_of(stock("bert")), len(probes)] == ["tokie", "tokie", 1]
    other = copy.deepcopy(stock("bert"))
    other.add_tokens(["<chai>"])
    assert (engine_of(other), len(probes)) == ("tokie", 2)
    monkeypatch.setattr(verdicts, "__version__", "99")
    assert (engine_of(other), len(probes)) == ("tokie", 3)


def test_a_failed_probe_is_remembered(probes, faulty):
    faulty("camelCase")
    assert [engine_of(stock("bert")), engine_of(stock("bert")), len(probes)] == ["tokenizers", "tokenizers", 1]


def test_with_a_cache_that_cannot_be_used_the_probe_runs_again(probes):
    datasets.config.HF_DATASETS_CACHE.write_text("a file, where a folder should be")
    assert [engine_of(stock("bert")), engine_of(stock("bert")), len(probes)] == ["tokie", "tokie", 2]


def trapped_splits(folder):
    """On disk, with one wrong row where the sample misses it, long before a block of them."""
    train = [TRAP, *(f"row {number}" for number in range(1, 1000))]
    test = [*train, *(f"{TRAP} {number}" for number in range(1000))]
    datasets.DatasetDict(train=dataset_of(train), test=dataset_of(test)).save_to_disk(folder)
    return datasets.load_from_disk(folder)


@pytest.mark.parametrize("num_proc", [None, 2])
def test_after_a_difference_prepare_keeps_and_caches_no_doubtful_row(faulty, tmp_path, num_proc):
    faulty()
    auto, splits = PolicyTokenizer(stock("bert")), trapped_splits(tmp_path)
    assert auto.engine == "tokie"
    with pytest.warns(HfpadWarning, match="tokie gave wrong ids for \"It's a trap \\d"):
        prepared = auto.prepare(splits, TASK, num_proc=num_proc)
    for name, split in splits.items():
        assert ids_of(prepared[name]) == stock("bert")(list(split["text"]))["input_ids"]
    assert (auto.engine, Ledger.of(prepared).rows_in) == ("tokenizers", 3000)
    in_use = {Path(file["filename"]) for split in prepared.values() for file in split.cache_files}
    assert set(tmp_path.glob("*/cache-*")) == in_use


def test_a_forced_engine_raises_and_caches_nothing(faulty, tmp_path):
    faulty()
    with pytest.raises(EngineError, match="engine='tokenizers'"):
        PolicyTokenizer(stock("bert"), engine="tokie").prepare(trapped_splits(tmp_path), TASK)
    assert list(tmp_path.glob("*/cache-*")) == []


def test_a_stream_stops_at_a_difference_even_when_skipping(faulty):
    faulty()
    auto = PolicyTokenizer(stock("bert"))
    stream = auto.prepare(dataset_of([TRAP]).to_iterable_dataset(), TASK, on_invalid="skip")
    with pytest.raises(EngineError, match="Discard what it made"):
        list(stream)
    assert ids_of(auto.prepare(dataset_of([TRAP]), TASK)) == stock("bert")([TRAP])["input_ids"]


def test_workers_can_fork_from_a_process_that_used_the_engine():
    fast, source = forced("smollm", "fastokens"), dataset_of([f"{number} {LONG * 4}" for number in range(1000)])
    assert ids_of(fast.prepare(source, TASK)) == ids_of(fast.prepare(source, TASK, num_proc=2))
