"""PEFT: learned prompts, and adapters on the embedding."""

import datasets
import peft
import pytest
import torch
import transformers

import hfpad
from hfpad import HfpadError, PadToken, Policy, Windows
from tests.modeling.families import TEXTS, build, word_tokenizer
from tests.modeling.support import alone, configured, no_warning, scores_of
from tests.support import assert_close

METHODS = pytest.mark.parametrize("method", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
TASKS = {"": "FEATURE_EXTRACTION", "CausalLM": "CAUSAL_LM", "Seq2SeqLM": "SEQ_2_SEQ_LM"}
TASKS |= {"SequenceClassification": "SEQ_CLS", "TokenClassification": "TOKEN_CLS", "QuestionAnswering": "QUESTION_ANS"}


def prompted(kind, head="", method=peft.PromptTuningConfig, **settings):
    config = method(task_type=TASKS[head], num_virtual_tokens=4)
    return peft.get_peft_model(build(kind, head, **settings), config).eval()


def inputs_of(text):
    return word_tokenizer()([text], return_tensors="pt")


@METHODS
@pytest.mark.parametrize(("kind", "head"), [("gpt2", "CausalLM"), ("llama", "CausalLM"), ("t5", "Seq2SeqLM")])
def test_generate_with_a_learned_prompt_equals_each_text_alone(kind, head, method):
    model, options = prompted(kind, head, method), {"max_new_tokens": 6, "do_sample": False}
    tokenizer, expected = word_tokenizer(closes=head != "CausalLM"), []
    for text in TEXTS:
        inputs = tokenizer([text], return_tensors="pt")
        new = model.generate(**inputs, **options)[0, inputs["input_ids"].shape[1] if head == "CausalLM" else 0 :]
        expected.append(tokenizer.decode(new, skip_special_tokens=True))
    assert [text.strip() for text in hfpad.generate(model, tokenizer, TEXTS, **options)] == expected


@METHODS
@pytest.mark.parametrize(("kind", "head"), [("bert", ""), ("llama", "CausalLM"), ("opt", "CausalLM")])
def test_embed_goes_through_the_prompt_and_averages_the_text(kind, head, method):
    model, expected = prompted(kind, head, method), []
    for inputs in map(inputs_of, TEXTS):
        states = model(**inputs, output_hidden_states=True).hidden_states[-1]
        expected.append(states[0, -inputs["input_ids"].shape[1] :].mean(0))
    assert_close(hfpad.embed(model, word_tokenizer(), TEXTS), torch.stack(expected))


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_classify_with_a_learned_prompt_equals_each_text_alone(kind):
    model = prompted(kind, "SequenceClassification")
    assert_close(scores_of(hfpad.classify(model, word_tokenizer(), TEXTS)), alone(model, TEXTS).softmax(1))


def test_tags_are_read_from_the_texts_own_columns():
    model = prompted("bert", "TokenClassification", id2label={number: f"B-{number}" for number in range(5)})
    for text, entities in zip(TEXTS, hfpad.tag(model, word_tokenizer(), TEXTS), strict=True):
        assert [int(entity["entity_group"]) for entity in entities] == alone(model, [text])[0, 5:-1].argmax(1).tolist()


@pytest.mark.parametrize("policy", [Policy(), Policy(32), Policy(32, windows=Windows(4))])
@pytest.mark.filterwarnings("ignore:.*1 row cut:hfpad.errors.HfpadWarning")  # The longest text must fill the limit.
def test_room_is_kept_for_the_prompt(policy):
    model = prompted("bert", max_position_embeddings=32)
    tok = configured(model, policy)
    assert tok.max_length == 28
    assert model(**tok(TEXTS))[0].shape[1] == 32
    assert hfpad.embed(model, tok, TEXTS).isfinite().all()


def test_padding_between_a_prompt_and_its_text_is_refused():
    with pytest.raises(HfpadError, match=r"virtual tokens.*side='right'"):
        configured(prompted("llama", "CausalLM"), side="left")


@METHODS
def test_the_evaluation_loss_counts_every_token_that_the_prompt_predicts(method, tmp_path):
    model, rows = prompted("llama", "CausalLM", method), word_tokenizer()(TEXTS)["input_ids"]
    losses = torch.stack([model(input_ids=torch.tensor([row]), labels=torch.tensor([row])).loss for row in rows])
    targets = torch.tensor([len(row) - (method is peft.PrefixTuningConfig) for row in rows])
    dataset = datasets.Dataset.from_dict({"input_ids": rows, "labels": rows})
    for size in (1, 3):
        args = transformers.TrainingArguments(tmp_path, per_device_eval_batch_size=size, disable_tqdm=True)
        trainer = hfpad.Trainer(model, args, processing_class=word_tokenizer())
        assert_close(trainer.evaluate(dataset)["eval_loss"], (losses * targets).sum() / targets.sum(), 1e-5)


@pytest.mark.parametrize(
    "settings", [{"target_modules": ["embed_tokens"]}, {"target_modules": ["q_proj"], "trainable_token_indices": [9]}]
)
def test_an_adapter_may_wrap_the_embedding(settings):

    config = peft.LoraConfig(task_type="SEQ_CLS", **settings)
    model = peft.get_peft_model(build("llama", "SequenceClassification"), config).eval()
    with no_warning():
        tok = configured(model, side="left")
    assert_close(scores_of(hfpad.classify(model, tok, TEXTS)), alone(model, TEXTS).softmax(1))
    with pytest.raises(HfpadError, match="before adding an adapter"):
        configured(model, Policy(pad_token=PadToken("add")), tokenizer=word_tokenizer(pads=False))


def test_a_span_is_scored_in_the_texts_own_columns(tmp_path):
    model, rows = prompted("bert", "QuestionAnswering"), word_tokenizer()(TEXTS)["input_ids"]
    outputs = [model(**inputs_of(text)) for text in TEXTS]
    starts, ends = ([output[name][0, 4:] for output in outputs] for name in ("start_logits", "end_logits"))
    losses = [-(start.log_softmax(0)[1] + end.log_softmax(0)[2]) / 2 for start, end in zip(starts, ends, strict=True)]
    dataset = datasets.Dataset.from_dict({"input_ids": rows, "start_positions": [1] * 4, "end_positions": [2] * 4})
    args = transformers.TrainingArguments(tmp_path, disable_tqdm=True)
    found = hfpad.Trainer(model, args, processing_class=word_tokenizer()).predict(dataset)
    assert_close(found.metrics["test_loss"], torch.stack(losses).mean(), 1e-5)
    assert_close(found.predictions[0][1, :5], starts[1], 1e-5)
