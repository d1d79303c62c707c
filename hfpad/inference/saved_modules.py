"""The modules and settings of a sentence-transformers model, as they are in its files or in that library's object."""

from __future__ import annotations

import contextlib
import copy
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import safetensors.torch
import torch

from hfpad.errors import HfpadError, cite
from hfpad.inference.checkpoint_folder import Folder, UnreachableError

Weights = Mapping[str, torch.Tensor]

_LIBRARY = "sentence_transformers."
# Early releases named the transformer's settings after its family.
_SETTINGS_FILES = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_OBJECT_SETTINGS = ("model_type", "prompts", "default_prompt_name", "truncate_dim", "activation_fn")


@dataclass(frozen=True)
class Module:
    """One module: the dotted name of its class, its settings, and a function that loads its weights."""

    type: str
    config: Mapping[str, Any]
    weights: Callable[[], Weights]

    @property
    def kind(self) -> str:
        """`"Dense"`, wherever a release keeps that class. A class from elsewhere has its whole name."""
        return self.type.rpartition(".")[2] if self.type.startswith(_LIBRARY) else self.type

    def check_keys(self, *known: str) -> None:
        if unknown := [key for key, value in self.config.items() if key not in known and value is not None]:
            raise unknown_error(f"{self.kind} module has the setting {cite(unknown[0])}")


@dataclass(frozen=True)
class SavedModel:
    """The modules in order, and the settings of the whole. A plain transformers model has neither."""

    modules: tuple[Module, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Folder) -> SavedModel:
        """Read a folder, or the one above it if this is the transformer's own, such as `0_Transformer`."""
        if not (listed := folder.json("modules.json")) and (folder.path / _SETTINGS_FILES[0]).is_file():
            folder /= ".."
            listed = folder.json("modules.json")
        if not listed:
            return cls()
        modules = tuple(_read_module(each["type"], folder / each["path"]) for each in listed)
        settings = folder.json("config_sentence_transformers.json") or {}
        return cls(modules, {key: value for key, value in settings.items() if key != "__version__"})

    @classmethod
    def of_object(cls, model: torch.nn.Module) -> SavedModel:
        """What a `SentenceTransformer` or a `CrossEncoder` holds now, which need not be what it was loaded with."""
        settings = {name: getattr(model, name, None) for name in _OBJECT_SETTINGS}
        return cls(tuple(map(_describe_module, model.children())), settings)

    def fingerprint(self) -> str:
        """Equal for two that compute the same from one transformer."""
        sums = [float(value.double().sum()) for module in self.modules[1:] for value in module.weights().values()]
        return repr(([(module.kind, module.config) for module in self.modules], self.settings, sums))


def is_library_object(model: torch.nn.Module) -> bool:
    """Whether it is one of sentence-transformers' models, which is found out without importing that library."""
    return any(base.__module__.startswith(_LIBRARY) for base in type(model).__mro__)


def unknown_error(what: str) -> HfpadError:
    return HfpadError(
        f"The checkpoint's {what}, which hfpad does not know and which could change every result. "
        "Run this model with sentence-transformers."
    )


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Explain what files with the wrong content raise."""
    damage = (EOFError, RuntimeError, pickle.UnpicklingError, safetensors.SafetensorError)
    try:
        yield
    except HfpadError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, *damage) as error:
        raise HfpadError(
            f"The sentence-transformers files of {cite(name)} cannot be read ({cite(error)}). Mend or remove them."
        ) from error


def _read_module(type_name: str, folder: Folder) -> Module:
    files = _SETTINGS_FILES if type_name.endswith(".Transformer") else ["config.json"]
    config = None
    # Normalize seldom has a file, and the hub's cache need not know that there is none.
    with contextlib.suppress(UnreachableError) if type_name.endswith(".Normalize") else contextlib.nullcontext():
        config = folder.json(*files)
    return Module(type_name, config or {}, partial(_read_weights, folder))


def _read_weights(folder: Folder) -> Weights:
    file = folder.file("model.safetensors", "pytorch_model.bin")
    if file and file.suffix == ".bin":
        return torch.load(file, "cpu", weights_only=True)
    return safetensors.torch.load_file(file) if file else {}


def _describe_module(module: Any) -> Module:
    config = dict(module.get_config_dict()) if hasattr(module, "get_config_dict") else {}
    for name in ("max_seq_length", "do_lower_case", "activation_function"):
        if hasattr(module, name):
            config[name] = copy.deepcopy(getattr(module, name))
    return Module(f"{type(module).__module__}.{type(module).__name__}", config, module.state_dict)
