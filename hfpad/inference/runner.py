"""What every kind of inference shares: blocks of inputs, batches by length, and results back in input order."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from hfpad.arrays.convert import to_numpy
from hfpad.arrays.ragged import Array, Ragged, ranges
from hfpad.batches.layout import BatchLayout, layout_of
from hfpad.batches.pad_rows import pad_rows
from hfpad.encoding.configuring import probe_tokens
from hfpad.encoding.encoder import Encoder
from hfpad.encoding.holder import setup_of
from hfpad.encoding.setup import Setup, model_limit
from hfpad.errors import HfpadError, RowError, count
from hfpad.inference.saved_modules import is_library_object
from hfpad.ledger import Ledger, warn_of_losses
from hfpad.modeling.facts.batch_parts import Sharing, sharing_at_width, split_batch, strictest
from hfpad.modeling.facts.batch_watch import counting_problem, times_held
from hfpad.modeling.facts.model_facts import other_side, unwrap
from hfpad.modeling.facts.structure import skips_pad_id
from hfpad.modeling.last_token import caller_reads
from hfpad.modeling.memory import is_out_of_memory, release_memory
from hfpad.modeling.model_state import evaluating, input_device
from hfpad.modeling.pad_token import NO_TOKEN, embedding_rows, lent_pad_id, own_pad_id
from hfpad.modeling.probes.padded_rows import probed_facts
from hfpad.modeling.threads import variable_set
from hfpad.planning.batches import BatchPlanner, Budget
from hfpad.policies import Policy, Truncation, Windows
from hfpad.schema import STANDARD, TOKEN_INPUTS
from hfpad.tasks.base import Rows
from hfpad.tokenizer import as_hfpad_tokenizer

T = TypeVar("T")
Inputs = dict[str, torch.Tensor]
RowBatch = tuple[Array, BatchLayout, Inputs]
"""Which rows a batch holds, its layout, and the model's inputs."""

# A block is sorted as a whole, so it is large; and is held in memory, so it is bounded.
BLOCK_ROWS = 1024
BLOCK_CHARACTERS = 1_000_000
# A CPU is fastest while a batch stays in its cache.
CPU_TOKENS = 1024
ACCELERATOR_TOKENS = 16384


