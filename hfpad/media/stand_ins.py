"""Calling a processor with stand-ins for its parts.

A processor prepares its media, writes their placeholders out, tokenizes the text, and derives more keys from the ids.
hfpad does the tokenizing itself, so it needs the steps apart. It gets them from the processor's own code: a stand-in
for the tokenizer sees the text that is meant for it, and answers with ids that are known already.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

Media = Sequence[tuple[str, Any]]
"""An example's images and clips, each after its kind."""

Part = Callable[..., Any]

_PARTS = {"image": ("image_processor",), "audio": ("audio_processor", "feature_extractor")}


class _Proxy:
    """An object whose calls go to a function."""

    def __init__(self, real: Any, function: Callable[..., Any]) -> None:
        self._real, self._function = real, function

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def part_name(processor: Any, kind: str) -> str | None:
    """The attribute with which a processor prepares one kind of media, if it has one."""
    return next((name for name in _PARTS[kind] if getattr(processor, name, None) is not None), None)


def sampling_rate(processor: Any) -> int:
    name = part_name(processor, "audio")
    return (name and getattr(getattr(processor, name), "sampling_rate", None)) or 16_000


def call(
    processor: Any,
    texts: Sequence[str],
    media: Sequence[Media],
    *,
    tokenize: Callable[..., Any] | None = None,
    prepare: Callable[..., Any] | None = None,
) -> dict[str, Any]:
    """The processor's tensors for some rendered conversations, with the arguments that `apply_chat_template` gives it.

    Args:
        tokenize: Called in place of the tokenizer, as `tokenize(tokenizer, texts, **options)`.
        prepare: Called in place of the part for each kind, as `prepare(kind, part, *args, **options)`.
    """
    twin, tokenizer = copy.copy(processor), processor.tokenizer
    if tokenize:
        vars(twin)["tokenizer"] = _Proxy(tokenizer, lambda text, **options: tokenize(tokenizer, text, **options))
    for kind in _PARTS if prepare else ():
        if prepare and (name := part_name(processor, kind)):
            part = getattr(processor, name)
            vars(twin)[name] = _Proxy(part, partial(prepare, kind, part))

    options: dict[str, Any] = {"padding": True, "padding_side": "right"} if len(texts) > 1 else {}
    images, clips = ([[value for its_kind, value in each if its_kind == kind] for each in media] for kind in _PARTS)
    if any(images):
        options["images"] = images
    if any(clips):
        options |= {"audio": [clip for each in clips for clip in each], "sampling_rate": sampling_rate(processor)}
    if tokenizer.bos_token and texts[0].startswith(tokenizer.bos_token):
        options["add_special_tokens"] = False
    return dict(twin(text=list(texts), return_tensors="pt", **options))


class Replay:
    """A `prepare` for `call` that works only the first time, for one set of media, and then repeats its answers."""

    def __init__(self, keep: Callable[[Any], Any] = lambda value: value) -> None:
        self._answers: list[Any] = []
        self._keep = keep

    def player(self, prepare: Callable[..., Any] | None = None) -> Callable[..., Any]:
        """The function for one call."""
        calls = iter(range(2**31))

        def play(kind: str, part: Part, *args: Any, **options: Any) -> Any:
            if (number := next(calls)) < len(self._answers):
                return _copied(self._answers[number], lambda value: value)
            answer = prepare(kind, part, *args, **options) if prepare else part(*args, **options)
            self._answers[number : number + 1] = [_copied(answer, self._keep)]
            return answer

        return play


def _copied(answer: Any, keep: Callable[[Any], Any]) -> Any:
    """Processors pop and add keys."""
    if not isinstance(answer, Mapping):
        return answer
    twin: Any = copy.copy(answer)
    twin.update({name: keep(value) for name, value in answer.items()})
    return twin


def strings_in(texts: Any) -> list[str]:
    return [texts] if isinstance(texts, str) else [text for text in texts if isinstance(text, str)]
