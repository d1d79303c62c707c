"""What a report says, once, for the terminal and the page to lay out. Every string in a section is safe to print."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hfpad.checking.display import MarkedRows
from hfpad.errors import count, visible
from hfpad.planning.budgets import round_budget
from hfpad.report.statistics import LengthStatistics, Loss
from hfpad.settings import as_code


@dataclass(frozen=True)
class Row:
    """A table's row, with a bar of a length from 0 to 1."""

    cells: Sequence[str]
    bar: float
    is_marked: bool = False


@dataclass(frozen=True)
class Section:
    """A heading with any of: code, sentences, a table, marked tokens, and quotes as `(caption, kept, lost)`."""

    title: str
    sentences: Sequence[str] = ()
    header: Sequence[str] = ()
    rows: Sequence[Row] = ()
    quotes: Sequence[tuple[str, str, str]] = ()
    code: str = ""
    is_histogram: bool = False
    marked: MarkedRows | None = None


def sections(report: LengthStatistics) -> list[Section]:
    quotes = [
        (
            f"Row {each.row} loses {count(each.tokens_dropped, 'token')}",
            visible(each.kept),
            visible(each.lost),
        )
        for each in report.excerpts
    ]
    fallen = [Section(f"What falls off at {report.excerpts[0].max_length}", quotes=quotes)] if quotes else []
    row = Section("One row, as the model gets it", marked=MarkedRows(report.labelled_row))
    return [_summary(report), _lengths(report), _limits(report), *fallen, row, _batching(report), _advice(report)]


def _summary(report: LengthStatistics) -> Section:
    limit = report.policy.max_length
    sentences = [
        f"{count(report.rows, 'row')} and {count(report.tokens, 'token')} with the special ones, "
        f"by {report.tokenizer or 'this tokenizer'}, for {report.task['name'].replace('_', ' ')}.",
        f"{f'At max_length={limit}' if limit else 'With no limit'}: {_lost(report.loss)}.",
        *filter(None, [report.first_problem]),
    ]
    if (packing := report.packing) and (packing.sequences_cut or packing.sequences_split):
        sentences.append(f"Then packing: {packing}.")
    return Section("Length report", [visible(sentence) for sentence in sentences])


def _lost(loss: Loss) -> str:
    targets = f"; {count(loss.targets_lost, 'target')} lost" if loss.targets_lost else ""
    return f"{loss.ledger}{targets}"


def _lengths(report: LengthStatistics) -> Section:
    bins, limit = report.histogram, report.policy.max_length or float("inf")
    fullest = max(each["rows"] for each in bins)
    rows = [
        Row((f"{each['min']:,}–{each['max']:,}", f"{each['rows']:,}"), each["rows"] / fullest, each["max"] > limit)
        for each in bins
    ]
    quantiles = ", ".join(f"{name.replace('p50', 'median')} {value:,}" for name, value in report.quantiles.items())
    return Section("Lengths", [quantiles], ("tokens", "rows"), rows, is_histogram=True)


def _limits(report: LengthStatistics) -> Section:
    def share(number: int, total: int) -> str:
        return f"{number:,} ({number / total:.1%})" if number else "0"

    def cells(loss: Loss) -> dict[str, str | None]:
        ledger, windows = loss.ledger, f", stride {loss.stride}" if loss.stride is not None else ""
        return {
            "max_length": f"{loss.max_length:,}{windows}" if loss.max_length else "none",
            "rows made": f"{ledger.rows_out:,}" if windows or has_more_rows else None,
            "rows cut": share(ledger.rows_truncated, report.rows),
            "tokens lost": share(ledger.tokens_dropped, ledger.tokens_in),
            "answers lost": share(ledger.answers_lost, report.rows) if report.task.get("answers") else None,
            "spans lost": share(ledger.spans_lost, ledger.spans_in) if report.loss.ledger.spans_in else None,
            "targets lost": share(loss.targets_lost or 0, report.targets) if report.targets else None,
            "invalid": share(ledger.rows_skipped, report.rows) if has_invalid else None,
        }

    has_more_rows = any(loss.stride is None and loss.ledger.rows_out > report.rows for loss in report.limits)
    has_invalid = any(loss.ledger.rows_skipped for loss in report.limits)
    header = [name for name, cell in cells(report.loss).items() if cell is not None]
    rows = [
        Row(
            [cell for cell in cells(loss).values() if cell is not None],
            loss.ledger.tokens_dropped / max(loss.ledger.tokens_in, 1),
            loss == report.loss,
        )
        for loss in report.limits
    ]
    return Section("What each limit loses", header=header, rows=rows)


def _batching(report: LengthStatistics) -> Section:
    rows = [
        Row(
            (f"{way.name}: {way.how}", f"{way.steps:,}", f"{way.attention:,.2f}×", f"{way.padding:.1%}"),
            way.padding,
        )
        for way in report.batching
    ]
    sentences = []
    if (report.shared or 0) >= 0.03:
        sentences.append(
            f"Rows begin alike: sharing prefixes would save {report.shared:.1%} of the tokens at "
            f"max_tokens={report.max_tokens}. hfpad.Trainer does that under Padding('free')."
        )
    return Section("What each way of batching wastes", sentences, ("batches", "steps", "attention", "padding"), rows)


def _advice(report: LengthStatistics) -> Section:
    policy = report.recommended
    budget = round_budget(report.max_tokens, (policy.max_length or 1) * (report.task.get("choice_count") or 1))
    sentences = [f"{_lost(report.recommended_loss)}. Batch with max_tokens={budget}."]
    return Section("Recommended", sentences, code=as_code(policy))
