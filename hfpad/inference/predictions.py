"""Reading what `Trainer.predict` returns for prepared rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import datasets
import numpy as np

from hfpad.arrays.arrow import from_arrow
from hfpad.arrays.convert import to_numpy
from hfpad.arrays.ragged import Array, Ragged
from hfpad.data.record import Record, find_record
from hfpad.errors import HfpadError, RowError, check_choice, check_list, cite
from hfpad.formats import is_joined
from hfpad.inference.answers import Decoder, Scored, empty_answer
from hfpad.policies import Side
from hfpad.tasks.examples import check_columns
from hfpad.tasks.question_answering import CONTEXT

_TRAINER_FILL = -100  # what `Trainer.predict` pads with, on the right, to join batches of different widths


def decode_answers(
    prepared: datasets.Dataset,
    examples: Any,
    start_logits: Any,
    end_logits: Any,
    *other_outputs: Any,
    top_k: int = 1,
    max_answer_len: int = 15,
    handle_impossible_answer: bool = False,
    align_to_words: bool = True,
    padding_side: Side | None = None,
) -> list[Any]:
    """The pipeline's decoder, for `Trainer.predict`: for each example, `{"score", "start", "end", "answer"}`.

        answers = hfpad.decode_answers(prepared, examples, *trainer.predict(prepared).predictions)

    With `top_k` over 1 each example gets a list. One that has no rows gets the empty answer, with a score of 0.

    Args:
        prepared: Made from `examples` with `tasks.QuestionAnswering`.
        examples: The source dataset, or a list of its rows.
        start_logits, end_logits: One row for each row of `prepared`, in its order.
        *other_outputs: Whatever else the model gave, such as BART's encoder states. It is not read.
        padding_side: How the batches were padded; by default as the policy of `prepared` says.
    """
    decoder = Decoder(top_k, max_answer_len, handle_impossible_answer, align_to_words)
    columns = _read_columns(
        prepared, ("example_index", "input_ids", "offset_mapping", "sequence_ids"), "QuestionAnswering"
    )
    record = find_record(prepared)
    contexts = _contexts(examples, getattr(record and record.task, "context", "context"))
    if not len(prepared):
        return [[empty_answer()] if top_k > 1 else empty_answer() for _ in contexts]

    layout = columns["sequence_ids"]
    parts = [_at_real_tokens(part, layout.lengths, record, padding_side) for part in (start_logits, end_logits)]
    logits = np.stack(parts, 1)
    windows = Scored.of(columns["example_index"], columns, layout.like(logits))
    _check_not_joined(windows, columns["input_ids"])
    _check_same_examples(windows, contexts, record)
    return [answers if top_k > 1 else answers[0] for answers in decoder.decode(windows, contexts)]


def decode_tags(
    prepared: datasets.Dataset,
    predictions: Any,
    *,
    padding_side: Side | None = None,
    label_names: Sequence[str | None] | None = None,
) -> list[list[Any]]:
    """For each example that `tasks.TokenClassification` read, a tag for each word: its name, or else its id.

        tags = hfpad.decode_tags(prepared, trainer.predict(prepared).predictions)

    A word that was cut off gets None, and an example that was skipped an empty list.

    Args:
        predictions: For each row of `prepared`, in its order, each token's logits or label id.
        padding_side: How the batches were padded; by default as the policy of `prepared` says.
        label_names: The model's, in the order of its ids. By default those that hfpad's Trainer put on the
            predictions, or else those of `prepared`.
    """
    columns = _read_columns(prepared, ("example_index", "word_ids", "scores_word", "word_count"), "TokenClassification")
    record, source, word_ids = find_record(prepared), columns["example_index"], columns["word_ids"]
    counts = np.zeros(
        max(source.max(initial=-1) + 1, record.ledger.rows_in if record and record.ledger else 0), np.int64
    )
    if not len(prepared):
        return [[] for _ in counts]
    counts[source] = columns["word_count"]

    is_scored = columns["scores_word"].values
    found = _at_real_tokens(predictions, word_ids.lengths, record, padding_side)[is_scored]
    words = Ragged.from_lengths(np.full(counts.sum(), -1), counts)
    places = words.starts[source[word_ids.row_numbers()]] + word_ids.values
    if len(np.unique(places[is_scored])) < len(found) or (counts[source] != columns["word_count"]).any():
        raise _joined_error()
    words.values[places[is_scored]] = found.argmax(1) if found.ndim == 2 else np.maximum(found, -1)

    highest = int(words.values.max(initial=-1))
    names = (
        check_list("label_names", () if label_names is None else label_names, "names")
        or getattr(predictions, "label_names", None)
        or (record and record.label_names)
        or range(highest + 1)
    )
    if highest >= len(names):
        raise HfpadError(f"A prediction is label {highest}, and the rows were prepared with {len(names)} label names.")
    return words.like(np.array([*names, None], object)[words.values]).tolist()


def _read_columns(prepared: Any, names: Sequence[str], task: str) -> dict[str, Any]:
    """Some columns of a dataset that was prepared with a task, as arrays."""
    if not isinstance(prepared, datasets.Dataset) or not set(names) <= set(prepared.column_names):
        raise HfpadError(f"prepared must be a Dataset from tasks.{task}, with {list(names)}, not {cite(prepared)}.")
    if is_joined(prepared):
        raise _joined_error()
    table = prepared.with_format("arrow", columns=list(names))[:]
    return {name: from_arrow(table[name]) for name in names}


def _joined_error() -> HfpadError:
    return HfpadError(
        "These rows join several prepared datasets or streams, or repeat some rows, so example_index no longer "
        "tells their examples apart. Predict and decode each part alone, or join the sources first and then prepare."
    )


def _at_real_tokens(predictions: Any, lengths: Array, record: Record | None, side: Side | None) -> Array:
    """Per-token predictions without their padding, end to end.

    Args:
        side: How the batches were padded; by default as the record says.
    """
    check_choice("padding_side", side, ("right", "left", None))
    is_left = (side or (record and record.policy.padding.side)) == "left"
    predictions = check_list("The predictions", predictions, "rows of logits")
    if len(predictions) != len(lengths):
        raise HfpadError(f"There are {len(predictions)} rows of logits for {len(lengths)} prepared rows.")
    rows = []
    for number, (row, length) in enumerate(zip(map(to_numpy, predictions), lengths.tolist(), strict=True)):
        if not row.ndim or row.dtype.kind not in "iuf":
            raise RowError([number], f"is {cite(predictions[number])}, not a logit or an id for each token.")
        width = len(row)
        if row.dtype.kind == "f":
            width -= int(np.argmax((row[::-1] != _TRAINER_FILL).reshape(width, -1).any(1)))
        elif is_left and width != length:
            raise HfpadError("Under left padding, ids do not show where a row ends. Pass the logits.")
        if length > width:
            raise RowError(
                [number],
                f"has {length} tokens but {width} logits, so the logits are not in the order of the prepared rows. "
                "The stock Trainer shuffles them when it groups by length; hfpad.Trainer does not.",
            )
        rows.append(row[width - length : width] if is_left else row[:length])
    return np.concatenate(rows)


def _contexts(examples: Any, column: str) -> list[str]:
    if isinstance(examples, datasets.Dataset | Mapping):
        check_columns([column], getattr(examples, "column_names", examples))
        contexts = examples[column][:]
    else:
        contexts = [
            example.get(column) if isinstance(example, Mapping) else None
            for example in check_list("examples", examples, "rows")
        ]
    return [context if isinstance(context, str) else "" for context in contexts]  # `prepare` skipped the others


def _check_not_joined(windows: Scored, input_ids: Ragged) -> None:
    """Streams and exports have no ledger to tell of a join. An example's windows have one question, and differ."""
    questions: dict[int, bytes] = {}
    seen = set()
    for row, example in enumerate(windows.source.tolist()):
        texts = windows.sequence_ids[row]
        question, start = input_ids[row][texts == 0].tobytes(), windows.offset_mapping[row][texts == CONTEXT][:1]
        if questions.setdefault(example, question) != question or (example, start.tobytes()) in seen:
            raise _joined_error()
        seen.add((example, start.tobytes()))


def _check_same_examples(windows: Scored, contexts: Sequence[str], record: Record | None) -> None:
    expected = record.ledger.rows_in if record and record.ledger else len(contexts)
    in_context = windows.sequence_ids.values == CONTEXT
    source = windows.source[windows.sequence_ids.row_numbers()[in_context]]
    sizes = np.array([len(context) for context in contexts])
    if (
        expected != len(contexts)
        or windows.source.max() >= len(contexts)
        or (windows.offset_mapping.values[in_context, 1] > sizes[source]).any()
    ):
        raise HfpadError("These are not the examples that the rows were prepared from. Pass them all, in that order.")
