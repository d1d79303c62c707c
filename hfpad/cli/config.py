"""A config: the tokenizer, policy, task and packing of a job, in one YAML file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hfpad.data.record import TASKS
from hfpad.errors import HfpadError, check_choice, cite
from hfpad.formats import read_yaml, write_yaml
from hfpad.planning.pack_rules import PackRules
from hfpad.policies import Policy, split_config
from hfpad.tasks.base import Task


@dataclass(frozen=True)
class Config:
    """What a file says. The command line may say the rest."""

    tokenizer: str | None = None
    policy: Policy | None = None
    task: Task | None = None
    packing: PackRules | None = None
    on_invalid: str = "error"
    keep_columns: Sequence[str] = ()

    @classmethod
    def from_file(cls, path: Path) -> Config:
        content = read_yaml(path)
        try:
            return cls._from_dict(*split_config(content))
        except HfpadError as error:
            raise HfpadError(f"{path}: {error}") from None

    @classmethod
    def _from_dict(cls, policy: Any, others: Mapping[str, Any]) -> Config:
        tokenizer, task, packing = (others.get(key) for key in ("tokenizer", "task", "packing"))
        on_invalid, kept = others.get("on_invalid", "error"), others.get("keep_columns") or []
        if not isinstance(tokenizer, str | None):
            raise HfpadError(f"tokenizer must be a model's name or folder, not {cite(tokenizer)}.")
        check_choice("on_invalid", on_invalid, ("error", "skip"))
        if not isinstance(kept, list) or not all(isinstance(name, str) for name in kept):
            raise HfpadError(f"keep_columns must be a list of column names, not {cite(kept)}.")
        if isinstance(packing, Mapping) and "max_length" not in packing:
            raise HfpadError("packing needs a max_length: how many tokens a packed row holds.")
        return cls(
            tokenizer,
            Policy.from_dict(policy) if policy else None,
            None if task is None else task_from(task),
            None if packing is None else PackRules.from_dict(packing),
            on_invalid,
            kept,
        )

    def save(self, path: Path) -> None:
        content = {
            "tokenizer": self.tokenizer,
            "policy": self.policy and self.policy.to_dict(),
            "task": self.task and {"name": self.task.name, **self.task.to_dict()},
            "packing": self.packing and self.packing.to_dict(),
            "on_invalid": self.on_invalid,
            "keep_columns": list(self.keep_columns),
        }
        write_yaml(path, content)


def task_from(given: Any) -> Task:
    """A task from its name, or from a mapping of its `name` and its fields."""
    settings = dict(given) if isinstance(given, Mapping) else {"name": given}
    name = settings.pop("name", None)
    check_choice("The task's name", name, [name for name, kind in TASKS.items() if kind.column_fields])
    return TASKS[name].from_dict(settings)
