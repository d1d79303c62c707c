"""A label's name has the model's id in every dataset, or the Trainer says why not before the first step."""

import warnings

import numpy as np
import pytest
import torch
import transformers
from datasets import ClassLabel, Dataset, Value

import hfpad
from hfpad import HfpadError, HfpadWarning, tasks
from tests.support import assert_close, tiny, tok
from tests.training.jobs import arguments, weights

TASK = tasks.Classification(label="y")


def prepared(labels, task=TASK):
    texts = [f"so {label} " * (1 + row % 3) for row, label in enumerate(labels)]
    return tok("bert").prepare(Dataset.from_dict({"text": texts, "y": labels}), task)


def trainer_for(folder, train, names=None, classes=2, head="ForSequenceClassification", options=None, **kwargs):
    labels = {"id2label": dict(enumerate(names))} if names else {"num_labels": classes}
    model, tokenizer = tiny("bert", head, **labels)
    args = arguments(folder, **options or {})
    return hfpad.Trainer(model, args, train_dataset=train, processing_class=tokenizer, **kwargs)


@pytest.mark.filterwarnings("ignore:This stream holds prepared rows but not their record")
@pytest.mark.parametrize("form", [lambda rows: rows, Dataset.to_iterable_dataset], ids=["stored", "stream"])
def test_a_test_set_that_was_prepared_alone_gets_the_training_sets_ids(form, tmp_path):
    trainer = trainer_for(tmp_path, prepared(["bad", "good", "mixed"]), classes=3)
    assert trainer.predict(form(prepared(["mixed", "good"]))).label_ids.tolist() == [2, 1]


