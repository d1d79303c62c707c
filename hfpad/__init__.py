"""Padding, truncation and window policies for HuggingFace models.

Names load on first use, so `import hfpad` imports neither torch nor transformers.
"""

import importlib
from typing import TYPE_CHECKING, Any

from hfpad import moved  # noqa: F401  It lets pickles of earlier releases open.

__version__ = "0.3.0"

if TYPE_CHECKING:
    from hfpad import limits as limits
    from hfpad import masks as masks
    from hfpad import tasks as tasks
    from hfpad.arrays.padding import pad_sequences as pad_sequences
    from hfpad.arrays.padding import padding_waste as padding_waste
    from hfpad.auto.auto_tokenizer import AutoTokenizer as AutoTokenizer
    from hfpad.batches.batch import Batch as Batch
    from hfpad.checking.checker import check as check
    from hfpad.checking.marking import show as show
    from hfpad.collating.collator import Collator as Collator
    from hfpad.data.record import Record as Record
    from hfpad.errors import EngineError as EngineError
    from hfpad.errors import HfpadError as HfpadError
    from hfpad.errors import HfpadWarning as HfpadWarning
    from hfpad.files.sources import read_dataset as read_dataset
    from hfpad.files.squad import read_squad as read_squad
    from hfpad.inference.chunking import chunk as chunk
    from hfpad.inference.classifying import classify as classify
    from hfpad.inference.embedding import embed as embed
    from hfpad.inference.generation import generate as generate
    from hfpad.inference.metrics import squad_metrics as squad_metrics
    from hfpad.inference.predictions import decode_answers as decode_answers
    from hfpad.inference.predictions import decode_entities as decode_entities
    from hfpad.inference.predictions import decode_labels as decode_labels
    from hfpad.inference.predictions import decode_tags as decode_tags
    from hfpad.inference.qa_pipeline import pipeline as pipeline
    from hfpad.inference.qa_pipeline import register_pipelines as register_pipelines
    from hfpad.inference.reranking import rerank as rerank
    from hfpad.inference.scoring import score as score
    from hfpad.inference.tagging import tag as tag
    from hfpad.ledger import Ledger as Ledger
    from hfpad.loading.loader import make_loader as make_loader
    from hfpad.loading.sampler import LengthBatchSampler as LengthBatchSampler
    from hfpad.media.processor import PolicyProcessor as PolicyProcessor
    from hfpad.modeling.padding_free.flattening import padding_free as padding_free
    from hfpad.packing.counts import Packing as Packing
    from hfpad.packing.datasets import pack as pack
    from hfpad.planning.bin_packing import plan_packs as plan_packs
    from hfpad.planning.buckets import choose_buckets as choose_buckets
    from hfpad.policies import Padding as Padding
    from hfpad.policies import PadToken as PadToken
    from hfpad.policies import Policy as Policy
    from hfpad.policies import Truncation as Truncation
    from hfpad.policies import Windows as Windows
    from hfpad.report.length_report import LengthReport as LengthReport
    from hfpad.report.measure import length_report as length_report
    from hfpad.tokenizer import PolicyTokenizer as PolicyTokenizer
    from hfpad.training.trainer import Seq2SeqTrainer as Seq2SeqTrainer
    from hfpad.training.trainer import Trainer as Trainer
    from hfpad.training.trainer import TrainerMixin as TrainerMixin

_SUBMODULES = ("limits", "masks", "tasks")
_EXPORTS = {
    "arrays.padding": ("pad_sequences", "padding_waste"),
    "auto.auto_tokenizer": ("AutoTokenizer",),
    "checking.checker": ("check",),
    "checking.marking": ("show",),
    "packing.datasets": ("pack",),
    "packing.counts": ("Packing",),
    "data.record": ("Record",),
    "batches.batch": ("Batch",),
    "errors": ("EngineError", "HfpadError", "HfpadWarning"),
    "inference.chunking": ("chunk",),
    "inference.classifying": ("classify",),
    "inference.embedding": ("embed",),
    "inference.generation": ("generate",),
    "inference.metrics": ("squad_metrics",),
    "inference.predictions": ("decode_answers", "decode_entities", "decode_labels", "decode_tags"),
    "inference.qa_pipeline": ("pipeline", "register_pipelines"),
    "inference.reranking": ("rerank",),
    "inference.scoring": ("score",),
    "inference.tagging": ("tag",),
    "ledger": ("Ledger",),
    "collating.collator": ("Collator",),
    "loading.loader": ("make_loader",),
    "loading.sampler": ("LengthBatchSampler",),
    "media.processor": ("PolicyProcessor",),
    "modeling.padding_free.flattening": ("padding_free",),
    "planning.buckets": ("choose_buckets",),
    "planning.bin_packing": ("plan_packs",),
    "policies": ("Padding", "PadToken", "Policy", "Truncation", "Windows"),
    "files.sources": ("read_dataset",),
    "files.squad": ("read_squad",),
    "report.length_report": ("LengthReport",),
    "report.measure": ("length_report",),
    "tokenizer": ("PolicyTokenizer",),
    "training.trainer": ("Seq2SeqTrainer", "Trainer", "TrainerMixin"),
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
