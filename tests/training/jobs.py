"""Small training jobs. As a script it runs one that is killed midway, and the others on two ranks."""

import copy
import gc
import multiprocessing
import os
import signal
import sys
from functools import cache

import datasets
import numpy as np
import torch
import transformers

import hfpad
from tests.modeling.families import END, PAD, START, WORDS, word_tokenizer
from tests.support import _TINY

HEADS = {
    "classification": ("bert", "ForSequenceClassification"),
    "multi_label": ("bert", "ForSequenceClassification"),
    "decoder_classification": ("llama", "ForSequenceClassification"),
    "tagging": ("bert", "ForTokenClassification"),
    "masked": ("bert", "ForMaskedLM"),
    "qa": ("bert", "ForQuestionAnswering"),
    "causal": ("gpt2", "ForCausalLM"),
    "seq2seq": ("t5", "ForSeq2SeqLM"),
}


@cache
def small_model(kind, head, **overrides):
    """Shared among the tests, so copy it."""
    ids = {
        "vocab_size": WORDS,
        "bos_token_id": START,
        "eos_token_id": END,
        "pad_token_id": None if kind == "gpt2" else PAD,
    }
    config = transformers.AutoConfig.for_model(kind, **{"initializer_range": 0.3, **_TINY[kind][1], **ids, **overrides})
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModel{head}").from_config(config).eval()


@cache
def _tokenizer(pads):
    return hfpad.PolicyTokenizer(word_tokenizer(pads=pads))


def small(kind, head, policy=None, **overrides):
    """Like `tiny`, with the word tokenizer. GPT-2 has no pad token, and so pads with its EOS."""
    model, tokenizer = (
        copy.deepcopy(small_model(kind, head, **overrides)),
        _tokenizer(kind != "gpt2").with_policy(policy or hfpad.Policy()),
    )
    tokenizer.configure(model)
    return model, tokenizer


def job(task, rows=11, policy=None, **overrides):
    """A model, its tokenizer, and rows of very uneven lengths and target counts."""
    return *small(*HEADS[task], policy, **overrides), _rows(task, rows)


@cache
def _rows(task, rows):
    rng = np.random.default_rng(0)

    def row(number):
        ids = rng.integers(5, 50, rng.integers(2, 20))
        is_target = (rng.random(len(ids)) < 0.6) & (number % 4 != 3)  # Some rows have no target at all.
        if task == "qa":
            return {"input_ids": ids, "start_positions": len(ids) // 2, "end_positions": len(ids) - 1}
        labels = {
            "multi_label": rng.integers(0, 2, 2).astype(float),
            "tagging": np.where(is_target, ids % 2, -100),
            "masked": np.where(is_target, ids, -100),
            "causal": np.where(is_target, ids, -100),
            "seq2seq": rng.integers(5, 50, rng.integers(1, 9)),
        }
        return {"input_ids": ids, "labels": labels.get(task, number % 2)}

    return datasets.Dataset.from_list([row(number) for number in range(rows)])


def arguments(folder, kind=transformers.TrainingArguments, **options):
    """One epoch of plain gradient descent at rate 1, so that a step's change is its gradient."""
    plain = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1, "use_cpu": True}
    return kind(folder, **{"num_train_epochs": 1, **plain, **quiet, **options})


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters() if parameter.requires_grad])


SHARED_JOBS = [  # the task, its rows, whether they are a stream, and how they are batched
    ("classification", 11, False, {"per_device_train_batch_size": 2}),
    ("classification", 1, False, {}),
    ("multi_label", 3, False, {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}),
    ("tagging", 11, False, {"train_sampling_strategy": "group_by_length", "per_device_train_batch_size": 3}),
    ("qa", 3, False, {"max_tokens": 19}),
    ("causal", 11, False, {"max_tokens": 40, "prediction_loss_only": True}),
    ("causal", 3, False, {"max_tokens": 19, "prediction_loss_only": True, "padding": "free"}),
    ("seq2seq", 11, False, {"max_tokens": 40}),
    ("tagging", 11, True, {"max_tokens": 40}),
]


