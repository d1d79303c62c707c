"""Copying a transformers tokenizer cheaply, and telling whether one has changed since."""

from __future__ import annotations

import copy
from typing import Any

import tokenizers

from hfpad.errors import HfpadError

_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_SAMPLING = ("alpha", "nbest_size")
_MODEL_SETTINGS = (
    *("dropout", *_SAMPLING, "unk_token", "fuse_unk", "byte_fallback", "ignore_merges"),
    *("max_input_chars_per_word", "continuing_subword_prefix", "end_of_word_suffix"),
)
# No id depends on these. The sides belong to the policy, and programs switch them at every step.
_IRRELEVANT = {"init_kwargs", "deprecation_warnings", "verbose", "padding_side", "truncation_side"}
_OWN = "_hfpad"  # What `hfpad.AutoTokenizer` keeps on a tokenizer begins with this.
_SMALL = 64


def copy_tokenizer(tokenizer: Any, *, shares_model: bool = True) -> Any:
    """A deep copy of a transformers tokenizer.

    Args:
        shares_model: Share the backend's model, which takes up to a second to copy. No method of transformers changes
            it, but a user who holds either backend can.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None)
    made = {id(value): value.copy() for value in vars(tokenizer).values() if _is_flat_table(value)}
    if backend is not None:
        made[id(backend)] = _around_same_model(backend)
        if not shares_model:
            unshare_model(made[id(backend)])
    other = copy.deepcopy(tokenizer, made)
    for name in [name for name in vars(other) if name.startswith(_OWN)]:
        del vars(other)[name]
    return other


def unshare_model(backend: Any) -> None:
    """Give a backend a copy of its model, so that changes to it reach no other."""
    model = copy.deepcopy(backend.model)
    for name in _SAMPLING:  # They are not serialized.
        if (value := getattr(backend.model, name, None)) is not None:
            setattr(model, name, value)
    backend.model = model


def added_tokens_of(tokenizer: Any) -> dict[int, Any]:
    """The added tokens of a tokenizer's fast backend by id, if it has one."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return {} if backend is None else backend.get_added_tokens_decoder()


def _is_flat_table(value: Any) -> bool:
    """Whether this is a vocabulary or a list of merges, whose many entries need no copies of their own."""
    if not isinstance(value, list | dict) or len(value) <= _SMALL:
        return False
    return set(map(type, value.values() if isinstance(value, dict) else value)) <= {str, int, float, tuple}


def _around_same_model(backend: Any) -> Any:
    stages = tokenizers.Tokenizer(tokenizers.models.BPE())  # Not every stage can be copied on its own.
    for name in _STAGES:
        if (stage := getattr(backend, name)) is not None:
            setattr(stages, name, stage)
    other = copy.deepcopy(stages)
    other.model = backend.model
    other.add_tokens([token for _, token in sorted(backend.get_added_tokens_decoder().items())])
    return other


def state_of(tokenizer: Any) -> list[Any]:
    """A value that differs once an attribute is assigned, a stage of the backend edited or a token added.

    It takes microseconds, so it can be asked for at every batch.
    """
    state: list[Any] = [
        (name, _summary(value))
        for name, value in vars(tokenizer).items()
        if name not in _IRRELEVANT and "cache" not in name and not name.startswith(_OWN)
    ]
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is not None:
        model, stages = backend.model, (getattr(backend, name) for name in _STAGES)
        state += [backend.get_vocab_size(with_added_tokens=False), added_tokens_of(tokenizer)]
        state += [getattr(model, name, None) for name in _MODEL_SETTINGS]
        try:
            state += [None if stage is None else stage.__getstate__() for stage in stages]
        except Exception as error:  # The library raises a bare `Exception`.
            raise HfpadError(f"hfpad cannot copy a tokenizer that has a stage written in Python: {error}") from error
    return state


def is_sampled(tokenizer: Any) -> bool:
    """Whether BPE dropout or subword regularization draws new ids at every call."""
    model = tokenizer.backend_tokenizer.model
    return bool(getattr(model, "dropout", None) or getattr(model, "alpha", None))


def _summary(value: Any) -> Any:
    if isinstance(value, list | dict | set):
        return value.copy() if len(value) <= _SMALL else (id(value), len(value))
    return value if isinstance(value, str | int | float | tuple | None) else id(value)
