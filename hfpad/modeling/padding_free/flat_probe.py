"""The questions that `padding_free` puts to the probe: a few sequences in one row, against each of them alone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel

from hfpad.batches.layout import BatchLayout
from hfpad.modeling.facts.model_facts import ModelFacts
from hfpad.modeling.facts.structure import forward_parameters
from hfpad.modeling.padding_free.flat_forward import FlatForward
from hfpad.modeling.padding_free.flat_ids import FlatIds
from hfpad.modeling.padding_free.mixers import find_mixers
from hfpad.modeling.probes.probe import BatchFails, ModelProbe, answer_in
from hfpad.modeling.sharding import has_shards
from hfpad.modeling.threads import attribute_set, in_this_thread

T = TypeVar("T")

_LENGTHS = (9, 48, 7, 2, 9)
_KERNEL_LENGTH = 150  # torch's varlen_attn takes another kernel past 128 tokens, and the mixers work in chunks of 64.
_SUSPECT = 2  # The sequence that is watched for leaks. It has neighbours on both sides.


class FlatTrial:
    """A few sequences, and what the unchanged model made of each alone. Make it and use it inside `probe.trial()`.

    Attributes:
        mixers: The mixers that text goes through. Those of an audio tower, say, are left out.
    """

    def __init__(self, probe: ModelProbe, model: PreTrainedModel, backbone: PreTrainedModel) -> None:
        self._probe, self._backbone, self._embedding = probe, backbone, model.get_input_embeddings()
        self._generates = model.can_generate()
        self._model = model if self._generates else backbone
        size, limit = probe.tokens.size, ModelFacts.of(model).max_length or _KERNEL_LENGTH
        # Dynamic NTK returns to its first frequencies only for a row below the limit.
        *self._rows, self._long_row = probe.rows(*(min(length, limit - 1) for length in (*_LENGTHS, _KERNEL_LENGTH)))
        # A model may look for its special tokens in the whole row, so one sequence is full of them.
        special = (getattr(model.config, f"{name}_token_id", None) for name in ("mask", "sep", "eos", "bos"))
        for place, number in enumerate(number for number in special if isinstance(number, int) and number < size):
            self._rows[1][place + 1 :: 6] = number

        used: dict[torch.nn.Module, None] = {}
        with contextlib.ExitStack() as hooks:
            for mixer in find_mixers(backbone):
                hooks.enter_context(mixer.register_forward_pre_hook(lambda module, _: used.setdefault(module)))
            self._alone = probe.compare([partial(self._single, row) for row in self._rows])
        self.mixers = list(used)
        self._alone.measure_noise()
        self._pooled = None
        if not self._generates and self._pooler_output() is not None:
            self._pooled = probe.compare([self._pooler_output])
            self._pooled.measure_noise()

    def attempt(self, question: Callable[[], T]) -> T:
        """The answer to one of the questions below. Raises `BatchFails` if the model cannot take its batch."""
        return self._probe.attempt(question, self._alone)

    def allows(self, question: Callable[[], bool]) -> bool:
        """The same for what the model can do without: a batch that it cannot take means no."""
        try:
            return self.attempt(question)
        except BatchFails:
            return False

    def leaks(self) -> bool:
        """Turn one sequence into NaN. However weak a leak is, even through weights of zero, NaN gets through."""

        def poison(module: torch.nn.Module, args: Any, embedded: torch.Tensor) -> torch.Tensor:
            embedded = embedded.clone()
            embedded[0].split([len(row) for row in self._rows])[_SUSPECT].fill_(torch.nan)
            return embedded

        with self._embedding.register_forward_hook(in_this_thread(poison)):
            outputs = self._flat(self._rows)
        return any(output.isnan().any() for number, output in enumerate(outputs) if number != _SUSPECT)

    def error(self) -> float:
        """The largest difference from a sequence alone, or 0 if rounding explains it."""
        pairs = [(self._alone, self._flat(self._rows))]
        if not self._generates:
            batch = self._probe.tokens.batch([row.tolist() for row in self._rows])
            output = self._model(**{name: values.to(self._probe.device) for name, values in batch.items()})
            pairs += [
                (self._alone, [states[: len(row)] for states, row in zip(answer_in(output), self._rows, strict=True)])
            ]
            pairs += [(self._pooled, [output.pooler_output[_SUSPECT]])] if self._pooled else []
        errors = ((reference, reference.worst(answers)) for reference, answers in pairs)
        return max((error for reference, error in errors if not reference.is_rounding(error)), default=0.0)

    def can_share(self) -> bool:
        """Whether rows that branch off one another, repeat one or end inside one give what they give alone."""
        trunk, other = self._rows[1], self._rows[0]
        branch = torch.cat([trunk[: len(trunk) * 3 // 4], other])[: len(trunk)]
        rows = [branch, trunk, other, trunk[: len(trunk) // 2], torch.cat([branch[:-3], other[:1]]), trunk]
        with self._set("shares_prefixes", True):
            shared = self._flat(rows)
        with self._set("shares_prefixes", False):
            return self._equal(shared, [partial(self._single, row) for row in rows])

    def can_take_token_types(self) -> bool:
        """Whether token types other than 0 do what they do alone. Some decoders make a mask of them, by column."""
        backbone = self._backbone
        if hasattr(backbone.config, "type_vocab_size") or "token_type_ids" not in forward_parameters(backbone):
            return True  # It looks them up in a table, which may have only one row, or it ignores them.
        rows = self._rows[0], self._rows[_SUSPECT]
        types = torch.zeros_like(rows[0]), torch.ones_like(rows[1])
        with self._set("takes_token_types", True):
            flat = self._flat(rows, token_type_ids=torch.cat(types)[None])[1]
        return self._equal([flat], [partial(self._single, rows[1], token_type_ids=types[1][None])])

    def can_nest(self) -> bool:
        """Whether the answers also stay where only the decoder runs flat, as it does beside images."""
        forward = FlatForward.on(self._backbone)
        assert forward is not None
        with self._set("always_nests", True), attribute_set(forward.inner, "is_trusted", True):
            return not self.error() and (not forward.shares_prefixes or self.can_share())

    def can_take_axes(self) -> bool:
        """Whether position ids of three axes, as M-RoPE has for an image, do what they do alone."""
        forward, rows = FlatForward.on(self._backbone), self._rows[:3]
        assert forward is not None
        grids = [torch.arange(len(row), device=row.device) // row.new_tensor([[1], [2], [3]]) for row in rows]
        with attribute_set(forward.inner, "takes_axes", True):
            flat = self._flat(rows, position_ids=torch.cat(grids, 1)[:, None])
        alone = [partial(self._single, row, position_ids=grid[:, None]) for row, grid in zip(rows, grids, strict=True)]
        with attribute_set(forward, "inner", None):
            return self._equal(flat, alone)

    def kernels_hold(self) -> bool:
        """Whether a long flat row gives the outputs and gradients of its sequences alone, and no gradient crosses over.

        NaN cannot test a kernel, which may read a whole tile and multiply what it should not see by zero. A gradient
        can: that of a sequence whose output is not used must be exactly zero, in any precision.
        A sharded model has only its outputs compared: FSDP and ZeRO-3 would take a backward pass for a step's.
        """
        rows = [*self._rows, self._long_row]
        used, lengths = [*rows[:_SUSPECT], *rows[_SUSPECT + 1 :]], [len(row) for row in rows]

        def run_flat() -> torch.Tensor:
            return torch.cat([output for number, output in enumerate(self._flat(rows)) if number != _SUSPECT])

        alone = [partial(self._single, row) for row in used]
        if has_shards(self._probe.model):
            return self._equal(run_flat().split([len(row) for row in used]), alone)
        outputs, gradient = self._with_gradient(run_flat)
        gradients = list(gradient.split(lengths))
        return (
            not gradients.pop(_SUSPECT).any()
            and self._equal(outputs.split([len(row) for row in used]), alone)
            and self._equal(gradients, [lambda run=run: self._with_gradient(run)[1] for run in alone])
        )

    def _equal(self, answers: Sequence[torch.Tensor], runs: Sequence[Callable[[], torch.Tensor]]) -> bool:
        reference = self._probe.compare(runs)
        return reference.is_rounding(reference.worst(answers))

    def _with_gradient(self, run: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """What `run` gives, and the gradient of a fixed mix of that at the embeddings. No weight's `grad` is set."""
        leaves = []

        def cut(module: torch.nn.Module, args: Any, embedded: torch.Tensor) -> torch.Tensor:
            leaves.append(embedded.detach().requires_grad_())
            return leaves[-1].clone()

        with torch.enable_grad(), self._embedding.register_forward_hook(in_this_thread(cut)):
            output = run()
            mix = torch.arange(output.shape[-1], device=output.device).cos()
            [gradient] = torch.autograd.grad((output * mix).sum(), leaves[0])
        return output.detach(), gradient[0]

    def _single(self, row: torch.Tensor, **inputs: torch.Tensor) -> torch.Tensor:
        return answer_in(self._model(input_ids=row[None], **inputs))[0]

    def _pooler_output(self) -> Any:
        pooled = getattr(self._model(input_ids=self._rows[_SUSPECT][None]), "pooler_output", None)
        return None if pooled is None else pooled[0]

    def _flat(self, rows: Sequence[torch.Tensor], **inputs: Any) -> Sequence[torch.Tensor]:
        ids, lengths = torch.cat(list(rows))[None], [len(row) for row in rows]
        for name, value in BatchLayout.flat(lengths).model_inputs().items():
            inputs.setdefault(name, value if isinstance(value, int) else torch.from_numpy(value).to(ids.device))
        with self._set("pools", False):  # The head is not being run.
            return answer_in(self._model(input_ids=ids.as_subclass(FlatIds), **inputs))[0].split(lengths)

    def _set(self, name: str, value: bool) -> contextlib.AbstractContextManager[None]:
        return attribute_set(FlatForward.on(self._backbone), name, value)
