"""The record that `prepare` attaches to a dataset."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NoReturn

from hfpad import tasks
from hfpad.errors import HfpadError, cite
from hfpad.formats import attach_record, is_joined, read_records
from hfpad.ledger import Ledger
from hfpad.policies import Policy
from hfpad.schema import Column, Schema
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
            For language-model rows of several tasks it only stands in, under the name `"mixture"`.
        tokenizer: The tokenizer's `name`, and a digest of its `vocabulary`.
        ledger: What the run cost; None for a stream, and for datasets that were joined.
        schema: What the columns mean.
        parts: For datasets that were joined, the record of each. `policy` is then the first one's.
    """

    policy: Policy
    task: Task
    tokenizer: Mapping[str, str]
    ledger: Ledger | None
    schema: Schema = field(default_factory=Schema)
    parts: Sequence[Record] = ()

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
    """A dataset's record, if it has one. That of joined datasets has a schema for all their rows, and no ledger."""
    records = [_from_dict(stored) for stored in read_records(dataset)]
    if len(records) > 1:
        return _joined(records)
    if not records:
        return None
    return replace(records[0], ledger=None) if is_joined(dataset) else records[0]


def _joined(parts: Sequence[Record]) -> Record:
    first, *others = parts
    for other in others:
        _check_joinable(first, other)
    task, schema = first.task, first.schema
    if schema.loss == "next_tokens" and any((other.task, other.schema) != (task, schema) for other in others):
        schema = _mixed_schema(parts)
        task = task if all(other.task == task for other in others) else _Mixture({"name": "mixture"}, schema)
    return Record(first.policy, task, first.tokenizer, None, schema, tuple(parts))


def _check_joinable(first: Record, other: Record) -> None:
    """Rows can be joined if their ids and their labels mean the same."""
    names, kinds = (first.task.name, other.task.name), {first.schema.loss, other.schema.loss}
    if first.tokenizer["vocabulary"] != other.tokenizer["vocabulary"]:
        what = f"tokenizers: the vocabulary of {cite(first.tokenizer['name'])} is not {cite(other.tokenizer['name'])}'s"
        fix = "Prepare each part again with the same tokenizer, after adding any tokens to it."
    elif len(kinds) > 1 or (names[0] != names[1] and kinds != {"next_tokens"}):
        what = f"tasks, {cite(names[0])} and {cite(names[1])}, whose labels do not mean the same"
        fix = "Train on them apart, or prepare all with one task."
        if "next_tokens" in kinds:
            fix += " For a language model, write each label as text, and prepare that part with tasks.Completion."
    elif first.label_names != other.label_names:
        what = f"label names, {cite(first.label_names)} and {cite(other.label_names)}"
        fix = "Join them first, then prepare; or give each part's task the same label_names."
    else:
        return
    raise HfpadError(f"This dataset joins datasets that were prepared with different {what}. {fix}")


def _mixed_schema(parts: Sequence[Record]) -> Schema:
    """The schema of next-token rows of several tasks. Labels are never made again if some part hides tokens."""
    columns: dict[str, Column] = {}
    for name, column in (item for part in parts for item in part.schema.columns.items()):
        known = columns.get(name, column)
        columns[name] = replace(column, required=column.required or known.required)
        if replace(known, required=column.required) != column:
            raise HfpadError(
                f"The tasks of the joined datasets declare the column {name!r} differently. Make them agree."
            )
    prompts = {part.schema.has_prompts for part in parts}
    # A row's labels show that it has a prompt, unless that is trained too.
    trains_prompts = any(getattr(part.task, "train_on", None) == "all" for part in parts)
    has_prompts: bool | Literal["some"] = "some" if len(prompts) > 1 and not trains_prompts else any(prompts)
    copies_ids = all(part.schema.copies_ids for part in parts)
    return Schema(columns, "next_tokens", copies_ids=copies_ids, has_prompts=has_prompts)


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


@dataclass(frozen=True)
class _Mixture(_UnknownTask):
    """Stands in for the tasks of next-token rows that were joined."""

    @property
    def columns(self) -> NoReturn:
        raise HfpadError("A mixture has no one task. Take one from Record.of(mixture).parts.")
