"""Every use of another library's private names, and every test of its version. Each says why it is needed.

When a new release of a dependency breaks hfpad, look here first. Libraries are imported on first use.
Only the overrides of a base class's hooks, such as a pipeline's `_forward`, are in their subclasses.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import operator
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import CodeType
from typing import TYPE_CHECKING, Any

from hfpad.errors import HfpadError

if TYPE_CHECKING:
    import torch
    import transformers


@contextlib.contextmanager
def overriding(owner: object, **attributes: Any) -> Iterator[None]:
    """Give an object other attributes or methods for a while. They go before those of any subclass."""
    own = {name: value for name, value in vars(owner).items() if name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(own)


def callers(*names: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and the locals of each function on the stack that has one of these names, innermost first.

    The stock Trainer tells a collator nothing of its run, and a stock collator tells `pad` nothing of itself.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name in names:
            yield frame.f_code.co_name, frame.f_locals


def undoer(holder: Any) -> Callable[[], Any] | None:
    """What puts a random generator, a container, or a small tensor or array, back as it is now. None for anything else.

    This writes into the objects of users and of other libraries. Working on copies would be safer, but a Trainer cannot
    be copied, and a copy of a closure or a function still shares its generator. Only what has changed is written.
    """
    import numpy as np
    import torch

    if isinstance(holder, torch.Generator):
        return partial(holder.set_state, holder.get_state())
    if type(holder) is torch.Tensor and not holder.requires_grad and holder.numel() <= 2**24 and not holder.is_meta:
        return partial(_refill_tensor, holder, holder.clone(), None if holder.is_inference() else holder._version)
    if type(holder) is np.ndarray and holder.flags.writeable and holder.size <= 2**24 and holder.dtype.kind in "biuf":
        return partial(np.copyto, holder, holder.copy())
    if isinstance(holder, np.random.RandomState):
        return partial(holder.set_state, holder.get_state())
    if isinstance(holder, np.random.Generator):
        return partial(setattr, holder.bit_generator, "state", holder.bit_generator.state)
    if type(holder) is random.Random:
        return partial(holder.setstate, holder.getstate())
    if isinstance(holder, dict):
        return partial(_refill_dict, holder, dict(dict.items(holder)))
    if isinstance(holder, set):  # such as the warnings that were given, which nobody sees during a check
        return partial(holder.intersection_update, set(holder))
    if isinstance(holder, list | deque):
        return partial(_refill_list, holder, list(holder))
    return None


def _refill_tensor(holder: torch.Tensor, values: torch.Tensor, version: int | None) -> None:
    if version is not None and holder._version != version:
        holder.copy_(values)


def _refill_dict(holder: dict[Any, Any], items: dict[Any, Any]) -> None:
    for key in holder.keys() - items.keys():
        del holder[key]
    for key, value in items.items():
        if key not in holder or dict.get(holder, key) is not value:
            holder[key] = value


def _refill_list(holder: Any, items: list[Any]) -> None:
    if len(holder) != len(items) or any(map(operator.is_not, holder, items)):
        holder.clear()
        holder.extend(items)


# torch

REPLICATE = "_replicate_for_data_parallel"
"""The method with which `DataParallel` copies a module. A replaced `forward` must be bound to the copy."""


def skip_code(code: CodeType) -> None:
    """Start no compiled graph at this code. The public `disable(recursive=False)` would break the caller's graph."""
    import torch

    torch._dynamo.eval_frame.skip_code(code)


def has_compiled_call(module: torch.nn.Module) -> bool:
    """Whether `module.compile()` was called, or its `forward` came from `torch.compile`. Neither has a public sign."""
    forward = vars(module).get("forward")
    is_compiled = hasattr(forward, "_torchdynamo_orig_callable") and not getattr(forward, "_torchdynamo_disable", False)
    return is_compiled or module._compiled_call_impl is not None


def as_plain_tensors() -> contextlib.AbstractContextManager[None]:
    """Inside `__torch_function__`, run an operation without coming back there."""
    import torch

    return torch._C.DisableTorchFunctionSubclass()


def tree_leaves(value: Any) -> list[Any]:
    """The values in nested lists, tuples and dicts."""
    from torch.utils._pytree import tree_leaves

    return tree_leaves(value)


