"""What a checkpoint's sentence-transformers files say about how to run it."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
import transformers

from hfpad.errors import HfpadError, show, warn

# The flags that older checkpoints have in place of `pooling_mode`, in the order in which the vectors are joined.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
POOLINGS = tuple(_POOLING_FLAGS.values())
_NEEDS_NO_WARNING = ("Transformer", "Pooling", "Normalize", "Dropout")


@dataclass(frozen=True)
class Checkpoint:
    """The defaults are those of a checkpoint without such files.

    Attributes:
        pooling: The modes whose vectors are joined.
        pools_prompt: Whether a prompt's tokens are pooled with the text's.
        prompts: The named prompts.
        dimensions: How many of an embedding's first values are kept.
        other_modules: Those that change an embedding, and that hfpad does not apply.
        unread: The files that may exist but could not be fetched, as when the hub is out of reach.
    """

    pooling: tuple[str, ...] = ("mean",)
    pools_prompt: bool = True
    max_length: int | None = None
    lowercases: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    dimensions: int | None = None
    other_modules: tuple[str, ...] = ()
    unread: tuple[str, ...] = ()

    @classmethod
    def of(cls, source: Any) -> Checkpoint:
        """Read the files beside a model's config or a tokenizer, in their folder or on the hub."""
        name = str(source.name_or_path)
        try:
            return _read(name) if Path(name).is_dir() else _read_from_hub(name)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise HfpadError(
                f"The sentence-transformers files of {show(name)} cannot be read ({show(error)}). Mend or remove them."
            ) from error

    def warn_of_other_modules(self) -> None:
        if self.other_modules:
            warn(
                f"The checkpoint has the modules {show(self.other_modules)}, which hfpad does not apply. "
                "Its results will differ from those of sentence-transformers; do not mix the two."
            )

    def window(self, model_limit: int | None) -> int | None:
        """The length that the model was trained on, or else its limit."""
        return min(filter(None, (self.max_length, model_limit)), default=None)


def _read(name: str) -> Checkpoint:
    unread: list[str] = []

    def load(folder: str, file: str) -> Any:
        path = str(PurePosixPath(folder, file))
        try:
            found = transformers.utils.cached_file(name, path)
        except OSError as error:
            if not (Path(name).is_dir() or _is_known_to_lack(name, path, error)):
                unread.append(path)
            return {}
        return json.loads(Path(found).read_text("utf-8"))

    modules = load("", "modules.json") if name else None
    if not modules:
        return Checkpoint(unread=tuple(unread))
    folders = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    encoder = load(folders.get("Transformer", ""), "sentence_bert_config.json")
    pooling = load(folders["Pooling"], "config.json") if "Pooling" in folders else {}
    whole = load("", "config_sentence_transformers.json")
    modes = pooling.get("pooling_mode") or [mode for flag, mode in _POOLING_FLAGS.items() if pooling.get(flag)]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if not set(modes) <= set(POOLINGS):
        raise ValueError(f"pooling_mode is {modes}")
    prompts = {key: prompt or "" for key, prompt in (whole.get("prompts") or {}).items()}
    return Checkpoint(
        pooling=tuple(modes),
        pools_prompt=pooling.get("include_prompt", True),
        max_length=int(encoder.get("max_seq_length") or 0) or None,
        lowercases=bool(encoder.get("do_lower_case")),
        prompts=prompts,
        default_prompt=prompts.get(whole.get("default_prompt_name"), ""),
        dimensions=whole.get("truncate_dim"),
        other_modules=tuple(kind for kind in folders if kind not in _NEEDS_NO_WARNING),
        unread=tuple(unread),
    )


_read_from_hub = cache(_read)


def _is_known_to_lack(name: str, path: str, error: BaseException | None) -> bool:
    """Whether the hub has said that there is no such file: just now, or earlier, as its cache remembers."""
    while error is not None:
        if getattr(getattr(error, "response", None), "status_code", None) in (403, 404):  # A mirror may say 403.
            return True
        error = error.__cause__
    with contextlib.suppress(ValueError):  # not the name of a repository
        return huggingface_hub.try_to_load_from_cache(name, path) is not None
    return False
