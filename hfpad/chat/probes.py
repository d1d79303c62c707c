"""Tiny conversations to try a template on."""

from __future__ import annotations

from typing import Any

from hfpad.chat.messages import Message

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "probe", "description": "A tool", "parameters": _PARAMETERS}}]

_CALL_ID = "call00001"  # Some templates insist on nine letters and digits.


def says(role: str, text: str, **more: Any) -> Message:
    return {"role": role, "content": text, **more}


def calls(arguments: Any, **more: Any) -> Message:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "probe", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call], **more}


def returns(text: str) -> Message:
    return says("tool", text, name="probe", tool_call_id=_CALL_ID)


def as_parts(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": message["content"]}]}
