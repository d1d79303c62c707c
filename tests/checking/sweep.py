"""Every setup on pretrained models, in float32 and bfloat16: `python -m tests.checking.sweep [NAME ...]`."""

import copy
import sys
import warnings
from functools import cache

import datasets
import torch
import transformers

from tests.checking import twins, unforeseen  # noqa: F401
from tests.checking.setups import FAULTY, SOUND, Parts, checked
from tests.support import NAMES

MODELS = {"gpt2": NAMES["gpt2"], "llama": NAMES["smollm"], "bert": NAMES["distilbert"], "t5": NAMES["t5"]}


@cache
def _loaded(kind, head, **settings):
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModel{head}").from_pretrained(MODELS[kind], dtype="float32", **settings)


class Pretrained(Parts):
    def model(self, kind, head="ForCausalLM", **settings):
        return copy.deepcopy(_loaded(kind, head, **settings)).to(self.dtype).train()


def main(*names):
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    wrong = 0
    for name, (setup, kinds) in {**FAULTY, **{name: (setup, set()) for name, setup in SOUND.items()}}.items():
        for dtype in (torch.float32, torch.bfloat16) if name in names or not names else ():
            result = checked(setup(Pretrained(dtype)))
            is_right = {fault.kind for fault in result.faults} == kinds and "It failed" not in str(result.not_run)
            is_right &= result.ok == (not kinds)
            print(
                f"{'right' if is_right else 'WRONG'} {name}, {dtype}", *[result] * (not is_right), sep="\n", flush=True
            )
            wrong += not is_right
    sys.exit(wrong and f"{wrong} wrong")


if __name__ == "__main__":
    main(*sys.argv[1:])
