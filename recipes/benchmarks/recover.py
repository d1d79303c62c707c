"""What it costs to recover from running out of memory, in the backward pass of a small Llama.

python recipes/benchmarks/recover.py
"""

from __future__ import annotations

import resource
import sys
import tempfile
import time

import datasets
import torch
import transformers
from epoch import arguments
from harness import table
from prepare import in_new_process

import hfpad

ROWS, WIDTH = 16, 256
SIZE = {"hidden_size": 512, "num_hidden_layers": 6, "num_attention_heads": 8, "intermediate_size": 2048}


def step(kind: str, fails: bool) -> tuple[float, float]:
    """The seconds of one step of two micro-batches, and the peak of the process in bytes."""
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1000, **SIZE))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1000, (ROWS, WIDTH)).tolist()]
    passes = []

    def fail(gradient: torch.Tensor) -> None:
        passes.append(True)
        if fails and len(passes) == 2:  # the worst moment: nearly all of the step's work is done
            raise torch.OutOfMemoryError("Out of memory.")

    model.model.layers[0].mlp.up_proj.weight.register_hook(fail)
    with tempfile.TemporaryDirectory() as folder:
        args = arguments(folder, ROWS // 2, gradient_accumulation_steps=2)
        package = hfpad if kind == "hfpad" else transformers
        trainer = package.Trainer(model, args, transformers.default_data_collator, datasets.Dataset.from_list(rows))
        trainer.remove_callback(transformers.PrinterCallback)
        started = time.perf_counter()
        trainer.train()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - started, peak


def main() -> None:
    ways = {"stock Trainer": ("stock", False), "hfpad": ("hfpad", False), "hfpad, out of memory once": ("hfpad", True)}
    results = {name: in_new_process(step, *way) for name, way in ways.items()}
    rows = ((name, f"{seconds:.1f} s", f"{peak / 1e9:.2f} GB") for name, (seconds, peak) in results.items())
    table(("one step", "time", "peak of the process"), *rows)


if __name__ == "__main__":
    main()
