"""tag reads the pieces that training labelled, in any scheme."""

import json
import unicodedata

import datasets
import pytest
import torch
import transformers

import hfpad
from hfpad import HfpadError, Policy, Windows, tasks
from hfpad.encoding.words import Words
from hfpad.inference.tagging import WINDOW
from hfpad.tasks.tag_schemes import Scheme
from hfpad.tasks.word_rule import WordRule
from tests.support import data_file, stock, tiny, tok

SENTENCES = [
    "anne-marie/B-P met/O o'brien/B-P in/O st./B-L ,/O then/O paris/B-L ./O",
    "o'brien/B-P 's/O home/O is/O st./B-L louis/I-L ./O",
]


def trained(sentences, folder, name="bert", *, saved_rule=None, is_foreign=False, **options):
    """A tiny tagger that knows these sentences by heart, as it is after saving and loading."""
    pairs = [[word.split("/") for word in sentence.split()] for sentence in sentences]
    rows = [{"tokens": [word for word, _ in each], "ner_tags": [tag for _, tag in each]} for each in pairs]
    tokenizer = tok(name)
    prepared = tokenizer.prepare(datasets.Dataset.from_list(rows), tasks.TokenClassification(**options))
    settings = {"num_labels": len(hfpad.Record.of(prepared).label_names), "vocab_size": len(stock(name))}
    model, _ = tiny("bert", "ForTokenClassification", initializer_range=0.02, **settings)
    if saved_rule:
        model.config.hfpad_words = saved_rule
    if is_foreign:
        model.config.id2label = dict(enumerate(hfpad.Record.of(prepared).label_names))
        prepared = datasets.Dataset.from_dict({name: prepared[name][:] for name in ("input_ids", "labels")})
    arguments = transformers.TrainingArguments(folder, max_steps=40, learning_rate=0.02, use_cpu=True)
    hfpad.Trainer(model, arguments, train_dataset=prepared, processing_class=tokenizer).train()
    model.save_pretrained(folder)
    return transformers.AutoModelForTokenClassification.from_pretrained(folder), tokenizer


def words(*arguments, **options):
    return [entity["word"] for entity in hfpad.tag(*arguments, **options)]


@pytest.mark.parametrize(("name", "all_pieces"), [("bert", False), ("roberta", False), ("bert", True)])
def test_words_come_back_as_they_were_trained(name, all_pieces, tmp_path):
    tagger = trained(SENTENCES, tmp_path, name, all_pieces=all_pieces)
    assert tagger[0].config.hfpad_words["all_pieces"] is all_pieces
    expected = ["anne-marie", "o'brien", "st.", "paris"]
    assert words(*tagger, "anne-marie met o'brien in st. , then paris .") == expected
    if not all_pieces:
        assert words(*tagger, "anne-marie met\no'brien in st., then paris.") == expected
        assert words(*tagger, "o'brien's home is st. louis.") == ["o'brien", "st. louis"]
        assert hfpad.tag(*tagger, ["", " "]) == [[], []]


def scripted(labels, tags):
    """A model that gives each token the tag that `tags` has for it, or "O"; and the shapes of its inputs."""
    model, tokenizer = tiny("bert", "ForTokenClassification", id2label=dict(enumerate(labels)))
    shapes = []

    def overwrite(module, args, kwargs, output):
        shapes.append(tuple(kwargs["input_ids"].shape))
        rows = map(stock("bert").convert_ids_to_tokens, kwargs["input_ids"].tolist())
        chosen = [[labels.index(tags.get(token, "O")) for token in row] for row in rows]
        output.logits = torch.eye(len(labels))[torch.tensor(chosen)] * 20
        return output

    model.register_forward_hook(overwrite, with_kwargs=True)
    return (model, tokenizer), shapes


def test_the_keyword_speaks_for_other_models():
    tagger, _ = scripted(["O", "B-X"], {"anne": "B-X", "token": "B-X", "st": "B-X"})
    text = "Anne-Marie's tokenization, St. Louis"
    assert words(*tagger, text) == ["Anne", "tokenization", "St"]
    assert words(*tagger, text, all_pieces=False) == ["Anne-Marie", "tokenization", "St."]
    assert words(*tagger, text, all_pieces=True) == ["Anne", "token", "St"]


def test_korean_particles_are_not_swallowed():
    text, pieces = "박민수가 부산에", stock("bert").tokenize("박민수")  # Here each syllable is two or three pieces.
    tagger, _ = scripted(["O", "S-X"], dict.fromkeys(pieces, "S-X"))
    assert words(*tagger, text) == words(*tagger, text, all_pieces=True) == ["박민수", "부산"]
    assert words(*tagger, text, all_pieces=False) == ["박민수가", "부산에"]


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_an_answer_is_not_widened_over_a_korean_particle(form):
    name, particle = (unicodedata.normalize(form, part) for part in ("박민수", "가"))
    assert Words(name + particle).widened(0, len(name) - (form == "NFD")) == (0, len(name))


