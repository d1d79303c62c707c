"""Packing and padding-free training: rows, fill, time to pack, and a training step.

python recipes/benchmarks/pack.py
"""

from __future__ import annotations

import copy
import json
import random
from functools import partial

import datasets
import numpy as np
import torch
import transformers
import trl
from harness import data_file, race, table, workloads

import hfpad

HISTOGRAMS = {"wikipedia": ("Wikipedia", 8_138_483), "squad_1_1": ("SQuAD 1.1", 40_631)}
LLAMA = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 704}
VOCABULARY = 1024  # With 50,000 tokens the output layer would be most of this model, whatever the batching.


def rows() -> None:
    histograms, results = json.loads(data_file("length_histograms.json").read_bytes())["histograms"], []
    for key, (name, best_fit) in HISTOGRAMS.items():
        counts, limit = histograms[key]["counts"], histograms[key]["max_length"]
        taken = hfpad.plan_packs(np.repeat(np.arange(1, limit + 1), counts), limit).max() + 1
        results.append((name, f"{best_fit:,}", f"{taken:,}"))
    table(("rows for a histogram", "best-fit decreasing", "hfpad"), *results)


def packing(prepared: datasets.Dataset) -> None:
    chosen = np.random.default_rng(0).integers(len(prepared), size=200_000)
    data = datasets.Dataset(prepared.select_columns("input_ids").data.table.take(chosen))
    tokens = int(np.array(prepared["length"][:])[chosen].sum())
    ways = partial(trl.pack_dataset, data, 512), partial(hfpad.pack, data, 512)
    (theirs, ours), (their_fill, our_fill) = race(*ways), (tokens / len(way()) / 512 for way in ways)
    fills = f"{their_fill:.2%}", f"{our_fill:.3%}"
    times = f"{theirs:.2f} s", f"{ours:.2f} s", f"{theirs / ours:.1f}"
    table(("fill", "TRL", "hfpad"), ("200,000 GSM8K rows into 512", *fills))
    table(("packing", "TRL", "hfpad", "times as fast"), ("200,000 GSM8K rows into 512", *times))


def steps(prepared: datasets.Dataset, tok: hfpad.PolicyTokenizer) -> None:
    """Forward and backward over the same few batches."""
    every, draw = prepared["input_ids"][:], random.Random(0)
    batches = [[{"input_ids": [id % VOCABULARY for id in ids]} for ids in draw.sample(every, 32)] for _ in range(6)]
    widths = [round(sum(len(row["input_ids"]) for row in batch) / 32) for batch in batches]
    stock = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **LLAMA))
    free = hfpad.padding_free(copy.deepcopy(stock))
    padder = hfpad.Collator(tok, task="causal_lm")
    flattener = hfpad.Collator(tok.with_policy(hfpad.Policy(padding=hfpad.Padding("free"))), task="causal_lm")

    def padded(batch: list[dict]) -> dict:
        made = padder(batch)
        return {**made, "input_ids": made["input_ids"] % VOCABULARY}

    def train(model: torch.nn.Module, batch: dict) -> None:
        model.zero_grad()
        model(**batch).loss.backward()

    peers = {
        "`DataCollatorWithFlattening` on SDPA": list(map(transformers.DataCollatorWithFlattening(), batches)),
        "random dynamic padding": list(map(padded, batches)),
        "equal rows with as many tokens": [padded([{"input_ids": [1] * width}] * 32) for width in widths],
    }
    # A race for each batch: a shared machine's speed drifts within the time of all six.
    races = [
        race(partial(train, free, flattener(batch)), *(partial(train, stock, each) for each in theirs), rounds=8)
        for batch, *theirs in zip(batches, *peers.values(), strict=True)
    ]
    ours, *times = np.mean(races, axis=0)
    table(
        ("a training step against", "its time", "hfpad", "times as fast"),
        *(
            (name, f"{time:.2f} s", f"{ours:.2f} s", f"{time / ours:.2f}")
            for name, time in zip(peers, times, strict=True)
        ),
    )


def main() -> None:
    tok = hfpad.PolicyTokenizer.from_pretrained("distilbert/distilgpt2", hfpad.Policy(512))
    prepared = {
        name: tok.prepare(datasets.Dataset.from_dict({"text": texts}), hfpad.tasks.Classification())
        for name, texts in workloads().items()
    }
    rows()
    packing(prepared["GSM8K text"])
    steps(prepared["PEP paragraphs"], tok)


if __name__ == "__main__":
    main()
