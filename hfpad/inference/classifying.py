"""One label for a text of any length."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch

from hfpad.encoding.texts import text_columns
from hfpad.errors import HfpadError, check_choice, cite, suggest
from hfpad.inference.framing import has_pair_template
from hfpad.inference.runner import Runner, check_finite, require_output, setup_for, whole_texts
from hfpad.inference.trained_policy import Trained, chooses_cuts
from hfpad.modeling.facts.model_facts import unwrap
from hfpad.policies import Policy, Truncation, Windows
from hfpad.tasks.base import Rows

MULTI_LABEL = "multi_label_classification"
Threshold = float | Mapping[str, float] | None


def classify(
    model: torch.nn.Module,
    tok: Any,
    texts: Any,
    *,
    text_pair: Any = None,
    merge: Literal["mean", "max"] = "mean",
    threshold: Threshold = None,
    batch_size: int | None = None,
    max_tokens: int | None = None,
    progress: bool = True,
) -> Any:
    """For each text, `{"label", "score", "scores"}`: the best label, its score, and every label's.

    Scores are a softmax, or sigmoids for a multi-label model or a single logit, or the raw value for regression.
    A multi-label model's results also have `"labels"`: those whose score reaches the threshold, best first.
    A text is cut or split as the tokenizer's policy says, or else as it was in training.

    Args:
        merge: How the logits of a text's windows become one: their `"mean"`, or each label's `"max"`.
        threshold: For a multi-label model: one for all labels, or one for each by name. By default 0.5.
    """
    check_choice("merge", merge, ("mean", "max"))
    config = unwrap(model).config
    trained = Trained.of(config, tok).without_mere_cut()

    def adapt(asked: Policy, model_limit: int | None) -> Policy:
        policy = trained.filled(asked, model_limit)
        if text_pair is not None:  # Which text would slide? Windows that were made for single texts do not say.
            is_unusable = not chooses_cuts(asked) and policy.truncation.strategy == "longest_first"
            return replace(policy, windows=None) if is_unusable else policy
        if not chooses_cuts(asked) and policy.truncation.strategy == "error":  # No training text was that long.
            return replace(policy, truncation=Truncation(), windows=Windows((policy.max_length or 0) // 4))
        is_as_trained = policy.windows and trained.is_of_rows and trained.policy and trained.policy.windows
        return policy if is_as_trained else whole_texts(policy, model_limit)

    runner = Runner(model, setup_for(model, tok, adapt), batch_size, max_tokens, progress)
    judge = Judge.of(*trained.head_of(config), merge, threshold)
    if text_pair is not None and has_pair_template(runner.setup.vocabulary.tokenizer):
        raise HfpadError("This model reads a pair through its chat template, which classify does not use. Use rerank.")

    def work(block: list[tuple[str, ...]]) -> Iterator[dict[str, Any]]:
        rows = Rows.of(runner.encoder.encode(*map(runner.encoder.tokenize, zip(*block, strict=True))))
        by_window = sequence_logits(runner, rows)
        check_finite(by_window.numpy(), rows.source)
        return map(judge.result, by_window.split(np.bincount(rows.source).tolist()))

    examples = list(zip(*text_columns(texts, text_pair), strict=True))
    remedy = runner.encoder.remedy if text_pair is None else runner.encoder.pair_remedy
    results = list(runner.map(work, examples, lambda example: sum(map(len, example)), remedy))
    return results[0] if isinstance(texts, str) else results


@dataclass(frozen=True)
class Judge:
    """Turns the logits of a text's windows into its result. `classify`, `decode_labels` and the metrics share it."""

    names: Sequence[str]
    problem_type: str | None
    merge: str
    thresholds: Sequence[float]

    @classmethod
    def of(cls, names: Sequence[str], problem_type: str | None, merge: str = "mean", threshold: Any = None) -> Judge:
        check_choice("merge", merge, ("mean", "max"))
        if threshold is not None and problem_type != MULTI_LABEL:
            raise HfpadError(
                f"threshold is for multi-label models. If this is one, set its problem_type={MULTI_LABEL!r}."
            )
        given = (
            threshold
            if isinstance(threshold, Mapping)
            else dict.fromkeys(names, 0.5 if threshold is None else threshold)
        )
        for name, value in given.items():
            if name not in names:
                raise HfpadError(f"threshold names {cite(name)}, which is no label. {suggest(name, names)}")
            if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
                raise HfpadError(f"threshold must be a score from 0 to 1, or a dict of such, not {cite(threshold)}.")
        return cls(names, problem_type, merge, [given.get(name, 0.5) for name in names])

    def merged(self, windows: torch.Tensor) -> torch.Tensor:
        return windows.mean(0) if self.merge == "mean" else windows.amax(0)

    def result(self, windows: torch.Tensor) -> dict[str, Any]:
        logits = self.merged(windows)
        return self.of_scores(logits, _scores(logits.double(), self.problem_type).tolist())

    def of_scores(self, logits: torch.Tensor, scores: Sequence[float]) -> dict[str, Any]:
        """Labels are ranked by logit, not by score: large logits all round to 1."""
        best, named = int(logits.argmax()), dict(zip(self.names, scores, strict=True))
        result = {"label": self.names[best], "score": scores[best], "scores": named}
        if self.problem_type == MULTI_LABEL:
            ranked = logits.argsort(descending=True, stable=True).tolist()
            result["labels"] = [self.names[number] for number in ranked if scores[number] >= self.thresholds[number]]
        return result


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
    return logits.sigmoid() if problem_type == MULTI_LABEL or len(logits) == 1 else logits.softmax(0)
