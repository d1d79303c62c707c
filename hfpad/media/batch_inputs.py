"""The keys that a processor adds to a batch: pixels, features, and what it derives from the ids.

1. Each sequence goes through the processor alone, so nothing of it depends on the others. Sequences with the same
   media share that work.
2. Each key is merged by its rule.
3. A key of images that no rule fits is taken from a call on the whole batch.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
import transformers

from hfpad.arrays.ragged import Array, Ragged
from hfpad.batches.layout import BatchLayout
from hfpad.chat.rendering import any_of
from hfpad.encoding.media_items import MediaInputs, MediaItem
from hfpad.errors import HfpadError, RowError
from hfpad.media.item_reader import NOUNS
from hfpad.media.merging import OWN_KEYS, Inputs, Merging, Rule, learn_merging
from hfpad.media.prompt_format import QUESTION, PromptFormat
from hfpad.media.stand_ins import Media, Replay, call, strings_in
from hfpad.modeling.memory import is_out_of_memory
from hfpad.modeling.probes.probe import summary
from hfpad.schema import Column

_PREPARE_AGAIN = "Prepare the rows with this processor, and cut no row afterwards."
_KEEP_THE_COLUMN = "Keep the prepared column 'media_items'. In the stock Trainer, set remove_unused_columns=False."


class InputMaker:
    """Makes a processor's keys for rows whose ids are known."""

    def __init__(self, processor: Any, prompts: PromptFormat) -> None:
        self.processor, self._prompts = processor, prompts
        self._name = type(processor).__name__
        self._mergings: dict[str | None, Merging] = {}

    @property
    def kinds(self) -> list[str]:
        return list(self._prompts.placeholders)

    def merging(self, kind: str | None) -> Merging:
        """The rules for one kind of media, or with None for text."""
        if kind not in self._mergings:
            self._mergings[kind] = learn_merging(self.processor, kind, self.questions)
        return self._mergings[kind]

    def rules(self, kinds: Sequence[str]) -> dict[str, Rule]:
        """Those for a batch with these kinds of media."""
        return {name: rule for kind in (None, *kinds) for name, rule in self.merging(kind).rules.items()}

    def questions(self, examples: Sequence[Media]) -> Inputs:
        """The processor's own inputs for a question about each example, which is longer the more items that has."""
        prompts = (self._prompts.prompt([kind for kind, _ in media]) for media in examples)
        texts = [text.replace(QUESTION, QUESTION * (1 + 2 * len(m))) for text, m in zip(prompts, examples, strict=True)]
        return call(self.processor, texts, examples)

    def inputs(
        self, ids: Ragged, items: Sequence[Sequence[MediaItem]], layout: BatchLayout, read: Callable[[MediaItem], Any]
    ) -> MediaInputs:
        """See `Processing.inputs`. `read` opens an item."""
        kinds = sorted({item.kind for each in items for item in each})
        for kind in kinds:
            lacking = [row for row, each in enumerate(items) if all(item.kind != kind for item in each)]
            if lacking and not self.merging(kind).takes_text_rows:
                raise RowError(
                    lacking,
                    f"has no {NOUNS[kind]}, and {self._name} cannot put it in one batch with rows that have one. "
                    "Train on the two kinds of rows apart, or use batches of one row.",
                )

        read, replays, singles, media = cache(read), defaultdict[Any, Replay](Replay), [], []
        for row, each in enumerate(items):
            try:
                media.append([(item.kind, read(item)) for item in each])
            except HfpadError as error:
                raise RowError([row], f"has {error} Restore the file, or prepare the rows again.") from None
            try:
                singles.append(self._alone(ids[row], media[-1], replays[tuple(each)]))
            except HfpadError as error:
                raise RowError([row], str(error)) from error.__cause__
        return merged(singles, self.rules(kinds), layout, cache(partial(self._together, ids, media)))

    def _alone(self, ids: Array, media: Media, replay: Replay) -> Inputs:
        kinds = {kind for kind, _ in media}
        for kind, number in self._item_ids.items():
            if kind not in kinds and number in ids:
                raise HfpadError(f"has the tokens of {kind}, and no {NOUNS[kind]} for them. {_KEEP_THE_COLUMN}")
        if not media and not self.merging(None).rules:
            return {}
        return self._with_ids([ids], [media], replay.player())

    def _together(self, ids: Ragged, media: Sequence[Media]) -> Inputs:
        if any(kind == "audio" for each in media for kind, _ in each):
            raise HfpadError(
                f"hfpad found no way to merge the keys that {self._name} makes for single clips, and those that it "
                "makes for a batch may depend on the batch. Use batches of one row."
            )
        try:
            return self._with_ids([ids[row] for row in range(len(ids))], media, None)
        except HfpadError as error:
            problem = str(error).removesuffix(_PREPARE_AGAIN)  # Each of its rows has passed alone.
            raise HfpadError(f"This batch {problem}Use batches of one row.") from error.__cause__

    def _with_ids(self, rows: Sequence[Array], media: Sequence[Media], prepare: Callable[..., Any] | None) -> Inputs:
        """The processor's inputs for a question about each row's media, if its tokenizer gave the row's ids."""
        kinds = [[kind for kind, _ in each] for each in media]
        frames, written = [*map(self._prompts.frame, kinds)], []

        def tokenize(real: Any, texts: Any, **options: Any) -> Any:
            if not any(QUESTION in text for text in strings_in(texts)):
                return real(texts, **options)
            written.extend(strings_in(texts))
            own = [row[f.added[0] : len(row) - f.added[1]].tolist() for row, f in zip(rows, frames, strict=True)]
            return _with_rows(real(texts, **options), own, real.pad_token_id, options.get("return_tensors"))

        try:
            inputs = call(
                self.processor, [*map(self._prompts.prompt, kinds)], media, tokenize=tokenize, prepare=prepare
            )
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise HfpadError(f"is refused by {self._name} ({summary(error)}). {_PREPARE_AGAIN}") from error
        for row, text, made in zip(rows, written, inputs["input_ids"], strict=True):
            number, times = self._commonest(text)
            if (found := np.count_nonzero(row == number)) != times or not np.array_equal(made[: len(row)], row):
                raise HfpadError(
                    f"has {found:,} tokens for its media, and {self._name} makes {times:,}. {_PREPARE_AGAIN}"
                )
        return inputs

    def _commonest(self, text: str) -> tuple[int, int]:
        """The id of the reserved token that a text has most often, and how often."""
        [(token, times)] = Counter(any_of(self._reserved_ids).findall(text)).most_common(1) or [("", 0)]
        return self._reserved_ids.get(token, -1), times

    @cached_property
    def _reserved_ids(self) -> dict[str, int]:
        added = self.processor.tokenizer.get_added_vocab()
        return {token: added[token] for token in self._prompts.reserved & added.keys()}

    @cached_property
    def _item_ids(self) -> dict[str, int]:
        """For each kind, the id that takes the place of its features."""
        return {kind: self._commonest(text)[0] for kind, text in self._prompts.examples.items()}


