"""The mixin on trainers that generate, pair rows or make their own batches gives their own gradient, or refuses."""

import copy
import importlib

import datasets
import pytest
import torch
import transformers

import hfpad
from hfpad import HfpadError, HfpadWarning
from tests.support import assert_close
from tests.training.jobs import arguments, job, small_model, weights
from tests.training.test_trl import HAS_TRL, PAIRS, PROMPTS, REPLIES, WORDS, build, small_tokenizer, trl

needs_trl = pytest.mark.skipif(not HAS_TRL, reason="needs TRL 1, which needs later releases than the lowest")
pytestmark = pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")

PLAIN = {"bf16": False, "gradient_checkpointing": False}
ROLLOUTS = {"num_generations": 8, "max_completion_length": 8, "beta": 0.1}
CHATS = [
    [{"role": "user", "content": p}, {"role": "assistant", "content": r}] for p, r in zip(PROMPTS, REPLIES, strict=True)
]


def decoder(seed=0):
    ids = {"pad_token_id": small_tokenizer().pad_token_id, "eos_token_id": small_tokenizer().eos_token_id}
    model = copy.deepcopy(small_model("llama", "ForCausalLM", vocab_size=320, **ids))
    generator = torch.Generator().manual_seed(seed)
    for each in model.parameters() if seed else ():
        each.data += torch.randn(each.shape, generator=generator) / 10
    return model


def mixed(kind):
    return type(f"Mixed{kind.__name__}", (hfpad.TrainerMixin, kind), {})


def length_reward(completions, **_):
    return [float(len(completion)) for completion in completions]


def long_prompts():
    """Four prompts of about 90 tokens, which begin differently."""
    texts = [" ".join((WORDS[start:] + WORDS * 9)[:99]) for start in range(4)]
    return [
        small_tokenizer().decode(small_tokenizer()(text)["input_ids"][: 88 + number])
        for number, text in enumerate(texts)
    ]


def trl_trainer(name, folder, wrap=lambda kind: kind, settings=None, **extra):
    """One step, in several micro-batches."""
    library = trl if hasattr(trl, f"{name}Trainer") else importlib.import_module(f"trl.experimental.{name.lower()}")
    options = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "train_sampling_strategy": "sequential",
    }
    rows, given = {"prompt": long_prompts()}, {}
    if name in ("GRPO", "RLOO"):
        (model := decoder()).save_pretrained(folder / "model")  # TRL loads its reference model from there.
        model.config.name_or_path = str(folder / "model")
        options = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4, **ROLLOUTS}
        given = {"model": model, "reward_funcs": length_reward}
    elif name == "Distillation":
        options, given = (
            {**options, "gradient_accumulation_steps": 2, "max_completion_length": 8},
            {"teacher_model": decoder(1)},
        )
    elif name == "KTO":
        rows = {"prompt": PROMPTS, "completion": REPLIES, "label": [True, False] * 3 + [True]}
        given = {"ref_model": decoder(1)}
    elif name == "GKD":
        options, rows, given = {**options, "lmbda": 0.0}, {"messages": CHATS[:6]}, {"teacher_model": decoder(1)}
    else:
        options, rows = {**options, "remove_unused_columns": False}, {key: PAIRS[key][:6] for key in PAIRS}
    args = arguments(
        folder, getattr(library, f"{name}Config"), **{"max_steps": 1, **PLAIN, **options, **(settings or {})}
    )
    given = {"model": decoder(), **given, "processing_class": copy.deepcopy(small_tokenizer()), **extra}
    return wrap(getattr(library, f"{name}Trainer"))(args=args, train_dataset=datasets.Dataset.from_dict(rows), **given)


def change(trainer):
    before = weights(trainer.model)
    trainer.train()
    assert (weights(trainer.model) - before).abs().max() > 1e-3
    return weights(trainer.model) - before


def watch_tokens(model, *, with_gradient):
    """The list of the tokens that each pass computes, outside generation."""
    tokens = []

    def count(module, inputs, output):
        if torch.is_grad_enabled() == with_gradient and inputs[0].shape[1] > 50:
            tokens.append(inputs[0].shape[:2].numel())

    model.model.layers[0].mlp.register_forward_hook(count)
    return tokens


