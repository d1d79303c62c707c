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
from hfpad.modeling.generation.continuations import Continuations, MoreInputs
from hfpad.modeling.sharding import root_gathered
from hfpad.schema import IGNORE, TOKEN_INPUTS, WEIGHT_COLUMNS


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
        found = Continuations(model, tokens, options, with_logprobs=False)(inputs, _media_of(batch))
    predictions = _stacked([sample.ids for samples in found for sample in samples], tokens.pad_id, device)
    return predictions, _stacked(answers, IGNORE, device) if "labels" in batch else None


def _media_of(batch: Mapping[str, torch.Tensor]) -> MoreInputs | None:
    """The processor's keys of a batch with images or clips, for one row's prompt at a time."""
    layout, schema = layout_of(batch), getattr(batch, "schema", None)
    if not layout.media or schema is None:
        return None
    per_token = set(schema.names_per("token")) - {*TOKEN_INPUTS, "labels", *WEIGHT_COLUMNS} | {"token_type_ids"}

    def make(rows: Sequence[int], inputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        [own] = [batch] if len(layout.lengths) == len(rows) == 1 else layout.split(batch, [rows])
        start, length = int(own["attention_mask"].argmax()), inputs["input_ids"].shape[1]
        made = {name: own[name] for name in schema.names_per("media_item") if name in own}
        made |= {name: own[name][:, start : start + length] for name in per_token & own.keys()}
        return {
            name: value.to(inputs["input_ids"].device) if torch.is_tensor(value) else value
            for name, value in made.items()
        }

    return MoreInputs(make, "none")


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
