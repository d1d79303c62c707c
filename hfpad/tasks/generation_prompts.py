"""Prompts for generation, made as `Completion` and `Chat` make them for training."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from hfpad.chat.conversations import Example
from hfpad.chat.messages import read_messages, read_options, read_tools
from hfpad.chat.turns import with_calls_joined
from hfpad.encoding.encoder import Encoder
from hfpad.encoding.texts import as_list
from hfpad.errors import HfpadError
from hfpad.planning.cuts import plan_cuts
from hfpad.tasks.base import Rows
from hfpad.tasks.causal_lm import without_bos
from hfpad.tasks.chat_rows import as_written, conversation_rows
from hfpad.tasks.examples import Examples


def template_arguments(tools: Any, template_kwargs: Any, count: int, *, is_chat: bool) -> tuple[list[Any], Any]:
    """The tools of each of `count` prompts, and the `template_kwargs` of all, checked.

    Args:
        tools: One list for all the prompts, or for each a list or None. A Python function becomes its schema.
    """
    if not is_chat and (tools is not None or template_kwargs is not None):
        raise HfpadError("tools and template_kwargs are for the chat template. Give each prompt as a list of messages.")
    options = _read("template_kwargs", read_options, template_kwargs)
    if isinstance(tools, Iterable) and not isinstance(tools, str | Mapping):
        tools = as_list(tools, "tools")
    if not isinstance(tools, list) or not any(map(_is_one_chats_tools, tools)):
        return [_read("tools", _schemas, tools)] * count, options
    if len(tools) != count:
        raise HfpadError(
            f"tools has entries for {len(tools):,} conversations, and there are {count:,}. Give one list of tools for "
            "all of them, or for each a list or None."
        )
    return Examples({"tools": tools}).parse("tools", _schemas), options


def prompt_rows(
    prompts: list[Any],
    encoder: Encoder,
    *,
    is_decoder: bool,
    tools: list[Any],
    template_kwargs: Any,
    media: Sequence[Mapping[str, Any]] = (),
) -> Rows:
    """One row for each text, or for each conversation. A decoder's has no special tokens after it, such as an EOS.

    A conversation that ends in the assistant's turn is left open there, to be continued. Each has its own `tools`,
    and may have cells of `media`, as a row has in its columns.
    """
    examples = Examples({"prompts": prompts})
    if isinstance(prompts[0], list | tuple):

        def example(cell: Any, own_tools: Any, cells: Mapping[str, Any]) -> Example:
            return Example(with_calls_joined(read_messages(cell)), (), own_tools, template_kwargs, media=cells)

        def read() -> list[Example]:
            return as_written(examples, ["prompts"]).parse("prompts", example, tools, media or [{}] * len(prompts))

        return conversation_rows(examples, "prompts", read, encoder, "prompt", template_kwargs or {})
    tokens = encoder.tokenize(examples.texts("prompts"))
    if not is_decoder:
        return Rows.of(encoder.encode(tokens))
    template, tokens = encoder.vocabulary.template(1).opening(), without_bos(tokens, encoder)
    plan = plan_cuts([tokens.ids.lengths], encoder.budget(template), encoder.policy.truncation)
    return Rows.of(encoder.encode(tokens, plan=plan, template=template))


def _is_one_chats_tools(entry: Any) -> bool:
    """Whether an entry of `tools` is None, a list or a list's JSON, and so not a tool."""
    return entry is None or isinstance(entry, list | tuple) or (isinstance(entry, str) and entry.lstrip()[:1] in "[")


def _schemas(tools: Any) -> list[Any] | None:
    return read_tools([*map(_schema, tools)] if isinstance(tools, list | tuple) else tools)


def _schema(tool: Any) -> Any:
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    try:
        return get_json_schema(tool) if callable(tool) else tool
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise HfpadError(f"tools has a function that gives no schema: {error}") from None


def _read(name: str, read: Callable[[Any], Any], value: Any) -> Any:
    try:
        return read(value)
    except HfpadError as error:
        raise HfpadError(f"{name} {error}") from None
