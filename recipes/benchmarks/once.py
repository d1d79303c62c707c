"""Computing each token once: shared prefixes and the head at targets, in training and in `score`.

python recipes/benchmarks/once.py steps [WORKLOAD ...] | score | memory
"""

from __future__ import annotations

import copy
import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import datasets
import torch
import transformers
import trl
from epoch import arguments
from harness import data_file, race, table

import hfpad

NAME, ROWS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8


def lines(name: str) -> list[dict[str, Any]]:
    with data_file(name).open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def few_shot(question: str) -> str:
    solved = (
        f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in lines("gsm8k_train_3000.jsonl")[:3]
    )
    return f"{''.join(solved)}Question: {question}\nAnswer:"


def workloads() -> dict[str, tuple[list[dict[str, Any]], str]]:
    """The first rows of each, and the name of their task."""
    problems = lines("gsm8k_train_3000.jsonl")[3 : 3 + ROWS]
    shots = [{"prompt": few_shot(row["question"]), "completion": f" {row['answer']}"} for row in problems]
    pairs = [
        {"messages": [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": reply}]}
        for row in lines("gsm8k_solutions_500.jsonl")[: ROWS // 2]
        for reply in (row["ground_truth"], row["6b_finetuning"]["solution"])
    ]
    return {
        "few-shot GSM8K": (shots, "Completion"),
        "GSM8K pairs": (pairs, "Chat"),
        "SGD chat": ([{"messages": row["messages"]} for row in lines("sgd_chat.jsonl")[:ROWS]], "Chat"),
    }


def stepper(trainer: Any, losses: list[float]) -> Callable[[], None]:
    """The forward and backward pass of a Trainer's first batch."""
    batches, count = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), 1, trainer.args.device)
    trainer.current_gradient_accumulation_steps = 1

    def step() -> None:
        losses.append(trainer.training_step(trainer.model, copy.copy(batches[0]), count).item())
        trainer.model.zero_grad()

    return step


def load() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


def flat_trainer(examples: list[dict[str, Any]], task: str, folder: str) -> Any:
    tok = hfpad.PolicyTokenizer.from_pretrained(NAME, hfpad.Policy(padding=hfpad.Padding("free")))
    rows = tok.prepare(datasets.Dataset.from_list(examples), getattr(hfpad.tasks, task)())
    return hfpad.Trainer(load(), arguments(folder, ROWS), train_dataset=rows, processing_class=tok)


def trl_trainer(rows: datasets.Dataset, folder: str) -> Any:
    """On the same ids and labels. By default it would run in bfloat16, and repeat the forward pass to save memory."""
    args = arguments(folder, ROWS, trl.SFTConfig, gradient_checkpointing=False, bf16=False, max_length=None)
    rows, tokenizer = rows.select_columns(["input_ids", "labels"]), transformers.AutoTokenizer.from_pretrained(NAME)
    return trl.SFTTrainer(load(), args, train_dataset=rows, processing_class=tokenizer)


def steps(*names: str) -> None:
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for name, (examples, task) in workloads().items():
            if names and name not in names:
                continue
            trainer, losses = flat_trainer(examples, task, folder), []
            runs = [stepper(each, losses) for each in (trainer, trl_trainer(trainer.train_dataset, folder))]
            ours, theirs = race(*runs, rounds=2)
            assert max(losses) - min(losses) < 1e-3, losses
            results.append((name, f"{theirs:.1f} s", f"{ours:.1f} s", f"{theirs / ours:.2f}"))
    table(("a step against `SFTTrainer`", "its time", "hfpad", "times as fast"), *results)


def score() -> None:
    model, tokenizer = load(), transformers.AutoTokenizer.from_pretrained(NAME)
    tok, problems = hfpad.PolicyTokenizer(tokenizer), lines("gsm8k_solutions_500.jsonl")[:4]
    contexts = [few_shot(row["question"]) for row in problems]
    solvers = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")
    choices = [[f" {row[solver]['solution']}" for solver in solvers] for row in problems]
    found: list[list[float]] = []

    @torch.no_grad()
    def alone(context: str, choice: str) -> float:
        ids, start = torch.tensor(tokenizer.encode(context + choice)), len(tokenizer.encode(context))
        logits = model(ids[None], use_cache=False).logits[0, start - 1 : -1]
        return -torch.nn.functional.cross_entropy(logits, ids[start:], reduction="sum").item()

    def loop() -> None:
        found.append([alone(context, each) for context, some in zip(contexts, choices, strict=True) for each in some])

    def ours() -> None:
        results = hfpad.score(model, tok, contexts, choices, progress=False)
        found.append([each["logprob"] for some in results for each in some])

    rows = []
    for name in ("the first call, which also tries the model", "a later call"):
        theirs, own = race(loop, ours, rounds=1)
        torch.testing.assert_close(found[-1], found[-2], rtol=1e-4, atol=0)
        rows.append((name, f"{theirs:.1f} s", f"{own:.1f} s", f"{theirs / own:.2f}"))
    table(("`score`", "a loop of single passes", "hfpad", "times as fast"), *rows)


def peak(way: str) -> None:
    """Print the peak memory of this process, in bytes, after one step."""
    size = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=150_000, **size))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(150_000, (16, 513)).tolist()]
    with tempfile.TemporaryDirectory() as folder:
        kind = hfpad.Trainer if way == "hfpad" else transformers.Trainer
        kind(
            model, arguments(folder, len(rows)), transformers.default_data_collator, datasets.Dataset.from_list(rows)
        ).train()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def memory() -> None:
    outputs = (subprocess.check_output([sys.executable, __file__, "peak", way]) for way in ("stock", "hfpad"))
    theirs, own = (int(output.split()[-1]) / 1e9 for output in outputs)
    row = ("8,192 targets, 150,000 tokens", f"{theirs:.1f} GB", f"{own:.1f} GB", f"{own / theirs:.2f}")
    table(("peak of the process", "stock Trainer", "hfpad", "share of memory"), row)


if __name__ == "__main__":
    {"steps": steps, "score": score, "memory": memory, "peak": peak}[sys.argv[1]](*sys.argv[2:])
