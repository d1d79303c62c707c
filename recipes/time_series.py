"""Classify time series of uneven lengths: batches by length and masks, with no tokenizer.

python recipes/time_series.py series.jsonl

A row is {"frames": [[0.1, 0.4], [0.2, 0.3], ...], "label": 0}: a vector for each step in time, and a class id.
"""

from __future__ import annotations

import argparse
import json

import common
import torch

import hfpad


class Classifier(torch.nn.Module):
    def __init__(self, features: int, classes: int, hidden: int = 64) -> None:
        super().__init__()
        self.gru = torch.nn.GRU(features, hidden, batch_first=True)
        self.head = torch.nn.Linear(hidden, classes)

    def forward(self, frames: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        states, _ = self.gru(frames)  # It reads from the left, so padding on the right changes no real state.
        return self.head(hfpad.masks.mean_pool(states, attention_mask))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a file, a folder, or a hub dataset's name")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=32, help="the rows in a batch, on average")
    args = parser.parse_args()

    torch.manual_seed(0)
    data = common.train_and_test(args.data)
    train, test = (
        hfpad.make_loader(data[split], hfpad.Policy(), batch_size=args.batch_size, max_tokens="auto")
        for split in ("train", "test")
    )
    model = Classifier(features=len(data["train"][0]["frames"][0]), classes=max(data["train"]["label"]) + 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(args.epochs):
        for batch in train:
            logits = model(batch["frames"], batch["attention_mask"])
            # Batches differ in size. Dividing by a constant gives every row the same weight.
            loss = torch.nn.functional.cross_entropy(logits, batch["labels"], reduction="sum") / args.batch_size
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    with torch.no_grad():
        right = [model(batch["frames"], batch["attention_mask"]).argmax(-1) == batch["labels"] for batch in test]
    print(json.dumps({"accuracy": torch.cat(right).float().mean().item()}))


if __name__ == "__main__":
    main()
