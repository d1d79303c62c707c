"""Reading what `Trainer.predict` returns for prepared rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import datasets
import numpy as np
import torch

from hfpad.arrays.convert import to_numpy
from hfpad.arrays.ragged import Array, Ragged
from hfpad.data.record import Record
from hfpad.errors import HfpadError, check_choice, check_list, cite
from hfpad.inference.answers import Decoder, Scored, empty_answer
from hfpad.inference.classifying import MULTI_LABEL, Judge, Threshold
from hfpad.inference.entities import Entity, Reading, choose_windows, join_entities
from hfpad.inference.prepared_rows import PreparedRows, grouped, head_of, joined_error, logits_in
from hfpad.inference.runner import check_finite
from hfpad.policies import Side
from hfpad.tasks.examples import check_columns
from hfpad.tasks.question_answering import CONTEXT
from hfpad.tasks.row_text import TEXT, TEXT_START
from hfpad.tasks.span_labels import visible_ranges
from hfpad.tasks.tag_schemes import OUTSIDE, Scheme
from hfpad.tasks.word_rule import OF_SPANS, WordRule

_SINGLE_LABEL = "single_label_classification"
_PROBLEM_TYPES = (_SINGLE_LABEL, MULTI_LABEL, "regression", None)


def decode_answers(
    prepared: datasets.Dataset,
    examples: Any,
    start_logits: Any,
    end_logits: Any,
    *other_outputs: Any,
    top_k: int = 1,
    max_answer_len: int | None = None,
    handle_impossible_answer: bool = False,
    align_to_words: bool = True,
    padding_side: Side | None = None,
) -> list[Any]:
    """The pipeline's decoder, for `Trainer.predict`: for each example, `{"score", "start", "end", "answer"}`.

        answers = hfpad.decode_answers(prepared, examples, *trainer.predict(prepared).predictions)

    With `top_k` over 1 each example gets a list. One that has no rows gets the empty answer, with a score of 0.

    Args:
        prepared: Made from `examples` with `tasks.QuestionAnswering`.
        examples: The source dataset, or a list of its rows. It may be None if the task was given the answers: such
            rows carry their text.
        start_logits, end_logits: One row for each row of `prepared`, in its order.
        *other_outputs: Whatever else the model gave, such as BART's encoder states. It is not read.
        padding_side: How the batches were padded; by default as in hfpad's Trainer, or else by the rows' policy.
    """
    decoder = Decoder(top_k, max_answer_len, handle_impossible_answer, align_to_words)
    carried = (TEXT, TEXT_START) if examples is None else ()
    rows = PreparedRows(prepared, ("input_ids", "offset_mapping", "sequence_ids", *carried), "tasks.QuestionAnswering")
    record = rows.record
    contexts = rows.texts() if carried else _contexts(examples, getattr(record and record.task, "context", "context"))
    if not len(rows):
        return [[empty_answer()] if top_k > 1 else empty_answer() for _ in contexts]

    layout = rows["sequence_ids"]
    logits = np.stack(
        [rows.at_real_tokens(part, layout.lengths, padding_side) for part in (start_logits, end_logits)], 1
    )
    windows = Scored(rows.source, layout.like(logits), rows["offset_mapping"], layout)
    _check_not_joined(windows, rows)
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
        padding_side: How the batches were padded; by default as in hfpad's Trainer, or else by the rows' policy.
        label_names: The model's, in the order of its ids. By default those that hfpad's Trainer put on the
            predictions, or else those of `prepared`.
    """
    rows = PreparedRows(prepared, ("word_ids", "scores_word", "word_count"), "tasks.TokenClassification")
    if not len(rows):
        return [[] for _ in range(rows.examples)]
    words = word_labels(rows, predictions := logits_in(predictions), padding_side)
    highest = int(words.values.max(initial=-1))
    names = rows.label_names(predictions, label_names) or range(highest + 1)
    _check_named(highest, names)
    return words.like(np.array([*names, None], object)[words.values]).tolist()


def word_labels(rows: PreparedRows, predictions: Any, side: Side | None) -> Ragged:
    """For each example, the label id of each word; -1 where there is none."""
    word_ids, is_scored, counts = rows["word_ids"], rows["scores_word"].values, np.zeros(rows.examples, np.int64)
    counts[rows.source] = rows["word_count"]
    found = rows.at_real_tokens(predictions, word_ids.lengths, side)[is_scored]
    words = Ragged.from_lengths(np.full(counts.sum(), -1), counts)
    places = (words.starts[rows.source[word_ids.row_numbers()]] + word_ids.values)[is_scored]
    if len(np.unique(places)) < len(found) or (counts[rows.source] != rows["word_count"]).any():
        raise joined_error()
    words.values[places] = found.argmax(1) if found.ndim == 2 else np.maximum(found, -1)
    return words


