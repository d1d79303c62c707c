"""What the user asks for. Every policy is frozen, hashable, picklable, and checked when it is built."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Literal

from hfpad.errors import HfpadError, check_choice, check_int, check_path, cite, suggest
from hfpad.formats import read_yaml, write_yaml
from hfpad.settings import Settings

Side = Literal["right", "left"]

_CONFIG_KEYS = ("tokenizer", "task", "packing", "on_invalid", "keep_columns")


@dataclass(frozen=True)
class Padding(Settings):
    """How wide a batch is, and where the padding goes. No batch is wider than the policy's `max_length`.

    Args:
        strategy: Pad to the `"longest"` row, to `"max_length"`, or to the narrowest of the `"buckets"` that fits.
            Or `"free"`, for a model that went through `padding_free`: the collator lays a decoder's rows end to end.
        side: `"right"`, `"left"`, or None for the tokenizer's own.
        multiple_of: Round the width up to a multiple of this.
        buckets: The widths for `"buckets"`. `max_length` serves as the last one.
    """

    strategy: Literal["longest", "max_length", "buckets", "free"] = "longest"
    _: KW_ONLY
    side: Side | None = None
    multiple_of: int | None = None
    buckets: Sequence[int] | None = None

    def __post_init__(self) -> None:
        check_choice("Padding.strategy", self.strategy, ("longest", "max_length", "buckets", "free"))
        check_choice("Padding.side", self.side, ("right", "left", None))
        if self.multiple_of is not None:
            self._set("multiple_of", check_int("Padding.multiple_of", self.multiple_of))
            if self.strategy == "free":
                raise HfpadError("Padding('free') has no width to round. Leave out multiple_of.")
        if self.strategy == "buckets":
            self._set("buckets", self._checked_buckets())
        elif self.buckets is not None:
            raise HfpadError(
                f"Padding({self.strategy!r}) would ignore its buckets. Write Padding('buckets', buckets=...)."
            )

    def _checked_buckets(self) -> tuple[int, ...]:
        given = self.buckets if isinstance(self.buckets, Iterable) and not isinstance(self.buckets, str) else ()
        widths = sorted({check_int("Each of Padding.buckets", width) for width in given})
        if not widths:
            raise HfpadError(
                f"Padding('buckets') needs its widths, such as buckets=(32, 64, 128), not {cite(self.buckets)}."
            )
        if odd := [width for width in widths if width % (self.multiple_of or 1)]:
            raise HfpadError(
                f"The buckets {odd} are not multiples of {self.multiple_of}. Change them, or leave out multiple_of."
            )
        return tuple(widths)


@dataclass(frozen=True)
class Truncation(Settings):
    """What to do with a text that is too long.

    Args:
        strategy: Cut the longer text of a pair first (`"longest_first"`), `"only_first"` or `"only_second"`;
            or cut nothing and raise an `"error"`.
        side: The part that is cut: `"right"`, `"left"`, or `"middle"` to keep both ends.
    """

    strategy: Literal["longest_first", "only_first", "only_second", "error"] = "longest_first"
    _: KW_ONLY
    side: Literal["right", "left", "middle"] = "right"

    def __post_init__(self) -> None:
        check_choice("Truncation.strategy", self.strategy, ("longest_first", "only_first", "only_second", "error"))
        check_choice("Truncation.side", self.side, ("right", "left", "middle"))


@dataclass(frozen=True)
class Windows(Settings):
    """Split a long text into overlapping rows instead of cutting it.

    Args:
        stride: How many tokens neighbouring windows share, as in transformers.
    """

    stride: int = 128

    def __post_init__(self) -> None:
        self._set("stride", check_int("Windows.stride", self.stride, minimum=0))


@dataclass(frozen=True)
class PadToken(Settings):
    """What to pad with when the tokenizer has no pad token.

    Args:
        fallback: Its `"eos"` or `"unk"` token; a new token (`"add"`, then call `tok.configure(model)`);
            or nothing, with an `"error"`.
    """

    fallback: Literal["eos", "unk", "add", "error"] = "eos"

    def __post_init__(self) -> None:
        check_choice("PadToken.fallback", self.fallback, ("eos", "unk", "add", "error"))


@dataclass(frozen=True)
class Policy(Settings):
    """Everything that decides how texts become a batch.

        Policy(128)                                    # cut at 128, pad to the longest row
        Policy(512, windows=Windows(stride=64))        # cut nothing
        Policy(padding=Padding(multiple_of=8))         # the model's own limit

    Args:
        max_length: The widest row, special tokens included. None means the model's limit; if none is known,
            nothing is cut.
        special_text: `"parse"` reads a literal `[SEP]` or `</s>` in a text as the control token, as
            `AutoTokenizer` does. `"escape"` reads it as ordinary characters.
    """

    max_length: int | None = None
    _: KW_ONLY
    padding: Padding = field(default_factory=Padding)
    truncation: Truncation = field(default_factory=Truncation)
    windows: Windows | None = None
    pad_token: PadToken = field(default_factory=PadToken)
    special_text: Literal["parse", "escape"] = "parse"

    @classmethod
    def _nested(cls) -> Mapping[str, type[Settings]]:
        return {"padding": Padding, "truncation": Truncation, "windows": Windows, "pad_token": PadToken}

    def __post_init__(self) -> None:
        for name, kind in self._nested().items():
            value = getattr(self, name)
            if not isinstance(value, kind) and not (kind is Windows and value is None):
                argument = cite(value) if type(value) in (str, int) else "..."
                raise HfpadError(f"Policy.{name} cannot be {cite(value)}. Write {name}={kind.__name__}({argument}).")
        check_choice("Policy.special_text", self.special_text, ("parse", "escape"))
        if self.windows and (self.truncation.strategy == "error" or self.truncation.side == "middle"):
            raise HfpadError(
                f"Windows keep every token, so they contradict {self.truncation}. Leave out one of the two."
            )
        if self.max_length is not None:
            self._set("max_length", check_int("Policy.max_length", self.max_length))
            check_fits(self, self.max_length)

    @classmethod
    def for_generation(cls, max_length: int | None = None) -> Policy:
        """Pad and cut on the left, so that every prompt ends where generation begins."""
        return cls(max_length, padding=Padding(side="left"), truncation=Truncation(side="left"))

    @classmethod
    def for_qa(cls, max_length: int = 384, stride: int = 128) -> Policy:
        """Keep the question whole, and slide a window over the context."""
        return cls(max_length, truncation=Truncation("only_second"), windows=Windows(stride))

    @classmethod
    def from_file(cls, path: str | Path) -> Policy:
        """Read a policy from YAML, also from a config of `hfpad prepare`. What is left out takes its default."""
        content = read_yaml(check_path("path", path))
        try:
            return cls.from_dict(split_config(content)[0])
        except HfpadError as error:
            raise HfpadError(f"{path}: {error}") from None

    def save(self, path: str | Path) -> None:
        """Write the policy as YAML."""
        write_yaml(check_path("path", path), self.to_dict())


def check_fits(policy: Policy, max_length: int) -> None:
    """Refuse a limit, such as the model's, that the stride or a bucket does not fit in."""
    if policy.windows and policy.windows.stride >= max_length:
        raise HfpadError(
            f"Windows of max_length={max_length} cannot overlap by stride={policy.windows.stride}. "
            f"Lower the stride, to {max_length // 4} say, or raise max_length."
        )
    if policy.padding.buckets and policy.padding.buckets[-1] > max_length:
        raise HfpadError(
            f"The bucket {policy.padding.buckets[-1]} is wider than max_length={max_length}. "
            "Remove it, or raise max_length."
        )


def split_config(content: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A config's policy, which is under `policy` or else at the top, and its other settings."""
    others = {key: value for key, value in content.items() if key in _CONFIG_KEYS}
    known = [*_CONFIG_KEYS, "policy", *(() if "policy" in content else Policy().to_dict())]
    for key in content.keys() - set(known):
        raise HfpadError(f"There is no setting {cite(key)} at the top of a config. {suggest(key, known)}")
    return content.get("policy", {key: value for key, value in content.items() if key not in others}), others
