"""`ModelProbe`: measured noise, errors that are no verdict, and a model that is handed back."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import hfpad
from hfpad import HfpadError, HfpadWarning, padding_free
from hfpad.modeling.head.reading import read_head
from hfpad.modeling.padding_free.flattening import flat_forward_of, is_padding_free
from hfpad.modeling.probes.probe import CouldNotTry, ModelProbe
from tests.modeling.families import TEXTS, build, word_tokenizer
from tests.modeling.flat_support import use_kernel
from tests.modeling.support import configured, forward_passes
from tests.support import NAMES, stock

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
NO_MEMORY = [torch.OutOfMemoryError(), MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
QUESTIONS = {
    "padding": configured,
    "generation": lambda model: hfpad.generate(model, word_tokenizer(), TEXTS[:2], max_new_tokens=1),
    "flat rows": lambda model: padding_free(model, share_prefixes=True),
    "head": read_head,
    "check": lambda model: hfpad.check(model, dataset=[word_tokenizer()(TEXTS[0])] * 2, tokenizer=word_tokenizer()),
}


class DropsMask(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask=None, position_ids=None):
        return self.model(input_ids, attention_mask=torch.ones_like(input_ids), position_ids=position_ids)


class QuickProducts(TorchDispatchMode):
    """Sums a bfloat16 product in float32 and rounds it once, as hardware does. Many CPUs are far slower at it."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.__name__ not in ("mm.default", "addmm.default"):
            return function(*args, **kwargs or {})
        return function(*(each.float() for each in args), **kwargs or {}).to(args[0].dtype)


@pytest.fixture
def quick_products():
    with QuickProducts():
        yield


def use_rounding_kernel(monkeypatch, *, leaks):
    """In place of the GPU's kernel, one that rounds otherwise than the model's own attention."""

    def kernel(query, key, value, bounds, *_, scale, window, dropout):
        sequence = torch.bucketize(torch.arange(len(query)), bounds, right=True) // (2 if leaks else 1)
        mask = sequence[:, None] == sequence
        heads = (state.transpose(0, 1).float() for state in (query, key, value))
        mask = mask.tril() if window == (-1, 0) else mask
        return torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=scale).transpose(0, 1).to(query)

    use_kernel(monkeypatch, kernel)


@contextlib.contextmanager
def failing(model, error, when=lambda ids: True):
    def fail(module, args):
        if when(args[0]):
            raise error

    with model.get_input_embeddings().register_forward_pre_hook(fail):
        yield


