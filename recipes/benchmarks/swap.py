"""Stock code on PEP paragraphs, with `hfpad.AutoTokenizer` in place of the stock tokenizer, on one core.

python recipes/benchmarks/swap.py
"""

from __future__ import annotations

import random
from functools import partial
from typing import Any

import datasets
import torch
import transformers
from harness import race, table, use_one_core, workloads

import hfpad

BPE, WORDPIECE = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilbert-base-uncased"


def mapped(dataset: datasets.Dataset, tok: Any) -> datasets.Dataset:
    def tokenize(block: dict[str, Any]) -> Any:
        return tok(block["text"], truncation=True, max_length=512)

    return dataset.map(tokenize, batched=True, remove_columns=["text"], new_fingerprint="given")


def report_maps(dataset: datasets.Dataset) -> None:
    rows = []
    for name in (BPE, WORDPIECE):
        ours = [hfpad.AutoTokenizer.from_pretrained(name, engine=engine) for engine in ("tokenizers", "auto")]
        runs = [partial(mapped, dataset, tok) for tok in (transformers.AutoTokenizer.from_pretrained(name), *ours)]
        expected, *results = (run() for run in runs)
        assert all(result.data.table.equals(expected.data.table) for result in results)
        stock, plain, fast = race(*runs, rounds=3)
        rows.append((name.split("/")[-1], *(f"{time:.2f} s" for time in (stock, plain, fast)), f"{stock / fast:.1f}"))
    table(("a batched `map`", "stock", "hfpad", "hfpad[fast]", "times as fast"), *rows)


def report_collator(dataset: datasets.Dataset) -> None:
    tokenizers = [kind.AutoTokenizer.from_pretrained(WORDPIECE) for kind in (transformers, hfpad)]
    rows = mapped(dataset.select(random.Random(0).sample(range(len(dataset)), 2976)), tokenizers[0]).to_list()
    batches = [[{**row, "label": 1} for row in rows[start : start + 32]] for start in range(0, len(rows), 32)]
    stock, ours = map(transformers.DataCollatorWithPadding, tokenizers)
    for batch in batches:
        torch.testing.assert_close(dict(ours(batch)), dict(stock(batch)))
    times = race(lambda: [*map(stock, batches)], lambda: [*map(ours, batches)], rounds=9)
    row = ("32 rows", *(f"{time / len(batches) * 1e6:,.0f} µs" for time in times), f"{times[0] / times[1]:.1f}")
    table(("`DataCollatorWithPadding`", "stock", "hfpad", "times as fast"), row)


def main() -> None:
    use_one_core()
    dataset = datasets.Dataset.from_dict({"text": workloads()["PEP paragraphs"]})
    report_maps(dataset)
    report_collator(dataset)


if __name__ == "__main__":
    main()