@needs_trl
@pytest.mark.parametrize("name", ["GRPO", "RLOO", "Distillation", "KTO"])
def test_a_trainer_that_makes_its_own_batches_keeps_its_gradient(name, tmp_path):
    expected = change(trl_trainer(name, tmp_path))
    for options in ({}, {"share_prefixes": True}):
        assert_close(change(trl_trainer(name, tmp_path, mixed, **options)), expected)
    for option in ("max_tokens", "global_batch_size"):
        with pytest.raises(
            HfpadError, match=f"{option} cannot be used.*{'its order' if name == 'KTO' else 'own batches'}"
        ):
            trl_trainer(name, tmp_path, mixed, **{option: 64})


@needs_trl
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss_type": "grpo"},
        {"steps_per_generation": 4, "gradient_accumulation_steps": 2, "max_steps": 2, "learning_rate": 0.1},
    ],
)
def test_grpo_computes_a_prompt_once(settings, tmp_path):
    results = []
    for options in ({}, {"wrap": mixed, "share_prefixes": True}):
        trainer = trl_trainer("GRPO", tmp_path, settings=settings, **options)
        policy, reference = (
            watch_tokens(trainer.model, with_gradient=True),
            watch_tokens(trainer.ref_model, with_gradient=False),
        )
        results.append((change(trainer), sum(policy), sum(reference)))
    (plain, *plain_tokens), (shared, policy, reference) = results
    assert_close(shared, plain)
    assert 0 < policy <= plain_tokens[0] * (1 / 2 if "max_steps" in settings else 1 / 3)
    assert 0 < reference <= plain_tokens[1] / 3
    assert trainer.state.log_history[-1]["computed_share"] < 1 / 2


@needs_trl
def test_grpo_with_a_loss_by_micro_batch_keeps_its_micro_batches(tmp_path):
    settings = {"loss_type": "bnpo"}
    with pytest.warns(HfpadWarning, match="stay scattered.*bnpo"):
        shared = change(trl_trainer("GRPO", tmp_path, mixed, settings, share_prefixes=True))
    assert_close(shared, change(trl_trainer("GRPO", tmp_path, settings=settings)))


WHOLE = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 1}


@needs_trl
@pytest.mark.parametrize("max_tokens", [None, 200])
def test_gkd_gives_the_gradient_of_one_batch(max_tokens, tmp_path):
    trainer = trl_trainer("GKD", tmp_path, mixed, {"gradient_accumulation_steps": 9}, max_tokens=max_tokens)
    sizes = [batch["input_ids"].numel() for batch in trainer.get_train_dataloader()]
    assert len(sizes) > 1
    assert max(sizes) <= (max_tokens or 999)
    assert_close(change(trainer), change(trl_trainer("GKD", tmp_path, settings=WHOLE)))


@needs_trl
@pytest.mark.parametrize("name", ["ORPO", "CPO"])
def test_a_loss_with_two_denominators_is_accumulated_as_in_stock(name, tmp_path):
    assert_close(change(trl_trainer(name, tmp_path, mixed, WHOLE)), change(trl_trainer(name, tmp_path, settings=WHOLE)))
    with pytest.warns(HfpadWarning, match="depends on the batch size"):
        accumulated = change(trl_trainer(name, tmp_path, mixed))
    assert_close(accumulated, change(trl_trainer(name, tmp_path)))
    batches = list(trl_trainer(name, tmp_path, mixed, max_tokens=150).get_train_dataloader())
    sizes = [2 * max(batch[f"{side}_input_ids"].numel() for side in ("chosen", "rejected")) for batch in batches]
    assert 75 < max(sizes) <= 150


