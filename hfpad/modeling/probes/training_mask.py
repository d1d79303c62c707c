"""Whether a decoder reads its attention mask in training too. One that is patched for speed may not, as Unsloth's."""

from __future__ import annotations

from functools import partial

import torch
import transformers

from hfpad.modeling.facts.backbone import module_under_head
from hfpad.modeling.facts.model_facts import unwrap
from hfpad.modeling.probes.padded_rows import asked
from hfpad.modeling.probes.probe import ModelProbe, answer_in
from hfpad.modeling.threads import in_this_thread
from hfpad.schema import IGNORE

_REAL = 4


def sees_left_padding(model: torch.nn.Module) -> bool:
    """Whether, in training mode, a row's states change with the ids in the padding before it."""
    probe = ModelProbe(model)
    return asked(probe, "mask in training", partial(_try, probe), False)


def _try(probe: ModelProbe) -> bool:
    model, (text, first, second) = unwrap(probe.model), probe.rows(_REAL, _REAL, _REAL)
    mask = torch.cat([torch.zeros_like(first), torch.ones_like(text)])[None]

    def states(padding: torch.Tensor) -> torch.Tensor:
        ids, found = torch.cat([padding, text])[None], list[torch.Tensor]()
        # With labels such a model may take another path, and return no logits.
        labels = {"labels": ids.where(mask == 1, IGNORE)} if model.can_generate() else {}
        keep = in_this_thread(lambda module, args, output: found.append(answer_in(output)))
        with module_under_head(model).register_forward_hook(keep):
            output = probe.model(input_ids=ids, attention_mask=mask, **labels)
        return (found[-1] if found else answer_in(output))[0, -_REAL:]

    with probe.trial():  # Both runs have the same shapes and random state, and so the same dropout.
        for module in model.modules():
            module.training = isinstance(module, transformers.PreTrainedModel)
        reference = probe.compare([partial(states, first)])
        return not reference.is_rounding(reference.difference(probe.run(partial(states, second))))
