"""One result for a text of any length: `classify` and `embed`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch

from hfpad import masks
from hfpad.arrays.convert import to_numpy
from hfpad.encoding.texts import text_columns
from hfpad.errors import HfpadError, check_choice
from hfpad.inference.runner import Runner, require_output, setup_for, whole_texts
from hfpad.modeling.backbone import run_backbone
from hfpad.modeling.facts import unwrap
from hfpad.tasks.base import Rows


def classify(
    model: Any,
    tok: Any,
    texts: Any,
    *,
    text_pair: Any = None,
    merge: Literal["mean", "max"] = "mean",
    batch_size: int | None = None,
    max_tokens: int | None = None,
    progress: bool = True,
) -> Any:
    """For each text, `{"label", "score", "scores"}`: the best label, its score, and every label's.

    Scores are a softmax, or sigmoids for a multi-label model or a single logit, or the raw value for regression.

    Args:
        merge: How the logits of a text's windows become one: their `"mean"`, or each label's `"max"`.
    """
    check_choice("merge", merge, ("mean", "max"))
    adapt = whole_texts if text_pair is None else lambda policy, model_limit: policy  # Which text would slide?
    runner = Runner(model, setup_for(model, tok, adapt), batch_size, max_tokens, progress)
    config = unwrap(model).config

    def work(block: list[tuple[str, ...]]) -> Iterator[dict[str, Any]]:
        rows = Rows.of(runner.encoder.encode(*map(runner.encoder.tokenize, zip(*block, strict=True))))
        logits = torch.empty(len(rows.source), config.num_labels)
        for chosen, _, outputs in runner.outputs(rows):
            output = require_output(outputs, "logits", "AutoModelForSequenceClassification")
            if output.ndim != 2:
                raise HfpadError("This model labels each token. Load it with AutoModelForSequenceClassification.")
            logits[chosen] = output.float().cpu()
        for windows in logits.split(np.bincount(rows.source).tolist()):
            scores = _scores(windows.mean(0) if merge == "mean" else windows.amax(0), config.problem_type)
            named = {config.id2label[number]: score for number, score in enumerate(scores.tolist())}
            label = max(named, key=named.__getitem__)
            yield {"label": label, "score": named[label], "scores": named}

    examples = list(zip(*text_columns(texts, text_pair), strict=True))
    results = list(runner.map(work, examples, lambda example: sum(map(len, example))))
    return results[0] if isinstance(texts, str) else results


def _scores(logits: torch.Tensor, problem_type: str | None) -> torch.Tensor:
    if problem_type == "regression":
        return logits
    return logits.sigmoid() if problem_type == "multi_label_classification" or len(logits) == 1 else logits.softmax(0)


def embed(
    model: Any,
    tok: Any,
    texts: Any,
    *,
    normalize: bool = False,
    batch_size: int | None = None,
    max_tokens: int | None = None,
    progress: bool = True,
) -> torch.Tensor:
    """For each text, the mean of its tokens' last hidden states, as a float32 tensor on the CPU.

    A token that several windows hold counts once, from the window where it has the most context.

    Args:
        normalize: Scale each embedding to length 1.
    """
    runner = Runner(model, setup_for(model, tok, whole_texts, with_head=False), batch_size, max_tokens, progress)
    size = unwrap(model).config.get_text_config().hidden_size

    def work(block: list[str]) -> list[torch.Tensor]:
        encoded = runner.encoder.encode(runner.encoder.tokenize(block))
        rows, counted = Rows.of(encoded), encoded.is_in_best_window()
        means = None
        for chosen, cells, inputs in runner.batches(rows):
            hidden = require_output(run_backbone(model, inputs), "last_hidden_state", "AutoModel")
            hidden = runner.text_columns(hidden, cells).float()
            means = np.empty((len(rows.source), hidden.shape[-1])) if means is None else means
            means[chosen] = to_numpy(masks.mean_pool(hidden, counted.take(chosen).padded(cells, False)))
        counts, firsts = counted.row_sums()[:, None], np.flatnonzero(np.diff(rows.source, prepend=-1))
        return [torch.from_numpy(np.add.reduceat(counts * means, firsts) / np.add.reduceat(counts, firsts)).float()]

    [column] = text_columns(texts)
    embeddings = torch.cat(list(runner.map(work, column, len)) or [torch.zeros(0, size)])
    if normalize:
        embeddings = torch.nn.functional.normalize(embeddings)
    return embeddings[0] if isinstance(texts, str) else embeddings
