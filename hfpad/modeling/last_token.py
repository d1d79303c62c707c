"""Making a decoder's classifier read the last token of a text that ends in the pad token.

Such a head reads the last token that is not `config.pad_token_id`, whatever the mask says. So if EOS pads, it skips the
EOS that ends a text. Therefore:

1. The backbone puts the state of each row's last token in the last column, which otherwise holds padding.

        input_ids   a b E E E
        mask        1 1 1 0 0
        states      a b E . E

2. From the first such text on, the config's pad id is one that no token has, so the head reads that column.
3. A checkpoint is then saved with no pad id. Stock code reads the last token of a text alone, and refuses a batch,
   which it could only get wrong.

A model that never meets such a text answers and is saved as in stock code.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError

from hfpad.modeling.compiling import uncompiled
from hfpad.modeling.facts import structure
from hfpad.modeling.facts.model_facts import unwrap
from hfpad.modeling.pad_token import NO_TOKEN, pad_id_in_config

_ENDING = "hfpad_ending_id"  # In the config: the pad id that ended a text. It outlasts a Trainer that writes it back.

caller_reads: ContextVar[Literal["logits", "states"] | None] = ContextVar("hfpad_caller_reads", default=None)
"""Set by hfpad's inference, which reads only one of the two, and so need not change the config."""


def read_last_token(wrapper: torch.nn.Module, tokenizer: transformers.PreTrainedTokenizerBase) -> None:
    """Make a decoder's classifier find each row's end by the mask, if the pad token can also end a text."""
    model, pad_id = unwrap(wrapper), tokenizer.pad_token_id
    config = model.config.get_text_config()
    if not structure.skips_pad_id(model) or structure.pooled_column(model) or model.config.is_encoder_decoder:
        return
    is_shared = pad_id in (tokenizer.eos_token_id, tokenizer.sep_token_id, tokenizer.unk_token_id)
    if pad_id is not None and is_shared and not structure.reads_last_token(model):
        model.base_model.register_forward_hook(partial(_move_last_state, config), with_kwargs=True)
        vars(model).update({structure.READS_LAST_TOKEN: True, "save_pretrained": partial(_save_pretrained, model)})


@uncompiled
def _move_last_state(
    config: Any, backbone: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], output: Any
) -> Any:
    ids, mask = args[0] if args else kwargs.get("input_ids"), kwargs.get("attention_mask")
    if mask is None and ids is not None and len(ids) == 1:
        mask = torch.ones_like(ids)
    if ids is None or not isinstance(mask, torch.Tensor) or mask.ndim != 2 or caller_reads.get() == "states":
        return output
    is_real = mask[:, -ids.shape[1] :] != 0  # It may cover a cache too.
    rows, last = torch.arange(len(ids)), is_real.cumsum(1).argmax(1)
    last_states, pad_id = output[0][rows, last.to(output[0].device), None], config.pad_token_id
    if caller_reads.get() == "logits":  # The head may read any column.
        states = last_states.expand_as(output[0])
    else:
        states = torch.cat([output[0][:, :-1], last_states], 1)
        if pad_id not in (None, NO_TOKEN) and ((ids == pad_id) & is_real)[rows, last].any():
            config.update({_ENDING: pad_id, "pad_token_id": NO_TOKEN})
    if isinstance(output, tuple):
        return states, *output[1:]
    return type(output)(**{**output, "last_hidden_state": states})


def _save_pretrained(model: transformers.PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    config = model.config.get_text_config()
    pad_id = config.pad_token_id
    if pad_id in (NO_TOKEN, getattr(config, _ENDING, NO_TOKEN)):
        try:
            copy.copy(config).pad_token_id = pad_id = None
        except StrictDataclassError:  # This config must have a number.
            pad_id = NO_TOKEN
    with pad_id_in_config(model, pad_id):
        return type(model).save_pretrained(model, *args, **kwargs)
