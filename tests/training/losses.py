"""Losses as users write them, each with its value for a whole step, worked out from the examples alone."""

import copy
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F

import hfpad
from tests.support import assert_close, short_of_memory
from tests.training.jobs import arguments, job, weights

CLASSES = torch.tensor([1.0, 5.0])


def terms(task, logits, labels):
    """Rows by targets: each one's cross-entropy, and its label. A row's class is its one target."""
    if task == "causal":
        logits, labels = logits[:, :-1], labels[:, 1:]
    elif logits.ndim == 2:
        logits, labels = logits[:, None], labels[:, None]
    return F.cross_entropy(logits.transpose(1, 2), labels, reduction="none"), labels


def row_means(losses, labels):
    return losses.sum(1) / (labels != -100).sum(1).clamp(min=1)


# Each takes the terms of padded rows, their labels, and a weight for each row.
FORMULAS = {
    "tokens": lambda losses, labels, w: losses.sum() / (labels != -100).sum(),
    "rows": lambda losses, labels, w: row_means(losses, labels).mean(),
    "labelled rows": lambda losses, labels, w: row_means(losses, labels)[(labels != -100).any(1)].mean(),
    "row sums": lambda losses, labels, w: losses.sum(1).mean(),
    "sum": lambda losses, labels, w: losses.sum() / 50,
    "rows times weights": lambda losses, labels, w: (row_means(losses, labels) * w).mean(),
    "weighted rows": lambda losses, labels, w: (row_means(losses, labels) * w).sum() / w.sum(),
    "weighted tokens": lambda losses, labels, w: (losses * w[:, None]).sum() / ((labels != -100) * w[:, None]).sum(),
    "focal": lambda losses, labels, w: ((1 - (-losses).exp()) ** 2 * losses).sum() / (labels != -100).sum(),
}


def own_trainer(task, formula):
    class Own(hfpad.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels, scale = inputs.pop("labels"), inputs.pop("scale")
            output = model(**inputs)
            loss = FORMULAS[formula](*terms(task, output.logits, labels), scale)
            return (loss, output) if return_outputs else loss

    return Own


@dataclass(frozen=True)
class Run:
    """One step over all of a job's rows.

    Attributes:
        formula: The Trainer's own loss, or None for the model's.
        weighting: For the model's loss: by "row", by "label" or by "class", joined with "+".
        memory: Where it runs out, and over how many cells.
    """

    task: str
    formula: str | None = None
    weighting: str = ""
    padding: hfpad.Padding = field(default_factory=hfpad.Padding)
    rows: int = 11
    batch_size: int = 3
    options: dict = field(default_factory=dict)
    memory: tuple | None = None
    failing_ranks: tuple = ()

    def parts(self):
        model, tokenizer, data = job(self.task, self.rows, hfpad.Policy(40, padding=self.padding))
        rng = np.random.default_rng(1)
        if self.formula or "row" in self.weighting:
            data = data.add_column("scale" if self.formula else "loss_weight", rng.uniform(0.01, 3, len(data)))
        elif "label" in self.weighting:
            data = data.add_column("loss_weight", [rng.uniform(0, 1, len(row)).tolist() for row in data["labels"]])
        return model, tokenizer, data

    def expected(self):
        """The loss and the weights after the step."""
        model, _, data = self.parts()
        rows = []
        for row in data:
            ids, labels = torch.tensor([row["input_ids"]]), torch.tensor([row["labels"]])
            output = model(ids, labels=labels) if self.task == "seq2seq" else model(ids)
            losses, labels = terms(self.task, output.logits, labels)
            weight = torch.tensor(row.get("loss_weight", 1.0))
            weight = weight[1:] if weight.ndim and self.task == "causal" else weight
            weight = weight * (CLASSES[labels[0].clamp(min=0)] if "class" in self.weighting else 1)
            rows.append((losses[0], labels[0], weight * (labels[0] != -100)))
        losses, labels, each = (
            torch.nn.utils.rnn.pad_sequence(column, batch_first=True, padding_value=fill)
            for column, fill in zip(zip(*rows, strict=True), (0, -100, 0), strict=True)
        )
        if self.formula:
            loss = FORMULAS[self.formula](losses, labels, torch.tensor(data["scale"][:]))
        else:
            loss = (losses * each).sum() / each.sum()
        gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        return loss.item(), weights(model) - torch.cat([gradient.flatten() for gradient in gradients])

    def trainer(self, folder, **settings):
        model, tokenizer, data = self.parts()
        sizes = {"per_device_train_batch_size": self.batch_size, "per_device_eval_batch_size": self.batch_size}
        args = arguments(folder, gradient_accumulation_steps=99, remove_unused_columns=False, **sizes, **settings)
        options = {"class_weights": CLASSES.tolist()} if "class" in self.weighting else {}
        kind = own_trainer(self.task, self.formula) if self.formula else hfpad.Trainer
        return kind(model, args, None, data, data, tokenizer, **options, **copy.deepcopy(self.options))

    def result(self, folder, rank=None):
        trainer, failures = self.trainer(folder), []
        if self.memory and (rank is None or rank in self.failing_ranks):
            failures = short_of_memory(trainer.model, self.memory[1], where=self.memory[0])
        before = trainer.evaluate()["eval_loss"]
        loss = trainer.train().training_loss
        return {"eval_loss": before, "loss": loss, "weights": weights(trainer.model), "failures": failures}

    def check(self, folder):
        result, (loss, after) = self.result(folder), self.expected()
        assert_close(result["weights"], after)
        assert_close(result["loss"], loss)
        if self.formula != "sum":  # Evaluation reports a mean.
            assert_close(result["eval_loss"], loss)
        return result
