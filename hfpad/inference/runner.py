"""What every kind of inference shares: blocks of inputs, batches by length, and results back in input order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from tqdm.auto import tqdm

from hfpad.arrays.convert import to_numpy
from hfpad.arrays.ragged import Array, Ragged, ranges
from hfpad.encoding.encoder import Encoder
from hfpad.encoding.layouts import pad_rows
from hfpad.encoding.setup import Setup, model_limit
from hfpad.errors import HfpadError, RowError
from hfpad.ledger import Ledger, warn_of_losses
from hfpad.modeling.facts import ModelFacts, unwrap
from hfpad.modeling.pad_token import with_pad_token
from hfpad.planning.batches import BatchPlanner, Budget
from hfpad.policies import Policy, Truncation, Windows
from hfpad.schema import STANDARD, TOKEN_INPUTS
from hfpad.tasks.base import Rows
from hfpad.tokenizer import as_hfpad_tokenizer, setup_of

T = TypeVar("T")

# A block is sorted as a whole, so it is large; and is held in memory, so it is bounded.
BLOCK_ROWS = 1024
BLOCK_CHARACTERS = 1_000_000
# A CPU is fastest while a batch stays in its cache.
CPU_TOKENS = 1024
ACCELERATOR_TOKENS = 16384


class Runner:
    """Runs a model over the rows of one call.

    Args:
        setup: One that knows this model; see `setup_for`.
        progress: Show a progress bar if the call takes more than a second.
    """

    def __init__(
        self, model: Any, setup: Setup, batch_size: int | None, max_tokens: int | None, progress: bool
    ) -> None:
        self.model = model
        self.setup = setup
        self.encoder = Encoder(setup)
        self.ledger = Ledger()
        self._device = unwrap(model).device
        self._budget = None if batch_size is None and max_tokens is None else Budget(batch_size, max_tokens)
        self._progress = progress
        self._bar: Any = None

    def map(
        self, work: Callable[[list[T]], Iterable[Any]], items: Iterable[T], size: Callable[[T], int], remedy: str = ""
    ) -> Iterator[Any]:
        """Do `work` a block at a time and yield its results. At the end, warn once of what was lost.

        Args:
            size: About how many characters an item has.
        """
        done = 0
        total = len(items) if hasattr(items, "__len__") else None  # type: ignore[arg-type]
        try:
            with tqdm(total=total, unit=" texts", delay=1, disable=not self._progress) as self._bar:
                for block in _blocks(items, size):
                    try:
                        with with_pad_token(self.model, self.setup.pad_id):
                            results = list(work(block))
                    except RowError as error:
                        raise error.renumbered(range(done, done + len(block))) from None
                    done += len(block)
                    yield from results
        finally:
            warn_of_losses(self.ledger, remedy or self.encoder.remedy)

    def batches(
        self, rows: Rows, *, new_tokens: int = 0, unpadded: bool = False
    ) -> Iterator[tuple[Array, Array, dict[str, torch.Tensor]]]:
        """Yield, for each batch, its rows, where they lie in it, and the model's inputs.

        Args:
            new_tokens: How much each row will grow.
            unpadded: Batch only rows of equal length.
        """
        self.ledger += rows.costs.ledger(len(rows.source))
        setup, lengths = self.setup.padded_to_longest() if unpadded else self.setup, rows.input_ids.lengths
        inputs: dict[str, Any] = {name: column for name, column in rows.columns.items() if name in TOKEN_INPUTS}
        budget = replace(
            self._budget or Budget(max_tokens=1), padding=setup.policy.padding, max_length=setup.max_length
        )
        if self._budget is None:
            usual = CPU_TOKENS if self._device.type == "cpu" and not new_tokens else ACCELERATOR_TOKENS
            budget = replace(budget, max_tokens=max(usual, budget.row_cost(int(lengths.max())) + new_tokens))
        try:
            batches, schedule = BatchPlanner(lengths, replace(budget, extra_width=new_tokens)).plan()
        except RowError as error:
            raise error.renumbered(rows.source) from None

        is_first = np.diff(rows.source, prepend=-1) > 0
        for batch in map(batches.__getitem__, schedule[:, 0]):
            for chosen in np.split(batch, np.flatnonzero(np.diff(lengths[batch])) + 1) if unpadded else [batch]:
                padded, layout = pad_rows(
                    {name: column.take(chosen) for name, column in inputs.items()}, STANDARD, setup
                )
                yield (
                    chosen,
                    layout.cells,
                    {name: torch.from_numpy(each).to(self._device) for name, each in padded.items()},
                )
                self._bar.update(int(is_first[chosen].sum()))

    def per_token(self, rows: Rows, read: Callable[[Any], torch.Tensor]) -> Ragged:
        """What `read` takes from the model's output, for each token of each row."""
        layout, values = rows.input_ids, None
        for chosen, cells, inputs in self.batches(rows):
            output = to_numpy(read(self.model(**inputs)).float())[cells]
            if values is None:
                values = np.empty((len(layout.values), *output.shape[1:]), np.float32)
            values[ranges(layout.starts[chosen], layout.lengths[chosen])] = output
        assert values is not None
        return layout.like(values)


def setup_for(model: Any, tok: Any, adapt: Callable[[Policy, int | None], Policy]) -> Setup:
    """A tokenizer's setup for this model, under the policy `adapt(its own policy, the model's limit)`."""
    own, facts = setup_of(as_hfpad_tokenizer(tok), "Inference"), ModelFacts.of(model)
    return Setup.resolve(own.vocabulary, adapt(own.asked, model_limit(own.vocabulary, facts)), facts)


def whole_texts(policy: Policy, model_limit: int | None) -> Policy:
    """Read long texts through windows, unless the policy itself says to cut them."""
    if policy.windows:
        return replace(policy, truncation=Truncation(policy.truncation.strategy))  # windows run left to right
    if policy.max_length or policy.truncation != Truncation() or model_limit is None:
        return policy
    return replace(policy, windows=Windows(min(model_limit // 4, Windows().stride)))


def require_output(output: Any, name: str, needed: str) -> torch.Tensor:
    """One part of a model's output, which shows whether it has the right head."""
    if getattr(output, name, None) is None:
        raise HfpadError(f"The model's output has no {name}. Load it with {needed}.")
    return getattr(output, name)


def _blocks(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    block: list[T] = []
    characters = 0
    for item in items:
        block.append(item)
        characters += size(item)
        if len(block) == BLOCK_ROWS or characters >= BLOCK_CHARACTERS:
            yield block
            block, characters = [], 0
    if block:
        yield block
