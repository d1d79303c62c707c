"""Sequences that are not text: collated under a policy alone, and trained on."""

import datasets
import numpy as np
import pytest
import torch
import transformers

import hfpad
from hfpad import Collator, HfpadError, Padding, Policy, make_loader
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


def wav2vec2(head, **overrides):
    """A tiny model that padding does not change: it has layer norm, and takes a mask."""
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    convolutions = {"conv_dim": (4, 4), "conv_stride": (4, 2), "conv_kernel": (8, 4), "feat_extract_norm": "layer"}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    still = {name: 0.0 for name in transformers.Wav2Vec2Config().to_dict() if "drop" in name or "time_prob" in name}
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(vocab_size=6, **sizes, **convolutions, **positions, **still, **overrides)
    return getattr(transformers, f"Wav2Vec2For{head}")(config)


def clips(head):
    rng = np.random.default_rng(0)
    labels = [rng.integers(1, 6, 1 + row % 4) if head == "CTC" else row % 2 for row in range(7)]
    values = [rng.normal(size=rng.integers(100, 400)).astype(np.float32) for _ in labels]
    return datasets.Dataset.from_dict({"input_values": values, "labels": labels, "speaker": list("abcdefg")})


@pytest.mark.parametrize("way", ["extractor", "processor", "policy"])
@pytest.mark.parametrize(("head", "reduction"), [("SequenceClassification", "mean"), ("CTC", "mean"), ("CTC", "sum")])
def test_wav2vec2_takes_the_step_of_its_clips_alone(head, reduction, way, tmp_path):
    model, data = wav2vec2(head, ctc_loss_reduction=reduction), clips(head)
    losses = [model(torch.tensor([row["input_values"]]), labels=torch.tensor([row["labels"]])).loss for row in data]
    loss = getattr(torch.stack(losses), reduction)()
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    expected = weights(model) - 0.01 * torch.cat([gradient.flatten() for gradient in gradients])

    processor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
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


def test_an_extractor_that_gives_no_mask_trains_as_under_the_stock_trainer(tmp_path):
    results = []
    for kind in (hfpad.Trainer, transformers.Trainer):
        model, args = wav2vec2("SequenceClassification"), arguments(tmp_path, train_sampling_strategy="group_by_length")
        kind(model, args, None, clips(""), processing_class=transformers.Wav2Vec2FeatureExtractor()).train()
        results.append(weights(model))
    assert_close(*results)
