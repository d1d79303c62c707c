"""What `transformers.Trainer` does around a collator that it was given.

It removes the columns that the model does not name, and takes each row of a batch for a row of the dataset. It tells
the collator of neither, and offers no hook. So the collator finds the Trainer among its callers.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from hfpad import _compat
from hfpad.batches.layout import SEQ_LENGTHS
from hfpad.collating.columns import column_names
from hfpad.errors import HfpadError
from hfpad.modeling.facts.input_names import input_names
from hfpad.modeling.facts.structure import normalizes_over_time
from hfpad.schema import LOSS_WEIGHT, WEIGHT_COLUMNS

PACKED_PREDICTIONS = "Predictions are one to a row, and these rows are packed. Leave this set unpacked."


@dataclass(frozen=True)
class StockRun:
    """A call of a Trainer's `train`, `evaluate` or `predict`.

    Attributes:
        columns: The dataset's, before any were removed.
        inputs: The names that the model's `forward` takes.
        predicts: Whether the model's outputs are kept.
        takes_padded_frames: False for a model that padding is known to change.
        needs_loss: False in `predict`, which is called for the outputs.
        applies_weights: Whether the user's own code gets the batch, in the model or the Trainer, and so could.
    """

    columns: Collection[str]
    inputs: frozenset[str]
    predicts: bool
    takes_padded_frames: bool
    needs_loss: bool
    applies_weights: bool

    @classmethod
    def around(cls, collator: object) -> StockRun | None:
        """The run that this collator is being called for. A forked worker still has its parent's frames."""
        if "transformers.trainer" not in sys.modules:
            return None
        for method, variables in _compat.callers("train", "evaluate", "predict", "call_event"):
            if method == "call_event":  # A callback has its own rows.
                break
            if getattr(trainer := variables.get("self"), "data_collator", 0) is collator:
                return cls._of(trainer, method, variables) if hasattr(trainer, "compute_metrics") else None
        return None

    @classmethod
    def _of(cls, trainer: Any, method: str, arguments: Mapping[str, Any]) -> StockRun:
        if method == "evaluate":
            dataset = arguments.get("eval_dataset")
            dataset = trainer.eval_dataset[dataset] if isinstance(dataset, str) else dataset
            predicts = trainer.compute_metrics is not None
        else:
            predicts = method == "predict"
            dataset = arguments.get("test_dataset") if predicts else trainer.train_dataset
        inputs = input_names(trainer.model)
        return cls(
            list(column_names(dataset)),
            inputs,
            predicts and not trainer.args.prediction_loss_only,
            takes_padded_frames="input_ids" in inputs or not normalizes_over_time(trainer.model),
            needs_loss=method != "predict",
            applies_weights=LOSS_WEIGHT in inputs or _has_own_step(trainer),
        )

    def check(self, given: Collection[str], needed: Collection[str]) -> None:
        """Refuse rows that have lost a column which is needed, weights that no loss would apply, and packed rows where
        predictions are."""
        weights = [name for name in WEIGHT_COLUMNS if self.needs_loss and (name in given or name in self.columns)]
        if weights and not self.applies_weights:
            raise HfpadError(
                f"These rows have weights in the column {weights[0]!r}, which this Trainer's loss would ignore. "
                "Use hfpad.Trainer; or to train without them, remove the column."
            )
        if self.predicts and SEQ_LENGTHS in {*self.columns, *given}:
            raise HfpadError(PACKED_PREDICTIONS)
        boundaries = () if "position_ids" in given else (SEQ_LENGTHS,)
        for name in (*needed, *boundaries, *weights):
            if name in self.columns and name not in given:
                raise HfpadError(
                    f"The Trainer removed the column {name!r}, without which these rows would be trained wrongly. "
                    "Set remove_unused_columns=False, or use hfpad.Trainer."
                )


def _has_own_step(trainer: Any) -> bool:
    """Whether a method that gets the whole batch is the user's. `compute_loss_func` gets only the labels."""
    methods = (getattr(trainer, name, None) for name in ("compute_loss", "training_step"))
    modules = (getattr(method, "__module__", None) or "" for method in methods)
    return any(module.partition(".")[0] not in ("transformers", "trl") for module in modules)
