"""`TrainerMixin` on TRL's trainers takes the step that they take on one batch of all rows."""

import copy
from functools import cache

import datasets
import pytest
import torch

import hfpad
from hfpad.modeling.last_token import read_last_token
from tests.support import LONG, assert_close, expects_losses, stock
from tests.training.jobs import arguments, small_model, weights

try:
    import trl

    HAS_TRL = int(trl.__version__.split(".")[0]) >= 1
except ImportError:
    HAS_TRL = False
pytestmark = pytest.mark.skipif(not HAS_TRL, reason="needs TRL 1, which needs later releases than the lowest")

WORDS = LONG.split()
PROMPTS = [" ".join(WORDS[: 1 + row * 5 % 11]) for row in range(7)]
REPLIES = [" " + " ".join(WORDS[row * 3 % 11 :]) for row in range(7)]
PAIRS = {"prompt": PROMPTS, "chosen": REPLIES, "rejected": REPLIES[3:] + REPLIES[:3]}
ROWS = {"SFT": {"prompt": PROMPTS, "completion": REPLIES}, "DPO": PAIRS, "Reward": PAIRS}
JOBS = {
    "sft": ("SFT", {}),
    "sft_padding_free": ("SFT", {"padding_free": True, "max_length": None}),
    "sft_packing": ("SFT", {"packing": True, "max_length": 32}),
    "dpo": ("DPO", {}),
    "dpo_cut": ("DPO", {"max_length": 14, "precompute_ref_log_probs": True}),
    "reward": ("Reward", {}),
}
SMALL = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 99}


@cache
def small_tokenizer():
    """A real tokenizer with few tokens, since TRL hashes it for each `map`."""
    return stock("smollm").train_new_from_iterator([LONG] * 9, 320, show_progress=False)


def build(name, folder, *, mixed=True, options=SMALL, rows=None, tokenizer=None, **extra):
    """A trainer whose arguments all go by position."""
    method, settings = JOBS[name]
    head = "ForSequenceClassification" if method == "Reward" else "ForCausalLM"
    model = copy.deepcopy(
        small_model("llama", head, num_labels=1, vocab_size=320, pad_token_id=small_tokenizer().pad_token_id)
    )
    read_last_token(model, small_tokenizer())  # as `configure` does; else a plain classifier skips an EOS that pads
    models = [model, copy.deepcopy(model)] if method == "DPO" else [model]
    settings = {"bf16": False, "gradient_checkpointing": False, "pad_to_multiple_of": 4, **settings, **options}
    args = arguments(folder, getattr(trl, f"{method}Config"), **settings)
    kind = getattr(trl, f"{method}Trainer")
    kind = type("Mine", (hfpad.TrainerMixin, kind), {}) if mixed else kind
    rows = rows or datasets.Dataset.from_dict(ROWS[method])
    return kind(*models, args, None, rows, rows, tokenizer or small_tokenizer(), **extra)


def step(trainer):
    """The loss of one step, the evaluation loss before it, and the weights after it, as one vector."""
    before = trainer.evaluate()["eval_loss"]
    return torch.cat([torch.tensor([before, trainer.train().training_loss]), weights(trainer.model)])


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    @cache
    def plain(name):
        trainer = build(name, tmp_path_factory.mktemp(name), mixed=False, options={})
        return trainer.data_collator, step(trainer)

    return plain


@expects_losses
@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("max_tokens", [None, 64, "auto"])
def test_the_step_is_the_plain_trainers(name, max_tokens, plain, tmp_path):
    trainer, (collator, expected) = build(name, tmp_path, max_tokens=max_tokens), plain(name)
    assert trainer.data_collator == collator
    sizes = [batch["input_ids"].numel() for batch in trainer.get_train_dataloader()]
    assert len(sizes) > 1
    assert max_tokens != 64 or 32 < max(sizes) <= 64
    assert_close(step(trainer), expected)
    if name.startswith("sft"):
        real = sum(map(len, trainer.train_dataset["input_ids"]))
        assert_close(trainer.state.log_history[-1]["padding_share"], 1 - real / sum(sizes))


@pytest.mark.parametrize(
    ("name", "policy"), [("sft", hfpad.Policy(64, padding=hfpad.Padding("free"))), ("dpo", None), ("reward", None)]
)
@pytest.mark.parametrize("batching", [{"max_tokens": 64}, {"mixed": False, "options": {}}], ids=["mixed", "plain"])
def test_with_hfpads_tokenizer(name, policy, batching, plain, tmp_path):
    small_tokenizer().save_pretrained(tmp_path)
    tok = hfpad.AutoTokenizer.from_pretrained(tmp_path, policy)
    assert_close(step(build(name, tmp_path, tokenizer=tok, **batching)), plain(name)[1])
    assert tok.ledger.tokens_in > tok.ledger.tokens_dropped == 0


@pytest.mark.parametrize("name", ["sft_padding_free", "dpo", "reward"])
def test_a_stream(name, plain, tmp_path):
    rows = datasets.Dataset.from_dict(ROWS[JOBS[name][0]]).to_iterable_dataset()
    trainer = build(name, tmp_path, options={**SMALL, "max_steps": 1}, rows=rows, max_tokens=64)
    assert_close(step(trainer), plain(name)[1])


@pytest.mark.parametrize("name", ["dpo", "reward"])
def test_pairs_are_grouped_by_their_longer_sequence(name, tmp_path):
    trainer = build(name, tmp_path, options={**SMALL, "train_sampling_strategy": "group_by_length"})
    batches = [batch["attention_mask"].sum(1).view(2, -1).amax(0).tolist() for batch in trainer.get_eval_dataloader()]
    lengths = [length for batch in batches for length in batch]
    assert lengths == sorted(lengths, reverse=True)


def test_predictions_for_pairs_are_laid_out_as_the_plain_trainers(tmp_path):
    rows = datasets.Dataset.from_dict(PAIRS).take(6)  # Of a last batch that is short, the plain trainer drops a part.
    ours, theirs = (build("reward", tmp_path, rows=rows, **each) for each in ({"max_tokens": 64}, {"mixed": False}))
    assert_close(*(trainer.predict(trainer.eval_dataset).predictions for trainer in (ours, theirs)))


def test_a_budget_under_the_collators_rounding_is_raised_with_a_warning(tmp_path):
    trainer = build("dpo", tmp_path, options={"pad_to_multiple_of": 128}, max_tokens=100)
    with pytest.warns(hfpad.HfpadWarning, match="pads the longest row to 256 tokens, over max_tokens=100"):
        assert {batch["input_ids"].shape for batch in trainer.get_train_dataloader()} == {(2, 128)}


def run_uneven_pairs(folder):
    """Steps in which two ranks have different numbers of pairs, which TRL gathers for its logs."""
    return [step(build(name, folder, max_tokens=100)) for name in ("dpo", "reward")] if HAS_TRL else []
