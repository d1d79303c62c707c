"""`Collator` against `DataCollatorWithPadding`, on the same Python rows, 32 to a batch.

python recipes/benchmarks/collate.py
"""

from __future__ import annotations

import random

import torch
import transformers
from harness import race, table, workloads

import hfpad

MODEL = "distilbert/distilbert-base-uncased"


def measure(texts: list[str], columns: list[str]) -> tuple[float, float]:
    """Microseconds a batch, for the stock collator and for hfpad's."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, model_input_names=["input_ids", "attention_mask"])
    stock, ours = transformers.DataCollatorWithPadding(tokenizer), hfpad.Collator(hfpad.PolicyTokenizer(tokenizer))
    encoded = tokenizer(random.Random(0).sample(texts, 2976), truncation=True)
    rows = [{**{name: encoded[name][i] for name in columns}, "labels": i % 7} for i in range(2976)]
    batches = [rows[start : start + 32] for start in range(0, len(rows), 32)]
    for batch in batches:
        torch.testing.assert_close(dict(ours(batch)), dict(stock(batch)))
    times = race(lambda: [stock(batch) for batch in batches], lambda: [ours(batch) for batch in batches], rounds=15)
    return times[0] / len(batches) * 1e6, times[1] / len(batches) * 1e6


def main() -> None:
    rows = []
    for name, texts in workloads().items():
        for kind, columns in (("ids", ["input_ids"]), ("ids and mask", ["input_ids", "attention_mask"])):
            stock, ours = measure(texts, columns)
            rows.append((f"{name}, {kind}", f"{stock:,.0f} µs", f"{ours:,.0f} µs", f"{stock / ours:.1f}"))
    table(("collating", "stock", "hfpad", "times as fast"), *rows)


if __name__ == "__main__":
    main()
