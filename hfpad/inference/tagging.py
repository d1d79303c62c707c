"""Entities in a text of any length."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from hfpad.arrays.ragged import Array, Ragged
from hfpad.encoding.texts import text_columns
from hfpad.errors import HfpadError
from hfpad.inference.runner import Runner, require_output, setup_for, whole_texts
from hfpad.inference.words import Words
from hfpad.modeling.facts import unwrap
from hfpad.policies import Policy
from hfpad.tasks.base import Rows

_SCHEME = re.compile(r"(?:([BIELSU])-)?(.*)", re.DOTALL)


def tag(
    model: Any,
    tok: Any,
    texts: Any,
    *,
    batch_size: int | None = None,
    max_tokens: int | None = None,
    progress: bool = True,
) -> Any:
    """For each text, its entities: `{"entity_group", "score", "word", "start", "end"}`.

    A word takes the label of its first token, in the window where that has the most context. Entities are put together
    afterwards, so one that crosses the edge of a window stays whole. Its score is the mean over its words.
    """
    runner = Runner(model, setup_for(model, tok, _contiguous), batch_size, max_tokens, progress)
    names = unwrap(model).config.id2label

    def best_label(output: Any) -> torch.Tensor:
        logits = require_output(output, "logits", "AutoModelForTokenClassification")
        if logits.shape[2:] != (len(names),):
            raise HfpadError("This model does not tag tokens. Load it with AutoModelForTokenClassification.")
        scores, labels = logits.float().softmax(-1).max(-1)
        return torch.stack([labels.float(), scores], -1)

    def work(block: list[str]) -> Iterator[list[dict[str, Any]]]:
        encoded = runner.encoder.encode(runner.encoder.tokenize(block, spans=True))
        is_read = encoded.is_in_best_window().values & (encoded.layout.sequence_ids().values == 0)
        predictions, characters = (
            Ragged.from_lengths(column.values[is_read], encoded.plan.kept)
            for column in (runner.per_token(Rows.of(encoded), best_label), encoded.offset_mapping())
        )
        for number, text in enumerate(block):
            yield _entities(text, characters[number], predictions[number], names)

    results = list(runner.map(work, text_columns(texts)[0], len))
    return results[0] if isinstance(texts, str) else results


def _contiguous(policy: Policy, model_limit: int | None) -> Policy:
    if policy.truncation.side == "middle":
        raise HfpadError("Cutting out the middle would join entities that lie apart. Use windows to tag a long text.")
    return whole_texts(policy, model_limit)


def _entities(text: str, spans: Array, predictions: Array, names: Mapping[int, str]) -> list[dict[str, Any]]:
    words = Words(text)
    starts, stops = words.trimmed(spans[:, 0], spans[:, 1])
    has_text = starts < stops
    if not has_text.any():
        return []
    starts, stops = words.widened(starts[has_text], stops[has_text])
    firsts = np.flatnonzero(np.append(True, starts[1:] >= np.maximum.accumulate(stops)[:-1]))
    starts, stops = starts[firsts], np.maximum.reduceat(stops, firsts)
    labels, scores = predictions[has_text][firsts].T

    parsed = np.array([_SCHEME.findall(names[number])[0] for number in range(len(names))])
    marks, kinds = parsed[labels.astype(np.int64)].T
    continues = (kinds[1:] == kinds[:-1]) & ~np.isin(marks[1:], list("BSU")) & ~np.isin(marks[:-1], list("ELSU"))
    bounds = np.flatnonzero(np.concatenate([[True], ~continues, [True]]))
    return [
        {
            "entity_group": str(kinds[first]),
            "score": float(scores[first:after].mean()),
            "word": text[starts[first] : stops[after - 1]],
            "start": int(starts[first]),
            "end": int(stops[after - 1]),
        }
        for first, after in pairwise(bounds)
        if kinds[first] != "O"
    ]
