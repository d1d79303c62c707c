"""The API reference, from the signatures and docstrings. `python -m tests.reference` writes docs/api.md."""

import inspect
import re
from pathlib import Path

import hfpad

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
BASES = ("EpochSampler", "LengthStatistics", "TokenizerBase")  # whose methods are listed with each of their subclasses
HEAD = """# API reference

Every public name, with its signature and what it is for. `help(name)` describes the arguments, and the
[manual](../README.md#manual) the behaviour. `hfpad.limits` is in [Limits](limits.md#limits-on-input).
"""


def call(name, value):
    if inspect.isclass(value) and not inspect.isfunction(value.__init__):
        return name
    signature = inspect.signature(value.__init__ if inspect.isclass(value) else value)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    text = str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    return name + re.sub(r"(\w+)=<factory>", lambda m: f"{m[1]}={m[1].title().replace('_', '')}()", text)


def row(name, value):
    shown = name if isinstance(value, property) else call(name, value)
    summary = " ".join((value.__doc__ or "").strip().split("\n\n")[0].split())
    return f"| `{shown}` | {summary} |"


def rows(module, prefix):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            continue
        yield row(prefix + name, value)
        kinds = [kind for kind in getattr(value, "__mro__", ()) if kind is value or kind.__name__ in BASES]
        kinds = kinds[:1] if name == "PolicyProcessor" else kinds  # The rest is a PolicyTokenizer's.
        for member in (member for kind in kinds if not prefix and "Trainer" not in name for member in vars(kind)):
            attribute = getattr(value, member, None)
            if not member.startswith("_") and (inspect.isroutine(attribute) or isinstance(attribute, property)):
                yield from [row(f"{name}.{member}", attribute)] * bool(attribute.__doc__)


def reference():
    parts = [HEAD]
    for module, prefix in ((hfpad, ""), (hfpad.tasks, "tasks."), (hfpad.masks, "masks.")):
        parts.append(
            "\n".join([f"## {module.__name__}\n", "| name | what it is |", "|---|---|", *rows(module, prefix), ""])
        )
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
