"""Facts about a model: read from its structure, corrected by the probe, and never taken from a table of names.

torch is imported only once a model or a config is read, so that the command line can check its arguments without it.
"""

from __future__ import annotations

import contextlib
import copy
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import transformers

from hfpad.errors import HfpadError, cite
from hfpad.modeling.facts import structure
from hfpad.modeling.facts.structure import virtual_columns, virtual_tokens
from hfpad.modeling.facts.thresholds import Threshold, find_threshold
from hfpad.settings import Settings

if TYPE_CHECKING:
    from torch.nn import Module

_POSITION_TABLE = re.compile(r"(^|\.)(position_embeddings?|embed_positions|positions_embed|pos_emb|wpe)$")
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


@dataclass(frozen=True)
class ModelFacts(Settings):
    """What batching must know about a model. The defaults stand for a model that hfpad has not seen.

    Attributes:
        name: The model's class, for messages.
        max_length: How many positions it has for text.
        limit_is_hard: Whether it looks positions up in a table, and so fails past `max_length`.
        inputs: The names that its `forward` takes.
        positions: How it places tokens when the padding is on the left. It counts columns unless it is
            `"supplied"` position ids; or it counts columns and is `"fixed"` in that; or only `"relative"`
            distances matter.
        position_pad_id: For RoBERTa's family, the id that is skipped in counting positions. They start just above it.
        pooled_column: The column that its head reads, whatever the mask says.
        labels: The task that its head's labels belong to.
        is_decoder: Whether it is a decoder with no encoder.
        virtual_tokens: How many positions a PEFT prompt takes. `max_length` leaves them out.
        virtual_columns: How many of those come before the text in its input and output, and not in its cache.
        skips_pad_id: Whether its head reads the last token that is not the pad id, whatever the mask says.
        counted_id: A special token that its head counts, and needs equally often in every row of a batch.
        threshold: A width past which padding changes its answers.
        position_start: Where the probe found its position ids to begin, if not where its structure suggests.
        left_difference, right_difference: How far padding on that side moved its outputs in the probe, as a share of
            their size. It is 0 for no more than rounding, and None where the probe has not decided.
        rows_interact: Whether even a row without padding is changed by the other rows of its batch.
        media_right_difference, media_left_difference: The same shares, for a row with an image or a clip.
        minds_media_padding: Whether that difference came only from padding an item to the size of another.
    """

    name: str = "The model"
    max_length: int | None = None
    limit_is_hard: bool = False
    inputs: Sequence[str] | None = None
    positions: Literal["supplied", "fixed", "relative"] = "supplied"
    position_pad_id: int | None = None
    pooled_column: Literal["first", "last"] | None = None
    labels: str | None = None
    is_decoder: bool | None = None
    virtual_tokens: int = 0
    virtual_columns: int = 0
    skips_pad_id: bool = False
    counted_id: int | None = None
    threshold: Threshold | None = None
    position_start: int | None = None
    left_difference: float | None = None
    right_difference: float | None = None
    rows_interact: bool = False
    media_right_difference: float | None = None
    media_left_difference: float | None = None
    minds_media_padding: bool = False

    def __post_init__(self) -> None:
        if self.inputs is not None:
            self._set("inputs", tuple(self.inputs))

    @classmethod
    def _nested(cls) -> Mapping[str, type[Settings]]:
        return {"threshold": Threshold}

    @classmethod
    def of(cls, model: Module | transformers.PreTrainedConfig) -> ModelFacts:
        """Read a model, a wrapper around one (PEFT, DDP, compiled), or a config. Nothing is run."""
        if isinstance(model, transformers.PreTrainedConfig):
            skeleton = _skeleton(model)
            if skeleton is None:
                return cls(max_length=_positions_in(model), threshold=find_threshold(model))
            # A config names the head it was saved with, which is often not the one that will be trained.
            return cls._read(skeleton, skeleton, "seq2seq" if model.is_encoder_decoder else None)
        inner = unwrap(model)
        return cls._read(model, inner, structure.labels_of(inner))

    @classmethod
    def _read(cls, outer: Module, model: transformers.PreTrainedModel, labels: str | None) -> ModelFacts:
        import torch

        inputs = {name for layer in _layers_around(outer, model) for name in structure.forward_parameters(layer)}
        tables = [module for name, module in _text_part(model).named_modules() if _POSITION_TABLE.search(name)]
        skipped = [table.padding_idx for table in tables if getattr(table, "padding_idx", None) is not None]
        learned = any(isinstance(table, torch.nn.Embedding) for table in tables)
        max_length = _positions_in(model.config)
        if max_length and skipped and learned:
            max_length -= skipped[0] + 1
        takes_positions = "position_ids" in inputs | structure.forward_parameters(model.base_model)
        # With a prompt in the input, PEFT drops the position ids.
        is_fixed = virtual_columns(outer) > 0 if takes_positions else bool(tables) and not skipped
        virtual = virtual_tokens(outer)
        return cls(
            name=type(model).__name__,
            max_length=max_length and max_length - virtual,
            limit_is_hard=learned,
            inputs=sorted(inputs),
            positions="fixed" if is_fixed else "supplied" if takes_positions else "relative",
            position_pad_id=skipped[0] if skipped else None,
            pooled_column=structure.pooled_column(model),
            labels=labels,
            is_decoder=structure.is_decoder(model.config),
            virtual_tokens=virtual,
            virtual_columns=virtual_columns(outer),
            skips_pad_id=structure.skips_pad_id(model) and not structure.reads_last_token(model),
            counted_id=structure.counted_id(model),
            threshold=find_threshold(model.config, virtual, modules=model.modules()),
        )

    def difference(self, side: str) -> float | None:
        return self.left_difference if side == "left" else self.right_difference

    def minds_padding(self, side: str) -> bool:
        """Whether padding on this side may change its answers, always or past some width."""
        return bool(self.difference(side) or self.threshold)

    def objection(self, side: str) -> str | None:
        """What its structure has against padding on this side, unless the probe showed that side to be exact."""
        if self.difference(side) == 0:
            return None
        if side == "left" and self.positions == "fixed":
            through = " through its virtual tokens" if self.virtual_tokens else ""
            return f"numbers positions from column 0 and takes no position ids{through}"
        if self.pooled_column == ("first" if side == "left" else "last"):
            return f"classifies from the {self.pooled_column} column, which would be padding"
        return None

    def is_exact(self, side: str) -> bool:
        """Whether, for all that is known, padding on this side leaves its answers as they are."""
        return not self.difference(side) and self.objection(side) is None

    def check_side(self, side: str, *, is_padded: bool = True) -> None:
        """Refuse a padding side on which the model's answers would depend on the batch, if the other is better.

        Args:
            is_padded: False where the model will skip the padding, so that what the probe saw of it does not count.
        """
        other = other_side(side)
        difference, alternative = self.difference(side), self.difference(other)
        if reason := self.objection(side):
            problem = f"{reason}, so padding on the {side} would change its answers"
        elif is_padded and difference and (alternative == 0 or math.inf == difference != alternative):
            problem = self._finding(side)
        else:
            return
        also = " hfpad.generate does not need the left side." if self.is_decoder and side == "left" else ""
        raise HfpadError(f"{self.name} {problem}. Use Padding(side={other!r}).{also}")

    def check_takes(self, media_keys: Collection[str]) -> None:
        """Refuse a model that names none of the keys of a batch's images or clips. It would ignore them."""
        if self.inputs and media_keys and set(self.inputs).isdisjoint(media_keys):
            raise HfpadError(
                f"{self.name} takes none of {cite(sorted(media_keys))}, so it would never see the images or clips. "
                "Load the whole model, as with AutoModelForImageTextToText."
            )

    def check_media(self, *, is_padded: bool, is_shifted: bool) -> None:
        """Refuse a batch of several rows with images or clips, if that changes its answers.

        Args:
            is_padded: Whether an item is padded to the size of another.
            is_shifted: Whether a row is padded on the left.
        """
        if (difference := self.media_right_difference) and self.minds_media_padding and is_padded:
            what, fix = "an image or a clip is padded to another's size", "batches of one row, or media of one size"
        elif difference and not self.minds_media_padding:
            what, fix = "a row with media has others beside it", "batches of one row"
        elif is_shifted and (difference := self.media_left_difference):
            what, fix = "a row with media is padded on the left", "Padding(side='right')"
        else:
            return
        finding = "fails" if difference == math.inf else f"gives outputs that differ by {100 * difference:g}%"
        raise HfpadError(f"{self.name} {finding} when {what}. Use {fix}.")

    def caution(self, side: str) -> str | None:
        """What padding on this side does to a model that it disturbs, with the measured difference and the remedy."""
        if not self.difference(side):
            return None
        if self.rows_interact:
            remedy = "Even a row without padding is changed, so use batches of one row."
        elif self.difference(other_side(side)) == 0:
            remedy = f"Pad on the {other_side(side)}."
        else:
            remedy = (
                "Use Padding('max_length'), which gives a row the same padding in every batch, and so one answer; or "
                "batches of one row, or of equal lengths, which give the answer without padding."
            )
        return (
            f"{self.name} {self._finding(side)}, so its answers would depend on the batch. {remedy} "
            "hfpad's classify, embed, tag, generate and question answering do not pad it."
        )

    def _finding(self, side: str) -> str:
        difference = self.difference(side) or 0
        if difference == math.inf:
            return f"fails on rows that are padded on the {side}"
        return f"gives outputs that differ by {100 * difference:g}% from a row's alone when it is padded on the {side}"

    @property
    def counts_from_zero(self) -> bool:
        """Whether it is known to take position ids, and to begin its own at 0."""
        return "position_ids" in (self.inputs or ()) and self.position_pad_id is None and not self.position_start

    def first_position(self, pad_id: int) -> int | None:
        """The number to count position ids from under left padding, or None if the model needs none."""
        if self.positions != "supplied" or self.position_pad_id == pad_id:
            return None
        return (self.position_start or 0) if self.position_pad_id is None else self.position_pad_id + 1


