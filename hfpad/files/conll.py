"""CoNLL and IOB files: a token on each line with its tags, and a blank line after each sentence."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

import pyarrow as pa

from hfpad.errors import HfpadError, cite, count
from hfpad.files.data_file import EMPTY, Contents, File, in_blocks
from hfpad.files.plain_text import Text

_SAMPLE_LINES = 1000
_CONLL_U = ["tokens", "lemmas", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]  # after the word's number
_CONLL_2003 = ["tokens", "pos_tags", "chunk_tags", "ner_tags"]
_IOB_TAG = re.compile(r"O|[BIESLUM][-_]\S+|[BI]")
_WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")  # CoNLL-U has 3-4 for a multiword token, and 5.1 for an empty node.
_METADATA = re.compile(r"#\s*(\w[\w.]* =|newdoc|newpar)")


def read_conll(file: File) -> Contents:
    """A row for each sentence, and a column of lists for each field."""
    text = Text(file)
    sample = _sample(text.lines(), _SAMPLE_LINES)
    sample = sample or [fields for fields in map(_fields, text.lines()) if fields and _IOB_TAG.fullmatch(fields[-1])]
    if not sample:
        return EMPTY
    names = _column_names(file, sample)
    schema = pa.schema(dict.fromkeys(names.values(), pa.list_(pa.string())))

    def table(sentences: list[list[list[str]]]) -> pa.Table:
        return pa.table([[[word[place] for word in words] for words in sentences] for place in names], schema=schema)

    blocks = in_blocks(_sentences(file, text, sample), lambda words: sum(map(len, chain(*words))))
    return Contents(schema, map(table, blocks))


def note_if_conll(file: File, text: Text) -> None:
    """Point out a file that is being read as text or as a table, but looks like CoNLL."""
    sample = _sample((line[:500] for line in text.lines()), 50)
    if file.options.format or len(sample) < 2 or len({len(word) for word in sample}) > 1 or len(sample[0]) < 2:
        return
    if _is_conll_u(sample) or (_iob_columns(sample) and not any(" " in field for word in sample for field in word)):
        file.notes.append(f'{file} looks like CoNLL. For a row a sentence, pass format="conll" (--format conll).')


def _fields(line: str) -> list[str]:
    """Split at tabs if there are any, as a token may then hold a space. A blank line or -DOCSTART- has no fields."""
    line = line.rstrip(" \t\r\n")
    fields = [field.strip(" ") or field for field in line.split("\t" if "\t" in line else " ") if field]
    return fields if line.strip() and fields[0] != "-DOCSTART-" else []


def _sample(lines: Iterable[str], size: int) -> list[list[str]]:
    """The fields of the first lines that are certain to be words. A line that begins with # may be a comment."""
    return list(islice(filter(None, (_fields(line) for line in lines if not line.startswith("#"))), size))


def _is_numbered(sample: Sequence[list[str]]) -> bool:
    return len(sample[0]) > 2 and all(_WORD_NUMBER.fullmatch(word[0]) for word in sample)


def _is_conll_u(sample: Sequence[list[str]]) -> bool:
    return len(sample[0]) > len(_CONLL_U) and _is_numbered(sample)


def _iob_columns(sample: Sequence[list[str]]) -> list[int]:
    columns = enumerate(zip(*(word for word in sample if len(word) == len(sample[0])), strict=True))
    return [place for place, tags in columns if sum(bool(_IOB_TAG.fullmatch(tag)) for tag in tags) > len(tags) / 2]


def _column_names(file: File, sample: Sequence[list[str]]) -> dict[int, str]:
    """The name of each field that is kept, by its position: all but the word's number."""
    places, iob = range(_is_numbered(sample), len(sample[0])), _iob_columns(sample)
    names = {place: f"column_{place + 1}" for place in places}
    if _is_conll_u(sample):
        return names | dict(enumerate(_CONLL_U, 1)) | {place: "ner_tags" for place in iob[-1:] if place > 9}
    if places == range(4) and iob == [2, 3]:
        return dict(enumerate(_CONLL_2003))
    if len(places) == 1:
        return {0: "tokens"}
    # After a word's number, the main tags come first (GermEval, Universal NER). Elsewhere they come last.
    tags = (iob[0] if places.start else iob[-1]) if iob else places[-1]
    if len(places) > 2 and len(iob) != 1:
        file.notes.append(f"In {file}, field {tags + 1} of {len(sample[0])} was taken as ner_tags.")
    return names | {next(place for place in places if place != tags): "tokens", tags: "ner_tags"}


def _sentences(file: File, text: Text, sample: Sequence[list[str]]) -> Iterator[list[list[str]]]:
    width, is_numbered, iob = len(sample[0]), _is_numbered(sample), _iob_columns(sample)

    def is_comment(line: str, fields: list[str]) -> bool:
        """`# O` and `#metoo B-TAG` are words, since they have a word's fields."""
        if is_numbered or len(fields) != width:
            return True
        return not _IOB_TAG.fullmatch(fields[iob[-1]]) if iob else bool(_METADATA.match(line))

    words: list[list[str]] = []
    size = 0
    for number, line in enumerate(text.lines(), 1):
        fields = _fields(line)
        if not fields:
            if words:
                yield words
            words, size = [], 0
        elif line.startswith("#") and not words and is_comment(line, fields):
            continue
        elif len(fields) != width:
            raise HfpadError(
                f"{file}, line {number}, has {count(len(fields), 'field')}, and the first word has {width}: "
                f"{cite(fields)}. Give every word the same fields, with tabs between them if one holds a space."
            )
        elif not (is_numbered and fields[0].strip("0123456789") in ("-", ".")):
            words.append(fields)
            size += len(line)
            if size > file.options.max_record_chars:
                raise file.options.too_long(f"{file}, line {number}, is in a sentence that")
    if words:
        yield words
