"""Telling a model about the pad token."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from hfpad.errors import HfpadError, warn
from hfpad.modeling.facts.model_facts import unwrap
from hfpad.modeling.model_state import input_device, random_state_kept
from hfpad.modeling.threads import attribute_set, lent, turn

NO_TOKEN = -1
"""A pad id that no token has."""


def embedding_rows(model: torch.nn.Module) -> int | None:
    """How many ids a model can embed, or None if it has no table of them, as a model that hashes characters."""
    inner = unwrap(model)
    embedding = _input_embedding(inner)
    # An adapter wraps the table. Its weight is no guide, since under ZeRO-3 that is an empty placeholder.
    tables = embedding.modules() if isinstance(embedding, torch.nn.Module) else ()
    rows: Any = next((table.num_embeddings for table in tables if hasattr(table, "num_embeddings")), None)
    return rows or getattr(inner.config.get_text_config(), "vocab_size", None)


def own_pad_id(model: torch.nn.Module) -> int | None:
    """The pad id in a model's config, if it is one that the model can embed."""
    with turn(model):  # and not one that a trial has set
        pad_id = getattr(unwrap(model).config.get_text_config(), "pad_token_id", None)
    return pad_id if isinstance(pad_id, int) and 0 <= pad_id < (embedding_rows(model) or pad_id + 1) else None


def _input_embedding(model: transformers.PreTrainedModel) -> torch.nn.Module | None:
    try:
        return model.get_input_embeddings()
    except NotImplementedError:
        return None


@contextlib.contextmanager
def pad_id_in_config(model: torch.nn.Module, pad_id: int | None) -> Iterator[None]:
    """Set the config's pad id, by which a decoder's classifier finds each row's end. hfpad's other calls wait."""
    with turn(model, alone=True), attribute_set(unwrap(model).config.get_text_config(), "pad_token_id", pad_id):
        yield


def lent_pad_id(model: torch.nn.Module, pad_id: int) -> contextlib.AbstractContextManager[Any]:
    """Lend a pad id to a model that has none. With `NO_TOKEN`, a decoder's classifier still reads the last column."""
    config = unwrap(model).config.get_text_config()
    return lent((id(config), "pad_token_id"), attribute_set(config, "pad_token_id", pad_id))


def set_pad_token(wrapper: torch.nn.Module, pad_id: int, *, is_added: bool = False) -> None:
    """Write the pad id into a model's configs, and give it an embedding row if it has none.

    Args:
        is_added: Whether the policy asked for a new pad token, which explains one missing row.
    """
    model = unwrap(wrapper)
    rows = embedding_rows(model)
    if rows is not None and pad_id >= rows:
        _check_can_grow(model, pad_id)
        if not is_added or pad_id > rows:
            warn(
                f"{type(model).__name__} had {rows:,} embeddings, and was grown to {pad_id + 1:,} to reach the pad id. "
                "The new rows are untrained. Check that this tokenizer is the model's own."
            )
        _grow_embedding(model, rows, pad_id)
    for config in (model.config, model.config.get_text_config(), getattr(model, "generation_config", None)):
        if config is not None:
            config.pad_token_id = pad_id


def _check_can_grow(model: transformers.PreTrainedModel, pad_id: int) -> None:
    """Refuse before resizing: transformers would grow the embedding, and only then fail on the output layer."""
    has_plain_head = isinstance(model.get_output_embeddings(), torch.nn.Linear | torch.nn.Embedding | None)
    if not has_plain_head or not isinstance(_input_embedding(model), torch.nn.Embedding):
        raise HfpadError(
            f"{type(model).__name__} has no embedding for the pad id {pad_id}, and its embedding or output layer "
            "cannot be resized. Call tok.configure(model) before adding an adapter to it, or use PadToken('eos')."
        )


def _grow_embedding(model: transformers.PreTrainedModel, rows: int, pad_id: int) -> None:
    """Add rows up to the pad id. Each is the mean of the old ones, so a new token's logit is the mean logit.

    Its probability is then at most 1 / `rows` after any text, by Jensen's inequality, and a trained model gives it far
    less. A row of zeros has no such bound: GPT-2's logits are all far below 0.
    """
    with random_state_kept(input_device(model)):
        model.resize_token_embeddings(pad_id + 1, mean_resizing=False)
    head = model.get_output_embeddings()
    for weight in (model.get_input_embeddings().weight, *(() if head is None else head.parameters())):
        with torch.no_grad(), _gathered(weight):
            weight[rows:] = weight[:rows].mean(0, dtype=torch.float32)
    if (generation := getattr(model, "generation_config", None)) is not None:
        generation.suppress_tokens = [*(generation.suppress_tokens or ()), pad_id]


def _gathered(weight: Any) -> contextlib.AbstractContextManager[Any]:
    """A weight that ZeRO-3 has split among the ranks, whole for writing."""
    if not hasattr(weight, "ds_id"):
        return contextlib.nullcontext()
    return importlib.import_module("deepspeed").zero.GatheredParameters(weight, modifier_rank=0)