@needs_trl
@pytest.mark.parametrize(("name", "is_stream"), [("sft", False), ("sft", True), ("dpo", False), ("reward", False)])
def test_what_trl_cuts_is_in_the_ledger(name, is_stream, tmp_path):
    from tests.training.test_trl import JOBS, ROWS

    small_tokenizer().save_pretrained(tmp_path)
    rows, tok = datasets.Dataset.from_dict(ROWS[JOBS[name][0]]), hfpad.AutoTokenizer.from_pretrained(tmp_path)

    def tokens(trainer):
        return sum(int(batch["attention_mask"].sum()) for batch in trainer.get_eval_dataloader())

    options, limit = {"max_steps": 1, "pad_to_multiple_of": None}, 27 if name == "reward" else 14
    whole = tokens(build(name, tmp_path, mixed=False, options={**options, "max_length": None}))
    kept = tokens(build(name, tmp_path, mixed=False, options={**options, "max_length": limit}))
    rows = rows.to_iterable_dataset() if is_stream else rows
    with pytest.warns(HfpadWarning, match="max_length of its own arguments"):  # noqa: PT031
        trainer = build(name, tmp_path, options={**options, "max_length": limit}, rows=rows, tokenizer=tok)
        trainer.get_eval_dataloader()  # It looks at a stream's first row, and every reading counts.
        before = trainer.ledger.tokens_dropped
        tokens(trainer)
    dropped = trainer.ledger.tokens_dropped - before if is_stream else before / 2  # It is both of the datasets.
    assert dropped == whole - kept > 0
    assert tok.ledger.tokens_dropped == trainer.ledger.tokens_dropped
    assert tok.ledger.tokens_in > tok.ledger.tokens_dropped


@needs_trl
@pytest.mark.parametrize("name", ["ORPO", "GKD"])
def test_cuts_that_are_made_elsewhere_are_counted(name, tmp_path):
    def tokens(trainer):
        masks = (
            value
            for batch in trainer.get_train_dataloader()
            for key, value in batch.items()
            if key.endswith("attention_mask") and not key.startswith("prompt")
        )
        return sum(int(mask.sum()) for mask in masks)

    settings = {"max_length": 20 if name == "ORPO" else 90}
    with pytest.warns(HfpadWarning, match="max_length of its own arguments"):
        trainer = trl_trainer(name, tmp_path, mixed, settings)
    assert trainer.ledger.tokens_dropped == tokens(trl_trainer(name, tmp_path)) - tokens(trainer) > 0


def test_sentence_transformers_keeps_its_sampler_and_its_gradient(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    model, tokenizer, _ = job("classification")
    model.bert.save_pretrained(tmp_path), tokenizer.tokenizer.save_pretrained(tmp_path)
    rows = {
        "anchor": [f"t{5 + row // 2} t9" for row in range(8)],
        "positive": [f"t{20 + row} " * (1 + row) for row in range(8)],
    }

    def trainer_of(kind, **options):
        encoder = library.SentenceTransformer(str(tmp_path), device="cpu")
        settings = {
            "batch_sampler": "no_duplicates",
            "per_device_train_batch_size": 4,
            "gradient_accumulation_steps": 2,
        }
        args = arguments(str(tmp_path / "out"), library.SentenceTransformerTrainingArguments, **settings)
        loss = importlib.import_module(
            "sentence_transformers.sentence_transformer.losses"
        ).MultipleNegativesRankingLoss(encoder)
        return kind(
            encoder, args, datasets.Dataset.from_dict(rows), datasets.Dataset.from_dict(rows), loss=loss, **options
        )

    ours, theirs = (trainer_of(wrap(library.SentenceTransformerTrainer)) for wrap in (mixed, lambda kind: kind))
    assert all(len(batch["anchor_input_ids"].unique(dim=0)) == 4 for batch in ours.get_train_dataloader())
    assert_close(change(ours), change(theirs))
    assert_close(ours.evaluate()["eval_loss"], theirs.evaluate()["eval_loss"])
    with pytest.raises(HfpadError, match=r"max_tokens cannot be used.*its own batches"):
        trainer_of(mixed(library.SentenceTransformerTrainer), max_tokens=64)


@needs_trl
def test_a_loader_that_only_hands_on_its_parents_is_not_its_own(tmp_path):
    def passing_on(kind):
        class Logged(kind):
            def get_train_dataloader(self):
                return super().get_train_dataloader()

        return mixed(Logged)

    expected = change(trl_trainer("GKD", tmp_path, settings=WHOLE))
    assert_close(change(trl_trainer("GKD", tmp_path, passing_on, global_batch_size=6)), expected)


def test_a_base_class_keeps_its_own_loader(tmp_path):
    class Twice(transformers.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, 2, sampler=[3] * 4, collate_fn=self.data_collator)

    model, tokenizer, data = job("classification")
    loader = mixed(Twice)(model, arguments(tmp_path), None, data, processing_class=tokenizer).get_train_dataloader()
    assert [ids for batch in loader for ids in batch["input_ids"].tolist()] == [data[3]["input_ids"]] * 4
