"""Each public function is given None, a wrong type and an empty value for each argument in turn.

It works, or raises an `HfpadError`. No other library's error reaches the user.
"""

import copy
import inspect
import json
import warnings
from functools import cache, partial
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers

import hfpad
from hfpad import HfpadError, Policy, tasks
from tests import signatures
from tests.media.tiny import proc, stock_processor, tiny_model
from tests.reference import PAGE
from tests.stored import make

ODD_VALUES = [None, object(), 99, 0.5, "text", [object()], "", [], {}]
TEXTS = ["the cat sat", "a dog ran on a mat"]
NOT_TRIED = {
    "EngineError",
    "HfpadError",
    "HfpadWarning",
    "AutoTokenizer",
    "LengthReport",
    "TrainerMixin",
    "tasks.Rows",
    "AutoTokenizer.train_new_from_iterator",  # Its arguments are stock's.
    "tasks.Task",
}


stored_tokenizer = cache(make.tokenizer)


def tok(policy=None):
    return stored_tokenizer().with_policy(policy or Policy(16))


@cache
def saved():
    """A folder with a tokenizer and a question-answering model."""
    tok().save_pretrained(folder := Path("saved").absolute())
    model("BertForQuestionAnswering").save_pretrained(folder)
    return folder


def auto():
    return hfpad.AutoTokenizer.from_pretrained(saved())


def model(name, **settings):
    kind = getattr(transformers, name)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    ids = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 4, "max_position_embeddings": 256}
    return kind(kind.config_class(**sizes, **ids, **settings)).eval()


def data():
    return datasets.Dataset.from_dict({"text": TEXTS})


def rows():
    return tok().prepare(data(), tasks.CausalLM())


def qa():
    examples = datasets.Dataset.from_dict({"question": ["the cat"], "context": ["a dog ran"]})
    prepared = tok(Policy.for_qa(16, 2)).prepare(examples, tasks.QuestionAnswering(max_question_length=4))
    logits = np.zeros((1, prepared["length"][0]), np.float32)
    return {"prepared": prepared, "examples": examples, "start_logits": logits, "end_logits": logits}


def tagged():
    prepared = tok().prepare(datasets.Dataset.from_dict({"tokens": [["bo"]]}), tasks.TokenClassification(tags=None))
    return {"prepared": prepared, "predictions": np.zeros((1, 3, 2), np.float32)}


def file(name, content):
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    return name


def reading(name, **settings):
    return {"model": model(name, **settings), "tok": tok(), "progress": False}


def training():
    args = transformers.TrainingArguments("runs", use_cpu=True, report_to=[])
    return {"model": model("LlamaForCausalLM"), "args": args, "train_dataset": rows(), "processing_class": tok()}


def sampler():
    return hfpad.LengthBatchSampler([3, 5], batch_size=1)


def saved_processor():
    proc("llava").save_pretrained("processor")
    return "processor"


def tokenizer_calls(name, made):
    return {
        f"{name}.from_pretrained": lambda: (getattr(hfpad, name).from_pretrained, {"name": saved()}),
        f"{name}.with_policy": lambda: (made().with_policy, {"policy": Policy()}),
        f"{name}.prepare": lambda: (made().prepare, {"dataset": data(), "task": tasks.CausalLM()}),
        f"{name}.mapper": lambda: (made().mapper, {"task": tasks.CausalLM()}),
        f"{name}.configure": lambda: (made().configure, {"model": model("LlamaForCausalLM")}),
    }


MASK, HIDDEN = torch.tensor([[1, 1, 0]]), torch.ones(1, 3, 2)
SQUAD = {
    "data": [{"title": "", "paragraphs": [{"context": "a", "qas": [{"id": "1", "question": "?", "answers": []}]}]}]
}
ARGUMENTS = {  # For each function or class, arguments that are right.
    "Batch": dict,
    "Ledger": dict,
    "Ledger.of": lambda: {"prepared": rows()},
    "Record": lambda: vars(hfpad.Record.of(rows())),
    "Record.of": lambda: {"prepared": rows()},
    "Packing": lambda: {"max_length": 8},
    "Packing.of": lambda: {"packed": hfpad.pack(rows(), 16)},
    "Collator": lambda: {"tok": tok()},
    "LengthBatchSampler": lambda: {"lengths": [3, 5], "max_tokens": 16},
    **dict.fromkeys(["PadToken", "Padding", "Policy", "Policy.for_generation", "Policy.for_qa"], dict),
    **dict.fromkeys(["Truncation", "Windows"], dict),
    "Policy.from_file": lambda: {"path": file("policy.yaml", "max_length: 8")},
    "PolicyTokenizer": lambda: {"hf_tokenizer": tok().tokenizer},
    "PolicyProcessor": lambda: {"processor": stock_processor("llava")},
    "Trainer": training,
    "Seq2SeqTrainer": lambda: {**training(), "args": transformers.Seq2SeqTrainingArguments("runs", use_cpu=True)},
    "check": lambda: {
        "trainer_or_model": model("LlamaForCausalLM"),
        "dataset": rows(),
        "tokenizer": tok(),
        "collator": hfpad.Collator(tok(), task="causal_lm"),
    },
    "choose_buckets": lambda: {"lengths": [3, 5], "count": 2},
    "chunk": lambda: {"tok": tok(), "texts": TEXTS},
    "classify": lambda: {**reading("BertForSequenceClassification"), "texts": TEXTS},
    "decode_answers": qa,
    "decode_entities": lambda: {**tagged(), "label_names": ["O", "B-PER"]},
    "decode_labels": lambda: {
        "prepared": tok().prepare(data(), tasks.Classification(label=None)),
        "predictions": [0, 1],
    },
    "decode_tags": tagged,
    "embed": lambda: {**reading("BertModel"), "texts": TEXTS, "pooling": "mean"},
    "generate": lambda: {**reading("LlamaForCausalLM"), "prompts": TEXTS, "max_new_tokens": 1},
    "length_report": lambda: {"dataset": data(), "tok": tok(), "task": tasks.CausalLM()},
    "make_loader": lambda: {"prepared": rows(), "tok": tok(), "max_tokens": 32},
    "pack": lambda: {"prepared": rows(), "max_length": 16},
    "pad_sequences": lambda: {"seqs": [[1, 2], [3]]},
    "padding_free": lambda: {"model": model("LlamaForCausalLM")},
    "padding_waste": lambda: {"lengths": [3, 5]},
    "pipeline": lambda: {"model": str(saved())},
    "plan_packs": lambda: {"lengths": [3, 5], "max_length": 8},
    "read_dataset": lambda: {"source": file("a.csv", "text,label\nChai,joy\n")},
    "read_squad": lambda: {"path": file("squad.json", SQUAD)},
    "rerank": lambda: {**reading("BertForSequenceClassification", num_labels=1), "query": "cat", "documents": TEXTS},
    "score": lambda: {**reading("LlamaForCausalLM"), "texts": TEXTS},
    "show": lambda: {"rows_or_batch": rows(), "tok": tok()},
    "squad_metrics": lambda: {"predictions": ["a"], "references": [["a"]]},
    "tag": lambda: {**reading("BertForTokenClassification"), "texts": TEXTS},
    **{f"tasks.{name}": dict for name in tasks.__all__ if name not in ("Rows", "Task")},
    "tasks.Custom": lambda: {"pieces": lambda row: [(row["text"], True)], "reads": ["text"]},
    "masks.additive_mask": lambda: {"mask": MASK, "dtype": torch.float32},
    **{f"masks.{name}": lambda: {"mask": MASK} for name in ("key_padding_mask", "position_ids")},
    **{f"masks.{name}": lambda: {"hidden": HIDDEN, "mask": MASK} for name in ("last_token_pool", "mean_pool")},
    "masks.to_nested": lambda: {"padded": HIDDEN, "mask": MASK},
}


