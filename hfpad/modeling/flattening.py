"""`padding_free`: changing a model so that it spends nothing on padding, and checking that its answers stay."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
import transformers

from hfpad.errors import HfpadError
from hfpad.modeling.attention import BASES, PREFIX
from hfpad.modeling.facts import ModelFacts, unwrap
from hfpad.modeling.flat_forward import FlatForward
from hfpad.modeling.flat_ids import FlatIds

M = TypeVar("M")

_PROBE_LENGTHS = (9, 48, 7, 2, 9)
_POISONED = 2
_UNSEEN = {  # Settings whose effect a short probe may not show.
    "attn_temperature_tuning": "it scales attention by a token's column",
    "token_dropout": "it scales embeddings by the share of mask tokens in the whole row",
}
# The size of an error, against that of the output. A position that is wrong makes it about 1.
_TOLERANCE = 5e-3
_TOLERANCE_IN_HALF_PRECISION = 0.1


def padding_free(model: M, *, enabled: bool = True) -> M:
    """Make a model run sequences end to end, each seeing only itself. It is changed in place, and returned.

    A decoder then takes the flat batches of `Padding("free")`. An encoder takes ordinary padded batches, and skips
    the padding. The model is checked as it is, so first move it to its device and dtype.

    Args:
        model: A transformers model, or a wrapper around one, such as PEFT's.
        enabled: False undoes it.

    Raises:
        HfpadError: If its answers would change. The model is then as it was.
    """
    inner = unwrap(model)
    _undo(inner)
    if not enabled:
        return model
    backbone = _backbone_of(inner)
    with _probing(inner):
        fault = _fault_in_design(inner, backbone)
        if fault is None:
            probe = _Probe(inner, backbone)
            forward = FlatForward(inner, backbone, _attention_of(backbone))
            try:
                fault = _install(inner, forward, probe)
            except BaseException:
                _undo(inner)
                raise
    if fault is not None:
        _undo(inner)
        raise HfpadError(
            f"{type(inner).__name__} cannot run without padding: {fault}. Use length grouping instead, "
            "with max_tokens or train_sampling_strategy='group_by_length', and a policy without Padding('free')."
        )
    return model


def is_padding_free(model: Any) -> bool:
    return isinstance(vars(_backbone_of(unwrap(model))).get("forward"), FlatForward)


def _backbone_of(model: Any) -> Any:
    """The module that goes from ids to hidden states. OPT's head reaches past its base model to a decoder."""
    decoder = getattr(model.base_model, "decoder", None)
    return decoder if isinstance(decoder, transformers.PreTrainedModel) else model.base_model


def _attention_of(backbone: Any) -> str:
    return (backbone.config._attn_implementation or "eager").removeprefix(PREFIX)


def _install(model: Any, forward: FlatForward, probe: _Probe) -> str | None:
    forward.install()
    if forward.attention in BASES:
        _set_attention(model, PREFIX + forward.attention)
    fault = probe.fault()
    if fault and not model._can_set_attn_implementation():
        return "its attention cannot be replaced"
    if fault and model.device.type == "cuda":  # It may be the kernel's.
        forward.may_fuse = False
        fault = probe.fault()
    return fault


def _undo(model: Any) -> None:
    backbone = _backbone_of(model)
    if is_padding_free(model):
        backbone.forward.remove()
        _set_attention(model, _attention_of(backbone))


def _set_attention(model: Any, name: str) -> None:
    if model._can_set_attn_implementation():
        model.set_attn_implementation(name)
    else:  # That is a guess from its source text, and can be wrong. The probe will tell.
        model.config._attn_implementation = name


def _fault_in_design(model: Any, backbone: Any) -> str | None:
    attention = _attention_of(backbone)
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder"
    if ModelFacts.of(backbone).positions != "supplied":
        return "it takes no position ids, so it cannot be told where a sequence begins"
    if attention not in BASES and "flash" not in attention:
        return f"it runs on {attention}, not on sdpa, eager or FlashAttention"
    config = model.config.get_text_config()
    return next((fault for setting, fault in _UNSEEN.items() if getattr(config, setting, False)), None)


