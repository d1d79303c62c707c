"""What `hfpad.check` costs, in training steps of the setup that it checks.

python recipes/benchmarks/check.py
"""

from __future__ import annotations

import tempfile
import time
from itertools import pairwise
from statistics import median

import datasets
import transformers
from harness import table, workloads

import hfpad

MODEL, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 3


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.times.append(time.perf_counter())


def measure(texts: list[str], accumulation: int, rows: int) -> tuple[object, ...]:
    """The first `check` of a Trainer, and the median of its steps after the first."""
    tokenizer, clock = transformers.AutoTokenizer.from_pretrained(MODEL), Clock()
    ids = tokenizer([text + tokenizer.eos_token for text in texts])["input_ids"]
    with tempfile.TemporaryDirectory() as folder:
        settings = {"max_steps": STEPS + 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        trainer = transformers.Trainer(
            transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
            transformers.TrainingArguments(
                folder, per_device_train_batch_size=rows, gradient_accumulation_steps=accumulation, **settings
            ),
            transformers.DataCollatorForSeq2Seq(tokenizer),
            datasets.Dataset.from_dict({"input_ids": ids, "labels": ids}),
            callbacks=[clock],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        started = time.perf_counter()
        result = hfpad.check(trainer)
        seconds = time.perf_counter() - started
        assert result.ok, result
        assert "padding_changes_output" in result.passed, result
        trainer.train()
    step = median(after - before for before, after in pairwise(clock.times))
    return f"{seconds:.1f} s", f"{step:.1f} s", f"{seconds / step:.1f}"


if __name__ == "__main__":
    texts = workloads()
    runs = [("Banking77", 1, 1), ("Banking77", 1, 4), ("Banking77", 2, 4), ("GSM8K text", 1, 4)]
    table(
        ("SmolLM2-135M, micro-batches × rows", "check", "one step", "check, in steps"),
        *((f"{name}, {steps} × {rows}", *measure(texts[name], steps, rows)) for name, steps, rows in runs),
    )
