"""`model.generate` on a padded batch, giving each prompt the tokens that it gets alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers

from hfpad.modeling.facts.batch_parts import Part, Sharing, sharing_at_width, split_batch, strictest
from hfpad.modeling.facts.model_facts import ModelFacts
from hfpad.modeling.generation.arguments import GenerationOptions
from hfpad.modeling.model_state import Switches
from hfpad.modeling.probes.padded_prompts import sharing_in_generation
from hfpad.modeling.probes.rows import ProbeTokens

Sequences = list[list[int]]


class Continuations:
    """Continues batches of prompts. A decoder's must be padded on the left, and an encoder's on the right.

    A batch runs whole where the probe and the options allow it, and otherwise in parts without padding.

    Args:
        tokenizer: The transformers tokenizer, for stop strings.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        tokenizer: transformers.PreTrainedTokenizerBase,
        tokens: ProbeTokens,
        options: GenerationOptions,
    ) -> None:
        self._model: Any = model  # A wrapper passes `generate` on.
        self._options, self._facts = options, ModelFacts.of(model)
        self._switches = Switches(model)
        self._sharing = sharing_in_generation(model, tokens, self._facts, options.arguments.get("use_cache"))
        self._arguments = {"pad_token_id": tokens.pad_id, **options.arguments, "return_dict_in_generate": False}
        if options["stop_strings"] or options["token_healing"] or options["assistant_tokenizer"]:
            self._arguments.setdefault("tokenizer", tokenizer)
        self._stop_strings = options["stop_strings"] and transformers.StopStringCriteria(
            self._arguments["tokenizer"], options["stop_strings"]
        )
        if options["synced_gpus"] and options["logits_processor"]:  # Ranks could not start a batch again in step.
            self._sharing = strictest(self._sharing, "equal_lengths")

    def __call__(self, inputs: Mapping[str, torch.Tensor]) -> list[Sequences]:
        """For each prompt, the new tokens of each of its sequences, up to where that finished."""
        inputs = {name: values for name, values in inputs.items() if name != "position_ids"}  # `generate` makes them.
        found: dict[int, Sequences] = {}
        try:
            for rows, part in self._in_step(split_batch(inputs, self._sharing_of(inputs["attention_mask"]))):
                found.update(zip(rows, self._continued(part), strict=True))
        except _IdsWereRead:
            self._sharing = "equal_lengths"
            return self(inputs)
        return [found[row] for row in range(len(found))]

    def _sharing_of(self, mask: torch.Tensor) -> Sharing:
        options = self._options
        side, growth = ("left", options["max_new_tokens"] or 0) if options.is_decoder else ("right", 0)
        at_width = sharing_at_width(self._facts, mask, side, growth)
        return strictest(self._sharing, at_width, options.sharing(int(mask.sum(1).min())))

    def _in_step(self, parts: list[Part]) -> list[Part]:
        """Repeat the last part until all ranks have as many: they must call a sharded model equally often."""
        if not (self._options["synced_gpus"] and torch.distributed.is_initialized()):
            return parts
        most = torch.tensor(len(parts), device=parts[0][1]["input_ids"].device)
        torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
        return parts + parts[-1:] * (int(most) - len(parts))

    def _continued(self, inputs: dict[str, torch.Tensor]) -> list[Sequences]:
        options, arguments = self._options, dict(self._arguments)
        ids, mask = inputs["input_ids"], inputs["attention_mask"].bool()
        if options.is_decoder and not mask.all():
            if options.is_changed("repetition_penalty"):  # Pad with a token that is in the prompt anyway.
                inputs = {**inputs, "input_ids": ids.where(mask, ids[:, -1:])}
            if processors := options["logits_processor"]:
                arguments["logits_processor"] = transformers.LogitsProcessorList(map(_without_ids, processors))
        # A static cache's size, and an assistant's settings, are kept on the models.
        with self._switches.running(alone=bool(options["cache_implementation"] or options["assistant_model"])):
            output = self._model.generate(**inputs, **arguments)

        start = ids.shape[1] if options.is_decoder else 1
        ends = [output.shape[1]] if len(output) == 1 else self._ends(output, start)
        sequences = [sequence[start:end] for sequence, end in zip(output.tolist(), ends, strict=True)]
        copies = len(sequences) // len(ids)
        return [sequences[first : first + copies] for first in range(0, len(sequences), copies)]

    def _ends(self, output: torch.Tensor, start: int) -> list[int]:
        """Where each sequence finished. The filler after that need not be a special token: beams may repeat EOS."""
        eos = self._options["eos_token_id"]
        is_last = torch.isin(output, torch.as_tensor([] if eos is None else eos).to(output))
        if self._stop_strings:
            for column in range(start, output.shape[1]):
                is_last[:, column] |= self._stop_strings(output[:, : column + 1].clamp(min=0), None)
        is_last[:, :-1] |= output[:, 1:] < 0  # Beam search fills with -1 where there is no EOS.
        is_last[:, :start], is_last[:, -1] = False, True
        return (is_last.int().argmax(1) + 1).tolist()


class _IdsWereRead(Exception):
    """A logits processor of the user's looked at padded ids, so prompts must run without padding."""


class _UnreadableIds(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _IdsWereRead


def _without_ids(processor: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wrap a logits processor to raise `_IdsWereRead` if it reads the ids. If it does not, padding cannot matter."""
    return lambda ids, scores: processor(ids.as_subclass(_UnreadableIds), scores)
