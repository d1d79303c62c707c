"""The probe: a family for each way in which padding can go wrong, and what trying a model may cost."""

import copy
import random
import re
import warnings

import accelerate
import numpy as np
import pytest
import torch
import transformers

import hfpad
from hfpad import HfpadError, HfpadWarning, Padding, PadToken, Policy, PolicyTokenizer
from hfpad.modeling.facts.model_facts import ModelFacts
from hfpad.modeling.probes.padded_rows import PaddingTrial
from hfpad.modeling.probes.probe import ModelProbe
from tests.modeling.families import TEXTS, build, word_tokenizer
from tests.modeling.support import alone, configured, forward_passes, no_warning, scores_of
from tests.modeling.sweep import Subject, distance
from tests.support import assert_close, skip_if_old
from tests.support import tok as shared_tok

CAUSES = {  # a family and head, and the outcomes on the right, on the left and in generation
    "positions from 0, despite a padding index": ("xglm", "CausalLM", "exact exact exact"),
    "positions from 2": ("mra", "MaskedLM", "exact exact"),
    "positions that cannot be supplied": ("prophetnet", "Seq2SeqLM", "exact refused"),
    "decoder inputs made of the padded row": ("t5", "SequenceClassification", "exact refused"),
    "decoder inputs, on either side": ("t5gemma", "SequenceClassification", "refused refused"),
    "a fixed column": ("big_bird", "QuestionAnswering", "exact refused"),
    "no mask": ("fnet", "MaskedLM", "refused refused"),
    "no mask, but causal": ("rwkv", "CausalLM", "exact refused exact"),
    "neighbours mix": ("mobilebert", "TokenClassification", "refused refused"),
    "neighbours mix, under a head that reads column 0": ("convbert", "SequenceClassification", "refused refused"),
    "attention in chunks": ("reformer", "MaskedLM", "refused refused"),
    "generation shifts the mask": ("xlnet", "CausalLM", "exact exact exact"),
    "generation drops the mask": ("git", "CausalLM", "exact exact exact"),
    "a temperature by column": ("llama4_text", "CausalLM", "exact refused exact"),
    "expert capacity": ("switch_transformers", "Seq2SeqLM", "exact refused exact"),
    "hashed characters, and no embedding": ("canine", "TokenClassification", "refused refused"),
    "a quantized embedding": ("ibert", "MaskedLM", "exact exact"),
    "latents for an embedding": ("perceiver", "SequenceClassification", "exact refused"),
    "a head that only seems to read column 0": ("eurobert", "SequenceClassification", "exact exact"),
    "a decoder that is not listed as one": ("mistral4", "SequenceClassification", "exact exact"),
    "a table that only seems to fix positions": ("roformer", "CausalLM", "exact exact exact"),
    "a table that does": ("marian", "CausalLM", "exact refused exact"),
    "sparse attention in the config only": ("bigbird_pegasus", "CausalLM", "exact refused exact"),
}


@pytest.mark.parametrize(("kind", "head", "outcomes"), CAUSES.values(), ids=CAUSES)
def test_each_cause_is_exact_or_refused(kind, head, outcomes):
    skip_if_old(kind == "switch_transformers", "padding does not count towards the experts' capacity")
    subject, expected = Subject(kind, head), outcomes.split()
    assert [subject.outcome(mode) for mode in ("right", "left", "generation")[: len(expected)]] == expected


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", ["fnet", "convbert", "bert"])
def test_classify_and_embed_give_each_text_alone_whatever_padding_does(kind, side):
    model = build(kind, "SequenceClassification")
    tok = PolicyTokenizer(word_tokenizer(), Policy(padding=Padding(side=side, multiple_of=8)))
    with no_warning():
        assert_close(scores_of(hfpad.classify(model, tok, TEXTS)), alone(model, TEXTS).softmax(1))
        states = [model.base_model(**word_tokenizer()([text], return_tensors="pt"))[0][0] for text in TEXTS]
        assert_close(hfpad.embed(model, tok, TEXTS), torch.stack([each.mean(0) for each in states]))


