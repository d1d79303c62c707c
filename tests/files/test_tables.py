"""CSV, TSV, xlsx and text, as people save them, give the clean file's rows or a message that names the line."""

import csv
import datetime
import gzip
import io
import re

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hfpad import HfpadError, HfpadWarning, read_dataset
from hfpad.files.plain_text import read_text
from tests.files.support import in_a_scratch_folder, read, refusal, save  # noqa: F401

HEADER = ["text", "label"]
CELLS = [
    ["Die Überweisung kostet 5 € – warum?", "007"],
    ['She said "no", twice; then\nleft', "NA"],
    ["null", "1.50"],
    ["2024-01-31", ""],
]
ROWS = [dict(zip(HEADER, cells, strict=True)) for cells in CELLS]


def table(rows=(HEADER, *CELLS), delimiter=",", **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save("book.xlsx")
    return "book.xlsx"


SAME = {
    "clean.csv": table(),
    "tabs.tsv": table(delimiter="\t"),
    "tabs.csv": table(delimiter="\t"),
    "semicolons.csv": table(delimiter=";"),
    "declared.csv": "sep=:\n" + table(delimiter=":"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "mark.csv": table().encode("utf-8-sig"),
    "wide.csv": table().encode("utf-16"),
    "wider.csv": table().encode("utf-32"),
    "windows.csv": table().replace("\n", "\r\n"),
    "mac.csv": table().replace("\n", "\r"),
    "unended.csv": table().rstrip(),
    "blanks.csv": table([[], HEADER, ["", ""], *CELLS[:2], [" "], *CELLS[2:], []]),
    "header.csv": table([[" Text\0", "LABEL\xa0"], *CELLS]),
    "spare column.csv": table([[*cells, ""] for cells in (HEADER, *CELLS)]),
    "name.CSV ": table(),
    "packed.csv.GZ": gzip.compress(table().encode("utf-16")),
    "packed.csv": gzip.compress(table().encode()),
}


@pytest.mark.parametrize("name", SAME)
def test_saved_forms_give_the_clean_rows(name):
    assert read(save(name, SAME[name])) == (ROWS, "")


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (table().encode("cp1252"), r"read as cp1252: line 2 has .*Überweisung.*encoding="),
        (table().encode("utf-16-le"), r"no byte-order mark.*encoding="),
        (table([["Tickets"], ["Exported:", "today"], [], HEADER, *CELLS]), r"line 4, .* 2 title rows.*header_line="),
        (table([["Tickets, May", ""], HEADER, *CELLS], ";"), r"line 2, .* 1 title row"),
        ("".join("\ufeff" + table([HEADER, cells]) for cells in CELLS), r"line 3, repeats the header: 3 such rows"),
    ],
)
def test_a_guess_is_told_also_from_the_cache(content, note):
    rows, warning = read(save("a.csv", content))
    assert rows == ROWS
    assert re.search(note, warning)
    assert read("a.csv") == (rows, warning)


def test_options_take_the_place_of_guesses():
    save("a.txt", table([["Tickets", "May"], HEADER, *CELLS], "\t").encode("cp1252"))
    assert read("a.txt", encoding="cp1252", delimiter="tab", header_line=2) == (ROWS, "")


def test_a_table_with_no_header():
    save("a.csv", table(CELLS))
    assert "looks like data" in read("a.csv")[1]
    assert read("a.csv", header_line=0) == ([{"column_1": text, "column_2": label} for text, label in CELLS], "")


def test_a_row_of_totals_is_kept_and_pointed_out():
    rows, warning = read(save("a.csv", table() + "Total,4\n"))
    assert len(rows) == 5
    assert "line 7, looks like a row of totals" in warning


def test_a_tsv_file_without_quoting_keeps_its_quotes():
    rows, warning = read(save("a.tsv", 'text\tlabel\n"Open\ta\nplain\tb\nshut"\tc\n'))
    assert [row["text"] for row in rows] == ['"Open', "plain", 'shut"']
    assert "kept as text" in warning


def test_one_column_keeps_its_semicolons():
    assert read(save("a.csv", "text\nstop; go\nyes; no\n")) == ([{"text": "stop; go"}, {"text": "yes; no"}], "")


def test_a_header_above_an_empty_column_is_no_title():
    assert read(save("a.csv", "body,mood\nhi,\nreview,\n")) == (
        [{"body": word, "mood": ""} for word in ("hi", "review")],
        "",
    )


