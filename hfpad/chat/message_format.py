"""Converting messages to the format that a template expects, which is found by rendering tiny probes."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from hfpad.chat.fields import THINK_TAGS, Field, split_thought
from hfpad.chat.messages import ROLES, as_tool, unknown_role
from hfpad.chat.parts import REASONING_KEYS, Message, has_parts, is_text_part, item_in
from hfpad.chat.rendering import Renderer
from hfpad.errors import HfpadError, cite

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "probe", "description": "A tool", "parameters": _PARAMETERS}}]

_CALL_ID = "call00001"  # Some templates insist on nine letters and digits.


def text_message(role: str, text: str, **more: Any) -> Message:
    return {"role": role, "content": text, **more}


def call_message(arguments: Any, **more: Any) -> Message:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "probe", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call], **more}


def result_message(content: Any) -> Message:
    return {"role": "tool", "content": content, "name": "probe", "tool_call_id": _CALL_ID}


def _as_parts(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


_QUESTION = text_message("user", "Text0")


class MessageFormat:
    """What one template takes: content as strings or as parts, arguments as objects or as JSON text, and so on.

    A template that is given the other form rarely raises. It prints a Python repr, or nothing.
    """

    def __init__(self, renderer: Renderer, options: Mapping[str, Any]) -> None:
        self._renderer = renderer
        self._options = options
        self._takes_parts: dict[str, bool] = {}
        self._takes_data: dict[bool, bool] = {}

    def adapt(self, messages: Sequence[Message]) -> list[Message]:
        return [self._adapted(number, dict(message)) for number, message in enumerate(messages)]

    def adapt_tools(self, tools: Any) -> Any:
        return tools if not tools or self._takes_bare_schemas else [*map(as_tool, tools)]

    def render(self, messages: Sequence[Message], tools: Any = None, *, is_prompt: bool = False) -> str:
        """Render a probe in this format."""
        return self._renderer.plain(self.adapt(messages), tools, is_prompt=is_prompt, **self._options)

    def attempt(self, messages: Sequence[Message], tools: Any = None, *, is_prompt: bool = False) -> str:
        """The same, with no text for a probe that the template refuses."""
        try:
            return self.render(messages, tools, is_prompt=is_prompt)
        except HfpadError:
            return ""

    @cached_property
    def lists_tools(self) -> bool:
        return self.attempt([_QUESTION], TOOLS, is_prompt=True) != self.attempt([_QUESTION], is_prompt=True)

    @cached_property
    def _takes_bare_schemas(self) -> bool:
        return "A tool" in self.attempt([_QUESTION], [TOOLS[0]["function"]], is_prompt=True)

    def _adapted(self, number: int, message: Message) -> Message:
        if message["role"] not in ROLES and not self._renderer.mentions(message["role"]):
            raise unknown_role(number, message["role"])
        if "tool_calls" in message:
            message["tool_calls"] = [self._call(number, call) for call in message["tool_calls"]]
        if "content" not in message and ("tool_calls" not in message or not self._takes_no_content):
            message["content"] = ""
        content = message.get("content", "")
        if has_parts(message):
            for part in content:
                if not is_text_part(part) and not item_in(part) and not self._takes_part(message["role"], part):
                    raise HfpadError(
                        f"has the part {cite(part)} in message {number}, which the chat template cannot express. "
                        "Give it as text, or as tool_calls."
                    )
            if all(map(is_text_part, content)) and (len(content) == 1 or not self._takes_parts_from(message["role"])):
                message["content"] = content = "".join(part["text"] for part in content)
        elif not isinstance(content, str) and not self._takes_result(content):
            message["content"] = content = _to_json(content)
        if not isinstance(message.get("content"), str):
            return message
        is_inline = message["role"] == "assistant" and not any(map(message.get, REASONING_KEYS))
        if is_inline and (split := split_thought(content)) and self._doubles_think_tags:
            message.update(dict.fromkeys(REASONING_KEYS, split[0].strip("\n")), content=split[1].lstrip("\n"))
        return message if self._takes_strings else _as_parts(message)

    def _call(self, number: int, call: Message) -> Message:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, Mapping) and (self._takes_objects or not self._takes_json_text):
            return call
        if not self._takes_json_text:
            raise HfpadError(
                f"has the tool arguments {cite(arguments)} in message {number}, "
                "and the chat template can only express a JSON object."
            )
        text = arguments if isinstance(arguments, str) else _to_json(arguments)
        return {**call, "function": {**call["function"], "arguments": text}}

    def _as_given(self, messages: Sequence[Message], tools: Any = None) -> str:
        """What the template makes of a probe that is not adapted, or no text if it refuses."""
        try:
            return self._renderer.plain(messages, tools, **self._options)
        except HfpadError:
            return ""

    def _as_reply(self, reply: Message, tools: Any = None) -> str:
        """What follows the question, where only the reply is not adapted."""
        return self._as_given([*self.adapt([_QUESTION]), reply], tools).partition("Text0")[2]

    @cached_property
    def _takes_strings(self) -> bool:
        probe = [_QUESTION, text_message("assistant", "Text1")]
        return "Text1" in self._as_given(probe) or not self._writes_parts([*map(_as_parts, probe)])

    def _with_parts(self, role: str, *more: Any) -> list[Message]:
        """A probe in which a role says "Text1" as a part, and then more parts."""
        message = result_message(None) if role == "tool" else {"role": role}
        tried = {**message, "content": [{"type": "text", "text": "Text1"}, *more]}
        before = {"user": [], "assistant": [_QUESTION], "tool": [_QUESTION, call_message({"key": "Text2"})]}
        return [*self.adapt(before[role]), tried] if role in before else [tried, *self.adapt([_QUESTION])]

    def _takes_parts_from(self, role: str) -> bool:
        if role not in self._takes_parts:
            self._takes_parts[role] = self._writes_parts(self._with_parts(role))
        return self._takes_parts[role]

    def _takes_part(self, role: str, part: Any) -> bool:
        """Whether the template writes a part of a type that hfpad does not know, with all its text."""
        with_it, without = (self._as_given(self._with_parts(role, *more)) for more in ([part], []))
        texts = [Field(key, text) for key, text in part.items() if key != "type" and isinstance(text, str)]
        return self._takes_parts_from(role) and with_it != without and all(text.is_in(with_it) for text in texts)

    def _takes_result(self, data: Any) -> bool:
        """Whether the template itself writes a tool's result that is a dict, or a list, and not as a Python repr."""
        is_list = isinstance(data, list | tuple)
        if is_list not in self._takes_data:
            tried = result_message([{"key": "Text1"}] if is_list else {"key": "Text1"})
            text = self._as_given([*self.adapt([_QUESTION, call_message({"key": "Text2"})]), tried], TOOLS)
            self._takes_data[is_list] = "Text1" in text and "'Text1'" not in text
        return self._takes_data[is_list] and (is_list or isinstance(data, Mapping))

    def _writes_parts(self, probe: Sequence[Message]) -> bool:
        text = self._as_given(probe).replace("'", '"')
        return "Text1" in text and '"text": "Text1"' not in text

    @cached_property
    def _takes_objects(self) -> bool:
        text = self._as_reply(call_message({"key": "Text1"}, content=""), TOOLS)
        return "Text1" in text and "{'key': 'Text1'}" not in text

    @cached_property
    def _takes_json_text(self) -> bool:
        return '{"key": "Text1"}' in self._as_reply(call_message('{"key": "Text1"}', content=""), TOOLS)

    @cached_property
    def _takes_no_content(self) -> bool:
        arguments = {"key": "Text1"} if self._takes_objects else '{"key": "Text1"}'
        text = self._as_reply(call_message(arguments), TOOLS)
        with_empty = self._as_reply(call_message(arguments, content=""), TOOLS)
        ends_alike = not with_empty or text.rpartition("Text1")[2] == with_empty.rpartition("Text1")[2]
        return "Text1" in text and "None" not in text and ends_alike

    @cached_property
    def _doubles_think_tags(self) -> bool:
        """Whether the template writes its own think tags around a reasoning key, and misses those in the content."""
        inline = self._as_reply(text_message("assistant", "Text1".join(THINK_TAGS) + "Text2"))
        keyed = self._as_reply(text_message("assistant", "Text2", **dict.fromkeys(REASONING_KEYS, "Text1")))
        return inline.count(THINK_TAGS[1]) > 1 and "Text1" in keyed
