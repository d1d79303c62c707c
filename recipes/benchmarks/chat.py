"""Chat: labelling conversations, against `apply_chat_template` with generation markers, and what a limit costs.

python recipes/benchmarks/chat.py
"""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path

import datasets
import transformers
import trl
from harness import data_file, race, table

import hfpad

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
WITH_MARKERS = Path(trl.__file__).parent / "chat_templates" / "qwen2_5_training.jinja"


def dataset_of(conversations: list[list[dict]]) -> datasets.Dataset:
    return datasets.Dataset.from_dict({"messages": conversations})


def speed(dialogues: list[list[dict]]) -> None:
    stock = transformers.AutoTokenizer.from_pretrained(NAME)
    stock.chat_template = WITH_MARKERS.read_text("utf-8")
    tok = hfpad.PolicyTokenizer(stock, hfpad.Policy(1_000_000))
    turns = [message for messages in dialogues for message in messages if message["role"] != "system"]

    def masked(row: dict) -> dict:
        return stock.apply_chat_template(row["messages"], return_assistant_tokens_mask=True)

    results = []
    for name, conversations in {
        f"{len(dialogues)} dialogues": dialogues,
        "one of 500 turns": [turns[:500]],
        "one of 5,000 turns": [turns[:5000]],
    }.items():
        data = dataset_of(conversations)
        ways = partial(data.map, masked, new_fingerprint="stock"), partial(tok.prepare, data, hfpad.tasks.Chat())
        assert ways[0]()["input_ids"][:] == ways[1]()["input_ids"][:]
        theirs, ours = race(*ways, rounds=3)
        results.append((name, f"{theirs:.2f} s", f"{ours:.2f} s", f"{theirs / ours:.2f}"))
    table(("labelling conversations", "stock map", "hfpad", "times as fast"), *results)


def kept(dialogues: list[list[dict]]) -> None:
    tok, results = hfpad.PolicyTokenizer.from_pretrained(NAME), []
    for name, policy in {
        "no limit": hfpad.Policy(),
        "cut at 256": hfpad.Policy(256),
        "`Windows(64)` of 256": hfpad.Policy(256, windows=hfpad.Windows(64)),
    }.items():
        rows = tok.with_policy(policy).prepare(dataset_of(dialogues), hfpad.tasks.Chat())
        targets = sum(label != -100 for labels in rows["labels"] for label in labels)
        results.append((name, f"{len(rows):,}", f"{sum(rows['length']):,}", f"{targets:,}"))
    table(("the dialogues", "rows", "tokens", "targets"), *results)


def main() -> None:
    dialogues = [json.loads(line)["messages"] for line in data_file("sgd_chat.jsonl").read_text("utf-8").splitlines()]
    speed(dialogues)
    kept(dialogues)


if __name__ == "__main__":
    main()
