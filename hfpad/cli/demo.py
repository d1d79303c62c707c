"""`hfpad demo`: one sample under several policies, a question about it, and `check` on a stock Trainer."""

from __future__ import annotations

import re
import tempfile
import time
import warnings
from importlib import resources
from typing import Any

import datasets
import numpy as np
import torch
import transformers
from rich.console import Console
from rich.table import Table

from hfpad import masks, tasks
from hfpad.checking.checker import check
from hfpad.checking.findings import CheckResult
from hfpad.collating.collator import Collator
from hfpad.errors import HfpadWarning
from hfpad.inference.qa_pipeline import pipeline
from hfpad.ledger import Ledger
from hfpad.policies import Padding, Policy, Windows
from hfpad.tokenizer import PolicyTokenizer

BATCH_SIZE = 8
QUESTION = "When does the last train leave the summit?"
RUNS = (  # what it is called, the policy, and whether rows are sorted by length
    ("pad to 256", Policy(256, padding=Padding("max_length")), False),
    ("pad to the longest", Policy(256), False),
    ("cut at 48", Policy(48), False),
    ("windows of 48", Policy(48, windows=Windows(8)), False),
    ("windows, sorted", Policy(48, windows=Windows(8)), True),
    ("the same, padded left", Policy(48, windows=Windows(8), padding=Padding(side="left")), True),
)


def sample_texts() -> list[str]:
    """The shipped sample: made-up messages to a railway and pages of its guide, one a line."""
    return resources.files("hfpad.cli").joinpath("sample.txt").read_text(encoding="utf-8").splitlines()


def run_demo(model_name: str, qa_model_name: str) -> None:
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore", HfpadWarning)  # The table shows the losses.
    console = Console(markup=False, highlight=False)

    sample = datasets.Dataset.from_dict({"text": sample_texts()})
    console.print(f"{len(sample)} texts through {model_name}, {BATCH_SIZE} rows a batch")
    model = transformers.AutoModel.from_pretrained(model_name).eval()
    tok = PolicyTokenizer.from_pretrained(model_name, model=model)

    table = Table("policy", box=None, header_style="bold")
    for heading in ("rows", "padding", "texts cut", "tokens lost", "time", "drift"):
        table.add_column(heading, justify="right")
    for name, policy, is_sorted in RUNS:
        table.add_row(name, *_measure(model, tok.with_policy(policy), sample, is_sorted))
    console.print("", table, "", sep="\n")
    console.print("Drift: the largest change in an embedding, against its row run alone.")

    text = " ".join(sample_texts())
    answer = pipeline(model=qa_model_name)(question=QUESTION, context=text, progress=False)
    console.print(f"\nAll {len(text.split())} words as one text, through {qa_model_name}\n")
    console.print(f" {QUESTION}\n {answer['answer']!r} at character {answer['start']}, score {answer['score']:.2f}")
    console.print(f' From: "{_sentences_around(text, answer["start"], answer["end"])}"')

    console.print("\nA stock Trainer with a classifier on those texts, grouping by length and accumulating gradients\n")
    console.print(_check_stock_trainer(model_name))


def _sentences_around(text: str, start: int, end: int) -> str:
    bounds = [0, *(match.end() for match in re.finditer(r"[.?!] ", text)), len(text)]
    return text[max(at for at in bounds if at <= start) : min(at for at in bounds if at >= end)].strip()


def _check_stock_trainer(model_name: str) -> CheckResult:
    """Nothing here is hfpad's, and nothing is broken on purpose."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    rows = [{**tokenizer(text, truncation=True), "label": int(text.endswith("?"))} for text in sample_texts()]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model_name)
    with tempfile.TemporaryDirectory() as folder:
        settings = {"train_sampling_strategy": "group_by_length", "gradient_accumulation_steps": 2}
        arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to="none", **settings)
        return check(transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer))


def _measure(model: torch.nn.Module, tok: PolicyTokenizer, sample: datasets.Dataset, is_sorted: bool) -> list[str]:
    prepared = tok.prepare(sample, tasks.Classification("text"))
    rows = prepared.select(np.argsort(prepared["length"][:])) if is_sorted else prepared
    alone = torch.cat([_embed(model, {"input_ids": torch.tensor([ids])}) for ids in rows["input_ids"]])

    started = time.perf_counter()
    batches = [Collator(tok)(block) for block in rows.iter(BATCH_SIZE)]
    batched = torch.cat([_embed(model, batch) for batch in batches])
    seconds = time.perf_counter() - started

    ledger = Ledger.of(prepared)
    padding = 1 - sum(rows["length"]) / sum(batch["input_ids"].numel() for batch in batches)
    drift = float((batched - alone).abs().max())
    counts = (ledger.rows_truncated, ledger.tokens_dropped)
    return [str(ledger.rows_out), f"{padding:.0%}", *map(str, counts), f"{seconds * 1000:.0f} ms", f"{drift:.0e}"]


@torch.inference_mode()
def _embed(model: torch.nn.Module, batch: Any) -> torch.Tensor:
    mask = batch.get("attention_mask", torch.ones_like(batch["input_ids"]))
    return masks.mean_pool(model(**batch).last_hidden_state, mask)
