"""The marks by which a file says that a message, or a part of a reply, is to be trained, and with what weight."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from hfpad.chat.parts import Message, has_parts, present
from hfpad.errors import HfpadError, cite
from hfpad.schema import is_weight

_FLAGS = ("weight", "train", "training", "trainable", "loss", "loss_weight", "loss_mask", "step_loss_mask")
_WEIGHTS = ("weight", "loss_weight", "loss_scale")  # the marks that may be above 1
_DETAILS = ("train_detail", "training_detail")
_SINGLE_MARKS = (*_FLAGS, "loss_scale", "masked")
REASONING_PARTS = "hfpad_reasoning_parts"
"""Where a message keeps the parts that its reasoning was joined from, with their marks."""
MARK_KEYS = (*_SINGLE_MARKS, *_DETAILS, REASONING_PARTS)
_LIKE_A_MARK = re.compile(r"(^|_)(loss|train|trained|training|mask|masked|weight)(_|$)")

Pieces = Sequence[tuple[str, float]]
"""A text in pieces, each with its weight, which is 0 if it is not trained."""

Target = tuple[int, int, float]
"""A range of characters to train on, and its weight."""


class Marks(NamedTuple):
    """What the marks of a turn, a message or a part say.

    Attributes:
        choice: Whether it asks to be trained, or None if it does not say.
        weight: Its weight if it is trained.
        partly: Its pieces, if they differ.
    """

    choice: bool | None = None
    weight: float = 1
    partly: PartlyTrained | None = None


_UNMARKED = Marks()


@dataclass(frozen=True)
class PartlyTrained:
    """A reply of which only some pieces are targets, or some weigh more. It is kept under the message's `train_detail`.

    Attributes:
        rest: The weight of what follows the content: any tool calls, and the stop token.
        has_calls: Whether there are any. Their arguments may repeat the content, as the reasoning before it may.
    """

    reasoning: Pieces
    content: Pieces
    rest: float
    has_calls: bool

    @property
    def weights(self) -> list[float]:
        return [*(weight for _, weight in [*self.reasoning, *self.content]), self.rest]

    def targets(self, text: str, start: int, stop: int, ending: str, escape: str, weight: float) -> list[Target]:
        """The ranges to train of the reply `text[start:stop]`, which finishes with `ending`.

        What the template writes around the pieces has the reply's own `weight`.
        White space does not count, since templates trim it. Between two pieces it goes with the second, as in a token.
        """
        places = [at for at in range(start, stop - len(ending)) if not text[at].isspace() and text[at] != escape]
        written, ends = "".join(text[at] for at in places), [start, *(at + 1 for at in places)]
        odd: list[Target] = []  # the ranges that have another weight
        for pieces in (self.reasoning, self.content):
            words = [(word, own) for piece, own in pieces if (word := "".join(piece.split()))]
            whole, is_content = "".join(word for word, _ in words), pieces is self.content
            at = written.rfind(whole) if is_content else written.find(whole)
            is_rest_odd = is_content and self.rest != weight
            if not is_rest_odd and not any(word in written for word, own in words if own != weight):
                continue
            if at < 0 or not whole or (is_content and self.has_calls and written.count(whole) > 1):
                raise HfpadError(
                    "marks only a part of a reply for training, which cannot be found for sure in what the chat "
                    "template writes. Mark the reply as a whole."
                )
            low = ends[at] + len(text[ends[at] : places[at]].rstrip(" "))  # after the template's own line breaks
            for word, own in words:
                at += len(word)
                odd += [] if own == weight else [(low, ends[at], own)]
                low = ends[at]
            odd += [(low, stop, self.rest)] * is_rest_odd
        edges = [start, *(edge for span in odd for edge in span[:2]), stop]
        between = [(low, high, weight) for low, high in zip(edges[::2], edges[1::2], strict=True)]
        return [(low, high, own) for low, high, own in sorted(between + odd) if low < high and own]


def read_marks(first: int, turn: Sequence[Message]) -> Marks:
    """What a turn asks for. A part's weight is multiplied by its message's.

    Args:
        first: The number of its first message. Any others hold more tool calls.
    """
    if len(turn) == 1 and len(turn[0]) == 2 and isinstance(turn[0].get("content"), str):
        return _UNMARKED  # the usual message, for speed
    marks = [_marks(number, message) for number, message in enumerate(turn, first)]
    of_calls = {own for message, own in zip(turn, marks, strict=True) if "tool_calls" in message} - {_UNMARKED}
    if len({each.weight for each in of_calls}) > 1:
        raise HfpadError(
            f"marks only some of the tool calls from message {first} on for training, and they are one reply. "
            "Give them all the same mark."
        )
    if any(_marks(first, call).weight != 1 for message in turn for call in message.get("tool_calls", ())):
        raise HfpadError(f"has a mark on a tool call in message {first}. Put it on the message.")
    of_text = marks[0]
    of_rest = max(of_calls, key=lambda each: bool(each.choice), default=_UNMARKED) if len(turn) > 1 else of_text
    reasoning, content = (
        [(text, weight * of_text.weight) for text, weight in pieces if text.strip()]
        for pieces in (_of_parts(first, turn[0].get(REASONING_PARTS, ())), _of_content(first, turn[0]))
    )
    has_calls, choice = "tool_calls" in turn[-1], of_text.choice or of_rest.choice or None
    weights = {weight for _, weight in [*reasoning, *content]} | ({of_rest.weight} if has_calls else set())
    if len(weights) < 2:
        weight = next(iter(weights), of_text.weight)
        return Marks(choice if weight else False, weight)
    if turn[0]["role"] != "assistant":
        raise HfpadError(f"marks only a part of message {first} for training, which only a reply can. Mark it whole.")
    return Marks(
        choice, of_text.weight or of_rest.weight or 1, PartlyTrained(reasoning, content, of_rest.weight, has_calls)
    )


def has_float_marks(feature: Any) -> bool:
    """Whether a `datasets` feature stores some mark as a float, as it does if any of them is a fraction."""
    if isinstance(feature, Mapping):
        return any(
            (key in _SINGLE_MARKS and getattr(item, "dtype", "").startswith("float")) or has_float_marks(item)
            for key, item in feature.items()
            if key not in ("arguments", "parameters")
        )
    return hasattr(feature, "feature") and has_float_marks(feature.feature)


def _marks(number: int, item: Mapping[str, Any]) -> Marks:
    """What the marks of a message or a part say. Several are multiplied, so one 0 is enough not to train it."""
    weights, chooses = [], False
    for key, value in item.items():
        if key in _SINGLE_MARKS:
            weights.append(_weight(number, key, value))
            chooses |= key != "loss_scale" or not value  # A scale above 0 chooses nothing.
        elif isinstance(value, numbers.Real) and value in (0, 1) and _LIKE_A_MARK.search(str(key)):
            raise HfpadError(
                f"has {cite(key)}: {value} in message {number}, which may say whether to train on it. "
                "If it does, give it as 'train', with 1 for yes and 0 for no. If not, take it out."
            )
    return Marks(all(weights) if chooses else None, math.prod(weights))


def _weight(number: int, key: str, value: Any) -> float:
    if is_weight(value) and (value in (0, 1) if key == "masked" else key in _WEIGHTS or value <= 1):
        return float(not value if key == "masked" else value)
    fix = "Give a finite number of at least 0." if key in _WEIGHTS else "Give 1 or 0, and any weight as 'weight'."
    raise HfpadError(f"has {key}={cite(value)} in message {number}. {fix}")


def _of_parts(number: int, parts: Sequence[Message]) -> Pieces:
    return [(part["text"], _marks(number, part).weight) for part in parts if isinstance(part.get("text"), str)]


def _of_content(number: int, message: Message) -> Pieces:
    """A message's content, as its parts' marks or Axolotl's ranges of characters divide it."""
    content = message.get("content")
    pieces = _of_parts(number, message["content"] if has_parts(message) else [{"text": content}])
    details = next((message[key] for key in _DETAILS if message.get(key)), None)
    if details is None:
        return pieces
    try:
        spans = [
            (
                range(each["begin_offset"], each["end_offset"] + 1),
                _marks(number, {**present(each), "train": each["train"]}).weight,
            )
            for each in details
        ]
    except (TypeError, KeyError, HfpadError):
        raise HfpadError(
            f"has train_detail={cite(details)} in message {number}. "
            "Give a list such as [{'begin_offset': 0, 'end_offset': 8, 'train': False}]."
        ) from None
    characters = enumerate((character, weight) for text, weight in pieces for character in text)
    weighted = (
        (character, weight * max((own for span, own in spans if at in span), default=0))
        for at, (character, weight) in characters
    )
    return [("".join(character for character, _ in run), weight) for weight, run in groupby(weighted, itemgetter(1))]
