"""Finding all the replies of a conversation in linear time, where the template allows it.

Rendering each reply after its own prompt is always right, and quadratic. So:

1. The first reply of each signature (the role before it, and which fields it has) is rendered that way.
2. If the whole conversation begins with that very text, the template leaves such replies alone. It becomes a pattern.
3. A later reply of that signature is looked up in the whole: it must have the same separator, and its fields intact.
4. A reply that is not found so is rendered after its prompt, like the first.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import accumulate

from hfpad.chat.chat_template import ChatTemplate
from hfpad.chat.fields import fields_of
from hfpad.chat.rendering import Conversation, Marked
from hfpad.chat.replies import Reply, render_reply


@dataclass(frozen=True)
class _Pattern:
    """A reply that the whole conversation holds as it is, and the template's text between it and the message before."""

    reply: Reply
    separator: str


class ReplyFinder:
    """Finds the replies of one conversation. Ask for them in order.

    Attributes:
        text: The whole conversation.
        whole: The same with the places of its fields, which hold only if its text is that text.
        renderings: How many replies had to be rendered after their own prompts so far.
    """

    def __init__(self, template: ChatTemplate, chat: Conversation) -> None:
        self._template = template
        self._chat = chat
        self.text = template.render.text(chat)
        self.whole = whole = template.render.marked(chat)
        if whole.text != self.text:
            self.whole = whole = Marked(self.text, [{} for _ in chat.messages])
        self._fields = [fields_of(message) for message in chat.messages]
        self._reached = [0, *accumulate(map(whole.end_of, range(len(chat.messages))), max)]
        firsts = [min(ends.values(), default=len(self.text)) for ends in whole.ends]
        self._next_field = [*accumulate(reversed(firsts), min, initial=len(self.text))][::-1]
        self._patterns: dict[Hashable, list[_Pattern]] = {}
        self._last_stop = self.renderings = 0
        self._is_history_kept = False

    def find(self, number: int) -> Reply:
        """A reply. Its text is `self.text` itself if the whole conversation holds it as it is."""
        reply = self.look_up(number)
        if reply is None:
            self.renderings += 1
            reply = render_reply(self._template, self._chat, number, self.whole)
            if not reply.text or not self.text.startswith(reply.text):
                return reply
            reply, anchor = replace(reply, text=self.text), self._anchor(number)
            pattern = _Pattern(reply, self.text[anchor : reply.start])
            if anchor <= reply.start and self._match(pattern, number, anchor) == reply:
                self._patterns.setdefault(self._signature(number), []).append(pattern)
            self._last_stop, self._is_history_kept = reply.stop, True
        return reply

    def look_up(self, number: int) -> Reply | None:
        """A reply, if it can be found with no rendering. Call this for the replies that are not wanted, too.

        One that is not found may be written otherwise in the whole than in the next prompt, so that must be rendered.
        """
        # The latest few will do: separators that never repeat must not make this quadratic.
        known = self._patterns.get(self._signature(number), [])[:-9:-1] if self._is_history_kept else []
        reply = next(filter(None, (self._match(pattern, number, self._anchor(number)) for pattern in known)), None)
        self._is_history_kept = reply is not None
        self._last_stop = reply.stop if reply else self._last_stop
        return reply

    def _anchor(self, number: int) -> int:
        """The last place before a reply that is known."""
        return max(self._reached[number], self._last_stop)

    def _signature(self, number: int) -> Hashable:
        """What a template might go by: the role before, the reply's fields and which of them it wrote."""
        before = self._fields[number - 1][-1].text if number and self._fields[number - 1] else ""
        return (
            self._chat.messages[number - 1]["role"] if number else None,
            before[len(before.rstrip()) :],
            tuple(field.name for field in self._fields[number]),
            tuple(self.whole.ends[number]),
        )

    def _match(self, pattern: _Pattern, number: int, anchor: int) -> Reply | None:
        """A reply, if it lies in the whole conversation as an earlier one does."""
        text, ends, ending = self.text, self.whole.ends[number], pattern.reply.ending
        start = anchor + len(pattern.separator)
        is_unknown = self._fields[number] and not ends and not pattern.reply.is_lost
        if is_unknown or not text.startswith(pattern.separator, anchor):
            return None
        if not all(text.endswith(self._fields[number][field].text.strip(), start, end) for field, end in ends.items()):
            return None
        # A stop that is plain text could also be in a call's arguments, which have no markers and no escapes.
        if "tool_calls" in self._chat.messages[number] and not self._template.control.fullmatch(ending.stop):
            return None
        found = text.find(ending.stop, max(self.whole.end_of(number), start), self._next_field[number + 1])
        return replace(pattern.reply, start=start, stop=found + len(ending.stop)) if found >= 0 else None
