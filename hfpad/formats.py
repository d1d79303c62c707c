"""How hfpad's stored things are written and read. Each carries a format version; see docs/formats.md."""

from __future__ import annotations

import codecs
import io
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import yaml

from hfpad import limits
from hfpad.errors import HfpadError, show, warn

FORMAT_VERSION = 1
_LONG_ASCII = re.compile(rb"([\x01-\x7f]{32})(?:[\x01-\x7f]{2})+([\x01-\x7f]{32})")  # in pairs, to keep UTF-16 aligned


def versioned(content: Mapping[str, Any]) -> dict[str, Any]:
    """The content, headed by the format version."""
    return {"format_version": FORMAT_VERSION, **content}


def unversioned(stored: object, what: str) -> dict[str, Any]:
    """The content of something stored, once its version is known to be readable. No version means 1."""
    if not isinstance(stored, Mapping):
        raise HfpadError(f"{what} must hold a mapping of settings, not {show(stored)}.")
    content = dict(stored)
    version = content.pop("format_version", 1)
    if str(version) != str(FORMAT_VERSION):
        raise HfpadError(
            f"{what} has format_version {show(version)}, and this hfpad reads {FORMAT_VERSION}. Upgrade hfpad."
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
                setting = f"line {key.start_mark.line + 1} sets {show(key.value)}"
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
        encoding = detect_encoding(io.BytesIO(content))
        if not encoding.startswith("utf"):
            warn(f"{path} is not UTF-8, and was read as {encoding}. If that is wrong, save it as UTF-8.")
        stored = yaml.load(content.decode(encoding), _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise HfpadError(f"Cannot read {path}: {line}{error.problem}.") from error
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise HfpadError(f"Cannot read {path}: {error}") from error
    return unversioned(stored, str(path))


def detect_encoding(stream: BinaryIO) -> str:
    """chardet's best guess. It is shown the bytes that are not ASCII, with some context, however late they come."""
    import chardet  # not at the top, since most programs never read a file

    sample = bytearray()
    while len(sample) <= chardet.DEFAULT_MAX_BYTES and (line := stream.readline(4096)):
        if not line.isascii() or 0 in line:  # ASCII text in UTF-16 has NUL bytes.
            sample += _LONG_ASCII.sub(rb"\1\2", line)
    excluded = ["shift_jis_2004"]  # It reads a backslash as ¥, and cp932 does not.
    if sample.count(0) <= len(sample) / 8 and b"\n\0" not in sample:
        excluded += ["utf-16-le", "utf-16-be"]  # A stray NUL is no sign of them.
    guesses = chardet.detect_all(
        b"    " + sample if sample[:2].isalpha() else sample,  # or "BMW" is the signature of a bitmap
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        exclude_encodings=excluded,
        ignore_threshold=True,
        prefer_superset=True,
        compat_names=False,
    )
    # One accent, as in "The café is shut", fits several code pages alike. The most common gets a head start.
    best = max(guesses, key=lambda guess: guess["confidence"] * (1.3 if guess["encoding"] == "cp1252" else 1))
    return codecs.lookup(best["encoding"] or "utf-8").name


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


def is_joined(dataset: Any) -> bool:
    """Whether a dataset was concatenated after it got its records. `datasets` keeps equal descriptions only once."""
    records, packings = read_records(dataset), read_records(dataset, "packing")
    made = [packing["rows"] for packing in packings] or [
        each["ledger"]["rows_out"] for each in records if each["ledger"]
    ]
    stored = getattr(getattr(dataset, "data", None), "num_rows", 0)  # which `select` does not change
    return len(records) > 1 or len(made) > 1 or (bool(made) and stored > made[0] and len(dataset) > made[0])
