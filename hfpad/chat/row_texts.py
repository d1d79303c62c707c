"""A conversation as the texts of its rows, with the characters to train on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from hfpad.chat.chat_template import ChatTemplate
from hfpad.chat.fields import fields_of
from hfpad.chat.marks import PartlyTrained, Target
from hfpad.chat.rendering import Conversation, Marked
from hfpad.chat.replies import Reply
from hfpad.chat.reply_finder import ReplyFinder
from hfpad.errors import HfpadError


@dataclass
class RowText:
    """The text of one row.

    Attributes:
        text: With its escapes still in it.
        targets: The ranges of characters to train on, each with its weight.
        replies: The trained replies. A row that is too long can end after any of them.
        last: The number of the last message that has a target.
    """

    text: str
    targets: list[Target] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    last: int = 0


@dataclass(frozen=True)
class RowTexts:
    """A conversation's rows as text, and how often the template left out each field."""

    rows: Sequence[RowText]
    left_out: Counter[str]


class TooManyRenderingsError(Exception):
    """The template rewrites so many turns that making all the rows would take quadratic time."""


def for_reading(template: ChatTemplate, chat: Conversation, *, is_prompt: bool) -> RowTexts:
    """One row with no targets: a prompt to answer or to continue, or a whole conversation to classify."""
    last = len(chat.messages) - 1
    is_continued = is_prompt and chat.messages[last]["role"] == "assistant"
    if is_continued:
        if "tool_calls" in chat.messages[last]:
            raise HfpadError("ends in a tool call, which cannot be continued. Add the tool's result, or take it out.")
        chat = replace(chat, options={**(chat.options or {}), "continue_final_message": True})
    is_new_turn, left_out = is_prompt and not is_continued, _unlisted_tools(template, chat)
    text, marked = (
        template.render.text(chat, is_prompt=is_new_turn),
        template.render.marked(chat, is_prompt=is_new_turn),
    )
    for number, message in enumerate(chat.messages):
        names = _unwritten(chat, number, text, marked)
        is_history = is_prompt and message["role"] == "assistant" and number < last  # Its reasoning is meant to go.
        left_out.update(name for name in names if not is_history or name in ("content", "tool_calls"))
    return RowTexts([RowText(text)], left_out)


def for_training(template: ChatTemplate, chat: Conversation, *, most_renderings: int | None = None) -> RowTexts:
    """As few rows as hold each trained reply after its own generation prompt, with each a target once.

    Raises:
        TooManyRenderingsError: Once more than `most_renderings` replies had to be rendered after their own prompts.
    """
    if not template.delimiters.text_ending.stop:
        raise HfpadError(
            "cannot teach the model to stop: the chat template ends a reply with nothing, and the tokenizer has no "
            "EOS token. Set its eos_token."
        )
    finder, left_out = ReplyFinder(template, chat), _unlisted_tools(template, chat)
    whole, pieces, first = RowText(finder.text), [], 0
    for number in (n for n, message in enumerate(chat.messages) if message["role"] == "assistant"):
        context, first = range(first, number), number + 1
        if not any(chat.trained[context.start : first]):
            finder.look_up(number)
            continue
        reply, piece = finder.find(number), whole
        if most_renderings is not None and finder.renderings > most_renderings:
            raise TooManyRenderingsError
        if reply.text is not finder.text:
            pieces.append(piece := RowText(reply.text))
        if reply.text and any(chat.trained[context.start : number]):
            marked = finder.whole if piece is whole else template.render.marked(chat, number, is_prompt=True)
            _train_context(template, chat, context, marked, piece, reply.start)
        if chat.trained[number]:
            left_out.update(reply.left_out)
            if not reply.is_lost:
                piece.targets += _targets(chat, number, reply)
                piece.replies.append(reply)
        piece.last = number
    ends_in_whole = first == whole.last + 1 > 1
    if any(chat.trained[first:]) or (all(chat.trained) and ends_in_whole):  # or just the template's last words
        _train_context(template, chat, range(first, len(chat.messages)), finder.whole, whole, len(whole.text))
        whole.last = len(chat.messages)
    left_out.update(_unseen_context(template, chat, finder))
    return RowTexts(_merged(whole, pieces), left_out)


