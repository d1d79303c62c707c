"""Rows that begin alike are computed once as far as they agree, and each still gives what it gives alone."""

import copy
from functools import cache

import datasets
import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hfpad import Collator, HfpadError, Padding, Policy, padding_free
from hfpad.modeling.padding_free.flattening import shares_prefixes
from tests.modeling.families import build, word_tokenizer
from tests.modeling.flat_support import (
    TREE,
    assert_flat_equals,
    attend_apart,
    causal_reference,
    distinct_tokens,
    embedded_shapes,
    flat,
    gradients,
    padded,
    use_kernel,
)
from tests.support import assert_close, skip_if_old, tiny

LAYOUTS = {"flat": flat, "right": padded, "left": lambda rows: padded(rows, "left")}
MODELS = {  # Windows are shorter than the rows.
    "plain": ("llama", {"num_key_value_heads": 2}),
    "learned positions": ("gpt2", {}),
    "a sliding window": ("mistral", {"sliding_window": 5}),
    "a soft cap": ("gemma2", {"attn_implementation": "eager", "attn_logit_softcapping": 0.2, "sliding_window": 5}),
    "sinks": ("gpt_oss", {"sliding_window": 5}),
}


@cache
def pair(name):
    """A stock model, and a copy that shares prefixes."""
    kind, options = MODELS[name]
    model = build(kind, "CausalLM", **options)
    return model, padding_free(copy.deepcopy(model), share_prefixes=True)


@st.composite
def trees(draw):
    """Each row goes on from any part of an earlier row, or from nothing, and has targets anywhere."""
    tails = st.lists(st.integers(5, 8), max_size=12)
    rows = [[9, 9, *draw(tails)]]
    for _ in range(draw(st.integers(1, 5))):
        parent = draw(st.sampled_from(rows))
        rows.append(parent[: len(parent) - draw(st.integers(0, len(parent)))] + draw(tails) or [5])
    firsts = [1, *(draw(st.integers(1, len(row))) for row in rows[1:])]
    rows = [{"input_ids": row, "labels": [-100] * first + row[first:]} for row, first in zip(rows, firsts, strict=True)]
    return draw(st.permutations(rows))


@settings(max_examples=settings().max_examples * 2 // 3)
@given(trees(), st.sampled_from(list(MODELS)), st.sampled_from(list(LAYOUTS)))
def test_logits_loss_and_gradients_of_any_tree(rows, name, layout):
    stock, model = pair(name)
    assert_flat_equals(causal_reference(stock, rows), model, LAYOUTS[layout](rows))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", MODELS)
def test_each_distinct_token_is_computed_once(name, layout):
    stock, model = pair(name)
    with embedded_shapes(model) as shapes:
        assert_flat_equals(causal_reference(stock, TREE), model, LAYOUTS[layout](TREE))
    assert shapes == [(1, distinct_tokens(TREE))]


def test_rows_of_equal_length_need_no_mask_and_keep_their_own_positions():
    stock, model = pair("learned positions")
    ids = torch.tensor([[5, 6, 7, 8], [5, 6, 7, 9], [5, 6, 7, 9]])
    positions = torch.tensor([[0, 1, 2, 3], [0, 1, 2, 3], [4, 5, 6, 7]])
    with embedded_shapes(model) as shapes:
        assert_close(model(ids).logits, stock(ids).logits)
        assert_close(model(ids, position_ids=positions).logits, stock(ids, position_ids=positions).logits)
    assert shapes == [(1, 5), (1, 9)]


@pytest.mark.parametrize(("last_type", "computed"), [(0, 5), (1, 8)])
def test_token_types_stop_the_sharing_unless_all_are_zero(last_type, computed):
    stock, model = pair("learned positions")
    batch = {"input_ids": torch.tensor([[5, 6, 7, 8], [5, 6, 7, 9]])}
    batch["token_type_ids"] = torch.tensor([[0] * 4, [last_type] * 4])
    with embedded_shapes(model) as shapes:
        assert_close(model(**batch).logits, stock(**batch).logits)
    assert shapes[0][0] * shapes[0][1] == computed


def test_hfpads_own_flat_batches():
    model, tokenizer = tiny("llama", "ForCausalLM", Policy(padding=Padding("free")))
    reference, batch = causal_reference(model, TREE), Collator(tokenizer, task="causal_lm")(TREE)
    assert_flat_equals(reference, padding_free(model, share_prefixes=True), batch)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_lora_under_gradient_checkpointing_with_two_batches_in_flight(is_reentrant):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, target_modules=["k_proj", "embed_tokens"])
    model = peft.get_peft_model(build("mistral", "CausalLM"), config)
    reference = causal_reference(model, TREE)
    padding_free(model, share_prefixes=True).train().gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    loss, _ = model(**padded(TREE)).loss, model(**flat(TREE[:3]))
    assert shares_prefixes(model)
    assert_close(gradients(model, loss), reference[2])


def test_the_auxiliary_loss_of_a_mixture_of_experts_counts_every_row():
    model, batch = build("mixtral", "CausalLM", output_router_logits=True), padded(TREE)
    expected = model(**batch)
    actual = padding_free(model, share_prefixes=True)(**batch)
    assert_close(actual.aux_loss, expected.aux_loss)
    assert_close(gradients(model, actual.loss), gradients(model, expected.loss))