def test_a_cell_longer_than_the_default_of_csv():
    assert read(save("a.csv", f"text,label\n{'a' * 200_000},b\n"))[0] == [{"text": "a" * 200_000, "label": "b"}]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("text,label\na,b\nc, d,e\n", {}, r"line 3, has 3 cells, and the header on line 1 has 2.*double quotes"),
        ('text,label\n"a\nb",c\nd\n', {}, r"line 4, has 1 cell"),
        ("text\nyes\nwell, no\n", {}, r"line 3, has 2 cells"),
        ('text,label\na,b\n"c,d\ne,f\n', {}, r"line 3, starts a row whose double quotes"),
        ('text,label\n"Hi" she said,b\n', {}, r"line 2, starts a row whose double quotes"),
        ("text,text\na,b\n", {}, r"line 1, names two columns 'text'"),
        ("text,\n" + "a,\n" * 200 + "b,c\n", {}, r"line 202, has 'c' in column 2, which has no name"),
        ("text\nKöln\n".encode() + "Köln\n".encode("cp1252"), {}, r"line 3, is not UTF-8, though other text"),
        ("text\na\nKöln\n".encode("cp1252"), {"encoding": "utf-8"}, r"line 3, is not utf-8.*encoding="),
        ("text\nab".encode("utf-16")[:-1], {}, r"line 2, is not utf-16"),
        (gzip.compress(table().encode())[:-9], {}, r"damaged or incomplete gzip"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", {}, r"old or password-protected"),
        (b"PK\x03\x04 cut short", {}, r"as an xlsx workbook"),
        ("text,label\n", {}, r"no rows, only the header"),
        ("", {}, r"is empty"),
        (table(), {"header_line": 99}, r"line 99, is blank or past the end"),
        (table(), {"header_line": -1}, r"header_line.* at least 0"),
        (table(), {"delimiter": ";;"}, r"delimiter.* one character"),
        (table(), {"encoding": "rot13"}, r"encoding.* not 'rot13'"),
        (f"text\na\n{'b' * 21}\n", {"max_record_chars": 20}, r"line 3, is longer than 20 .*max_record_chars="),
        ('text\n"a\n' + "b\n" * 20, {"max_record_chars": 20}, r"line 2, opens a double quote.*max_record_chars="),
    ],
)
def test_refusals_name_the_cause(content, options, message):
    assert re.search(message, refusal(save("a.csv", content), **options))


CELL = st.text(
    st.sampled_from(",;\t|\"'\n 0") | st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff")
)


