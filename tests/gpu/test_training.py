"""A Trainer's step has the loss and the gradient of its rows alone, however it runs."""

import contextlib
import sys
from pathlib import Path

import pytest
import torch

import hfpad
from hfpad.modeling import cudnn
from hfpad.modeling.head import output_layer
from tests.gpu.support import (
    DEVICE,
    FREE,
    LAYERS,
    ROWS,
    TREE,
    WORDS,
    alone,
    assert_as_alone,
    build,
    collated,
    either_dtype,
    flat_model,
    needs_gpu,
    needs_kernel,
    random_rows,
    run,
    trained,
    trainer_for,
)
from tests.gpu.watching import VARLEN, Kernels

PADDED = hfpad.Policy()


@pytest.fixture
def projected(monkeypatch):
    """How many targets the head works on in each call. Its chunks are made small, so that there are several."""
    sizes, loss = [], output_layer.Head.loss
    monkeypatch.setattr(output_layer, "CHUNK_LOGITS", 16 * WORDS)
    monkeypatch.setattr(output_layer.Head, "loss", lambda *args: sizes.append(len(args[2].ids)) or loss(*args))
    return sizes


@pytest.mark.parametrize(
    ("policy", "precision"),
    [
        (PADDED, "float32"),
        pytest.param(PADDED, "bfloat16", marks=needs_kernel),
        pytest.param(FREE, "autocast bfloat16", marks=needs_kernel),
        pytest.param(FREE, "autocast float16", marks=[needs_kernel, needs_gpu]),  # A CPU has no gradient scaler.
    ],
    ids=lambda value: value if isinstance(value, str) else value.padding.strategy,
)
def test_a_step_with_the_head_at_targets(policy, precision, projected, tmp_path):
    trainer = trainer_for(build("llama", precision), TREE, tmp_path, policy, precision)
    assert_as_alone(trained(trainer), "llama", TREE, precision)
    assert projected[-1] == sum(len(row) - len(row) // 3 - 1 for row in TREE)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(float(alone("llama", TREE).loss), rel=1e-2)


@either_dtype
def test_accumulation_under_gradient_checkpointing(precision, tmp_path):
    args = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    trainer, calls = trainer_for(build("mistral", precision), TREE, tmp_path, args=args), []
    trainer.model.model.layers[0].self_attn.register_forward_pre_hook(lambda layer, _: calls.append(layer.training))
    assert_as_alone(trained(trainer), "mistral", TREE, precision)
    assert sum(calls) == 4


@contextlib.contextmanager
def memory_limit(size):
    """Let the device's real allocator give this process only so many more bytes."""
    if DEVICE.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / torch.cuda.mem_get_info()[1])
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        return
    if sys.platform != "linux":
        pytest.skip("only Linux enforces a limit on the address space")
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_step_that_really_runs_out_of_memory_starts_over_in_parts(where, tmp_path):
    """Each token is made to need 16 MB for a moment. The step needs 4 GB, and may have 1."""
    rows, model, sizes = random_rows(*range(12, 24), *range(4, 14)), build("llama"), []

    def need(tokens):
        sizes.append(tokens)
        torch.empty(tokens * 2**24, dtype=torch.uint8, device=DEVICE)

    def watch(module, args, output):
        if module.training and where == "forward":
            need(args[0].numel())
        elif module.training:  # All other weights have their gradients by then.
            output.register_hook(lambda gradient: need(args[0].numel()))

    trainer = trainer_for(model, rows, tmp_path)
    model.get_input_embeddings().register_forward_hook(watch)
    with memory_limit(2**30):
        result = trained(trainer)
    assert_as_alone(result, "llama", rows)
    assert sizes[0] == sum(map(len, rows)) > sizes[-1]


@either_dtype
def test_a_compiled_model_stops_compiling(precision):
    """A rehearsal traces the graphs, but generates no code for them."""
    torch.compiler.reset()
    graphs, backend = [], torch._dynamo.lookup_backend("eager" if DEVICE.type == "cpu" else "inductor")
    model = torch.compile(flat_model("llama", precision), backend=lambda *args: graphs.append(0) or backend(*args))
    for rows in (ROWS, TREE):
        assert_as_alone(run(model, collated(rows)), "llama", rows, precision)
    count, rows = len(graphs), TREE[:5]
    assert_as_alone(run(model, collated(rows)), "llama", rows, precision)
    assert 0 < count == len(graphs)


@needs_kernel
@pytest.mark.parametrize(("multiple", "open_steps"), [(None, 2), (16, 6)])
def test_cudnn_gets_only_the_first_shapes_of_a_run(multiple, open_steps, monkeypatch, tmp_path):
    monkeypatch.setattr(cudnn.PlannedShapes.__init__, "__defaults__", (2,))
    args = {"per_device_train_batch_size": 1, "max_steps": 6, "gradient_checkpointing": True}
    policy = hfpad.Policy(padding=hfpad.Padding(multiple_of=multiple))
    trainer = trainer_for(build("gpt2", "bfloat16"), random_rows(*range(5, 11)), tmp_path, policy, args=args)
    with Kernels() as kernels:
        trainer.train()
    assert VARLEN not in kernels.names
    assert sum(call.plan is not None for call in kernels.calls) == open_steps * 2 * LAYERS
    assert len(kernels.plans) <= 2
    assert torch.backends.cuda.cudnn_sdp_enabled()
