"""The marks by which a file says that a message, or a part of a reply, is to be trained or not."""

from __future__ import annotations

import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from hfpad.chat.parts import Message, has_parts
from hfpad.errors import HfpadError, cite

_FLAGS = ("weight", "train", "training", "trainable", "loss", "loss_weight", "loss_mask", "step_loss_mask")
_DETAILS = ("train_detail", "training_detail")
_SINGLE_MARKS = (*_FLAGS, "loss_scale", "masked")
REASONING_PARTS = "hfpad_reasoning_parts"
"""Where a message keeps the parts that its reasoning was joined from, with their marks."""
MARK_KEYS = (*_SINGLE_MARKS, *_DETAILS, REASONING_PARTS)
_LIKE_A_MARK = re.compile(r"(^|_)(loss|train|trained|training|mask|masked|weight)(_|$)")

Pieces = Sequence[tuple[str, bool]]
"""A text in pieces, each with whether it is trained."""


@dataclass(frozen=True)
class PartlyTrained:
    """A reply of which only some pieces are targets. It is kept under the message's `train_detail`.

    Attributes:
        trains_rest: Whether what follows the content is trained: any tool calls, and the stop token.
        has_calls: Whether there are any. Their arguments may repeat the content, as the reasoning before it may.
    """

    reasoning: Pieces
    content: Pieces
    trains_rest: bool
    has_calls: bool

    def targets(self, text: str, start: int, stop: int, ending: str, escape: str) -> list[tuple[int, int]]:
        """The ranges to train of the reply `text[start:stop]`, which finishes with `ending`.

        White space does not count, since templates trim it. Between two pieces it goes with the second, as in a token.
        """
        places = [at for at in range(start, stop - len(ending)) if not text[at].isspace() and text[at] != escape]
        written, ends = "".join(text[at] for at in places), [start, *(at + 1 for at in places)]
        hidden: list[tuple[int, int]] = []
        for pieces in (self.reasoning, self.content):
            words = [(word, is_trained) for piece, is_trained in pieces if (word := "".join(piece.split()))]
            whole, is_content = "".join(word for word, _ in words), pieces is self.content
            at = written.rfind(whole) if is_content else written.find(whole)
            hides_rest = is_content and not self.trains_rest
            if not hides_rest and not any(word in written for word, is_trained in words if not is_trained):
                continue
            if at < 0 or not whole or (is_content and self.has_calls and written.count(whole) > 1):
                raise HfpadError(
                    "marks only a part of a reply for training, which cannot be found for sure in what the chat "
                    "template writes. Mark the reply as a whole."
                )
            low = ends[at] + len(text[ends[at] : places[at]].rstrip(" "))  # after the template's own line breaks
            for word, is_trained in words:
                at += len(word)
                hidden += [] if is_trained else [(low, ends[at])]
                low = ends[at]
            hidden += [(low, stop)] * hides_rest
        edges = [start, *(edge for span in hidden for edge in span), stop]
        return [(low, high) for low, high in zip(edges[::2], edges[1::2], strict=True) if low < high]


def read_marks(first: int, turn: Sequence[Message]) -> tuple[bool | None, PartlyTrained | None]:
    """Whether a turn asks to be trained (None if it does not say), and which pieces, if not all.

    Args:
        first: The number of its first message. Any others hold more tool calls.
    """
    if len(turn) == 1 and len(turn[0]) == 2 and isinstance(turn[0].get("content"), str):
        return None, None  # the usual message, for speed
    choices = [_flag(number, message) for number, message in enumerate(turn, first)]
    of_calls = {choice for message, choice in zip(turn, choices, strict=True) if "tool_calls" in message} - {None}
    if len(of_calls) > 1:
        raise HfpadError(
            f"marks only some of the tool calls from message {first} on for training, and they are one reply. "
            "Give them all the same mark."
        )
    if any(_flag(first, call) is False for message in turn for call in message.get("tool_calls", ())):
        raise HfpadError(f"has a mark on a tool call in message {first}. Put it on the message.")
    of_text = choices[0]
    of_rest = next(iter(of_calls), None) if len(turn) > 1 else of_text
    reasoning, content = (
        [(text, is_trained and of_text is not False) for text, is_trained in pieces if text.strip()]
        for pieces in (_of_parts(first, turn[0].get(REASONING_PARTS, ())), _of_content(first, turn[0]))
    )
    has_calls, trains_rest = "tool_calls" in turn[-1], of_rest is not False
    flags = {is_trained for _, is_trained in [*reasoning, *content]} | ({trains_rest} if has_calls else set())
    if flags == {False} or (not flags and of_text is False):
        return False, None
    if False in flags and turn[0]["role"] != "assistant":
        raise HfpadError(f"marks only a part of message {first} for training, which only a reply can. Mark it whole.")
    partly = PartlyTrained(reasoning, content, trains_rest, has_calls) if False in flags else None
    return of_text or of_rest or None, partly


def _flag(number: int, item: Mapping[str, Any]) -> bool | None:
    """What the marks of a message or a part say. Where they differ, it is not trained."""
    flags = []
    for key, value in item.items():
        if key in _SINGLE_MARKS:
            if not isinstance(value, numbers.Real) or value not in (0, 1):
                raise HfpadError(
                    f"has {key}={cite(value)} in message {number}. A message is trained or it is not: give 1 or 0."
                )
            if key != "loss_scale" or not value:  # A scale of 1 chooses nothing.
                flags.append(bool(value) != (key == "masked"))
        elif isinstance(value, numbers.Real) and value in (0, 1) and _LIKE_A_MARK.search(str(key)):
            raise HfpadError(
                f"has {cite(key)}: {value} in message {number}, which may say whether to train on it. "
                "If it does, give it as 'train', with 1 for yes and 0 for no. If not, take it out."
            )
    return all(flags) if flags else None


def _of_parts(number: int, parts: Sequence[Message]) -> Pieces:
    return [(part["text"], _flag(number, part) is not False) for part in parts if isinstance(part.get("text"), str)]


def _of_content(number: int, message: Message) -> Pieces:
    """A message's content, as its parts' marks or Axolotl's ranges of characters divide it."""
    content = message.get("content")
    pieces = _of_parts(number, message["content"] if has_parts(message) else [{"text": content}])
    details = next((message[key] for key in _DETAILS if message.get(key)), None)
    if details is None:
        return pieces
    try:
        chosen = [range(each["begin_offset"], each["end_offset"] + 1) for each in details if each["train"] == 1]
        if not all(each["train"] in (0, 1) for each in details):
            raise TypeError
    except (TypeError, KeyError):
        raise HfpadError(
            f"has train_detail={cite(details)} in message {number}. "
            "Give a list such as [{'begin_offset': 0, 'end_offset': 8, 'train': False}]."
        ) from None
    marked = ((character, is_trained) for text, is_trained in pieces for character in text)
    runs = groupby(enumerate(marked), lambda item: item[1][1] and any(item[0] in span for span in chosen))
    return [("".join(character for _, (character, _) in run), is_trained) for is_trained, run in runs]
