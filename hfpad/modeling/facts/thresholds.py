"""Widths past which padding changes an answer. A short probe cannot reach them, so they come from the config."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from hfpad.settings import Settings

_LONGROPE = "LongRoPE takes other frequencies for the whole batch"
_DYNAMIC_NTK = "dynamic NTK scales the whole batch by its longest row"


@dataclass(frozen=True)
class Threshold(Settings):
    """A number of columns past which a model behaves otherwise, and towards which the padding counts.

    Attributes:
        tokens: The widest batch that is still safe.
        cause: What happens past it, for messages.
        left_only: Whether only padding that comes before the text counts.
        is_switch: Whether all that matters is which side of it a row is on.
    """

    tokens: int
    cause: str
    left_only: bool = False
    is_switch: bool = False

    @property
    def counts_all_rows(self) -> bool:
        """Whether no width is safe, since the other rows' tokens count too."""
        return self.tokens <= 0

    @property
    def is_rotary(self) -> bool:
        """Whether it is a rotary embedding's, which `padding_free` keeps to each sequence."""
        return self.cause in (_LONGROPE, _DYNAMIC_NTK)

    def disturbs(self, shortest: int, width: int, side: str, new_tokens: int = 0) -> bool:
        """Whether a batch of this width may give its shortest row another answer than it gets alone.

        >>> longrope = Threshold(4096, "LongRoPE", is_switch=True)
        >>> [longrope.disturbs(shortest, 5000, "right") for shortest in (100, 4500)]
        [True, False]
        """
        if shortest == width or width + new_tokens <= self.tokens or (self.left_only and side != "left"):
            return False
        return not (self.is_switch and shortest > self.tokens)


def find_threshold(config: Any, virtual_tokens: int = 0, *, modules: Iterable[Any] | None = None) -> Threshold | None:
    """The lowest threshold that a config sets, made strict enough to stand for the others too.

    Args:
        modules: The model's, which know better than the config whether attention is sparse. They may have switched to
            full attention for good, or be a decoder that was taken from under a sparse encoder.
    """
    config = config.get_text_config()
    is_sparse = any(vars(each).get("attention_type") == "block_sparse" for each in modules or [config])
    found = list(_thresholds(config, virtual_tokens, is_sparse))
    if not found:
        return None
    lowest = min(found, key=lambda threshold: threshold.tokens)
    left_only = all(threshold.left_only for threshold in found)
    return Threshold(lowest.tokens - virtual_tokens, lowest.cause, left_only, lowest.is_switch and len(set(found)) == 1)


def _thresholds(config: Any, virtual_tokens: int, is_sparse: bool) -> Iterator[Threshold]:
    def setting(name: str) -> Any:
        return getattr(config, name, None)

    rope = setting("rope_parameters") or {}
    for parameters in (rope, *(each for each in rope.values() if isinstance(each, dict))):  # one, or one a layer type
        if parameters.get("rope_type") == "longrope":
            tokens = parameters.get("original_max_position_embeddings") or config.max_position_embeddings
            yield Threshold(tokens, _LONGROPE, is_switch=True)
        elif parameters.get("rope_type") == "dynamic":
            yield Threshold(config.max_position_embeddings, _DYNAMIC_NTK)
    if setting("attn_temperature_tuning") and setting("floor_scale"):
        yield Threshold(int(config.floor_scale) - 1, "attention is scaled by a token's column", left_only=True)
    if fraction := setting("moe_eval_capacity_token_fraction"):
        if 0 < fraction < 1:
            yield Threshold(0, "the experts' capacity grows with the size of the batch")
    elif setting("expert_capacity"):
        yield Threshold(config.expert_capacity, "padding takes up the experts' capacity", left_only=True)
    if is_sparse:
        tokens = (5 + 2 * config.num_random_blocks) * config.block_size
        yield Threshold(tokens, "attention becomes sparse, in blocks that are laid over the padded row")
    if setting("encoder_attention_type") == "transient-global":
        yield Threshold(config.global_block_size - 1, "global blocks are counted from column 0", left_only=True)
    for kind in set(setting("attn_layers") or ()) & {"lsh", "local"}:
        yield Threshold(setting(f"{kind}_attn_chunk_length"), "attention runs in chunks of the padded row")
    if virtual_tokens and setting("sliding_window"):
        yield Threshold(config.sliding_window, "padding pushes the virtual tokens out of the window", left_only=True)
