"""Short ways to write conversations, and to read what is trained."""

from tests.chat.sweep import run, targets


def user(text, **more):
    return {"role": "user", "content": text, **more}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


def calls(*arguments, **more):
    made = [{"type": "function", "function": {"name": "look_up", "arguments": each}} for each in arguments]
    return {"role": "assistant", "tool_calls": made, **more}


def result(text):
    return {"role": "tool", "name": "look_up", "content": text}


def said(tok, messages, tools=None, options=None, **settings):
    """The text of each run of targets."""
    return [text for _, text in targets(tok, run(tok, messages, tools, options or {}, **settings)[0])]


def said_in(tok, prepared):
    return [text for _, text in targets(tok, prepared[:])]
