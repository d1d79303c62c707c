"""When and where a Trainer tries its model, and how it works with the ways of placing one."""

import contextlib
import copy
import sys
from types import SimpleNamespace
from unittest import mock

import datasets
import pytest
import torch
import transformers

import hfpad
from hfpad import HfpadError, Padding, Policy, PolicyTokenizer
from tests.modeling.families import END, TEXTS, build, word_tokenizer
from tests.modeling.support import alone, forward_passes, no_warning
from tests.support import assert_close, skip_if_old
from tests.training.jobs import arguments, weights

PROBE, HEAD_PROBE, NOISE_PROBE = 5, 4, 1  # forward passes; the last only in half precision
expects_caution = pytest.mark.filterwarnings("ignore:.* gives outputs that differ by")


def rows(labels=None):
    ids = word_tokenizer()(TEXTS)["input_ids"]
    return datasets.Dataset.from_dict({"input_ids": ids, "labels": labels or ids})


def trainer_for(model, folder, *, kind=hfpad.Trainer, policy=None, extra=None, data=None, **options):
    tok = PolicyTokenizer(word_tokenizer(), policy)
    return kind(model, arguments(folder, **options), None, data or rows(), processing_class=tok, **(extra or {}))


def test_a_placed_model_is_tried_at_once_and_never_again(tmp_path):
    model = build("llama", "CausalLM")
    with forward_passes(model) as shapes:
        trainer = trainer_for(model, tmp_path)
        assert len(shapes) == PROBE
        trainer.train()
        trainer.evaluate(rows())
    assert len(shapes) == PROBE + HEAD_PROBE + 2


@expects_caution
def test_a_model_that_padding_disturbs_trains_only_with_fixed_padding_or_none(tmp_path):
    extra = {"model_init": lambda: build("mobilebert", "MaskedLM")}
    with pytest.raises(HfpadError, match=r"differ by [\d.]+%.*Padding\('max_length'\)"):
        trainer_for(None, tmp_path, extra=extra).train()
    assert trainer_for(None, tmp_path, extra=extra, per_device_train_batch_size=1).train().global_step == 4
    with no_warning():
        fixed = trainer_for(None, tmp_path, extra=extra, policy=Policy(40, padding=Padding("max_length")))
        assert fixed.train().global_step == 1


@expects_caution
def test_another_librarys_batches_are_refused_too_unless_their_padding_is_fixed(tmp_path):
    tokenizer = word_tokenizer()

    def train(kind, collator, **padding):
        data = [{**tokenizer(text, **padding), "label": 0} for text in TEXTS]
        args = arguments(tmp_path, per_device_train_batch_size=2, train_sampling_strategy="sequential")
        model = build(kind, "SequenceClassification")
        return hfpad.Trainer(model, args, collator, data, processing_class=tokenizer).train().global_step

    stock, fixed = transformers.DataCollatorWithPadding(tokenizer), {"padding": "max_length", "max_length": 40}
    for collator in (stock, stock.__call__):
        with pytest.raises(HfpadError, match="differ by"):
            train("convbert", collator)
    with pytest.raises(HfpadError, match="Pad on the left"):
        train("xlnet", stock)
    assert train("convbert", stock, **fixed) == 2
    assert train("convbert", transformers.DataCollatorWithPadding(tokenizer, **fixed)) == 2


