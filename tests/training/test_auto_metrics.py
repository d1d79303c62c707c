"""`compute_metrics="auto"` scores what the served model says of each document, as the usual scorers do."""

import statistics
from collections import Counter
from dataclasses import replace

import datasets
import numpy as np
import pytest
import seqeval.metrics
import sklearn.metrics
import torch

import hfpad
from hfpad import HfpadError, Padding, Policy, tasks
from tests.support import expects_losses
from tests.training.documents import CLASSES, KINDS, TAGS, WINDOWS, documents, scores_of, trainer_for
from tests.training.jobs import arguments, job, small


def as_tags(entities, size):
    tags = ["O"] * size
    for each in entities:
        first, after = each["start"] // 4, each["end"] // 4 + 1
        tags[first:after] = [f"{'I' if word else 'B'}-{each['entity_group']}" for word in range(after - first)]
    return tags


def by_seqeval(gold, found):
    return {name: getattr(seqeval.metrics, f"{name}_score")(gold, found) for name in ("precision", "recall", "f1")}


def by_sklearn(gold, found):
    averages = {"f1": "macro", "f1_micro": "micro", "f1_weighted": "weighted"}
    f1 = {name: sklearn.metrics.f1_score(gold, found, average=each, zero_division=0) for name, each in averages.items()}
    return {"accuracy": sklearn.metrics.accuracy_score(gold, found), **f1}


def word_f1(gold, found):
    """SQuAD's, for words that have no case or punctuation."""
    shared = (Counter(gold.split()) & Counter(found.split())).total()
    return shared and statistics.harmonic_mean([shared / len(gold.split()), shared / len(found.split())])


def by_the_usual_scorer(kind, trainer):
    """Of the model as it is served, on the raw documents."""
    data, model, tok = documents()[:], trainer.model, trainer.processing_class
    if kind == "answers":
        found = hfpad.pipeline(model=model, tokenizer=tok)(question=data["question"], context=data["context"])
        pairs = list(zip(found, data["answers"], strict=True))
        return {
            name: 100 * np.mean([max(score(text, each["answer"]) for text in gold["text"]) for each, gold in pairs])
            for name, score in [("exact_match", str.__eq__), ("f1", word_f1)]
        }
    if kind in ("spans", "tags"):
        found = hfpad.tag(model, tok, data["text"])
        return by_seqeval(data["ner_tags"], list(map(as_tags, found, map(len, data["tokens"]))))
    results = hfpad.classify(model, tok, data["text"])
    if kind == "numbers":
        gold, found = data["number"], [each["score"] for each in results]
        mse, mae = sklearn.metrics.mean_squared_error(gold, found), sklearn.metrics.mean_absolute_error(gold, found)
        return {"mse": mse, "mae": mae, "pearson": np.corrcoef(gold, found)[0, 1]}
    if kind == "classes":
        return by_sklearn(data["class"], [each["label"] for each in results])
    chosen = data["classes"], [each["labels"] for each in results]
    return by_sklearn(*([[name in own for name in CLASSES] for own in each] for each in chosen))


def assert_scores(scores, expected):
    assert {name: scores[f"eval_{name}"] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_equals_the_usual_scorer_under_any_batching(kind, tmp_path):
    trainer = trainer_for(kind, tmp_path)
    scores = scores_of(trainer)
    assert_scores(scores, by_the_usual_scorer(kind, trainer))
    assert 0 < scores.get("eval_f1", 0.5) != 1
    for policy, options in [
        (WINDOWS, {"per_device_eval_batch_size": 3, "eval_do_concat_batches": False}),
        (WINDOWS, {"max_tokens": 30, "batch_eval_metrics": True}),
        (replace(WINDOWS, padding=Padding("free")), {"max_tokens": 50}),
    ]:
        assert scores_of(trainer_for(kind, tmp_path, policy, **options)) == pytest.approx(scores, rel=1e-4)


@expects_losses
@pytest.mark.parametrize("kind", ["spans", "tags"])
def test_entities_that_were_cut_away_count_as_missed(kind, tmp_path):
    trainer = trainer_for(kind, tmp_path, Policy(12))
    assert_scores(scores_of(trainer), by_the_usual_scorer(kind, trainer))


@pytest.mark.parametrize("kind", ["spans", "tags", "classes"])
def test_a_model_may_number_its_labels_otherwise(kind, tmp_path):
    first = trainer_for(kind, tmp_path)
    config = first.model.config
    config.id2label = dict(enumerate(reversed(config.id2label.values())))
    config.label2id = {name: number for number, name in config.id2label.items()}
    trainer = hfpad.Trainer(first.model, first.args, None, None, first.eval_dataset, first.processing_class)
    trainer.compute_metrics = "auto"
    assert_scores(scores_of(trainer), by_the_usual_scorer(kind, trainer))


def test_several_sets_and_a_stream_are_each_scored_and_choose_the_best_checkpoint(tmp_path):
    every_step = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1, "max_steps": 3}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "some_f1"}
    trainer = trainer_for("spans", tmp_path, **every_step, **best)
    rows, tok = trainer.eval_dataset, trainer.processing_class
    some = tok.prepare(documents().select(range(4)), tasks.Spans())
    stream = tok.prepare(documents().to_iterable_dataset(), hfpad.Record.of(rows).task)
    trainer.eval_dataset = {"all": rows, "some": some, "stream": stream}
    trainer.train()
    history = [log["eval_some_f1"] for log in trainer.state.log_history if "eval_some_f1" in log]
    scores = scores_of(trainer)
    assert scores["eval_some_f1"] == trainer.state.best_metric == max(history) > min(history)
    assert scores["eval_all_f1"] == scores["eval_stream_f1"] != scores["eval_some_f1"]


