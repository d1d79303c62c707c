"""Shared prefixes on every family: logits and gradients of a tree of rows, against each row alone.

python -m tests.modeling.sweep_prefixes [MODEL_TYPE ...]
"""

import collections
import sys
import warnings

import torch
import transformers

import hfpad
from hfpad.modeling.padding_free.flattening import shares_prefixes
from tests.modeling.families import build
from tests.modeling.flat_support import TREE, alone, gradients, padded


def results(model, logits):
    return logits, gradients(model, logits.sin().sum())


def outcome(kind, head):
    try:
        model = build(kind, head)
        expected = results(model, torch.cat([output.logits[0] for output in alone(model, TREE)]))
    except Exception:
        return "stock code cannot run it"
    try:
        hfpad.padding_free(model, share_prefixes=True)
    except hfpad.HfpadError:
        return "refused"
    for side in ("right", "left") if head == "CausalLM" else ("right",):
        batch = padded(TREE, side)
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        actual = results(model, logits[batch["attention_mask"] == 1] if logits.ndim == 3 else logits.flatten())
        if not all((got - want).norm() <= 1e-3 * want.norm() for got, want in zip(actual, expected, strict=True)):
            return "DIFFERENT"
    return "shared" if shares_prefixes(model) else "unshared"


def main(named):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts = collections.Counter()
    for head in ("CausalLM", "SequenceClassification"):
        for kind in getattr(transformers, f"AutoModelFor{head}")._model_mapping._model_mapping:
            if kind in named or not named:
                counts[found := outcome(kind, head)] += 1
                print(head, kind, found, flush=True)
    print(dict(counts))
    return "DIFFERENT" in counts


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