def test_first_pieces_cannot_be_found_in_a_text_without_spaces(recwarn):
    tagger, _ = scripted(["O", "B-X"], {"北": "B-X"})
    assert words(*tagger, "大学 北京", all_pieces=False) == ["北京"]
    assert not recwarn.list
    assert words(*tagger, "we flew to 北京 today", all_pieces=False) == ["北京"]
    for text in ("我在北京", "he said: 我今天在北京工作, and left for good"):
        with pytest.raises(HfpadError, match=r"Row 1 .* no spaces.*train with all_pieces=True"):
            hfpad.tag(*tagger, ["a", text], all_pieces=False)


PRIVATE = ["qzx+/B-D patient/O o.j./B-P met/O zoë!/B-P ./O", "o.j./B-P is/O qzx+/B-D ./O"]
OLD_RULE = {"all_pieces": False, "joiners": "-", "kept_whole": ["o.j.", "qzx+", "usw."], "joins_syllables": False}


@pytest.mark.parametrize("options", [{}, {"saved_rule": OLD_RULE}, {"saved_rule": OLD_RULE, "is_foreign": True}])
def test_no_training_text_is_saved(tmp_path, options):
    tagger = trained(PRIVATE, tmp_path, **options)
    vocabulary = ("tokenizer.json", "vocab.txt")
    files = [file for file in tmp_path.rglob("*.*") if file.name not in vocabulary and file.stat().st_size < 1e6]
    assert {"config.json", "trainer_state.json", "training_args.bin"} <= {file.name for file in files}
    assert not [file for file in files for word in (b"qzx", b"o.j", b"usw.", b"patient") if word in file.read_bytes()]
    assert words(*tagger, "o.j. is qzx+.") == ["o.j.", "qzx+"]


def test_a_rule_does_not_depend_on_the_letters_of_its_words():
    assert WordRule.learn([["hiv+", "o.j.", "left"]]) == WordRule.learn([["flu+", "a.b.", "came"]])


def test_another_head_that_is_trained_from_an_old_tagger_drops_its_words(tmp_path):
    model, tokenizer = tiny("bert", "ForSequenceClassification")
    model.config.hfpad_words = OLD_RULE
    rows = datasets.Dataset.from_dict({"input_ids": [[101, 102]], "labels": [0]})
    hfpad.Trainer(model, transformers.TrainingArguments(tmp_path), train_dataset=rows, processing_class=tokenizer)
    assert "qzx" not in model.config.to_json_string()


def test_a_checkpoint_of_release_0_2_tags_as_it_did():
    (model, tokenizer), _ = scripted(["O", "B-X"], dict.fromkeys(["o", "q", "us", "hiv", "anne"], "B-X"))
    model.config.hfpad_words = OLD_RULE
    found = words(model, tokenizer, "O.J. is qzx+, usw. but hiv+ Anne-Marie's.")
    assert found == ["O.J.", "qzx+", "usw.", "hiv", "Anne-Marie"]


def test_the_rule_of_a_real_training_set_splits_its_text_alike():
    with data_file("uner_ewt_dev.jsonl").open(encoding="utf-8") as file:
        rule = WordRule.learn([json.loads(line)["tokens"] for line in file])
    text = "Mr. Bush's London-based U.S. firm (est. 1,000) paid."
    expected = "Mr. Bush 's London - based U.S. firm ( est . 1,000 ) paid ."
    assert [text[start:stop] for start, stop in rule.split(text)] == expected.split()


@pytest.mark.parametrize(
    "tags",
    [
        "B-X M-X E-X S-X B-X E-X",
        "B-X I-X L-X U-X B-X L-X",
        "B-X M-X E-X W-X B-X E-X",
        "B-X I-X I-X B-X B-X I-X",
        "b-X i-X i-X b-X b-X i-X",
        "B_X I_X I_X B_X B_X I_X",
        "X-B X-I X-I X-B X-B X-I",
        "B I I B B I",
        "I-X I-X I-X B-X I-Y I-Y",
        "person-actor person-actor person-actor person-other place-other place-other",
    ],
)
def test_schemes(tags):
    tagger, _ = scripted(["O", *sorted(set(tags.split()))], dict(zip("abcdef", tags.split(), strict=True)))
    assert words(*tagger, "a b c d e f g") == ["a b c", "d", "e f"]


@pytest.mark.parametrize("labels", [["B-X", "Q-X"], ["BEGIN-X", "INSIDE-X", "BEGIN-Y", "INSIDE-Y"]])
def test_an_unknown_scheme_is_refused(labels):
    with pytest.raises(HfpadError, match=f"'{labels[1]}'.* no scheme that hfpad knows"):
        hfpad.tag(*scripted(["O", *labels], {})[0], "a")


def test_only_a_text_that_does_not_fit_gets_short_windows():
    (model, tokenizer), shapes = scripted(["O", "B-X"], {"b": "B-X"})
    for length, policy, width in [(255, Policy(), 512), (256, Policy(), WINDOW), (256, Policy(windows=Windows()), 512)]:
        shapes.clear()
        assert words(model, tokenizer.with_policy(policy), "a b " * length) == ["b"] * length
        assert max(columns for _, columns in shapes) == width


@pytest.mark.parametrize("names", [["O", "PERSON", "E-MAIL", "ZIP-CODE"], ["O", "SHOE", "T-SHIRT"]])
def test_a_plain_name_that_looks_marked_stays_whole(names):
    assert Scheme.of(names).kinds.tolist() == names