def test_tag_and_question_answering_give_each_text_alone():
    labels = dict(enumerate(["O", "B-A", "B-B", "B-C", "B-D"]))
    tagger = build("fnet", "TokenClassification", id2label=labels)
    found = hfpad.tag(tagger, word_tokenizer(), TEXTS)
    for text, entities in zip(TEXTS, found, strict=True):
        best = [labels[int(number)] for number in alone(tagger, [text])[0, 1:-1].argmax(1)]
        assert [f"B-{entity['entity_group']}" for entity in entities] == [label for label in best if label != "O"]

    qa = hfpad.pipeline(model=build("fnet", "QuestionAnswering"), tokenizer=word_tokenizer())
    for answer, text in zip(qa(question="t7 t8", context=TEXTS), TEXTS, strict=True):
        assert answer == pytest.approx(qa(question="t7 t8", context=text), abs=1e-5)


def test_a_model_that_padding_disturbs_still_gets_equal_lengths_together():
    model, texts = build("fnet"), ["t5 t6", "t7", "t8 t9", "t9"]
    hfpad.embed(model, word_tokenizer(), texts)
    with forward_passes(model) as shapes:
        hfpad.embed(model, word_tokenizer(), texts)
    assert sorted(shapes) == [(2, 3), (2, 4)]


def test_an_auto_tokenizer_with_a_policy_refuses_such_batches_too(tmp_path):
    word_tokenizer().save_pretrained(tmp_path)
    with pytest.warns(HfpadWarning):
        tok = hfpad.AutoTokenizer.from_pretrained(tmp_path, Policy(), model=build("fnet", "MaskedLM"))
    rows = [word_tokenizer()(text) for text in TEXTS]
    for pad in (lambda: tok(TEXTS, padding=True, return_tensors="pt"), lambda: tok.pad(rows, return_tensors="pt")):
        with pytest.raises(HfpadError, match="depend on the batch"):
            pad()
    assert tok(TEXTS, padding="max_length", max_length=40, return_tensors="pt")["input_ids"].shape[1] == 40


def test_padding_that_disturbs_is_announced_once_and_refused_with_remedies_that_work():
    model = build("mobilebert", "MaskedLM")
    with pytest.warns(HfpadWarning) as heard:  # noqa: PT031
        tok = PolicyTokenizer(word_tokenizer(), model=model)
        tok.configure(model)
    [message] = [str(warning.message) for warning in heard]
    for pad in (tok, lambda texts: hfpad.Collator(tok)([word_tokenizer()(text) for text in texts])):
        with pytest.raises(HfpadError, match=re.escape(message)):
            pad(TEXTS)
        for texts in (["t5 t6", "t7 t8"], TEXTS[:1]):
            assert_close(model(**pad(texts)).logits, alone(model, texts))
    for padding, texts in ((Padding(multiple_of=8), TEXTS[:1]), (Padding("free"), TEXTS)):
        with pytest.raises(HfpadError, match="differ by"):
            tok.with_policy(Policy(padding=padding))(texts)
    batch = word_tokenizer()(TEXTS, padding=True, return_tensors="pt")
    said = float(re.search(r"differ by ([\d.]+)%", message)[1]) / 100
    assert said / 3 < distance(model(**batch).logits[1, :5].detach(), alone(model, TEXTS[1:2])[0]) < said * 3

    assert "Padding('max_length')" in message
    with no_warning():
        fixed = configured(model, Policy(40, padding=Padding("max_length")))
    assert_close(model(**fixed(TEXTS)).logits[1], model(**fixed(TEXTS[1:2])).logits[0])


