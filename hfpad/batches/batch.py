"""A batch that a model can take whole."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from transformers import BatchEncoding

from hfpad.arrays.ragged import Array
from hfpad.batches.layout import BatchLayout
from hfpad.errors import HfpadError, check_int, cite
from hfpad.ledger import Ledger
from hfpad.schema import Schema


class Batch(BatchEncoding):
    """A `BatchEncoding` whose keys are model inputs only, so `model(**batch)` always works.

    Bookkeeping is in attributes, and stays on the CPU. `Batch(mapping)` is valid and has none, because Trainer and
    accelerate rebuild batches that way.

    Attributes:
        overflow_to_sample_mapping: For each row, the text that it came from.
        offset_mapping: For each token, its characters `(start, end)` in its text; `(0, 0)` at special tokens and
            padding. It is there with windows, and with `return_offsets_mapping=True`.
        ledger: What making this batch cost.
        extras: The collated columns that are not model inputs.
        indices: From hfpad's loader, the places of the rows in the dataset.
        schema: From the collator, what the columns mean.
        buffer_checksum: For a stream, a checksum of the rows that this batch was drawn from, equal on all ranks.
        real_tokens: From hfpad's loader, how many tokens the rows have, if the batch has no mask that tells.
        made_layout: The layout that it was made with. Ask `layout_of(batch)`, which notices changes since.
    """

    # All that `BatchEncoding.__init__` would add, and slowly, for a batch with no `tokenizers` encodings.
    _encodings = _n_sequences = None
    real_tokens: int | None = None
    made_layout: BatchLayout | None = None
    first_rows: Sequence[Any] = ()  # a stream's, on their way from a worker to the loader

    def __init__(
        self,
        data: Mapping[str, Any] | None = None,
        *,
        overflow_to_sample_mapping: Any = None,
        offset_mapping: Any = None,
        ledger: Ledger | None = None,
        extras: dict[str, Any] | None = None,
        token_origins: Mapping[str, Array] | None = None,
    ) -> None:
        try:
            self.data = dict(data or {})
        except (TypeError, ValueError):
            raise HfpadError(f"A Batch is made of a mapping from names to values, not {cite(data)}.") from None
        self.overflow_to_sample_mapping = overflow_to_sample_mapping
        self.offset_mapping = offset_mapping
        self.ledger = ledger
        self.extras = extras or {}
        self.indices: list[int] | None = None
        self.schema: Schema | None = None
        self.buffer_checksum: int | None = None
        self._token_origins = token_origins or {}

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self.data:
            if key in self.extras:
                raise KeyError(f"{key!r} is not a model input. Read batch.extras[{key!r}].")
            if key in ("offset_mapping", "overflow_to_sample_mapping"):
                raise KeyError(f"{key!r} is not a model input. Read batch.{key}.")
        return super().__getitem__(key)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    @property
    def is_filler(self) -> bool:
        """Whether this batch only keeps a rank in step with the others. It must have no weight in the loss."""
        return self.indices == []

    def copy(self) -> Batch:
        return self.__copy__()

    def sequence_ids(self, batch_index: int = 0) -> list[int | None]:
        """For each token of a row: 0 in the first text, 1 in the second, None at special tokens and padding."""
        return self._origins("sequence_ids", batch_index)

    def word_ids(self, batch_index: int = 0) -> list[int | None]:
        """For each token of a row: the number of its word in its text, or None at special tokens and padding."""
        return self._origins("word_ids", batch_index)

    def _unsupported(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise HfpadError("A Batch has no such look-up. Use its offset_mapping, sequence_ids and word_ids.")

    tokens = token_to_sequence = token_to_word = token_to_chars = _unsupported
    word_to_tokens = word_to_chars = char_to_token = char_to_word = _unsupported

    def _origins(self, name: str, row: int) -> list[int | None]:
        if name not in self._token_origins:
            reason = "its tokenizer has no fast backend" if self._token_origins else "it did not come from tok(...)"
            raise HfpadError(f"This batch has no {name}: {reason}.")
        rows = len(self._token_origins[name])
        if check_int("batch_index", row, minimum=-rows) >= rows:
            raise HfpadError(f"batch_index is {row}, and this batch has only rows 0 to {rows - 1}.")
        return [None if number < 0 else number for number in self._token_origins[name][row].tolist()]
