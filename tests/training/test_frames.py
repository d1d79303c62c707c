"""Sequences that are not text: collated under a policy alone, and trained on."""

import datasets
import numpy as np
import pytest
import torch
import transformers

import hfpad
from hfpad import Collator, HfpadError, Padding, Policy, make_loader
from hfpad.training.speech_batches import Speech
from tests.support import assert_close, either_side
from tests.training.jobs import arguments, weights

RNG = np.random.default_rng(0)
FRAMES = [RNG.normal(size=(time, 3)).astype(np.float32) for time in (5, 2, 9, 4, 9, 1)]
FORMS = {
    "rows": lambda columns: [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)],
    "dataset": datasets.Dataset.from_dict,
    "torch": lambda columns: datasets.Dataset.from_dict(columns).with_format("torch"),
    "array2d": lambda columns: datasets.Dataset.from_dict(columns).cast_column(
        "frames", datasets.Array2D((None, 3), "float32")
    ),
    "stream": lambda columns: datasets.Dataset.from_dict(columns).to_iterable_dataset(),
}


@either_side
@pytest.mark.parametrize("form", FORMS)
def test_frames_are_batched_by_length_and_padded(form, side):
    rows = FORMS[form]({"name": list("abcdef"), "frames": FRAMES, "label": list(range(6))})
    policy, seen = Policy(padding=Padding(side=side, multiple_of=2)), []
    for batch in make_loader(rows, policy, max_tokens=20, pad_values={"frames": -1.5}):
        assert list(batch) == ["frames", "labels", "attention_mask"]
        is_real, numbers = batch["attention_mask"] == 1, batch["labels"].tolist()
        assert is_real.numel() <= 20
        assert is_real.shape[1] % 2 == 0
        assert is_real[:, 0 if side == "right" else -1].all()
        assert (batch["frames"][~is_real] == -1.5).all()
        assert_close(batch["frames"][is_real], np.concatenate([FRAMES[number] for number in numbers]), 0)
        assert batch.extras["name"] == ["abcdef"[number] for number in numbers]
        seen += numbers
    assert sorted(seen) == list(range(6))


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([[1, 2, 3], [4]], [[-100, 1, 2, 3], [-100, -100, -100, 4]]),
        ([[1], [4, 5]], [[1, -100], [4, 5]]),
        ([[0.5, 1.0], [2.0, 0.0]], [[0.5, 1.0], [2.0, 0.0]]),
    ],
    ids=["one a frame", "a length of their own", "a vector a row"],
)
def test_lists_of_labels(labels, expected):
    collate = Collator(Policy(4, padding=Padding("max_length", side="left")))
    batch = collate({"input_values": [[0.1, 0.2, 0.3], [0.4]], "labels": labels})
    assert batch["labels"].tolist() == expected


def test_ids_of_another_alphabet():
    collate = Collator(Policy(), task="causal_lm", pad_values={"input_ids": 4})
    batch = collate([{"input_ids": [0, 3, 1]}, {"input_ids": [2, 0]}])
    assert batch["input_ids"].tolist() == [[0, 3, 1], [2, 0, 4]]
    assert batch["labels"].tolist() == [[0, 3, 1], [2, 0, -100]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"x": [[1.0] * 9]}, "Row 0 of column 'x' has 9 frames, over max_length=8"),
        ({"x": [[1.0], []]}, "Row 1 of column 'x' is empty"),
        ({"x": [[1.0], None]}, "Row 1 of column 'x' is missing"),
        ({"x": [[[1.0, 2.0]], [[1.0]]]}, "Row 1 of column 'x'"),
        ({"x": [[1.0]], "y": [[2.0]]}, r"any of \['x', 'y'\]. Name the model's inputs in pad_values"),
        ({"text": ["Chai"]}, "None of the columns"),
    ],
)
def test_bad_rows(rows, message):
    with pytest.raises(HfpadError, match=message):
        Collator(Policy(8))(rows)


