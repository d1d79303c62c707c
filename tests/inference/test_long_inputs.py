"""classify, embed, tag and generate."""

import pytest
import torch
import transformers

import hfpad
from hfpad import HfpadError, HfpadWarning, Padding, Policy, Windows
from tests.support import LONG, NAMES, SHORT, TEXTS, assert_close, either_side, stock, tiny, tok

LETTERS = "a b c d e f g h i j"
WINDOWED = Policy(8, windows=Windows(2))  # a-f and e-j


def run_alone(model, text, name="bert"):
    return model(stock(name)(text, return_tensors="pt")["input_ids"])[0][0].detach()


@pytest.mark.parametrize("merge", ["mean", "max"])
def test_classify_merges_windows_and_keeps_the_order(merge):
    model, tokenizer = tiny("bert", "ForSequenceClassification", WINDOWED, id2label=dict(enumerate("xyz")))
    windows = torch.stack([run_alone(model, text) for text in ("a b c d e f", "e f g h i j")])
    expected = [run_alone(model, "Yes"), windows.mean(0) if merge == "mean" else windows.amax(0)]
    for result, logits in zip(hfpad.classify(model, tokenizer, ["Yes", LETTERS], merge=merge), expected, strict=True):
        assert_close(list(result["scores"].values()), logits.softmax(0))
        assert (result["label"], result["score"]) == ("xyz"[logits.argmax()], max(result["scores"].values()))


@pytest.mark.parametrize(
    ("problem", "squash"), [("regression", lambda logits: logits), ("multi_label_classification", torch.sigmoid)]
)
def test_classify_scores_follow_the_problem(problem, squash):
    model, tokenizer = tiny("bert", "ForSequenceClassification", problem_type=problem)
    assert_close(list(hfpad.classify(model, tokenizer, SHORT)["scores"].values()), squash(run_alone(model, SHORT)))


def test_classify_takes_pairs():
    model, tokenizer = tiny("bert", "ForSequenceClassification")
    [result] = hfpad.classify(model, tokenizer, [SHORT], text_pair=[LONG])
    assert_close(result["score"], model(**stock("bert")(SHORT, LONG, return_tensors="pt")).logits.softmax(1).max())


def test_a_decoder_with_no_pad_id_classifies_in_batches_and_is_left_as_it_was():
    model, _ = tiny("gpt2", "ForSequenceClassification")
    model.config.pad_token_id = None
    scores = [list(result["scores"].values()) for result in hfpad.classify(model, stock("gpt2"), TEXTS)]
    assert_close(scores, torch.stack([run_alone(model, text, "gpt2").softmax(0) for text in TEXTS]))
    assert model.config.pad_token_id is None


def test_long_texts_are_read_whole_unless_the_policy_says_to_cut():
    model, tokenizer = tiny("bert", max_position_embeddings=16)
    same_start = [f"{LONG} and {LONG} {end}" for end in ("today", "never")]
    assert not torch.allclose(*hfpad.embed(model, tokenizer, same_start))
    with pytest.warns(HfpadWarning, match="2 rows cut"):
        assert_close(*hfpad.embed(model, tokenizer.with_policy(Policy(16)), same_start))


@either_side
@pytest.mark.parametrize(("kind", "name"), [("bert", "bert"), ("llama", "smollm")])
def test_embed_on_short_texts_is_the_mean_of_each_alone(kind, name, side):
    model, tokenizer = tiny(kind, policy=Policy(padding=Padding(side=side)))
    expected = torch.stack([run_alone(model, text, name).mean(0) for text in TEXTS])
    assert_close(hfpad.embed(model, tokenizer, TEXTS), expected)
    assert_close(hfpad.embed(model, tokenizer, SHORT, normalize=True), expected[0] / expected[0].norm())
    assert hfpad.embed(model, tokenizer, []).shape == (0, 16)


