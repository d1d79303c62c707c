"""`padding_free`: changing a model so that it spends nothing on padding, and checking that its answers stay."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import TypeVar

import torch
import transformers
from transformers import PreTrainedModel

from hfpad import _compat
from hfpad.errors import HfpadError
from hfpad.modeling.facts.backbone import inner_decoder, module_under_head
from hfpad.modeling.facts.model_facts import ModelFacts, unwrap
from hfpad.modeling.facts.structure import has_activated_lora, virtual_tokens
from hfpad.modeling.model_state import ATTENTION_PREFIX, input_device, is_half_precision, own_attention, unnoticed
from hfpad.modeling.padding_free.attention import BASES
from hfpad.modeling.padding_free.flat_forward import FlatForward
from hfpad.modeling.padding_free.flat_probe import FlatTrial
from hfpad.modeling.padding_free.varlen import has_kernel
from hfpad.modeling.probes.probe import BatchFails, ModelProbe
from hfpad.modeling.sharding import root_gathered
from hfpad.modeling.threads import turn

M = TypeVar("M", bound=torch.nn.Module)

_RANDOM = re.compile("drop|jitter")
_UNSEEN = {  # Settings whose effect a short probe may not show.
    "attn_temperature_tuning": "it scales attention by a token's column",
    "token_dropout": "it scales embeddings by the share of mask tokens in the whole row",
}


def padding_free(model: M, *, enabled: bool = True, share_prefixes: bool = False) -> M:
    """Make a model run sequences end to end, each seeing only itself. It is changed in place, and returned.

    A decoder then takes the flat batches of `Padding("free")`. An encoder takes ordinary padded batches, and skips
    the padding. The model is checked as it is, so first move it to its device and dtype.

    Args:
        model: A transformers model, or a wrapper around one, such as PEFT's.
        enabled: False undoes it.
        share_prefixes: Compute the tokens that rows of a batch begin with alike only once, in padded batches too. A
            model that cannot, such as an encoder or a hybrid, only skips the padding. A decoder then returns a cache
            only for `use_cache=True`, and under dropout a shared token has the same noise in all its rows. Equal
            images go through the vision tower once, and only their tokens count as alike.

    Raises:
        HfpadError: If its answers would change, or if it could not be tried. The model is then as it was.
    """
    with turn(inner := unwrap(model), alone=True), root_gathered(model):
        restore = restorer_of(model)
        _undo(inner)
        try:
            if enabled and (fault := _fault_in_design(model) or _install(model, share_prefixes)):
                raise HfpadError(
                    f"{type(inner).__name__} cannot run without padding: {fault}. Use length grouping instead, with "
                    "max_tokens or train_sampling_strategy='group_by_length', and a policy without Padding('free')."
                )
        except BaseException:
            restore()
            raise
    return model


def restorer_of(model: torch.nn.Module) -> Callable[[], None]:
    """A function that takes back every later call to `padding_free`."""
    inner, forward = unwrap(model), flat_forward_of(model)
    configs = [module.config for module in inner.modules() if isinstance(module, PreTrainedModel)]
    attentions = [_compat.attention_of(config) for config in configs]

    def restore() -> None:
        _undo(inner)
        if forward:
            forward.attach(model)
        for config, attention in zip(configs, attentions, strict=True):  # Each sets those inside it, which follow it.
            _compat.force_attention(config, attention)

    return restore


def padding_free_for_training(
    model: torch.nn.Module, share_prefixes: bool | None, *, neftune: bool, own_loss: bool
) -> None:
    """`padding_free`, as a Trainer calls it.

    With `share_prefixes=None`, a model that the user has set to share goes on doing so. Any other shares where the
    expected gradient stays the same. That rules out NEFTune, whose scale is a row's own, and dropout under a loss of
    the user's, which may compare two noisy copies of a row, as SimCSE and R-Drop do.
    """
    backbone = module_under_head(model)
    before = FlatForward.on(backbone)
    if share_prefixes is None and before and before.shares_prefixes and not before.keeps_padding:
        share_prefixes = True
    is_unasked = share_prefixes is None and not neftune and not (own_loss and _has_dropout(model))
    padding_free(model, share_prefixes=share_prefixes or is_unasked)
    if is_unasked and (forward := FlatForward.on(backbone)):  # The user may yet want a padded batch's cache.
        forward.keeps_padding = unwrap(model).can_generate() and not virtual_tokens(model)


def _has_dropout(model: torch.nn.Module) -> bool:
    """In a layer, or as a rate that a module or the config keeps, as for attention."""
    rates = (
        value
        for holder in (*model.modules(), unwrap(model).config.get_text_config())
        for name, value in vars(holder).items()
        if _RANDOM.search(type(holder).__name__.lower() if name == "p" else name)
    )
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def flat_forward_of(model: torch.nn.Module) -> FlatForward | None:
    return FlatForward.on(module_under_head(model))


def is_padding_free(model: torch.nn.Module) -> bool:
    return flat_forward_of(model) is not None


def shares_prefixes(model: torch.nn.Module) -> bool:
    """Whether `padding_free` was asked to share prefixes, and found that this model can."""
    forward = flat_forward_of(model)
    return forward is not None and forward.shares_prefixes


def _install(wrapper: torch.nn.Module, share_prefixes: bool) -> str | None:
    """Change a model and probe it. Returns what is wrong with it, if anything."""
    model = unwrap(wrapper)
    backbone = module_under_head(model)
    probe = ModelProbe(model)
    with probe.trial():
        trial = FlatTrial(probe, model, backbone)
    forward = FlatForward(model, backbone, _text_attention(backbone), trial.mixers)
    with unnoticed():
        attach(forward, wrapper)
    with probe.trial():
        try:
            fault = trial.attempt(lambda: _fault_in_use(model, forward, trial))
        except BatchFails as failure:
            fault = f"a flat batch fails in it ({failure})"
        forward.takes_token_types = not fault and trial.allows(trial.can_take_token_types)
        if share_prefixes and not fault:
            may_share = not forward.mixers and not virtual_tokens(wrapper)  # A mixer's state cannot be gathered.
            forward.shares_prefixes = may_share and trial.allows(trial.can_share)
            forward.keeps_padding, forward.shares_items = False, True
        if forward.inner and not fault:
            forward.inner.is_trusted = trial.allows(trial.can_nest)
            forward.inner.takes_axes = forward.inner.is_trusted and trial.allows(trial.can_take_axes)
        fault = fault or _choose_kernels(model, forward, trial)
    return "its attention cannot be replaced" if fault and not _compat.can_set_attention(model) else fault


def _fault_in_use(model: PreTrainedModel, forward: FlatForward, trial: FlatTrial) -> str | None:
    if trial.leaks() and (forward.attention in BASES or not _only_tiles_leak(model, forward, trial)):
        return "a layer other than attention mixes neighbouring tokens, so examples would see each other"
    error = trial.error()
    return f"its outputs differ from those of each example alone, by {error:.0%}" if error else None


def _only_tiles_leak(model: PreTrainedModel, forward: FlatForward, trial: FlatTrial) -> bool:
    """FlashAttention 3 and 4 load whole tiles of values, so NaN crosses over where no number would."""
    flash, forward.attention = forward.attention, "eager"
    _compat.force_attention(model.config, _renamed(model.config, flash, ATTENTION_PREFIX + "eager"))
    try:
        leaks = trial.leaks()
    finally:
        forward.attention = flash
        _compat.force_attention(model.config, _renamed(model.config, ATTENTION_PREFIX + "eager", flash))
    return not leaks and trial.kernels_hold()


def _choose_kernels(model: PreTrainedModel, forward: FlatForward, trial: FlatTrial) -> str | None:
    """Turn on each kernel that proves to keep sequences apart. Returns a fault if one cannot be done without."""
    has_kernels = not forward.mixers or all(_try_mixers(model, forward, trial, mode) for mode in (False, True))
    if not has_kernels and transformers.integrations.is_deepspeed_zero3_enabled():
        return "without their own kernels its mixers run more often on one rank than on another, and ZeRO-3 would hang"

    forward.may_fuse, device = True, input_device(model)
    if forward.attention == "sdpa" and has_kernel(device):
        # A model in float32 comes to the kernel too, once it is trained in mixed precision.
        mixed = contextlib.nullcontext() if is_half_precision(model) else torch.autocast(device.type, torch.bfloat16)
        with mixed:
            forward.may_fuse = trial.allows(trial.kernels_hold) and (
                not forward.shares_prefixes or trial.allows(trial.can_share)
            )
    return None


def _try_mixers(model: PreTrainedModel, forward: FlatForward, trial: FlatTrial, is_training: bool) -> bool:
    """Whether the mixers' kernels keep sequences apart in this mode. Mamba's layers take other ones in training."""
    model.train(is_training)
    forward.renew()
    for module in model.modules():  # The kernels stay, and dropout goes.
        module.training = False
    for mixer in forward.mixers:
        mixer.module.training = is_training
        mixer.trust_kernels(True)
    if not (holds := trial.allows(trial.kernels_hold)):
        for mixer in forward.mixers:
            mixer.trust_kernels(False)
    model.eval()
    return holds


def attach(forward: FlatForward, wrapper: torch.nn.Module) -> None:
    forward.attach(wrapper)
    if (own := forward.attention) in BASES:
        name = ATTENTION_PREFIX + own
        _rename_attention(unwrap(wrapper), own, _compat.SdpaAlias(name) if own == "sdpa" else name)


def _undo(model: PreTrainedModel) -> None:
    if forward := FlatForward.on(module_under_head(model)):
        forward.detach()
        _rename_attention(model, ATTENTION_PREFIX + forward.attention, forward.attention)


def _text_attention(backbone: PreTrainedModel) -> str:
    """The attention implementation of the layers that run flat."""
    return own_attention(inner_decoder(backbone) or backbone)


def _rename_attention(model: PreTrainedModel, old: str, new: str) -> None:
    if _compat.can_set_attention(model):
        model.set_attn_implementation(_renamed(model.config, old, new))
    else:  # That can be wrong. The probe will tell.
        _compat.force_attention(model.config, _renamed(model.config, old, new))


def _renamed(config: transformers.PreTrainedConfig, old: str, new: str) -> str | dict[str, str]:
    """The setting that replaces one attention implementation. A part that has another, as a tower may, keeps it."""
    parts = {"": config, **{key: getattr(config, key) for key in config.sub_configs}}
    names = {key: _compat.attention_of(part) or old for key, part in parts.items() if part is not None}
    names = {key: new if str(name) == old else name for key, name in names.items()}
    return names if len(set(names.values())) > 1 else names[""]


def _fault_in_design(wrapper: torch.nn.Module) -> str | None:
    model = unwrap(wrapper)
    backbone = module_under_head(model)
    attention = _text_attention(backbone)
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder"
    if ModelFacts.of(backbone).positions != "supplied":
        return "it takes no position ids, so it cannot be told where a sequence begins"
    if attention not in BASES and "flash" not in attention:
        return f"it runs on {attention}, not on sdpa, eager or FlashAttention"
    if has_activated_lora(model):
        return "its activated LoRA counts columns from the end of each row"
    config = model.config.get_text_config()
    return next((fault for setting, fault in _UNSEEN.items() if getattr(config, setting, False)), None)
