"""Results go to standard output. Notes, warnings and errors go to standard error, as plain text."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import typer

from hfpad import limits
from hfpad.errors import EngineError, HfpadError, HfpadWarning, cite, suggest, visible

ERROR, CHECK_FAILED = 1, 3  # Typer gives 2 for wrong usage.


def say(message: object) -> None:
    typer.echo("hfpad: " + " ".join(map(visible, str(message).strip().split("\n"))), err=True)


@contextlib.contextmanager
def reporting(settings: Iterable[str] | None = None) -> Iterator[None]:
    """Run a command under some `NAME=N` limits. A warning becomes one line, and so does an error."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may not take every script.
    with warnings.catch_warnings():
        warnings.simplefilter("default", HfpadWarning)
        warnings.showwarning = _show_warning
        try:
            for setting in settings or ():
                _set_limit(setting)
            yield
        except BrokenPipeError:
            raise
        except (EngineError, OSError, ValueError) as error:  # as transformers and datasets raise for bad names
            say(f"error: {error}".replace("pass on_invalid='skip'", "pass --skip-invalid"))
            raise typer.Exit(ERROR) from None


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """For code that imports large libraries, which make a million objects that live until the process ends.

    The garbage collector would spend seconds going over them, again and again and once more at exit.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _show_warning(message: object, *args: Any, **kwargs: Any) -> None:
    say(f"warning: {message}")


def _set_limit(setting: str) -> None:
    name, _, value = setting.removeprefix("hfpad.limits.").partition("=")
    if name not in limits.__annotations__:
        raise HfpadError(f"There is no limit {cite(name)}. {suggest(name, limits.__annotations__)}")
    if not value.replace("_", "").isdecimal():
        raise HfpadError(f"--limit needs a whole number, as in {name}=1000, not {cite(setting)}.")
    setattr(limits, name, int(value))
