"""`word_ids`, `char_to_token` and the other look-ups, for a result that was made without `tokenizers` encodings."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

from transformers import BatchEncoding

from hfpad.arrays.ragged import Array, Ragged
from hfpad.encoding.encoder import Encoded
from hfpad.errors import HfpadError


@dataclass(frozen=True, eq=False)
class LookUps:
    """Where a result's tokens came from. Most callers never ask, so nothing is worked out before they do.

    Attributes:
        cells: Where the rows lie, if they are padded.
        stock: Runs the same call through the stock code, with the tokenizer as it was at the time.
    """

    encoded: Encoded
    cells: Array | None
    stock: Callable[[], Any]

    @cached_property
    def sequence_ids(self) -> Ragged | Array:
        numbers = self.encoded.layout.sequence_ids()
        return numbers if self.cells is None else numbers.padded(self.cells, -1)

    @cached_property
    def encodings(self) -> list[Any] | None:
        """Stock's encodings, or None if they are of other rows."""
        encodings = self.stock().encodings
        rows = [list(compress(encoding.ids, encoding.attention_mask)) for encoding in encodings]
        return encodings if rows == self.encoded.input_ids.tolist() else None


class LazyEncoding(BatchEncoding):
    """A `BatchEncoding` that gets its encodings when the first look-up needs them. It pickles as a plain one."""

    is_fast = True

    def __init__(self, data: Mapping[str, Any] | None = None, look_ups: LookUps | None = None) -> None:
        self.data = dict(data or {})
        self._look_ups = look_ups  # Trainer and accelerate rebuild a batch from its data alone.
        self._n_sequences = look_ups and len(look_ups.encoded.tokens)

    @property
    def _encodings(self) -> list[Any] | None:
        if self._look_ups and self._look_ups.encodings is None:
            raise HfpadError(
                "transformers cannot make these rows, so they have no such look-up. "
                "Use sequence_ids, and pass return_offsets_mapping=True."
            )
        return self._look_ups.encodings if self._look_ups else None

    def sequence_ids(self, batch_index: int = 0) -> list[int | None]:
        if self._look_ups is None:
            return super().sequence_ids(batch_index)
        numbers = self._look_ups.sequence_ids
        return [None if number < 0 else number for number in numbers[range(len(numbers))[batch_index]].tolist()]

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchEncoding, (self.data, self._look_ups and self._look_ups.encodings)

    def copy(self) -> LazyEncoding:
        return LazyEncoding(self.data, self._look_ups)
