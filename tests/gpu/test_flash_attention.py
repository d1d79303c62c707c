"""A model on FlashAttention runs flat rows and shared prefixes through its own calls of the kernel."""

import contextlib
import pickle

import pytest
import transformers

from hfpad import padding_free
from tests.gpu.stand_ins import flash_attn_installed
from tests.gpu.support import ROWS, TREE, assert_as_alone, build, collated, labelled, needs_kernel, run
from tests.modeling.flat_support import distinct_tokens, embedded_shapes
from tests.support import skip_if_old

NAME = "flash_attention_2"
is_installed = pytest.mark.skipif(not transformers.utils.is_flash_attn_2_available(), reason="flash-attn is missing")


@needs_kernel
@pytest.mark.parametrize("package", ["stand-in", pytest.param("real", marks=is_installed)])
def test_flat_and_shared_rows_with_a_window_and_checkpointing(package, monkeypatch):
    skip_if_old(True, "FlashAttention fails on a model without attention sinks")
    registry, stock = transformers.AttentionInterface._global_mapping, transformers.AttentionInterface()[NAME]
    monkeypatch.setitem(registry, NAME, stock)
    with flash_attn_installed() if package == "stand-in" else contextlib.nullcontext():
        model = build("mistral", "bfloat16")
        model.config._attn_implementation = NAME
        padding_free(model, share_prefixes=True)
        assert_as_alone(run(model, collated(ROWS)), "mistral", ROWS, "bfloat16")

        registry[NAME] = stock  # as in a new process
        model = pickle.loads(pickle.dumps(model)).train()
        model.gradient_checkpointing_enable()
        with embedded_shapes(model) as shapes:
            assert_as_alone(run(model, collated(TREE)), "mistral", TREE, "bfloat16")
    assert shapes == [(1, distinct_tokens(labelled(TREE)))]
    assert model.config._attn_implementation == NAME
