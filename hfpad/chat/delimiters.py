"""The text that a template puts around a reply, and above all the token that ends one, learned from probes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from os.path import commonprefix

from hfpad.chat.fields import THINK_TAGS
from hfpad.chat.message_format import TOOLS, MessageFormat, call_message, result_message, text_message
from hfpad.chat.rendering import any_of
from hfpad.errors import HfpadError

_PLAIN = [text_message(role, f"Text{number}") for number, role in enumerate(["user", "assistant"] * 2)]
_CALL = [_PLAIN[0], call_message({"key": "Text1"}), result_message("Text2"), _PLAIN[3]]


@dataclass(frozen=True)
class Ending:
    """How a reply ends when it is the last turn.

        ChatML   Hello.<|im_end|>\\n     stop "<|im_end|>", suffix "\\n"
        GLM      Hello.                 stop "<|user|>", the next turn's header, which is also missing

    Attributes:
        stop: What the model must say to end the reply: a token or text, or EOS if the template has neither.
        suffix: What the template writes after that.
        missing: What the template writes only once another turn follows, through the stop.
    """

    stop: str
    suffix: str = ""
    missing: str = ""

    def finish(self, reply: str) -> str:
        """A last turn, up to and including its stop."""
        if self.missing:
            return reply + self.missing
        body = reply.removesuffix(self.suffix)
        if body.endswith(self.stop):
            return body
        head, stop, _ = reply.rpartition(self.stop)  # Some options change the suffix, or take the stop away.
        return head + stop if stop else reply + self.stop


class Delimiters:
    """The headers and endings of one template.

    Args:
        tokens: The text of the tokenizer's added tokens, special or not.

    Attributes:
        prompt_tail: What a generation prompt has after the question.
        header: What both that and a finished turn have between question and reply, beyond the question's own ending.
        implied_header: The header of a template that ignores `add_generation_prompt`, if it has one.
        text_ending: How a reply without tool calls ends.
    """

    def __init__(self, message_format: MessageFormat, tokens: Iterable[str], eos: str | None) -> None:
        self._message_format = message_format
        self._token = any_of(token for token in tokens if token.strip())
        self._eos = eos
        try:
            self._probe = message_format.render(_PLAIN)
            asked, unasked = (_after(message_format.render(_PLAIN[:1], is_prompt=flag), 0) for flag in (True, False))
        except HfpadError as error:
            raise HfpadError(f"A plain conversation of two exchanges {error}") from None
        if "Text3" not in self._probe:
            raise HfpadError("The chat template does not write what the assistant says. Check tokenizer.chat_template.")
        separator = _after(self._probe, 0).partition("Text1")[0]
        self.prompt_tail = asked
        self.implied_header = (
            separator[len(asked) :].rstrip(" ") if asked == unasked and separator.startswith(asked) else ""
        )
        added = commonprefix([asked, separator])[len(commonprefix([unasked, separator])) :]
        self.header = added or self.implied_header
        self.text_ending = self._text_ending(_after(self._probe, 3), _after(self._probe, 1).partition("Text2")[0])

    def _text_ending(self, last: str, between: str) -> Ending:
        """From what follows the last reply, and what lies between an earlier reply and the next question."""
        shared = len(commonprefix([last, between]))
        if found := list(self._token.finditer(last)):
            # A reply may end in several tokens, but not in one that opens a turn or that only the last turn has.
            own = [match for match in found if match.end() <= shared and match[0] not in self._openers]
            stop = own[-1] if own else found[0]
            return Ending(stop[0], last[stop.end() :])
        if last.strip():
            return Ending(last.strip(), last[len(last.rstrip()) :])
        return self._missing_ending(between[shared:]) or Ending(self._eos or "", missing=self._eos or "")

    def _missing_ending(self, following: str) -> Ending | None:
        match = self._token.search(following)
        return Ending(match[0], missing=following[: match.end()]) if match else None

    @cached_property
    def _openers(self) -> set[str]:
        """The tokens that a conversation begins with."""
        pieces = re.findall(rf"{self._token.pattern}|\S", self._probe)
        return set(takewhile(self._token.fullmatch, pieces)) - {self._eos}

    @cached_property
    def call_ending(self) -> Ending:
        """How a reply with tool calls ends."""
        usual, last = self.text_ending, _after(self._message_format.attempt(_CALL[:2], TOOLS), 1)
        if usual.missing and last:
            return self._missing_ending(self._after_call.removeprefix(last).partition("Text2")[0]) or usual
        found = list(self._token.finditer(last))
        if not found or last.endswith(usual.stop + usual.suffix):
            return usual
        stop = next((match for match in found if match[0] == usual.stop), found[-1])
        return Ending(stop[0], last[stop.end() :])

    @cached_property
    def _after_call(self) -> str:
        return _after(self._message_format.attempt(_CALL[:3], TOOLS, is_prompt=True), 1)

    @cached_property
    def stops(self) -> list[str]:
        """The tokens that end a reply."""
        stops = dict.fromkeys([self.text_ending.stop, self.call_ending.stop])
        return [stop for stop in stops if self._token.fullmatch(stop)]

    @cached_property
    def closer(self) -> re.Pattern[str]:
        """Matches what ends a turn of any role, also one that is no longer the last."""
        firsts = (self._token.match(_after(self._probe, number).lstrip()) for number in (0, 1))
        return any_of([self.text_ending.stop, *self.stops, *(match[0] for match in firsts if match)])

    @cached_property
    def turn_tokens(self) -> set[str]:
        """The tokens that begin or end a turn of any role."""
        system = self._message_format.attempt([text_message("system", "Text4"), *_PLAIN[:3]])
        last_call = _after(self._message_format.attempt(_CALL[:2], TOOLS), 1)
        call_closing = commonprefix([last_call, self._after_call])
        result = self._after_call[len(call_closing) :].removesuffix(self.prompt_tail.partition(self.header or "\0")[2])
        frames = [self._probe.partition("Text2")[0], system.partition("Text2")[0], result]
        return {*self.stops, *self._token.findall("\0".join(frames))} - set(THINK_TAGS)

    @cached_property
    def separators(self) -> set[str]:
        """The tokens between a question and its reply, and between a reply and the next question."""
        firsts = (self._token.search(text) for text in (_after(self._probe, 0).partition("Text1")[0], self.header))
        between = self._token.findall(_after(self._probe, 1).partition("Text2")[0])
        return {*between, *(match[0] for match in firsts if match)} - set(THINK_TAGS)

    def shared_length(self, first: str, second: str) -> int:
        """How many characters two texts begin with alike, not ending inside a token, a tag or a word."""
        piece = re.compile(rf"{self._token.pattern}|</?\w+>|\w+|.", re.DOTALL)
        pairs = zip(piece.finditer(first), piece.finditer(second), strict=False)
        return sum(len(a[0]) for a, _ in takewhile(lambda pair: pair[0][0] == pair[1][0], pairs))


def _after(text: str, number: int) -> str:
    """What follows the text of a probe's message."""
    return text.partition(f"Text{number}")[2]
