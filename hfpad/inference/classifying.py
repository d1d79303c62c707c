"""One label for a text of any length."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch

from hfpad.encoding.texts import text_columns
from hfpad.errors import HfpadError, check_choice
from hfpad.inference.framing import has_pair_template
from hfpad.inference.runner import Runner, check_finite, require_output, setup_for, whole_texts
from hfpad.modeling.facts.model_facts import unwrap
from hfpad.tasks.base import Rows


def classify(
    model: torch.nn.Module,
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
    if text_pair is not None and has_pair_template(runner.setup.vocabulary.tokenizer):
        raise HfpadError("This model reads a pair through its chat template, which classify does not use. Use rerank.")

    def work(block: list[tuple[str, ...]]) -> Iterator[dict[str, Any]]:
        rows = Rows.of(runner.encoder.encode(*map(runner.encoder.tokenize, zip(*block, strict=True))))
        by_window = sequence_logits(runner, rows)
        check_finite(by_window.numpy(), rows.source)
        for windows in by_window.split(np.bincount(rows.source).tolist()):
            logits = windows.mean(0) if merge == "mean" else windows.amax(0)
            scores = _scores(logits.double(), config.problem_type).tolist()
            best = int(logits.argmax())  # Not by score: large logits all round to 1.
            named = {config.id2label[number]: score for number, score in enumerate(scores)}
            yield {"label": config.id2label[best], "score": scores[best], "scores": named}

    examples = list(zip(*text_columns(texts, text_pair), strict=True))
    remedy = runner.encoder.remedy if text_pair is None else runner.encoder.pair_remedy
    results = list(runner.map(work, examples, lambda example: sum(map(len, example)), remedy))
    return results[0] if isinstance(texts, str) else results


def sequence_logits(runner: Runner, rows: Rows) -> torch.Tensor:
    """A classifier's logits for each row, as float32 on the CPU."""
    logits = torch.empty(len(rows.source), unwrap(runner.model).config.num_labels)
    for chosen, _, outputs in runner.outputs(rows):
        output = require_output(outputs, "logits", "AutoModelForSequenceClassification")
        if output.ndim != 2:
            raise HfpadError(
                "This model gives logits for each token, as a tagger or a language model does. Load a classifier with "
                "AutoModelForSequenceClassification. For the others there are hfpad.tag and hfpad.score."
            )
        logits[chosen] = output.float().cpu()
    return logits


def _scores(logits: torch.Tensor, problem_type: str | None) -> torch.Tensor:
    if problem_type == "regression":
        return logits
    return logits.sigmoid() if problem_type == "multi_label_classification" or len(logits) == 1 else logits.softmax(0)
