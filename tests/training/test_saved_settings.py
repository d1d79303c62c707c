"""A checkpoint is served as it was trained, and `decode_entities` and `decode_labels` give what serving gives."""

import datasets
import peft
import pytest
import transformers

import hfpad
from hfpad import HfpadError, Policy, Windows, tasks
from tests.support import stock, tiny
from tests.training.documents import CLASSES, KINDS, TAGS, documents, trainer_for
from tests.training.jobs import arguments, small

TEXTS = ["Chaiwala Ida sells tokenization in New York and in Thiruvananthapuram " * times for times in (1, 5)]
TEXTS = [text.strip() for text in TEXTS]


def rounded(results):
    if isinstance(results, dict):
        return {key: rounded(value) for key, value in results.items()}
    if isinstance(results, list):
        return list(map(rounded, results))
    return pytest.approx(results, abs=1e-4) if isinstance(results, float) else results


def reloaded(trainer):
    """The saved model, with the stock tokenizer, which knows no policy."""
    trainer.save_model()
    folder = trainer.args.output_dir
    return type(trainer.model).from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


def widths_run(model, serve):
    widths = []
    serve()  # The first call also tries the model.
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: widths.append(ids[0].shape[1])):
        serve()
    return max(widths)


@pytest.mark.parametrize(
    ("kind", "task"),
    [
        ("bert", tasks.Spans(label_names=["A", "B"])),
        ("roberta", tasks.Spans(label_names=["A", "B"])),
        ("bert", tasks.TokenClassification(label_names=TAGS)),
        ("roberta", tasks.TokenClassification(label_names=TAGS, all_pieces=True)),
    ],
)
def test_tag_gives_the_entities_that_evaluation_saw(kind, task, tmp_path):
    model, tok = tiny(kind, "ForTokenClassification", Policy(16, windows=Windows(5)), num_labels=5)
    rows = [
        {"text": text, "spans": [[9, 12, "A"]], "tokens": text.split(), "ner_tags": ["B-A"] * len(text.split())}
        for text in TEXTS
    ]
    prepared = tok.prepare(hfpad.read_dataset(rows), task)
    trainer = hfpad.Trainer(model, arguments(tmp_path), train_dataset=prepared, processing_class=tok)
    expected = hfpad.decode_entities(prepared, trainer.predict(prepared).predictions)
    assert len(expected[1]) > 5
    assert hfpad.tag(*reloaded(trainer), TEXTS) == rounded(expected)
    settings = "".join((tmp_path / name).read_text() for name in ("config.json", "hfpad.yaml")).lower()
    assert not [word for word in ("chaiwala", "sells", "york", "thiruv") if word in settings]


def test_a_tagger_that_did_not_learn_from_spans_is_evaluated_on_them_as_tag_reads_it(tmp_path):
    model, tok = tiny("bert", "ForTokenClassification", Policy(16, windows=Windows(5)), id2label=dict(enumerate(TAGS)))
    served = hfpad.tag(model, tok, TEXTS)
    rows = tok.prepare(datasets.Dataset.from_dict({"text": TEXTS, "spans": served}), tasks.Spans())
    output = hfpad.Trainer(model, arguments(tmp_path), processing_class=tok, compute_metrics="auto").predict(rows)
    assert hfpad.decode_entities(rows, output.predictions) == rounded(served)
    assert hfpad.decode_entities(rows, output.label_ids) == hfpad.decode_entities(rows, rows["labels"])
    assert output.metrics["test_f1"] == 1


@pytest.mark.parametrize("kind", ["classes", "multi_label", "numbers"])
def test_classify_gives_the_labels_that_evaluation_saw(kind, tmp_path):
    trainer = trainer_for(kind, tmp_path)
    output, (model, tok) = trainer.predict(trainer.eval_dataset), reloaded(trainer)
    for merge in ("mean", "max"):
        expected = hfpad.decode_labels(trainer.eval_dataset, output.predictions, merge=merge)
        assert hfpad.classify(model, tok, documents()["text"][:], merge=merge) == rounded(expected)


def test_the_rows_own_labels_decode_to_the_sources(tmp_path):
    single, multi = (trainer_for(kind, tmp_path).eval_dataset for kind in ("classes", "multi_label"))
    assert [each["label"] for each in hfpad.decode_labels(single, single["labels"])] == documents()["class"]
    assert [each["labels"] for each in hfpad.decode_labels(multi, multi["labels"])] == documents()["classes"]