def _targets(chat: Conversation, number: int, reply: Reply) -> list[Target]:
    if isinstance(partly := chat.messages[number].get("train_detail"), PartlyTrained):
        return partly.targets(reply.text, reply.start, reply.stop, reply.ending.stop, chat.escape, chat.trained[number])
    return [(reply.start, reply.stop, chat.trained[number])]


def _merged(whole: RowText, pieces: list[RowText]) -> list[RowText]:
    """Fold each piece, and what is trained in the whole conversation, into a longer one that begins with it."""
    full_text = whole.text
    stops = [*(stop for _, stop, _ in whole.targets), *(reply.stop for reply in whole.replies)]
    whole.text = full_text[: max(stops, default=0)]
    rows: list[RowText] = []
    for piece in sorted((piece for piece in [whole, *pieces] if piece.targets), key=lambda piece: -len(piece.text)):
        if host := next((row for row in rows if row.text.startswith(piece.text)), None):
            host.targets += piece.targets
            host.replies = sorted(host.replies + piece.replies, key=lambda reply: reply.stop)
        else:
            rows.append(piece)
    rows.sort(key=lambda row: row.last)
    for row in rows:
        if row is rows[-1] and full_text.startswith(row.text):
            row.text = full_text
        elif row.replies and row.replies[-1].stop == len(row.text):
            row.text += row.replies[-1].ending.suffix
    return rows


def _train_context(
    template: ChatTemplate, chat: Conversation, context: range, marked: Marked, row: RowText, stop: int
) -> None:
    """Add targets for the trained ones of the messages between two replies, which end at `stop` in a row.

    Each message has the text from the end of the turn before it through the end of its own. The last has the rest.
    """
    if not any(marked.ends) or (not marked.text.startswith(row.text[:stop]) and not row.text.startswith(marked.text)):
        raise HfpadError("cannot be masked reliably: the chat template rewrites the text of its messages.")

    def turn_end(place: int, number: int) -> int:
        place = max(place, marked.end_of(number))
        following = min(marked.ends[number + 1].values(), default=stop) if number + 1 < len(marked.ends) else stop
        closer = template.delimiters.closer.search(row.text, place, following)
        return min(closer.end() if closer else place, stop)

    if row.replies and row.last == context.start - 1:
        start = row.replies[-1].stop
    else:
        known = next((number for number in reversed(range(context.start)) if marked.ends[number]), 0)
        start = [*accumulate(range(known, context.start), turn_end, initial=0)][-1]
    bounds = [*accumulate(context[:-1], turn_end, initial=start), stop]
    weights = [chat.trained[number] for number in context] or chat.trained[-1:]
    row.targets += [
        (bounds[n], bounds[n + 1], weight) for n, weight in enumerate(weights) if weight and bounds[n] < bounds[n + 1]
    ]


def _unseen_context(template: ChatTemplate, chat: Conversation, finder: ReplyFinder) -> Iterator[str]:
    """The messages of other roles that the next trained reply's prompt lacks, as a tool's result can be."""
    is_seen: dict[str, bool] = {}  # for each role that the whole conversation lacks, whether prompts have it
    reply = None
    for number in reversed(range(len(chat.messages))):
        role = chat.messages[number]["role"]
        if role == "assistant":
            reply = number if chat.trained[number] else reply
        elif reply is not None and (names := _unwritten(chat, number, finder.text, finder.whole)):
            if role not in is_seen:
                marked = template.render.marked(chat, reply, is_prompt=True)
                prompt = template.render.text(chat, reply, is_prompt=True) if marked.text else ""
                is_seen[role] = not _unwritten(chat, number, prompt, marked)
            yield from () if is_seen[role] else names


def _unwritten(chat: Conversation, number: int, text: str, marked: Marked) -> list[str]:
    """The names of a message's fields that a rendering lacks, whole or in part."""
    ends, has_markers = marked.ends[number], any(marked.ends) and marked.text == text
    return [
        field.name
        for place, field in enumerate(fields_of(chat.messages[number]))
        if (has_markers and place not in ends)
        or not ((has_markers and text.endswith(field.text.strip(), 0, ends[place])) or field.is_in(text))
    ]


def _unlisted_tools(template: ChatTemplate, chat: Conversation) -> Counter[str]:
    return Counter(["tools"] if chat.tools and not template.message_format.lists_tools else [])
