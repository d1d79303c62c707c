"""Rows with images give what each gives alone, padded, flat and with a shared image."""

from functools import cache

import pytest
import torch

import hfpad
from tests.gpu.support import DEVICE, FREE, assert_rounding, either_dtype
from tests.gpu.watching import VARLEN, Kernels

tiny = pytest.importorskip("tests.media.tiny", reason="Pillow is missing")


def model_for(family, precision):
    model = tiny.tiny_model(family).to(DEVICE)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().to(getattr(torch, precision))
    return model


def placed(inputs, model):
    inputs = {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in inputs.items()}
    return inputs | ({"pixel_values": inputs["pixel_values"].to(model.dtype)} if "pixel_values" in inputs else {})


@cache
def alone(family, precision):
    """The logits of all exchanges, each by stock code, and the gradient of their mean loss."""
    model, processor = model_for(family, precision), tiny.stock_processor(family)
    logits = [model(**placed(tiny.stock_inputs(processor, each), model)).logits[0].float() for each in tiny.EXCHANGES]
    targets = torch.tensor([label for row in tiny.prepared(family)["labels"] for label in row[1:]], device=DEVICE)
    torch.nn.functional.cross_entropy(torch.cat([each[:-1] for each in logits]), targets).backward()
    return torch.cat(logits).detach(), tiny.gradient_of(model)


@either_dtype
@pytest.mark.parametrize(("family", "layout"), [("qwen2_vl", "padded"), ("qwen2_vl", "shared"), ("gemma3", "flat")])
def test_a_step(family, layout, precision):
    model, rows = model_for(family, precision), tiny.prepared(family)
    if layout != "padded":
        hfpad.padding_free(model, share_prefixes=layout == "shared")
    batch = hfpad.Collator(tiny.proc(family, None if layout == "padded" else FREE), task="causal_lm")(
        rows.to_list()
    ).to(DEVICE)
    with Kernels() as kernels:
        output = model(**batch)
    output.loss.backward()
    logits = output.logits[batch["attention_mask"] == 1] if layout == "padded" else output.logits[0]
    for found in zip(
        (logits, tiny.gradient_of(model)), alone(family, "float32"), alone(family, precision), strict=True
    ):
        assert_rounding(*found)
    # Gemma 3's image tokens see each other, which no window can say.
    assert (VARLEN in kernels.names) == (layout == "shared" and precision == "bfloat16")
