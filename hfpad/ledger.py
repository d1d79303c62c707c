"""What a policy cost."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hfpad.errors import HfpadError, count, name_rows, warn
from hfpad.formats import is_joined, read_records

CHAT_FIELDS = (
    *("content", "reasoning_content", "thinking", "reasoning", "reasoning in <think> tags", "tool_plan", "refusal"),
    *("tool_calls", "tools", "system message", "developer message", "user message", "tool message", "ipython message"),
    *("other message", "function_calls"),
)
"""What a chat template may leave out. Beside a row, a set of these is stored as bits, so add only at the end."""


@dataclass(frozen=True)
class Ledger:
    """Counts of what went in, what came out and what was lost. Ledgers add up with `+`.

    Token counts leave out the special tokens that hfpad adds, and the rows that were skipped.

    Attributes:
        rows_in: Source rows, skipped ones included.
        rows_out: Rows made; with windows, more than went in.
        rows_truncated: Source rows that lost a token.
        rows_skipped: Source rows left out under `on_invalid="skip"`.
        tokens_in: Tokens before any cut.
        tokens_dropped: Tokens that are in no row.
        answers_lost: Questions whose answer lies whole in no row, and so are labelled as having none.
        fields_left_out: Parts of conversations that the chat template did not write, such as a reply's reasoning.
        field_names: What those parts were.
    """

    rows_in: int = 0
    rows_out: int = 0
    rows_truncated: int = 0
    rows_skipped: int = 0
    tokens_in: int = 0
    tokens_dropped: int = 0
    answers_lost: int = 0
    fields_left_out: int = 0
    field_names: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "field_names", tuple(sorted(set(self.field_names))))

    def __add__(self, other: Ledger) -> Ledger:
        return Ledger(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __str__(self) -> str:
        losses = self._losses()
        return f"{count(self.rows_in, 'row')} in, {self.rows_out:,} out; {'; '.join(losses) or 'nothing lost'}"

    @classmethod
    def of(cls, prepared: Any) -> Ledger:
        """The ledger of the `prepare` run that made a dataset, whatever was filtered since.

        For a `DatasetDict` it is the sum over the splits. Splits made of one prepared dataset count once.
        """
        if isinstance(prepared, Mapping):
            runs = {(cls.of(split), read_records(split)[0]["run"]) for split in prepared.values()}
            return sum((ledger for ledger, _ in runs), cls())
        records = read_records(prepared)
        if records and is_joined(prepared):
            raise HfpadError("This dataset joins several prepared datasets. Add up Ledger.of(part) over the parts.")
        if not records or records[0]["ledger"] is None:
            raise HfpadError(
                "This dataset has no ledger: only tok.prepare on a Dataset or DatasetDict attaches one. "
                "For a stream or a map of your own, keep the result of tok.mapper(task) and read its .ledger."
            )
        return cls(**records[0]["ledger"])

    def _losses(self) -> list[str]:
        losses = []
        if self.tokens_dropped:
            share = self.tokens_dropped / self.tokens_in
            losses.append(
                f"{count(self.rows_truncated, 'row')} cut, "
                f"{self.tokens_dropped:,} of {count(self.tokens_in, 'token')} dropped ({share:.1%})"
            )
        if self.answers_lost:
            losses.append(f"{count(self.answers_lost, 'answer')} in no window, and so labelled as no answer")
        if self.fields_left_out:
            losses.append(
                f"{count(self.fields_left_out, 'field')} left out by the chat template ({', '.join(self.field_names)})"
            )
        if self.rows_skipped:
            losses.append(f"{count(self.rows_skipped, 'row')} skipped")
        return losses


def warn_of_losses(ledger: Ledger, remedy: str, *, skipped: Sequence[int] = (), note: str = "") -> bool:
    """Give one warning with the totals and the remedies, if anything was lost. Returns whether it did.

    Args:
        remedy: How to drop fewer tokens.
        skipped: The numbers of the skipped rows.
        note: A closing sentence.
    """
    if not ledger._losses():
        return False
    sentences = [f"{ledger}."]
    if ledger.tokens_dropped:
        sentences.append(remedy)
    if ledger.answers_lost:
        sentences.append("An answer needs a window that holds it whole: use windows, and raise the stride.")
    if ledger.fields_left_out:
        sentences.append(
            "To keep such a field, use a template that writes it, turn it on with template_kwargs, "
            "or move it into a message's content."
        )
    if ledger.rows_skipped:
        which = f" ({name_rows(skipped)})" if len(skipped) else ""
        sentences.append(f"To see why a row was skipped{which}, pass on_invalid='error'.")
    warn(" ".join([*sentences, note]).rstrip())
    return True


class Tally:
    """A running ledger for work whose end hfpad cannot see. It warns once, at the first loss.

    It is safe across threads. A pickled copy starts from zero, so that use never changes a cache key.
    """

    def __init__(self, note: str) -> None:
        self.ledger = Ledger()
        self._note = note
        self._warned = False
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type[Tally], tuple[str]]:
        return Tally, (self._note,)

    def add(self, ledger: Ledger, remedy: str, *, skipped: Sequence[int] = ()) -> None:
        with self._lock:
            self.ledger += ledger
            self._warned = self._warned or warn_of_losses(self.ledger, remedy, skipped=skipped, note=self._note)
