"""`predict_with_generate` for a decoder, whose rows hold the answer as well as the prompt."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers

from hfpad.batches.layout import layout_of
from hfpad.encoding.configuring import probe_tokens
from hfpad.modeling.facts.model_facts import unwrap
from hfpad.modeling.generation.arguments import GenerationOptions
from hfpad.modeling.generation.continuations import Continuations
from hfpad.schema import IGNORE
from hfpad.training.placement import root_gathered


def continue_prompts(
    trainer: transformers.Trainer, batch: Mapping[str, torch.Tensor], arguments: Mapping[str, Any]
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """What `generate` makes of each row's prompt alone with these arguments, and each row's answer if it has labels."""
    labels = batch.get("labels", torch.full_like(batch["input_ids"], IGNORE))
    rows = zip(batch["input_ids"], labels, layout_of(batch).is_real, strict=True)
    splits = [_split(ids[real].tolist(), targets[real].tolist()) for ids, targets, real in rows]
    prompts, answers = zip(*splits, strict=True)

    model, vocabulary, device = trainer.model, trainer.data_collator.setup.vocabulary, trainer.args.device
    arguments = {name: value for name, value in arguments.items() if value is not None}
    if trainer.is_fsdp_enabled or transformers.integrations.is_deepspeed_zero3_enabled():
        arguments.setdefault("synced_gpus", True)
    tokens, options = probe_tokens(vocabulary), GenerationOptions(unwrap(model), arguments, vocabulary.tokenizer)
    inputs = {name: values.to(device) for name, values in tokens.batch(prompts, "left").items()}
    with root_gathered(model):
        found = Continuations(model, tokens, options, with_logprobs=False)(inputs)
    predictions = _stacked([sample.ids for samples in found for sample in samples], tokens.pad_id, device)
    return predictions, _stacked(answers, IGNORE, device) if "labels" in batch else None


def _split(ids: list[int], labels: list[int]) -> tuple[list[int], list[int]]:
    """A row's prompt and answer. The answer is its last run of targets, which never includes the first token.

    >>> _split([1, 2, 3, 4, 5, 6], [-100, 2, -100, 4, 5, -100])
    ([1, 2, 3], [4, 5])
    """
    targets = [place for place in range(1, len(labels)) if labels[place] != IGNORE]
    if not targets:
        return ids, []
    start = next(place for place in reversed(targets) if place == 1 or labels[place - 1] == IGNORE)
    return ids[:start], labels[start : targets[-1] + 1]


def _stacked(rows: Sequence[list[int]], fill: int, device: torch.device) -> torch.Tensor:
    width = max(1, *map(len, rows))
    return torch.tensor([row + [fill] * (width - len(row)) for row in rows], device=device)
