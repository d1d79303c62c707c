"""The probe behind `padding_free`: a few sequences in one row, against each of them alone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from hfpad.modeling.facts.model_facts import ModelFacts
from hfpad.modeling.facts.structure import forward_parameters
from hfpad.modeling.model_state import input_device, relative_error, tolerance_of
from hfpad.modeling.padding_free.flat_forward import FlatForward
from hfpad.modeling.padding_free.flat_ids import FlatIds
from hfpad.modeling.padding_free.mixers import find_mixers

_LENGTHS = (9, 48, 7, 2, 9)
_KERNEL_LENGTH = 150  # torch's varlen_attn takes another kernel past 128 tokens, and the mixers work in chunks of 64.
_SUSPECT = 2  # The sequence that is watched for leaks. It has neighbours on both sides.


class FlatProbe:
    """A few sequences, and what the unchanged model made of each alone. Make it and use it inside `on_trial`.

    Attributes:
        mixers: The mixers that text goes through. Those of an audio tower, say, are left out.
    """

    def __init__(self, model: Any, backbone: Any) -> None:
        self._backbone, self._embedding = backbone, model.get_input_embeddings()
        self._generates = model.can_generate()
        self._model = model if self._generates else backbone
        size, limit = model.config.get_text_config().vocab_size, ModelFacts.of(model).max_length or _KERNEL_LENGTH
        generator, device = torch.Generator().manual_seed(0), input_device(model)
        *self._rows, self._long_row = (  # Special tokens are at the ends of a vocabulary.
            torch.randint(size // 4, size // 2 + 1, (min(length, limit),), generator=generator).to(device)
            for length in (*_LENGTHS, _KERNEL_LENGTH)
        )
        # A model may look for its special tokens in the whole row, so one sequence is full of them.
        special = (getattr(model.config, f"{name}_token_id", None) for name in ("mask", "sep", "eos", "bos"))
        for place, number in enumerate(number for number in special if isinstance(number, int) and number < size):
            self._rows[1][place + 1 :: 6] = number

        used: dict[torch.nn.Module, None] = {}
        with contextlib.ExitStack() as hooks:
            for mixer in find_mixers(backbone):
                hooks.enter_context(mixer.register_forward_pre_hook(lambda module, _: used.setdefault(module)))
            self._alone = [self._model(input_ids=row[None]) for row in self._rows]
        self.mixers = list(used)

    def leaks(self) -> bool:
        """Turn one sequence into NaN. However weak a leak is, even through weights of zero, NaN gets through."""

        def poison(module: Any, args: Any, embedded: torch.Tensor) -> torch.Tensor:
            embedded = embedded.clone()
            embedded[0].split([len(row) for row in self._rows])[_SUSPECT].fill_(torch.nan)
            return embedded

        with self._embedding.register_forward_hook(poison):
            outputs = self._flat(self._rows)
        return any(output.isnan().any() for number, output in enumerate(outputs) if number != _SUSPECT)

    def error(self) -> float:
        """The largest difference from a sequence alone, or 0 if rounding explains it."""
        error = max(relative_error(*pair) for pair in self._runs())
        return error if error > tolerance_of(self._model) else 0.0

    def can_share(self) -> bool:
        """Whether rows that branch off one another, repeat one or end inside one give what they give unshared."""
        trunk, other = self._rows[1], self._rows[0]
        branch = torch.cat([trunk[: len(trunk) * 3 // 4], other])[: len(trunk)]
        rows = [branch, trunk, other, trunk[: len(trunk) // 2], torch.cat([branch[:-3], other[:1]]), trunk]
        with self._set(shares_prefixes=False):
            expected = self._flat(rows)
        with self._set(shares_prefixes=True):
            return max(map(relative_error, self._flat(rows), expected)) <= tolerance_of(self._model)

    def can_take_token_types(self) -> bool:
        """Whether token types other than 0 do what they do alone. Some decoders make a mask of them, by column."""
        if hasattr(self._backbone.config, "type_vocab_size") or "token_type_ids" not in forward_parameters(
            self._backbone
        ):
            return True  # It looks them up in a table, which may have only one row, or it ignores them.
        rows = self._rows[0], self._rows[_SUSPECT]
        types = torch.zeros_like(rows[0]), torch.ones_like(rows[1])
        with self._set(takes_token_types=True):
            flat = self._flat(rows, token_type_ids=torch.cat(types)[None])[1]
        return relative_error(flat, self._single(rows[1], token_type_ids=types[1][None])) <= tolerance_of(self._model)

    def kernels_hold(self) -> bool:
        """Whether a long flat row gives the outputs and gradients of its sequences alone, and no gradient crosses over.

        NaN cannot test a kernel, which may read a whole tile and multiply what it should not see by zero. A gradient
        can: that of a sequence whose output is not used must be exactly zero, in any precision.
        """
        rows = [*self._rows, self._long_row]
        used, lengths = [*rows[:_SUSPECT], *rows[_SUSPECT + 1 :]], [len(row) for row in rows]

        def run_flat() -> torch.Tensor:
            return torch.cat([output for number, output in enumerate(self._flat(rows)) if number != _SUSPECT])

        outputs, gradient = self._with_gradient(run_flat)
        gradients, tolerance = list(gradient.split(lengths)), tolerance_of(self._model)
        if gradients.pop(_SUSPECT).any():
            return False
        for row, *flat in zip(used, outputs.split([len(row) for row in used]), gradients, strict=True):
            forward_error, backward_error = map(relative_error, flat, self._with_gradient(partial(self._single, row)))
            if forward_error > tolerance or backward_error > 3 * tolerance:  # A gradient is rounded on both ways.
                return False
        return True

    def _with_gradient(self, run: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """What `run` gives, and the gradient of a fixed mix of that at the embeddings. No weight's `grad` is set."""
        leaves = []

        def cut(module: Any, args: Any, embedded: torch.Tensor) -> torch.Tensor:
            leaves.append(embedded.detach().requires_grad_())
            return leaves[-1].clone()

        with torch.enable_grad(), self._embedding.register_forward_hook(cut):
            output = run()
            mix = torch.arange(output.shape[-1], device=output.device).cos()
            [gradient] = torch.autograd.grad((output * mix).sum(), leaves[0])
        return output.detach(), gradient[0]

    def _single(self, row: torch.Tensor, **inputs: torch.Tensor) -> torch.Tensor:
        return _first(self._model(input_ids=row[None], **inputs))[0]

    def _flat(self, rows: Sequence[torch.Tensor], **inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        ids, lengths = torch.cat(list(rows))[None], [len(row) for row in rows]
        bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=ids.device)
        positions = torch.cat([torch.arange(length, device=ids.device) for length in lengths])[None]
        with self._set(pools=False):  # The head is not being run.
            output = self._model(
                input_ids=ids.as_subclass(FlatIds), position_ids=positions, cu_seq_lens_q=bounds, **inputs
            )
        return _first(output)[0].split(lengths)

    @contextlib.contextmanager
    def _set(self, **settings: bool) -> Iterator[None]:
        own = vars(FlatForward.on(self._backbone))
        before = {name: own[name] for name in settings}
        own.update(settings)
        try:
            yield
        finally:
            own.update(before)

    def _runs(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Pairs of what the changed model gives, and what it should."""
        expected = [_first(alone)[0] for alone in self._alone]
        yield from zip(self._flat(self._rows), expected, strict=True)
        if self._generates:
            return
        pad = torch.nn.utils.rnn.pad_sequence
        mask = pad([torch.ones_like(row) for row in self._rows], batch_first=True)
        output = self._model(input_ids=pad(self._rows, batch_first=True), attention_mask=mask)
        hidden = _first(output)
        yield hidden[mask.to(hidden.device) == 1], torch.cat(expected)
        if getattr(output, "pooler_output", None) is not None:
            yield output.pooler_output, torch.cat([alone.pooler_output for alone in self._alone])


def _first(output: Any) -> torch.Tensor:
    """The logits or the hidden states. A mixture of experts puts its auxiliary loss before them."""
    return next(part for part in output[:] if torch.is_tensor(part) and part.ndim == 3)
