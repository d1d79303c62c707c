"""The record that `prepare` attaches to a dataset."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NoReturn

from hfpad import tasks
from hfpad.errors import HfpadError
from hfpad.formats import attach_record, is_joined, read_records
from hfpad.ledger import Ledger
from hfpad.policies import Policy
from hfpad.schema import Schema
from hfpad.tasks.base import Task
from hfpad.tasks.causal_lm import with_own_labels

TASKS: dict[str, type[Task]] = {kind.name: kind for kind in vars(tasks).values() if kind in Task.__subclasses__()}
"""Each of hfpad's tasks, by its name in records and configs."""


@dataclass(frozen=True)
class Record:
    """How a dataset was prepared. It survives `filter`, `select`, `map` and `save_to_disk`.

    Attributes:
        policy: The policy, with the limit and the padding side that were in force.
        task: The task, with its label names filled in. Pass it to `prepare` to give more data the same label ids.
        tokenizer: The tokenizer's `name`, and a digest of its `vocabulary`.
        ledger: What the run cost; None for a stream.
        schema: What the columns mean.
    """

    policy: Policy
    task: Task
    tokenizer: Mapping[str, str]
    ledger: Ledger | None
    schema: Schema = field(default_factory=Schema)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"schema": state["task"].schema(), **state})  # 0.1.0 pickled none.

    @property
    def label_names(self) -> Sequence[str] | None:
        """The labels' names, in the order of their ids."""
        return self.schema.label_names or getattr(self.task, "label_names", None)

    @classmethod
    def of(cls, prepared: Any) -> Record:
        """The record of a prepared dataset. For a `DatasetDict`, the first split's with the ledger of them all."""
        if isinstance(prepared, Mapping) and prepared:
            first = cls.of(next(iter(prepared.values())))
            return replace(first, ledger=first.ledger and Ledger.of(prepared))
        record = find_record(prepared)
        if record is None:
            raise HfpadError("This dataset has no record: only tok.prepare attaches one.")
        return record


def find_record(dataset: Any) -> Record | None:
    """A dataset's record, if it has one. Datasets that were concatenated must agree, and have no ledger."""
    records = [_from_dict(stored) for stored in read_records(dataset)]
    if len({(record.task.name, record.label_names, record.tokenizer["vocabulary"]) for record in records}) > 1:
        raise HfpadError(
            "This dataset joins datasets that were prepared with different tasks, label names or tokenizers. "
            "Join them first, then prepare."
        )
    if not records:
        return None
    return replace(records[0], ledger=None) if is_joined(dataset) else records[0]


def declared_schema(dataset: Any) -> Schema:
    """The schema in a dataset's record, or else the empty one."""
    record = find_record(dataset)
    return Schema() if record is None else record.schema


def write_record(dataset: Any, run: str, policy: Policy, task: Task, tokenizer: Any, ledger: Ledger | None) -> None:
    """Attach a record. `run` tells it from an equal record of other rows."""
    settings = {"name": task.name, **task.to_dict()}
    stored = {
        "run": run,
        "policy": policy.to_dict(),
        "task": json.loads(json.dumps(settings, default=repr)),
        "tokenizer": dict(tokenizer),
        "ledger": ledger and asdict(ledger),
        "schema": _schema(task, policy).to_dict(),
    }
    if type(task) not in TASKS.values():  # It can be made again only if its fields are plain data.
        stored["task_class"] = _path_of(type(task)) if stored["task"] == settings else ""
    attach_record(dataset, stored)


def _schema(task: Task, policy: Policy) -> Schema:
    schema = task.schema()
    return with_own_labels(schema) if policy.windows and schema.copies_ids else schema  # The overlap is only context.


def _from_dict(stored: Mapping[str, Any]) -> Record:
    policy, ledger = Policy.from_dict(stored["policy"]), stored["ledger"] and Ledger(**stored["ledger"])
    schema = Schema.from_dict(stored["schema"]) if "schema" in stored else None  # 0.1.0 stored none.
    task = _rebuilt_task(stored) or _UnknownTask(stored["task"], schema or Schema())
    return Record(policy, task, stored["tokenizer"], ledger, schema or _schema(task, policy))


def _rebuilt_task(stored: Mapping[str, Any]) -> Task | None:
    """A user's class is looked for among those that are defined. A record never causes an import."""
    settings, path = dict(stored["task"]), stored.get("task_class")
    name = settings.pop("name")
    defined = [kind for kind in _subclasses(Task) if (kind.name == name if path is None else _path_of(kind) == path)]
    for kind in [TASKS[name]] if path is None and name in TASKS else defined[::-1]:
        with contextlib.suppress(HfpadError, TypeError):
            return kind.from_dict(settings)
    return None


def _subclasses(kind: Any) -> Iterator[type[Task]]:
    for child in kind.__subclasses__():
        yield from (child, *_subclasses(child))


def _path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


@dataclass(frozen=True)
class _UnknownTask(Task):
    """Stands in for a user's task that cannot be made again here. Its rows can still be packed and loaded."""

    settings: Mapping[str, Any]
    stored_schema: Schema

    def __post_init__(self) -> None:
        self._set("name", self.settings["name"])

    def schema(self) -> Schema:
        return self.stored_schema

    def rows(self, examples: Any, encoder: Any) -> NoReturn:
        raise NotImplementedError  # A mapper asks for the columns first.

    @property
    def columns(self) -> NoReturn:
        raise HfpadError(f"The task {self.name!r} cannot be made again from a record. Pass the task itself.")