def submodules(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own table of its children. `named_children` is a copy, and leaves out repeats."""
    return module._modules


def buffers(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own table of its buffers, so that they can be put back without running its hooks."""
    return module._buffers


def has_hooks(module: torch.nn.Module, *, on_output_only: bool = False) -> bool:
    """torch has no public way to list hooks."""
    return bool(module._forward_hooks or (not on_output_only and (module._forward_pre_hooks or module._backward_hooks)))


def ddp_running(model: torch.nn.Module, function: Callable[[], Any]) -> contextlib.AbstractContextManager[None]:
    """For a while, DDP calls this in place of its module, and does all else as usual."""
    return overriding(model, _run_ddp_forward=function)


def reshard_fsdp1(module: Any) -> None:
    """FSDP 1 has no public way to free one module's gathered weights."""
    from torch.distributed.fsdp._runtime_utils import _reshard

    has_run = module._is_root is not None
    if has_run and (handle := module._handle) and handle.uses_sharded_strategy and not handle.needs_unshard():
        _reshard(module, handle, True)


def varlen_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    query_bounds: torch.Tensor,
    key_bounds: torch.Tensor,
    most_queries: int,
    most_keys: int,
    *,
    window: tuple[int, int],
    scale: float | None = None,
    dropout: float = 0.0,
) -> torch.Tensor:
    """The operator behind torch's `varlen_attn`, and behind its attention over nested tensors.

    `varlen_attn` itself takes no dropout, and older releases lack it. From torch 2.14 it may go to cuDNN on an H100.
    """
    import torch

    # For one query a sequence, the kernel has a path of its own that is meant for decoding.
    arguments = (query_bounds, key_bounds, max(most_queries, 2), max(most_keys, 2), dropout, window == (-1, 0), False)
    sides = {"window_size_left": window[0], "window_size_right": window[1]}
    return torch.ops.aten._flash_attention_forward(query, key, value, *arguments, scale=scale, **sides)[0]


# accelerate

PREPARED = "_is_accelerate_prepared"
"""`accelerator.prepare` hands back as it is a model or a loader on which this is true."""


def accelerate_hooks(module: torch.nn.Module) -> list[Any]:
    """The hooks that move a module's inputs and offloaded weights. A module with none gives `[None]`."""
    hook = vars(module).get("_hf_hook")
    return getattr(hook, "hooks", [hook])


def wrapped_forward(module: torch.nn.Module) -> Any:
    """The `forward` that such a hook calls."""
    return vars(module).get("_old_forward")


# datasets, NumPy and Ray


def fingerprint(dataset: Any) -> str:
    """The hash by which `datasets` knows a dataset's content. A stream has none."""
    return getattr(dataset, "_fingerprint", "")


def selected_rows(dataset: Any) -> Any:
    """The column that says where a dataset's rows are in its table, after `shuffle` or `select`; or None."""
    return None if dataset._indices is None else dataset._indices.column(0)


def is_split_by_node(stream: Any) -> bool:
    return getattr(getattr(stream, "_distributed", None), "world_size", 1) > 1


def stream_generators(stream: Any) -> Iterator[Any]:
    """The random generator, or None, of each step that a stream is made of."""
    steps = [getattr(stream, "_ex_iterable", None)]
    for step in steps:
        yield getattr(step, "generator", None)
        steps += [*filter(None, [getattr(step, "ex_iterable", None)]), *getattr(step, "ex_iterables", ())]


def has_json_feature() -> bool:
    """Whether `datasets` is new enough to store a value as JSON."""
    import datasets

    return hasattr(datasets, "Json")


def copies_keep_seeds() -> bool:
    """Before NumPy 2, a copy of a generator forgets the seed that it began with."""
    import numpy as np

    return int(np.__version__.split(".")[0]) >= 2


def ray_without_api_server() -> contextlib.AbstractContextManager[Any]:
    """While in force, a new head node starts no API server.

    With the dashboard off, that process has only the usage report to run, which asks the metadata addresses of three
    clouds even when it is disabled. Ray has no setting that leaves the process out.
    """
    from unittest import mock

    import ray

    node = getattr(getattr(getattr(ray, "_private", None), "node", None), "Node", None)
    if not hasattr(node, "start_api_server"):
        raise HfpadError(
            f"hfpad cannot start Ray {ray.__version__} without its requests to cloud metadata addresses. "
            "Start a cluster yourself, and give its address, as in --ray auto."
        )
    return mock.patch.object(node, "start_api_server")


# transformers' tokenizers, models and pipelines

PAD_METHODS = ("pad", "_pad")
ENCODE_METHODS = ("__call__", "encode", "_encode_plus", "_convert_encoding", "prepare_for_model", *PAD_METHODS)
"""A tokenizer that overrides none of these does what hfpad's own code does, which may then take its place."""


def has_target_mode(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "_switch_to_target_mode")


def switch_to_targets(tokenizer: Any) -> None:
    """For good. `text_target` switches modes inside each call, which threads could not share."""
    tokenizer._switch_to_target_mode()
    tokenizer._in_target_context_manager = True


def attention_of(config: Any) -> Any:
    """The name of a config's attention implementation, which has a public setter only."""
    return getattr(config, "_attn_implementation", None)


