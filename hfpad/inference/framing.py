"""What a checkpoint puts around a text, a prompt or a chat template, kept whole in every window of that text."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jinja2
import numpy as np

from hfpad.arrays.ragged import Array, Ragged
from hfpad.encoding.encoder import Encoder
from hfpad.encoding.engines.base import Tokens
from hfpad.encoding.template import Slot, Template
from hfpad.encoding.texts import is_text
from hfpad.errors import HfpadError, RowError, cite, suggest
from hfpad.inference.checkpoint import Checkpoint

Turns = Sequence[tuple[str, str]]

CANNOT_ESCAPE = "holds a control token, which cannot be escaped in the checkpoint's chat template. Take it out."

_NAME = re.compile(r"[\w.-]*\w", re.ASCII)
_STAND_INS = ("80417362951", "59126370148", "26093715840")  # No template changes digits.
_NAMES_QUERY = re.compile("[\"']query[\"']")


@dataclass(frozen=True)
class Frame:
    """What the model is shown for a text.

    Attributes:
        before, after: What `render` puts around any text.
        is_chat: Whether that includes the special tokens.
    """

    render: Callable[[str], str]
    before: str
    after: str = ""
    is_chat: bool = False

    @classmethod
    def of(cls, checkpoint: Checkpoint, tokenizer: Any, query: str | None = None) -> Frame:
        """The default prompt before the text; or in a chat, as the system turn before a user's or a query's."""
        prompt = checkpoint.default_prompt
        if checkpoint.chat is None:
            return cls(lambda text: checkpoint.cased(prompt + text), checkpoint.cased(prompt))
        roles = ["user"] if query is None else ["query", "document"]
        opening = [("system", prompt)] if prompt else []
        chat = _working_format(checkpoint, tokenizer, roles, opening)
        if chat is None:
            raise HfpadError(
                f"The checkpoint needs a chat template that shows turns of the roles {roles}, and the tokenizer has "
                "none that does. Load the tokenizer from the checkpoint."
            )
        opening += [] if query is None else [("query", query)]

        def render(text: str) -> str:
            return _rendered(replace(checkpoint, chat=chat), tokenizer, [*opening, (roles[-1], text)])

        before, *_, after = render(_STAND_INS[0]).split(_STAND_INS[0])
        return cls(render, before, after, is_chat=True)

    def tokenize(
        self, encoder: Encoder, texts: list[str], *, spans: bool = False
    ) -> Iterator[tuple[Array, Tokens, Template]]:
        """Yield groups of texts: their numbers, their own tokens, and a template that holds the frame's.

        Each text is tokenized in its frame, whose edge may merge with it, as a prompt's closing space does in a
        byte-level vocabulary. A group has the texts that leave the same tokens of the frame as they are.
        """
        escape = encoder.policy.special_text == "escape" and not self.is_chat
        if self.is_chat and (rows := [row for row, text in enumerate(texts) if cannot_escape(text, encoder)]):
            raise RowError(rows, CANNOT_ESCAPE)
        shown = [*map(self.render, texts)]
        tokens = encoder.vocabulary.tokenize(shown, escape=escape, spans=spans, words=False)
        edges = encoder.vocabulary.tokenize([self.before, self.after], escape=escape, spans=False, words=False).ids
        ids, before, after = tokens.ids, edges[0], edges[1]
        heads = _common_prefixes(ids, before)
        backwards = Ragged.from_lengths(ids.values[::-1], ids.lengths[::-1])
        tails = np.minimum(_common_prefixes(backwards, after[::-1])[::-1], ids.lengths - heads)
        places = None
        if tokens.spans is not None:
            starts = np.array([self._start(*each) for each in zip(texts, shown, strict=True)])
            places = ids.like(tokens.spans - starts[ids.row_numbers(), None])

        usual = Template((Slot(text=0),)) if self.is_chat else encoder.vocabulary.template(1)
        at = usual.opening().special_count
        for head, tail in np.unique(np.column_stack([heads, tails]), axis=0).tolist():
            members = np.flatnonzero((heads == head) & (tails == tail))
            sizes, text = ids.lengths[members] - head - tail, usual.slots[at]
            first, last = (
                [Slot(text.type_id, n) for n in part.tolist()] for part in (before[:head], after[len(after) - tail :])
            )
            template = Template((*usual.slots[:at], *first, text, *last, *usual.slots[at + 1 :]))
            own_places = None if places is None else places.take(members).slice(head, sizes).values
            yield members, Tokens(ids.take(members).slice(head, sizes), own_places), template

    def _start(self, text: str, shown: str) -> int:
        """Where a text's first character is in what is shown, or would be if the template had not trimmed it."""
        found = shown.find(text.strip(), len(self.before.rstrip()))
        return len(self.before) if found < 0 else found - (len(text) - len(text.lstrip()))


