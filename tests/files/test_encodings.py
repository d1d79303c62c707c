"""Text in an old encoding is read as it was written, with a warning."""

import json

import pytest

from tests.files.support import in_a_scratch_folder, read, refusal, save  # noqa: F401

LINES = {
    "cp1251": ["Моя карта ещё не пришла.", "Как отменить перевод?", "Спасибо за быстрый ответ."],
    "cp1253": ["Η κάρτα μου δεν έφτασε ακόμα.", "Πώς ακυρώνω τη μεταφορά;", "Ευχαριστώ για την απάντηση."],
    "cp1254": ["Kartım hâlâ gelmedi, ne yapmalıyım?", "Şifremi nasıl değiştiririm?", "Yanıtınız için teşekkürler."],
    "cp1256": ["لم تصل بطاقتي حتى الآن.", "كيف ألغي التحويل؟", "شكرا على الرد السريع."],
    "cp874": ["บัตรของฉันยังมาไม่ถึง", "จะยกเลิกการโอนเงินได้อย่างไร", "ขอบคุณสำหรับคำตอบ"],
    "gb18030": ["我的卡还没有到。", "怎么取消这笔转账？", "谢谢你的回复。"],
    "cp1252": ["Ma carte n’est pas encore arrivée.", "Où est passé mon chèque ?", "Merci, c’était très rapide."],
}


@pytest.mark.parametrize("encoding", LINES)
@pytest.mark.parametrize("number", [1, 2, 3, 30])
def test_a_few_short_lines(encoding, number):
    lines = (LINES[encoding] * 10)[:number]
    rows, warning = read(save("a.txt", "\n".join(lines).encode(encoding)))
    assert [row["text"] for row in rows] == lines
    assert "is not UTF-8, and was read as" in warning


@pytest.mark.parametrize("text", ["The café is shut.", "très négatif", "A £5 fee", "Zürich"])
def test_one_accent_is_western(text):
    assert read(save("a.txt", text.encode("cp1252")))[0] == [{"text": text}]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_first_accent_after_a_megabyte(encoding):
    rows, warning = read(save("a.txt", (f"{'plain ' * 50}\n" * 4000 + "Grüße aus Köln").encode(encoding)))
    assert rows[-1] == {"text": "Grüße aus Köln"}
    assert warning == "" if encoding == "utf-8" else "line 4001 has 'Grüße aus Köln'" in warning


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("start", ["BMW", "ID3", "%PDF-", "\x1b$B", "~{ab~}", "+AGE-", '<meta charset="koi8-r">'])
def test_text_that_begins_like_something_else(start, encoding):
    assert read(save("a.txt", f"{start} plain".encode(encoding))) == ([{"text": f"{start} plain"}], "")
    if encoding == "utf-8" or start.isalnum():
        assert read(save("a.txt", f"{start} für Köln".encode(encoding)))[0] == [{"text": f"{start} für Köln"}]


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("Köln\n".encode() * 50_000 + b"K\xf6ln", 50_001),
        (b"K\xf6ln\n" * 50_000 + "Köln".encode(), 1),
        ("Grüße aus K".encode() + b"\xf6ln", 1),
    ],
    ids=["late", "early", "in one line"],
)
def test_two_encodings_in_one_file_are_refused(content, line):
    assert f"line {line}, is not utf-8" in refusal(save("a.txt", content)).lower()


@pytest.mark.parametrize(("saved", "given"), [("utf-16-be", "utf-16"), ("utf-16", "cp1252"), ("cp850", "cp850")])
def test_a_given_encoding_yields_only_to_a_byte_order_mark(saved, given):
    assert read(save("a.txt", "Grüße aus Köln".encode(saved)), encoding=given) == ([{"text": "Grüße aus Köln"}], "")


def test_bytes_that_are_not_text():
    assert "encoding=" in refusal(save("a.txt", b"text" + bytes(200)))


def test_a_foreign_line_among_english_ones():
    lines = ["How can I change the address on my account?"] * 60 + LINES["cp1253"][:1]
    assert [row["text"] for row in read(save("a.txt", "\r".join(lines).encode("cp1253")))[0]] == lines


def test_a_backslash_in_japanese_json_is_no_yen_sign():
    rows = [{"text": 'ちょうど２つの引数が必要です; "x"'}]
    assert read(save("a.json", json.dumps(rows, ensure_ascii=False).encode("cp932")))[0] == rows
