"""JSON text to values. Python's `json` parses, because Arrow's reader turns text that looks like a date into one."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

from hfpad.errors import HfpadError, cite
from hfpad.files.data_file import File


def parse_json(file: File, text: str, line: int = 1) -> Any:
    """The value of a text that starts on this line of the file."""
    try:
        return _DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        raise HfpadError(
            f"{file}, line {line + error.lineno - 1}, cannot be read as JSON: {error.msg.removesuffix(' at')} at "
            f"character {error.colno}, near {cite(text[max(error.pos - 20, 0) : error.pos + 20].strip())}. Mend it."
        ) from None
    except (ValueError, RecursionError) as error:
        cause = "it is nested hundreds of levels deep" if isinstance(error, RecursionError) else error
        raise HfpadError(f"{file}, from line {line} on, cannot be read as JSON: {cause}. Mend it.") from None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {cite(key)} twice")
    return content


# pandas writes a missing value as NaN, in a column of text too.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_unique_keys, parse_constant=lambda word: None if word == "NaN" else float(word)
)