def run_shared(folder):
    """For each job: the evaluation before a step over all rows, and the loss and weights of that step."""
    results = []
    for task, rows, is_stream, options in SHARED_JOBS:
        options = dict(options)
        model, tokenizer, data = job(task, rows, hfpad.Policy(padding=hfpad.Padding(options.pop("padding", "longest"))))
        data = data.to_iterable_dataset() if is_stream else data
        budget = options.pop("max_tokens", None)
        args = arguments(folder, gradient_accumulation_steps=99, max_steps=1, **options)
        trainer = hfpad.Trainer(model, args, train_dataset=data, processing_class=tokenizer, max_tokens=budget)
        predicted = trainer.predict(data)
        results.append((predicted, trainer.train().training_loss, weights(model)))
    return results


class Unseeded(torch.utils.data.IterableDataset):
    """Rows in an order of this process's own, as after a shuffle with no seed."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows.shuffle(seed=int(os.environ["RANK"])))


def run_only_in_several(folder):
    """Whether a stream is refused where ranks agree, and where not; and the rows of a step under `split_batches`."""
    model, tokenizer, data = job("classification")
    refused = []
    for stream in (data.to_iterable_dataset(), Unseeded(data)):
        trainer = hfpad.Trainer(model, arguments(folder, max_steps=1), None, stream, stream, tokenizer)
        for run in (trainer.train, trainer.evaluate):
            try:
                run()
                refused.append(False)
            except hfpad.HfpadError as error:
                refused.append("ranks read different rows" in str(error))
    args = arguments(folder, per_device_train_batch_size=4, accelerator_config={"split_batches": True})
    loader = hfpad.Trainer(model, args, None, data, processing_class=tokenizer).get_train_dataloader()
    return {"refused": refused, "split": len(next(iter(loader)).indices)}


class Kill(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 8:
            os.kill(os.getpid(), signal.SIGKILL)


def resumable(folder, callbacks=None, **options):
    """Three epochs with dropout and Adam, saved after every step."""
    model, tokenizer, data = job("tagging", 30, hidden_dropout_prob=0.3)
    options = {"num_train_epochs": 3, "save_strategy": "steps", "save_steps": 1, **options}
    args = arguments(folder, optim="adamw_torch", learning_rate=0.01, gradient_accumulation_steps=2, **options)
    return hfpad.Trainer(
        model, args, train_dataset=data, processing_class=tokenizer, max_tokens=45, callbacks=callbacks
    )


def run_rank(folder, rank):
    from tests.media.on_ranks import MEDIA_JOBS, run_media
    from tests.training.documents import all_scores
    from tests.training.steps_on_ranks import run_steps
    from tests.training.test_trl import run_uneven_pairs

    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"}
    os.environ.update({name: str(value) for name, value in place.items()})
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    torch.save((run_shared(folder), run_only_in_several(folder), run_uneven_pairs(folder)), f"{folder}/rank{rank}.pt")
    torch.save(all_scores(folder), f"{folder}/scores{rank}.pt")
    torch.save(run_steps(folder), f"{folder}/steps{rank}.pt")
    torch.save([run_media(folder, *each, ranks=2) for each in MEDIA_JOBS], f"{folder}/media{rank}.pt")
    torch.distributed.destroy_process_group()


def main(folder):
    """Importing takes longer than the jobs do, so this process imports, and forks one for each."""
    from tests.training.test_trl import HAS_TRL, small_tokenizer, trl

    _ = hfpad.Trainer, HAS_TRL and (trl.DPOTrainer, trl.RewardTrainer, small_tokenizer())
    for task in HEADS:
        job(task)
    gc.freeze()  # Or every collection would walk through torch and transformers.
    fork = multiprocessing.get_context("fork").Process
    runs = [fork(target=lambda: resumable(f"{folder}/killed", [Kill()]).train())]
    runs += [fork(target=run_rank, args=(folder, rank)) for rank in range(2)]
    for run in runs:
        run.start()
    for run in runs:
        run.join(200)
        run.kill()
    torch.save([run.exitcode for run in runs], f"{folder}/exit_codes.pt")


if __name__ == "__main__":
    main(sys.argv[1])
