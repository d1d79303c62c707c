"""A Trainer without padding: when it shares prefixes, and that its steps stay those of the rows alone."""

import datasets
import pytest

import hfpad
from hfpad import Padding, Policy, PolicyTokenizer, padding_free
from hfpad.modeling.padding_free.flattening import shares_prefixes
from tests.modeling.families import WORDS, build, word_tokenizer
from tests.modeling.flat_support import TREE, distinct_tokens, embedded_shapes, examples
from tests.training.jobs import arguments
from tests.training.test_trainer import check_step

TOKENS = sum(len(row["input_ids"]) for row in TREE)


class OwnLoss(hfpad.Trainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs)


def tokenizer(padding="free"):
    return PolicyTokenizer(word_tokenizer(closes=False), Policy(padding=Padding(padding)))


def dataset(rows):
    return datasets.Dataset.from_list([{**row, "labels": row["input_ids"]} for row in rows])


@pytest.mark.parametrize(
    ("kind", "padding", "share_prefixes", "computed"),
    [
        ("llama", "free", None, distinct_tokens(TREE)),
        ("llama", "free", False, TOKENS),
        ("llama", "longest", True, distinct_tokens(TREE)),
        ("lfm2", "free", None, TOKENS),
    ],
)
def test_a_step_under_gradient_checkpointing(kind, padding, share_prefixes, computed, tmp_path):
    model = build(kind, "CausalLM")
    model.gradient_checkpointing_enable()
    with embedded_shapes(model) as shapes:
        check_step("causal", model, tokenizer(padding), dataset(TREE), tmp_path, {}, share_prefixes=share_prefixes)
    assert shapes[-1] == (1, computed)


@pytest.mark.parametrize(
    ("kind", "dropout", "neftune", "shares"),
    [
        (hfpad.Trainer, 0.1, None, True),
        (OwnLoss, 0.0, None, True),
        (OwnLoss, 0.1, None, False),
        (OwnLoss, 0.0, 5, False),
    ],
)
def test_it_shares_unasked_only_where_the_expected_gradient_stays(kind, dropout, neftune, shares, tmp_path):
    model, args = (
        build("llama", "CausalLM", attention_dropout=dropout),
        arguments(tmp_path, neftune_noise_alpha=neftune),
    )
    kind(model, args, processing_class=tokenizer())
    assert shares_prefixes(model) == shares


@pytest.mark.parametrize("padding", ["free", "longest"])
@pytest.mark.parametrize("share_prefixes", [None, False])
def test_a_model_that_was_set_to_share_goes_on_unless_told_not_to(padding, share_prefixes, tmp_path):
    model = padding_free(build("llama", "CausalLM", attention_dropout=0.1), share_prefixes=True)
    OwnLoss(model, arguments(tmp_path), processing_class=tokenizer(padding), share_prefixes=share_prefixes)
    assert shares_prefixes(model) == (share_prefixes is None)


def test_neftune_on_64_rows_is_as_strong_as_on_each_alone(tmp_path):
    model, noises = build("llama", "CausalLM"), []
    args = arguments(tmp_path, neftune_noise_alpha=5, per_device_train_batch_size=64, learning_rate=0)
    trainer = hfpad.Trainer(
        model, args, train_dataset=dataset(examples([10] * 64, WORDS)), processing_class=tokenizer()
    )
    embedding, seen = model.get_input_embeddings(), []
    embedding.register_forward_pre_hook(lambda _, args: seen.append(embedding.weight[args[0]]))
    model.model.layers[0].register_forward_pre_hook(lambda _, args: noises.append(args[0] - seen[-1]))
    trainer.train()
    assert noises[-1].shape[:2] == (1, 640)
    assert noises[-1].abs().max().item() == pytest.approx(5 / (10 * embedding.embedding_dim) ** 0.5, rel=0.01)