class SdpaAlias(str):
    """Another name in the registry of attention functions, which still says yes to `name == "sdpa"`.

    Other code asks that to learn which kernel runs: TRL before it rounds widths for cuDNN, and Gemma 4 before it drops
    queries. The hash and `!=` stay those of the text. So the registry finds this entry, `set_attn_implementation` can
    still set "sdpa", and context parallelism, which would replace the attention, still refuses it.
    """

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other in ("sdpa", str(self))


def force_attention(config: Any, name: str | dict[str, str] | None) -> None:
    """Set it without the checks of `set_attn_implementation`."""
    config._attn_implementation = name


def can_set_attention(model: transformers.PreTrainedModel) -> bool:
    """Whether `set_attn_implementation` would act. transformers guesses that from the model's source text."""
    return model._can_set_attn_implementation()


def marked_mask(numbers: torch.Tensor) -> torch.Tensor:
    """From each token's sequence, a padding mask that also says where later sequences begin: `1 1 1 1.5 1`.

    A mixer must learn the boundaries from an argument, since gradient checkpointing runs it again with nothing else.
    The mask is the only one that every hybrid passes down, and they drop a mask of ones. As booleans or as integers
    this one still says "no padding".
    """
    return 1 + numbers.diff(prepend=numbers[:, :1]).float() / 2


def marked_starts(mask: torch.Tensor) -> torch.Tensor:
    return mask > 1


def undo_rescaling(module: Any) -> None:
    """RWKV divides its weights in place when it first runs in evaluation mode. In training mode, this restores them."""
    module.training = True
    module._rescale_layers()


def frame_counter(model: transformers.PreTrainedModel) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """What turns the lengths of a CTC model's inputs into those of its logits."""
    names = ("_get_feat_extract_output_lengths", "_get_subsampling_output_length")
    return next((getattr(model, name) for name in names if hasattr(model, name)), None)


def register_removed_pipeline(task: str, kind: Any, **options: Any) -> None:
    """Register a pipeline under the name of a task that transformers has removed."""
    pipelines = importlib.import_module("transformers.pipelines")
    getattr(pipelines, "REMOVED_TASKS", {}).pop(task, None)  # It refuses those before it looks in the registry.
    if pipelines.PIPELINE_REGISTRY.supported_tasks.get(task, {}).get("impl") is not kind:
        pipelines.PIPELINE_REGISTRY.register_pipeline(task, kind, **options)
        del kind._registered_impl  # With this mark, `save_pretrained` would copy its file as custom code.


def pipeline_defaults(pipeline: transformers.Pipeline) -> tuple[dict[str, Any], ...]:
    """The options that a pipeline was made with, for each of its three stages."""
    forward = {"batch_size": pipeline._batch_size, **pipeline._forward_params}
    return pipeline._preprocess_params, forward, pipeline._postprocess_params


# transformers' Trainer

_NEEDED = (
    "_get_collator_with_removed_columns",
    "_get_train_sampler",
    "_prepare_inputs",
    "_remove_unused_columns",
    "_set_signature_columns_if_needed",
    "_signature_columns",
    "_track_num_input_tokens",
    "_train_batch_size",
    "gather_function",
)


def check_private_names(trainer: transformers.Trainer) -> None:
    """Refuse a release of transformers that has lost one of the names used here."""
    import transformers

    for name in _NEEDED:
        if not hasattr(trainer, name):
            raise HfpadError(
                f"The Trainer of transformers {transformers.__version__} has no {name}, which hfpad's Trainers need. "
                "Upgrade hfpad, or install an earlier transformers."
            )


def train_batch_size(trainer: transformers.Trainer) -> int:
    """The batch size in force, which `auto_find_batch_size` lowers."""
    return trainer._train_batch_size


def has_own_sampler(trainer: transformers.Trainer) -> bool:
    import transformers

    return type(trainer)._get_train_sampler is not transformers.Trainer._get_train_sampler


def worker_options(args: transformers.TrainingArguments) -> tuple[bool, str | None]:
    """`dataloader_in_order` and `dataloader_multiprocessing_context`, which older releases lack."""
    return getattr(args, "dataloader_in_order", True), getattr(args, "dataloader_multiprocessing_context", None)


def align_special_tokens(model: torch.nn.Module, tokenizer: transformers.PreTrainedTokenizerBase) -> None:
    """Give a model's configs the tokenizer's EOS, BOS and pad ids, as `Trainer.train` does."""
    import transformers

    transformers.trainer_utils.align_special_tokens(model, tokenizer)