def test_what_needs_a_tokenizer_says_so():
    with pytest.raises(HfpadError, match="needs a tokenizer"):
        Collator(Policy(padding=Padding("free")))
    with pytest.raises(HfpadError, match="needs a tokenizer"):
        Collator(Policy(), task="masked_lm")([{"input_ids": [1]}])


def wav2vec2(head, norm="layer", family="Wav2Vec2", **overrides):
    """A tiny model. With layer norm, padding does not change it."""
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    convolutions = {"conv_dim": (4, 4), "conv_stride": (4, 2), "conv_kernel": (8, 4), "feat_extract_norm": norm}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    still = {name: 0.0 for name in transformers.Wav2Vec2Config().to_dict() if "drop" in name or "time_prob" in name}
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(
        vocab_size=6, **sizes, **convolutions, **positions, **still, **overrides
    )
    return getattr(transformers, f"{family}For{head}")(config)


def clips(head):
    rng = np.random.default_rng(0)
    labels = [rng.integers(1, 6, 1 + row % 4) if head == "CTC" else row % 2 for row in range(7)]
    values = [rng.normal(size=rng.integers(100, 400)).astype(np.float32) for _ in labels]
    return datasets.Dataset.from_dict({"input_values": values, "labels": labels, "speaker": list("abcdefg")})


@pytest.mark.parametrize(
    ("way", "norm"),
    [("extractor", "layer"), ("processor", "layer"), ("policy", "layer"), ("policy", "group"), ("no mask", "group")],
)
@pytest.mark.parametrize(("head", "reduction"), [("SequenceClassification", "mean"), ("CTC", "mean"), ("CTC", "sum")])
def test_wav2vec2_takes_the_step_of_its_clips_alone(head, reduction, way, norm, tmp_path):
    model, data = wav2vec2(head, norm, ctc_loss_reduction=reduction), clips(head)
    losses = [model(torch.tensor([row["input_values"]]), labels=torch.tensor([row["labels"]])).loss for row in data]
    loss = getattr(torch.stack(losses), reduction)()
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    expected = weights(model) - 0.01 * torch.cat([gradient.flatten() for gradient in gradients])

    processor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=way != "no mask")
    if way == "processor":
        (tmp_path / "vocab.json").write_text('{"<pad>": 0}')
        processor = transformers.Wav2Vec2Processor(
            processor, transformers.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json")
        )
    options = {"data_collator": Collator(Policy())} if way == "policy" else {"processing_class": processor}
    args = arguments(tmp_path, gradient_accumulation_steps=99, learning_rate=0.01)
    trainer = hfpad.Trainer(model, args, train_dataset=data, max_tokens=700, **options)
    assert 400 < max(batch["input_values"].numel() for batch in trainer.get_train_dataloader()) <= 700
    assert_close(trainer.evaluate(data)["eval_loss"], torch.stack(losses).mean().item())
    assert_close(trainer.train().training_loss, loss.item())
    assert_close(weights(model), expected)


@pytest.mark.parametrize(
    ("options", "side", "runs"),
    [
        ({}, "right", 1),
        ({"pad_token_id": 5}, "right", 1),
        ({}, "left", 4),
        ({"norm": "group", "pad_token_id": 5}, "right", 4),
        ({"family": "Data2VecAudio", "conv_pos_kernel_size": 5}, "right", 4),  # Only a trial shows that it leaks.
    ],
)
def test_ctc_predictions_end_where_their_clips_do(options, side, runs, tmp_path):
    model, data, seen, calls = wav2vec2("CTC", initializer_range=0.5, **options).eval(), clips("CTC"), [], []
    extractor, blank = transformers.Wav2Vec2FeatureExtractor(padding_side=side), model.config.pad_token_id
    args = arguments(tmp_path, per_device_eval_batch_size=4)
    trainer = hfpad.Trainer(model, args, processing_class=extractor, compute_metrics=lambda p: seen.append(p) or {})
    for output in (trainer.predict(data), *seen):
        for row, logits in zip(data, output.predictions, strict=True):
            [alone] = model(torch.tensor([row["input_values"]])).logits
            assert_close(logits[: len(alone)], alone)
            assert (logits[len(alone) :].argmax(-1) == blank).all()
            assert (np.delete(logits[len(alone) :], blank, 1) == -100).all()
    model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    trainer.predict(data.select(range(4)))
    assert len(calls) == runs


