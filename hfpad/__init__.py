"""Padding, truncation and window policies for HuggingFace models.

Names load on first use, so `import hfpad` imports neither torch nor transformers.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from hfpad import masks as masks
    from hfpad import tasks as tasks
    from hfpad.arrays.padding import pad_sequences as pad_sequences
    from hfpad.arrays.padding import padding_waste as padding_waste
    from hfpad.data.record import Record as Record
    from hfpad.encoding.batch import Batch as Batch
    from hfpad.errors import HfpadError as HfpadError
    from hfpad.errors import HfpadWarning as HfpadWarning
    from hfpad.ledger import Ledger as Ledger
    from hfpad.loading.collator import Collator as Collator
    from hfpad.policies import Padding as Padding
    from hfpad.policies import PadToken as PadToken
    from hfpad.policies import Policy as Policy
    from hfpad.policies import Truncation as Truncation
    from hfpad.policies import Windows as Windows
    from hfpad.tokenizer import PolicyTokenizer as PolicyTokenizer

_SUBMODULES = ("masks", "tasks")
_EXPORTS = {
    "arrays.padding": ("pad_sequences", "padding_waste"),
    "data.record": ("Record",),
    "encoding.batch": ("Batch",),
    "errors": ("HfpadError", "HfpadWarning"),
    "ledger": ("Ledger",),
    "loading.collator": ("Collator",),
    "policies": ("Padding", "PadToken", "Policy", "Truncation", "Windows"),
    "tokenizer": ("PolicyTokenizer",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:  # Type checkers read the imports above, and so still catch a misspelt name.
    __all__ = sorted([*_SUBMODULES, *_HOMES])

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"hfpad.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(f"hfpad.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'hfpad' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
