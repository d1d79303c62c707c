"""Store what a user of a release would have: `python tests/stored/make.py FOLDER`, with that release on PYTHONPATH.

It uses only names that every release has. tests/test_stored.py opens the results.
"""

import json
import shutil
import sys
from pathlib import Path

import datasets
import tokenizers
import torch
import transformers

import hfpad
from hfpad import tasks

WORDS = "the cat dog sat ran on a mat in rome ida met bo hiv o j user assistant".split()  # noqa: SIM905
TEXTS = [" ".join(WORDS[(row + 3 * place) % 13] for place in range(2 + row * 5 % 11)) for row in range(12)]
SENTENCES = [["ida", "met", "o.j.", "in", "rome"], ["bo", "ran", "hiv+"]] * 6
TO_TAG = "o.j. met hiv+ bo"
SOURCES = {
    "classification": (tasks.Classification(label="label"), {"text": TEXTS, "label": ["joy", "woe", "joy"] * 4}),
    "tagging": (
        tasks.TokenClassification(),
        {"tokens": SENTENCES, "ner_tags": [["B-PER", "O", "B-PER", "O", "B-LOC"], ["B-PER", "O", "O"]] * 6},
    ),
    "causal_lm": (tasks.CausalLM(), {"text": TEXTS}),
    "completion": (tasks.Completion(), {"prompt": TEXTS[:2], "completion": [" the cat", " a dog"]}),
    "seq2seq": (tasks.Seq2Seq(target_policy=hfpad.Policy(6)), {"source": TEXTS[:3], "target": TEXTS[1:4]}),
    "chat": (
        tasks.Chat(),
        {"messages": [[{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat"}]]},
    ),
}


def tokenizer():
    special = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "eos": "[EOS]"}
    pieces = [*special.values(), *WORDS, ".", "+"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece({p: n for n, p in enumerate(pieces)}, unk_token="[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    template = (
        "{% for m in messages %}{{ m.role }} {{ m.content }} [EOS] {% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    stock = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, **{f"{role}_token": text for role, text in special.items()}
    )
    return hfpad.PolicyTokenizer(stock, hfpad.Policy(10))


def trainer(model, tok, rows, folder):
    args = transformers.TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        learning_rate=0.05,
        optim="sgd",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    return hfpad.Trainer(model, args, train_dataset=rows, processing_class=tok, max_tokens=24)


def store(folder):
    tok, results = tokenizer(), {"version": hfpad.__version__, "rows": {}, "ledgers": {}, "biases": {}}
    for name, (task, columns) in SOURCES.items():
        rows = tok.prepare(datasets.Dataset.from_dict(columns), task)
        rows.save_to_disk(folder / name)
        results["rows"][name], results["ledgers"][name] = rows.to_dict(), vars(hfpad.Ledger.of(rows))
    hfpad.pack(datasets.load_from_disk(folder / "causal_lm"), 20).save_to_disk(folder / "packed")

    for name, head in (("classification", "Sequence"), ("tagging", "Token")):
        rows = datasets.load_from_disk(folder / name)
        names = dict(enumerate(hfpad.Record.of(rows).label_names))
        config = transformers.BertConfig(
            vocab_size=32, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4,
            max_position_embeddings=16, hidden_dropout_prob=0, attention_probs_dropout_prob=0, initializer_range=1.0,
            id2label=names, label2id={label: number for number, label in names.items()},
        )  # fmt: skip
        torch.manual_seed(0)
        model = getattr(transformers, f"BertFor{head}Classification")(config)
        trainer(model, tok, rows, str(folder / "run")).train()
        (folder / "run" / "checkpoint-2").rename(folder / f"{name}-checkpoint")
        shutil.rmtree(folder / "run")
        results["biases"][name] = model.classifier.bias.tolist()  # at the end of the unbroken run
    (folder / "tagging-checkpoint" / "training_args.bin").unlink()  # Both hold paths, and are not read in resuming.
    (folder / "classification-checkpoint" / "training_args.bin").unlink()
    results["entities"] = entities(folder / "tagging-checkpoint")
    (folder / "results.json").write_text(json.dumps(results) + "\n")


def entities(checkpoint):
    model = transformers.AutoModelForTokenClassification.from_pretrained(checkpoint)
    [found] = hfpad.tag(model, hfpad.PolicyTokenizer.from_pretrained(checkpoint), [TO_TAG], progress=False)
    return [[entity["entity_group"], entity["start"], entity["end"]] for entity in found]


if __name__ == "__main__":
    store(Path(sys.argv[1]))