@pytest.mark.usefixtures("quick_products")
def test_a_dropped_mask_is_refused_in_bfloat16_though_the_logits_are_large():
    model = transformers.AutoModelForCausalLM.from_pretrained(NAMES["gpt2"], dtype=torch.bfloat16)
    with forward_passes(model) as shapes:
        assert configured(model, side="left", tokenizer=stock("gpt2"))(["a", "b c"])["input_ids"].shape == (2, 2)
    assert len(shapes) <= 6
    with pytest.raises(HfpadError, match=r"differ by .* Use Padding\(side='right'\)"):
        configured(DropsMask(model), side="left", tokenizer=stock("gpt2"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_constant_in_the_logits_hides_no_fault(dtype):
    model = build("phi", "CausalLM").to(dtype)
    torch.nn.init.constant_(model.lm_head.bias, -30 if dtype == torch.float16 else -5000)
    configured(model, side="left")
    with pytest.raises(HfpadError, match="differ by"):
        configured(DropsMask(model), side="left")


def test_a_small_fault_is_found_in_bfloat16_where_the_noise_is_smaller():
    model = build("bert").bfloat16()
    for layer in model.encoder.layer:
        layer.attention.output.dense.weight.data *= 0.1
    with pytest.warns(HfpadWarning, match=r"differ by \d(\.\d)?%"):
        configured(DropsMask(model))


@pytest.mark.usefixtures("quick_products")
@pytest.mark.parametrize(("name", "leaks"), [(MINILM, False), ("llama", False), ("llama", True)])
def test_only_a_right_kernel_is_accepted_in_bfloat16(name, leaks, monkeypatch):
    model = build(name, "CausalLM") if name == "llama" else transformers.AutoModel.from_pretrained(name)
    use_rounding_kernel(monkeypatch, leaks=leaks)
    assert flat_forward_of(padding_free(model.bfloat16())).may_fuse != leaks


@pytest.mark.parametrize("error", NO_MEMORY, ids=repr)
@pytest.mark.parametrize("question", QUESTIONS)
def test_running_out_of_memory_on_a_batch_is_raised(question, error):
    model = build("llama", "CausalLM").train()
    with failing(model, error, lambda ids: len(ids) > 1 or ids.numel() > 60), pytest.raises(type(error)):
        QUESTIONS[question](model)
    assert all(module.training for module in model.modules())
    assert not is_padding_free(model)
    configured(model, side="left")


def test_another_error_is_shown_and_the_model_is_tried_again():
    model = DropsMask(build("llama", "CausalLM"))
    with failing(model.model, OSError("the disk is gone")):
        with pytest.warns(HfpadWarning, match=r"could not try LlamaForCausalLM \(OSError: the disk is gone\)"):
            configured(model, side="left")
        with pytest.raises(CouldNotTry, match="the disk is gone") as raised:
            padding_free(model.model)
        assert isinstance(raised.value.__cause__, OSError)
        assert "the disk is gone" in read_head(model.model)
    with pytest.raises(HfpadError, match="differ by"):
        configured(model, side="left")


def test_a_failed_trial_of_generation_is_not_kept():
    model, options = build("llama", "CausalLM"), {"max_new_tokens": 1}
    with (
        failing(model, OSError("busy"), lambda ids: ids.shape[1] == hfpad.limits.probe_tokens),
        pytest.warns(HfpadWarning, match="could not try .*busy"),
    ):
        expected = hfpad.generate(model, word_tokenizer(), TEXTS, **options)
    with forward_passes(model) as shapes:
        assert hfpad.generate(model, word_tokenizer(), TEXTS, **options) == expected
    assert shapes[-1][0] > 1


def test_a_batch_that_fails_once_is_no_finding_and_one_that_always_fails_is():
    model, failures = build("llama", "CausalLM"), []
    with failing(model, RuntimeError("passing"), lambda ids: ids.numel() > 60 and failures and failures.pop()):
        for question in (lambda: configured(model, side="left"), lambda: padding_free(model)):
            failures.append(True)
            question()
            assert not failures
    model = build("llama", "CausalLM")
    with failing(model, RuntimeError("too wide"), lambda ids: ids.numel() > 60):
        with pytest.warns(HfpadWarning, match="fails on rows that are padded"):
            configured(model)
        with pytest.raises(HfpadError, match=r"a flat batch fails in it \(RuntimeError: too wide\)"):
            padding_free(model)


def test_a_model_that_breaks_at_its_first_batch_is_not_said_to_fail_on_padding():
    model, seen = build("llama", "CausalLM"), []
    with (
        failing(model, RuntimeError("device lost"), lambda ids: seen.append(len(ids)) or max(seen) > 1),
        pytest.warns(HfpadWarning, match="could not try .*device lost"),
    ):
        configured(model)
    assert len(configured(model, side="left")(TEXTS)["input_ids"]) == len(TEXTS)


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("question", QUESTIONS)
def test_hub_kernels_are_handed_back_in_the_models_own_mode(question, is_training):
    """transformers picks them in `train`, whatever the modules' flags say."""
    model, modes = build("llama", "CausalLM"), []
    model.train = lambda mode=True: modes.append(mode) or type(model).train(model, mode)
    QUESTIONS[question](model.train(is_training))
    assert modes[-1] == model.training == is_training
    assert False in modes


def test_threads_that_probe_one_model_get_one_trial_and_its_verdict():
    model = build("llama", "CausalLM").train()
    with forward_passes(model) as shapes, ThreadPoolExecutor(4) as pool:
        toks = list(pool.map(lambda _: configured(model, side="left"), range(4)))
    assert len(shapes) == 5
    assert all(tok(TEXTS)["position_ids"][1, -1] == 4 for tok in toks)
    assert all(module.training for module in model.modules())


def test_drawing_the_noise_leaves_another_threads_answers_alone():
    model, ids = build("llama", "CausalLM").bfloat16(), torch.arange(10, 30)[None]
    expected, probe = model(ids).logits, ModelProbe(model)

    def run():
        assert torch.equal(pool.submit(model, ids).result().logits, expected)
        return model(ids).logits[0]

    with ThreadPoolExecutor(1) as pool, probe.trial():
        reference = probe.compare([run])
        reference.measure_noise()
    assert 0.003 < reference.noise < 0.1
