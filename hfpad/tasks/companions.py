"""The columns beside a conversation or a prompt that could change what is learned from it, known by their names."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import datasets

from hfpad.chat.messages import as_tool, from_json, read_options, read_tools
from hfpad.chat.parts import Message, holds_something, is_media_name, media_error, media_kind
from hfpad.encoding.media_items import RATE_KEYS
from hfpad.errors import HfpadError, cite
from hfpad.schema import LOSS_WEIGHT
from hfpad.tasks.examples import Examples, list_columns, texts_in
from hfpad.tasks.label_names import distinct_values

SYSTEM = ("system", "system_prompt")
SETTING = ("tools", "functions", "chat_template_kwargs", *SYSTEM)
"""What a chat template takes besides the turns."""
CONTEXT = ("history", "context", "input", "documents", "choices")
"""Text that may belong in the prompt."""
OPTIONS = "options"
"""As a list, the choices of a question. Anything else of that name is not text for the prompt."""
REPLIES = ("completion", "output", "response", "chosen")
RATINGS = ("label", "kto_tag")
WEIGHTS = ("weight", "loss_scale", "sample_weight")
"""Other tools' names for `loss_weight`, which is read for every task alike."""

_IS_GOOD = {1: True, "true": True, "True": True, 0: False, "false": False, "False": False}


def checked_companions(names: Any) -> tuple[str, ...]:
    """The `companions` that a user or a record gave, as a tuple."""
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise HfpadError(f"companions must be a list of column names, not {cite(names)}.")
    known = (*SETTING, *CONTEXT, OPTIONS, *REPLIES, *RATINGS, *WEIGHTS, *RATE_KEYS, LOSS_WEIGHT, "loss_mask")
    if unknown := [name for name in names if name not in known and not is_media_name(name)]:
        raise HfpadError(f"companions has {cite(unknown[0])}, which no task knows by that name. Take it out.")
    return tuple(names)


def find_companions(names: Iterable[str], wanted: Collection[str], own: Collection[str]) -> tuple[str, ...]:
    """The columns of media, of its sampling rate, and the wanted ones, less those that a task names itself."""
    names = list(names)
    if any(is_media_name(name) and media_kind(name) == "audio" for name in names):
        wanted = {*wanted, *RATE_KEYS}
    return tuple(sorted(name for name in names if (name in wanted or is_media_name(name)) and name not in own))


def offered_columns(source: Any, kept: Collection[str]) -> dict[str, bool]:
    """`list_columns`, less the weights and ratings that `keep_columns` carries along for a loss of the user's own."""
    own = {*WEIGHTS, *RATINGS}.intersection(kept)
    return {name: holds_lists for name, holds_lists in list_columns(source).items() if name not in own}


def refuse_zero_labels(companions: Sequence[str], split: Any) -> None:
    """Refuse a `label` column of 1 and 0. Only the whole column shows that a 0 is a verdict, and no id of a class."""
    if "label" in companions and isinstance(split, datasets.Dataset):
        feature = split.features["label"]
        if isinstance(feature, datasets.Value) and feature.dtype != "bool":  # A CSV file has them as text.
            values = distinct_values("label", [split]) - {1, "1"}
            if values in ({0}, {"0"}):
                raise HfpadError(f"Column 'label' holds only 1 and 0, {_bad_reply('label', *values)}")


def _bad_reply(name: str, cell: Any) -> str:
    return (
        f"which in KTO's data marks a bad reply. Keep the good ones with dataset.filter(lambda row: row[{name!r}] != "
        f"{cell!r}). If it means something else, remove the column."
    )


@dataclass
class Beside:
    """What one row has beside its turns.

    Attributes:
        cells: Each companion that holds something and has not been used yet.
        media: The cell in each column of media, even if it is empty.
    """

    cells: dict[str, Any]
    media: dict[str, Any] = field(default_factory=dict)

    def take(self, names: Iterable[str]) -> Any:
        """The cell of the first of these columns that has one, which then counts as used."""
        return next((self.cells.pop(name) for name in names if name in self.cells), None)

    def with_system(self, messages: list[Message], system: str | None = None) -> list[Message]:
        """The messages after the row's system prompt, unless they have their own."""
        if messages[0]["role"] == "system":
            self.cells |= {"system": system} if system else {}
            return messages
        system = system or self.take(name for name in SYSTEM if isinstance(self.cells.get(name), str))
        return [{"role": "system", "content": system}, *messages] if system else messages

    def tools(self, own: list[Any] | None = None) -> list[Any] | None:
        """The row's tool schemas, and then those of OpenAI's older `functions`."""
        tools = own or self.take(["tools"]) or []
        return [*tools, *(tool for tool in map(as_tool, self.take(["functions"]) or ()) if tool not in tools)] or None

    def options(self, own: Mapping[str, Any] | None = None) -> Mapping[str, Any] | None:
        """The row's variables for the template, under the task's own."""
        of_row, own = self.cells.get("chat_template_kwargs", {}), own or {}
        if all(own.get(key, value) == value for key, value in of_row.items()):
            self.take(["chat_template_kwargs"])
        return {**of_row, **own} or None

    def left_out(self, messages: Sequence[Message], tools: Any = None) -> list[str]:
        """The names of the cells that were not used, unless the row holds all their text: context, in its prompts."""

        def is_held(name: str, cell: Any) -> bool:
            used = [each for each in messages if each["role"] != "assistant" or name not in (*CONTEXT[1:], OPTIONS)]
            whole = "".join("".join(texts_in([used, tools])).split())
            texts = [*texts_in(from_json(cell) if str(cell).startswith(("[", "{")) else cell)]
            return bool(texts) and all("".join(text.split()) in whole for text in texts)

        return [f"column {name!r}" for name, cell in self.cells.items() if not is_held(name, cell)]


def read_companions(examples: Examples, names: Sequence[str], *, takes_media: bool = False) -> list[Beside]:
    """For each row, what its companions hold. A row with a weight or a bad reply is refused, or with media."""
    media = [name for name in names if takes_media and (is_media_name(name) or name in RATE_KEYS)]
    rows = [Beside({}, {name: examples[name][row] for name in media}) for row in range(len(examples))]
    for name in (name for name in names if name not in media):
        for row, cell in zip(rows, examples.parse(name, partial(_read, name)), strict=True):
            if holds_something(cell):
                row.cells[name] = cell
    return rows


def _read(name: str, cell: Any) -> Any:
    if not holds_something(cell):
        return None
    if is_media_name(name) and cell is not False:
        raise media_error(f"is {cite(cell)}")
    if name in RATINGS and isinstance(cell, str | numbers.Real) and cell in _IS_GOOD:
        if _IS_GOOD[cell]:
            return None
        if name != "label" or isinstance(cell, bool | str):
            raise HfpadError(f"is {cite(cell)}, {_bad_reply(name, cell)}")
    if name in WEIGHTS and isinstance(weight := from_json(cell), numbers.Real):
        if weight == 1:
            return None
        raise HfpadError(
            f"is {cite(cell)}, which may be the row's weight in the loss. If it is, rename the column to "
            f"{LOSS_WEIGHT!r}. If not, remove it; or to carry it along unread, name it in keep_columns."
        )
    readers = {"tools": read_tools, "functions": read_tools, "chat_template_kwargs": read_options}
    return readers[name](cell) if name in readers else cell
