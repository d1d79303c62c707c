"""Batching by length, at 32 rows a batch: padding, balance between ranks, loading and planning.

python recipes/benchmarks/batch.py
"""

from __future__ import annotations

import tempfile
from collections import deque
from collections.abc import Iterable

import datasets
import numpy as np
import torch
import transformers
from harness import race, table, workloads
from torch.utils.data import BatchSampler, DataLoader, RandomSampler
from transformers.trainer_pt_utils import BatchRebalanceSampler, LengthGroupedSampler

import hfpad

ROWS, RANKS = 32, 4


def cells(batches: Iterable[list[int]], lengths: np.ndarray) -> np.ndarray:
    return np.array([len(batch) * lengths[batch].max(initial=0) for batch in batches])


def stock_grouped(lengths: list[int]) -> BatchSampler:
    return BatchSampler(LengthGroupedSampler(ROWS, lengths=lengths), ROWS, drop_last=False)


def padding(lengths: np.ndarray) -> list[str]:
    torch.manual_seed(0)
    samplers = (
        BatchSampler(RandomSampler(lengths), ROWS, drop_last=False),
        stock_grouped(lengths.tolist()),
        hfpad.LengthBatchSampler(lengths, batch_size=ROWS),
    )
    shares = [1 - lengths.sum() / cells(sampler, lengths).sum() for sampler in samplers]
    return [f"{share:.1%}" for share in shares]


def balance(lengths: np.ndarray) -> list[str]:
    """The padding share, and the share of time that ranks wait for the one with the most cells."""
    samplers = (
        lambda rank: BatchRebalanceSampler(lengths.tolist(), ROWS * RANKS, RANKS, 1, rank=rank, drop_last=False),
        lambda rank: hfpad.LengthBatchSampler(lengths, batch_size=ROWS, rank=rank, world_size=RANKS),
        lambda rank: hfpad.LengthBatchSampler(
            lengths, max_tokens=int(lengths.mean() * ROWS), rank=rank, world_size=RANKS
        ),
    )
    results = []
    for sampler in samplers:
        batches = [list(sampler(rank)) for rank in range(RANKS)]
        used = np.array([cells(own, lengths) for own in batches])
        real = sum(lengths[batch].sum() for own in batches for batch in own)
        results.append(f"{1 - real / used.sum():.1%}, {1 - used.mean(0).sum() / used.max(0).sum():.1%}")
    return results


def loading(prepared: datasets.Dataset, tok: hfpad.PolicyTokenizer) -> list[str]:
    """One epoch from a dataset on disk to tensors, making the loader included."""
    collator = transformers.DataCollatorWithPadding(tok.tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        prepared.save_to_disk(folder)
        stored = datasets.load_from_disk(folder)
        inputs = stored.select_columns(["input_ids", "labels"])
        stock, ours = race(
            lambda: deque(DataLoader(inputs, ROWS, shuffle=True, collate_fn=collator), maxlen=0),
            lambda: deque(hfpad.make_loader(stored, tok, batch_size=ROWS), maxlen=0),
        )
    return [f"{stock * 1000:,.0f} ms", f"{ours * 1000:.0f} ms", f"{stock / ours:.1f}"]


def planning(lengths: np.ndarray) -> list[str]:
    """From lengths to every batch of an epoch. Both are given a list."""
    many = np.random.default_rng(0).choice(lengths, 10_000_000).tolist()
    stock, ours = race(
        lambda: deque(stock_grouped(many), maxlen=0),
        lambda: deque(hfpad.LengthBatchSampler(many, batch_size=ROWS), maxlen=0),
    )
    return [f"{stock:.1f} s", f"{ours:.1f} s", f"{stock / ours:.1f}"]


def main() -> None:
    tok = hfpad.PolicyTokenizer.from_pretrained("distilbert/distilgpt2", hfpad.Policy(512))
    prepared = {
        name: tok.prepare(
            datasets.Dataset.from_dict({"text": texts, "label": [0] * len(texts)}),
            hfpad.tasks.Classification(label="label"),
        )
        for name, texts in workloads().items()
    }
    lengths = {name: np.array(rows["length"][:]) for name, rows in prepared.items()}
    table(("padding", "random", "stock grouping", "hfpad"), *((n, *padding(v)) for n, v in lengths.items()))
    table(
        ("padding, waiting", "batch_rebalance", "hfpad, 32 rows", "hfpad, as many tokens"),
        *((name, *balance(sizes)) for name, sizes in lengths.items()),
    )
    table(
        ("an epoch's batches", "stock", "hfpad", "times as fast"),
        *((f"loading {name}", *loading(rows, tok)) for name, rows in prepared.items()),
        ("planning 10 million rows", *planning(lengths["PEP paragraphs"])),
    )


if __name__ == "__main__":
    main()
