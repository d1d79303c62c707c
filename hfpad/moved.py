"""Where the classes that earlier releases pickled are now. A pickle names each class by its module."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {  # For each module that is gone, the module that now holds each class.
    "hfpad.data.packing": {"Packing": "hfpad.packing.counts"},
    "hfpad.encoding.batch": {"Batch": "hfpad.batches.batch"},
    "hfpad.modeling.batch_watch": {"BatchWatch": "hfpad.modeling.facts.batch_watch"},
    "hfpad.modeling.flat_forward": {"FlatForward": "hfpad.modeling.padding_free.flat_forward"},
    "hfpad.modeling.flat_ids": {"FlatIds": "hfpad.modeling.padding_free.flat_ids"},
    "hfpad.modeling.mixers": {"FlatMixer": "hfpad.modeling.padding_free.mixers"},
    "hfpad.modeling.rotary": {"FlatRotary": "hfpad.modeling.padding_free.embeddings"},
    "hfpad.modeling.scatter": {"_scatter_pending": "hfpad.modeling.padding_free.flat_forward"},
    "hfpad.modeling.thresholds": {"Threshold": "hfpad.modeling.facts.thresholds"},
    "hfpad.report.figures": {"LengthReport": "hfpad.report.length_report", "Loss": "hfpad.report.statistics"},
}


class _MovedModules:
    """An import hook that makes each of those modules, with only those names in it."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for name, home in MOVED[module.__name__].items():
            setattr(module, name, getattr(importlib.import_module(home), name))


sys.meta_path.append(_MovedModules())
