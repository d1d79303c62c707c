"""How hfpad's stored things are written and read. Each carries a format version; see docs/formats.md."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from hfpad.errors import HfpadError, show

FORMAT_VERSION = 1


def versioned(content: Mapping[str, Any]) -> dict[str, Any]:
    """The content, headed by the format version."""
    return {"format_version": FORMAT_VERSION, **content}


def unversioned(stored: object, what: str) -> dict[str, Any]:
    """The content of something stored, once its version is known to be readable. No version means 1."""
    if not isinstance(stored, Mapping):
        raise HfpadError(f"{what} must hold a mapping of settings, not {show(stored)}.")
    content = dict(stored)
    version = content.pop("format_version", 1)
    if version != FORMAT_VERSION:
        raise HfpadError(
            f"{what} has format_version {show(version)}, and this hfpad reads {FORMAT_VERSION}. Upgrade hfpad."
        )
    return content


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML lets a repeated key overwrite the first in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.YAMLError(f"line {key.start_mark.line + 1} sets {show(key.value)} a second time")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: str | Path) -> dict[str, Any]:
    """The content of a versioned YAML file."""
    try:
        stored = yaml.load(Path(path).read_bytes(), _UniqueKeyLoader)
    except (OSError, yaml.YAMLError) as error:
        raise HfpadError(f"Cannot read {path}: {error}") from error
    return unversioned(stored, str(path))


def write_yaml(path: str | Path, content: Mapping[str, Any]) -> None:
    """Write a versioned YAML file, making its folder if need be."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(yaml.safe_dump(versioned(content), sort_keys=False), encoding="utf-8")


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
