"""What holds for every task; and Seq2Seq and MultipleChoice."""

import io
import json

import datasets
import pytest
import sentencepiece
import torch
import transformers

import hfpad
from hfpad import Collator, HfpadError, Ledger, Padding, Policy, PolicyTokenizer, Record, make_loader, tasks
from hfpad.cli.demo import sample_texts
from tests.support import LONG, NAMES, SHORT, TEXTS, assert_close, either_side, expects_losses, stock, tiny, tok
from tests.training.jobs import arguments

DATA = datasets.Dataset.from_dict(
    {
        "text": TEXTS,
        "other": [f" {text}" for text in TEXTS[::-1]],
        "messages": [
            [{"role": "user", "content": a}, {"role": "assistant", "content": b}]
            for a, b in zip(TEXTS, TEXTS[::-1], strict=True)
        ],
        "tokens": [text.split() for text in TEXTS],
        "ner_tags": [[len(word) % 2 for word in text.split()] for text in TEXTS],
        "choices": [[text, "No", SHORT] for text in TEXTS],
        "label": [0, 2, 1, 0],
    }
)
JOBS = {
    "causal": (tasks.CausalLM(), "gpt2", "ForCausalLM"),
    "completion": (tasks.Completion("text", completion="other"), "gpt2", "ForCausalLM"),
    "chat": (tasks.Chat(), "llama", "ForCausalLM"),
    "masked": (tasks.MaskedLM(probability=0.9), "bert", "ForMaskedLM"),
    "tagging": (tasks.TokenClassification(), "bert", "ForTokenClassification"),
    "seq2seq": (tasks.Seq2Seq("text", target="other", target_policy=Policy(9)), "t5", "ForSeq2SeqLM"),
    "choice": (tasks.MultipleChoice("text", label="label"), "bert", "ForMultipleChoice"),
}
every_task = pytest.mark.parametrize("job", JOBS)


@expects_losses
@every_task
@either_side
def test_a_batchs_loss_is_the_weighted_mean_of_the_examples_alone(job, side, tmp_path):
    task, *kind = JOBS[job]
    policy = Policy(padding=Padding(side=side, multiple_of=8))
    if (job, side) == ("choice", "left"):
        with pytest.raises(HfpadError, match="first column"):
            tiny(*kind, policy)
        return
    model, tokenizer = tiny(*kind, policy)
    prepared = tokenizer.prepare(DATA, task)
    total = count = 0
    for row in make_loader(prepared, tokenizer.with_policy(Policy()), batch_size=1, seed=42):
        assert row["attention_mask"].all() or job == "choice"
        targets = int((row["labels"][..., kind[1] == "ForCausalLM" :] != -100).sum())
        total, count = total + model(**row).loss.item() * targets, count + targets

    [batch] = make_loader(prepared, tokenizer, batch_size=4, seed=42)
    assert_close(model(**batch).loss.item(), total / count)
    trainer = hfpad.Trainer(model, arguments(tmp_path), train_dataset=prepared, processing_class=tokenizer)
    assert_close(trainer.train().training_loss, total / count)


@expects_losses
@every_task
def test_trains_in_the_stock_trainer(job, tmp_path):
    task, *kind = JOBS[job]
    model, tokenizer = tiny(*kind)
    args = arguments(tmp_path, num_train_epochs=6, optim="adamw_torch", learning_rate=0.01)
    trainer = transformers.Trainer(model, args, Collator(tokenizer, task=task), tokenizer.prepare(DATA, task))
    trainer.train()
    assert trainer.state.log_history[5]["loss"] < trainer.state.log_history[0]["loss"]


@expects_losses
@every_task
def test_every_route_gives_the_same_rows_and_the_record_survives(job, tmp_path):
    task, *kind = JOBS[job]
    tokenizer = tiny(*kind)[1]
    prepared = tokenizer.prepare(DATA, task, num_proc=2)
    mapper = tokenizer.mapper(task)
    assert DATA.map(mapper, batched=True, batch_size=3, with_indices=True).to_list() == prepared.to_list()
    assert list(tokenizer.prepare(DATA.to_iterable_dataset(), task)) == prepared.to_list()
    assert mapper.ledger == Ledger.of(prepared)
    prepared.save_to_disk(tmp_path / "saved")
    assert Record.of(datasets.load_from_disk(tmp_path / "saved")).task == task.settled([DATA])
    with pytest.raises(HfpadError, match="There is no column"):
        tokenizer.prepare(DATA.select_columns("label"), task)


def seq2seq(tokenizer, **options):
    return tokenizer.prepare(DATA, tasks.Seq2Seq("text", target="other", **options))