def test_embed_counts_the_overlap_once():
    model, tokenizer = tiny("bert", policy=WINDOWED)
    first, second = (run_alone(model, text) for text in ("a b c d e f", "e f g h i j"))
    assert_close(hfpad.embed(model, tokenizer, LETTERS), torch.cat([first[:6], second[2:]]).mean(0))


def test_embed_uses_the_backbone_or_the_encoder():
    for kind, head, part in [("bert", "ForSequenceClassification", "bert"), ("t5", "ForSeq2SeqLM", "encoder")]:
        model, tokenizer = tiny(kind, head)
        assert_close(hfpad.embed(model, tokenizer, TEXTS)[0], run_alone(getattr(model, part), SHORT, kind).mean(0))


def test_tag_finds_entities_in_a_document_of_several_windows():
    name = "dslim/bert-base-NER"
    model = transformers.AutoModelForTokenClassification.from_pretrained(name)
    sentence = "The Bank of England opened an office in Thiruvananthapuram, far from New York. "
    found = hfpad.tag(model, hfpad.PolicyTokenizer.from_pretrained(name, Policy(48, windows=Windows(20))), sentence * 6)
    expected = [("ORG", "Bank of England"), ("LOC", "Thiruvananthapuram"), ("LOC", "New York")]
    assert [(entity["entity_group"], entity["word"]) for entity in found] == expected * 6
    assert all((sentence * 6)[entity["start"] : entity["end"]] == entity["word"] for entity in found)


def tagger(labels, decide, kind="bert", policy=None):
    """A model that tags each token as `decide(token, column)` says."""
    model, tokenizer = tiny(kind, "ForTokenClassification", policy, id2label=dict(enumerate(labels)))

    def overwrite(module, args, kwargs, output):
        rows = map(tokenizer.tokenizer.convert_ids_to_tokens, kwargs["input_ids"].tolist())
        chosen = [[labels.index(decide(token, column)) for column, token in enumerate(row)] for row in rows]
        output.logits = torch.eye(len(labels))[torch.tensor(chosen)] * 20
        return output

    model.register_forward_hook(overwrite, with_kwargs=True)
    return lambda text: [entity["word"] for entity in hfpad.tag(model, tokenizer, text)]


def test_an_entity_that_crosses_a_window_edge_stays_whole():
    tags = {"d": "B-X", "e": "I-X", "f": "I-X", "g": "I-X", "h": "B-X", "j": "I-Y"}
    tag = tagger(
        ["O", "B-X", "I-X", "I-Y"], lambda token, _: tags.get(token, "O"), policy=Policy(7, windows=Windows(0))
    )
    assert tag(LETTERS) == ["d e f g", "h", "j"]
    assert tag("") == []


def test_a_word_is_decided_where_it_has_the_most_context():
    at_an_edge = tagger(["O", "S-X"], lambda _, column: "S-X" if column in (1, 6) else "O", policy=WINDOWED)
    assert at_an_edge(LETTERS) == ["a", "j"]


def test_a_word_takes_its_first_tokens_tag_and_no_space():
    tag = tagger(["O", "B-X"], lambda token, _: "B-X" if token == "Ġtoken" else "O", "modernbert")
    assert tag("Some  more tokenization, please") == ["tokenization"]


@pytest.mark.parametrize(
    "options",
    [{}, {"repetition_penalty": 5.0}, {"no_repeat_ngram_size": 1}, {"num_beams": 2, "num_return_sequences": 2}],
)
@pytest.mark.parametrize(("kind", "head"), [("gpt2", "ForCausalLM"), ("t5", "ForSeq2SeqLM"), ("bart", "ForSeq2SeqLM")])
def test_generate_equals_each_prompt_alone(kind, head, options):
    model, tokenizer = tiny(kind, head)
    options = {"max_new_tokens": 5, "do_sample": False, **options}
    expected = []
    for text in TEXTS:
        ids = tokenizer.tokenizer(text, return_tensors="pt")["input_ids"]
        new = model.generate(ids, **options)[:, ids.shape[1] if kind == "gpt2" else 0 :]
        decoded = tokenizer.batch_decode(new, skip_special_tokens=True)
        expected.append(decoded if len(decoded) > 1 else decoded[0])
    assert hfpad.generate(model, tokenizer, TEXTS, **options) == expected


