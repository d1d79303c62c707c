"""The log-probability of chosen tokens, with shared prefixes run once and logits only where they are read."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from hfpad import _compat
from hfpad.arrays.convert import to_numpy
from hfpad.arrays.ragged import Array, Ragged, ranges
from hfpad.batches.layout import BatchLayout
from hfpad.batches.pad_rows import pad_rows
from hfpad.inference.runner import ACCELERATOR_TOKENS, Inputs, Runner
from hfpad.modeling.facts.model_facts import unwrap
from hfpad.modeling.head.at_targets import head_input
from hfpad.modeling.head.output_layer import Head, chunks_of, is_hooked
from hfpad.modeling.head.reading import read_head
from hfpad.modeling.model_state import input_device, state_of_model
from hfpad.modeling.pad_token import embedding_rows
from hfpad.modeling.padding_free.flattening import shares_prefixes
from hfpad.modeling.padding_free.prefix_sharing import sharing_prefixes
from hfpad.modeling.probes.probe import ModelProbe
from hfpad.modeling.threads import turn
from hfpad.planning.batches import Budget
from hfpad.planning.prefix_trees import batch_by_prefix, plan_prefixes
from hfpad.schema import STANDARD
from hfpad.tasks.base import Rows

CPU_SHARED_TOKENS = 4096  # A shared prefix is computed again in each batch, so these are larger than padded ones.
MOST_LOGITS = 2**28  # 1 GB in float32
# Each trial runs the model a few times, and pays only from about so many tokens: in all, and saved by sharing.
TOKENS_TO_TRY_HEAD = 256
TOKENS_TO_TRY_SHARING = 768


class LogProbs(contextlib.ExitStack):
    """Runs the blocks of one call. Whatever it changes in the model is undone on exit."""

    def __init__(self, runner: Runner, batch_size: int | None, max_tokens: int | None) -> None:
        super().__init__()
        self._runner, self._model = runner, runner.model
        self._device = input_device(runner.model)
        self._batch_size, self._max_tokens = batch_size, max_tokens
        self._options = {"use_cache": False} if "use_cache" in (runner.setup.facts.inputs or ()) else {}

    def __call__(self, rows: Rows, is_target: Ragged) -> tuple[Array, Array]:
        """For each target in order, its log-probability given the tokens before it, and whether none is likelier."""
        ids = rows.input_ids.values
        values, is_best = np.zeros(len(ids)), np.zeros(len(ids), bool)

        def read(places: Array, logits: torch.Tensor) -> None:
            values[places + 1], is_best[places + 1] = _read(logits, ids[places + 1])

        self._read_logits(rows, np.roll(is_target.values, -1), read)
        return values[is_target.values], is_best[is_target.values]

    def next_logits(self, rows: Rows, tokens: Sequence[int]) -> torch.Tensor:
        """For each row, the logits of these tokens to come next."""
        ids, found = rows.input_ids, torch.empty(len(rows.source), len(tokens))
        row_of = ids.row_numbers()

        def read(places: Array, logits: torch.Tensor) -> None:
            found[row_of[places]] = logits[:, list(tokens)].float().cpu()

        self._read_logits(rows, ids.positions() == ids.lengths[row_of] - 1, read)
        return found

    def _read_logits(self, rows: Rows, is_wanted: Array, read: Callable[[Array, torch.Tensor], None]) -> None:
        """Give `read` the wanted places among all the rows' tokens, some at a time, with the logits there.

        If memory runs out, in `read` too, the batch is split, and its places may come again.
        """
        ids = rows.input_ids
        head = self._head if len(ids.values) >= TOKENS_TO_TRY_HEAD else None
        if head is None:  # The model then makes logits for every token of a batch.
            self._runner.most_tokens = MOST_LOGITS // (embedding_rows(self._model) or 1)
        batches = self._shared_batches(rows) if head and self._should_share(ids) else self._runner.batches(rows)

        def run(chosen: Array, layout: BatchLayout, inputs: Inputs) -> None:
            places = ranges(ids.starts[chosen], ids.lengths[chosen])
            is_read = is_wanted[places]
            places, (row, column) = places[is_read], np.argwhere(layout.is_real)[is_read].T
            given = {**inputs, **self._options}
            with self._runner.running():
                outputs = head_input(self._model, head, given) if head else self._model(**given)["logits"]
            outputs = self._runner.text_columns(outputs, layout)[row, column]
            for chunk in head.chunks(len(places)) if head else chunks_of(len(places), outputs.shape[-1]):
                with self._runner.running():  # An offloaded head fetches its weights.
                    logits = head.logits(outputs[chunk]) if head else outputs[chunk].float()
                read(places[chunk], logits)

        for _ in self._runner.results(rows, run, batches):
            pass

    @cached_property
    def _head(self) -> Head | None:
        """The model's head. Other calls wait for its trial, so it is kept, unless a hook or a tensor may change it."""
        model = unwrap(self._model)
        kept: list[Head] = ModelProbe(model).once(("head", state_of_model(model)), list)
        with turn(model):
            if kept and not _compat.has_hooks(model, on_output_only=True) and not is_hooked(kept[0].layer):
                return kept[0]
        if not isinstance(head := read_head(model, with_loss=False), Head):
            return None
        if not _compat.has_hooks(model, on_output_only=True) and not any(step.tensors for step in head.steps):
            kept[:] = [head]
        return head

    @cached_property
    def _can_share(self) -> bool:
        return self.enter_context(sharing_prefixes(self._model))

    def _should_share(self, ids: Ragged) -> bool:
        facts = self._runner.setup.facts
        if facts.rows_interact or (facts.threshold and ids.lengths.max() > facts.threshold.tokens):
            return False
        saved = plan_prefixes(ids).shared.sum()
        is_worth_a_trial = saved >= TOKENS_TO_TRY_SHARING or shares_prefixes(self._model)
        return bool(saved >= len(ids.values) / 10 and is_worth_a_trial and self._can_share)

    def _shared_batches(self, rows: Rows) -> Iterator[tuple[Array, BatchLayout, Inputs]]:
        """As `Runner.batches`, but flat, and of rows that begin alike."""
        ids = rows.input_ids
        usual = CPU_SHARED_TOKENS if self._device.type == "cpu" else ACCELERATOR_TOKENS
        budget = Budget(self._batch_size, self._max_tokens or max(usual, 2 * int(ids.lengths.max())))
        for chosen in self._runner.counted(rows, lambda: batch_by_prefix(ids, budget)):
            flat, _ = pad_rows({"input_ids": ids.take(chosen)}, STANDARD, self._runner.setup, flat=True)
            yield (
                chosen,
                BatchLayout.flat(ids.lengths[chosen]),
                {name: self._placed(each) for name, each in flat.items()},
            )

    def _placed(self, value: Any) -> Any:
        return torch.from_numpy(value).to(self._device) if isinstance(value, np.ndarray) else value


def _read(logits: torch.Tensor, ids: Array) -> tuple[Array, Array]:
    targets = torch.from_numpy(ids.astype(np.int64)).to(logits.device)
    values = logits.log_softmax(-1).gather(1, targets[:, None])[:, 0]
    return to_numpy(values), to_numpy(logits.argmax(-1) == targets)
