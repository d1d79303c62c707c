import copy
import io
import random
import re

import datasets
import numpy as np
import pytest
import torch
import transformers
from rich.console import Console
from transformers import DataCollatorForSeq2Seq, DataCollatorWithFlattening

import hfpad
from hfpad import HfpadError, HfpadWarning
from tests.checking import setups, twins, unforeseen  # noqa: F401
from tests.checking.setups import FAULTY, SLOW, SOUND, TEXTS, Parts, checked, table
from tests.support import IS_LOWEST, NAMES

pytestmark = pytest.mark.filterwarnings("ignore:hfpad.check (found|could)")
PARTS = Parts()
NOTES = {"padding_waste", "shared_prefixes", "rows_at_the_limit", "prompt_is_trained"}
KINDS = NOTES.union(*(kinds for _, kinds in FAULTY.values()))
# TRL's losses are slow even on tiny models. `make sweep-check` runs every setup in both precisions.
OF_TRL = {name for name in SOUND if re.match("sft|dpo", name)}
ELSEWHERE = {"sft", "sft_on_replies", "dpo_with_lora", *SLOW}
IN_16_BITS = {"decoder_fed_its_labels", "bert_without_is_decoder", "class_weights_under_accumulation"}
IN_16_BITS |= {"block_mask_that_is_causal", "class_weights_in_hfpads_trainer"}
IN_16_BITS |= {name for name in SOUND if name in vars(setups) and name not in OF_TRL}
IN_16_BITS |= {
    name for name, (_, found) in FAULTY.items() if name in vars(setups) and re.search("output|other|acc", str(found))
}


def kinds(findings):
    return {finding.kind for finding in findings}


def evidence(result, kind):
    return next(finding.evidence for finding in [*result.faults, *result.notes] if finding.kind == kind)


def assert_complete(result):
    """Each kind is accounted for once, no check has crashed, and each finding shows a row and says what mends it."""
    findings = [*result.faults, *result.notes]
    assert sorted([*kinds(findings), *result.passed, *result.not_run, *result.not_applicable]) == sorted(KINDS)
    for finding in findings:
        assert re.fullmatch(r"(?i).*\brow.*\n.+", finding.evidence)
        assert re.fullmatch(r"In stock code: .+\.\nWith hfpad: .+\.", finding.fix)
    assert not [reason for reason in result.not_run.values() if reason.startswith("It failed")]


def test_the_setups_cover_every_kind():
    assert len(KINDS) == 23


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.float32) for name in FAULTY if name not in ELSEWHERE]
    + [(name, torch.bfloat16) for name in FAULTY if name in IN_16_BITS],
    ids=str,
)
def test_a_faulty_setup_gives_exactly_its_faults(name, dtype):
    setup, expected = FAULTY[name]
    result = checked(setup(Parts(dtype)))
    assert kinds(result.faults) == expected
    assert not result.ok
    assert_complete(result)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.float32) for name in SOUND if name not in ELSEWHERE]
    + [(name, torch.bfloat16) for name in SOUND if name in IN_16_BITS],
    ids=str,
)
def test_a_sound_setup_gives_no_fault(name, dtype):
    result = checked(SOUND[name](Parts(dtype)))
    assert result.ok, result
    assert "padding_changes_output" in result.passed
    assert ("examples_see_each_other" in result.passed) == (name != "stock_blocks_with_empty_documents")
    assert_complete(result)


