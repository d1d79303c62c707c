"""A script with columns, a loss or a module of its own gives the stock Trainer's result."""

import datasets
import pytest
import torch
import torch.nn.functional as F
import transformers

import hfpad
from hfpad import tasks
from tests.stored.make import TEXTS, tokenizer
from tests.stored.make_pickles import model
from tests.training.jobs import arguments

TOK = tokenizer().with_policy(hfpad.Policy(16))


def rows(**columns):
    encoded = TOK.tokenizer(TEXTS[:4], return_token_type_ids=True)
    return datasets.Dataset.from_dict({**encoded, "label": [0, 1, 1, 0], **columns})


def classifier(**settings):
    return model("bert", "ForSequenceClassification", initializer_range=1.0, **settings)


def losses(make_model, data, folder, members=None, **settings):
    """The evaluation loss of the stock Trainer and of hfpad's."""
    args = arguments(folder, per_device_eval_batch_size=4, **settings)
    kinds = [type("Mine", (base,), members or {}) for base in (transformers.Trainer, hfpad.Trainer)]
    return [kind(make_model(), args, processing_class=TOK.tokenizer).evaluate(data)["eval_loss"] for kind in kinds]


def weighted_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    weights, labels = inputs.pop("weight", 1.0), inputs.pop("labels")
    output = model(**inputs)
    loss = (F.cross_entropy(output.logits, labels, reduction="none") * weights).mean()
    return (loss, output) if return_outputs else loss


@pytest.mark.parametrize("settings", [{"remove_unused_columns": False}, {"label_names": ["labels", "weight"]}])
def test_a_column_reaches_ones_own_loss(settings, tmp_path):
    data = rows(weight=[1.0, 2.0, 5.0, 9.0])
    stock, ours = losses(classifier, data, tmp_path, {"compute_loss": weighted_loss}, **settings)
    assert ours == pytest.approx(stock)


class WithFeatures(torch.nn.Module):
    """It takes three numbers a row, and no token_type_ids."""

    def __init__(self):
        super().__init__()
        self.inner = classifier()

    def forward(self, input_ids, attention_mask, features, labels):
        logits = self.inner(input_ids, attention_mask).logits + features[:, :2]
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def test_a_module_gets_just_what_it_takes(tmp_path):
    stock, ours = losses(WithFeatures, rows(features=[[row, 2.0, 3.0] for row in range(4)]), tmp_path)
    assert ours == pytest.approx(stock)


@pytest.mark.parametrize("kind", [datasets.Value("int64"), datasets.ClassLabel(names=["no", "yes"])])
def test_a_class_beside_a_language_models_text_is_no_label(kind, tmp_path):
    trainer = hfpad.Trainer(model(), arguments(tmp_path), processing_class=TOK, task="causal_lm")
    with_class, without = rows().cast_column("label", kind), rows().remove_columns("label")
    assert trainer.evaluate(with_class)["eval_loss"] == trainer.evaluate(without)["eval_loss"]


@pytest.mark.parametrize("ids", [[0, 2, 3, 11], [1, 1, 1, 1]])
def test_class_ids_as_text_are_the_ids_of_a_model_without_names(ids, tmp_path):
    data = datasets.Dataset.from_dict({"text": TEXTS[:4], "label": list(map(str, ids))})
    trainer = hfpad.Trainer(classifier(num_labels=12), arguments(tmp_path), processing_class=TOK)
    assert trainer.predict(TOK.prepare(data, tasks.Classification(label="label"))).label_ids.tolist() == ids
