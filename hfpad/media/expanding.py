"""The text that a processor would tokenize for a row, from the sizes of its media alone."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from hfpad.chat.rendering import any_of
from hfpad.encoding.media_items import Expansion, MediaItem
from hfpad.errors import HfpadError
from hfpad.media.item_reader import NOUNS, blank
from hfpad.media.prompt_format import PromptFormat
from hfpad.media.shapes_only import hollow, without_pixels
from hfpad.media.stand_ins import Replay, call, sampling_rate, strings_in
from hfpad.modeling.memory import is_out_of_memory
from hfpad.modeling.probes.probe import summary

Sizes = tuple[tuple[str, tuple[int, ...]], ...]

_CHECKED_SIZES = 6
"""So many sizes go through the real image processor as well, before its stand-in is trusted."""

_UNHEARD_SECONDS = 0.05  # A frame or two at a clip's end are lost to rounding in any processor.


class _Reached(BaseException):
    """Ends a processor's call at its tokenizer, and carries the text. No `except Exception` there can catch it."""


class Expander:
    """Runs a processor up to its tokenizer, on blank media. What its image processor gives is kept for each size."""

    def __init__(self, processor: Any, prompts: PromptFormat) -> None:
        self._processor, self._prompts = processor, prompts
        self._run = re.compile(f"(?:{any_of(prompts.reserved).pattern})+")
        self._replay_of = lru_cache(4096)(lambda sizes: Replay(hollow))
        parts = getattr(processor, "image_processor", None)
        # For rows of one image and of several: the stand-ins that have not been wrong, fastest first.
        self._shortcuts = {
            is_single: [each for pads in (False, True)[not is_single :] if (each := without_pixels(parts, pads=pads))]
            for is_single in (True, False)
        }
        self._checked: dict[bool, set[Sizes]] = {True: set(), False: set()}
        self._longest_heard = 0

    def expand(self, text: str, items: Sequence[MediaItem], marker: str) -> Expansion:
        """See `Processing.expand`. A marker after each stretch of text shows where that lands."""
        edges = [0, *(edge for run in self._run.finditer(text) for edge in run.span()), len(text)]
        spans = [(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]
        marked = self._run.sub(lambda run: marker * bool(run.start()) + run[0], text)
        sizes = tuple((item.kind, item.size) for item in items)
        longest = max((text[start:stop] for start, stop in spans), key=len, default="")
        *parts, rest = self._expanded(marked, sizes, longest).split(marker)
        expanded, ends = "".join([*parts, rest]), np.cumsum([*map(len, parts)], dtype=int).tolist()

        pieces = []
        for number, (start, stop) in enumerate(spans):
            piece = text[start:stop]
            place = ends[number] - len(piece) if number < len(ends) else expanded.rfind(piece)
            if place < 0 or not expanded.startswith(piece, place):
                raise self._rewrites()
            pieces.append((start, stop, place))
        for item in items:
            if item.kind == "audio":
                self._check_heard(*item.size)
        frame = self._prompts.frame({item.kind for item in items})
        return Expansion(expanded, pieces, frame.before, frame.after)

    def _expanded(self, text: str, sizes: Sizes, part: str) -> str:
        run = partial(self._text, text, sizes, part)
        if any(kind != "image" for kind, _ in sizes) or not sizes:
            return run(None)
        replay, is_single = self._replay_of(sizes), len(sizes) == 1
        shortcuts, checked = self._shortcuts[is_single], self._checked[is_single]
        if len(checked) >= _CHECKED_SIZES and shortcuts:
            try:
                return run(replay.player(partial(_instead, shortcuts[0])))
            except HfpadError:  # The real one says why, or does not fail.
                return run(None)
        expanded = run(replay.player())
        if sizes not in checked and shortcuts:
            shortcuts[:] = [each for each in shortcuts if _gives(partial(run, partial(_instead, each)), expanded)]
            checked.add(sizes)
        return expanded

    def _text(self, text: str, sizes: Sizes, part: str, prepare: Callable[..., Any] | None) -> str:
        """The text that reaches the tokenizer with `part` in it."""

        def tokenize(real: Any, texts: Any, **options: Any) -> Any:
            for each in strings_in(texts):
                if part in each:
                    raise _Reached(each)
            return real(texts, **options)

        try:
            media = [(kind, blank(kind, size)) for kind, size in sizes]
            call(self._processor, [text], [media], tokenize=tokenize, prepare=prepare)
        except _Reached as reached:
            return reached.args[0]
        except Exception as error:
            if is_out_of_memory(error):
                raise
            what = ", ".join(f"{NOUNS[kind]} of size {size}" for kind, size in sizes) or "no media"
            raise HfpadError(f"is refused by the processor, with its {what} ({summary(error)}).") from error
        raise self._rewrites()

    def _check_heard(self, samples: int) -> None:
        """Refuse a clip whose end makes no difference to the features, as past the 30 seconds of Whisper's."""
        rate = sampling_rate(self._processor)
        if samples <= max(self._longest_heard, rate):
            return
        quiet = np.zeros(samples, np.float32)
        loud, tail = quiet.copy(), int(_UNHEARD_SECONDS * rate)
        loud[-tail:] = np.random.default_rng(0).uniform(-0.5, 0.5, tail)
        prompt = [self._prompts.prompt(["audio"])]
        first, second = (call(self._processor, prompt, [[("audio", clip)]]) for clip in (quiet, loud))
        if all(torch.equal(value, second[name]) for name, value in first.items() if torch.is_tensor(value)):
            raise HfpadError(
                f"has a clip of {samples / rate:.1f} seconds, whose end {type(self._processor).__name__} would cut "
                "off. Split it into shorter clips."
            )
        self._longest_heard = samples

    def _rewrites(self) -> HfpadError:
        return HfpadError(f"cannot be masked reliably: {type(self._processor).__name__} rewrites its text.")


def _instead(shortcut: Any, kind: str, part: Any, *args: Any, **options: Any) -> Any:
    return shortcut(*args, **options)


def _gives(run: Callable[[], str], expected: str) -> bool:
    try:
        return run() == expected
    except HfpadError:
        return False
