"""Text in an old encoding is read as it was written, with a warning."""

import json

import chardet
import pytest

from hfpad import HfpadError, Policy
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


@pytest.mark.parametrize("text", ["The café is shut.", "très négatif", "Zürich"])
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


@pytest.mark.parametrize(
    ("lines", "encoding"),
    [
        (["How can I change the address on my account?"] * 60 + LINES["cp1253"][:1], "cp1253"),
        (["A £5 fee"], "cp1252"),
        (["It’s a “café”"], "cp1252"),
    ],
)
def test_with_too_little_to_go_by_the_encoding_is_asked_for(lines, encoding):
    message = refusal(save("a.txt", "\r".join(lines).encode(encoding)))
    assert f"line {len(lines)} has" in message
    assert "Pass encoding=" in message
    assert read("a.txt", encoding=encoding)[0] == [{"text": line} for line in lines]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Grüße aus Köln, für die schönen Bücher können wir natürlich später zurückkommen.", "cp850"),
        ("Grüße aus Köln, für die schönen Bücher können wir natürlich später zurückkommen.", "mac-roman"),
        ("カードがまだ届いていません。", "iso2022_jp"),
    ],
)
def test_dos_mac_and_mail(text, encoding):
    assert read(save("a.txt", text.encode(encoding)))[0] == [{"text": text}]


def test_chardet_is_called_once_on_the_bytes_as_they_are(monkeypatch):
    seen, detect = [], chardet.detect
    monkeypatch.setattr(chardet, "detect", lambda content, **rest: seen.append(content) or detect(content, **rest))
    content = "\n".join(["text", "plain", *LINES["cp1251"]])
    read(save("a.csv", content.encode("cp1251")))
    read(save("b.csv", content))
    read("a.csv", encoding="cp1251")
    assert seen == [content.encode("cp1251")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32-le"])
def test_json_and_yaml_tell_their_own_encoding(encoding, monkeypatch):
    monkeypatch.delattr(chardet, "detect")
    assert read(save("a.json", '[{"text": "Köln"}]'.encode(encoding))) == ([{"text": "Köln"}], "")
    assert Policy.from_file(save("a.yaml", "# Köln\nmax_length: 8".encode(encoding))) == Policy(8)


def test_yaml_in_an_old_encoding_is_refused():
    with pytest.raises(HfpadError, match=r"line 2 is not utf-8\. Save it as UTF-8"):
        Policy.from_file(save("a.yaml", "max_length: 8\n# Köln".encode("cp1252")))


def test_a_backslash_in_japanese_is_no_yen_sign():
    text = "ちょうど２つの引数が必要です; C:\\x"
    assert read(save("a.txt", text.encode("cp932")))[0] == [{"text": text}]


def test_json_in_an_old_encoding_needs_its_name():
    rows = [{"text": 'ちょうど２つの引数が必要です; "x"'}]
    assert "encoding=" in refusal(save("a.json", json.dumps(rows, ensure_ascii=False).encode("cp932")))
    assert read("a.json", encoding="cp932") == (rows, "")