def test_a_classifier_without_padding_predicts_past_a_threshold(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = build("llama", "SequenceClassification", rope_parameters=rope, max_position_embeddings=20)
    expected = torch.cat([alone(copy.deepcopy(model), [text]) for text in TEXTS])
    data = rows([0, 1, 2, 3])
    trainer = trainer_for(model, tmp_path, policy=Policy(64, padding=Padding("free")), data=data)
    assert_close(trainer.predict(data).predictions, expected)


def test_a_model_from_model_init_gets_its_own_positions_even_in_the_first_batch(tmp_path):
    def make():
        return build("mra", "TokenClassification")

    data = rows([[0] * len(ids) for ids in rows()["input_ids"]])
    options = {"policy": Policy(padding=Padding(side="left")), "extra": {"model_init": make}, "data": data}
    logits = trainer_for(None, tmp_path, **options).predict(data).predictions
    assert_close(logits[1, -5:], alone(make(), TEXTS[1:2])[0], 1e-4)


def test_under_bf16_full_eval_the_model_is_tried_once_it_is_cast(tmp_path):
    model, dtypes = build("llama", "CausalLM"), []
    model.get_input_embeddings().register_forward_hook(lambda module, args, output: dtypes.append(output.dtype))
    with no_warning():
        trainer_for(model, tmp_path, bf16_full_eval=True).evaluate(rows())
    assert set(dtypes) == {torch.bfloat16}
    assert len(dtypes) - (PROBE + HEAD_PROBE + 1) in (0, NOISE_PROBE)  # Where the bits are equal, no noise is drawn.


@pytest.mark.parametrize("padding", ["longest", "free"])
@pytest.mark.parametrize("flag", ["is_fsdp_enabled", "is_deepspeed_enabled"])
def test_a_sharded_model_is_not_run_before_the_engine_has_started(flag, padding, tmp_path):
    class Sharding(hfpad.Trainer):
        def _configure(self, model):
            with mock.patch.object(self, flag, True):
                super()._configure(model)

    model = build("fnet", "MaskedLM") if padding == "longest" else build("llama", "CausalLM")
    with forward_passes(model) as shapes:
        with no_warning():
            trainer = trainer_for(model, tmp_path, kind=Sharding, policy=Policy(padding=Padding(padding)))
        assert not shapes
        if padding == "longest":
            with pytest.warns(hfpad.HfpadWarning, match="differ by"), pytest.raises(HfpadError, match="differ by"):
                trainer.train()
        else:
            with no_warning():
                trainer.train()
            assert shapes[-1] == (1, 61)  # The four rows share their BOS.


def test_under_zero_3_the_embedding_is_measured_and_written_whole(monkeypatch):
    model, gathered = build("llama", "CausalLM"), []
    weight = model.get_input_embeddings().weight
    weight.ds_id = 0
    zero = SimpleNamespace(GatheredParameters=lambda each, **_: gathered.append(each) or contextlib.nullcontext())
    monkeypatch.setitem(sys.modules, "deepspeed", SimpleNamespace(zero=zero))
    tok = PolicyTokenizer(word_tokenizer(pads=False), Policy(pad_token=hfpad.PadToken("add")))
    whole, weight.data = weight.data, torch.empty(0)  # as it is between forward passes
    with no_warning():
        PolicyTokenizer(word_tokenizer()).configure(model, probe=False)
    weight.data = whole
    tok.configure(model, probe=False)
    assert gathered == [model.get_input_embeddings().weight]


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield torch.distributed.init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


def test_a_model_that_fsdp_has_sharded_is_tried_and_then_trains(one_rank):
    model, whole = build("xglm", "CausalLM"), build("xglm", "CausalLM")
    for module in (*model.model.layers, model):
        torch.distributed.fsdp.fully_shard(module, mesh=one_rank)
    tok = PolicyTokenizer(word_tokenizer(), Policy(padding=Padding(side="left")))
    tok.configure(model)
    assert tok(TEXTS)["position_ids"][2, 0] == 0  # Its structure suggests 2.
    for each in (model, whole):
        each(**tok(TEXTS)).logits.mean().backward()
    assert_close(model.lm_head.weight.grad.full_tensor(), whole.lm_head.weight.grad, 1e-5)


@contextlib.contextmanager
def two_equal_ranks(trainer, size="get_tp_size"):
    """Stand in for a second rank that is given the same rows."""
    with (
        mock.patch.object(type(trainer.args), "world_size", 2),
        mock.patch.object(trainer, size, return_value=2),
        mock.patch.object(trainer.accelerator, "reduce", lambda tensor, how: 2 * tensor),
        mock.patch.object(trainer.accelerator, "gather", lambda tensor: torch.stack([tensor, tensor])),
    ):
        yield


@pytest.mark.parametrize(("size", "has_own_loss"), [("get_tp_size", True), ("get_cp_size", False)])
def test_ranks_that_share_a_batch_count_its_targets_as_stock_does(size, has_own_loss, tmp_path):
    counts, extra = [], {"compute_loss_func": lambda *_, **__: 0} if has_own_loss else {}
    batch = hfpad.Collator(PolicyTokenizer(word_tokenizer()))(list(rows()))
    for kind in (hfpad.Trainer, transformers.Trainer):
        trainer = trainer_for(build("llama", "CausalLM"), tmp_path, kind=kind, extra=extra)
        with two_equal_ranks(trainer, size):
            counts.append(trainer.get_batch_samples(iter([batch]), 1, "cpu")[1])
    assert counts[0] == counts[1]
    skip_if_old(True, "the Trainer counts the targets once for each such rank")
    assert counts[0] <= 64


def test_under_deepspeeds_autotp_size_ranks_get_the_same_rows_or_a_refusal(tmp_path):
    trainer = trainer_for(build("llama", "CausalLM"), tmp_path)
    trainer.is_deepspeed_enabled = True
    trainer.args.hf_deepspeed_config = SimpleNamespace(config={"tensor_parallel": {"autotp_size": 2}})
    assert type(trainer.get_train_dataloader()).__module__.startswith("accelerate")
    trainer.max_tokens = 64
    with pytest.raises(HfpadError, match="rows of its own"):
        trainer.get_train_dataloader()


def test_a_second_trial_starts_after_optuna_has_released_the_model(tmp_path):
    trainer = trainer_for(None, tmp_path, extra={"model_init": lambda: build("llama", "CausalLM")})
    trainer.train()
    first = weights(trainer.model)
    trainer.model = trainer.model_wrapped = None
    with mock.patch.object(type(trainer.args), "world_size", 2), mock.patch.object(transformers.Trainer, "train"):
        trainer.train()
    trainer.train()
    assert_close(weights(trainer.model), first)


def test_flat_batches_count_every_token_seen_when_the_pad_token_is_eos(tmp_path):
    tok = PolicyTokenizer(word_tokenizer(pads=False), Policy(padding=Padding("free")))
    args = arguments(tmp_path, include_num_input_tokens_seen="non_padding")
    trainer = hfpad.Trainer(build("llama", "CausalLM"), args, None, rows(), processing_class=tok)
    trainer.train()
    assert tok.pad_token_id == END
    assert trainer.state.num_input_tokens_seen == sum(map(len, rows()["input_ids"]))


def test_m2m100_gets_its_decoder_inputs_under_label_smoothing(tmp_path):
    model, data = build("m2m_100", "Seq2SeqLM"), rows([[7, 8, 9, END], [9, END], [END], [5, 6, END]])
    inputs = [{name: torch.tensor([values]) for name, values in row.items()} for row in data]
    logits, labels = torch.cat([model(**row).logits[0] for row in inputs]), [row["labels"][0] for row in inputs]
    expected = torch.nn.functional.cross_entropy(logits, torch.cat(labels), label_smoothing=0.1)
    assert_close(trainer_for(model, tmp_path, label_smoothing_factor=0.1).evaluate(data)["eval_loss"], expected, 1e-5)


@pytest.mark.parametrize("padding", ["longest", "free"])
def test_predict_with_generate_continues_each_prompt_without_its_answer(padding, tmp_path):
    model, tokenizer = build("llama", "CausalLM"), word_tokenizer(closes=False)
    tok = PolicyTokenizer(tokenizer, Policy(padding=Padding(padding)))
    pairs = datasets.Dataset.from_dict({"prompt": TEXTS, "completion": [" t7 t8", " t9", " t5 t6 t7", " t8"]})
    data, expected = tok.prepare(pairs, hfpad.tasks.Completion()), []
    for text in TEXTS:
        inputs = tokenizer([text], return_tensors="pt")
        expected.append(model.generate(**inputs, max_new_tokens=4)[0, inputs["input_ids"].shape[1] :])

    args = arguments(tmp_path, transformers.Seq2SeqTrainingArguments, predict_with_generate=True)
    trainer = hfpad.Seq2SeqTrainer(model, args, processing_class=tok, max_tokens=64)
    found = trainer.predict(data, max_new_tokens=4)
    assert found.predictions.tolist() == torch.stack(expected).tolist()
    assert found.label_ids[0].tolist() == [7, 8, END, -100]
    assert_close(found.metrics["test_loss"], trainer.evaluate(data)["eval_loss"], 1e-5)