class Runner:
    """Runs a model over the rows of one call.

    Args:
        setup: The tokenizer's setup for this model, from `setup_for`.
        progress: Show a progress bar if the call takes more than a second.

    Attributes:
        most_tokens: A limit on the default budget, for a call whose outputs are large.
    """

    def __init__(
        self, model: torch.nn.Module, setup: Setup, batch_size: int | None, max_tokens: int | None, progress: bool
    ) -> None:
        self.model = model
        self.setup = setup
        self.encoder = Encoder(setup)
        self.ledger = Ledger()
        self._device = input_device(model)
        self._own_pad_id = own_pad_id(model)
        self._lent_pad_id = _pad_id_to_lend(unwrap(model), setup) if self._own_pad_id is None else None
        self._budget = None if batch_size is None and max_tokens is None else Budget(batch_size, max_tokens)
        self._progress = progress
        self._bar: Any = None
        self._switches: Any = None
        self.most_tokens = ACCELERATOR_TOKENS
        self._fitting = math.inf  # the most tokens in a batch, once one has run out of memory
        if setup.pad_id >= (embedding_rows(model) or setup.pad_id + 1):
            raise HfpadError(
                f"The model has no embedding for the pad id {setup.pad_id}. Call tok.configure(model) first."
            )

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
            with tqdm(total=total, unit=" texts", delay=1, miniters=0, disable=not self._progress) as self._bar:
                for block in _blocks(items, size):
                    try:
                        with evaluating(self.model) as self._switches:
                            results = list(work(block))
                    except RowError as error:
                        raise error.renumbered(range(done, done + len(block))) from None
                    done += len(block)
                    yield from results
        finally:
            warn_of_losses(self.ledger, remedy or self.encoder.remedy)

    def padded_batches(self, rows: Rows, *, new_tokens: int = 0) -> Iterator[tuple[Array, Inputs]]:
        """Yield, for each batch that the budget allows, its rows and the model's inputs.

        Args:
            new_tokens: How much each row will grow.
        """
        setup, lengths = self.setup, rows.input_ids.lengths
        inputs: dict[str, Any] = {name: column for name, column in rows.columns.items() if name in TOKEN_INPUTS}
        budget = replace(
            self._budget or Budget(max_tokens=1), padding=setup.policy.padding, max_length=setup.max_length
        )
        if self._budget is None:
            usual = CPU_TOKENS if self._device.type == "cpu" and not new_tokens else ACCELERATOR_TOKENS
            longest = budget.row_cost(int(lengths.max())) + new_tokens
            budget = replace(budget, max_tokens=max(min(usual, self.most_tokens), longest))

        def plan() -> Ragged:
            batches, schedule = BatchPlanner(lengths, replace(budget, extra_width=new_tokens)).plan()
            return batches.take(schedule[:, 0])

        for chosen in self.counted(rows, plan):
            padded, _ = pad_rows({name: column.take(chosen) for name, column in inputs.items()}, STANDARD, setup)
            yield chosen, {name: torch.from_numpy(each).to(self._device) for name, each in padded.items()}

    def counted(self, rows: Rows, plan: Callable[[], Ragged]) -> Iterator[Array]:
        """Yield the batches of a plan for these rows, and keep the ledger and the progress bar."""
        self.account(rows)
        try:
            batches = plan()
        except RowError as error:
            raise error.renumbered(rows.source) from None
        is_first = np.diff(rows.source, prepend=-1) > 0
        for chosen in map(batches.__getitem__, range(len(batches))):
            yield chosen
            self.advance(int(is_first[chosen].sum()))

    def account(self, rows: Rows) -> None:
        """Check that the model can take these rows, and enter what they cost in the ledger."""
        self._check_ids(rows)
        self.ledger += rows.costs.ledger(len(rows.source))

    def advance(self, examples: int, note: str = "") -> None:
        """Move the progress bar on."""
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(examples)

    def _check_ids(self, rows: Rows) -> None:
        ids, size = rows.input_ids, embedding_rows(self.model)
        if size and (outside := ids.values >= size).any():
            problem = (
                f"has the id {ids.values[outside][0]:,}, and the model has {size:,} embeddings. Use the model's own "
                "tokenizer; after adding tokens, call model.resize_token_embeddings."
            )
            raise RowError(np.unique(rows.source[ids.row_numbers()[outside]]), problem)

    def batches(self, rows: Rows) -> Iterator[RowBatch]:
        """Yield batches that give each row its answer alone."""
        facts = self.setup.facts
        for chosen, padded in self.padded_batches(rows):
            sharing = strictest(self._sharing, sharing_at_width(facts, padded["attention_mask"], self.setup.side))
            for part, inputs in split_batch(padded, sharing, facts.counted_id):
                if facts.skips_pad_id and self._own_pad_id is not None:
                    inputs["input_ids"] = inputs["input_ids"].where(inputs["attention_mask"] != 0, self._own_pad_id)
                yield chosen[part], layout_of(inputs), inputs

    @contextmanager
    def running(self, reads: Literal["logits", "states"] = "logits") -> Iterator[None]:
        """Around each forward pass. Other threads' passes may run beside it."""
        loan = nullcontext() if self._lent_pad_id is None else lent_pad_id(self.model, self._lent_pad_id)
        with self._switches.running(), variable_set(caller_reads, reads), loan:
            yield

    def results(
        self, rows: Rows, run: Callable[[Array, BatchLayout, Inputs], T], batches: Iterable[RowBatch] | None = None
    ) -> Iterator[tuple[Array, BatchLayout, T]]:
        """Yield the batches, by default those of `batches`, with what `run` makes of each in place of its inputs.

        A batch that runs out of memory is halved, and so is every later one that is more than half as large.
        """
        for batch in self.batches(rows) if batches is None else batches:
            waiting = [batch]
            while waiting:
                chosen, layout, inputs = waiting.pop()
                if len(chosen) == 1 or layout.is_real.size <= self._fitting:
                    try:
                        result = run(chosen, layout, inputs)
                    except Exception as error:
                        if not is_out_of_memory(error):
                            raise
                        self._fit_below(layout.is_real.size, rows.source[chosen], error)
                    else:
                        yield chosen, layout, result
                        del result
                        continue
                    release_memory()
                waiting += reversed(_halves(chosen, layout, inputs))

    def _fit_below(self, tokens: int, examples: Array, error: Exception) -> None:
        if len(examples) == 1:
            problem = f"runs out of memory even alone, with {count(tokens, 'token')}. Lower the policy's max_length."
            raise RowError(examples, problem) from error
        self._fitting = tokens // 2
        logging.getLogger("hfpad").warning(
            f"hfpad: a batch of {tokens:,} tokens ran out of memory. Going on with max_tokens={tokens // 2}."
        )

    def outputs(self, rows: Rows) -> Iterator[tuple[Array, BatchLayout, Any]]:
        """The `results` of calling the model."""

        def run(chosen: Array, layout: BatchLayout, inputs: Inputs) -> Any:
            try:
                with self.running():
                    return self.model(**inputs)
            except (AssertionError, ValueError) as error:
                if self._has_extra_separators(rows.input_ids.take(chosen)):
                    raise RowError(rows.source[chosen], counting_problem(self.setup.facts)) from error
                raise

        return self.results(rows, run)

    def per_token(self, rows: Rows, read: Callable[[Any], torch.Tensor]) -> Ragged:
        """What `read` takes from the model's output, for each token of each row."""
        ids, values = rows.input_ids, None
        for chosen, layout, output in self.outputs(rows):
            found = to_numpy(self.text_columns(read(output), layout).float())[layout.is_real]
            if values is None:
                values = np.empty((len(ids.values), *found.shape[1:]), np.float32)
            values[ranges(ids.starts[chosen], layout.lengths)] = found
        assert values is not None
        return ids.like(values)

    @staticmethod
    def text_columns(per_token: torch.Tensor, layout: BatchLayout) -> torch.Tensor:
        """An output without the columns of a learned prompt, which come first."""
        return per_token[:, -layout.is_real.shape[1] :]

    @property
    def _sharing(self) -> Sharing:
        facts, side = self.setup.facts, self.setup.side
        if facts.rows_interact:
            return "none"
        if facts.skips_pad_id and self._own_pad_id is None and side == "right":
            return "equal_lengths"
        # A row that is always padded to one width has one answer, and the model may have been trained on that.
        is_fixed = self.setup.policy.padding.strategy == "max_length" and facts.objection(side) is None
        return "any" if is_fixed or facts.is_exact(side) else "equal_lengths"

    def _has_extra_separators(self, ids: Ragged) -> bool:
        counted = self.setup.facts.counted_id
        if counted is None:
            return False
        usual = max(template.count(counted) for template in probe_tokens(self.setup.vocabulary).templates)
        return bool(times_held(ids, counted).max() > usual)


