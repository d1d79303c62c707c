"""`prepare` against stock preprocessing, on one core.

python recipes/benchmarks/prepare.py [first] [document] [later] [qa]
"""

from __future__ import annotations

import multiprocessing
import random
import resource
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import datasets
import transformers
from harness import data_file, race, table, use_one_core, workloads

import hfpad
from hfpad import Policy, PolicyTokenizer, Windows, tasks

BPE, WORDPIECE = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased"
FIRST_CALL_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", BPE, WORDPIECE, "FacebookAI/xlm-roberta-base")
MAX_LENGTH, STRIDE = 512, 128
DOCUMENT_SIZE = 20_000_000


def stock_map(dataset: datasets.Dataset, function: Callable[..., Any]) -> datasets.Dataset:
    # With a fingerprint given, stock is not charged for hashing its tokenizer.
    return dataset.map(function, batched=True, remove_columns=dataset.column_names, new_fingerprint="stock")


def assert_same(ours: datasets.Dataset, theirs: datasets.Dataset, column: str = "input_ids") -> None:
    assert ours.data[column].to_pylist() == theirs.data[column].to_pylist(), column


def checksum(prepared: datasets.Dataset) -> int:
    ids = prepared.data["input_ids"].combine_chunks()
    return zlib.crc32(ids.flatten().to_numpy().astype("int64"), zlib.crc32(ids.value_lengths().to_numpy()))


def first_call(model: str, is_ours: bool) -> tuple[float, float, int, str]:
    """In a new process with an empty cache: the seconds to load and to tokenize, the ids' checksum, and the engine."""
    dataset = datasets.Dataset.from_dict({"text": workloads()["PEP paragraphs"]})
    with tempfile.TemporaryDirectory() as datasets.config.HF_DATASETS_CACHE:
        started = time.perf_counter()
        if is_ours:
            tok = PolicyTokenizer.from_pretrained(model, Policy(MAX_LENGTH))
            loaded = time.perf_counter()
            prepared = tok.prepare(dataset, tasks.Classification())
        else:
            tok = transformers.AutoTokenizer.from_pretrained(model)
            loaded = time.perf_counter()
            prepared = stock_map(dataset, lambda block: tok(block["text"], truncation=True, max_length=MAX_LENGTH))
        return loaded - started, time.perf_counter() - loaded, checksum(prepared), tok.engine if is_ours else ""


def later_calls(model: str, texts: list[str]) -> list[float]:
    """The seconds of stock, of the backend alone, and of hfpad without the extra and with it."""
    dataset, stock = datasets.Dataset.from_dict({"text": texts}), transformers.AutoTokenizer.from_pretrained(model)
    fast, plain = (PolicyTokenizer(stock, Policy(MAX_LENGTH), engine=engine) for engine in ("auto", "tokenizers"))
    backend = transformers.AutoTokenizer.from_pretrained(model).backend_tokenizer
    backend.no_truncation()
    backend.no_padding()

    def mapped() -> datasets.Dataset:
        return stock_map(dataset, lambda block: stock(block["text"], truncation=True, max_length=MAX_LENGTH))

    def backend_alone() -> None:
        for start in range(0, len(texts), 1000):
            backend.encode_batch_fast(texts[start : start + 1000])

    with_extra, without = (partial(tok.prepare, dataset, tasks.Classification()) for tok in (fast, plain))
    assert_same(with_extra(), mapped())
    return race(mapped, backend_alone, without, with_extra, rounds=3)


def stock_qa_features(tokenizer: Any, block: dict[str, Any]) -> Any:
    """Windows, with each answer's first and last token, found through their offsets."""
    options = {"truncation": "only_second", "max_length": 384, "stride": STRIDE, "return_offsets_mapping": True}
    features = tokenizer(block["question"], block["context"], return_overflowing_tokens=True, **options)
    positions = []
    for row, example in enumerate(features["overflow_to_sample_mapping"]):
        answers, spans = block["answers"][example], features["offset_mapping"][row]
        start = answers["answer_start"][0]
        stop = start + len(answers["text"][0])
        context = [column for column, text in enumerate(features.sequence_ids(row)) if text == 1]
        if spans[context[0]][0] <= start and stop <= spans[context[-1]][1]:
            first = next(column for column in context if spans[column][1] > start)
            positions.append((first, next(column for column in reversed(context) if spans[column][0] < stop)))
        else:
            positions.append((0, 0))
    features["start_positions"], features["end_positions"] = map(list, zip(*positions, strict=True))
    return features


