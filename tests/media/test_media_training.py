"""The Trainer and `generate` with images and clips. Two ranks are in `tests/training/test_trainer.py`."""

import pytest
import torch
import transformers

import hfpad
from hfpad import HfpadError, Padding, Policy, PolicyProcessor
from tests.media.tiny import (
    EXCHANGES,
    WIDE,
    alone,
    conversation,
    dataset,
    exchanges_of,
    picture,
    prepared,
    proc,
    stock_inputs,
    stock_processor,
    tiny_model,
)
from tests.support import assert_close
from tests.training.jobs import arguments

FREE = Policy(padding=Padding("free"))


def all_weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


@pytest.mark.parametrize(
    ("family", "policy", "options"),
    [
        ("qwen2_vl", FREE, {"max_tokens": 130}),
        ("gemma3", FREE, {"global_batch_size": 5}),
        ("idefics3", None, {"global_batch_size": 5, "share_prefixes": True}),
        ("llava", Policy(padding=Padding(side="left")), {}),
        ("qwen2_audio", FREE, {}),
        ("audioflamingo3", None, {}),
    ],
)
def test_a_steps_gradient_is_that_of_the_examples_alone(tmp_path, family, policy, options):
    model, rows = tiny_model(family), prepared(family)
    before, args = all_weights(model), arguments(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=9)
    trainer = hfpad.Trainer(model, args, None, rows, rows, proc(family, policy), **options)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.train().training_loss, rel=1e-4)
    assert_close(before - all_weights(model), alone(family)[1])


def test_a_step_that_runs_out_of_memory_is_split_with_its_images(tmp_path):
    model = tiny_model("qwen2_vl")
    before = all_weights(model)

    def limited(module, args):
        if module.training and args[0].shape[:2].numel() > 100:
            raise torch.OutOfMemoryError("out of memory")

    model.get_decoder().layers[0].register_forward_pre_hook(limited)
    hfpad.Trainer(model, arguments(tmp_path), None, prepared("qwen2_vl"), processing_class=proc("qwen2_vl")).train()
    assert_close(before - all_weights(model), alone("qwen2_vl")[1])


def test_steps_of_a_global_batch_size_keep_an_images_rows_together(tmp_path):
    exchanges = [([picture(16, 16, row % 4)], f"question {row % 9}", "answer") for row in range(12)]
    rows = proc("llava", FREE).prepare(dataset(exchanges), hfpad.tasks.Chat())
    options = {"processing_class": proc("llava", FREE), "global_batch_size": 3}
    loader = hfpad.Trainer(tiny_model("llava"), arguments(tmp_path), None, rows, **options).get_train_dataloader()
    epochs = [[batch.indices for batch in loader] for _ in range(2)]
    assert epochs[0] != epochs[1]
    assert all(sorted(epoch) == [[row, row + 4, row + 8] for row in range(4)] for epoch in epochs)


def test_rows_that_cannot_share_a_batch_are_trained_and_evaluated_alone(tmp_path):
    model, rows, processor = tiny_model("mllama"), prepared("mllama"), proc("mllama")
    with pytest.raises(HfpadError, match="batches of one row"):
        hfpad.Trainer(model, arguments(tmp_path), None, rows, processing_class=processor).get_train_dataloader()
    before, args = all_weights(model), arguments(tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=5)
    trainer = hfpad.Trainer(model, args, None, rows, rows, processor)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.train().training_loss, rel=1e-4)
    assert_close(before - all_weights(model), alone("mllama")[1])


@pytest.mark.parametrize(
    ("family", "policy"), [("llava", None), ("qwen2_vl", FREE), ("gemma3", None), ("qwen2_audio", None)]
)
def test_smoothed_labels_are_predicted_from_the_token_before(tmp_path, family, policy):
    """Of these, the stock Trainer shifts only Gemma 3's."""
    rows, args = prepared(family), arguments(tmp_path, label_smoothing_factor=0.1, per_device_train_batch_size=2)
    args.gradient_accumulation_steps = 3
    logits = torch.cat([each[:-1] for each in alone(family)[0]])
    targets = torch.tensor([label for row in rows["labels"] for label in row[1:]])
    expected = pytest.approx(torch.nn.functional.cross_entropy(logits, targets, label_smoothing=0.1).item(), rel=1e-5)
    trainer = hfpad.Trainer(tiny_model(family), args, None, rows, rows, proc(family, policy))
    assert trainer.evaluate()["eval_loss"] == expected
    assert trainer.train().training_loss == expected