def without_unused_columns(trainer: transformers.Trainer, dataset: Any, collate: Any) -> tuple[Any, Any]:
    """A dataset and a collator that leave out what `remove_unused_columns` would."""
    import datasets

    if isinstance(dataset, datasets.Dataset):
        return trainer._remove_unused_columns(dataset), collate
    return dataset, trainer._get_collator_with_removed_columns(collate)


def keeping_columns(trainer: transformers.Trainer, names: Sequence[str]) -> dict[str, Any]:
    """The attributes under which `remove_unused_columns` leaves these columns too."""
    trainer._set_signature_columns_if_needed()
    return {"_signature_columns": [*trainer._signature_columns, *names]}


def accumulating(micro_batches: int) -> dict[str, Any]:
    """The attributes that the training loop sets for a step of so many micro-batches."""
    return {"current_gradient_accumulation_steps": micro_batches}


def not_counting() -> dict[str, Any]:
    """The attributes under which `prediction_step` counts no targets, for which it would wait for other ranks."""
    return {"_get_num_items_in_batch": lambda *args: None}


def not_dividing() -> dict[str, Any]:
    """The attributes under which `training_step` leaves a loss undivided. The flag came with transformers 5.19."""
    import transformers

    has_flag = hasattr(transformers.Trainer, "loss_is_scaled_for_ga")
    return {"loss_is_scaled_for_ga": True} if has_flag else accumulating(1)


def prepared_inputs(trainer: transformers.Trainer, batch: Any) -> Any:
    """A batch as `compute_loss` gets it."""
    return trainer._prepare_inputs(batch)


def gathering_with(gather: Callable[[Any], Any]) -> dict[str, Any]:
    """The attributes that make the evaluation loop gather its outputs with this function."""
    return {"gather_function": gather}


def generation_arguments(trainer: transformers.Trainer) -> dict[str, Any]:
    """What `Seq2SeqTrainer.evaluate` or `predict` was given for `generate`."""
    return dict(getattr(trainer, "_gen_kwargs", {}))


# TRL


def preparing_through(
    trainer: transformers.Trainer, function: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """For a while, the Trainer prepares a batch with `function(its own method, batch)`."""
    return overriding(trainer, _prepare_inputs=partial(function, trainer._prepare_inputs))


def has_rollouts(trainer: transformers.Trainer) -> bool:
    """Whether it generates completions for several micro-batches at once, as GRPO, RLOO and distillation do."""
    return all(hasattr(trainer, name) for name in ("_generate_and_score_completions", "_buffered_inputs", "_step"))


def generating_through(trainer: Any, function: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """For a while, it generates with `function(its own method, prompts)`."""
    return overriding(
        trainer, _generate_and_score_completions=partial(function, trainer._generate_and_score_completions)
    )


def nothing_buffered() -> dict[str, Any]:
    """The attributes under which it generates at its next micro-batch."""
    return {"_buffered_inputs": None, "_step": 0}


@contextlib.contextmanager
def without_generating(trainer: Any, micro_batches: int) -> Iterator[None]:
    """For a while, a Trainer that would generate takes its batches as they are, so many to a step.

    GRPO and its like generate as they prepare a batch. GKD does so in a share `lmbda` of its steps, or under `seq_kd`.
    """
    with contextlib.ExitStack() as stack:
        if has_rollouts(trainer):
            stack.enter_context(preparing_through(trainer, lambda stock, batch: batch))
            stack.enter_context(overriding(trainer.args, steps_per_generation=micro_batches))
        elif hasattr(trainer, "lmbda") and hasattr(trainer, "seq_kd"):
            stack.enter_context(overriding(trainer, lmbda=-1, seq_kd=False))
        yield


def buffered_rollouts(trainer: Any) -> tuple[list[Any], list[tuple[int, ...]]]:
    """Its own list of the micro-batches that it has just generated, and the optimizer steps that will use each."""
    batches, uses = trainer._buffered_inputs, getattr(trainer, "num_iterations", 1)
    first, size = trainer._step - trainer._step % (len(batches) * uses), trainer.args.gradient_accumulation_steps
    passes = [range(first + number, first + uses * len(batches), len(batches)) for number in range(len(batches))]
    return batches, [tuple(each // size for each in its) for its in passes]


def setting_by_micro_batch(trainer: Any) -> str | None:
    """The setting, if any, under which its loss is normalised or thresholded within each micro-batch."""
    settings = {
        "loss_type='bnpo'": getattr(trainer, "loss_type", None) == "bnpo",
        "top_entropy_quantile": getattr(trainer, "top_entropy_quantile", 1) < 1,
        "an entropy bonus": getattr(trainer, "_entropy_bonus_enabled", False),
        "a router's loss": getattr(trainer, "aux_loss_enabled", False),
    }
    return next((name for name, is_set in settings.items() if is_set), None)
