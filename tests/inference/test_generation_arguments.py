"""Arguments of `generate` that keep state, or that have an entry for each prompt."""

import copy
import threading

import peft
import pytest
import torch
import transformers

import hfpad
from hfpad import HfpadError
from hfpad.inference import runner
from tests.inference.test_generation import GREEDY, decoder, new_ids, tokenizer
from tests.modeling.families import build
from tests.modeling.support import forward_passes

PROMPTS = ["t5 t6 t7", "t5 t6 t9 t9 t9 t9", "t5 t6 t8", "t5 t6 t7 t8"]


def generated(model=None, prompts=PROMPTS, **options):
    results = hfpad.generate(model or decoder(), tokenizer(), prompts, details=True, **{**GREEDY, **options})
    return [[one["ids"] for one in each] if isinstance(each, list) else each["ids"] for each in results]


class Counting(transformers.LogitsProcessor):
    """As people write them: it remembers its prompt's length, and looks at row 0 alone."""

    def __init__(self, held=None):
        self.start, self.seen, self.held = None, [], held

    def __call__(self, ids, scores):
        self.start = self.start or ids.shape[1]
        self.seen.append(int(ids[0, -1]))
        scores[0, 40 + self.start + len(self.seen) + self.seen[0]] += 99
        return scores


class AfterThree(transformers.StoppingCriteria):
    def __init__(self, processor):
        self.processor = processor

    def __call__(self, ids, scores, **kwargs):
        return len(self.processor.seen) >= 3


def linked():
    processor = Counting()
    return {"logits_processor": [processor], "stopping_criteria": [AfterThree(processor)]}


def cached_prefix():
    cache = transformers.DynamicCache(config=decoder().config)
    name = "cache" if "cache" in decoder()(torch.tensor([[1]])) else "past_key_values"
    decoder()(tokenizer()(["t5 t6"], return_tensors="pt")["input_ids"], **{name: cache})
    return {name: cache}


STATEFUL = {
    "a processor": lambda: {"logits_processor": [Counting()]},
    "a processor under beams": lambda: {"logits_processor": [Counting()], "num_beams": 2},
    "one that holds what cannot be copied": lambda: {"logits_processor": [Counting([threading.Lock(), decoder()])]},
    "a criterion that reads a processor": linked,
    "a stock processor in a setting's place": lambda: {
        "logits_processor": [transformers.RepetitionPenaltyLogitsProcessor(2.0)],
        "repetition_penalty": 0.1,
    },
    "a cache": cached_prefix,
}


@pytest.mark.parametrize("name", STATEFUL)
def test_no_prompt_sees_what_another_left_in_an_argument(name):
    assert generated(**STATEFUL[name]()) == [new_ids(decoder(), each, **GREEDY, **STATEFUL[name]()) for each in PROMPTS]


@pytest.mark.parametrize(("held", "rows"), [(decoder, [4]), (lambda: torch.zeros(2**22), [1] * 4)])
def test_prompts_with_a_processor_share_a_batch_unless_its_copies_are_large(held, rows):
    generated(use_cache=False)
    with forward_passes(decoder()) as shapes:
        generated(logits_processor=[Counting(held())], max_new_tokens=1, use_cache=False)
    assert [shape[0] for shape in shapes] == rows


def test_a_processor_is_not_shown_the_filler_after_an_eos():
    class Grammar:
        def __call__(self, ids, scores):
            assert 50 not in ids
            return scores.index_fill(1, torch.tensor([50 if ids.shape[1] == 7 else 51]), 99)

    assert [*map(len, generated(logits_processor=[Grammar()], eos_token_id=50))] == [4, 1, 4, 3]


def test_a_function_gets_each_step_of_a_batch_without_padding():
    shapes = []
    generated(logits_processor=[lambda ids, scores: shapes.append(tuple(ids.shape)) or scores], max_new_tokens=2)
    assert sorted(shapes) == [(1, 5), (1, 6), (1, 7), (1, 8), (2, 4), (2, 5)]


def test_one_sequence_runs_on_the_callers_own_objects():
    processor = Counting()
    generated(prompts=PROMPTS[:1], logits_processor=[processor])
    assert len(processor.seen) == GREEDY["max_new_tokens"]


def test_an_event_reaches_the_copies():
    class Cancel:
        def __init__(self):
            self.event = threading.Event()

        def __call__(self, ids, scores):
            original.event.set()
            return self.event.is_set()

    original = Cancel()
    assert [*map(len, generated(stopping_criteria=[original]))] == [1] * 4


def test_each_sample_ends_where_a_criterion_stops_it():
    torch.manual_seed(0)
    options = {"do_sample": True, "num_return_sequences": 6, "max_new_tokens": 30}
    [samples] = generated(prompts=["t5"], stopping_criteria=[lambda ids, _: ids[:, -1] % 2 == 1], **options)
    assert len({*map(len, samples)}) > 1
    assert all([token % 2 for token in ids] == [0] * (len(ids) - 1) + [1] for ids in samples)


def test_allowed_tokens_are_asked_for_by_the_prompts_index(monkeypatch):
    monkeypatch.setattr(runner, "BLOCK_ROWS", 3)
    found = generated(prefix_allowed_tokens_fn=lambda index, ids: [20 + index], max_new_tokens=1)
    assert found == [[20], [21], [22], [23]]


def test_each_prompt_may_have_its_own_start_of_the_decoder():
    model, starts = build("bart", "Seq2SeqLM"), [20, 21, 22, 23]
    echo = {"logits_processor": [lambda ids, scores: scores.scatter(1, ids[:, :1], 99)], "forced_eos_token_id": None}
    assert generated(model, decoder_start_token_id=starts, max_new_tokens=1, **echo) == [[each] for each in starts]


def adapted():
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=800, fan_in_fan_out=True)
    return peft.get_peft_model(copy.deepcopy(decoder()), config).eval()


def test_each_prompt_may_have_its_own_adapter():
    model, names = adapted(), ["__base__", "default", "default", "__base__"]
    expected = [new_ids(model, each, adapter_names=[name], **GREEDY) for each, name in zip(PROMPTS, names, strict=True)]
    assert generated(model, adapter_names=names) == expected != generated(model)
    sampled = generated(model, adapter_names=names, do_sample=True, top_k=1, num_return_sequences=2)
    assert sampled == [[ids, ids] for ids in expected]
    with pytest.raises(HfpadError, match="adapter_names has 2 entries for 4 prompts"):
        generated(model, adapter_names=names[:2])


def test_a_generation_config_that_is_set_on_a_peft_wrapper_is_followed():
    model = adapted()
    model.generation_config = transformers.GenerationConfig(max_new_tokens=3, stop_strings=["7"])
    results = hfpad.generate(model, tokenizer(), PROMPTS, details=True)
    assert [each["ids"] for each in results] == [new_ids(model, prompt) for prompt in PROMPTS]


def test_lengths_that_set_no_limit_are_not_refused():
    assert generated(max_length=None, min_length=0) == generated()


def test_score_does_not_take_ids_for_a_conversation():
    with pytest.raises(HfpadError, match=r"is \[5, 6\], not a string"):
        hfpad.score(decoder(), tokenizer(), [[5, 6]])
