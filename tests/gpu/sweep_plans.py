"""How many attention shapes cuDNN would plan for in 1,000 Trainer steps on sgd_chat.jsonl. It runs on a CPU.

python -m tests.gpu.sweep_plans [WAY ...]

A call counts if it is to `scaled_dot_product_attention` while cuDNN is switched on. Only shapes matter, so the model
is tiny, and its attention is left out.
"""

import contextlib
import io
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import datasets
import torch
import transformers

import hfpad
from hfpad import _compat
from hfpad.modeling.padding_free import varlen
from tests.gpu.support import FREE, WORDS, build, trainer_for
from tests.modeling.families import word_tokenizer

MOST_PLANS, STEPS, ROWS = 64, 1000, 8
WAYS = {
    "stock": {"kind": transformers.Trainer, "data_collator": transformers.DataCollatorForSeq2Seq(word_tokenizer())},
    "padded": {"policy": hfpad.Policy()},
    "rounded": {"policy": hfpad.Policy(padding=hfpad.Padding(multiple_of=64))},
    "flat": {"policy": FREE},
    "flat-without-kernel": {"policy": FREE},
}


def chats():
    """With SmolLM2's template and tokens, folded into the tiny model's vocabulary. Only the last is a target."""
    lines = (Path(os.environ["HFPAD_DATA"]) / "sgd_chat.jsonl").read_text("utf-8").splitlines()
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    rows = tokenizer.apply_chat_template([json.loads(line)["messages"] for line in lines], return_dict=False)
    rows = [[5 + number % (WORDS - 5) for number in row] for row in rows]
    return [{"input_ids": row, "labels": [-100] * (len(row) - 1) + row[-1:]} for row in rows]


def count(way, rows):
    """The shapes that reach `scaled_dot_product_attention`, and those of them that are open to cuDNN."""
    shapes, plans = set(), set()

    def attention(query, key, value, attn_mask=None, **options):
        shapes.add(shape := (query.shape, key.shape, attn_mask is None))
        plans.update([shape] if torch.backends.cuda.cudnn_sdp_enabled() else [])
        return query

    sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 8, "num_attention_heads": 1}
    model = build("llama", "bfloat16", **sizes, num_key_value_heads=1, num_hidden_layers=1)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", attention),
        mock.patch.object(_compat, "varlen_attention", lambda query, *args, **options: query),
        mock.patch.object(varlen, "_is_built_for", return_value=way != "flat-without-kernel"),
    ):
        args = {"max_steps": STEPS, "per_device_train_batch_size": ROWS}
        trainer = trainer_for(model, rows, folder, args=args, **WAYS[way])
        shapes.clear()
        trainer.train()
    return len(shapes), len(plans)


def main(*ways):
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    rows, too_many = chats(), []
    for way in ways or WAYS:
        shapes, plans = count(way, rows)
        print(f"{way}: {shapes} shapes reach SDPA, and cuDNN would plan for {plans}", flush=True)
        too_many += [way] if way != "stock" and plans > MOST_PLANS else []
    sys.exit(f"More than {MOST_PLANS} plans: {', '.join(too_many)}" if too_many else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
