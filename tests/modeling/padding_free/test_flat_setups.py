"""`padding_free` with compilers, adapters, offloading and accelerators. Stand-ins play what needs another device."""

import copy

import accelerate
import peft
import pytest
import torch
import transformers
from transformers.integrations.neftune import activate_neftune

from hfpad import HfpadError, padding_free
from tests.modeling.families import WORDS, build
from tests.modeling.flat_support import (
    alone,
    assert_flat_equals,
    attend_apart,
    causal_reference,
    examples,
    flat,
    padded,
    use_kernel,
)
from tests.support import assert_close, skip_if_old

ROWS = examples(vocabulary=WORDS)


def inputs(rows, side="right"):
    return {name: values for name, values in padded(rows, side).items() if name != "labels"}


@pytest.mark.parametrize(("kind", "head"), [("gte", "SequenceClassification"), ("nomic_bert", ""), ("albert", "")])
def test_a_pooler_reads_the_first_token_of_each_row(kind, head):
    skip_if_old(kind == "gte", "there is no such family")
    model, name = build(kind, head), "logits" if head else "pooler_output"
    if not head and model.pooler is None:
        model = type(model)(model.config, add_pooling_layer=True).eval()
    expected = torch.cat([output[name] for output in alone(model, ROWS)])
    assert_close(padding_free(model)(**inputs(ROWS))[name], expected)


@pytest.mark.parametrize(("kind", "head", "dynamic"), [("lfm2", "CausalLM", None), ("bert", "", True)])
def test_the_number_of_compiled_graphs_stops_growing(kind, head, dynamic):
    layers = {"layer_types": ["conv", "full_attention"]} if head else {}
    torch.compiler.reset()
    model, graphs, counts = padding_free(build(kind, head, num_hidden_layers=2, **layers)), [], []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward, dynamic=dynamic)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for step in range(8):
            rows = examples([5 + 7 * step, *range(3, 6 + step)], WORDS)
            batch = flat(rows) if head else inputs(rows)
            assert_close(compiled(**batch)[0], model(**batch)[0])
            counts.append(len(graphs))
    assert 0 < counts[1] == counts[-1]


@pytest.mark.parametrize(("kind", "head"), [("lfm2", "CausalLM"), ("bert", "")])
def test_a_replica_runs_its_own_weights(kind, head):
    """`DataParallel` makes its replicas in this way."""
    model = padding_free(build(kind, head))
    other, batch = copy.deepcopy(model), flat(ROWS) if head else inputs(ROWS)
    for weight in other.parameters():
        weight.data *= 0.9
    replicas = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for (module, replica), source in zip(replicas.items(), other.modules(), strict=True):
        replica._modules = {name: replicas.get(child) for name, child in module._modules.items()}
        replica._parameters = dict(source._parameters)
    assert_close(replicas[model](**batch)[0], other(**batch)[0])


@pytest.mark.parametrize("is_offloaded_first", [True, False])
def test_an_offloaded_model(is_offloaded_first):
    model = build("lfm2", "CausalLM", tie_word_embeddings=False)
    expected = torch.cat([output.logits for output in alone(model, ROWS)], 1)
    accelerate.cpu_offload(model if is_offloaded_first else padding_free(model), torch.device("cpu"))
    assert model.device.type == "meta"
    if not is_offloaded_first:
        assert_close(model(**flat(ROWS)).logits, expected)
    assert_close(padding_free(model)(**flat(ROWS)).logits, expected)


@pytest.mark.parametrize("setting", [{"target_modules": ["embed_tokens"]}, {"trainable_token_indices": [7, 60]}])
def test_lora_on_the_embeddings(setting):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **setting)
    model = peft.get_peft_model(build("llama", "CausalLM"), config)
    assert_flat_equals(causal_reference(model, ROWS), padding_free(model), flat(ROWS))


@pytest.mark.parametrize("config", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_learned_prompt_takes_padded_batches_and_refuses_flat_ones(config):
    model = peft.get_peft_model(build("llama", "CausalLM"), config(task_type="CAUSAL_LM", num_virtual_tokens=4))
    expected, widths = [output.logits[0] for output in alone(model, ROWS)], []
    padding_free(model).base_model.model.norm.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    for actual, row in zip(model(**inputs(ROWS)).logits, expected, strict=True):
        assert_close(actual[: len(row)], row)
    assert widths == [76 + 6 * 4 if config is peft.PromptTuningConfig else 40]
    for batch in (flat(ROWS), transformers.DataCollatorWithFlattening()(ROWS)):
        with pytest.raises(HfpadError, match="each sequence needs the prompt"):
            model(**batch)


def test_neftune_is_scaled_by_each_sequences_own_length():
    model, rows = padding_free(build("llama", "CausalLM")).train(), examples([4, 100, 25], WORDS)
    activate_neftune(model, 5.0)
    batch, embedding = flat(rows), model.get_input_embeddings()
    noise = model(**batch, output_hidden_states=True).hidden_states[0] - embedding.weight[batch["input_ids"]]
    for part in noise[0].split([4, 100, 25]):
        assert part.abs().max().item() == pytest.approx(5 / part.numel() ** 0.5, rel=0.03)
    assert embedding.neftune_noise_alpha == 5


def test_a_device_without_float64_as_apples_mps():
    class NoFloat64(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            assert getattr(result, "dtype", None) is not torch.float64
            return result

    model = build("lfm2", "CausalLM")
    reference = causal_reference(model, ROWS)
    with NoFloat64():
        assert_flat_equals(reference, padding_free(model), flat(ROWS))


@pytest.mark.parametrize("leak", [0, 1e-4])
def test_flash_attention_that_loads_whole_tiles_is_refused_only_if_it_leaks(leak, monkeypatch):
    def flash(module, *states, cu_seq_lens_q=None, scaling=None, **_):
        query, key, value = (state[0].transpose(0, 1) for state in states[:3])
        bounds = torch.tensor([0, len(query)]) if cu_seq_lens_q is None else cu_seq_lens_q
        return (attend_apart(query, key, value, bounds, bounds, scaling) + leak * value.mean())[None], None

    model = build("llama", "CausalLM")
    reference = causal_reference(model, ROWS)
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flash_attention_3", flash)
    model.config._attn_implementation = "flash_attention_3"
    if leak:
        monkeypatch.setattr(model, "set_attn_implementation", lambda name: None)  # which would look for the package
        with pytest.raises(HfpadError, match="see each other"):
            padding_free(model)
    else:
        assert_flat_equals(reference, padding_free(model), flat(ROWS))
    assert model.config._attn_implementation == "flash_attention_3"


@pytest.mark.parametrize("flaw", [None, "past 128 tokens", "in the backward pass", "raises"])
def test_the_variable_length_kernel_is_used_only_if_it_holds(flaw, monkeypatch):
    calls = []

    def kernel(query, key, value, query_bounds, key_bounds, longest, _, *, scale, **options):
        calls.append(longest)
        output = attend_apart(query, key, value, query_bounds, key_bounds, scale)
        if flaw == "raises":
            raise RuntimeError("No kernel image is available.")
        if flaw == "in the backward pass":
            return output.detach() - (output - output.detach())
        return -output if flaw and longest > 128 else output

    model, rows = build("llama", "CausalLM", max_position_embeddings=256), examples([140, 9], WORDS)
    reference = causal_reference(model, rows)
    use_kernel(monkeypatch, kernel)
    model.zero_grad()
    padding_free(model)
    assert all(weight.grad is None for weight in model.parameters())
    calls.clear()
    assert_flat_equals(reference, model, flat(rows))
    assert calls == ([] if flaw else [140] * 4)
