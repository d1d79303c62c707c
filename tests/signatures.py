"""The public surface of hfpad as plain data. `python -m tests.signatures` prints it, to be stored for a release."""

import dataclasses
import inspect
import json

import typer

import hfpad
from hfpad.cli import app


def parameters_of(value):
    """`[name, kind, default]` for each parameter. The default is its `repr`, or None if it is required."""
    parameters = inspect.signature(value.__init__ if inspect.isclass(value) else value).parameters.values()
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters if p.name != "self"
    ]


def members_of(kind):
    """The public methods, properties and fields that hfpad defines on a class or its bases."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("hfpad")]
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    names = {*fields, *(name for base in own for name in vars(base))}
    return sorted(name for name in names if not name.startswith("_") or name == "__call__")


def public_names():
    """Each public name's parameters, or None if it is not called."""
    found = {}
    for prefix, module in (("", hfpad), ("tasks.", hfpad.tasks), ("masks.", hfpad.masks)):
        for name in module.__all__:
            value = getattr(module, name)
            is_called = inspect.isfunction(value.__init__ if inspect.isclass(value) else value)
            found[prefix + name] = parameters_of(value) if is_called else None
            for member in members_of(value) if inspect.isclass(value) else ():
                attribute = getattr(value, member, None)
                found[f"{prefix}{name}.{member}"] = parameters_of(attribute) if inspect.isroutine(attribute) else None
    return found | {f"limits.{name}": None for name in hfpad.limits.__annotations__}


def flags():
    """For each command, its flags and arguments."""
    commands = typer.main.get_command(app).commands
    return {name: [flag for option in command.params for flag in option.opts] for name, command in commands.items()}


if __name__ == "__main__":
    names = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in public_names().items())
    print(f'{{"flags": {json.dumps(flags())},\n"names": {{\n{names}\n}}}}')