def test_a_part_of_text_alone_adds_nothing_where_only_the_projector_is_trained(tmp_path):
    model = tiny_model("llava").requires_grad_(False)
    model.model.multi_modal_projector.requires_grad_(True)
    is_trained = torch.cat([torch.full((each.numel(),), each.requires_grad) for each in model.parameters()])
    before, args = all_weights(model), arguments(tmp_path, per_device_train_batch_size=1)
    hfpad.Trainer(model, args, None, prepared("llava"), processing_class=proc("llava"), global_batch_size=5).train()
    assert_close(before - all_weights(model), alone("llava")[1] * is_trained)


def test_a_collator_that_leaves_the_images_out_is_refused(tmp_path):
    collator = transformers.DataCollatorForSeq2Seq(stock_processor("llava").tokenizer)
    with pytest.raises(HfpadError, match="the collator made no pixels"):
        hfpad.Trainer(tiny_model("llava"), arguments(tmp_path), collator, prepared("llava")).train()


def sft_trainer(folder, model, rows, collator=None, **options):
    trl = pytest.importorskip("trl", minversion="1")
    options |= {"max_length": None, "bf16": False, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    kind = type("SFTTrainer", (hfpad.TrainerMixin, trl.SFTTrainer), {})
    return kind(model, arguments(folder, trl.SFTConfig, **options), collator, rows, None, stock_processor("llava"))


def test_trls_trainer_takes_prepared_rows_with_hfpads_collator(tmp_path):
    before, options = all_weights(model := tiny_model("llava")), {"dataset_kwargs": {"skip_prepare_dataset": True}}
    sft_trainer(tmp_path, model, prepared("llava"), hfpad.Collator(proc("llava")), **options).train()
    assert_close(before - all_weights(model), alone("llava")[1])


@pytest.mark.filterwarnings("error::hfpad.HfpadWarning")
def test_a_loss_is_tried_under_a_collator_that_changes_its_rows(tmp_path):
    def split(row):
        return {"prompt": row["messages"][:1], "completion": row["messages"][1:]}

    rows = dataset(EXCHANGES[:4]).map(split, remove_columns="messages")
    assert sft_trainer(tmp_path, tiny_model("llava"), rows).train().global_step == 1


def test_a_run_does_not_resume_on_other_images_with_the_same_ids(tmp_path):
    def trainer(first):
        exchanges = [([picture(16, 16, first + row)], "what?", "that") for row in range(2)]
        args = arguments(tmp_path, per_device_train_batch_size=1, save_strategy="steps", save_steps=1)
        rows = proc("llava").prepare(dataset(exchanges), hfpad.tasks.Chat())
        return hfpad.Trainer(tiny_model("llava"), args, None, rows, processing_class=proc("llava"))

    trainer(0).train()
    assert trainer(0).train(str(tmp_path / "checkpoint-1")).global_step == 2
    with pytest.raises(HfpadError, match="other data"):
        trainer(2).train(str(tmp_path / "checkpoint-1"))


def test_a_stock_processor_serves_and_a_checkpoint_has_the_policy(tmp_path):
    model, rows = tiny_model("llava"), prepared("llava")
    before = all_weights(model)
    hfpad.Trainer(model, arguments(tmp_path), None, rows, processing_class=stock_processor("llava")).train()
    assert_close(before - all_weights(model), alone("llava")[1])
    hfpad.Trainer(model, arguments(tmp_path), None, rows, processing_class=proc("llava", Policy(99))).save_model()
    assert PolicyProcessor.from_pretrained(tmp_path).policy == Policy(99)


def stock_ids(family, model, exchange, **options):
    inputs = stock_inputs(stock_processor(family), exchange[:2], add_generation_prompt=True)
    return model.generate(**inputs, max_new_tokens=5, **options)[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen2_vl", {}), ("idefics3", {"num_beams": 2}), ("gemma3", {}), ("qwen2_audio", {"repetition_penalty": 1.5})],
)
def test_generate_gives_each_prompt_what_it_gets_alone(family, options):
    model, exchanges = tiny_model(family), exchanges_of(family)
    chats = [conversation(*exchange[:2], inline=True) for exchange in exchanges]
    results = hfpad.generate(model, proc(family), chats, max_new_tokens=5, details=True, **options)
    assert [result["ids"] for result in results] == [stock_ids(family, model, each, **options) for each in exchanges]


@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 2}], ids=["samples", "beams"])
@pytest.mark.parametrize("family", ["qwen2_audio", "qwen2_vl", "llava"])
def test_each_sample_and_beam_has_all_of_its_prompts_items(family, options):
    first, second = [each[0][0] for each in exchanges_of(family) if each[0]][-2:]
    model, exchanges = tiny_model(family), [([first, second], "which?"), ([], "and which of them is it?")]
    chats = [conversation(*exchange, inline=True) for exchange in exchanges]
    results = hfpad.generate(
        model, proc(family), chats, max_new_tokens=1, num_return_sequences=2, details=True, **options
    )
    for exchange, samples in zip(exchanges, results, strict=True):
        inputs = stock_inputs(stock_processor(family), exchange, add_generation_prompt=True)
        expected = model(**inputs).logits[0, -1].log_softmax(-1)[[each["ids"][0] for each in samples]]
        assert [each["logprobs"][0] for each in samples] == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize("family", ["llava", "qwen2_vl", "idefics3", "gemma4", "qwen2_audio"])