def test_multi_label_results_take_a_threshold(tmp_path):
    trainer = trainer_for("multi_label", tmp_path)
    rows, model, tok = trainer.eval_dataset, trainer.model, trainer.processing_class
    logits, texts = trainer.predict(rows).predictions, documents()["text"][:]
    for threshold, limits in [(None, [0.5] * 3), (0.3, [0.3] * 3), ({"sad": 0.0, "calm": 1.0}, [1.0, 0.5, 0.0])]:
        results = hfpad.classify(model, tok, texts, threshold=threshold)
        assert results == rounded(hfpad.decode_labels(rows, logits, threshold=threshold))
        for each in results:
            reached = [name for name, limit in zip(CLASSES, limits, strict=True) if each["scores"][name] >= limit]
            assert each["labels"] == sorted(reached, key=each["scores"].get, reverse=True)
    with pytest.raises(HfpadError, match="'sadd', which is no label"):
        hfpad.classify(model, tok, texts, threshold={"sadd": 0.1})
    model.config.problem_type = None
    with pytest.raises(HfpadError, match="for multi-label models"):
        hfpad.classify(model, tok, texts, threshold=0.3)


def test_the_pipeline_reads_the_windows_of_training_unless_told_otherwise(tmp_path):
    trainer = trainer_for("answers", tmp_path)
    rows, _ = trainer.eval_dataset, trainer.save_model()
    expected = hfpad.decode_answers(rows, None, *trainer.predict(rows).predictions)
    qa, questions = hfpad.pipeline(model=str(tmp_path)), documents().select_columns(["question", "context"]).to_list()
    assert qa(questions) == rounded(expected)
    assert widths_run(qa.model, lambda: qa(questions, max_seq_len=30)) == 30


def test_a_tokenizers_own_policy_comes_before_that_of_training(tmp_path):
    model, plain = reloaded(trainer_for("spans", tmp_path))
    own, text = hfpad.PolicyTokenizer(plain, Policy(20, windows=Windows(2))), documents()[1]["text"]
    assert widths_run(model, lambda: hfpad.tag(model, plain, text)) == 12
    assert widths_run(model, lambda: hfpad.tag(model, own, text)) == 20


def test_a_tagger_that_was_trained_on_short_texts_still_reads_a_long_one_whole(tmp_path):
    model, plain = reloaded(trainer_for("spans", tmp_path, Policy(50)))
    text = " ".join(documents()["text"])
    assert hfpad.tag(model, plain, text) == hfpad.tag(
        model, hfpad.PolicyTokenizer(plain, Policy(50, windows=Windows(12))), text
    )


@pytest.mark.parametrize("kind", ["spans", "multi_label", "numbers"])
def test_an_adapter_keeps_the_settings_and_the_labels_too(kind, tmp_path):
    serve, task_type = (hfpad.tag, "TOKEN_CLS") if kind == "spans" else (hfpad.classify, "SEQ_CLS")
    first, (head, labels, _) = trainer_for(kind, tmp_path, max_steps=1), KINDS[kind]
    lora = peft.get_peft_model(first.model, peft.LoraConfig(target_modules=["query"], task_type=task_type))
    trainer = hfpad.Trainer(lora, first.args, None, first.train_dataset, None, first.processing_class)
    trainer.train()
    trainer.save_model()
    base, _ = small("bert", head, num_labels=labels)
    served, plain = peft.PeftModel.from_pretrained(base, tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    texts = documents()["text"][:]
    assert serve(served, plain, texts) == rounded(serve(lora, first.processing_class, texts))
    if kind == "multi_label":
        base.config.id2label = dict(enumerate("xyz"))
        with pytest.warns(hfpad.HfpadWarning, match="trained on the labels .'calm'"):
            assert list(serve(served, plain, texts[0])["scores"]) == list("xyz")


@pytest.mark.parametrize("texts", [TEXTS, ["only whole words"]])
def test_a_custom_task_that_labels_every_piece_is_served_so(texts, tmp_path):
    model, tok = tiny("bert", "ForTokenClassification", id2label=dict(enumerate(TAGS)))
    task = tasks.Custom(lambda row: [(row["text"], 1)], reads=["text"], kind="token_classification")
    rows = tok.prepare(datasets.Dataset.from_dict({"text": texts}), task)
    unknown = hfpad.tag(model, tok, TEXTS)
    saved = reloaded(hfpad.Trainer(model, arguments(tmp_path), train_dataset=rows, processing_class=tok))
    assert hfpad.tag(*saved, TEXTS) == rounded(hfpad.tag(model, tok, TEXTS, all_pieces=True)) != unknown


@pytest.mark.parametrize("all_pieces", [True, False])
def test_rows_that_prepare_did_not_make_show_whether_every_piece_has_a_label(all_pieces, tmp_path):
    model, tok = tiny("bert", "ForTokenClassification")
    ids = stock("bert")(TEXTS[0])["input_ids"]
    labels = [-100 if piece[0] == "#" and not all_pieces else 1 for piece in stock("bert").convert_ids_to_tokens(ids)]
    hfpad.Trainer(model, arguments(tmp_path), None, [{"input_ids": ids, "labels": labels}], None, tok)
    assert getattr(model.config, "hfpad_words", None) == ({"all_pieces": True} if all_pieces else None)
