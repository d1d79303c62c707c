"""Finding the assistant's turns in a rendered conversation: from after the header through the end-of-turn token."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any

from hfpad.chat.messages import Message
from hfpad.chat.rendering import Rendered, Renderer, text_of
from hfpad.errors import HfpadError

_PROBE = [{"role": role, "content": f"Text{number}"} for number, role in enumerate(["user", "assistant"] * 2)]


class ReplyFinder:
    """Learns a template's header and end of turn from a probe, and then needs one pass over a conversation.

    Every search starts after the text of the message before, so nothing that a user wrote is taken for either.
    """

    def __init__(self, render: Renderer) -> None:
        self._render = render
        try:
            probe = render(_PROBE)
            asked, unasked = (render.plain(_PROBE[:1], is_prompt=flag).partition("Text0")[2] for flag in (True, False))
        except HfpadError as error:
            raise HfpadError(f"A plain conversation of two exchanges {error}") from None
        starts = [probe.ends[number] - len("Text0") for number in range(len(_PROBE))]

        # The header is what a generation prompt adds and a finished turn has too. If it adds nothing, as in Mistral's
        # template, the header is all that lies between question and reply.
        between = probe.text[probe.ends[0] : starts[1]]
        added = commonprefix([asked, between])[len(commonprefix([unasked, between])) :]
        self._header = added or between.rstrip(" ")

        def controls(start: int, stop: int) -> list[str]:
            return [probe.text[a:b] for a, b in probe.controls if start <= a < stop]

        self._endings = set(controls(probe.ends[3], len(probe.text))[:1])
        if self._endings:  # An earlier turn may end in another token than the last, but not in the user's header.
            self._endings |= set(controls(probe.ends[1], starts[2])[:1]) - set(controls(0, starts[0])[-1:])
        else:
            self._endings = {probe.text[probe.ends[3] :].strip()} - {""}
        self._has_call_ending = False

    def __call__(self, messages: Sequence[Message], tools: Any, rendered: Rendered) -> list[tuple[int, int]]:
        """The characters of each of the assistant's turns."""
        text, ranges, place = rendered.text, [], 0
        own_controls = dict(rendered.controls)
        limits = _limits(messages, rendered)
        for number, message in enumerate(messages):
            end = rendered.ends.get(number)
            if message["role"] != "assistant":
                # Some templates move the system text to a later turn.
                place = end if end is not None and place <= end <= limits[number] else place
                continue
            start = self._start(messages, number, tools, text, place, limits[number] if end is None else end)
            stop = self._stop(message, text, start if end is None else end, limits[number], own_controls)
            _check_whole(message, number, text[start:stop])
            ranges += [(start, stop)] if start < stop else []
            place = stop
        return ranges

    def _start(self, messages: Sequence[Message], number: int, tools: Any, text: str, low: int, high: int) -> int:
        content = text_of(messages[number]).strip()
        latest = high - len(content) if text.endswith(content, 0, high) else high
        if self._header and (found := text.find(self._header, low, latest)) >= 0:
            return found + len(self._header)
        if content and latest < high:
            return latest
        # A tool call with no header before it. This is exact but not linear, and rare.
        before = self._render.plain(messages[:number], tools, is_prompt=True) if number else ""
        if not number or not text.startswith(before):
            raise HfpadError(f"cannot be masked reliably: the chat template hides where message {number} begins.")
        return len(before)

    def _stop(self, message: Message, text: str, low: int, high: int, own_controls: Mapping[int, int]) -> int:
        if "tool_calls" in message and not self._has_call_ending:
            self._learn_call_ending(message)
        for match in re.compile("|".join(map(re.escape, sorted(self._endings))) or "(?!)").finditer(text, low, high):
            if match.start() in own_controls or not self._render.is_control(match[0]):
                return match.end()
        if "tool_calls" in message:
            raise HfpadError("cannot be masked reliably: the chat template does not show where a tool call ends.")
        return low

    def _learn_call_ending(self, message: Message) -> None:
        """A tool call may have an end-of-turn token of its own."""
        self._has_call_ending = True
        with contextlib.suppress(HfpadError):
            alone = self._render([_PROBE[0], message])
            self._endings |= {
                alone.text[start:stop] for start, stop in alone.controls[-1:] if not alone.text[stop:].strip()
            }


def _limits(messages: Sequence[Message], rendered: Rendered) -> list[int]:
    """For each message, where the text of the next one that has any begins."""
    limits, limit = [], len(rendered.text)
    for number in reversed(range(len(messages))):
        limits.append(limit)
        if (end := rendered.ends.get(number)) is not None and end <= limit:
            content = text_of(messages[number]).strip()
            limit = end - len(content) if rendered.text.endswith(content, 0, end) else end
    return limits[::-1]


def _check_whole(message: Message, number: int, turn: str) -> None:
    """Refuse a turn that lost some of what the assistant said, such as its reasoning or its tool calls."""
    if "".join(text_of(message).split()) not in "".join(turn.split()):
        raise HfpadError(
            f"cannot be masked reliably: the chat template rewrites message {number}, as some do with the reasoning "
            "of earlier turns. Train on one reply a row, or use a template that keeps it."
        )
    calls = message.get("tool_calls", ())
    names = [call.get("function", call).get("name", "") for call in calls if isinstance(call, Mapping)]
    if not all(name in turn for name in names):
        raise HfpadError(f"has tool calls in message {number}, and the chat template leaves them out.")