@pytest.mark.parametrize(
    ("setup", "family", "side", "task"),
    [
        (setups.lm_collator_with_eos_as_pad, "gpt2", "right", "causal_lm"),
        (setups.left_padding_on_gpt2, "gpt2", "left", None),
        (setups.left_padding_on_llama, "llama", "left", None),
        (setups.left_padding_on_t5, "t5", "left", None),
        (setups.labels_copied_from_padded_ids, "gpt2", "right", None),
        (setups.tags_padded_with_zero, "bert", "right", None),
        (setups.targets_padded_by_the_tokenizer, "t5", "right", None),
        (setups.mask_left_out_of_the_format, "bert", "right", None),
    ],
)
def test_where_the_fix_is_hfpads_collator_it_works(setup, family, side, task):
    trainer = setup(PARTS)
    is_advised = all("hfpad.Collator" in fault.fix for fault in hfpad.check(trainer).faults)
    tok = hfpad.AutoTokenizer.from_pretrained(NAMES[setups.TOKENIZERS[family]], padding_side=side)
    tok.configure(trainer.model)
    trainer.data_collator = hfpad.Collator(tok, task=task)
    assert hfpad.check(trainer).ok == is_advised


def randomness():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


def torch_stream(parts):
    class Shuffled(torch.utils.data.IterableDataset):
        def __init__(self, rows):
            self.rows, self.random = list(rows), random.Random(0)

        def __iter__(self):
            self.random.shuffle(self.rows)
            return iter(self.rows)

    trainer = setups.classifier(parts)
    trainer.train_dataset = Shuffled(trainer.train_dataset)
    return trainer


def random_transform(parts):
    trainer, generator = setups.classifier(parts, remove_unused_columns=False), np.random.default_rng(0)
    trainer.train_dataset.set_transform(lambda rows: {**rows, "labels": generator.permutation(rows["labels"])})
    return trainer


@pytest.mark.parametrize(
    "setup",
    [
        *(setups.masked_lm_under_accumulation, setups.stock_masked_stream, setups.hfpad_masked_stream, torch_stream),
        *(setups.stock_lora_under_accumulation, setups.tag_recipe, setups.hfpad_with_labels_in_another_order),
        *(random_transform, setups.sft, setups.dpo_with_lora, twins.class_weights_in_hfpads_trainer),
        twins.grpo_as_it_comes,
    ],
)
def test_training_afterwards_is_the_same(setup):
    runs = []
    for is_checked in (True, False):
        transformers.set_seed(0)
        trainer = setup(PARTS)
        trainer.args.max_steps, trainer.args.logging_steps = 1 if setup.__name__ in OF_TRL else 2, 1
        before, start = randomness(), copy.deepcopy(trainer.model.state_dict())
        if is_checked:
            result = hfpad.check(trainer)
            assert "padding_changes_output" in result.passed
            assert result.ok == (setup.__name__ not in FAULTY)
            assert randomness() == before
        trainer.train()
        logs = [
            {key: value for key, value in log.items() if not re.search("second|time", key)}
            for log in trainer.state.log_history
        ]
        runs.append((trainer.model.state_dict(), logs[:-1]))
    torch.testing.assert_close(runs[0][0], runs[1][0], rtol=0, atol=0)
    assert runs[0][1] == runs[1][1] != []
    assert any(not torch.equal(start[name], weight) for name, weight in runs[1][0].items())


def test_a_loops_gradients_modes_rows_and_loader_are_left_alone():
    tokenizer, model = PARTS.tokenizer("bert"), PARTS.model("bert", "ForSequenceClassification")
    rows = list(table(tokenizer, labels=[0, 1] * 4))

    def collate(features):
        labels = torch.tensor([feature.pop("labels") for feature in features])
        return {**tokenizer.pad(features, return_tensors="pt"), "labels": labels}

    def loader():
        generator = torch.Generator().manual_seed(1)
        return torch.utils.data.DataLoader(copy.deepcopy(rows), 4, True, collate_fn=collate, generator=generator)

    model(**next(iter(loader()))).loss.backward()
    model.bert.embeddings.eval()
    before = [weight.grad.clone() for weight in model.parameters()], [module.training for module in model.modules()]
    used = loader()
    assert "padding_changes_output" in hfpad.check(model, dataset=used).passed
    torch.testing.assert_close([weight.grad for weight in model.parameters()], before[0], rtol=0, atol=0)
    assert [module.training for module in model.modules()] == before[1]
    torch.testing.assert_close(list(used), list(loader()))


