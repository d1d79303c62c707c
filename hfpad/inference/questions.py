"""The ways to pass questions to the pipeline, read into one form."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

import torch

from hfpad.encoding.texts import as_list, check_texts
from hfpad.errors import HfpadError, RowError, cite

# The inputs, and the other keys of a row of SQuAD, which name it or are its answer.
_KNOWN_KEYS = {"question", "context", "documents", "id", "title", "answers", "is_impossible"}


@dataclass(frozen=True)
class Question:
    """A question, and where to look for its answer.

    Attributes:
        contexts: Its one context, or its documents.
        other_keys: Those of its dict that hfpad does not know.
    """

    text: Any
    contexts: list[Any]
    has_documents: bool = False
    other_keys: frozenset[str] = frozenset()

    @classmethod
    def with_documents(cls, text: Any, documents: Any, row: int) -> Question:
        try:
            documents = as_list(documents, "documents")
        except HfpadError:
            raise RowError([row], f"is {cite(documents)}, not a list of strings.", "documents") from None
        try:
            check_texts(documents, "documents")
        except RowError as error:
            raise RowError(
                [row], f"has a document, number {error.rows[0]}, that {error.problem}", "documents"
            ) from None
        return cls(text, documents, has_documents=True)

    def size(self) -> int:
        return sum(len(context) for context in self.contexts if isinstance(context, str))

    def to_read(self) -> list[int]:
        """The numbers of its contexts, without the blank documents."""
        return [number for number, context in enumerate(self.contexts) if not self.has_documents or context.strip()]


def questions_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Iterable[Question], bool]:
    """Take a call's inputs out of its arguments. Also says whether the result is bare rather than in a list."""
    if "documents" in kwargs:
        given = [*args, *(kwargs.pop(name) for name in ["question"] if name in kwargs)]
        if len(given) != 1 or "context" in kwargs:
            raise HfpadError("documents= goes with question=, and takes the place of context=.")
        questions = _with_documents(given[0], kwargs.pop("documents"))
        return questions, len(questions) == 1
    named = [kwargs.pop(name) for name in ("question", "context") if name in kwargs]
    if len(args) + len(named) == 2 and (named or not isinstance(args[0], Mapping)):
        questions = [Question(text, [context]) for text, context in _paired(*args, *named)]
        return questions, len(questions) == 1
    samples: Any = args[0] if len(args) == 1 and not isinstance(args[0], Mapping) else args
    is_dataset = isinstance(samples, torch.utils.data.Dataset)
    if named or not args or isinstance(samples, str) or not (is_dataset or isinstance(samples, Iterable)):
        raise HfpadError(
            "Pass question= and context= (or documents=), or a dict with those keys, or a list or stream of such dicts."
        )
    if not isinstance(samples, Sized):
        return (_question(sample, row) for row, sample in enumerate(samples)), False
    return _SizedQuestions(samples), len(samples) == 1 and not is_dataset


def _with_documents(question: Any, documents: Any) -> list[Question]:
    questions, documents = as_list(question, "question"), as_list(documents, "documents")
    is_nested = bool(documents) and isinstance(documents[0], Iterable) and not isinstance(documents[0], str | Mapping)
    sets = documents if is_nested and not isinstance(question, str) else [documents] * len(questions)
    if len(sets) != len(questions):
        raise HfpadError(
            f"There are {len(questions)} questions and {len(sets)} lists of documents. "
            "Give a list for each question, or one list of strings for all."
        )
    return [Question.with_documents(*pair, row) for row, pair in enumerate(zip(questions, sets, strict=True))]


class _SizedQuestions:
    """The questions of a list or a dataset, read as they are needed."""

    def __init__(self, samples: Any) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def __iter__(self) -> Iterator[Question]:
        samples = self._samples
        items = samples if isinstance(samples, Iterable) else map(samples.__getitem__, range(len(samples)))
        return (_question(sample, row) for row, sample in enumerate(items))


def _question(sample: Any, row: int) -> Question:
    if not isinstance(sample, Mapping) or "question" not in sample or not {"context", "documents"} & sample.keys():
        raise RowError([row], f"is {cite(sample)}, not a dict with 'question', and 'context' or 'documents'.")
    context, documents = sample.get("context"), sample.get("documents")  # A dataset has None for what a row lacks.
    if context is not None and documents is not None:
        raise RowError([row], "has both 'context' and 'documents'. Keep the one in which to look for the answer.")
    if documents is None and "context" in sample:
        question = Question(sample["question"], [context])
    else:
        question = Question.with_documents(sample["question"], documents, row)
    return replace(question, other_keys=frozenset(map(str, sample.keys() - _KNOWN_KEYS)))


def _paired(question: Any, context: Any) -> list[tuple[Any, Any]]:
    """Each question with its context. One string serves for all."""
    questions, contexts = as_list(question, "question"), as_list(context, "context")
    if isinstance(context, str):
        contexts *= len(questions)
    elif isinstance(question, str):
        questions *= len(contexts)
    if len(questions) != len(contexts):
        raise HfpadError(
            f"There are {len(questions)} questions and {len(contexts)} contexts. "
            "Give a context for each question, or one string for all."
        )
    return list(zip(questions, contexts, strict=True))