@contextlib.contextmanager
def _probing(model: Any) -> Iterator[None]:
    """No dropout, no gradients, and no trace in the random state."""
    modes, device = {module: module.training for module in model.modules()}, model.device
    devices = [] if device.type in ("cpu", "meta") else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"), torch.no_grad():
            model.eval()
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _first(output: Any) -> torch.Tensor:
    """The logits or the hidden states. A mixture of experts puts its auxiliary loss before them."""
    return next(part for part in output[:] if torch.is_tensor(part) and part.ndim == 3)


class _Probe:
    """A few sequences, and what the unchanged model made of each alone."""

    def __init__(self, model: Any, backbone: Any) -> None:
        self._embedding = model.get_input_embeddings()
        self._generates = model.can_generate()
        self._model = model if self._generates else backbone
        size, limit = model.config.get_text_config().vocab_size, ModelFacts.of(model).max_length or max(_PROBE_LENGTHS)
        generator = torch.Generator().manual_seed(0)
        self._rows = [  # Special tokens are at the ends of a vocabulary.
            torch.randint(size // 4, size // 2 + 1, (min(length, limit),), generator=generator).to(model.device)
            for length in _PROBE_LENGTHS
        ]
        self._lengths = [len(row) for row in self._rows]
        # A model may look for its special tokens in the whole row, so one sequence is full of them.
        special = (getattr(model.config, f"{name}_token_id", None) for name in ("mask", "sep", "eos", "bos"))
        for place, number in enumerate(number for number in special if isinstance(number, int) and number < size):
            self._rows[1][place + 1 :: 6] = number
        self._alone = [self._model(input_ids=row[None]) for row in self._rows]
        is_half = torch.is_autocast_enabled(model.device.type) or model.dtype.itemsize < 4
        self._tolerance = _TOLERANCE_IN_HALF_PRECISION if is_half else _TOLERANCE

    def fault(self) -> str | None:
        """What is wrong with the changed model, if anything."""
        try:
            if self._leaks():
                return "a layer other than attention mixes neighbouring tokens, so examples would see each other"
            error = max(map(self._error, self._runs()))
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:
            return f"a flat batch fails in it ({type(failure).__name__}: {failure})"
        return (
            None if error <= self._tolerance else f"its outputs differ from those of each example alone, by {error:.0%}"
        )

    def _leaks(self) -> bool:
        """Turn one sequence into NaN. However weak a leak is, even through weights of zero, NaN gets through."""
        start = sum(self._lengths[:_POISONED])

        def poison(module: Any, args: Any, embedded: torch.Tensor) -> torch.Tensor:
            embedded = embedded.clone()
            embedded[:, start : start + self._lengths[_POISONED]] = torch.nan
            return embedded

        with self._embedding.register_forward_hook(poison):
            outputs = self._flat()
        return any(output.isnan().any() for number, output in enumerate(outputs) if number != _POISONED)

    def _flat(self) -> Sequence[torch.Tensor]:
        ids = torch.cat(self._rows)[None]
        bounds = torch.tensor([0, *self._lengths], device=ids.device).cumsum(0).int()
        positions = torch.cat([torch.arange(length, device=ids.device) for length in self._lengths])[None]
        forward = _backbone_of(self._model).forward
        pools, forward.pools = forward.pools, False  # The head is not being run.
        try:
            output = self._model(input_ids=ids.as_subclass(FlatIds), position_ids=positions, cu_seq_lens_q=bounds)
        finally:
            forward.pools = pools
        return _first(output)[0].split(self._lengths)

    def _runs(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Pairs of what the changed model gives, and what it should."""
        expected = [_first(alone)[0] for alone in self._alone]
        yield from zip(self._flat(), expected, strict=True)
        if self._generates:
            return
        pad = torch.nn.utils.rnn.pad_sequence
        mask = pad([torch.ones_like(row) for row in self._rows], batch_first=True)
        output = self._model(input_ids=pad(self._rows, batch_first=True), attention_mask=mask)
        yield _first(output)[mask == 1], torch.cat(expected)
        if getattr(output, "pooler_output", None) is not None:
            yield output.pooler_output, torch.cat([alone.pooler_output for alone in self._alone])

    @staticmethod
    def _error(pair: tuple[torch.Tensor, torch.Tensor]) -> float:
        actual, expected = (values.double() for values in pair)
        return float(((actual - expected).norm() / expected.norm().clamp(min=1e-30)).nan_to_num(torch.inf))