def test_label_ids_in_place_of_logits_give_the_same(tmp_path):
    for kind in ("spans", "tags"):
        trainer = trainer_for(kind, tmp_path)
        expected, trainer.preprocess_logits_for_metrics = scores_of(trainer), lambda logits, _: logits.argmax(-1)
        assert scores_of(trainer) == expected


def test_rows_that_prepare_did_not_make_are_an_example_each(tmp_path):
    model, tok, rows = job("tagging", num_labels=5)
    model.config.id2label, model.config.label2id = dict(enumerate(TAGS)), {tag: n for n, tag in enumerate(TAGS)}
    output = hfpad.Trainer(model, arguments(tmp_path), processing_class=tok, compute_metrics="auto").predict(rows)
    gold, found = (
        [[TAGS[label] for label in row[labels >= 0]] for row, labels in zip(ids, output.label_ids, strict=True)]
        for ids in (output.label_ids, output.predictions.argmax(-1))
    )
    expected = {**by_seqeval(gold, found), "accuracy": seqeval.metrics.accuracy_score(gold, found)}
    assert {name: output.metrics[f"test_{name}"] for name in expected} == pytest.approx(expected)


def test_a_function_of_ones_own_gets_the_rows_of_each_set(tmp_path):
    def examples(prediction):
        return {"examples": len(hfpad.decode_labels(prediction.prepared, prediction.predictions))}

    trainer = trainer_for("classes", tmp_path, metrics=examples)
    few = trainer.processing_class.prepare(documents().select(range(3)), KINDS["classes"][2])
    assert scores_of(trainer, {"a": trainer.eval_dataset, "b": few}) == {"eval_a_examples": 11, "eval_b_examples": 3}


def test_what_cannot_be_scored_is_refused_before_training(tmp_path):
    def make(model, tok, rows, metrics="auto"):
        return hfpad.Trainer(model, arguments(tmp_path), None, rows, rows, tok, compute_metrics=metrics)

    with pytest.raises(HfpadError, match="a model that writes text"):
        make(*job("causal"))
    with pytest.raises(HfpadError, match="a function or 'auto'"):
        make(*job("tagging"), "f1")
    with pytest.raises(HfpadError, match="needs the columns"):
        make(*job("qa"))
    model, tok = small("bert", "ForTokenClassification", WINDOWS, num_labels=5)
    parts = [tok.prepare(documents().select([number]), tasks.Spans(label_names=["A", "B"])) for number in (0, 1)]
    with pytest.raises(HfpadError, match="join several"):
        make(model, tok, datasets.concatenate_datasets(parts))


@pytest.mark.parametrize("kind", ["spans", "classes", "answers"])
def test_whole_examples_are_scored_however_they_were_chosen(kind, tmp_path):
    trainer = trainer_for(kind, tmp_path)
    rows, tok = trainer.eval_dataset, trainer.processing_class
    expected = scores_of(trainer, tok.prepare(documents().select(range(1, 11, 2)), hfpad.Record.of(rows).task))
    places = [place for place, example in enumerate(rows["example_index"]) if example % 2]
    for some in (rows.select(places).shuffle(0), torch.utils.data.Subset(rows, places)):
        assert scores_of(trainer, some) == pytest.approx(expected)


def test_windows_are_not_scored_as_if_they_were_examples(tmp_path):
    trainer = trainer_for("classes", tmp_path)
    rows, args = trainer.eval_dataset, (trainer.model, trainer.args)
    split = rows.train_test_split(0.5, seed=0)["test"]
    for some, message in [
        (split, "only some of the windows.*before prepare"),
        (torch.utils.data.Subset(rows, range(0, len(rows), 2)), "only some of the windows"),
        (rows.select_columns(["input_ids", "labels"]), "needs the column 'example_index'"),
    ]:
        with pytest.raises(HfpadError, match=message):
            hfpad.Trainer(*args, None, rows, some, trainer.processing_class, compute_metrics="auto")
    with pytest.warns(hfpad.HfpadWarning, match="only some of the windows"):
        hfpad.decode_labels(split, split["labels"])


def test_predictions_are_decoded_as_the_trainer_padded_them(tmp_path):
    right = trainer_for("spans", tmp_path)
    rows, left = right.eval_dataset, trainer_for("spans", tmp_path, replace(WINDOWS, padding=Padding(side="left")))
    expected, found = (
        [as_tags(own, 40) for own in hfpad.decode_entities(rows, trainer.predict(rows))] for trainer in (right, left)
    )
    assert found == expected
