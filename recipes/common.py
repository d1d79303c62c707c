"""What the recipes share: their options, opening a file or a hub dataset, and plain training arguments."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from pathlib import Path

import datasets
import torch
import transformers

import hfpad

CONFIGS = Path(__file__).parent.parent / "configs"


def options(description: str, model: str, config: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a file, a folder, or a hub dataset's name")
    parser.add_argument("--model", default=model, help="default: %(default)s")
    parser.add_argument(
        "--config", default=CONFIGS / f"{config}.yaml", help=f"the policy; default: configs/{config}.yaml"
    )
    return parser


def training_options(
    description: str, model: str, config: str, learning_rate: float, epochs: float, max_tokens: int | None
) -> argparse.ArgumentParser:
    parser = options(description, model, config)
    parser.add_argument("--out", default=f"runs/{config}", help="where the model is saved; default: %(default)s")
    parser.add_argument("--epochs", type=float, default=epochs)
    parser.add_argument("--max-steps", type=int, default=-1)
    parser.add_argument("--max-tokens", type=int, default=max_tokens, help="fill batches up to this many tokens")
    parser.add_argument("--padding-free", action="store_true", help="spend nothing on padding")
    parser.add_argument("--learning-rate", type=float, default=learning_rate)
    parser.add_argument("--bf16", action="store_true", help="mixed precision, on a GPU or a CPU that has it")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def policy(args: argparse.Namespace) -> hfpad.Policy:
    stored = hfpad.Policy.from_file(args.config)
    is_free = getattr(args, "padding_free", False)
    return dataclasses.replace(stored, padding=hfpad.Padding("free")) if is_free else stored


def tokenizer(args: argparse.Namespace) -> hfpad.PolicyTokenizer:
    return hfpad.PolicyTokenizer.from_pretrained(args.model, policy(args))


def training_arguments(args: argparse.Namespace, **more: object) -> transformers.TrainingArguments:
    """The options as `TrainingArguments`. It also sets the seed, so call it before a model gets a new head."""
    transformers.set_seed(args.seed)
    schedule = {"num_train_epochs": args.epochs, "max_steps": args.max_steps, "learning_rate": args.learning_rate}
    precision = {"bf16": args.bf16, "use_cpu": not torch.accelerator.is_available()}
    return transformers.TrainingArguments(
        args.out,
        **schedule,
        **precision,
        warmup_steps=0.1,
        seed=args.seed,
        save_strategy="no",
        report_to="none",
        **more,
    )


def train_and_test(source: str, test: str | None = None) -> datasets.DatasetDict:
    """The data, with a test file or a hub split if one is named, and otherwise with a tenth held out."""
    if test is None:
        return load(source).train_test_split(0.1, seed=0)
    return datasets.DatasetDict(train=load(source), test=load(test) if Path(source).is_file() else load(source, test))


def load(source: str, split: str = "train") -> datasets.Dataset:
    """All of a file, or one split of a folder or a hub dataset (`owner/name`, or `owner/name:config`)."""
    try:
        return hfpad.read_dataset(source, split=None if Path(source).is_file() else split)
    except hfpad.HfpadError as error:
        sys.exit(str(error))