def other_side(side: str) -> Literal["left", "right"]:
    return "right" if side == "left" else "left"


def find_model(wrapper: object) -> Any | None:
    """The transformers model in a wrapper, if it holds one."""
    import torch

    modules = wrapper.modules() if isinstance(wrapper, torch.nn.Module) else ()
    return next((module for module in modules if isinstance(module, transformers.PreTrainedModel)), None)


def unwrap(wrapper: object) -> Any:
    """The transformers model in a wrapper, which must hold one."""
    model = find_model(wrapper)
    if model is None:
        raise HfpadError(f"model must be a transformers model, or a module that holds one, not {cite(wrapper)}.")
    return model


def hub_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a `from_pretrained` call that say where files are."""
    return {key: kwargs[key] for key in _HUB_OPTIONS if key in kwargs}


def find_config(name: str, **kwargs: Any) -> Any | None:
    """The model config that is stored beside a tokenizer, if there is one."""
    with contextlib.suppress(OSError, ValueError):
        trusted = bool(kwargs.get("trust_remote_code"))
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=trusted, **hub_options(kwargs))
    return None


def _skeleton(config: Any) -> Any | None:
    """The model without its weights, or None if transformers does not have its code."""
    import torch

    saved_as = getattr(transformers, (config.architectures or [""])[0], None)
    config = copy.deepcopy(config)
    with contextlib.suppress(ImportError, ValueError), torch.random.fork_rng(devices=[]), torch.device("meta"):
        if getattr(saved_as, "config_class", None) is type(config):
            return saved_as(config)  # type: ignore[misc]
        return transformers.AutoModel.from_config(config, trust_remote_code=False)
    return None


def _text_part(model: transformers.PreTrainedModel) -> Any:
    """The decoder of a model with towers, whose tables of positions are for patches or frames."""
    has_towers = model.config.get_text_config() is not model.config
    decoder = model.get_decoder() if has_towers and not model.config.is_encoder_decoder else None
    return decoder if isinstance(decoder, transformers.PreTrainedModel) else model


def _layers_around(outer: Module, model: Module) -> list[Any]:
    """Every module from the outermost wrapper down to the model."""
    path = next(name for name, module in outer.named_modules() if module is model)
    layers: list[Any] = [outer]
    for name in filter(None, path.split(".")):
        layers.append(layers[-1].get_submodule(name))
    return layers


def _positions_in(config: Any) -> int | None:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    return positions if isinstance(positions, int) and positions > 0 else None
