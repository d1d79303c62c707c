"""What trying a model costs, against one forward pass of that model on a row of 23 tokens.

python recipes/benchmarks/probe.py
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers
from harness import race, table

import hfpad

TEXTS = ["Chai is life", "The Mumbai local at rush hour is an experience nobody ever forgets"]
CASES = [
    ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel, hfpad.embed, {}),
    ("distilbert/distilbert-base-uncased", transformers.AutoModelForSequenceClassification, hfpad.classify, {}),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM, hfpad.embed, {}),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM, hfpad.generate, {"max_new_tokens": 1}),
]


def measure(name: str, auto: Any, function: Callable[..., Any], options: dict[str, Any]) -> tuple[str, ...]:
    model, tok = auto.from_pretrained(name, dtype=torch.float32), hfpad.PolicyTokenizer.from_pretrained(name)
    row, passes = torch.arange(1000, 1023)[None], []
    model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))

    def call(target: Any) -> int:
        passes.clear()
        function(target, tok, TEXTS, progress=False, **options)
        return len(passes)

    def unprobed() -> int:
        usual, hfpad.limits.probe_tokens = hfpad.limits.probe_tokens, 0
        try:
            return call(model)
        finally:
            hfpad.limits.probe_tokens = usual

    counts = [count - unprobed() for count in (call(model), call(model))]
    # A shallow copy has the same weights, and is a model that hfpad has not seen.
    runs = (torch.no_grad()(lambda: model(row)), unprobed, lambda: call(copy.copy(model)), lambda: call(model))
    one_pass, without, first, later = race(*runs, rounds=7)
    shares = [round((time - without) / one_pass, 1) + 0 for time in (first, later)]  # Adding 0 turns -0.0 into 0.0.
    cells = [str(cell) for pair in zip(counts, shares, strict=True) for cell in pair]
    return f"`{function.__name__}`, {name.split('/')[1]}", f"{one_pass * 1000:.0f} ms", *cells


if __name__ == "__main__":
    header = ("probing", "one pass", "first call: passes added", "time added", "later: passes added", "time added")
    table(header, *(measure(*case) for case in CASES))