def test_it_uses_up_no_warning_and_adds_to_no_ledger():
    tok = hfpad.AutoTokenizer.from_pretrained(NAMES["bert"])

    def collate(texts):
        return tok(texts, padding=True, truncation=True, max_length=8, return_tensors="pt")

    assert hfpad.check(PARTS.model("bert", "ForSequenceClassification"), dataset=TEXTS, collator=collate).ok
    assert tok.ledger == hfpad.Ledger()
    with pytest.warns(HfpadWarning, match="only warning"):
        collate(TEXTS)

    model = PARTS.model("gpt2", "ForSequenceClassification")
    tok = hfpad.PolicyTokenizer(PARTS.tokenizer("gpt2"), model=model)
    rows, collator = list(table(PARTS.tokenizer("gpt2"), eos=True, labels=[0, 1] * 4)), hfpad.Collator(tok)
    hfpad.check(model, dataset=rows, collator=collator)
    with pytest.warns(HfpadWarning, match="ends in the pad token"):
        collator(rows)


def test_a_stream_that_can_be_read_only_once_is_not_read():
    class Once(torch.utils.data.IterableDataset):
        def __init__(self, rows):
            self.rows = iter(rows)

        def __iter__(self):
            yield from self.rows

    trainer = setups.classifier(PARTS, max_steps=1)
    rows = list(trainer.train_dataset)
    trainer.train_dataset = Once(rows)
    with pytest.warns(HfpadWarning, match="could run none of its checks"):
        result = hfpad.check(trainer)
    assert (result.not_run.keys(), list(trainer.train_dataset)) == (KINDS, rows)
    assert not result.ok
    assert "padding_changes_output" in hfpad.check(trainer, dataset=rows).passed


def test_an_endless_stream_is_read_in_part():
    read = torch.zeros(())  # A list would be restored.

    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                read.add_(1)
                yield {"input_ids": [101, 2748, 102], "labels": 0}

    assert hfpad.check(PARTS.model("bert", "ForSequenceClassification"), dataset=Endless()).ok
    assert read == 512


@pytest.mark.parametrize("setup", [setups.classifier, setups.tagger])
@pytest.mark.parametrize("divides", [False, True])
def test_the_verdict_on_accumulation_is_that_of_real_training(setup, divides):
    """With the fix for a mean over rows, which is not enough for a tagger."""
    norms = []
    for rows, steps in [(8, 1), (4, 2)]:
        options = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": steps}
        trainer = setup(PARTS, max_steps=1, logging_steps=1, train_sampling_strategy="sequential", **options)
        trainer.train_dataset = sorted(trainer.train_dataset, key=lambda row: len(row["input_ids"]))
        trainer.model_accepts_loss_kwargs &= not divides
        for module in trainer.model.modules():
            module.p = 0  # dropout
        result = hfpad.check(trainer)
        trainer.train()
        norms.append(trainer.state.log_history[0]["grad_norm"])
    assert result.ok == (norms[0] == pytest.approx(norms[1], rel=1e-4))
    assert result.ok == (divides and setup is setups.classifier)


@pytest.mark.parametrize("settings", [{}, {"use_cache": True}, {"use_cache": True, "gradient_checkpointing": True}])
def test_the_verdict_on_flattening_is_that_of_real_training(settings):
    losses = []
    for collator in (DataCollatorForSeq2Seq, lambda _: DataCollatorWithFlattening()):
        model = PARTS.model("llama")
        for layer in model.model.layers:
            layer.self_attn.attention_dropout = 0
        trainer = setups.language_model(PARTS, "llama", collator, model=model, max_steps=1, **settings)
        if IS_LOWEST:  # Its Trainer counts each padded row's first label as a target.
            trainer.model_accepts_loss_kwargs = False
        result = hfpad.check(trainer)
        losses.append(trainer.train().training_loss)
    assert result.ok == (losses[0] == pytest.approx(losses[1], rel=1e-5))