def _halves(chosen: Array, layout: BatchLayout, inputs: Inputs) -> list[RowBatch]:
    """A batch as two. Padded rows keep their width, which some models' answers depend on."""
    groups = np.array_split(np.arange(len(chosen)), 2)
    if layout.is_flat:
        parts = layout.split(inputs, [group.tolist() for group in groups])
    else:
        parts = [{name: values[group] for name, values in inputs.items()} for group in groups]
    return [(chosen[group], layout_of(part), part) for group, part in zip(groups, parts, strict=True)]


def setup_for(
    model: torch.nn.Module, tok: Any, adapt: Callable[[Policy, int | None], Policy], *, with_head: bool = True
) -> Setup:
    """A tokenizer's setup for this model, under the policy `adapt(its own policy, the model's limit)`.

    The model is tried, and if padding disturbs it on one side only, the setup pads on the other.

    Args:
        with_head: False if only its hidden states will be used.
    """
    if is_library_object(model):
        raise HfpadError(
            f"Only embed and rerank take a {type(model).__name__}. Pass its transformers model, model[0].auto_model."
        )
    own = setup_of(as_hfpad_tokenizer(tok), "Inference")
    inner, tokens, pad_id = unwrap(model), probe_tokens(own.vocabulary), own_pad_id(model)
    if skips_pad_id(inner):  # Another pad id would change what its head reads, for every thread.
        tokens = replace(tokens, pad_id=NO_TOKEN if pad_id is None else pad_id)
    facts = probed_facts(model, tokens, with_head=with_head)
    side = min(own.side, other_side(own.side), key=lambda side: (not facts.is_exact(side), bool(facts.objection(side))))
    if facts.skips_pad_id and pad_id is None and facts.is_exact("left"):
        side = "left"  # With no pad id to skip, its head reads the last column.
    policy = replace(own.asked, padding=replace(own.asked.padding, side=side))
    return Setup.resolve(own.vocabulary, adapt(policy, model_limit(own.vocabulary, facts)), facts, is_watched=False)


def _pad_id_to_lend(model: PreTrainedModel, setup: Setup) -> int | None:
    """Without one, a decoder's classifier refuses a batch, and an encoder-decoder cannot make its decoder's ids."""
    return setup.pad_id if model.config.is_encoder_decoder else NO_TOKEN if skips_pad_id(model) else None


def whole_texts(policy: Policy, model_limit: int | None) -> Policy:
    """Read long texts through windows, unless the policy itself says to cut them."""
    if policy.windows:
        return replace(policy, truncation=Truncation(policy.truncation.strategy))  # windows run left to right
    if policy.max_length or policy.truncation != Truncation() or model_limit is None:
        return policy
    return replace(policy, windows=Windows(min(model_limit // 4, Windows().stride)))


@contextmanager
def numbered_by(numbers: Array) -> Iterator[None]:
    """In an error about rows, call row `i` `numbers[i]`. Several rows may have one number."""
    try:
        yield
    except RowError as error:
        raise RowError(np.unique(numbers[error.rows]), error.problem, error.column) from None


def require_output(output: Any, name: str, needed: str) -> torch.Tensor:
    """One part of a model's output, which shows whether it has the right head."""
    if getattr(output, name, None) is None:
        raise HfpadError(f"The model's output has no {name}. Load it with {needed}.")
    return getattr(output, name)


def check_finite(logits: Array, source: Array, column: str | None = None) -> None:
    """Refuse the examples that have a row of logits which cannot be ranked. `source` has each row's example."""
    if (is_broken := ~np.isfinite(logits).all(1)).any():
        raise RowError(np.unique(source[is_broken]), "has logits that are NaN or infinite. Check the model.", column)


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