def test_padding_with_eos_does_not_make_a_penalty_of_stopping():
    model = transformers.AutoModelForCausalLM.from_pretrained(NAMES["gpt2"])
    options = {"max_new_tokens": 4, "repetition_penalty": 3.0, "sequence_bias": [[[50256], 12.0]]}
    alone = [hfpad.generate(model, tok("gpt2"), text, **options) for text in ("The end.", LONG)]
    assert alone[0] == ""
    assert hfpad.generate(model, tok("gpt2"), ["The end.", LONG], **options) == alone


def test_generate_keeps_room_for_the_new_tokens_and_the_end_of_the_prompt():
    model, tokenizer = tiny("gpt2", "ForCausalLM", n_positions=10)
    with pytest.warns(HfpadWarning, match="6 of 10 tokens dropped.*lower max_new_tokens"):
        cut = hfpad.generate(model, tokenizer, LETTERS, max_new_tokens=6)
    assert cut == hfpad.generate(model, tokenizer, " g h i j", max_new_tokens=6)


def test_batches_keep_to_the_budget():
    model, tokenizer = tiny("bert")
    shapes = []
    model.register_forward_pre_hook(lambda _, a, kwargs: shapes.append(kwargs["input_ids"].shape), with_kwargs=True)
    hfpad.embed(model, tokenizer, ["Yes", LONG] * 4, max_tokens=30)
    assert shapes == [(2, 15), (2, 15), (4, 3)]


@pytest.mark.parametrize(
    ("function", "model", "options", "message"),
    [
        (hfpad.classify, ("bert",), {}, "AutoModelForSequenceClassification"),
        (hfpad.classify, ("bert", "ForTokenClassification"), {}, "AutoModelForSequenceClassification"),
        (hfpad.classify, ("bert", "ForSequenceClassification"), {"merge": "sum"}, "'mean', 'max'"),
        (hfpad.tag, ("bert", "ForSequenceClassification"), {}, "AutoModelForTokenClassification"),
        (hfpad.embed, ("bert",), {"max_tokens": 8}, "Row 1 counts for 15 tokens"),
        (hfpad.generate, ("bert",), {}, "cannot generate"),
        (hfpad.generate, ("gpt2", "ForCausalLM"), {"max_length": 9}, "Use max_new_tokens"),
        (hfpad.generate, ("gpt2", "ForCausalLM"), {"max_new_tokens": 1024}, "leaves no room"),
    ],
)
def test_misuse_is_explained(function, model, options, message):
    with pytest.raises(HfpadError, match=message):
        function(*tiny(*model), [SHORT, LONG], **options)


def with_logits(head, logits, **settings):
    model, tokenizer = tiny("bert", head, num_labels=len(logits), **settings)
    model.classifier.weight.data.zero_()
    model.classifier.bias.data = torch.tensor(logits)
    return model, tokenizer


@pytest.mark.parametrize("logits", [[20.0, 30.0], [50.0, 60.0], [-900.0, -800.0]])
def test_labels_are_ranked_by_logit(logits):
    classifier = with_logits("ForSequenceClassification", logits, problem_type="multi_label_classification")
    assert hfpad.classify(*classifier, SHORT)["label"] == "LABEL_1"


@pytest.mark.parametrize(
    ("run", "head"), [(hfpad.classify, "ForSequenceClassification"), (hfpad.tag, "ForTokenClassification")]
)
def test_logits_that_cannot_be_ranked_are_refused(run, head):
    with pytest.raises(HfpadError, match="Row 0 has logits that are NaN"):
        run(*with_logits(head, [0.0, torch.nan]), SHORT)