def qa_features() -> list[float]:
    """The seconds of stock and of hfpad."""
    dataset = hfpad.read_squad(data_file("xquad.en.json"))
    stock = transformers.AutoTokenizer.from_pretrained(WORDPIECE)
    theirs = partial(stock_map, dataset, partial(stock_qa_features, stock))
    ours = partial(PolicyTokenizer(stock, Policy.for_qa()).prepare, dataset, tasks.QuestionAnswering(answers="answers"))
    for column in ("input_ids", "start_positions", "end_positions"):
        assert_same(ours(), theirs(), column)
    return race(theirs, ours, rounds=9)


def one_document(engine: str | None) -> tuple[float, float, int]:
    """The seconds, the process's peak megabytes and a checksum of the ids, for an engine of hfpad or for stock."""
    paragraphs = workloads()["PEP paragraphs"]
    document = "\n\n".join(random.Random(0).choices(paragraphs, k=DOCUMENT_SIZE // 100))[:DOCUMENT_SIZE]
    dataset, stock = datasets.Dataset.from_dict({"text": [document]}), transformers.AutoTokenizer.from_pretrained(BPE)
    started = time.perf_counter()
    if engine:
        tok = PolicyTokenizer(stock, Policy(MAX_LENGTH, windows=Windows(STRIDE)), engine=engine)
        windows = tok.prepare(dataset, tasks.Classification())
    else:
        options = {"truncation": True, "max_length": MAX_LENGTH, "stride": STRIDE, "return_overflowing_tokens": True}
        windows = stock_map(dataset, lambda block: stock(block["text"], **options))
    seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds, peak / 1e6, checksum(windows)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def report_first_calls() -> None:
    rows = []
    for model in FIRST_CALL_MODELS:
        runs = [[in_new_process(first_call, model, is_ours) for is_ours in (False, True)] for _ in range(3)]
        assert len({run[2] for pair in runs for run in pair}) == 1
        stock, ours = (min((pair[side][:2] for pair in runs), key=sum) for side in (0, 1))
        times = (f"{load:.2f} + {call:.2f} s" for load, call in (stock, ours))
        rows.append((model.split("/")[-1], runs[0][1][3], *times, f"{sum(stock) / sum(ours):.2f}"))
    table(("loading + the first `prepare`", "engine", "stock", "hfpad[fast]", "times as fast"), *rows)


def report_document() -> None:
    stock, *ours = (in_new_process(one_document, engine) for engine in (None, "tokenizers", "auto"))
    rows = [("stock", f"{stock[0]:.1f} s", f"{stock[1]:,.0f} MB", "", "")]
    for name, (seconds, peak, ids) in zip(("hfpad", "hfpad[fast]"), ours, strict=True):
        assert ids == stock[2]
        ratios = f"{stock[0] / seconds:.1f}", f"{peak / stock[1]:.2f}"
        rows.append((name, f"{seconds:.1f} s", f"{peak:,.0f} MB", *ratios))
    table(("20 MB into windows", "time", "peak of the process", "times as fast", "share of memory"), *rows)


def report_later_calls() -> None:
    texts, rows = workloads(), []
    for model in (BPE, WORDPIECE):
        for name in ("PEP paragraphs", "GSM8K text"):
            times = later_calls(model, texts[name])
            job, ratio = f"{model.split('/')[-1]}, {name}", times[0] / times[-1]
            rows.append((job, *(f"{seconds:.2f} s" for seconds in times), f"{ratio:.1f}"))
    table(("later calls", "stock map", "encode_batch_fast", "hfpad", "hfpad[fast]", "times as fast"), *rows)


def report_qa() -> None:
    stock, ours = qa_features()
    row = ("XQuAD English", f"{stock:.2f} s", f"{ours:.2f} s", f"{stock / ours:.1f}")
    table(("QA features", "stock map", "hfpad", "times as fast"), row)


PARTS = {"first": report_first_calls, "document": report_document, "later": report_later_calls, "qa": report_qa}

if __name__ == "__main__":
    use_one_core()
    for part in sys.argv[1:] or PARTS:  # The document comes early, because a new process inherits this one's peak.
        PARTS[part]()