def test_the_order_of_predictions_is_the_real_one():
    trainer = setups.grouping_by_length(PARTS)
    with pytest.warns(HfpadWarning, match="predictions_out_of_order"):
        place, row = re.search(
            r"prediction (\d+) is that of row (\d+)", hfpad.check(trainer).faults[0].evidence
        ).groups()
    grouped = trainer.predict(trainer.train_dataset).predictions
    trainer.args.train_sampling_strategy = "random"
    np.testing.assert_allclose(
        grouped[int(place)], trainer.predict(trainer.train_dataset).predictions[int(row)], atol=1e-4
    )
    assert hfpad.check(trainer).ok


def test_evidence_has_the_measured_size():
    lengths = [len(ids) for ids in table(PARTS.tokenizer("gpt2"), eos=True)["input_ids"]]
    padding, result = 32 * 8 - sum(lengths), checked(setups.labels_copied_from_padded_ids(PARTS))
    assert f"{padding} of {31 * 8} labels. In row 0 there are {32 - lengths[0]}" in evidence(
        result, "padding_is_trained"
    )
    grouped = 4 * (sorted(lengths)[3] + max(lengths))
    assert re.findall(r"\d+%", evidence(result, "padding_waste")) == [
        f"{share:.0%}" for share in (padding / 256, 1 - sum(lengths) / grouped, 1 - grouped / 256)
    ]

    for setup, pattern in [
        (setups.classes_numbered_from_one, "4 of 8 labels are 2, such as in row [1357]"),
        (setups.labels_in_another_order_than_the_head, "4 of 8 labels are 0, such as in row [0246]"),
    ]:
        assert re.search(pattern, evidence(checked(setup(PARTS)), "label_names_disagree"))

    trainer = setups.classifier(PARTS, "left", per_device_train_batch_size=2)
    rows = list(trainer.train_dataset)[:2]
    with torch.no_grad():
        alone = torch.cat([trainer.model.eval()(**trainer.data_collator([row])).logits for row in rows])
        change = trainer.model(**trainer.data_collator(rows)).logits[0] - alone[0]
    size = change.square().mean().sqrt() / alone.square().mean().sqrt()
    [percent] = re.findall(
        r"row 0 gives outputs that differ by (\d+)%", hfpad.check(trainer, dataset=rows).faults[0].evidence
    )
    assert int(percent) == pytest.approx(100 * float(size), rel=0.05)


def test_notes():
    chats, replies = checked(setups.sft(PARTS)), checked(setups.sft_on_replies(PARTS))
    assert kinds(chats.notes) == {"shared_prefixes", "prompt_is_trained"}
    assert chats.ok
    assert replies.ok
    assert "prompt_is_trained" in replies.passed
    columns = {"prompt": setups.QUESTIONS, "completion": [f" {reply}" for reply in setups.REPLIES]}
    assert "prompt_is_trained" in kinds(checked(PARTS.trl("SFT", columns, completion_only_loss=False)).notes)

    tokenizer, model = PARTS.tokenizer("gpt2"), PARTS.model("gpt2")
    rows = [{"input_ids": [1, 2, 3, 4, 5, 6, 7 + row, 8, 50256]} for row in range(4)]
    result = checked(setups.loop(model, rows, DataCollatorForSeq2Seq(tokenizer)))
    assert "50% of the tokens: 18 of 36" in evidence(result, "shared_prefixes")

    cut = sum(len(ids) > 12 for ids in table(tokenizer, eos=True)["input_ids"])
    rows = table(tokenizer, eos=True, labels=list, truncation=True, max_length=12)
    result = checked(setups.loop(model, rows, DataCollatorForSeq2Seq(tokenizer)))
    assert f"{cut} of 8 examples have exactly 12 tokens" in evidence(result, "rows_at_the_limit")
    assert "shared_prefixes" in checked(setups.hfpad_sharing_prefixes(PARTS)).passed
    assert not checked(setups.stock_lora_under_accumulation(PARTS)).notes