@expects_losses
def test_targets_have_a_policy_of_their_own():
    tokenizer = tok("t5", Policy(4, padding=Padding(side="left")))
    prepared = seq2seq(tokenizer, target_policy=Policy(8, padding=Padding("max_length")))
    expected = stock("t5")(text_target=DATA["other"][:], max_length=8, truncation=True)["input_ids"]
    assert prepared["labels"][:] == expected
    [batch] = make_loader(prepared.select([1]), tokenizer, batch_size=1)
    assert batch["labels"].tolist() == [expected[1] + [-100] * (8 - len(expected[1]))]
    whole = sum(len(ids) - 1 for ids in stock("t5")([*TEXTS, *DATA["other"]])["input_ids"])
    kept = sum(len(row["input_ids"]) + len(row["labels"]) - 2 for row in prepared)
    assert (Ledger.of(prepared).tokens_in, Ledger.of(prepared).tokens_dropped) == (whole, whole - kept)


@pytest.mark.parametrize("form", [lambda: NAMES["roberta"], lambda: stock("roberta"), lambda: tok("roberta")])
def test_a_separate_target_tokenizer(form):
    prepared = seq2seq(tok("bert"), target_tokenizer=form())
    assert prepared["labels"][:] == stock("roberta")(DATA["other"][:])["input_ids"]
    assert Record.of(prepared).task.target_tokenizer == NAMES["roberta"]


def marian(folder):
    """Two small SentencePiece models that split text differently, under one vocabulary."""
    pieces = {"</s>": 0, "<unk>": 1, "<pad>": 2}
    for name, size in [("source", 120), ("target", 300)]:
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sample_texts()), model_writer=model, vocab_size=size, minloglevel=2
        )
        (folder / name).write_bytes(model.getvalue())
        for piece in sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).id_to_piece(list(range(size))):
            pieces.setdefault(piece, len(pieces))
    (folder / "vocab.json").write_text(json.dumps(pieces))
    return transformers.MarianTokenizer(*(str(folder / name) for name in ("source", "target", "vocab.json")))


@expects_losses
@pytest.mark.filterwarnings("ignore:Recommended")
@pytest.mark.parametrize(
    "build",
    [
        marian,
        lambda _: transformers.MBartTokenizer(src_lang="en_XX", tgt_lang="ro_RO"),
        lambda _: transformers.NllbTokenizer(src_lang="eng_Latn", tgt_lang="fra_Latn"),
    ],
    ids=["marian", "mbart", "nllb"],
)
def test_targets_use_the_tokenizers_target_mode(build, tmp_path):
    reference = build(tmp_path)
    expected = reference(TEXTS, text_target=TEXTS)
    assert expected["input_ids"] != expected["labels"]
    tokenizer = PolicyTokenizer(reference)
    for num_proc in (None, 2):
        prepared = tokenizer.prepare(DATA, tasks.Seq2Seq("text", target="text"), num_proc=num_proc)
        assert (prepared["input_ids"][:], prepared["labels"][:]) == (expected["input_ids"], expected["labels"])


def test_label_smoothing_in_an_encoder_decoder(tmp_path):
    model, tokenizer = tiny("t5", "ForSeq2SeqLM")
    losses = [
        hfpad.Trainer(
            model,
            arguments(tmp_path, label_smoothing_factor=0.1, per_device_eval_batch_size=size),
            processing_class=tokenizer,
        ).evaluate(seq2seq(tokenizer))["eval_loss"]
        for size in (1, 4)
    ]
    assert_close(*losses)


def test_choices_make_a_batch_of_rows_by_choices_by_width():
    prepared = tok("bert").prepare(DATA, JOBS["choice"][0])
    batch = Collator(tok("bert"))(prepared.to_list())
    contexts, choices = [text for text in TEXTS for _ in range(3)], [text for row in DATA["choices"] for text in row]
    expected = stock("bert")(contexts, choices, padding=True, return_tensors="pt")
    for name, values in expected.items():
        assert torch.equal(batch[name], values.reshape(4, 3, -1))
    assert batch["labels"].tolist() == [0, 2, 1, 0]
    sizes = [batch["input_ids"].numel() for batch in make_loader(prepared, tok("bert"), max_tokens=100)]
    assert len(sizes) == 3
    assert max(sizes) <= 100


@pytest.mark.parametrize(
    ("choices", "label", "message"),
    [
        (["a", "b", "c"], 0, "'choices' has 3 choices, where choice_count is 2"),
        (["a", None], 0, "'choices' is"),
        (["a", "b"], 2, "'label' is 2"),
    ],
)
def test_a_bad_choice_is_named(choices, label, message):
    data = datasets.Dataset.from_dict(
        {"context": [LONG] * 3, "choices": [["a", "b"], choices, ["a", "b"]], "label": [0, label, 1]}
    )
    with pytest.raises(HfpadError, match=f"Row 1 of column {message}"):
        tok().prepare(data, tasks.MultipleChoice(label="label"))
    with pytest.raises(HfpadError, match="Row 1 of column 'input_ids' has 3 choices"):
        Collator(tok())([{"input_ids": [[5], [6, 7]]}, {"input_ids": [[5], [6], [7]]}])