def test_predictions_are_each_rows_logits_whether_or_not_its_batch_has_media(tmp_path, family):
    args = arguments(tmp_path, per_device_eval_batch_size=1)
    predictions = hfpad.Trainer(tiny_model(family), args, processing_class=proc(family)).predict(prepared(family))[0]
    for row, expected in zip(predictions, alone(family)[0], strict=True):
        assert_close(torch.from_numpy(row[: len(expected)]), expected)


@pytest.mark.parametrize("family", ["llava", "qwen2_vl"])
def test_a_step_may_be_one_row_with_an_image(tmp_path, family):
    def trained(**options):
        args, rows = arguments(tmp_path, per_device_train_batch_size=1), prepared(family).select([3])
        hfpad.Trainer(model := tiny_model(family), args, None, rows, processing_class=proc(family), **options).train()
        return all_weights(model)

    assert_close(trained(global_batch_size=4), trained())


@pytest.mark.filterwarnings("error::hfpad.HfpadWarning")
def test_a_loss_of_ones_own_is_weighted_where_some_parts_have_no_pixels(tmp_path):
    class Own(hfpad.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            return torch.nn.functional.cross_entropy(model(**inputs).logits[:, :-1].mT, labels[:, 1:])

    def trained(kind):
        args = arguments(tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=3)
        rows = prepared("qwen2_vl").select([0, 4, 4])
        kind(model := tiny_model("qwen2_vl"), args, None, rows, processing_class=proc("qwen2_vl")).train()
        return all_weights(model) - all_weights(tiny_model("qwen2_vl"))

    assert_close(trained(Own), trained(hfpad.Trainer))


def test_generate_takes_a_stock_processor_and_images_beside_the_chats():
    model, options = tiny_model("llava"), {"max_new_tokens": 5, "details": True}
    chats, images = [conversation(*each[:2]) for each in EXCHANGES], [each[0] for each in EXCHANGES]
    expected, seen = [stock_ids("llava", model, each) for each in EXCHANGES], []
    model.model.vision_tower.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    results = hfpad.generate(model, stock_processor("llava"), chats, images=images, **options)
    assert [result["ids"] for result in results] == expected
    assert seen[-1] == 3
    assert "get_image_features" not in vars(model.model)
    assert hfpad.generate(model, proc("llava"), chats[0], images=WIDE, **options)["ids"] == expected[0]
    assert hfpad.generate(model, proc("llava"), chats[0], images=[[WIDE]], **options)["ids"] == expected[0]
    with pytest.raises(HfpadError, match=r"takes no image\. Pass images"):
        hfpad.generate(model, proc("llava"), chats, image=images)
    with pytest.raises(HfpadError, match="images has 1 entries for 5 prompts"):
        hfpad.generate(model, proc("llava"), chats, images=[WIDE])
    with pytest.raises(HfpadError, match=r"Row 0 .* which score does not take"):
        hfpad.score(model, proc("llava"), [conversation([WIDE], "what?", inline=True)], continuations=["a pear"])


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3"])
@pytest.mark.parametrize("beams", [1, 2])
def test_predict_with_generate_sees_the_images(tmp_path, family, beams):
    model = tiny_model(family)
    args = arguments(tmp_path, transformers.Seq2SeqTrainingArguments, predict_with_generate=True)
    trainer = hfpad.Seq2SeqTrainer(model, args, processing_class=proc(family))
    predictions = trainer.predict(prepared(family), max_new_tokens=5, num_beams=beams).predictions
    for row, exchange in zip(predictions.tolist(), EXCHANGES, strict=True):
        assert row[: len(expected := stock_ids(family, model, exchange, num_beams=beams))] == expected
