"""`hfpad.generate` on every causal family, against each prompt alone in stock code, with the path that each takes.

python -m tests.modeling.sweep_generation [MODEL_TYPE ...]

A name may be a pattern, such as '[a-g]*'. It exits with 1 if an output differs, or hfpad fails.
"""

import contextlib
import fnmatch
import io
import sys
import warnings
from collections import Counter

import torch
import transformers

import hfpad
from tests.modeling.families import START, build, word_tokenizer
from tests.modeling.flat_support import TREE
from tests.modeling.support import generated_alone, stock_loop_reasons

PROMPTS = [[START, *row["input_ids"]] for row in TREE]  # They cross the tiny models' windows, before and as they grow.
GREEDY = {"max_new_tokens": 7, "do_sample": False, "num_beams": 1}
FAULTS = ("DIFFERENT", "CRASH")


def outcome(kind):
    """The path or the fault, and a remark."""
    try:
        model = build(kind, "CausalLM")
        stops = [generated_alone(model, PROMPTS[row], **GREEDY)["ids"][step:][:1] for row, step in ((0, 1), (4, 3))]
        options = {**GREEDY, "eos_token_id": [2, *stops[0], *stops[1]]}
        expected = [generated_alone(model, prompt, **options) for prompt in PROMPTS]
    except Exception:
        return "stock code cannot run it", ""
    try:
        with stock_loop_reasons() as reasons:
            found = hfpad.generate(
                model, word_tokenizer(), PROMPTS, batch_size=4, details=True, progress=False, **options
            )
    except Exception as error:
        return "CRASH", repr(error)
    for got, want in zip(found, expected, strict=True):
        logprobs = (torch.tensor(each["logprobs"]) for each in (got, want))
        if got["ids"] != want["ids"] or not torch.allclose(*logprobs, rtol=1e-3, atol=1e-3):
            return "DIFFERENT", f"{got} for {want} {reasons}"
    return ("model.generate", reasons[0]) if reasons else ("hfpad's loop", "")


def main(patterns):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    hfpad.limits.probe_tokens = 9  # As in a real model, the trial does not reach the end of a window.
    counts = Counter()
    for kind in transformers.AutoModelForCausalLM._model_mapping._model_mapping:
        if any(fnmatch.fnmatch(kind, pattern) for pattern in patterns or ["*"]):
            with contextlib.redirect_stdout(io.StringIO()):  # Some models print.
                found, remark = outcome(kind)
            counts[found] += 1
            print(f"{kind}: {found}{remark and ': '}{remark}", flush=True)
    print(dict(counts))
    return any(counts[fault] for fault in FAULTS)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
