"""Reading SQuAD-format JSON."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from hfpad import __version__
from hfpad.errors import HfpadError, check_path, cite, warn
from hfpad.files.data_file import Contents, File, Options, in_blocks
from hfpad.files.json_parser import parse_json
from hfpad.files.plain_text import Text
from hfpad.storage import cached_rows, write_rows

IN_MEMORY_CHARS = 100_000_000

_TEXT = datasets.Value("string")
_FEATURES = datasets.Features(
    id=_TEXT,
    title=_TEXT,
    context=_TEXT,
    question=_TEXT,
    answers={"text": datasets.List(_TEXT), "answer_start": datasets.List(datasets.Value("int32"))},
)
_KNOWN_KEYS = {
    "file": {"version", "data"},
    "article": {"title", "paragraphs"},
    "paragraph": {"context", "qas"},
    "question": {"id", "question", "answers", "is_impossible", "plausible_answers"},  # The last are wrong answers.
    "answer": {"text", "answer_start"},
}


def read_squad(path: str | Path, *, encoding: str | None = None) -> datasets.Dataset:
    """A SQuAD 1.1 or 2.0 file as a dataset with the hub's columns: `id`, `title`, `context`, `question`, `answers`.

    An unanswerable question has empty `answers`. Each row holds its whole context, so a small file can make a huge
    dataset. One of over 100 million characters is kept in the `datasets` cache, and not in memory.
    A warning names any other keys, which are left out.

    Args:
        encoding: Of a file that is not in UTF-8, UTF-16 or UTF-32, as JSON should be.
    """
    file = File(Path(os.path.expanduser(check_path("path", path))), Options(encoding=encoding))
    text = Text(file, is_json=True).whole()
    rows = list(_questions(parse_json(file, text), file))
    for note in file.notes:
        warn(note)
    if sum(map(_size, rows)) <= IN_MEMORY_CHARS:
        return datasets.Dataset(_table(rows, str(file)))
    key = hashlib.sha256(f"squad {__version__} {text}".encode(errors="surrogatepass")).hexdigest()[:32]
    table, _ = cached_rows(key, lambda folder: write_rows(folder, *_contents(rows, str(file))))
    return datasets.Dataset(table, fingerprint=key)


def is_squad(content: Any) -> bool:
    """Whether parsed JSON is meant as SQuAD format: its first article has paragraphs, and they are objects."""
    match content:
        case {"data": [{"paragraphs": [] | [dict(), *_]}, *_]}:
            return True
    return False


def squad_contents(content: Any, file: File) -> Contents:
    return _contents(list(_questions(content, file)), str(file))


def _contents(rows: list[dict[str, Any]], path: str) -> Contents:
    return Contents(_FEATURES.arrow_schema, (_table(block, path) for block in in_blocks(rows, _size)))


def _size(row: dict[str, Any]) -> int:
    return len(row["context"])


def _table(rows: list[dict[str, Any]], path: str) -> pa.Table:
    try:
        return pa.Table.from_pylist(rows, _FEATURES.arrow_schema)
    except (OverflowError, ValueError) as error:
        raise HfpadError(f"{path} holds a value that cannot be stored: {error}") from None


def _questions(content: Any, file: File) -> Iterator[dict[str, Any]]:
    """A row for each question. Keys that SQuAD does not have go into a note."""
    unknown: set[str] = set()

    def look_at(level: str, *holders: dict[str, Any]) -> None:
        unknown.update(*(holder.keys() - _KNOWN_KEYS[level] for holder in holders))

    for a, article in enumerate(_field(content, "data", list, str(file))):
        for p, paragraph in enumerate(_field(article, "paragraphs", list, f"{file}: data[{a}]")):
            place = f"{file}: data[{a}].paragraphs[{p}]"
            context = _field(paragraph, "context", str, place)
            for q, entry in enumerate(_field(paragraph, "qas", list, place)):
                where = f"{place}.qas[{q}]"
                question, answers = _field(entry, "question", str, where), _answers(entry, where)
                yield {
                    "id": str(entry.get("id", f"{a}-{p}-{q}")),
                    "title": str(article.get("title") or ""),
                    "context": context,
                    "question": question,
                    "answers": {
                        key: [_field(answer, key, kind, f"{where}.answers") for answer in answers]
                        for key, kind in (("text", str), ("answer_start", int))
                    },
                }
                look_at("answer", *answers)
                look_at("question", entry)
            look_at("paragraph", paragraph)
        look_at("article", article)
    look_at("file", content)
    if unknown:
        file.notes.append(f"Of {file}, the keys that SQuAD does not have were left out: {cite(sorted(unknown))}.")


def _answers(entry: dict[str, Any], where: str) -> list[Any]:
    """A question's gold answers. With none it is trained as unanswerable, so another key must not hide them."""
    if str(entry.get("is_impossible")).lower() in ("true", "1"):
        return []
    if "answers" in entry:
        return _field(entry, "answers", list, where)
    for key in sorted(entry.keys() - _KNOWN_KEYS["question"]):
        if re.fullmatch(r"(.*_)?answers?(_?text|_?start)?", key.strip().lower()) and entry[key]:
            raise HfpadError(
                f"{where} has {cite(key)} and no 'answers', so it would count as unanswerable. "
                'Write its answers as "answers": [{"text": ..., "answer_start": ...}], or remove that key.'
            )
    return []


def _field(holder: Any, key: str, kind: type, where: str) -> Any:
    value = holder.get(key) if isinstance(holder, dict) else None
    if kind is int and (whole := re.fullmatch(r"(-?\d{1,9})(\.0)?", str(value))):  # Exports also write "3" and 3.0.
        return int(whole[1])
    if type(value) is not kind:
        found = cite(value) if isinstance(holder, dict) and key in holder else "nothing"
        raise HfpadError(f"{where} needs {key!r} of type {kind.__name__} to be SQuAD format, and has {found}.")
    return value