class OwnHead(torch.nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.backbone, self.pool = build("llama"), pool

    def forward(self, input_ids, attention_mask, position_ids=None):
        states = self.backbone(input_ids, attention_mask=attention_mask, position_ids=position_ids)[0]
        return {"loss": torch.zeros(()), "rewards": self.pool(states)}


def test_a_head_of_ones_own_is_tried_too():
    with pytest.raises(HfpadError, match=r"differ by .* Use Padding\(side='left'\)"):
        configured(OwnHead(lambda states: states[:, -1]))
    with pytest.warns(HfpadWarning, match="differ by"):
        configured(OwnHead(lambda states: states.mean(1)))
    with pytest.warns(HfpadWarning, match="Even a row without padding"):
        tok = configured(OwnHead(lambda states: (states - states.mean(0) / 2)[:, 1]))
    assert len(tok(TEXTS[:1])["input_ids"]) == 1
    with pytest.raises(HfpadError, match="so use batches of one row"):
        tok(["t5", "t6"])


def test_a_head_of_zeros_does_not_clear_a_side():
    model = build("bert", "SequenceClassification")
    torch.nn.init.zeros_(model.classifier.weight)
    with pytest.raises(HfpadError, match="first column"):
        configured(model, side="left")


@pytest.mark.parametrize("how", ["weights", "autocast inside forward"])
def test_rounding_in_half_precision_is_no_alarm(how):
    model = build("llama", "SequenceClassification")
    if how == "weights":
        model.bfloat16()
    else:
        model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    with no_warning():
        configured(model, side="left")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("big_bird", {}), ("rwkv", {"rescale_every": 1}), ("reformer", {"hash_seed": None}), ("llama", {})],
)
def test_the_model_and_the_random_state_are_left_as_they_were(kind, settings):
    model = build(kind, **settings).train()
    next(model.children()).eval()

    def state():
        modules = [(module, module.training, getattr(module, "attention_type", None)) for module in model.modules()]
        hooks = sum(len(module._forward_hooks) for module in model.modules())
        randomness = (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate())
        return modules, hooks, randomness, transformers.logging.get_verbosity(), list(warnings.filters)

    before, weights = state(), copy.deepcopy(model.state_dict())
    with forward_passes(model) as shapes:
        configured(model)
    assert shapes
    assert state() == before
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)


@pytest.mark.parametrize(("kind", "passes"), [("llama", 5), ("bert", 5), ("mra", 10)])
def test_a_model_is_tried_once_in_a_few_short_passes(kind, passes):
    model = build(kind)
    with forward_passes(model) as shapes:
        configured(model)
    assert len(shapes) == passes
    assert max(width for _, width in shapes) <= hfpad.limits.probe_tokens
    with forward_passes(model) as shapes:
        configured(model, side="left")
        hfpad.embed(model, word_tokenizer(), TEXTS)
    assert len(shapes) == 1


def test_a_model_is_tried_again_in_another_precision_and_never_compiled():
    model, graphs = build("bert"), []
    configured(model)
    with forward_passes(model.bfloat16()) as shapes:
        configured(model)
    assert shapes
    configured(torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph))
    assert not graphs


def test_with_the_probe_off_the_structure_decides(monkeypatch):
    monkeypatch.setattr(hfpad.limits, "probe_tokens", 0)
    model = build("roformer", "CausalLM")
    with forward_passes(model) as shapes:
        configured(model)
        with pytest.raises(HfpadError, match="takes no position ids"):
            configured(model, side="left")
        assert not shapes
        hfpad.generate(model, word_tokenizer(), TEXTS, max_new_tokens=1)
    assert len(shapes) == len(TEXTS)


def test_a_model_that_cannot_run_on_text_is_judged_by_its_structure():
    with pytest.warns(HfpadWarning, match="could not try BrosForTokenClassification .*bbox"):
        assert configured(build("bros", "TokenClassification"))(TEXTS)["input_ids"].shape == (4, 36)
    assert configured(build("bert").to("meta"))(TEXTS)["input_ids"].shape == (4, 36)


def test_a_model_that_fails_on_the_shortest_row_is_tried_with_longer_ones():
    model = build("canine", "TokenClassification", downsampling_rate=8)
    with pytest.raises(RuntimeError):
        alone(model, ["t7 t8 t9"])
    with pytest.warns(HfpadWarning, match="differ by"):
        configured(model)


def test_what_was_measured_is_saved_with_the_tokenizer(tmp_path):
    model = build("mra", "MaskedLM")
    tok = configured(model, side="left")
    tok.save_pretrained(tmp_path)
    assert PolicyTokenizer.from_pretrained(tmp_path)(TEXTS)["position_ids"][2, 0] == 2
    facts = ModelFacts.of(build("big_bird"))
    assert facts.threshold
    assert ModelFacts.from_dict(facts.to_dict()) == facts


