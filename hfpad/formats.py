"""How hfpad's stored things are written and read. Each carries a format version; see docs/formats.md."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from hfpad import limits
from hfpad.errors import HfpadError, cite
from hfpad.storage import write_atomically

FORMAT_VERSION = 1


def versioned(content: Mapping[str, Any]) -> dict[str, Any]:
    """The content, headed by the format version."""
    return {"format_version": FORMAT_VERSION, **content}


def unversioned(stored: object, what: str) -> dict[str, Any]:
    """The content of something stored, once its version is known to be readable. No version means 1."""
    if not isinstance(stored, Mapping):
        raise HfpadError(f"{what} must hold a mapping of settings, not {cite(stored)}.")
    content = dict(stored)
    version = content.pop("format_version", 1)
    if str(version) != str(FORMAT_VERSION):
        raise HfpadError(
            f"{what} has format_version {cite(version)}, and this hfpad reads {FORMAT_VERSION}. Upgrade hfpad."
        )
    return content


class _StrictLoader(yaml.SafeLoader):
    """Refuses what PyYAML would misread in silence, or take without bound."""

    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        line = self.peek_event().start_mark.line + 1  # type: ignore[no-untyped-call]
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError(f"line {line} refers to an anchor. Write the value out.")
        if self._depth > limits.config_depth:
            raise yaml.YAMLError(f"line {line} is nested deeper than hfpad.limits.config_depth, {limits.config_depth}.")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                setting = f"line {key.start_mark.line + 1} sets {cite(key.value)}"
                if key.value in seen:
                    raise yaml.YAMLError(f"{setting} a second time.")
                if value.value == "" and value.tag.endswith(":null"):
                    raise yaml.YAMLError(f"{setting} to nothing. Give it a value, indented if it has parts, or null.")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: str | Path) -> dict[str, Any]:
    """The content of a versioned YAML file."""
    try:
        with open(path, "rb") as file:
            content = file.read(limits.config_bytes + 1)
        if len(content) > limits.config_bytes:
            raise yaml.YAMLError(f"it is larger than hfpad.limits.config_bytes, {limits.config_bytes:,}.")
        stored = yaml.load(content.decode(json.detect_encoding(content)), _StrictLoader)  # YAML's rule is JSON's.
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise HfpadError(f"Cannot read {path}: line {number} is not {error.encoding}. Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise HfpadError(f"Cannot read {path}: {line}{error.problem}.") from error
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise HfpadError(f"Cannot read {path}: {error}") from error
    return unversioned(stored, str(path))


def write_yaml(path: str | Path, content: Mapping[str, Any]) -> None:
    """Write a versioned YAML file, making its folder if need be. A kill leaves the old file or the new one."""
    try:
        write_atomically(path, yaml.safe_dump(versioned(content), sort_keys=False))
    except OSError as error:
        raise HfpadError(f"Cannot write {path}: {error.strerror or error}.") from error


def attach_record(dataset: Any, content: Mapping[str, Any], kind: str = "record") -> None:
    """Put a record in a dataset's description, in place of any earlier one of its kind.

    `datasets` keeps a description through `filter`, `map` and `save_to_disk`, and has no other free field.
    """
    prefix = f"hfpad {kind}: "
    lines = [line for line in (dataset.info.description or "").split("\n") if not line.startswith(prefix)]
    dataset.info.description = "\n".join([*lines, prefix + json.dumps(versioned(content))]).lstrip("\n")


def read_records(dataset: Any, kind: str = "record") -> list[dict[str, Any]]:
    """The records that a dataset carries: none, one, or one for each dataset that it was concatenated from."""
    description, prefix = getattr(getattr(dataset, "info", None), "description", None) or "", f"hfpad {kind}: "
    lines = [line.removeprefix(prefix) for line in description.split("\n") if line.startswith(prefix)]
    try:
        return [unversioned(json.loads(line), "This prepared dataset") for line in lines]
    except json.JSONDecodeError as error:
        raise HfpadError("The record in this dataset's description is damaged. Run tok.prepare again.") from error


def is_joined(dataset: Any) -> bool:
    """Whether a dataset holds the rows of several runs of `prepare`, or of `pack`."""
    return len(read_records(dataset)) > 1 or has_grown(dataset)


def has_grown(dataset: Any) -> bool:
    """Whether a dataset was concatenated after its last run. `datasets` keeps equal descriptions only once."""
    records, packings = read_records(dataset), read_records(dataset, "packing")
    made = [packing["rows"] for packing in packings] or [
        each["ledger"]["rows_out"] for each in records if each["ledger"]
    ]
    stored = getattr(getattr(dataset, "data", None), "num_rows", 0)  # which `select` does not change
    return len(made) > 1 or (bool(made) and stored > made[0] and len(dataset) > made[0])
