"""Which column a user means."""

from __future__ import annotations

import re
import statistics
import unicodedata
from collections.abc import Sequence
from typing import Any

from hfpad.errors import HfpadError, cite, suggest

_SAMPLE_ROWS = 200
_NOT_TEXT = re.compile(r"(.*[ _.-])?(id|idx|index|uuid|url|label|class|category|tag|date|time|timestamp)s?")
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")  # Thai to Chinese


def name_key(name: str) -> str:
    """A name in lower case and without spaces, for comparing."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_column(dataset: Any, name: str) -> str:
    """The column of a dataset or an Arrow table that a name means, whatever its case and spaces."""
    columns = dataset.column_names
    matches = [name] if name in columns else [column for column in columns if name_key(column) == name_key(name)]
    if not matches:
        raise HfpadError(f"There is no column {cite(name)}. {suggest(name, columns)}")
    if len(matches) > 1:
        raise HfpadError(f"{cite(name)} could mean {' or '.join(map(cite, matches))}. Name one exactly.")
    return matches[0]


def text_column(dataset: Any) -> str:
    """The one obvious text column: the one called `text`, or else the only one that holds running text.

    Ids, labels, dates and numbers are not text, even when they are held as strings.
    """
    names = [name for name, feature in dataset.features.items() if "string" in str(getattr(feature, "dtype", ""))]
    found = [name for name in names if name_key(name) == "text"]
    if names and not found:
        rows = range(0, len(dataset), len(dataset) // _SAMPLE_ROWS + 1)
        sample = dataset.with_format(None, columns=names)[list(rows)]
        values = {name: [value[:1000] for value in sample[name] if value and value.strip()] for name in names}
        found = [name for name in names if not _NOT_TEXT.fullmatch(name.strip().lower()) and _is_text(values[name])]
        found = [name for name in found if _mean_words(values[name]) >= 2.5] or found
    if len(found) != 1:
        cause = f"{' and '.join(map(cite, found))} could each be it" if found else "none holds running text"
        raise HfpadError(f"No column is obviously the text: {cause}. Name one. {suggest('', dataset.column_names)}")
    return found[0]


def _is_text(values: Sequence[str]) -> bool:
    if sum(map(_has_words, values)) <= len(values) / 2:
        return False
    are_labels = len(set(values)) <= len(values) / 2 and _mean_words(values) < 4
    return not are_labels


def _has_words(value: str) -> bool:
    """Whether it has a word, and not only numbers, codes and addresses."""
    words = (word for word in value.split() if not re.search(r"[\d_/@]", word))
    return bool(_UNSPACED_SCRIPT.search(value)) or any(character.isalpha() for word in words for character in word)


def _mean_words(values: Sequence[str]) -> float:
    return statistics.fmean(len(value.split()) + len(_UNSPACED_SCRIPT.findall(value)) / 2 for value in values)