@pytest.mark.parametrize(("kind", "head"), [("lfm2", "CausalLM"), ("bert", "MaskedLM"), ("gemma3_text", "CausalLM")])
def test_a_model_that_cannot_share_only_skips_the_padding(kind, head):
    """In half precision, where comparing outputs proves least."""
    model = build(kind, head, **{"use_bidirectional_attention": True} if "gemma" in kind else {}).bfloat16()
    batch = padded(TREE)
    padding_free(model, share_prefixes=True)
    with embedded_shapes(model) as shapes:
        model(**batch)
    assert not shares_prefixes(model)
    assert shapes == [(1, batch["attention_mask"].sum())]


def test_embeddings_keep_their_own_gradients():
    batch, results = padded(TREE), []
    embedded = pair("plain")[0].get_input_embeddings()(batch.pop("input_ids")).detach().requires_grad_()
    for model in pair("plain"):
        results += torch.autograd.grad(model(inputs_embeds=embedded, **batch).loss, embedded)
    assert_close(*results)


@pytest.mark.parametrize("use_cache", [True, False])
def test_it_still_generates(use_cache):
    batch = padded(TREE, "left")
    del batch["labels"]
    expected, actual = (model.generate(**batch, max_new_tokens=3, use_cache=use_cache) for model in pair("plain"))
    assert torch.equal(actual, expected)


def test_a_loop_that_decodes_by_hand_is_told_to_ask_for_the_cache():
    stock, model = pair("plain")
    ids = torch.tensor([[5, 6, 7, 20, 21], [5, 6, 7, 30, 31]])
    with pytest.raises(HfpadError, match="use_cache=True"):
        model(ids[:, -1:], past_key_values=model(ids[:, :-1]).past_key_values)
    logits = model(ids[:, -1:], past_key_values=model(ids[:, :-1], use_cache=True).past_key_values).logits
    assert_close(logits, stock(ids).logits[:, -1:])


@pytest.mark.parametrize("layout", ["flat", "left"])
@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_a_long_row_does_not_rescale_the_rotary_embedding_of_the_others(kind, layout):
    skip_if_old(kind == "dynamic", "dynamic NTK never returns to its first frequencies, even for a row alone")
    half = build("llama").config.head_dim // 2
    factors = {"short_factor": [1.0] * half, "long_factor": [4.0] * half, "original_max_position_embeddings": 18}
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0, **(factors if kind == "longrope" else {})}
    model = build("llama", "CausalLM", rope_parameters=rope, max_position_embeddings=72 if kind == "longrope" else 18)
    rows = sorted(TREE, key=lambda row: len(row["input_ids"]))  # Dynamic NTK remembers a longer row.
    reference = causal_reference(model, rows)
    assert_flat_equals(reference, padding_free(model, share_prefixes=True), LAYOUTS[layout](rows))
    with embedded_shapes(model) as shapes:
        assert_flat_equals(causal_reference(model, rows[:2] * 2), model, LAYOUTS[layout](rows[:2] * 2))
    assert shapes[-1] == (1, 12)


def test_it_is_off_unless_asked_for():
    model = padding_free(padding_free(build("llama", "CausalLM"), share_prefixes=True))
    with embedded_shapes(model) as shapes:
        model(**flat(TREE))
    assert shapes == [tuple(flat(TREE)["input_ids"].shape)]


@pytest.mark.parametrize("is_right", [True, False])
def test_the_variable_length_kernel_serves_if_it_lines_queries_up_with_the_last_keys(is_right, monkeypatch):
    calls = []

    def kernel(query, key, value, query_bounds, key_bounds, *longest, scale, **options):
        calls.append(len(query))
        if not is_right:
            key, value, key_bounds = key[: len(query)], value[: len(query)], query_bounds
        return attend_apart(query, key, value, query_bounds, key_bounds, scale)

    use_kernel(monkeypatch, kernel)
    model = padding_free(copy.deepcopy(pair("plain")[0]), share_prefixes=True)
    calls.clear()
    assert_flat_equals(causal_reference(pair("plain")[0], TREE), model, padded(TREE))
    assert calls == ([distinct_tokens(TREE)] * 4 if is_right else [])


@pytest.mark.parametrize("job", ["DPO", "Reward"])
def test_a_step_of_a_plain_trl_trainer_has_the_plain_gradient(job, tmp_path):
    trl = pytest.importorskip("trl", "1")
    prompts = [" ".join(f"t{10 + (7 * number + place) % 90}" for place in range(12 + number)) for number in range(3)]
    data = datasets.Dataset.from_dict(
        {"prompt": prompts, "chosen": [" t150 t151", " t152", " t9 t8 t7"], "rejected": [" t150", " t6 t5 t6", " t11"]}
    )
    stock = build("llama", "CausalLM") if job == "DPO" else build("llama", "SequenceClassification", num_labels=1)
    options = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "bf16": False, "use_cpu": True}
    steps, sizes = [], []
    for model in (copy.deepcopy(stock), padding_free(copy.deepcopy(stock), share_prefixes=True)):
        args = getattr(trl, f"{job}Config")(tmp_path, save_strategy="no", disable_tqdm=True, **options)
        more = {"ref_model": copy.deepcopy(model)} if job == "DPO" else {}
        trainer = getattr(trl, f"{job}Trainer")(
            model, args=args, train_dataset=data, processing_class=copy.deepcopy(word_tokenizer(closes=False)), **more
        )
        with embedded_shapes(model) as shapes:
            trainer.train()
        sizes.append(shapes[0][0] * shapes[0][1])
        before, after = (torch.nn.utils.parameters_to_vector(each.parameters()) for each in (stock, model))
        steps.append(before - after)
    assert steps[0].abs().max() > 0.01
    assert_close(steps[1], steps[0], 1e-5)
    assert sizes[1] < 0.6 * sizes[0]
