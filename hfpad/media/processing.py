"""A processor with all that has been learned about it, as the other rooms reach it through a vocabulary."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import is_dataclass
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch

from hfpad.arrays.ragged import Ragged
from hfpad.batches.layout import BatchLayout
from hfpad.chat.parts import Message
from hfpad.encoding.media_items import Expansion, MediaInputs, MediaItem
from hfpad.media.batch_inputs import InputMaker
from hfpad.media.expanding import Expander
from hfpad.media.item_reader import NOUNS, ItemReader, stamp_of
from hfpad.media.merging import without_labels
from hfpad.media.model_trial import media_findings
from hfpad.media.placing import Placer
from hfpad.media.prompt_format import PromptFormat
from hfpad.media.samples import sample
from hfpad.media.stand_ins import part_name, sampling_rate


class LearnedProcessor:
    """See `Processing`, which describes its members. Each probe runs when its answer is first needed.

    Args:
        processor: It is not copied, and must not be changed afterwards. Its tokenizer has its chat template.
    """

    def __init__(self, processor: Any, *, root: Path | None, fetch_urls: bool) -> None:
        self.processor = processor
        self.reader = ItemReader(root, fetch_urls, sampling_rate(processor))

    def __getstate__(self) -> dict[str, Any]:
        """The expander holds classes that were made at run time, and the samples are large."""
        return {name: value for name, value in vars(self).items() if name not in ("_expander", "_sample_inputs")}

    @cached_property
    def prompts(self) -> PromptFormat:
        return PromptFormat(self.processor, self.processor.tokenizer)

    @cached_property
    def maker(self) -> InputMaker:
        return InputMaker(self.processor, self.prompts)

    @cached_property
    def _expander(self) -> Expander:
        return Expander(self.processor, self.prompts)

    @property
    def fingerprint(self) -> str:
        parts = [getattr(self.processor, name) for kind in NOUNS if (name := part_name(self.processor, kind))]
        settings = json.dumps([*map(vars, [self.processor, *parts])], skipkeys=True, default=_as_plain_data)
        return repr((type(self.processor).__name__, settings, self.reader, self.reader.root or os.getcwd()))

    @property
    def placeholders(self) -> Mapping[str, str]:
        return self.prompts.placeholders

    @property
    def reserved(self) -> Collection[str]:
        return self.prompts.reserved

    @property
    def makes_labels(self) -> bool:
        return any(self.maker.merging(kind).makes_labels for kind in self.placeholders)

    @property
    def takes_mixed_batches(self) -> bool:
        return all(self.maker.merging(kind).takes_text_rows for kind in self.placeholders)

    def findings(self, model: torch.nn.Module, side: str) -> dict[str, Any]:
        return media_findings(self.maker, self.fingerprint, model, side)

    def sample_inputs(self) -> Sequence[Mapping[str, Any]]:
        return self._sample_inputs

    @cached_property
    def _sample_inputs(self) -> list[dict[str, Any]]:
        examples = ([(kind, sample(self.processor, kind, 0))] for kind in self.placeholders)
        return [without_labels(self.maker.questions([media])) for media in examples]

    def place(self, messages: Sequence[Message], cells: Mapping[str, Any]) -> tuple[list[Message], list[str]]:
        placer = Placer(self.reader, self.prompts)
        return placer.place(messages, cells), placer.left_out

    def expand(self, text: str, items: Sequence[MediaItem], marker: str) -> Expansion:
        return self._expander.expand(text, items, marker)

    def learn_merging(self) -> None:
        for kind in (None, *self.placeholders):
            self.maker.merging(kind)

    def inputs(self, ids: Ragged, items: Sequence[Sequence[MediaItem]], layout: BatchLayout) -> MediaInputs:
        return self.maker.inputs(ids, items, layout, self._open)

    def _open(self, item: MediaItem) -> Any:
        """The image processor converts an image if it can, since it may know better what to put behind transparency."""
        opened = self.reader.open(item)
        converts = item.kind != "image" or getattr(self.processor.image_processor, "do_convert_rgb", False)
        return opened if converts else opened.convert("RGB")

    def is_current(self, stored: pa.ChunkedArray) -> bool:
        items = pc.list_flatten(stored)
        files = set(zip(*(pc.struct_field(items, name).to_pylist() for name in ("path", "stamp")), strict=True))
        return all(path is None or stamp_of(path) == stamp for path, stamp in files)


def _as_plain_data(value: Any) -> Any:
    """A setting such as a size as its text. A part, or a tensor that follows from the settings, is just its type."""
    return repr(value) if is_dataclass(value) or isinstance(value, str | Enum) else type(value).__name__
