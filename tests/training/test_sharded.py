"""Trials on a model that FSDP has sharded over two ranks. The ranks are forked, and talk over loopback."""

import copy
import os
import sys
from functools import partial

import peft
import pytest
import torch
from torch.distributed import fsdp

import hfpad
from hfpad import padding_free
from tests.gpu.stand_ins import kernel_on_cpu
from tests.gpu.watching import VARLEN, Kernels
from tests.modeling.families import WORDS, build, word_tokenizer
from tests.modeling.flat_support import examples, padded
from tests.support import assert_close

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(),
    reason="it forks a process without a GPU",
)
BATCH = padded(examples([9, 4, 6], WORDS))


def on_two_ranks(job, folder):
    def start(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
        with kernel_on_cpu():
            job()

    torch.multiprocessing.start_processes(start, nprocs=2, start_method="fork")


def model_for(kind, has_lora):
    model = build(kind, "MaskedLM" if kind == "bert" else "CausalLM", num_hidden_layers=2)
    config = peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config).eval() if has_lora else model


def layers_of(model):
    return [module for module in model.modules() if type(module).__name__ in ("LlamaDecoderLayer", "BertLayer")]


def assert_trains_like(sharded, whole, gradients):
    """Two steps, since FSDP records the order of its first. In each, both ranks have the same rows."""
    with Kernels() as kernels, torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        sharded(**BATCH)
    assert set(kernels.names) == {VARLEN}
    for _ in range(2):
        for model in (sharded, whole):
            model.zero_grad()
            model(**BATCH).loss.backward()
        expected = [each.grad for each in whole.parameters() if each.requires_grad]
        for actual, wanted in zip(gradients(), expected, strict=True):
            assert_close(actual, wanted)


def fsdp1(kind, has_lora, strategy):
    whole = model_for(kind, has_lora)
    layers = partial(fsdp.wrap.transformer_auto_wrap_policy, transformer_layer_cls={type(layers_of(whole)[0])})
    options = {"device_id": torch.device("cpu"), "use_orig_params": True, "sharding_strategy": strategy}
    model = fsdp.FullyShardedDataParallel(copy.deepcopy(whole), auto_wrap_policy=layers, **options)
    size = sum(each.numel() for each in model.parameters())
    for trial in (hfpad.PolicyTokenizer(word_tokenizer()).configure, partial(padding_free, share_prefixes=True)):
        trial(model)
        assert sum(each.numel() for each in model.parameters()) == size < sum(map(torch.numel, whole.parameters()))
        assert all(each._handle.needs_unshard() for each in model.fsdp_modules(model))

    def gradients():
        with model.summon_full_params(model, with_grads=True):
            return [each.grad.clone() for each in model.parameters() if each.requires_grad]

    assert_trains_like(model, whole, gradients)


def fsdp2(kind, has_lora):
    model = copy.deepcopy(whole := model_for(kind, has_lora))
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    for module in (*layers_of(model), model):
        fsdp.fully_shard(module, mesh=mesh)
    padding_free(model, share_prefixes=True)  # With another library's collator, no trial comes before this one.
    assert all(isinstance(each, torch.distributed.tensor.DTensor) for each in model.parameters())
    assert_trains_like(model, whole, lambda: [p.grad.full_tensor() for p in model.parameters() if p.requires_grad])


def test_fsdp1_is_sharded_again_after_a_trial(tmp_path):
    def job():
        fsdp1("llama", False, fsdp.ShardingStrategy.FULL_SHARD)
        fsdp1("llama", True, fsdp.ShardingStrategy.SHARD_GRAD_OP)

    on_two_ranks(job, tmp_path)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="in torch 2.7, FSDP 2 itself gives wrong gradients over gloo")
def test_fsdp2_keeps_its_root_under_lora_and_for_an_encoder(tmp_path):
    on_two_ranks(lambda: [fsdp2("llama", True), fsdp2("bert", False)], tmp_path)
