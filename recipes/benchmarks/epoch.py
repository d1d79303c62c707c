"""One epoch from raw text to a trained model, against the stock ways, with as many optimizer steps.

python recipes/benchmarks/epoch.py
"""

from __future__ import annotations

import contextlib
import io
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import datasets
import transformers
import trl
from harness import table, workloads

import hfpad

SIZE = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512}
GROUPED = {"train_sampling_strategy": "group_by_length"}


@dataclass
class Job:
    data: datasets.Dataset
    tokenizer: Any
    max_length: int
    task: Any
    model: Callable[[], Any]
    batch_size: int = 32

    @property
    def steps(self) -> int:
        return -(-len(self.data) // self.batch_size)


def arguments(folder: str, rows: int, kind: Any = transformers.TrainingArguments, **more: Any) -> Any:
    quiet = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    return kind(
        folder, **{"num_train_epochs": 1, "per_device_train_batch_size": rows, "use_cpu": True, **quiet, **more}
    )


def stock(job: Job, folder: str, padding: str | bool = False, **more: Any) -> Any:
    tokenizer, is_causal = job.tokenizer, isinstance(job.task, hfpad.tasks.CausalLM)
    end, options = tokenizer.eos_token if is_causal else "", {"truncation": True, "max_length": job.max_length}
    rows = job.data.map(
        lambda block: tokenizer([text + end for text in block["text"]], padding=padding, **options), batched=True
    )
    collator = (
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        if is_causal
        else transformers.DataCollatorWithPadding(tokenizer)
    )
    return transformers.Trainer(job.model(), arguments(folder, job.batch_size, **more), collator, rows)


def trl_packing(job: Job, folder: str) -> Any:
    """One pack to a micro-batch: without FlashAttention, TRL attends over the whole flat batch, and that is slower."""
    options = {"packing": True, "max_length": job.max_length, "gradient_checkpointing": False, "bf16": False}
    args = arguments(folder, 1, trl.SFTConfig, **options)
    trainer = trl.SFTTrainer(job.model(), args, train_dataset=job.data, processing_class=job.tokenizer)
    trainer.args.gradient_accumulation_steps = -(-len(trainer.train_dataset) // job.steps)
    return trainer


def ours(job: Job, folder: str, padding: str = "longest", **more: Any) -> Any:
    tok = hfpad.PolicyTokenizer(job.tokenizer, hfpad.Policy(job.max_length, padding=hfpad.Padding(padding)))
    rows = tok.prepare(job.data, job.task)
    return hfpad.Trainer(
        job.model(), arguments(folder, job.batch_size, **more), train_dataset=rows, processing_class=tok
    )


def timed(job: Job, way: Callable[..., Any]) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        started = time.perf_counter()
        steps = way(job, folder).train().global_step
        return time.perf_counter() - started, steps


def compare(name: str, job: Job, **more: Callable[..., Any]) -> None:
    slow = {f"stock, padded to {job.max_length}": partial(stock, padding="max_length"), "stock, dynamic padding": stock}
    close = {
        "stock, length grouping": partial(stock, **GROUPED),
        "hfpad, length grouping": partial(ours, **GROUPED),
        'hfpad, `Padding("free")`': partial(ours, padding="free"),
    }
    results = {way: timed(job, run) for way, run in {**slow, **more, **close}.items()}
    results.update({way: min(results[way], timed(job, run)) for way, run in close.items()})
    best = results["hfpad, length grouping"][0]
    rows = [
        (way, steps, f"{seconds:.1f} s", "" if "hfpad" in way else f"{seconds / best:.2f}")
        for way, (seconds, steps) in results.items()
    ]
    table((f"an epoch of {name}", "steps", "time", "hfpad's grouping, times as fast"), *rows)


def main() -> None:
    texts, load = workloads(), transformers.AutoTokenizer.from_pretrained
    banking = datasets.Dataset.from_dict({"text": texts["Banking77"]})
    banking = banking.add_column("label", [row % 77 for row in range(len(banking))])
    bert = partial(transformers.BertForSequenceClassification, transformers.BertConfig(num_labels=77, **SIZE))
    task = hfpad.tasks.Classification(label="label")
    compare("Banking77", Job(banking, load("distilbert/distilbert-base-uncased"), 128, task, bert))

    tokenizer = load("HuggingFaceTB/SmolLM2-135M-Instruct")
    special = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos")}
    tokenizer.pad_token = tokenizer.unk_token  # The stock collator never trains on the pad token, here also EOS.
    llama = partial(
        transformers.LlamaForCausalLM, transformers.LlamaConfig(vocab_size=len(tokenizer), **special, **SIZE)
    )
    problems = datasets.Dataset.from_dict({"text": texts["GSM8K text"][:160]})
    job = Job(problems, tokenizer, 512, hfpad.tasks.CausalLM(), llama, batch_size=8)
    compare("GSM8K", job, **{"TRL, packing": trl_packing})


if __name__ == "__main__":
    main()