def by_name(name):
    value = hfpad
    for part in name.split("."):
        value = getattr(value, part)
    return value, ARGUMENTS[name]()


CALLS = {  # Each gives what to call, and arguments that are right.
    **{name: partial(by_name, name) for name in ARGUMENTS},
    **tokenizer_calls("PolicyTokenizer", tok),
    **tokenizer_calls("AutoTokenizer", auto),
    "AutoTokenizer.save_pretrained": lambda: (auto().save_pretrained, {"save_directory": "folder"}),
    "PolicyProcessor.from_pretrained": lambda: (hfpad.PolicyProcessor.from_pretrained, {"name": saved_processor()}),
    "PolicyProcessor.configure": lambda: (proc("llava").configure, {"model": tiny_model("llava")}),
    "PolicyProcessor.save_pretrained": lambda: (proc("llava").save_pretrained, {"folder": "folder"}),
    "PolicyProcessor.__call__": lambda: (proc("llava"), {"text": TEXTS}),
    "PolicyTokenizer.save_pretrained": lambda: (tok().save_pretrained, {"folder": "folder"}),
    "PolicyTokenizer.__call__": lambda: (tok(), {"text": TEXTS}),
    "PolicyTokenizer.decode": lambda: (tok().decode, {"ids": [5]}),
    "PolicyTokenizer.batch_decode": lambda: (tok().batch_decode, {"ids": [[5]]}),
    "Policy.save": lambda: (Policy().save, {"path": "policy.yaml"}),
    "Packing.steps": lambda: (hfpad.Packing(8).steps, {"batch_size": 1}),
    "Batch.sequence_ids": lambda: (tok()(TEXTS).sequence_ids, {}),
    "Batch.word_ids": lambda: (tok()(TEXTS).word_ids, {}),
    "Collator.__call__": lambda: (hfpad.Collator(tok()), {"rows": rows().to_list()}),
    "LengthBatchSampler.set_epoch": lambda: (sampler().set_epoch, {"epoch": 1}),
    "LengthBatchSampler.load_state_dict": lambda: (sampler().load_state_dict, {"state": sampler().state_dict()}),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder_with_no_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # or "text" would be looked up there
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


def named_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def use(result):
    """Some results do their work later."""
    if isinstance(result, torch.utils.data.DataLoader | hfpad.LengthBatchSampler):
        list(result)
    elif isinstance(result, hfpad.Collator):
        result([{"input_ids": [5, 6]}])
    elif isinstance(result, transformers.Trainer):
        list(result.get_train_dataloader())


@pytest.mark.parametrize("name", CALLS)
def test_it_works_or_says_what_is_wrong(name):
    function, right = CALLS[name]()
    foreign = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # An odd value may well earn one.
        use(function(**right))
        for parameter in dict.fromkeys([*named_parameters(function), *right]):
            for value in ODD_VALUES:
                try:
                    use(function(**{**right, parameter: copy.copy(value)}))
                except HfpadError:
                    pass
                except Exception as error:
                    foreign.append(f"{parameter}={value!r}: {type(error).__name__}: {str(error)[:60]}")
    assert not foreign, "\n".join(foreign)


def test_every_public_function_with_arguments_is_tried():
    documented = {line.split("`")[1].partition("(")[0] for line in PAGE.read_text().splitlines() if line[:3] == "| `"}
    with_arguments = {name for name, parameters in signatures.public_names().items() if parameters}
    assert (documented & with_arguments) - NOT_TRIED <= CALLS.keys()
