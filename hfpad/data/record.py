"""The record that `prepare` attaches to a dataset."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from hfpad import tasks
from hfpad.errors import HfpadError
from hfpad.formats import attach_record, read_records
from hfpad.ledger import Ledger
from hfpad.policies import Policy
from hfpad.tasks.base import Task

TASKS: dict[str, type[Task]] = {kind.name: kind for kind in (getattr(tasks, name) for name in tasks.__all__)}
"""Each task, by its name in records and configs."""


@dataclass(frozen=True)
class Record:
    """How a dataset was prepared. It survives `filter`, `select`, `map` and `save_to_disk`.

    Attributes:
        policy: The policy, with the limit and the padding side that were in force.
        task: The task, with its label names filled in. Pass it to `prepare` to give more data the same label ids.
        tokenizer: The tokenizer's `name`, and a digest of its `vocabulary`.
        ledger: What the run cost; None for a stream.
    """

    policy: Policy
    task: Task
    tokenizer: Mapping[str, str]
    ledger: Ledger | None

    @property
    def label_names(self) -> Sequence[str] | None:
        """The labels' names, in the order of their ids."""
        return getattr(self.task, "label_names", None)

    @classmethod
    def of(cls, prepared: Any) -> Record:
        """The record of a prepared dataset. For a `DatasetDict`, the first split's with the ledger of them all."""
        if isinstance(prepared, Mapping) and prepared:
            first = cls.of(next(iter(prepared.values())))
            return replace(first, ledger=first.ledger and Ledger.of(prepared))
        record = cls._find(prepared)
        if record is None:
            raise HfpadError("This dataset has no record: only tok.prepare attaches one.")
        return record

    @classmethod
    def _find(cls, dataset: Any) -> Record | None:
        """A dataset's record, if it has one. Datasets that were concatenated must agree, and have no ledger."""
        records = [cls._from_dict(stored) for stored in read_records(dataset)]
        if len(records) < 2:
            return records[0] if records else None
        if len({(record.task.name, record.label_names, record.tokenizer["vocabulary"]) for record in records}) > 1:
            raise HfpadError(
                "This dataset joins datasets that were prepared with different tasks, label names or tokenizers. "
                "Join them first, then prepare."
            )
        return replace(records[0], ledger=None)

    def _attach(self, dataset: Any, run: str) -> None:
        """Store the record. `run` tells it from an equal record of other rows."""
        stored = {
            "run": run,
            "policy": self.policy.to_dict(),
            "task": {"name": self.task.name, **self.task.to_dict()},
            "tokenizer": dict(self.tokenizer),
            "ledger": self.ledger and asdict(self.ledger),
        }
        attach_record(dataset, stored)

    @classmethod
    def _from_dict(cls, stored: Mapping[str, Any]) -> Record:
        settings = dict(stored["task"])
        name = settings.pop("name")
        if name not in TASKS:
            raise HfpadError(f"This dataset was prepared for {name!r}, a task that this hfpad lacks. Upgrade hfpad.")
        ledger = stored["ledger"] and Ledger(**stored["ledger"])
        return cls(Policy.from_dict(stored["policy"]), TASKS[name].from_dict(settings), stored["tokenizer"], ledger)
