"""The steps that two ranks take in `jobs.py`."""

import hfpad
from tests.support import short_of_memory
from tests.training.jobs import arguments, job, weights
from tests.training.losses import Run

FREE = hfpad.Padding("free")
RANK_JOBS = {
    "rows": Run("causal", "rows", padding=FREE, options={"max_tokens": 40}),
    "weighted rows": Run("tagging", "weighted rows", batch_size=2),
    "weights": Run("causal", None, "label", padding=FREE, options={"max_tokens": 40}),
    "classes": Run("classification", None, "row+class", rows=5, batch_size=2),
    "global": Run("tagging", None, "row", options={"global_batch_size": 11, "max_tokens": 30}),
    "global, own loss": Run("tagging", "rows", options={"global_batch_size": 11, "max_tokens": 30}),
    "forward": Run("tagging", memory=("forward", 25), failing_ranks=(1,)),
    "backward": Run("tagging", memory=("backward", 25), failing_ranks=(0,)),
    "last forward": Run("causal", batch_size=6, memory=("forward", 25), failing_ranks=(0,)),
    "last backward": Run("causal", batch_size=6, memory=("backward", 25), failing_ranks=(1,)),
    "both ranks": Run("masked", batch_size=6, memory=("backward", 25), failing_ranks=(0, 1)),
}


def global_run(folder, kind, batch_size):
    """Seven steps of five examples, into a second epoch."""
    model, tokenizer, data = job("tagging", 23)
    saving = {"save_strategy": "steps", "save_steps": 4, "max_steps": 7}
    args = arguments(folder, learning_rate=0.05, per_device_train_batch_size=batch_size, **saving)
    data = data.to_iterable_dataset() if kind == "stream" else data
    return hfpad.Trainer(model, args, None, data, processing_class=tokenizer, global_batch_size=5)


def error_of(trainer):
    try:
        trainer.train()
    except hfpad.HfpadError as error:
        return str(error)
    return ""


def run_steps(folder):
    rank = arguments(folder).process_index
    results = {name: run.result(folder, rank) for name, run in RANK_JOBS.items()}
    for kind in ("dataset", "stream"):
        (trainer := global_run(f"{folder}/{kind}", kind, batch_size=2)).train()
        results[kind] = weights(trainer.model)
    trainer = Run("tagging").trainer(folder)
    short_of_memory(trainer.model, 10 if rank else 99)
    results["too long"] = error_of(trainer)
    trainer = Run("tagging", "rows", batch_size=6, options={"loss_unit": "row"}).trainer(folder)
    short_of_memory(trainer.model, 25)
    results["lockstep"] = error_of(trainer)
    return results
