"""A column that could change the result reaches the model, or is refused, on every way to a batch."""

import pickle

import datasets
import numpy as np
import pytest
import torch
import transformers

import hfpad
from hfpad import Collator, HfpadError, Padding, Policy, make_loader, pack
from tests.support import assert_close, tiny, tok
from tests.training.jobs import arguments, weights

IDS = [[5, 6, 7], [8, 9], [10, 11, 12, 13], [14, 15]]
MARKS = [[0] + [1] * (len(ids) - 1) for ids in IDS]
FREE = Policy(padding=Padding("free"))

pads_packs = pytest.mark.filterwarnings("ignore:Packed rows are taken apart and padded")


def data(**columns):
    return datasets.Dataset.from_dict({"input_ids": IDS, "id": list("abcd"), "input_length": [3, 2, 4, 2], **columns})


def in_trainer(rows, tokenizer, folder, model=None, **options):
    model = model or tiny("gpt2", "ForCausalLM")[0]
    trainer = hfpad.Trainer(model, arguments(folder, **options), None, rows, None, tokenizer, task="causal_lm")
    return next(iter(trainer.get_train_dataloader()))


WAYS = {
    "collator": lambda rows, tokenizer, folder: Collator(tokenizer, task="causal_lm")(rows.to_list()),
    "loader": lambda rows, tokenizer, folder: next(iter(make_loader(rows, tokenizer, batch_size=4, task="causal_lm"))),
    "stream": lambda rows, *others: WAYS["loader"](rows.to_iterable_dataset(), *others),
    "pack": lambda rows, *others: WAYS["loader"](pack(rows, 8), *others),
    "trainer": in_trainer,
    "stock loader": lambda *given: in_trainer(*given, dataloader_drop_last=True, per_device_train_batch_size=4),
}


@pytest.mark.parametrize("way", WAYS)
def test_media_are_refused(way, tmp_path):
    for name, shape in [("pixel_values", (3, 2, 2)), ("image_grid_thw", (1, 3)), ("input_features", (4, 6))]:
        with pytest.raises(HfpadError, match=f"Column '{name}' holds"):
            WAYS[way](data(**{name: np.ones((4, *shape))}), tok("gpt2"), tmp_path)


@pads_packs
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("labels", [{}, {"labels": IDS}])
def test_a_completion_mask_decides_the_labels(labels, way, tmp_path):
    rows = data(completion_mask=[[0] * (len(ids) - 1) + [1] for ids in IDS], **labels)
    batch = WAYS[way](rows, tok("gpt2"), tmp_path)
    assert sorted(batch["labels"][batch["labels"] != -100].tolist()) == [ids[-1] for ids in IDS]
    assert set(batch) == {"input_ids", "attention_mask", "labels"}


@pads_packs
@pytest.mark.parametrize("way", ["collator", "loader", "stream", "pack"])
def test_an_input_of_some_models_goes_by_the_model(way, tmp_path):
    rows = data(bbox=[[[1, 2, 3, 4]] * len(ids) for ids in IDS])
    with pytest.raises(HfpadError, match=r"'bbox' is an input.*tok\.configure"):
        WAYS[way](rows, tok("bert"), tmp_path)
    assert "bbox" in WAYS[way](rows, tiny("bert")[1], tmp_path).extras
    tokenizer, config = tok("bert"), transformers.LayoutLMConfig(hidden_size=12, num_hidden_layers=0)
    tokenizer.configure(transformers.LayoutLMModel(config), probe=False)
    batch = WAYS[way](rows, tokenizer, tmp_path)
    assert batch["bbox"].sum(-1).tolist() == (10 * batch["attention_mask"]).tolist()


@pytest.mark.parametrize("kind", [hfpad.Trainer, transformers.Trainer])
def test_a_model_of_the_users_own_gets_the_columns_it_names(kind, tmp_path):
    class Own(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.ones(()))

        def forward(self, input_ids, attention_mask, labels, marks=None, price=None):
            return {"loss": self.scale * (marks.sum(1) * price).mean()}

    rows = data(labels=[0] * 4, marks=MARKS, price=[1.0, 2.0, 3.0, 4.0])
    assert kind(Own(), arguments(tmp_path), Collator(tok()), rows).train().training_loss == (2 + 2 + 9 + 4) / 4


def stock_trainer(family, rows, folder, policy=None, options=None, **collating):
    model, tokenizer = tiny(family, "ForCausalLM", policy)
    model = hfpad.padding_free(model) if policy else model
    args = arguments(folder, **options or {})
    return transformers.Trainer(model, args, Collator(tokenizer, task="causal_lm", **collating), rows, {"held": rows})


@pads_packs
@pytest.mark.parametrize("family", ["bloom", "mamba"])
def test_packed_rows_in_the_stock_trainer_train_as_alone_or_are_refused(family, tmp_path):
    for rows in (pack(data(), 8), pack(data(), 8).to_list(), pack(data().to_iterable_dataset(), 8)):
        trainer = stock_trainer(family, rows, tmp_path, options={"max_steps": 1})
        for run in (trainer.train, trainer.evaluate):
            with pytest.raises(HfpadError, match=r"'seq_lengths'.*remove_unused_columns=False"):
                run()
    kept = {"remove_unused_columns": False}
    packed, unpacked = (stock_trainer(family, rows, tmp_path, options=kept) for rows in (pack(data(), 8), data()))
    assert_close(packed.train().training_loss, unpacked.train().training_loss)
    assert_close(weights(packed.model), weights(unpacked.model))
    with pytest.raises(HfpadError, match="these rows are packed"):
        packed.predict(packed.train_dataset)


@pads_packs
def test_the_stock_loader_of_hfpads_trainer_keeps_the_boundaries(tmp_path):
    model, tokenizer = tiny("bloom", "ForCausalLM")
    batch = in_trainer(
        pack(data(), 11), tokenizer, tmp_path, model, dataloader_drop_last=True, per_device_train_batch_size=1
    )
    assert sorted(batch["attention_mask"].sum(1).tolist()) == [2, 2, 3, 4]


def test_a_spawned_worker_is_told_of_the_stock_trainer(tmp_path, monkeypatch):
    trainer = stock_trainer("bloom", pack(data(), 8), tmp_path)
    monkeypatch.setattr("hfpad.collating.collator.get_spawning_popen", lambda: True)
    sent = []
    trainer.get_test_dataloader = lambda _: sent.append(pickle.dumps(trainer.data_collator)) or 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer.predict(trainer.train_dataset)
    with pytest.raises(HfpadError, match="these rows are packed"):
        pickle.loads(sent[0])([{"input_ids": [5]}])


def test_the_stock_trainer_may_not_remove_what_the_collator_needs(tmp_path):
    with pytest.raises(HfpadError, match="removed the column 'marks'"):
        stock_trainer("gpt2", data(marks=MARKS), tmp_path, pad_values={"marks": 0}).train()
    with pytest.raises(HfpadError, match="removed the column 'assistant_masks'"):
        stock_trainer("gpt2", data(assistant_masks=MARKS), tmp_path).train()


def test_the_stock_trainer_gets_one_prediction_a_row_without_padding_too(tmp_path):
    trainer = stock_trainer("gpt2", data(), tmp_path, FREE, {"dataloader_num_workers": 1})
    for ids, logits in zip(IDS, trainer.predict(data()).predictions, strict=True):
        assert_close(logits[: len(ids)], trainer.model(torch.tensor([ids])).logits[0])
