"""CoNLL as corpora are published gives a row a sentence."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from hfpad.cli import app
from tests.files.support import in_a_scratch_folder, read, refusal, save  # noqa: F401
from tests.support import NAMES, data_file

PLAIN = "Maria B-PER\nsang O\n\n# O\n#1 B-MISC\n\n#metoo B-MISC\n# O\n"
ROWS = [
    {"tokens": ["Maria", "sang"], "ner_tags": ["B-PER", "O"]},
    {"tokens": ["#", "#1"], "ner_tags": ["O", "B-MISC"]},
    {"tokens": ["#metoo", "#"], "ner_tags": ["B-MISC", "O"]},
]
SAME = {
    **dict.fromkeys(["a.conll", "a.conllu", "a.iob", "a.iob2", "a.BIO"], PLAIN),
    "tabs.conll": PLAIN.replace(" ", "\t").replace("\n\n", "\n\t\n"),
    "aligned.conll": PLAIN.replace(" ", "   ").replace("\n", " \n").rstrip(),
    "windows.conll": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "documents.conll": "-DOCSTART- -X- -X- O\n\n" + PLAIN.replace("\n\n", "\n\n\n-DOCSTART- O\n"),
    "comments.conll": "# newdoc\n#begin document (a)\n" + PLAIN.replace("\n\n", "\n\n# sent_id = 2\n"),
}


@pytest.mark.parametrize("name", SAME)
def test_saved_forms_give_the_clean_rows(name):
    assert read(save(name, SAME[name])) == (ROWS, "")


def test_conll_2003():
    save("eng.train", "-DOCSTART- -X- -X- O\n\nOslo NNP B-NP B-LOC\nwon VBD B-VP O\n\n# # B-NP O\n")
    assert 'format="conll"' in refusal("eng.train")
    assert read("eng.train", format="conll") == (
        [
            {
                "tokens": ["Oslo", "won"],
                "pos_tags": ["NNP", "VBD"],
                "chunk_tags": ["B-NP", "B-VP"],
                "ner_tags": ["B-LOC", "O"],
            },
            {"tokens": ["#"], "pos_tags": ["#"], "chunk_tags": ["B-NP"], "ner_tags": ["O"]},
        ],
        "",
    )


def test_conll_u_gives_the_syntactic_words():
    words = [
        ("1-2", "zum", "_"),
        ("1", "zu", "ADP"),
        ("2", "dem", "DET"),
        ("2.1", "ging", "VERB"),
        ("3", "10 000", "NUM"),
        ("4", "#", "SYM"),
    ]
    lines = "".join(f"{number}\t{form}\t_\t{upos}\t_\t_\t0\troot\t_\t_\n" for number, form, upos in words)
    rows, warning = read(save("a.conllu", f"# sent_id = 1\n# text = zum 10 000 #\n{lines}\n" * 2))
    assert [(row["tokens"], row["upos"]) for row in rows] == [
        (["zu", "dem", "10 000", "#"], ["ADP", "DET", "NUM", "SYM"])
    ] * 2
    assert (rows[0]["deprel"], warning) == (["root"] * 4, "")


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("B-PER\tMaria\nO\tsang\n", ""),
        ("# id 7 domain=en\nMaria _ _ B-PER\nsang _ _ O\n", ""),
        ("# text = Maria sang\n1\tMaria\tB-PER\t-\t-\n2\tsang\tO\t-\t-\n", ""),
        ("#\tsource\t[2009]\n1\tMaria\tB-PER\tO\n2\tsang\tO\tO\n", "field 3 of 4 was taken as ner_tags"),
    ],
)
def test_other_layouts(content, note):
    [row], warning = read(save("a.conll", content))
    assert ROWS[0].items() <= row.items()
    assert note in warning if note else not warning


def test_tags_of_another_kind_or_none():
    assert read(save("a.conll", "# newdoc\n# SYM\nsang VERB\n"))[0] == [
        {"tokens": ["#", "sang"], "ner_tags": ["SYM", "VERB"]}
    ]
    assert read(save("a.conll", "I\nsang\n\nYes\n"))[0] == [{"tokens": ["I", "sang"]}, {"tokens": ["Yes"]}]


@pytest.mark.parametrize("name", ["a.txt", "a.tsv"])
def test_another_extension_is_pointed_out(name):
    assert 'format="conll"' in read(save(name, PLAIN.replace(" ", "\t")))[1]
    assert read(name, format="conll") == (ROWS, "")
    assert "CoNLL" not in read(name, format="text")[1]


def test_a_folder():
    save("data/train.conll", PLAIN)
    assert read("data") == (ROWS, "")
    save("data/train.txt", "Maria sang")
    assert read("data")[0] == [{"text": "Maria sang"}]
    assert re.search(r"format=.*'train.conll'", read("data")[1])
    assert read("data", format="conll")[0] == ROWS


def test_refusals_name_the_line():
    assert "line 3, has 3 fields, and the first word has 2" in refusal(save("a.conll", "a O\nb O\nNew York B-LOC\n"))
    assert "line 2, has 1 field" in refusal(save("a.conll", "a O\n#\n"))
    assert "line 3, is in a sentence that is longer than 9" in refusal(save("a.conll", "a O\n" * 9), max_record_chars=9)
    assert "Did you mean 'conll'?" in refusal("a.conll", format="connl")


TOKEN = st.text(st.sampled_from("#=\xa0-1O") | st.characters(exclude_categories=["C", "Z"]), min_size=1, max_size=4)
SENTENCE = st.lists(st.tuples(TOKEN, st.sampled_from(["O", "B-PER", "I-PER"])), min_size=1, max_size=4)


@given(st.lists(SENTENCE, min_size=1, max_size=3), st.sampled_from(" \t"))
def test_any_tokens_survive(sentences, separator):
    save("a.conll", "\n\n".join("\n".join(map(separator.join, words)) for words in sentences))
    assert [list(zip(row["tokens"], row["ner_tags"], strict=True)) for row in read("a.conll")[0]] == sentences


def test_real_sentences():
    lines = data_file("uner_ewt_dev.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [{key: json.loads(line)[key] for key in ROWS[0]} for line in lines]
    Path("a.iob").write_text("\n\n".join("\n".join(map("{} {}".format, *row.values())) for row in rows), "utf-8")
    assert read("a.iob") == (rows, "")


def test_the_command_line_takes_a_format():
    arguments = ["inspect", save("eng.train", PLAIN), "--format", "conll", "--tokenizer", NAMES["distilbert"]]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0
    assert "'tokens' and 'ner_tags' for the task token_classification" in result.stderr