def test_padded_clips_are_refused_where_they_cannot_be_run_apart(tmp_path):
    model, data = wav2vec2("CTC", "group"), clips("CTC")
    with pytest.raises(HfpadError, match=r"frames are padded.*hfpad\.Trainer"):
        transformers.Trainer(model, arguments(tmp_path), Collator(Policy()), data).train()
    with pytest.raises(HfpadError, match="plain DDP"):
        Speech(model, may_split=False).unpadded(Collator(Policy())(data[:]), len)


def test_a_speech_encoder_decoder_gets_its_loss_as_alone_and_does_not_generate_from_padding(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=8, is_decoder=True, add_cross_attention=True, **sizes)
    encoder, data = wav2vec2("CTC", "group", initializer_range=0.5).wav2vec2, clips("CTC")
    model = transformers.SpeechEncoderDecoderModel(encoder=encoder, decoder=transformers.BertLMHeadModel(config)).eval()
    model.config.decoder_start_token_id, model.config.pad_token_id = 7, 0
    sums = [
        model(torch.tensor([r["input_values"]]), labels=torch.tensor([r["labels"]])).loss * len(r["labels"])
        for r in data
    ]
    args = arguments(tmp_path, transformers.Seq2SeqTrainingArguments, predict_with_generate=True)
    trainer = hfpad.Seq2SeqTrainer(model, args, processing_class=transformers.Wav2Vec2FeatureExtractor())
    assert_close(trainer.evaluate(data)["eval_loss"], sum(sums).item() / sum(map(len, data["labels"])), 1e-5)
    with pytest.raises(HfpadError, match="predict_with_generate"):
        trainer.predict(data)


def test_a_module_and_a_collator_of_the_users_own_get_each_clip_alone(tmp_path):
    class Pooled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = wav2vec2("CTC", "group", initializer_range=0.5).wav2vec2

        def forward(self, input_values, labels):
            logits = self.encoder(input_values).last_hidden_state.mean(1)
            return torch.nn.functional.cross_entropy(logits, labels), logits

    model, data = Pooled(), clips("")
    collator = transformers.DataCollatorWithPadding(transformers.Wav2Vec2FeatureExtractor())
    alone = [model(torch.tensor([row["input_values"]]), torch.tensor([row["labels"]])) for row in data]
    output = hfpad.Trainer(model, arguments(tmp_path), collator).predict(data)
    assert_close(output.predictions, torch.cat([logits for _, logits in alone]))
    assert_close(output.metrics["test_loss"], torch.stack([loss for loss, _ in alone]).mean().item())


@pytest.mark.parametrize("is_smoothed", [False, True])
def test_whisper_is_given_its_start_token_once(is_smoothed, tmp_path):
    sizes = {f"{part}_{key}": 1 for part in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    ids = {"vocab_size": 9, "decoder_start_token_id": 1, "pad_token_id": 2, "eos_token_id": 2, "bos_token_id": 2}
    config = transformers.WhisperConfig(d_model=4, num_mel_bins=3, max_source_positions=4, **sizes, **ids)
    model, seen = transformers.WhisperForConditionalGeneration(config), []
    model.model.decoder.embed_tokens.register_forward_pre_hook(lambda _, args: seen.append(args[0].tolist()))
    rows = [{"input_features": np.ones((3, 8), np.float32), "labels": labels} for labels in ([1, 5, 6, 2], [7, 2])]
    args = arguments(tmp_path, label_smoothing_factor=0.1 * is_smoothed)
    trainer = hfpad.Trainer(model, args, processing_class=transformers.WhisperFeatureExtractor(3))
    assert trainer.predict(rows).label_ids.tolist() == [[5, 6, 2], [7, 2, -100]]
    assert seen == [[[1, 5, 6], [1, 7, 2]]]
