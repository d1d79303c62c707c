"""A step of TRL's GRPOTrainer on few-shot GSM8K prompts: plain, and under the mixin with shared prefixes.

python recipes/benchmarks/grpo.py
"""

from __future__ import annotations

import tempfile
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import datasets
import torch
import transformers
import trl
from epoch import arguments
from harness import table
from once import NAME, few_shot, lines, load

import hfpad

PROMPTS, COMPLETIONS, NEW_TOKENS = 2, 8, 32


class GRPOTrainer(hfpad.TrainerMixin, trl.GRPOTrainer):
    """TRL's, with hfpad's arguments."""


def digits(completions: list[str], **_: Any) -> list[float]:
    """A reward that differs within each group, so that there is a gradient to compare."""
    return [float(sum(map(str.isdigit, completion))) for completion in completions]


def step(kind: type, folder: str, **options: Any) -> tuple[Counter[str], torch.Tensor]:
    """The seconds of one step and of the rollouts in it, the tokens of its training passes, and its gradient."""
    prompts = [few_shot(row["question"]) for row in lines("gsm8k_train_3000.jsonl")[3 : 3 + PROMPTS]]
    sizes = {
        "gradient_accumulation_steps": PROMPTS,
        "num_generations": COMPLETIONS,
        "max_completion_length": NEW_TOKENS,
    }
    args = arguments(folder, COMPLETIONS, trl.GRPOConfig, gradient_checkpointing=False, bf16=False, **sizes)
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(NAME), datasets.Dataset.from_dict({"prompt": prompts})
    trainer = kind(load(), digits, args, rows, processing_class=tokenizer, **options)
    totals: Counter[str] = Counter()
    gradients: list[torch.Tensor] = []

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            started, result = time.perf_counter(), function(*args)
            totals[name] += time.perf_counter() - started
            return result

        return run

    def count(module: torch.nn.Module, inputs: Any) -> None:
        totals["tokens"] += inputs[0].shape[:2].numel() * torch.is_grad_enabled()

    class Keeper(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
            gradients.extend(weight.grad.flatten().clone() for weight in trainer.model.parameters())

    trainer.training_step = timed("step", trainer.training_step)
    trainer._generate_and_score_completions = timed("rollouts", trainer._generate_and_score_completions)
    trainer.model.model.layers[0].mlp.register_forward_pre_hook(count)
    trainer.add_callback(Keeper())
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    totals["passes"] = totals["step"] - totals["rollouts"]
    return totals, torch.cat(gradients)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        (ours, gradient), (plain, expected) = (
            step(GRPOTrainer, folder, share_prefixes=True),
            step(trl.GRPOTrainer, folder),
        )
    names = {"passes": "the training passes", "step": "the step, with its generation"}
    rows = [(names[key], f"{plain[key]:.1f} s", f"{ours[key]:.1f} s", f"{plain[key] / ours[key]:.2f}") for key in names]
    table(("GRPO", "plain `GRPOTrainer`", "hfpad", "times as fast"), *rows)
    error = torch.dist(gradient, expected) / expected.norm()
    print(f"The passes compute {ours['tokens']:,} tokens in place of {plain['tokens']:,}.")
    print(f"The relative error of the gradient is {error:.0e}.")


if __name__ == "__main__":
    main()
