"""What a policy cost."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from hfpad.errors import HfpadError, check_list, cite, count, name_rows, visible, warn
from hfpad.formats import is_joined, read_records

EXAMPLES = ("unknown_example", "lost_span_example")
"""The fields that quote the first case of a loss."""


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
        answers_lost: Gold answers that lie whole in no row, and so are no target.
        fields_left_out: Parts of conversations that are in no row, such as reasoning that the template drops.
        field_names: What those parts were.
        columns_left_out: Source columns that the task did not read, and `keep_columns` did not carry along.
        tokens_unknown: Tokens that stand for text which the vocabulary cannot spell, such as `{` for T5.
        unknown_example: Some of that text.
        target_tokens_in, target_tokens_dropped, target_tokens_unknown: The part of each count that is in the targets
            of `tasks.Seq2Seq`. The rest is in its sources.
        spans_in: The spans that `tasks.Spans` read.
        spans_lost: Those that could not become labels: overlapping, inside a token, or cut away.
        lost_span_example: One of them, with the reason.
        windows_left_out: Windows with no target that a task's `keep_empty` did not keep.
        media_in: The images and clips that a `PolicyProcessor` read.
        media_dropped: Those that went, whole, with a turn that was cut. Their tokens are among `tokens_dropped`.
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
    _: KW_ONLY
    columns_left_out: Sequence[str] = ()
    tokens_unknown: int = 0
    unknown_example: str = ""
    target_tokens_in: int = 0
    target_tokens_dropped: int = 0
    target_tokens_unknown: int = 0
    spans_in: int = 0
    spans_lost: int = 0
    lost_span_example: str = ""
    windows_left_out: int = 0
    media_in: int = 0
    media_dropped: int = 0

    def __post_init__(self) -> None:
        for name in ("field_names", "columns_left_out"):
            object.__setattr__(self, name, tuple(sorted(set(check_list(name, getattr(self, name), "names")))))

    def __add__(self, other: Ledger) -> Ledger:
        sums = {each.name: getattr(self, each.name) + getattr(other, each.name) for each in fields(self)}
        examples = {name: getattr(self, name) or getattr(other, name) for name in EXAMPLES}
        return Ledger(**{**sums, **examples})

    def __str__(self) -> str:
        losses = self._losses()
        if self.windows_left_out:  # It was asked for, so it is no cause for a warning.
            losses.append(f"{count(self.windows_left_out, 'window')} with no target left out")
        if self.columns_left_out:
            losses = [*(losses or ["no token lost"]), f"columns left out: {', '.join(self.columns_left_out)}"]
        return visible(f"{count(self.rows_in, 'row')} in, {self.rows_out:,} out; {'; '.join(losses) or 'nothing lost'}")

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
                f"{self._by_side(self.tokens_dropped, self.target_tokens_dropped)}"
            )
        if self.media_dropped:
            losses.append(f"{self.media_dropped:,} of {self.media_in:,} images and clips dropped")
        if self.tokens_unknown:
            example = f", such as {cite(self.unknown_example)}" if self.unknown_example else ""
            sides = self._by_side(self.tokens_unknown, self.target_tokens_unknown)
            losses.append(f"{count(self.tokens_unknown, 'unknown token')}{example}{sides}")
        if self.answers_lost:
            losses.append(f"{count(self.answers_lost, 'answer')} in no window, and so labelled as no answer")
        if self.spans_lost:
            losses.append(
                f"{self.spans_lost:,} of {count(self.spans_in, 'span')} lost, such as {self.lost_span_example}"
            )
        if self.fields_left_out:
            losses.append(f"{count(self.fields_left_out, 'field')} left out ({', '.join(self.field_names)})")
        if self.rows_skipped:
            losses.append(f"{count(self.rows_skipped, 'row')} skipped")
        return losses

    def _by_side(self, total: int, in_targets: int) -> str:
        return f": {total - in_targets:,} in sources, {in_targets:,} in targets" if self.target_tokens_in else ""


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
    if ledger.tokens_unknown:
        sentences.append("The vocabulary cannot spell that text. Add it with add_tokens, or use another tokenizer.")
    if ledger.answers_lost:
        sentences.append("An answer needs a window that holds it whole: use windows, and raise the stride.")
    if ledger.spans_lost:
        sentences.append("A span needs tokens of its own, and a row that is long enough to hold it whole.")
    if ledger.fields_left_out and not ledger.spans_in:
        sentences.append(
            "To keep such a field, use a template that writes it, turn it on with template_kwargs, "
            "or move it into a message's content. Name a column in the task, as with input= or history=, or remove it."
        )
    if ledger.rows_skipped:
        which = f" ({name_rows(skipped)})" if len(skipped) else ""
        if ledger.spans_in:
            sentences.append(f"A text that its annotator rejected, passed over or never saw is always skipped{which}.")
            sentences.append("Any other row is skipped only under on_invalid='skip', and 'error' says why.")
        else:
            sentences.append(f"To see why a row was skipped{which}, pass on_invalid='error'.")
    warn(" ".join([*sentences, note]).rstrip())
    return True


class Tally:
    """A running ledger for work whose end hfpad cannot see. It warns once, at the first loss.

    It is safe across threads. A pickled copy starts from zero, so that use never changes a cache key.
    """

    def __init__(self, note: str) -> None:
        self._own = self._later = Ledger()
        self._note = note
        self._warned = False
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type[Tally], tuple[str]]:
        return Tally, (self._note,)

    @property
    def ledger(self) -> Ledger:
        return self._own + self._later

    def add(self, ledger: Ledger, remedy: str, *, skipped: Sequence[int] = ()) -> None:
        with self._lock:
            self._own += ledger
            self._warned = self._warned or warn_of_losses(self._own, remedy, skipped=skipped, note=self._note)

    def add_later_losses(self, later: Ledger) -> None:
        """Add what another library has cut of rows that were tokenized here. Whoever found that gives the warning."""
        losses = {name: getattr(later, name) for name in ("rows_truncated", "rows_skipped", "tokens_dropped")}
        with self._lock:
            seen = self.ledger  # It has not seen rows that came from a cache, or were tokenized in other processes.
            is_seen = seen.tokens_in - seen.tokens_dropped >= later.tokens_in
            self._later += Ledger(**losses) if is_seen else later