@given(
    st.lists(st.tuples(CELL.filter(str.strip), st.sampled_from(["007", "NA", "a b", ""])), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_any_text_survives(cells, delimiter, encoding, line_end):
    save("a.csv", table([HEADER, *cells], delimiter).replace("\n", line_end).encode(encoding))
    assert read("a.csv")[0] == [{"text": text, "label": label} for text, label in cells]


def test_a_workbook_gives_the_same_rows():
    rows, warning = read(
        workbook(Empty=[], Data=[["Tickets"], [], [None, "Text ", "Label"], *([None, *c] for c in CELLS)])
    )
    assert rows == ROWS
    assert "sheet 'Data', row 3, was taken as the header" in warning


def test_cells_are_read_as_typed():
    values = [7, 0.1 + 0.2, True, datetime.datetime(2024, 1, 31), "a_x000D_\nb", "_xD83D__xDE00_", 7]
    book = openpyxl.load_workbook(workbook(Data=[["text"], *([value] for value in values)]))
    book.active["A8"].number_format = "000"
    book.save("book.xlsx")
    assert [row["text"] for row in read("book.xlsx")[0]] == ["7", "0.3", "TRUE", "2024-01-31", "a\nb", "😀", "007"]


def test_sheets():
    rows, warning = read(workbook(Notes=[["Read me first"]], May=[HEADER, *CELLS]))
    assert rows == ROWS
    assert "sheet 'May' was read, and not 'Notes'" in warning
    workbook(May=[HEADER, *CELLS], June=[HEADER, CELLS[0]])
    assert re.search(r"several sheets.*sheet=.*'May', 'June'", refusal("book.xlsx"))
    assert read("book.xlsx", sheet="june ") == (ROWS[:1], "")
    assert "Did you mean 'June'?" in refusal("book.xlsx", sheet="Juni")


def test_a_formula_without_a_result_is_refused():
    assert "no saved result in cell B2" in refusal(workbook(Data=[HEADER, ["a", "=1+1"]]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_plain_text(encoding):
    save("a.txt", 'NA\r\n\r\n  "Köln", 007\rone\u2028line'.encode(encoding))
    assert read("a.txt") == ([{"text": "NA"}, {"text": '  "Köln", 007'}, {"text": "one\u2028line"}], "")
    assert read_text("a.txt") == 'NA\n\n  "Köln", 007\none\u2028line'


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("It’s a “café”, and they won’t take my card.", "cp1252"),
        ("Моя карта до сих пор не пришла, и я не знаю, что мне теперь делать с этим переводом.", "cp1251"),
        ("カードがまだ届いていません。どうすればよいですか。振込の手数料についても教えてください。", "cp932"),
    ],
)
def test_older_encodings(text, encoding):
    with pytest.warns(HfpadWarning, match=f"read as {encoding}"):
        assert read_text(save("a.md", text.encode(encoding))) == text


def test_a_missing_text_file():
    with pytest.raises(HfpadError, match=r"Cannot read a\.md"):
        read_text("a.md")


@pytest.mark.parametrize(
    "content",
    [
        "Great phone,pos\nAwful,neg\nMeh,neutral\n",
        "Awful,neg\nGreat phone,pos\nMeh,neutral\n",
        "这部手机很好用\n电池太差了\n还可以吧\n",
        "很好。\n电池太差了，用了两天就坏了。\n屏幕还可以，就是有点重。\n",
    ],
)
def test_a_first_row_like_the_others_may_be_no_header(content):
    assert "header_line=0" in read(save("a.csv", content))[1]
    assert len(read("a.csv", header_line=0)[0]) == 3


@pytest.mark.parametrize(
    "content",
    [
        "Bewertung,Sterne\nGut,5\nSchlecht,1\n",
        "评论\n这部手机很好用\n电池用了两天就坏了\n",
        "utterance,intent\n" + "hi,greet\nbye,leave\n" * 3,
    ],
)
def test_a_header_that_stands_out_is_not_doubted(content):
    assert read(save("a.csv", content))[1] == ""


def saved_as(kind, rows):
    if kind == "csv":
        return save("a.csv", table(rows))
    return workbook(Data=[[str(cell).replace("\r", "_x000D_") for cell in row] for row in rows])


@pytest.mark.parametrize("kind", ["csv", "xlsx"])
def test_a_cell_beside_offsets_stays_as_it_is(kind):
    [row], _ = read(saved_as(kind, [["context", "answer_start"], ["Hi.\r\nOslo", 5]]))
    assert row["context"][int(row["answer_start"]) :] == "Oslo"
    rows, warning = read(saved_as(kind, [["text", "where"], ["Hi.\r\nOslo", 5]]))
    assert rows == [{"text": "Hi.\nOslo", "where": "5"}]
    assert r"2, has a cell whose \r\n became \n (1 such row), so character offsets" in warning


PARCELS = [["text", "weight", "price"], ["A box of books", "4.5", "12"], ["Two lamps", "2", "30"], ["Tea", "NA", "3"]]
PARCEL_ROWS = [dict(zip(PARCELS[0], cells, strict=True)) for cells in PARCELS[1:]]


@pytest.mark.parametrize("kind", ["csv", "xlsx"])
@pytest.mark.parametrize("units", [["", "kg", "€"], ["(free text)", "(kg)", "[EUR]"], ["-", "1/s", "-"], ["", "", "-"]])
def test_a_row_of_units_is_skipped_and_named(kind, units):
    source = saved_as(kind, [PARCELS[0], units, *PARCELS[1:]])
    rows, warning = read(source)
    assert rows == PARCEL_ROWS
    assert " 2, is a row of units, and was skipped" in warning
    assert len(read(source, header_line=1)[0]) == 4


def test_a_row_of_types_is_named():
    rows, warning = read(saved_as("csv", [PARCELS[0], ["string", "float", "int"], *PARCELS[1:]]))
    assert rows[1:] == PARCEL_ROWS
    assert "line 2, was read as data, but ['float', 'int'] may be units" in warning


@pytest.mark.parametrize("first", [["[deleted]", "", ""], ["Soap", "n/a", "NaN"], ["Soap", "unknown", "3"]])
def test_an_odd_first_row_is_no_row_of_units(first):
    rows, warning = read(saved_as("csv", [PARCELS[0], first, *PARCELS[1:]]))
    assert (list(rows[0].values()), warning) == (first, "")


def test_a_last_row_that_sums_the_others_is_skipped():
    rows, warning = read(saved_as("csv", [*PARCELS, ["Total", "", "45"]]))
    assert rows == PARCEL_ROWS
    assert "line 5, sums the rows above it, and was skipped" in warning
    assert len(read("a.csv", header_line=1)[0]) == len(read(saved_as("csv", [*PARCELS, ["Total", "", "4"]]))[0]) == 4


def test_twenty_thousand_columns():
    pytest.importorskip("datasets", "5")  # That of 4.0 builds its features in quadratic time.
    names = [f"c{number}" for number in range(20_000)]
    data = read_dataset(save("a.csv", table([names, *(range(row, row + 20_000) for row in range(3))])))
    assert data.column_names == names
    assert data.data["c19999"].to_pylist() == ["19999", "20000", "20001"]


def test_a_format_overrules_the_extension():
    assert read(save("export.json", table()), format="csv") == (ROWS, "")
