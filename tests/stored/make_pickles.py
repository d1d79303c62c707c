"""Pickle what a release's users do: `python tests/stored/make_pickles.py FOLDER`, with that release on PYTHONPATH."""

import pickle
import sys
import tempfile
from pathlib import Path

import datasets
import torch
import transformers

import hfpad
from hfpad import Padding, Policy, tasks


def model(kind="llama", head="ForCausalLM", **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(kind, vocab_size=32, intermediate_size=8, **sizes, **settings)
    return getattr(transformers, f"AutoModel{head}").from_config(config).eval()


def objects(tokenizer, texts):
    """By name. Made by today's code, they are what the stored ones must work like."""
    tok, watched, source = tokenizer(), tokenizer(), datasets.Dataset.from_dict({"text": texts})
    stretched = {
        "max_position_embeddings": 64,
        "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
    }
    tok.configure(model())
    watched.configure(model(**stretched))
    rows, flat = tok.prepare(source, tasks.CausalLM()), tok.with_policy(Policy(10, padding=Padding("free")))
    found = {
        "batch": tok(texts[:2]),
        "flat_batch": hfpad.Collator(flat, task="causal_lm")(rows.to_list()[:2]),
        "record": hfpad.Record.of(rows),
        "chat_task": tasks.Chat(),
        "report": hfpad.length_report(source, tok, tasks.CausalLM()),
        "decoder": hfpad.padding_free(model()),
        "encoder": hfpad.padding_free(model("bert", "", max_position_embeddings=160)),
        "tokenizer": tok,
        "collator": hfpad.Collator(tok, task=tasks.CausalLM()),
        "sampler": hfpad.LengthBatchSampler(rows["length"][:], max_tokens=20),
    }
    if hfpad.__version__ == "0.1.0":
        return found
    with tempfile.TemporaryDirectory() as folder:
        tok.save_pretrained(folder)
        auto = hfpad.AutoTokenizer.from_pretrained(folder)
    auto.name_or_path = auto.init_kwargs["name_or_path"] = ""
    return found | {
        "auto_tokenizer": auto,
        "watched_tokenizer": watched,
        "mapper": tok.mapper(tasks.CausalLM()),
        "loader": hfpad.make_loader(rows, tok, max_tokens=20),
        "stream": tok.prepare(source.to_iterable_dataset(), tasks.CausalLM()),
        "hybrid": hfpad.padding_free(
            model("lfm2", layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False)
        ),
        "stretched": hfpad.padding_free(model(**stretched)),
    }


if __name__ == "__main__":
    import make

    Path(sys.argv[1]).mkdir()
    for name, each in objects(make.tokenizer, make.TEXTS).items():
        Path(sys.argv[1], f"{name}.pickle").write_bytes(pickle.dumps(each))
