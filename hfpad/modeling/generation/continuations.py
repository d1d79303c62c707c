"""`model.generate` on a padded batch, giving each prompt the tokens that it gets alone."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers

from hfpad.batches.layout import layout_of
from hfpad.errors import RowError
from hfpad.modeling.facts.batch_parts import Part, Sharing, sharing_at_width, split_batch, strictest
from hfpad.modeling.facts.model_facts import ModelFacts, unwrap
from hfpad.modeling.generation.arguments import GenerationOptions, is_stock
from hfpad.modeling.generation.item_order import Inputs, ItemOrder, Make
from hfpad.modeling.generation.outputs import FinishReason, Output
from hfpad.modeling.generation.stateful import IdsWereRead, ProcessorPerPrompt, StatefulArguments, without_ids
from hfpad.modeling.generation.step_log_probs import StepLogProbs
from hfpad.modeling.generation.stock_setup import has_own_generate
from hfpad.modeling.memory import is_out_of_memory, release_memory
from hfpad.modeling.model_state import Switches
from hfpad.modeling.probes.padded_prompts import sharing_in_generation
from hfpad.modeling.probes.rows import ProbeTokens
from hfpad.modeling.threads import in_this_thread

_Beside = Callable[[Sequence[int], Inputs, int], Mapping[str, Any]]
"""Given some rows of a batch, their ids and mask, and the samples of each: the arguments that are theirs alone."""

_MOST_LOGITS = 2**27  # that a batch may keep for its log-probabilities, where it must keep those of all steps


@dataclass(frozen=True)
class MoreInputs:
    """What some prompts have beside their ids, such as images.

    Attributes:
        sharing: Which rows those allow in one call.
    """

    make: Make
    sharing: Sharing = "any"


class Continuations:
    """Continues batches of prompts. A decoder's must be padded on the left, and an encoder's on the right.

    A batch runs whole where the probe, the options and memory allow it, and otherwise in parts.

    Args:
        is_one_sequence: It will run once, so it can use the caller's own processors, criteria and cache, not copies.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        tokens: ProbeTokens,
        options: GenerationOptions,
        *,
        with_logprobs: bool,
        is_one_sequence: bool = False,
    ) -> None:
        self._model: Any = model  # A wrapper passes `generate` on.
        self._tokens, self._options, self._with_logprobs = tokens, options, with_logprobs
        self._facts, self._switches = ModelFacts.of(model), Switches(model)
        self._arguments = {"pad_token_id": tokens.pad_id, **options.arguments, "return_dict_in_generate": False}
        if options.stop_strings or options["token_healing"] or options["assistant_tokenizer"]:
            self._arguments["tokenizer"] = options.tokenizer
        self._stateful = StatefulArguments({} if is_one_sequence else options.arguments)
        has_function = any(map(inspect.isfunction, options["logits_processor"] or ()))
        self._reads_ids = bool(options["synced_gpus"] and has_function)  # Ranks could not start a batch again in step.

    def __call__(
        self, inputs: Mapping[str, torch.Tensor], more: MoreInputs | None = None, numbers: Sequence[int] | None = None
    ) -> list[list[Output]]:
        """The samples of each prompt.

        Args:
            numbers: Each prompt's place in the arguments that have an entry for each. By default, its row.
        """
        inputs = {name: values for name, values in inputs.items() if name != "position_ids"}  # `generate` makes them.
        found: dict[int, list[Output]] = {}
        items = ItemOrder(more.make) if more else None

        def beside(rows: Sequence[int], part: Inputs, samples: int) -> dict[str, Any]:
            own = self._options.for_prompts([numbers[row] for row in rows] if numbers else rows, samples)
            return {**items.make(rows, part), **own} if items else own

        sharing = strictest(self._sharing_of(inputs["attention_mask"]), more.sharing if more else "any")
        try:
            with items.kept_in(unwrap(self._model)) if items else nullcontext():
                for rows, part in self._in_step(split_batch(inputs, sharing)):
                    found.update(zip(rows, self._within_memory(rows, part, beside, self._options.samples), strict=True))
        except IdsWereRead:
            self._reads_ids = True
            return self(inputs, more, numbers)
        return [found[row] for row in range(len(found))]

    def one_sample(self, number: int, prompt: torch.Tensor) -> Output:
        """Of a decoder's prompt, which an error calls by this number."""
        inputs = {"input_ids": prompt[None], "attention_mask": torch.ones_like(prompt)[None]}
        return self._within_memory([number], inputs, lambda *_: {}, 1)[0][0]

    def _sharing_of(self, mask: torch.Tensor) -> Sharing:
        if len(mask) == 1 and mask.all() and not torch.distributed.is_initialized():  # Ranks must be tried alike.
            return "none"
        options = self._options
        side, growth = ("left", options["max_new_tokens"] or 0) if options.is_decoder else ("right", 0)
        at_width = sharing_at_width(self._facts, mask, side, growth)
        by_options = options.sharing(int(mask.sum(1).min()))
        if self._reads_ids and options.is_decoder:
            by_options = strictest(by_options, "equal_lengths")
        return strictest(self._probed_sharing, at_width, by_options, "none" if self._stateful.is_large else "any")

    @cached_property
    def _probed_sharing(self) -> Sharing:
        return sharing_in_generation(self._model, self._tokens, self._facts, self._options.arguments.get("use_cache"))

    def _in_step(self, parts: list[Part]) -> list[Part]:
        """Repeat the last part until all ranks have as many: they must call a sharded model equally often."""
        if not (self._options["synced_gpus"] and torch.distributed.is_initialized()):
            return parts
        most = torch.tensor(len(parts), device=parts[0][1]["input_ids"].device)
        torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
        return parts + parts[-1:] * (int(most) - len(parts))

    def _within_memory(self, rows: list[int], inputs: Inputs, beside: _Beside, samples: int) -> list[list[Output]]:
        """`_continued`, on the halves of a batch that is too large, or of the samples of one prompt."""
        if self._options["synced_gpus"]:
            return self._continued(inputs, beside(rows, inputs, samples), samples)
        can_split_samples = len(rows) == 1 and samples > 1 and not self._options.is_changed("num_beams")
        if can_split_samples and self._options["stopping_criteria"]:  # Nothing marks where one ended a row of several.
            return [[self._within_memory(rows, inputs, beside, 1)[0][0] for _ in range(samples)]]
        if len(rows) == 1 or len(rows) * self._logits_kept <= _MOST_LOGITS:
            try:
                return self._continued(inputs, beside(rows, inputs, samples), samples)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            release_memory()
        if can_split_samples:
            halves = (samples // 2, samples - samples // 2)
            [some], [others] = (self._within_memory(rows, inputs, beside, each) for each in halves)
            return [some + others]
        if len(rows) == 1:
            size = f"{int(inputs['attention_mask'].sum()):,} tokens and max_new_tokens={self._options.new_tokens}"
            raise RowError(rows, f"does not fit in memory even alone, with {size}. Lower one of them.", "prompts")
        half = len(rows) // 2
        first, second = layout_of(inputs).split(inputs, [[*range(half)], [*range(half, len(rows))]])
        parts = ((rows[:half], first), (rows[half:], second))
        return [outputs for part in parts for outputs in self._within_memory(*part, beside, samples)]

    @cached_property
    def _logits_kept(self) -> int:
        """How many logits `generate` keeps for each prompt. Usually none, since `StepLogProbs` needs none kept."""
        options = self._options
        if not self._with_logprobs or (options.steps_are_plain() and not has_own_generate(self._model)):
            return 0
        words = getattr(unwrap(self._model).config.get_text_config(decoder=True), "vocab_size", 1)
        return max(options.samples, options["num_beams"] or 1) * options.new_tokens * words

    def _continued(self, inputs: Inputs, own: Mapping[str, Any], samples: int) -> list[list[Output]]:
        options, arguments = self._options, {**self._arguments, **self._stateful.fresh(), **own}
        ids, mask = inputs["input_ids"], inputs["attention_mask"].bool()
        start = ids.shape[1] if options.is_decoder else 1
        if samples != options.samples:
            arguments["num_return_sequences"] = samples
        if options.is_decoder and options.is_changed("repetition_penalty"):
            inputs = {**inputs, "input_ids": ids.where(mask, ids[:, -1:])}  # Pad with a token that is there anyway.
        if options["logits_processor"] and (len(ids) > 1 or not mask.all()):
            arguments["logits_processor"] = self._processors_per_prompt(mask, start)
        # A static cache's size, and an assistant's settings, are kept on the models.
        with self._switches.running(alone=bool(options["cache_implementation"] or options["assistant_model"])):
            sequences, logprobs = self._generate({**inputs, **arguments})

        listed, outputs = sequences.tolist(), []
        # Tokens that were given as `decoder_input_ids` are certain.
        logprobs = [[0.0] * (sequences.shape[1] - start - len(steps)) + steps for steps in logprobs]
        # One that is short of the limit, with no EOS or stop string, was ended by the clock or by a user's criterion.
        otherwise: FinishReason = "length" if options["max_time"] else "stop"
        for row, (end, is_stop) in enumerate(self._ends(sequences, start)):
            reason = options.finish_reason(end - start, is_stop=is_stop) or otherwise
            outputs.append(Output(listed[row][start:end], logprobs[row][: end - start] if logprobs else [], reason))
        copies = len(outputs) // len(ids)
        return [outputs[first : first + copies] for first in range(0, len(outputs), copies)]

    def _processors_per_prompt(self, mask: torch.Tensor, width: int) -> transformers.LogitsProcessorList:
        """Objects of the user's get one prompt each. A function has no copies, and gets the batch, as in stock.

        Those of transformers stay as they are: they serve a batch, and by their class replace a setting's own.
        """
        options = self._options
        copies = [self._stateful.fresh().get("logits_processor", options["logits_processor"]) for _ in mask]
        starts = (~mask).sum(1).tolist() if options.is_decoder else [0] * len(mask)

        def for_batch(each: Sequence[Any]) -> Any:
            if inspect.isfunction(each[0]):
                return without_ids(each[0]) if any(starts) else each[0]
            return each[0] if is_stock(each[0]) else ProcessorPerPrompt(each, starts, width, options.eos_ids)

        return transformers.LogitsProcessorList(map(for_batch, zip(*copies, strict=True)))

    def _generate(self, arguments: dict[str, Any]) -> tuple[torch.Tensor, list[list[float]]]:
        """The sequences; and if they are wanted, the log-probabilities of each one's tokens at all steps."""
        if not self._with_logprobs:
            return self._model.generate(**arguments), []
        if not self._logits_kept:
            recorder = StepLogProbs()
            criteria = transformers.StoppingCriteriaList([*(arguments.get("stopping_criteria") or ()), recorder])
            with unwrap(self._model).register_forward_hook(in_this_thread(recorder.keep)):
                sequences = self._model.generate(**{**arguments, "stopping_criteria": criteria})
            return sequences, torch.cat(recorder.steps, 1).tolist()
        output = self._model.generate(**{**arguments, "return_dict_in_generate": True, "output_logits": True})
        scores = self._model.compute_transition_scores(
            output.sequences.clamp(min=0), output.logits, output.get("beam_indices"), normalize_logits=True
        )
        return output.sequences, scores.tolist()

    def _ends(self, output: torch.Tensor, start: int) -> list[tuple[int, bool]]:
        """Where each sequence finished, and whether at an EOS or a stop string.

        The filler after that need not be a special token: beams may repeat EOS.
        """
        stop_strings = self._options.stop_strings
        is_stop = torch.isin(output, self._options.eos_ids.to(output))
        first = max(start, output.shape[1] - 1) if len(output) == 1 else start  # One alone has no filler.
        if stop_strings:
            for column in range(first, output.shape[1]):
                is_stop[:, column] |= stop_strings(output[:, : column + 1].clamp(min=0), None)
        is_last = is_stop.clone()
        is_last[:, :-1] |= output[:, 1:] < 0  # Beam search fills with -1 where there is no EOS.
        is_last[:, :first], is_last[:, -1] = False, True
        lasts = is_last.int().argmax(1, keepdim=True)
        return list(zip((lasts[:, 0] + 1).tolist(), is_stop.gather(1, lasts)[:, 0].tolist(), strict=True))