def decode_entities(
    prepared: datasets.Dataset,
    predictions: Any,
    *,
    padding_side: Side | None = None,
    label_names: Sequence[str | None] | None = None,
) -> list[list[Entity]]:
    """For each example, its entities as `tag` gives them: `{"entity_group", "score", "word", "start", "end"}`.

        entities = hfpad.decode_entities(prepared, trainer.predict(prepared).predictions)
        gold = hfpad.decode_entities(prepared, prepared["labels"])

    An example that was skipped gets an empty list. From label ids, every score is 1. If hfpad's Trainer made the
    predictions with a tagger that did not learn from spans, its pieces are read as `tag` reads them.

    Args:
        prepared: From `tasks.Spans`; or from `tasks.TokenClassification`, whose text is its words joined by spaces.
        predictions, padding_side, label_names: As for `decode_tags`.
    """
    has_words = "word_ids" in getattr(prepared, "column_names", ())
    own = ("word_ids", "scores_word") if has_words else ("token_numbers", "scores_token")
    rows = PreparedRows(
        prepared, (*own, "offset_mapping", TEXT, TEXT_START), "tasks.Spans or tasks.TokenClassification"
    )
    if not len(rows):
        return [[] for _ in range(rows.examples)]
    numbers, predictions = rows[own[0]], logits_in(predictions)
    is_text, found = numbers.values >= 0, rows.at_real_tokens(predictions, numbers.lengths, padding_side)
    is_gold, found = found.ndim == 1 and (found < 0).any(), found[is_text]
    windows, numbers, is_read = numbers.row_numbers()[is_text], numbers.values[is_text], rows[own[1]].values[is_text]
    labels, scores = _best_labels(found, rows.source[windows])
    names = _model_names(rows, predictions, label_names, found.shape[1] if found.ndim == 2 else None)
    if not names and labels.max(initial=-1) >= 0:
        raise HfpadError("These rows have no label names. Pass label_names=list(model.config.id2label.values()).")
    _check_named(int(labels.max(initial=-1)), names)
    scheme = Scheme.of([*names, OUTSIDE])  # The last is for -1.

    keys = rows.source[windows] << 32 | numbers
    if len(np.unique(keys[is_read])) < is_read.sum():
        raise joined_error()
    rule = WordRule(all_pieces=True) if has_words else OF_SPANS if is_gold else head_of(predictions).words
    if has_words:  # A word's other pieces are read with its first.
        is_first = (np.diff(keys, prepend=-1) != 0) | (np.diff(windows, prepend=-1) != 0)
        chosen = np.flatnonzero(is_read[is_first][np.cumsum(is_first) - 1])
        chosen = chosen[np.argsort(keys[chosen], kind="stable")]
    else:
        chosen = choose_windows(windows, keys, is_read, labels, scheme if rule and rule.is_of_spans else None)
    all_pieces = getattr(rows.record and rows.record.task, "all_pieces", not has_words)
    spans = rows["offset_mapping"].values[is_text]

    def entities(text: str, tokens: Array) -> list[Entity]:
        if all_pieces:
            return Reading(text, rule).entities(spans[tokens], labels[tokens], scores[tokens], scheme)
        firsts = np.flatnonzero(is_read[tokens])
        starts, stops = _word_ranges(text, spans[tokens], firsts)
        return join_entities(text, starts, stops, labels[tokens[firsts]], scores[tokens[firsts]], scheme)

    results = []
    for text, places in zip(rows.texts(), grouped(rows.source[windows[chosen]], rows.examples), strict=True):
        # No entity runs across a part that was cut out.
        parts = np.split(chosen[places], np.flatnonzero(np.diff(numbers[chosen[places]]) > 1) + 1)
        results.append([entity for part in parts if len(part) for entity in entities(text, part)])
    return results


def _word_ranges(text: str, spans: Array, firsts: Array) -> tuple[Array, Array]:
    """The characters of each word, from those of its tokens. `firsts` has each word's first token."""
    starts, stops = visible_ranges(text, spans)
    stops = np.maximum.reduceat(np.where(starts < stops, stops, spans[:, 0]), firsts)
    return np.minimum(np.minimum.reduceat(starts, firsts), stops), stops


def _best_labels(found: Array, source: Array) -> tuple[Array, Array]:
    """Each token's label and score, from logits or ids. `source` has each token's example."""
    if found.ndim == 2:
        check_finite(found, source)
        return found.argmax(1), torch.tensor(found, dtype=torch.float32).softmax(-1).amax(-1).numpy()
    if found.ndim > 2 or (found % 1).any():
        raise HfpadError("The predictions must have each token's logits, or its label id.")
    return np.maximum(found.astype(np.int64), -1), np.ones(len(found), np.float32)