def test_what_cannot_run_is_never_passed():
    result = checked(setups.pad_token_added_without_resizing(PARTS))
    assert "outside its vocabulary" in result.not_run["padding_changes_output"]

    model, options = setups.decoder_classifier_with_another_pad_id(PARTS)
    model.config.pad_token_id = None
    with pytest.warns(HfpadWarning, match="could not look for padding_changes_output. It failed with ValueError"):
        result = hfpad.check(model, **options)
    assert "It failed with ValueError" in result.not_run["padding_changes_output"]
    assert not result.ok
    assert "your own loop" in result.not_applicable["loss_depends_on_accumulation"]

    result = hfpad.check(PARTS.model("bert", "ForSequenceClassification"), dataset=[{"input_ids": [101, 101, 102]}])
    assert "no tokenizer" in result.not_run["double_bos"]
    assert not result.ok
    assert re.match(
        r"hfpad.check found no fault in 1 row \(1 batch\), but could not run 1 check.\n\nNOT CH", str(result)
    )

    result = hfpad.check(model, dataset=[{"input_values": [0.5, 0.1]}] * 4)
    assert (result.passed, result.not_run["double_bos"]) == ([], "The batches have no tensor of input_ids.")


def test_the_time_series_recipe_has_no_tokens_to_check():
    rows = datasets.Dataset.from_dict({"frames": [[[0.5, 0.1]] * steps for steps in (1, 4, 2)], "label": [0, 1, 0]})
    result = hfpad.check(torch.nn.GRU(2, 4), dataset=hfpad.make_loader(rows, hfpad.Policy(), batch_size=2))
    assert (result.ok, result.faults, result.passed) == (False, [], [])
    assert_complete(result)


def test_a_model_of_ones_own():
    class Mean(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = torch.nn.Embedding(30522, 4)

        def forward(self, input_ids, **others):
            return self.embedding(input_ids).mean(1)

    tok = PARTS.tok("bert")
    assert kinds(hfpad.check(Mean(), dataset=TEXTS, collator=tok).faults) == {"padding_changes_output"}


def test_the_result_shows_itself_and_text_stays_text():
    tokenizer = PARTS.tokenizer("gpt2")
    rows = table(tokenizer, ["<img src=x> [red]\x1b[2J"] * 2, eos=True)
    result = checked(setups.loop(PARTS.model("gpt2"), rows, setups.stock_lm(tokenizer)))
    console = Console(file=io.StringIO(), width=200)
    console.print(result)
    for text in (str(result), console.file.getvalue()):
        assert re.match(r"hfpad.check found 1 fault .*\n\nFAULT stop_token_not_trained\n", text)
        assert r"<⟦img src=x> [red]\x1b[2J⟧<|endoftext|>" in text
        assert "Does not apply: label_names_disagree. The model is no classifier." in text
    assert "&lt;⟦img src=x&gt;" in result._repr_html_()


def test_bad_arguments():
    trainer = setups.classifier(PARTS)
    model, rows = trainer.model, trainer.train_dataset
    for subject, options, message in [
        ("gpt2", {}, "a Trainer or a model"),
        (model, {}, "one dataset"),
        (model, {"dataset": datasets.DatasetDict(train=rows)}, "one dataset"),
        (model, {"dataset": iter(rows)}, "a dataset, a list or a DataLoader"),
        (model, {"dataset": []}, "no batch"),
        (model, {"dataset": rows}, r"collator fails on rows \d.*sequence of length"),
        (model, {"dataset": rows, "tokenizer": "bert"}, "tokenizer must be"),
        (model, {"dataset": rows, "batch_size": 0}, "batch_size"),
        (trainer, {"collator": print}, "has its own collator"),
    ]:
        with pytest.raises(HfpadError, match=message):
            hfpad.check(subject, **options)