def with_prompt(checkpoint: Checkpoint, prompt: str | None) -> Checkpoint:
    """The checkpoint with a call's prompt, a name or a text, as its default."""
    if prompt is None:
        return checkpoint
    if not is_text(prompt):
        raise HfpadError(f"prompt must be a text or the name of one, not {cite(prompt)}.")
    if prompt not in checkpoint.prompts and _NAME.fullmatch(prompt):
        known = suggest(prompt, checkpoint.prompts) if checkpoint.prompts else "It has none."
        raise HfpadError(
            f"The checkpoint has no prompt named {cite(prompt)}. {known} "
            f"A text of your own needs its separator, as in {cite(prompt + ': ')}."
        )
    task = {"task": prompt} if prompt in ("query", "document") else {}  # as `encode_query` tells a chat template
    options = {**task, **checkpoint.template_kwargs}
    return replace(checkpoint, default_prompt=checkpoint.prompts.get(prompt, prompt), template_kwargs=options)


def unpooled_tokens(checkpoint: Checkpoint, encoder: Encoder) -> int:
    """How many tokens at a row's start are not pooled: under `include_prompt=False`, those up to the prompt's end."""
    if checkpoint.pools_prompt or checkpoint.chat or not checkpoint.default_prompt:
        return 0
    prompt = encoder.tokenize([checkpoint.cased(checkpoint.default_prompt)]).ids.values
    return encoder.vocabulary.template(1).opening().special_count + len(prompt)


def cannot_escape(text: str, encoder: Encoder) -> bool:
    """Whether a text holds a control token that the policy would escape. In a chat it looks like the template's."""
    return encoder.policy.special_text == "escape" and any(token in text for token in encoder.vocabulary.controls)


def has_pair_template(tokenizer: Any) -> bool:
    """Whether its chat template is made for a query and a document, and not just inherited from a chat model."""
    trial = Checkpoint(chat="auto")
    if not _working_format(trial, tokenizer, ["query", "document"]):
        return False
    is_named = _NAMES_QUERY.search(str(tokenizer.chat_template))
    return bool(is_named) or not _working_format(trial, tokenizer, ["user", "assistant", "user"])


def _working_format(checkpoint: Checkpoint, tokenizer: Any, roles: list[str], opening: Turns = ()) -> str | None:
    """The first of the formats that the checkpoint allows in which the template shows a turn of each role."""
    turns = list(zip(roles, _STAND_INS, strict=False))
    for chat in ("flat", "structured") if checkpoint.chat == "auto" else (checkpoint.chat,):
        try:
            shown = _rendered(replace(checkpoint, chat=chat), tokenizer, [*opening, *turns])
        except (jinja2.TemplateError, TypeError, ValueError):
            continue
        if all(text in shown for _, text in turns):
            return chat
    return None


def _rendered(checkpoint: Checkpoint, tokenizer: Any, turns: Turns) -> str:
    messages = [
        {"role": role, "content": text if checkpoint.chat == "flat" else [{"type": "text", "text": text}]}
        for role, text in turns
    ]
    return tokenizer.apply_chat_template(messages, tokenize=False, **checkpoint.template_kwargs)


def _common_prefixes(ids: Ragged, prefix: Array) -> Array:
    """For each row, how many of its first ids are those of `prefix`."""
    heads = ids.slice(0, np.minimum(ids.lengths, len(prefix)))
    return np.cumprod(heads.padded(np.arange(len(prefix)) < heads.lengths[:, None], -1) == prefix, 1).sum(1)