def test_multi_label_vectors_are_lined_up(tmp_path):
    trainer = trainer_for(tmp_path, prepared([["a", "c"], ["b"]]), classes=3)
    assert trainer.predict(prepared([["c"], ["b", "c"]])).label_ids.tolist() == [[0, 0, 1], [0, 1, 1]]
    assert trainer.predict(prepared([["a"], ["b"]])).label_ids.tolist() == [[1, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize("options", [{}, {"dataloader_drop_last": True, "per_device_train_batch_size": 4}])
@pytest.mark.parametrize("names", [["pos", "neg"], ["POS", "NEG"]])
def test_the_models_ids_win(names, options, tmp_path):
    labels = ["pos", "neg", "neg", "neg"]
    right = prepared(labels, tasks.Classification(label="y", label_names=["pos", "neg"]))
    with warnings.catch_warnings():
        warnings.simplefilter("error", HfpadWarning)
        ours, expected = (trainer_for(tmp_path, rows, names, options=options) for rows in (prepared(labels), right))
        ours.train()
    expected.train()
    assert_close(weights(ours.model), weights(expected.model))
    assert list(ours.model.config.id2label.values()) == names


def test_the_names_are_saved_with_the_model(tmp_path):
    trainer_for(tmp_path, prepared(["woe", "joy"])).save_model(tmp_path / "saved")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "saved")
    assert (config.id2label, config.label2id) == ({0: "joy", 1: "woe"}, {"joy": 0, "woe": 1})


def test_other_names_than_the_models_are_pointed_out(tmp_path):
    with pytest.warns(HfpadWarning, match="takes the dataset's names"):
        trainer = trainer_for(tmp_path, prepared(["joy", "woe"]), ["pos", "neg"])
    assert trainer.model.config.label2id == {"joy": 0, "woe": 1}
    untrained = trainer_for(tmp_path, None, ["pos", "neg"])
    with pytest.raises(HfpadError, match="which is which"):
        untrained.evaluate(prepared(["joy", "woe"]))
    assert untrained.predict(prepared(["Negative", "Positive"])).label_ids.tolist() == [1, 0]
    assert untrained.model.config.id2label == {0: "pos", 1: "neg"}


def test_a_class_label_that_hfpad_did_not_make_must_agree_with_the_model(tmp_path):
    rows = Dataset.from_dict({"input_ids": [[5], [6]], "label": [0, 1]}).cast_column(
        "label", ClassLabel(names=["a", "b"])
    )
    trainer = trainer_for(tmp_path, None, ["b", "a"])
    with pytest.raises(HfpadError, match="align_labels_with_mapping"):
        trainer.predict(rows)
    aligned = rows.align_labels_with_mapping({"b": 0, "a": 1}, "label")
    assert trainer.predict(aligned).label_ids.tolist() == [1, 0]
    assert trainer.predict(rows.cast_column("label", Value("int64"))).label_ids.tolist() == [0, 1]


def test_classes_that_no_row_uses_need_no_output(tmp_path):
    rows = prepared(["a", "c"], tasks.Classification(label="y", label_names=["a", "b", "c"]))
    trainer = trainer_for(tmp_path, rows)
    assert (trainer.predict(rows).label_ids.tolist(), trainer.model.config.id2label) == ([0, 1], {0: "a", 1: "c"})


@pytest.mark.parametrize(
    ("train", "names", "test", "message"),
    [
        (list("abcde"), None, None, "5 labels.*num_labels=2"),
        (list("abc"), ["pos", "neg"], None, "3 labels"),
        (list("ab"), None, list("ac"), "do not fit the model's"),
        ([1, 2], None, None, "ids such as 2.*num_labels=3, or number the labels from 0"),
        ([0, 1], None, [0, 2], "ids such as 2"),
        ([0.5, 1.0], None, None, "num_labels=1, for regression"),
        ([[0.5, 0.5, 0.0]], None, None, "num_labels=3"),
        ([], None, None, "has no rows"),
    ],
)
def test_what_cannot_be_lined_up_fails_before_the_first_step(train, names, test, message, tmp_path):
    class NoStep(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            pytest.fail("A step began.")

    options = {"eval_dataset": test and prepared(test), "callbacks": [NoStep()]}
    with pytest.raises(HfpadError, match=message):
        trainer_for(tmp_path, prepared(train), names, **options).train()


def test_a_loss_of_the_users_own_may_take_other_labels(tmp_path):
    def ordinal(output, labels, num_items_in_batch):
        return (output.logits.sum(1) - labels).square().sum() / num_items_in_batch

    trainer = trainer_for(tmp_path, prepared(list("abc")), compute_loss_func=ordinal)
    assert np.isfinite(trainer.train().training_loss)
    assert trainer.predict(prepared(["c"])).label_ids.tolist() == [2]


def test_whole_floats_are_class_ids_for_a_head_of_several_classes(tmp_path):
    floats, integers = (trainer_for(tmp_path, prepared([kind(0), kind(1)])) for kind in (float, int))
    floats.train_dataset = (
        floats.train_dataset.remove_columns("input_ids")
        .add_column("input_ids", integers.train_dataset["input_ids"][:])
        .remove_columns("token_type_ids")
    )
    assert_close(floats.train().training_loss, integers.train().training_loss)


def test_label_smoothing_needs_class_ids(tmp_path):
    with pytest.raises(HfpadError, match="label_smoothing_factor needs class ids"):
        trainer_for(tmp_path, prepared([["a"], ["a", "b"]]), options={"label_smoothing_factor": 0.1}).train()


def test_decode_tags_reads_predictions_in_the_models_numbering(tmp_path):
    def tagged(tags):
        data = Dataset.from_dict({"tokens": [["chai"] * len(tags)], "ner_tags": [tags]})
        return tok("bert").prepare(data, tasks.TokenClassification())

    test, seen = tagged(["O", "B-PER"]), []

    def metrics(output):
        seen.append(hfpad.decode_tags(test, output.label_ids))
        return {"accuracy": (output.predictions.argmax(-1) == output.label_ids).mean()}

    train = tagged(["B-LOC", "B-PER", "O"])
    trainer = trainer_for(tmp_path, train, classes=3, head="ForTokenClassification", compute_metrics=metrics)
    output = trainer.predict(test)
    logits = trainer.model(torch.tensor(test["input_ids"][:])).logits[0, 1:-1:2]
    expected = [[trainer.model.config.id2label[number] for number in logits.argmax(-1).tolist()]]
    assert hfpad.decode_tags(test, output.predictions) == expected
    assert hfpad.decode_tags(test, np.argmax(output.predictions, axis=-1)) == expected
    assert hfpad.decode_tags(test, np.array(output.predictions), label_names=["B-LOC", "B-PER", "O"]) == expected
    assert seen == [hfpad.decode_tags(test, test["labels"])] == [[["O", "B-PER"]]]
    assert type(output.metrics["test_accuracy"]) is float
