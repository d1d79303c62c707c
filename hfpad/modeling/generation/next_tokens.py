"""From logits to each row's next token, through transformers' own logits processors and stopping criteria."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import NamedTuple

import torch
import transformers

from hfpad.modeling.generation.arguments import BLIND_TO_IDS, GenerationOptions
from hfpad.modeling.generation.stock_setup import StockSetup
from hfpad.planning.schedule import Pass

_NOT_A_TOKEN = 2**31 - 1  # No stop string or n-gram matches an id beyond the vocabulary.


class NextToken(NamedTuple):
    """`id` is -1 where there was no distribution to sample from. `logprob` is None unless it was asked for."""

    id: int
    logprob: float | None
    is_stop: bool


class RunningRow(NamedTuple):
    """What choosing a row's next token takes, beside its ids.

    Attributes:
        generated: How many new tokens it has.
        draw: A uniform random number, for sampling.
        processors: Gives those that transformers builds for its prompt.
    """

    generated: int
    draw: float
    processors: Callable[[], transformers.LogitsProcessorList]


@dataclass(frozen=True, eq=False)
class _Step:
    """The rows of one step. `ids` are padded on the left with each row's own first id."""

    rows: Sequence[RunningRow]
    batch: Pass
    ids: torch.Tensor

    @cached_property
    def masked_ids(self) -> torch.Tensor:
        return self.ids.where(torch.tensor(self.batch.is_real, device=self.ids.device), _NOT_A_TOKEN)


class TokenChooser:
    """Chooses tokens for rows of any lengths, which may be at different steps.

    Args:
        setup: For any one of the prompts.
        shortest: The length of the shortest prompt.
    """

    def __init__(self, setup: StockSetup, options: GenerationOptions, shortest: int, *, with_logprobs: bool) -> None:
        self._stages = [_stage(setup, number, options, shortest) for number in range(len(setup.processors))]
        by_content = (each for each in setup.criteria if not isinstance(each, transformers.MaxLengthCriteria))
        self._criteria = transformers.StoppingCriteriaList([*by_content, *filter(None, [options.stop_strings])])
        self._with_logprobs = with_logprobs
        self.is_sampling = bool(setup.config.do_sample)

    def __call__(self, logits: torch.Tensor, batch: Pass, rows: Sequence[RunningRow]) -> list[NextToken]:
        """Choose for each row of a step. Results leave the device for all rows at once."""
        step = _Step(rows, batch, torch.tensor(batch.ids, device=logits.device))
        scores = logits = logits.float()
        for stage in self._stages:
            scores = stage(step, scores)
        tokens = _sample(scores, [row.draw for row in rows]) if self.is_sampling else scores.argmax(-1, keepdim=True)
        valid = tokens.clamp(min=0)
        is_stop = self._criteria(torch.cat([step.masked_ids, valid], 1), None)
        logprobs = logits.log_softmax(-1).gather(1, valid)[:, 0].tolist() if self._with_logprobs else [None] * len(rows)
        return list(map(NextToken, tokens[:, 0].tolist(), logprobs, is_stop.tolist()))


def _stage(
    setup: StockSetup, number: int, options: GenerationOptions, shortest: int
) -> Callable[[_Step, torch.Tensor], torch.Tensor]:
    """One of a setup's processors, called on as many rows at once as leaves each with the scores that it gets alone."""
    processor = setup.processors[number]
    kind = type(processor)
    counts_new_tokens = {
        transformers.MinNewTokensLengthLogitsProcessor: True,
        transformers.ExponentialDecayLengthPenalty: True,
        transformers.ForcedEOSTokenLogitsProcessor: True,
        transformers.MinLengthLogitsProcessor: options["min_new_tokens"] is not None,  # It is then made from that.
        transformers.SuppressTokensAtBeginLogitsProcessor: options["forced_bos_token_id"] is None,
    }
    ignores_repeated_id = {
        **dict.fromkeys(BLIND_TO_IDS, True),
        transformers.RepetitionPenaltyLogitsProcessor: True,
        transformers.NoRepeatNGramLogitsProcessor: options["no_repeat_ngram_size"] == 1,
        transformers.SequenceBiasLogitsProcessor: shortest >= options.tokens_looked_back(),
        transformers.NoBadWordsLogitsProcessor: shortest >= options.tokens_looked_back(),
    }
    if counts_new_tokens.get(kind):
        return partial(_by_tokens_generated, processor, setup.prompt_length)
    if ignores_repeated_id.get(kind):
        return lambda step, scores: processor(step.ids, scores)
    if kind is transformers.NoRepeatNGramLogitsProcessor:
        return lambda step, scores: processor(step.masked_ids, scores)
    return partial(_row_by_row, number)


def _by_tokens_generated(
    processor: transformers.LogitsProcessor, prompt_length: int, step: _Step, scores: torch.Tensor
) -> torch.Tensor:
    """For a processor that reads only the width of the ids. Rows that were let in together share a call."""
    runs = [(count, len([*rows])) for count, rows in groupby(row.generated for row in step.rows)]
    stand_ins = (step.ids[:1, :1].expand(size, prompt_length + count) for count, size in runs)
    return torch.cat([*map(processor, stand_ins, scores.split([size for _, size in runs]))])


def _row_by_row(number: int, step: _Step, scores: torch.Tensor) -> torch.Tensor:
    """For any processor: each row goes through the one that was built for its prompt, with no padding."""
    lines = zip(step.rows, step.ids.split(1), step.batch.is_real.sum(1).tolist(), scores.split(1), strict=True)
    return torch.cat([row.processors()[number](ids[:, -length:], line) for row, ids, length, line in lines])


def _sample(scores: torch.Tensor, draws: Sequence[float]) -> torch.Tensor:
    """Invert each row's distribution at its own draw. `multinomial` would make a row's luck depend on its batch."""
    dtype = torch.float32 if scores.device.type == "mps" else torch.float64  # Sums in 32 bits lose the rarest tokens.
    totals = scores.softmax(-1).cumsum(-1, dtype=dtype)
    shares = torch.tensor([[1 - draw] for draw in draws], dtype=dtype, device=scores.device)  # in (0, 1]
    return torch.searchsorted(totals, shares * totals[:, -1:]).where(totals[:, -1:] > 0, -1)
