"""hfpad's own loop of generation, which computes a shared prefix once, and nothing for a finished row."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch
import transformers

from hfpad.arrays.ragged import Array, Ragged
from hfpad.errors import RowError
from hfpad.modeling.facts.model_facts import ModelFacts, unwrap
from hfpad.modeling.generation.arguments import GenerationOptions
from hfpad.modeling.generation.decoding_probe import obstacle_in_structure, obstacle_in_trial
from hfpad.modeling.generation.next_tokens import NextToken, RunningRow, TokenChooser
from hfpad.modeling.generation.outputs import Output
from hfpad.modeling.generation.stock_setup import StockSetup
from hfpad.modeling.generation.token_cache import CachedModel
from hfpad.modeling.memory import is_out_of_memory, release_memory
from hfpad.modeling.model_state import Switches, input_device
from hfpad.modeling.probes.rows import ProbeTokens
from hfpad.planning.schedule import Capacity, Schedule

Progress = Callable[[int, int], None]
"""Is told after each step how many more prompts are done, and how many more tokens were generated."""


@dataclass(eq=False)
class _Sequence:
    """One sample of one prompt. It has random numbers of its own, so its text does not depend on what runs beside it.

    Attributes:
        number: Of its prompt.
        draw: The random number for its next token, which a pass that fails does not use up.
    """

    number: int
    prompt: Array
    rng: np.random.Generator | None
    output: Output = field(default_factory=Output)
    processors: transformers.LogitsProcessorList | None = None
    draw: float = 0.0

    def draw_again(self) -> None:
        self.draw = self.rng.random() if self.rng else 0.0


class Decoder:
    """Greedy decoding and sampling for the prompts of one call. Ask for an `obstacle` first.

    Args:
        tokens: What to try the model with.
    """

    def __init__(
        self, model: torch.nn.Module, tokens: ProbeTokens, options: GenerationOptions, *, with_logprobs: bool
    ) -> None:
        self._model, self._inner, self._device = model, unwrap(model), input_device(model)
        self._tokens, self._options, self._with_logprobs = tokens, options, with_logprobs
        self._arguments = {"pad_token_id": tokens.pad_id, **options.arguments}
        self._most_cells, self._prefill_share = math.inf, 1.0  # They fall when memory runs out.

    @cached_property
    def _facts(self) -> ModelFacts:
        return ModelFacts.of(self._model)

    @cached_property
    def _switches(self) -> Switches:
        return Switches(self._model)

    def obstacle(self, prompts: Ragged) -> str | None:
        """Why these prompts must go through `model.generate`, or None if they need not."""
        options = self._options
        if len(prompts) * options.samples == 1:
            return "one sequence has nothing to share"
        if option := options.needing_stock_loop():
            return f"{option} is set"
        longest, threshold = int(prompts.lengths.max()) + options.new_tokens, self._facts.threshold
        if threshold and longest > threshold.tokens:
            return f"past {max(threshold.tokens, 0)} tokens, {threshold.cause}"
        return (
            obstacle_in_structure(self._model, self._facts)
            or self._setup_for(prompts[0]).obstacle(self._model, longest)
            or obstacle_in_trial(self._model, self._tokens, self._facts)
        )

    def __call__(
        self, prompts: Ragged, capacity: Capacity, progress: Progress, alone: Callable[[int, torch.Tensor], Output]
    ) -> list[list[Output]]:
        """The samples of each prompt.

        When memory runs out, the cache is dropped, and the rows go on from where they were with half as much in flight.

        Args:
            alone: Gives a sample of a prompt that does not fit even by itself. The model's own cache may be smaller.
        """
        setup, samples = self._setup_for(prompts[0]), self._options.samples
        choose = TokenChooser(setup, self._options, int(prompts.lengths.min()), with_logprobs=self._with_logprobs)
        sequences = list(_sequences(prompts, samples, is_sampling=choose.is_sampling))
        by_prompt = [sequences[first : first + samples] for first in range(0, len(sequences), samples)]

        def report(stepped: Sequence[_Sequence]) -> None:
            ending = {each.number for each in stepped if each.output.finish_reason}
            done = sum(all(each.output.finish_reason for each in by_prompt[number]) for number in ending)
            progress(done, len(stepped))

        while unfinished := [each for each in sequences if not each.output.finish_reason]:
            schedule = self._schedule(unfinished, capacity)
            try:
                for stepped in self._steps(schedule, unfinished, setup, choose):
                    report(stepped)
                break
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            release_memory()
            if len(schedule.running) > 1:
                self._most_cells, self._prefill_share = schedule.cells // 2, self._prefill_share / 2
                logging.getLogger("hfpad").warning(
                    f"hfpad: generating {len(schedule.running):,} sequences ran out of memory. Going on with fewer."
                )
            else:
                too_large = unfinished[schedule.running[0]]
                too_large.output = alone(too_large.number, self._on_device(too_large.prompt))
                report([too_large])
        return [[each.output for each in own] for own in by_prompt]

    def _schedule(self, sequences: Sequence[_Sequence], capacity: Capacity) -> Schedule:
        rows = [np.append(each.prompt, each.output.ids).astype(np.int64) for each in sequences]
        growth = self._options["max_new_tokens"] - np.array([len(each.output.ids) for each in sequences])
        prefill_tokens = int(capacity.prefill_tokens * self._prefill_share)
        capacity = replace(capacity, cells=min(capacity.cells, self._most_cells), prefill_tokens=prefill_tokens)
        return Schedule(Ragged.from_lengths(np.concatenate(rows), [*map(len, rows)]), growth, capacity)

    def _steps(
        self, schedule: Schedule, sequences: Sequence[_Sequence], setup: StockSetup, choose: TokenChooser
    ) -> Iterator[list[_Sequence]]:
        """Run a schedule to its end. Yield the sequences that got a token in each step, and none after each pass."""
        run = CachedModel(self._inner, setup, self._device)
        while schedule:
            for batch in schedule.passes():
                with self._switches.running():
                    logits = run(batch).to(self._device)
                yield []
            running = [sequences[row] for row in schedule.running]
            rows = [RunningRow(len(each.output.ids), each.draw, partial(self._processors_of, each)) for each in running]
            for sequence, token in zip(running, choose(logits, batch, rows), strict=True):
                self._append(sequence, token)
            schedule.advance([None if each.output.finish_reason else each.output.ids[-1] for each in running])
            yield running

    def _append(self, sequence: _Sequence, token: NextToken) -> None:
        if token.id < 0:
            problem = "has no token to sample: its logits are NaN or infinite, or all are ruled out. Check the model"
            raise RowError([sequence.number], f"{problem} and the options.", "prompts")
        output = sequence.output
        output.ids.append(token.id)
        output.logprobs += [] if token.logprob is None else [token.logprob]
        output.finish_reason = self._options.finish_reason(len(output.ids), is_stop=token.is_stop)
        sequence.draw_again()
        if output.finish_reason:
            sequence.processors = None  # They may hold tensors of the vocabulary's size.

    def _processors_of(self, sequence: _Sequence) -> transformers.LogitsProcessorList:
        sequence.processors = sequence.processors or self._setup_for(sequence.prompt).processors
        return sequence.processors

    def _setup_for(self, prompt: Array) -> StockSetup:
        with self._switches.running():
            return StockSetup.of(self._model, self._on_device(prompt), self._arguments)

    def _on_device(self, prompt: Array) -> torch.Tensor:
        return torch.tensor(prompt, dtype=torch.long, device=self._device)


def _sequences(prompts: Ragged, samples: int, *, is_sampling: bool) -> Iterator[_Sequence]:
    """Their seeds come from torch's generator, so `torch.manual_seed` repeats them. Greedy decoding draws nothing."""
    numbers = np.repeat(np.arange(len(prompts)), samples).tolist()
    seeds = torch.randint(2**62, (len(numbers),), device="cpu").tolist() if is_sampling else [None] * len(numbers)
    for number, seed in zip(numbers, seeds, strict=True):
        sequence = _Sequence(number, prompts[number], None if seed is None else np.random.default_rng(seed))
        sequence.draw_again()
        yield sequence
