"""`predict_with_generate` for a decoder, whose rows hold the answer as well as the prompt."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers

from hfpad.collating.collator import Collator
from hfpad.encoding.configuring import probe_tokens
from hfpad.modeling.facts.model_facts import unwrap
from hfpad.modeling.generation.continuations import Continuations
from hfpad.modeling.generation.options import GenerationOptions
from hfpad.schema import IGNORE
from hfpad.training import internals
from hfpad.training.placement import root_gathered
from hfpad.training.trainer_base import TrainerBase


class PromptMixin(TrainerBase):
    """Makes a decoder's predictions the continuation of each prompt alone, and its labels the answer."""

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None, **options: Any
    ) -> Any:
        if prediction_loss_only or not self._continues_prompts:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys=ignore_keys, **options)
        has_labels = "labels" in inputs
        loss = super().prediction_step(model, inputs, True, ignore_keys=ignore_keys)[0] if has_labels else None

        labels = inputs["labels"] if has_labels else torch.full_like(inputs["input_ids"], IGNORE)
        rows = zip(inputs["input_ids"], labels, inputs["attention_mask"].bool(), strict=True)
        splits = [_split(ids[real].tolist(), targets[real].tolist()) for ids, targets, real in rows]
        prompts, answers = zip(*splits, strict=True)
        predictions = self._continuations(prompts, options or internals.generation_arguments(self))
        return loss, predictions, _stacked(answers, IGNORE, self.args.device) if has_labels else None

    @property
    def _continues_prompts(self) -> bool:
        has_vocabulary = isinstance(self.data_collator, Collator) and self.data_collator.tokenizer is not None
        generates = has_vocabulary and getattr(self.args, "predict_with_generate", False)
        return generates and not unwrap(self.model).config.is_encoder_decoder

    def _continuations(self, prompts: Sequence[list[int]], arguments: Mapping[str, Any]) -> torch.Tensor:
        vocabulary, device = self.data_collator.setup.vocabulary, self.args.device
        arguments = {name: value for name, value in arguments.items() if value is not None}
        if self.is_fsdp_enabled or transformers.integrations.is_deepspeed_zero3_enabled():
            arguments.setdefault("synced_gpus", True)
        tokens, options = probe_tokens(vocabulary), GenerationOptions(unwrap(self.model), arguments)
        batch = {name: values.to(device) for name, values in tokens.batch(prompts, "left").items()}
        with root_gathered(self.model):
            found = Continuations(self.model, vocabulary.tokenizer, tokens, options)(batch)
        return _stacked([sequence for sequences in found for sequence in sequences], tokens.pad_id, device)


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
