"""A program written against a release still runs: each call that bound then binds now, to the same parameters."""

import inspect
import json
from functools import cache

import pytest
import transformers

from tests import signatures
from tests.support import ROOT

CHANGED_DEFAULTS = {("decode_answers", "max_answer_len", "15"): "None"}  # Each is in CHANGELOG.md.

today = cache(signatures.public_names)


@pytest.fixture(params=["v1", "0.2.0"])
def release(request):
    return json.loads((ROOT / "tests" / "stored" / request.param / "signatures.json").read_bytes())


def signature(parameters):
    empty, kinds = inspect.Parameter.empty, inspect.Parameter
    return inspect.Signature(
        inspect.Parameter(name, getattr(kinds, kind), default=default or empty) for name, kind, default in parameters
    )


def calls(released):
    """With everything by position that can be, with everything by name, and with only what is required."""
    named = [name for name, kind, _ in released if not kind.startswith("VAR")]
    positional = [name for name, kind, _ in released if kind == "POSITIONAL_OR_KEYWORD"]
    kinds = {kind for _, kind, _ in released}
    more = {"another": "another"} if "VAR_KEYWORD" in kinds else {}
    yield positional + ["more"] * ("VAR_POSITIONAL" in kinds), {name: name for name in named if name not in positional}
    yield [], {name: name for name in named} | more
    yield [], {name: name for name, _, default in released if name in named and default is None}


def test_every_name_is_still_there(release):
    assert release["names"].keys() - today().keys() == set()


def bound_today(name, args, kwargs):
    """The trainers hand the arguments that are not hfpad's to the stock Trainer, so those bind there."""
    bound = signature(today()[name]).bind(*args, **kwargs)
    bound.apply_defaults()
    if name not in ("TrainerMixin", "Trainer", "Seq2SeqTrainer"):
        return bound.arguments
    handed = {key: value for key, value in bound.arguments["kwargs"].items() if key != "another"}
    stock = signature(signatures.parameters_of(transformers.Trainer)).bind(*bound.arguments["args"], **handed)
    stock.apply_defaults()
    return bound.arguments | stock.arguments


def test_every_call_still_binds(release):
    for name, released in release["names"].items():
        owner, _, method = name.partition(".")
        if "Trainer" in owner and inspect.isroutine(stock := getattr(transformers.Trainer, method, None)):
            # An override that took `*args` handed them on, so only the calls that bind to stock's ever ran.
            for args, kwargs in calls(signatures.parameters_of(stock)):
                signature(today()[name]).bind(*args, **kwargs)
            continue
        for args, kwargs in calls(released) if released is not None else ():
            before, now = signature(released).bind(*args, **kwargs), bound_today(name, args, kwargs)
            before.apply_defaults()
            for parameter in (parameter for parameter, kind, _ in released if not kind.startswith("VAR")):
                then = before.arguments[parameter]
                assert now[parameter] == CHANGED_DEFAULTS.get((name, parameter, then), then), (name, parameter)


def test_every_flag_is_still_there(release):
    flags = signatures.flags()
    for command, released in release["flags"].items():
        assert set(released) <= set(flags[command])
