"""One reply, exactly as the model will see it: its generation prompt, and then its text through the stop token."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from hfpad.chat.chat_template import ChatTemplate
from hfpad.chat.delimiters import Ending
from hfpad.chat.fields import INLINE_REASONING, THINK_TAGS, Field, fields_of
from hfpad.chat.parts import REASONING_KEYS
from hfpad.chat.rendering import Conversation, Marked
from hfpad.errors import HfpadError, cite


@dataclass(frozen=True)
class Reply:
    """A reply, which is `text[start:stop]`, after its prompt.

    Attributes:
        text: May run on beyond the reply.
        left_out: The names of the fields that the template did not write.
        is_lost: Whether it wrote nothing of them at all.
    """

    text: str
    start: int
    stop: int
    ending: Ending
    left_out: tuple[str, ...] = ()
    is_lost: bool = False


def render_reply(template: ChatTemplate, chat: Conversation, number: int, whole: Marked) -> Reply:
    """Render the conversation up to a reply twice: as its prompt, and with the reply as the last turn.

    Args:
        whole: The whole conversation. A field that it holds needs no further rendering to be found.
    """
    fields = fields_of(chat.messages[number])
    try:
        reply = _after_its_prompt(template, chat, number)
    except HfpadError:
        if any(message["role"] == "user" for message in chat.messages[:number]):
            raise
        # A greeting, under a template that has no prompt until a user has spoken.
        return Reply("", 0, 0, template.delimiters.text_ending, tuple(field.name for field in fields), is_lost=True)

    found = _fields_written(template, chat, number, whole)
    missing = [field for place, field in enumerate(fields) if place not in found or not _holds(reply, field)]
    thoughts = [field for field in missing if field.name == INLINE_REASONING]
    if thoughts and not _has_closed_thinking(reply):
        # The template strips think tags even from the last turn, which the model does have to write.
        unstripped = _after_its_prompt(template, _with_hidden_tags(chat, number), number)
        if all(_holds(unstripped, field) for field in thoughts):
            reply, missing = unstripped, [field for field in missing if field not in thoughts]
    openings = (Field(field.name, field.text.strip()[:10]) for field in fields)
    is_lost = len(missing) == len(fields) > 0 and not any(_holds(reply, opening) for opening in openings)
    return replace(reply, left_out=tuple(field.name for field in missing), is_lost=is_lost)


def _fields_written(template: ChatTemplate, chat: Conversation, number: int, whole: Marked) -> Collection[int]:
    """The fields that a reply may have as the last turn. Only markers can tell two fields apart that have one text."""
    every = range(len(fields_of(chat.messages[number])))
    if len(every) == 1 or len(whole.ends[number]) == len(every):
        return every
    marked = template.render.marked(chat, number + 1)
    found = marked.ends[number].keys()
    have_markers_interfered = len(found) < len(every) and marked.text != template.render.text(chat, number + 1)
    return every if have_markers_interfered else found


def _holds(reply: Reply, field: Field) -> bool:
    """Whether a field's text is in a reply, or begins in its prompt and ends in the reply."""
    start, stop = reply.start, reply.stop - len(reply.ending.stop)
    return field.is_in(reply.text[start:stop]) or field.text in reply.text[max(start - len(field.text) + 1, 0) : stop]


def _has_closed_thinking(reply: Reply) -> bool:
    return reply.text[: reply.start].rstrip().endswith(THINK_TAGS[1])


def _with_hidden_tags(chat: Conversation, number: int) -> Conversation:
    message = chat.messages[number]
    if not isinstance(message["content"], str):
        return chat
    hidden = {**message, "content": message["content"].replace("think>", f"think{chat.marker}>")}
    return replace(chat, messages=[*chat.messages[:number], hidden])


def _after_its_prompt(template: ChatTemplate, chat: Conversation, number: int) -> Reply:
    delimiters, message = template.delimiters, chat.messages[number]
    ending = delimiters.call_ending if "tool_calls" in message else delimiters.text_ending
    finished = template.render.text(chat, number + 1).replace(chat.marker, "")
    prompt = template.render.text(chat, number, is_prompt=True) if number else _opening(template, chat, finished)
    if finished.startswith(prompt + delimiters.implied_header):
        prompt += delimiters.implied_header
    if finished.startswith(prompt):
        said = finished[len(prompt) :]
    else:
        prompt, said = _align_with_prompt(template, chat, number, prompt, finished)
    text = prompt + ending.finish(said)
    return Reply(text, len(prompt), len(text), ending)


def _opening(template: ChatTemplate, chat: Conversation, finished: str) -> str:
    """The prompt of a reply that opens its conversation. No template renders a conversation without messages."""
    marked, fields = template.render.marked(chat, 1), fields_of(chat.messages[0])
    first = min((end - len(fields[field].text.strip()) for field, end in marked.ends[0].items()), default=len(finished))
    header = template.delimiters.header
    found = finished.rfind(header, 0, first) if header else -1
    return finished[: found + len(header) if found >= 0 else first]


def _align_with_prompt(
    template: ChatTemplate, chat: Conversation, number: int, prompt: str, finished: str
) -> tuple[str, str]:
    """The prompt and the reply, where the finished conversation does not begin with the prompt.

    The prompt stays, since the model will see it. The reply is what the finished turn has from where the two part:

        prompt     <|assistant|><think>
        finished   <|assistant|></think>Hello.
        trained    <|assistant|><think></think>Hello.
    """
    delimiters = template.delimiters
    tail, turn = delimiters.prompt_tail, ""
    if prompt.endswith(tail) and finished.startswith(prompt[: len(prompt) - len(tail)]):
        turn = finished[len(prompt) - len(tail) :]
    else:
        tail, turn = _after_last_message(template, chat, number, prompt, finished)
    shared = delimiters.shared_length(tail, turn)
    extra, said = tail[shared:], turn[shared:]

    names = {field.name for field in fields_of(chat.messages[number])}
    if extra.strip() and extra.strip() in said and names & {*REASONING_KEYS, INLINE_REASONING}:
        template.warn_once(
            f"The generation prompt ends in {cite(extra)}, which leaves no room for reasoning, yet a reply has some. "
            "It is trained as the template writes it. Turn thinking on with template_kwargs, here and when you "
            "generate; for many templates that is {'enable_thinking': True}."
        )
        return prompt[: len(prompt) - len(extra)], said
    if prompt.rstrip().endswith(THINK_TAGS[0]) and THINK_TAGS[1] not in said:
        # The answer does not belong inside the block that the prompt opens.
        if THINK_TAGS[0] not in str(chat.messages[number].get("content")).replace(chat.escape, ""):
            return prompt, THINK_TAGS[1] + "\n\n" * prompt.endswith("\n") + said
        template.warn_once("A reply opens <think> and never closes it. It is trained as it is, and may be cut short.")
    return prompt, said


def _after_last_message(
    template: ChatTemplate, chat: Conversation, number: int, prompt: str, finished: str
) -> tuple[str, str]:
    """What each rendering has after the message before the reply, where their histories differ too."""
    asked = template.render.marked(chat, number, is_prompt=True)
    answered = template.render.marked(chat, number + 1)
    last = max((n for n in range(number) if asked.ends[n] and answered.ends[n]), key=asked.end_of, default=None)
    if last is None:
        return prompt, finished
    tail = asked.text[asked.end_of(last) :]
    if not prompt.endswith(tail) or not finished.startswith(answered.text[: answered.end_of(last)]):
        raise HfpadError(f"cannot be masked reliably: the chat template hides where message {number} begins.")
    return tail, finished[answered.end_of(last) :]
