"""Scripts in the stock style end with the same weights when only the line that loads the tokenizer changes."""

from pathlib import Path

import datasets
import pytest
import torch
import transformers

import hfpad
from hfpad.auto import routing, snapshots
from tests.auto.support import auto
from tests.support import LONG, SHORT, TEXTS, expects_losses, stock, tiny

MODELS = {"causal_lm": "gpt2", "summarization": "t5"}
ROWS = {"text": TEXTS * 2, "question": [SHORT, "Yes?"] * 4, "label": [0, 1] * 4}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Tiny models, with tokenizers that were retrained to be quick to hash."""
    root = tmp_path_factory.mktemp("checkpoints")
    for kind in ("bert", "gpt2", "t5"):
        tokenizer = stock(kind).train_new_from_iterator(TEXTS, 280 if kind == "gpt2" else 150, show_progress=False)
        tokenizer.save_pretrained(root / kind)
        model, _ = tiny(kind)
        model.resize_token_embeddings(len(tokenizer))
        model.config.update({f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "eos")})
        model.save_pretrained(root / kind)
    return root


@expects_losses
@pytest.mark.parametrize("path", sorted(Path(__file__).with_name("scripts").glob("*.py")), ids=lambda path: path.stem)
def test_one_changed_line(path, checkpoints, tmp_path, monkeypatch):
    monkeypatch.setattr(routing, "SMALL_BATCH_CHARS", 100)  # So that these few rows take the path of many.
    monkeypatch.setattr(snapshots, "COPY_AFTER_CHARS", 0)
    source, line = path.read_text(), "tokenizer = AutoTokenizer.from_pretrained(name)"
    assert source.count(line) == 1
    weights = []
    for script in (source, source.replace(line, "tokenizer = hfpad.AutoTokenizer.from_pretrained(name)")):
        transformers.set_seed(0)
        args = transformers.Seq2SeqTrainingArguments(
            tmp_path, max_steps=2, per_device_train_batch_size=4, learning_rate=0.01, report_to=[], use_cpu=True
        )
        exec(script, names := {"hfpad": hfpad})
        model = names["train"](checkpoints / MODELS.get(path.stem, "bert"), datasets.Dataset.from_dict(ROWS), args)
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("task", "kind", "head", "keywords"),
    [
        ("token-classification", "bert", "ForTokenClassification", {"aggregation_strategy": "first"}),
        ("fill-mask", "bert", "ForMaskedLM", {}),
        ("feature-extraction", "bert", "", {}),
        ("text-generation", "gpt2", "ForCausalLM", {"max_new_tokens": 2, "do_sample": False}),
    ],
)
def test_stock_pipelines(task, kind, head, keywords):
    model, _ = tiny(kind, head)
    texts = [f"{SHORT} [MASK]", f"[MASK] {LONG}"]
    tok = auto(kind)
    if tok.pad_token is None:  # A pipeline pads by itself, so it refuses this tokenizer as it does the stock one.
        with pytest.raises(ValueError, match="without pad_token"):
            transformers.pipeline(task, model=model, tokenizer=tok)(texts, batch_size=2, **keywords)
        tok.configure(model)
    actual, expected = (
        transformers.pipeline(task, model=model, tokenizer=tokenizer)(texts, batch_size=2, **keywords)
        for tokenizer in (tok, stock.__wrapped__(kind))
    )
    assert actual == expected
