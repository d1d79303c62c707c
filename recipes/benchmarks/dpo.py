"""A step of TRL's own DPOTrainer on GSM8K pairs, with a plain model and with one that shares prefixes.

python recipes/benchmarks/dpo.py [STEPS]
"""

from __future__ import annotations

import copy
import json
import sys
import tempfile
from functools import partial
from itertools import islice
from statistics import mean
from typing import Any

import datasets
import torch
import transformers
import trl
from harness import data_file, race, table

import hfpad

MODEL, PAIRS_IN_A_STEP = "HuggingFaceTB/SmolLM2-135M-Instruct", 4


def pairs(count: int) -> datasets.Dataset:
    with data_file("gsm8k_solutions_500.jsonl").open(encoding="utf-8") as file:
        problems = [json.loads(line) for line in islice(file, count)]
    return datasets.Dataset.from_list(
        [
            {
                "prompt": [{"role": "user", "content": problem["question"]}],
                "chosen": [{"role": "assistant", "content": problem["ground_truth"]}],
                "rejected": [{"role": "assistant", "content": problem["6b_finetuning"]["solution"]}],
            }
            for problem in problems
        ]
    )


def step(trainer: Any, rows: list[dict[str, Any]]) -> None:
    """The reference model's forward pass, and the model's forward and backward passes, without the optimizer."""
    trainer.compute_loss(trainer.model.train(), trainer.data_collator(rows)).backward()


def gradient(trainer: Any) -> torch.Tensor:
    return torch.cat([weight.grad.flatten() for weight in trainer.model.parameters()])


def main(steps: int = 2) -> None:
    stock = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer, data = transformers.AutoTokenizer.from_pretrained(MODEL), pairs(steps * PAIRS_IN_A_STEP)

    def model(shares: bool) -> Any:
        return hfpad.padding_free(copy.deepcopy(stock), enabled=shares, share_prefixes=shares)

    ways = {"the model and the reference share": (True, True), "only the model shares": (True, False)}
    with tempfile.TemporaryDirectory() as folder:
        args = trl.DPOConfig(folder, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none")
        plain, *sharing = trainers = [
            trl.DPOTrainer(*map(model, way), args=copy.copy(args), train_dataset=data, processing_class=tokenizer)
            for way in ((False, False), *ways.values())
        ]
        rows, seconds = list(plain.train_dataset), []
        for trainer in trainers:  # to warm up
            step(trainer, [{name: rows[0][name][:8] for name in ("prompt_ids", "chosen_ids", "rejected_ids")}])
        for start in range(0, len(rows), PAIRS_IN_A_STEP):
            batch = rows[start : start + PAIRS_IN_A_STEP]
            seconds.append(race(*(partial(step, trainer, batch) for trainer in trainers), rounds=1))
    plain_time, *times = map(mean, zip(*seconds, strict=True))
    lines = [("plain `DPOTrainer`", f"{plain_time:.1f} s", "", "")]
    for name, trainer, time in zip(ways, sharing, times, strict=True):
        error = torch.dist(gradient(trainer), gradient(plain)) / gradient(plain).norm()
        lines.append((name, f"{time:.1f} s", f"{error:.0e}", f"{plain_time / time:.2f}"))
    table(("a DPO step", "time", "relative error of the gradient", "times as fast"), *lines)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