def test_a_comparison_measures_any_batch():
    probe = ModelProbe(model := build("fnet"))
    with probe.trial():
        trial = PaddingTrial(probe, word_tokenizer()(TEXTS)["input_ids"], lambda inputs: model(**inputs))
        assert [trial.alone.is_rounding(each) for each in trial.differences("right")] == [False, False, True, False]


def test_a_model_whose_first_layer_is_offloaded_runs(tmp_path):
    model, options = build("llama", "CausalLM"), {"max_new_tokens": 3, "do_sample": False}
    expected = hfpad.embed(model, word_tokenizer(), TEXTS), hfpad.generate(model, word_tokenizer(), TEXTS, **options)
    places = {
        "model.embed_tokens": "disk",
        **dict.fromkeys(("model.layers", "model.norm", "model.rotary_emb", "lm_head"), "cpu"),
    }
    model = accelerate.dispatch_model(copy.deepcopy(model), places, offload_dir=tmp_path)
    assert model.device.type == "meta"
    with forward_passes(model) as shapes:
        configured(model)
    assert len(shapes) == 5
    assert_close(hfpad.embed(model, word_tokenizer(), TEXTS), expected[0])
    assert hfpad.generate(model, word_tokenizer(), TEXTS, **options) == expected[1]


@pytest.mark.parametrize("own_pad_id", [None, 7])
def test_a_decoder_classifies_a_text_that_ends_in_the_pad_token_as_alone(own_pad_id):
    model, tokenizer = build("llama", "SequenceClassification"), word_tokenizer(closes=False, pads=False)
    model.config.pad_token_id = own_pad_id
    texts = ["t9 t8 </s>", "t9 t8 t6 t5 t7", "t5"]
    assert_close(scores_of(hfpad.classify(model, tokenizer, texts)), alone(model, texts, tokenizer).softmax(1))
    assert model.config.pad_token_id == own_pad_id

    tok = PolicyTokenizer(tokenizer, model=model)  # which may not change the model
    with no_warning():
        tok(texts[1:])
    with pytest.warns(HfpadWarning, match=r"ends in the pad token.*tok\.configure"):
        tok(texts)


@pytest.mark.filterwarnings("ignore:.*1 unknown token")
def test_a_separator_inside_a_text_is_read_as_alone_or_named():
    bart, texts = build("bart", "SequenceClassification"), ["t5 t6", "t7 </s> t8", "t9"]
    assert_close(scores_of(hfpad.classify(bart, word_tokenizer(), texts)), alone(bart, texts).softmax(1))
    with pytest.raises(HfpadError, match=r"Row 1 .*special_text='escape'"):
        configured(bart)(texts)

    model = build("longformer", "QuestionAnswering")
    with pytest.raises(HfpadError, match=r"Row 1 .*special_text='escape'"):
        hfpad.pipeline(model=model, tokenizer=word_tokenizer())(question="t5", context=texts)
    escaping = PolicyTokenizer(word_tokenizer(), Policy(special_text="escape"))
    assert len(hfpad.pipeline(model=model, tokenizer=escaping)(question="t5", context=texts)) == 3


@pytest.mark.parametrize(
    ("rows", "pad_token", "is_warned"), [(300, "eos", True), (300, "add", True), (50257, "add", False)]
)
def test_an_embedding_grows_in_silence_only_by_a_pad_token_that_was_asked_for(rows, pad_token, is_warned):
    model = transformers.GPT2Model(transformers.GPT2Config(vocab_size=rows, n_embd=4, n_layer=1, n_head=1))
    tok = shared_tok("gpt2", Policy(pad_token=PadToken(pad_token)))
    with (
        pytest.warns(HfpadWarning, match="had 300 embeddings, and was grown to 50,25[78]")
        if is_warned
        else no_warning()
    ):
        tok.configure(model)
    assert model.wte.num_embeddings == tok.pad_token_id + 1


def test_configuring_again_without_the_probe_keeps_what_was_measured():
    model = build("mra", "MaskedLM")
    tok = configured(model, side="left")
    tok.configure(model, probe=False)
    assert tok(TEXTS)["position_ids"][2, 0] == 2


def test_a_step_in_the_same_autocast_as_the_probe_gives_every_layer_a_gradient():
    model = build("llama", "CausalLM")
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(**configured(model)(TEXTS)).logits
    logits.sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())