def decode_labels(
    prepared: datasets.Dataset,
    predictions: Any,
    *,
    merge: Literal["mean", "max"] = "mean",
    threshold: Threshold = None,
    label_names: Sequence[str | None] | None = None,
    problem_type: str | None = None,
) -> list[dict[str, Any] | None]:
    """For each example that `tasks.Classification` read, what `classify` gives: `{"label", "score", "scores"}`.

        results = hfpad.decode_labels(prepared, trainer.predict(prepared).predictions)

    An example that was skipped gets None.

    Args:
        predictions: For each row of `prepared`, in its order, its logits. Or label ids, or the rows' own `labels`:
            a label's score is then its share of the windows.
        merge, threshold: As for `classify`.
        label_names, problem_type: The model's. By default those that hfpad's Trainer put on the predictions, or else
            what the rows' labels say.
    """
    check_choice("problem_type", problem_type, _PROBLEM_TYPES)
    rows, predictions = PreparedRows(prepared, (), "tasks.Classification"), logits_in(predictions)
    if not len(rows):
        return [None] * rows.examples
    try:
        found = np.stack([to_numpy(row) for row in rows.one_for_each_row(predictions)])
    except ValueError as error:
        raise error if isinstance(error, HfpadError) else _no_labels_error(predictions) from None
    if found.ndim > 2 or found.dtype.kind not in "biuf":
        raise _no_labels_error(predictions)
    gold = rows.get("labels")
    if isinstance(gold, Ragged) and gold.values.dtype.kind != "f":
        raise HfpadError("These rows have a label for each token. Use decode_entities or decode_tags.")
    gold = gold.values.reshape(len(rows), -1) if isinstance(gold, Ragged) else gold
    check_one_label_each(rows, gold)

    are_ids = found.ndim == 1 and found.dtype.kind != "f"
    found = found.astype(np.int64) if are_ids else found.reshape(len(rows), -1).astype(np.float32)
    classes = None if are_ids else found.shape[1]
    names = _model_names(rows, predictions, label_names, classes)
    names = names or [f"LABEL_{number}" for number in range(classes or int(found.max()) + 1)]
    if are_ids:
        _check_named(int(found.max() if found.min() >= 0 else found.min()), names)
        found = (found[:, None] == np.arange(len(names))).astype(np.float32)
    check_finite(found, rows.source)
    problem_type = problem_type or head_of(predictions).problem_type or problem_type_of(gold, len(names))
    judge = Judge.of(names, problem_type or (None if threshold is None else MULTI_LABEL), merge, threshold)
    are_scores = are_ids or (
        problem_type == MULTI_LABEL
        and (np.isin(found, (0, 1)).all() or (gold is not None and np.array_equal(found, gold)))
    )

    def result(windows: torch.Tensor) -> dict[str, Any]:
        if not are_scores:
            return judge.result(windows)
        merged = judge.merged(windows)
        return judge.of_scores(merged, merged.tolist())

    return [result(torch.from_numpy(found[own])) if len(own) else None for own in rows.rows_by_example()]


def problem_type_of(labels: Array | None, classes: int) -> str | None:
    """What transformers' classifiers make of these labels."""
    if labels is None:
        return None
    if classes == 1:
        return "regression"
    return MULTI_LABEL if labels.dtype.kind == "f" and labels.ndim == 2 else _SINGLE_LABEL


def check_one_label_each(rows: PreparedRows, labels: Array | None) -> None:
    """Refuse joined rows that have no ledger to tell of it: an example repeats without windows, or has two labels."""
    examples, firsts, owners = np.unique(rows.source, return_index=True, return_inverse=True)
    has_one_row = rows.record is not None and rows.record.policy.windows is None
    if (has_one_row and len(examples) < len(rows)) or (labels is not None and (labels != labels[firsts[owners]]).any()):
        raise joined_error()


def _no_labels_error(predictions: Any) -> HfpadError:
    return HfpadError(
        f"The predictions must have each row's logits or label id, not be {cite(predictions)}. "
        "For a label on each token, use decode_entities."
    )


def _model_names(rows: PreparedRows, predictions: Any, given: Any, classes: int | None) -> list[str]:
    """The names of the model's classes, as its config has them; or none. `classes` is how many logits there are."""
    names = head_of(predictions).names if given is None else ()
    names = names if any(names) else rows.label_names(predictions, given)
    if names and classes not in (None, len(names)):
        raise HfpadError(
            f"The predictions have {classes} logits each, for the {len(names)} labels {cite(names)}. "
            "Pass the model's: label_names=list(model.config.id2label.values())."
        )
    return [f"LABEL_{number}" if name is None else str(name) for number, name in enumerate(names)]


def _check_named(label: int, names: Sequence[Any]) -> None:
    if not -1 <= label < len(names):
        raise HfpadError(f"A prediction is label {label}, and the rows were prepared with {len(names)} label names.")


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


def _check_not_joined(windows: Scored, rows: PreparedRows) -> None:
    """Streams and exports have no ledger to tell of a join. An example's rows have one question, and differ."""
    input_ids = rows["input_ids"]
    targets = rows.get("start_positions")  # A window is repeated for each answer.
    questions: dict[int, bytes] = {}
    seen = set()
    for row, example in enumerate(windows.source.tolist()):
        texts = windows.sequence_ids[row]
        question, start = input_ids[row][texts == 0].tobytes(), windows.offset_mapping[row][texts == CONTEXT][:1]
        key = example, start.tobytes(), None if targets is None else targets[row]
        if questions.setdefault(example, question) != question or key in seen:
            raise joined_error()
        seen.add(key)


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