def merged(
    singles: Sequence[Inputs], rules: Mapping[str, Rule], layout: BatchLayout, together: Callable[[], Inputs]
) -> MediaInputs:
    """Single examples' keys as those of a batch with this layout. `together` gives the processor's own batch."""
    values: dict[str, Any] = {}
    columns, sizes, is_padded = {}, {}, False
    for name in {name: None for inputs in singles for name in inputs if name not in OWN_KEYS}:
        own = [inputs.get(name) for inputs in singles]
        if all(value is None for value in own):
            continue
        rule, columns[name] = rules.get(name), Column(per="media_item")
        if rule and rule.is_per_token:
            entries, fill = replace(rule, has_gaps=True).entries(own), rule.fill or 0
            padded = together()[name] if rule.fill is None and rule.pads(entries) else rule.merge(entries)
            values[name], columns[name] = _laid_out(padded, layout, fill), Column(fill=fill)
            is_padded |= any(value is None for value in own)  # A row of text gets a blank item to attend to.
        elif len(singles) == 1:
            values[name] = own[0]
            if rule and not rule.axis:
                sizes[name] = np.array([len(values[name])])
        elif rule is None or (rule.pads(entries := rule.entries(own)) and rule.fill is None):
            values[name], is_padded = together()[name], True
        else:
            values[name], is_padded = rule.merge(entries), is_padded or rule.pads(entries)
            if not rule.axis:
                sizes[name] = np.array([*map(len, entries)])
    return MediaInputs(values, columns, sizes, is_padded)


def _laid_out(padded: torch.Tensor, layout: BatchLayout, fill: float) -> torch.Tensor:
    """A value for each token, from sequences that are padded on the right, as a batch lays them out."""
    is_token = BatchLayout.padded(layout.lengths, width=padded.shape[1]).is_real
    if np.array_equal(is_token, layout.is_real):
        return padded
    values = padded.new_full((*layout.is_real.shape, *padded.shape[2:]), fill)
    values[torch.from_numpy(layout.is_real)] = padded[torch.from_numpy(is_token)]
    return values


def _with_rows(encoded: Any, rows: Sequence[list[int]], pad_id: int, kind: Any) -> Any:
    """A tokenizer's result with other ids, padded on the right. It still says how many tokens each placeholder has."""
    width = max(map(len, rows))
    data = {
        "input_ids": [row + [pad_id] * (width - len(row)) for row in rows],
        "attention_mask": [[1] * len(row) + [0] * (width - len(row)) for row in rows],
        "token_type_ids": [[0] * width for _ in rows],
    }
    return transformers.BatchEncoding({name: data[name] for name in encoded if name in data}, encoded.encodings, kind)
