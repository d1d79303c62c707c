"""The head at targets gives the model's own loss and gradients, or is not used."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

import hfpad
from hfpad.modeling.facts.model_facts import unwrap
from hfpad.modeling.head import output_layer
from hfpad.modeling.head.at_targets import loss_only
from hfpad.modeling.head.reading import read_head
from tests.modeling.families import PAD, WIDTH, WORDS, build
from tests.modeling.sweep_heads import labelled_batch, step


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(output_layer, "CHUNK_LOGITS", 1)


def check(model, batch=None, tolerance=1e-5):
    batch, inner = batch or labelled_batch(), unwrap(model)
    own, own_gradient = step(model, batch)
    head = read_head(inner)
    assert not isinstance(head, str), head
    with loss_only(inner, head):
        output, gradient = step(model, batch)
        with torch.no_grad():
            torch.manual_seed(0)
            assert model(**batch).loss.item() == pytest.approx(own.loss.item(), rel=tolerance)
    assert output.logits is None
    assert output.loss.item() == pytest.approx(own.loss.item(), rel=tolerance)
    assert (gradient - own_gradient).float().norm() < 3 * tolerance * own_gradient.float().norm()
    assert "forward" not in vars(inner) | vars(head.layer)


@pytest.mark.parametrize(
    ("kind", "task", "settings"),
    [
        ("llama", "CausalLM", {"tie_word_embeddings": True}),
        ("gemma2", "CausalLM", {"final_logit_softcapping": 15.0}),
        ("granite", "CausalLM", {"logits_scaling": 0.3}),
        ("cohere", "CausalLM", {}),
        ("phi", "CausalLM", {}),  # a bias
        ("mixtral", "CausalLM", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
        ("bart", "CausalLM", {}),  # labels that are not shifted
        ("bert", "MaskedLM", {}),
        ("esm", "MaskedLM", {}),  # a bias after the layer
    ],
)
def test_loss_and_gradients_are_the_models_own(kind, task, settings):
    check(build(kind, task, **settings).train())


@pytest.mark.parametrize(
    "adapter",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False),
        peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["lm_head"], init_lora_weights=False),
        peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=["lm_head"]),
        peft.LoraConfig(task_type="CAUSAL_LM", trainable_token_indices=[7, 8, 9]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_adapters(adapter):
    check(peft.get_peft_model(build("llama", "CausalLM", tie_word_embeddings=True), adapter).train())


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(kind, dtype):
    model = build(kind, "CausalLM")
    with torch.autocast("cpu", dtype):
        check(model, tolerance=5e-3)
    check(model.to(dtype), tolerance=1e-2)


def test_with_shared_prefixes_and_checkpointing():
    model, batch = build("llama", "CausalLM").train(), labelled_batch()
    batch["input_ids"][:, :8] = batch["input_ids"][0, :8]
    model.gradient_checkpointing_enable()
    check(hfpad.padding_free(model, share_prefixes=True), batch)


def test_only_the_targets_are_scored_and_a_chunk_at_a_time():
    model, batch = build("llama", "CausalLM"), labelled_batch()
    head, sizes = read_head(model), []

    class Sizes(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if "mm" in function.__name__ and result.shape[-1] == WORDS:
                sizes.append(len(result))
            return result

    with loss_only(model, head), Sizes():
        model(**batch).loss.backward()
    assert sum(sizes) == (batch["labels"][:, 1:] != -100).sum() > 2 * WIDTH
    assert max(sizes) == WIDTH


def test_a_retained_graph_gives_its_gradients_again():
    model, batch = build("phi", "CausalLM"), labelled_batch()
    expected = step(model, batch)[1]
    with loss_only(model, read_head(model)):
        loss = model(**batch).loss
    (loss * 2).backward(retain_graph=True)
    loss.backward()
    gradient = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    assert (gradient - expected).norm() < 3e-5 * expected.norm()


def test_no_targets_give_nan_and_gradients_of_zero():
    model, batch = build("llama", "CausalLM"), labelled_batch()
    with loss_only(model, read_head(model)):
        loss = model(**{**batch, "labels": torch.full_like(batch["labels"], -100)}).loss
    loss.backward()
    assert loss.isnan()
    assert all((weight.grad == 0).all() for weight in model.parameters())


@pytest.mark.parametrize("label", [-1, WORDS])
def test_a_label_outside_the_vocabulary_fails_as_in_the_model(label):
    model, batch = build("llama", "CausalLM"), labelled_batch()
    batch["labels"][0, 5] = label
    with loss_only(model, read_head(model)), pytest.raises(IndexError):
        model(**batch)


def test_a_call_with_other_inputs_or_no_labels_runs_as_it_is():
    model, batch = build("llama", "CausalLM"), labelled_batch()
    own = model(**batch, num_items_in_batch=3)
    with loss_only(model, read_head(model)):
        assert model(**batch, num_items_in_batch=3).loss == own.loss
        assert torch.equal(model(batch["input_ids"], batch["attention_mask"]).logits, own.logits)


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), **options)


OTHER_LOSSES = {
    "weights": lambda m, z, y: cross_entropy(z, y, weight=torch.ones(WORDS).index_fill(0, torch.tensor(199), 2)),
    "smoothing": lambda m, z, y: cross_entropy(z, y, label_smoothing=1e-4),
    "z-loss": lambda m, z, y: cross_entropy(z, y) + 1e-12 * z.logsumexp(-1).square().mean(),
    "z-loss in training": lambda m, z, y: cross_entropy(z, y) + (1e-9 * z.mean() if m.training else 0),
    "temperature in training": lambda m, z, y: cross_entropy(z / (1.1 if m.training else 1), y),
    "a sum": lambda m, z, y: cross_entropy(z, y, reduction="sum"),
    "a factor": lambda m, z, y: cross_entropy(z, y) * 0.9,
    "no pad labels": lambda m, z, y: cross_entropy(z, y.masked_fill(y == PAD, -100)),
    "two ahead": lambda m, z, y: cross_entropy(z[:, :-1], y[:, 1:]),
    "by hand": lambda m, z, y: F.nll_loss(z.log_softmax(-1).flatten(0, 1), y.flatten()),
}


def with_loss(loss):
    class Model(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, labels):
            output = super().forward(input_ids, attention_mask)
            return type(output)(loss=loss(self, output.logits, labels), logits=output.logits)

    return Model(build("llama", "CausalLM").config)


@pytest.mark.parametrize("name", OTHER_LOSSES)
def test_a_model_with_another_loss_steps_aside(name):
    reason = read_head(with_loss(OTHER_LOSSES[name]))
    assert isinstance(reason, str)
    assert "a trial failed" not in reason


def test_a_subclass_with_the_usual_loss_and_a_term_of_its_own():
    check(with_loss(lambda model, z, y: cross_entropy(z * 2, y) + model.model.norm.weight.square().mean()))


def test_the_probe_leaves_no_trace():
    model = build("gpt2", "CausalLM").train()
    state = torch.get_rng_state()
    assert not isinstance(read_head(model), str)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(module.training and not module._forward_hooks for module in model.modules())
