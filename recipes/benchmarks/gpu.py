"""Training speed and peak memory on one GPU, with a random decoder of 1.2 billion parameters. It needs no download.

python recipes/benchmarks/gpu.py [--rows 16] [--steps 30] [--rehearse]

It writes its table into docs/gpu.md. A rehearsal runs a tiny model on the CPU, and only prints.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import io
import re
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import tokenizers
import torch
import transformers
from harness import table

import hfpad

PAGE = Path(__file__).parents[2] / "docs" / "gpu.md"
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
REPLIES = 8  # to each shared prompt
PADDED, FLASH = "stock, padded", "stock, flattened for FlashAttention"
HFPAD = {
    "hfpad, flat": {"share_prefixes": False, "head_at_targets": False},
    "hfpad, shared": {"share_prefixes": True, "head_at_targets": False},
    "hfpad, shared, head at targets": {"share_prefixes": True},
}


@dataclass(frozen=True)
class Scale:
    """How large a run is. `length` is the median chat's, and `sizes` are the config's `SIZES`."""

    device: str
    sizes: tuple[int, ...]
    length: int
    warm_up: int
    rows: int
    steps: int


class Stopwatch(transformers.TrainerCallback):
    """The seconds and the peak memory of the steps after the warm-up."""

    def __init__(self, scale: Scale) -> None:
        self._warm_up, self._is_gpu = scale.warm_up, scale.device == "cuda"
        self.seconds, self.gigabytes = 0.0, "not measured"

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step not in (self._warm_up, state.max_steps):
            return
        if self._is_gpu:
            torch.cuda.synchronize()
            self.gigabytes = f"{torch.cuda.max_memory_allocated() / 1e9:.1f}"
            torch.cuda.reset_peak_memory_stats()
        self.seconds = time.perf_counter() - self.seconds


def workloads(scale: Scale) -> dict[str, list[dict[str, list[int]]]]:
    """Random ids. Chats share nothing, and their second halves are targets. In the other, replies share a prompt."""
    rng, count = np.random.default_rng(0), scale.rows * (scale.warm_up + scale.steps)

    def text(median: float) -> list[int]:
        return rng.integers(1, scale.sizes[0], int(median * rng.lognormal(0, 0.35)) + 2).tolist()

    def row(prompt: list[int], reply: list[int]) -> dict[str, list[int]]:
        return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}

    prompts = [text(2 * scale.length) for _ in range(0, count, REPLIES)]
    return {
        "chats": [row(ids[: len(ids) // 2], ids[len(ids) // 2 :]) for ids in map(text, [scale.length] * count)],
        "shared prompts": [row(prompts[number // REPLIES], text(scale.length / 2)) for number in range(count)],
    }


def installed_flash_attention() -> str | None:
    utils = transformers.utils
    found = {"flash_attention_3": utils.is_flash_attn_3_available, "flash_attention_2": utils.is_flash_attn_2_available}
    return next((name for name, is_available in found.items() if is_available()), None)


def trainer_for(way: str, rows: list[Any], scale: Scale, folder: str) -> transformers.Trainer:
    """Every way starts from the same weights, and takes the same rows in each step."""
    sizes = dict(zip(SIZES, scale.sizes, strict=True))
    sizes["num_key_value_heads"] = sizes["num_attention_heads"] // 4
    config = transformers.LlamaConfig(**sizes, max_position_embeddings=8192, tie_word_embeddings=True, pad_token_id=0)
    torch.manual_seed(0)
    with torch.device(scale.device):
        attention = installed_flash_attention() if way == FLASH else "sdpa"
        model = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16", attn_implementation=attention)
    words = tokenizers.models.WordLevel({f"t{number}": number for number in range(config.vocab_size)}, "t0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), pad_token="t0")
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=scale.rows,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        learning_rate=1e-5,
        use_cpu=scale.device == "cpu",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    if args.n_gpu > 1:
        sys.exit("This is for one GPU. Choose one with CUDA_VISIBLE_DEVICES.")
    dataset = datasets.Dataset.from_list(rows)
    if way in HFPAD:
        tok = hfpad.PolicyTokenizer(tokenizer, hfpad.Policy(padding=hfpad.Padding("free")))
        return hfpad.Trainer(model, args, train_dataset=dataset, processing_class=tok, **HFPAD[way])
    flattening = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    collator = flattening if way == FLASH else transformers.DataCollatorForSeq2Seq(tokenizer)
    return transformers.Trainer(model, args, collator, dataset)


def measure(way: str, rows: list[Any], scale: Scale) -> tuple[float, str, float] | str:
    """Real tokens a second, peak gigabytes and the mean loss; or why there are none."""
    if way == FLASH and not installed_flash_attention():
        return "not installed"
    gc.collect()
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer = trainer_for(way, rows, scale, folder)
        trainer.add_callback(stopwatch := Stopwatch(scale))
        try:
            loss = trainer.train().training_loss
        except torch.OutOfMemoryError:
            return "out of memory"
    tokens = sum(len(row["input_ids"]) for row in rows[scale.rows * scale.warm_up :])
    return tokens / stopwatch.seconds, stopwatch.gigabytes, loss


def report(scale: Scale) -> None:
    flash, device = installed_flash_attention(), torch.cuda.get_device_name() if scale.device == "cuda" else "a CPU"
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}" + (f", {flash}" if flash else "")
    print(f"On {device}, with {versions}; {scale.steps} steps of {scale.rows} rows.\n")
    for name, rows in workloads(scale).items():
        results = {way: measure(way, rows, scale) for way in (PADDED, FLASH, *HFPAD)}
        peers = [None if isinstance(results[way], str) else results[way][0] for way in (PADDED, FLASH)]
        lines: list[tuple[object, ...]] = []
        for way, result in results.items():
            if isinstance(result, str):
                lines.append((way, result, "", "", "", ""))
                continue
            speed, gigabytes, loss = result
            ratios = (f"{speed / peer:.2f}" if peer else "" for peer in peers)
            lines.append((way, f"{speed:,.0f}", *ratios, gigabytes, f"{loss:.3f}"))
        table((name, "tokens a second", "against padded", "against FlashAttention", "peak GB", "mean loss"), *lines)


def main(*arguments: str) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=16, help="in a step; lower it for a small GPU")
    parser.add_argument("--steps", type=int, default=30, help="that are timed")
    parser.add_argument("--rehearse", action="store_true", help="a tiny model on the CPU, to check this script")
    options = parser.parse_args(arguments)
    if min(options.rows, options.steps) < 1:
        parser.error("--rows and --steps must be 1 or more.")
    if options.rehearse:
        report(Scale("cpu", (64, 32, 32, 1, 4), length=8, warm_up=1, rows=4, steps=1))
        return
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU. To check this script on a CPU, pass --rehearse.")
    with contextlib.redirect_stdout(output := io.StringIO()):
        report(Scale("cuda", (128256, 2048, 8192, 16, 32), 256, warm_up=5, rows=options.rows, steps=options.steps))
    print(output.getvalue())
    write(output.getvalue(), PAGE)


def write(tables: str, page: Path) -> None:
    block = re.compile(r"(?<=<!-- gpu -->\n).*?(?=<!-- end -->)", re.DOTALL)
    page.write_text(block.sub(lambda _: f"\n{tables.strip()}\n\n", page.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
