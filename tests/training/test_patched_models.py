"""The Trainer beside libraries that patch a model for a GPU. Each stand-in does what that library's source does."""

import types
from unittest import mock

import datasets
import pytest
import torch
import torch.nn.functional as F
import transformers

import hfpad
from hfpad import HfpadError, Padding, Policy, padding_free
from tests.gpu import support
from tests.gpu.support import FREE, assert_as_alone, build, labelled, random_rows, trained, trainer_for
from tests.modeling.families import word_tokenizer
from tests.training.test_trl import HAS_TRL

pytestmark = pytest.mark.skipif(support.DEVICE.type != "cpu", reason="it shares helpers with the rehearsal")
ROWS, LEFT = random_rows(9, 4, 6), Policy(padding=Padding(side="left"))


def liger_forward(self, input_ids=None, attention_mask=None, labels=None, skip_logits=None, **kwargs):
    """As Liger's `lce_forward`: in training the loss comes from the head's weight, and the head is not called."""
    if not (self.training and labels is not None if skip_logits is None else skip_logits):
        return transformers.LlamaForCausalLM.forward(self, input_ids, attention_mask, labels=labels, **kwargs)
    hidden = self.model(input_ids, attention_mask, **kwargs)[0]
    loss = F.cross_entropy((hidden[:, :-1] @ self.lm_head.weight.T).flatten(0, 1), labels[:, 1:].flatten())
    return transformers.modeling_outputs.CausalLMOutputWithPast(loss=loss)


def test_liger_is_applied_after_an_evaluation_has_found_the_head(monkeypatch, tmp_path):
    def apply_liger_kernel(model, config):
        model.forward = types.MethodType(liger_forward, model)

    monkeypatch.setattr(transformers.trainer, "apply_liger_kernel", apply_liger_kernel)
    trainer = trainer_for(build("llama"), ROWS, tmp_path, Policy(), args={"use_liger_kernel": True})
    trainer.evaluate()
    assert_as_alone(trained(trainer), "llama", ROWS)


def with_unsloth(model):
    """As Unsloth's `LlamaModel_fast_forward`, which drops the mask in training."""

    def forward(self, input_ids=None, attention_mask=None, position_ids=None, **kwargs):
        mask = torch.ones_like(input_ids) if self.training else attention_mask
        return type(self).forward(self, input_ids, mask, position_ids, **kwargs)

    model.model.forward = types.MethodType(forward, model.model)
    return model


@pytest.mark.parametrize("is_stock_collator", [False, True])
def test_left_padding_is_refused_for_a_model_that_drops_its_mask_in_training(is_stock_collator, monkeypatch, tmp_path):
    monkeypatch.setattr(stock := word_tokenizer(), "padding_side", "left")
    options = {"data_collator": transformers.DataCollatorForSeq2Seq(stock)} if is_stock_collator else {}
    trainer = trainer_for(with_unsloth(build("llama")), ROWS, tmp_path, processing_class=stock, **options)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(float(support.alone("llama", ROWS).loss), rel=1e-4)
    with pytest.raises(HfpadError, match=r"ignores its attention mask.*side='right'"):
        trainer.train()


def test_such_a_model_trains_padded_on_the_right_and_any_other_on_the_left(tmp_path):
    assert_as_alone(trained(trainer_for(with_unsloth(build("llama")), ROWS, tmp_path, Policy())), "llama", ROWS)
    trainer_for(build("gpt2", embd_pdrop=0.5), ROWS, tmp_path, LEFT).train()


class Ulysses(hfpad.Trainer):
    def get_sp_size(self):
        return 2


def test_ulysses_gets_position_ids_and_a_width_that_its_ranks_divide(tmp_path):
    model = build("llama")
    with mock.patch.object(model.model, "forward", side_effect=AssertionError("Ulysses would join a trial's rows.")):
        [batch] = Ulysses(model, **settings(tmp_path, Policy())).get_train_dataloader()
    assert {tuple(values.shape) for values in batch.values()} == {(3, 10)}
    assert batch["position_ids"].tolist() == [list(range(10))] * 3
    loss = model(**{name: values for name, values in batch.items() if name != "attention_mask"}).loss
    assert loss.item() == pytest.approx(float(support.alone("llama", ROWS).loss), rel=1e-4)


def settings(folder, policy):
    stock = trainer_for(build("llama"), ROWS, folder, policy, kind=transformers.Trainer)
    return {name: getattr(stock, name) for name in ("args", "train_dataset", "processing_class")}


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (FREE, {}, "only a part of a row"),
        (Policy(), {"share_prefixes": True}, "only a part of a row"),
        (LEFT, {}, "Pad on the right"),
        (Policy(), {"data_collator": transformers.DataCollatorWithFlattening()}, "see each other"),
    ],
)
def test_what_ulysses_would_get_wrong_is_refused(policy, options, message, tmp_path):
    with pytest.raises(HfpadError, match=message):
        list(Ulysses(build("llama"), **settings(tmp_path, policy), **options).get_train_dataloader())


@pytest.mark.skipif(not HAS_TRL, reason="needs TRL 1")
def test_trl_still_rounds_widths_for_cudnn_after_padding_free(tmp_path):
    import trl

    if trl.SFTConfig.pad_to_multiple_of != "auto":
        pytest.skip("this release of TRL does not round")
    args = trl.SFTConfig(tmp_path, use_cpu=True, bf16=False, report_to=[], loss_type="nll")
    args.pad_to_multiple_of = "auto"  # as it stays on an H100
    model, rows = padding_free(build("llama")), datasets.Dataset.from_list(labelled(ROWS))
    trainer = trl.SFTTrainer(model, args, train_dataset=rows, processing_class=word_tokenizer())
    assert trainer.data_collator.pad_to_multiple_of == 128


def test_the_attentions_name_can_still_be_set_back():
    model = padding_free(build("llama"))
    assert str(model.config._attn_implementation) == "hfpad_sdpa"
    assert type(padding_free(model, enabled=False).config._attn_implementation) is str
    padding_free(model).set_attn_implementation("sdpa")
    assert str(model.config._attn_implementation) == "sdpa"
