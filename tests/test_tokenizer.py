import copy
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given

from hfpad import (
    Batch,
    HfpadError,
    HfpadWarning,
    Ledger,
    Padding,
    PadToken,
    Policy,
    PolicyTokenizer,
    Truncation,
    Windows,
    padding_waste,
)
from tests.support import LONG, NAMES, SHORT, TEXTS, every_tokenizer, expects_losses, plain_ids, stock, texts, tok


def test_cuts_pads_and_counts():
    with pytest.warns(HfpadWarning, match="1 row cut, 7 of 17 tokens dropped.*raise max_length") as caught:
        batch = tok(policy=Policy(8))([SHORT, LONG])
    assert caught[0].filename == __file__
    assert batch["input_ids"].tolist() == [
        [101, 15775, 2072, 2003, 2166, 102, 0, 0],
        [101, 1996, 8955, 2334, 2012, 5481, 3178, 102],
    ]
    assert batch["attention_mask"].sum(1).tolist() == [6, 8]
    assert batch.ledger == Ledger(rows_in=2, rows_out=2, rows_truncated=1, tokens_in=17, tokens_dropped=7)


def test_warns_once_and_keeps_counting():
    tokenizer = tok(policy=Policy(8))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for text in (SHORT, LONG, LONG + " again", LONG):
            tokenizer(text)
    assert len(caught) == 1
    assert (tokenizer.ledger.rows_in, tokenizer.ledger.tokens_dropped) == (4, 22)


def test_pads_to_max_length():
    mask = tok(policy=Policy(16, padding=Padding("max_length")))([SHORT, LONG])["attention_mask"]
    assert mask.shape == (2, 16)
    assert padding_waste(mask.sum(1), 16) == 11 / 32


@expects_losses
@pytest.mark.parametrize(
    ("padding", "widths"),
    [(Padding(multiple_of=8), [8, 8, 10]), (Padding("buckets", buckets=[4, 6]), [4, 6, 10])],
)
def test_no_batch_is_wider_than_max_length(padding, widths):
    tokenizer = tok(policy=Policy(10, padding=padding))
    assert [tokenizer(text)["input_ids"].shape[1] for text in ("Yes", SHORT, LONG)] == widths


@expects_losses
def test_cutting_the_middle_keeps_both_ends():
    tokenizer = tok(policy=Policy(7, truncation=Truncation(side="middle")))
    batch = tokenizer(["a b c d e f g h", "a b"], return_offsets_mapping=True)
    assert tokenizer.batch_decode(batch["input_ids"], skip_special_tokens=True) == ["a b c g h", "a b"]
    assert batch.offset_mapping[0, 1:-1, 0].tolist() == [0, 2, 4, 12, 14]
    assert batch.ledger.tokens_dropped == 3
    assert tokenizer.decode(tokenizer("a b c d", "e f g h")["input_ids"][0]) == "[CLS] a d [SEP] e h [SEP]"


def test_windows_keep_every_token_of_a_long_text():
    text = "The cat sat down here. " * 300
    batch = tok(policy=Policy(64, windows=Windows(16)))(text)
    assert len({tuple(span) for span in batch.offset_mapping.reshape(-1, 2).tolist()} - {(0, 0)}) == 1800


@expects_losses
def test_a_pair_of_huge_texts():
    batch = tok(policy=Policy(128))("word " * 20_000, "more " * 20_000)
    assert batch["input_ids"].shape == (1, 128)
    assert batch.ledger.tokens_dropped == 40_000 - 125


@pytest.mark.parametrize(
    ("policy", "columns", "message"),
    [
        (Policy.for_qa(12, 4), (["a", "a b c d e f"], [LONG, LONG]), "Row 1 has a first text of 6 tokens.*stride"),
        (Policy(8, truncation=Truncation("error")), ([SHORT, LONG],), "Row 1 has 13 tokens"),
        (Policy(8, truncation=Truncation("only_second")), ([LONG],), "no second text"),
        (Policy(8, windows=Windows(2)), ([SHORT], [LONG]), "which text to slide over"),
        (Policy(1), ([SHORT],), "The minimum is 3"),
        (Policy(3), ([SHORT], [SHORT]), "The minimum is 4"),
        (Policy(8, windows=Windows(6)), ([SHORT],), "The minimum is 9"),
        (Policy(600), ([SHORT],), "more than the 512 positions"),
        (Policy(windows=Windows(512)), ([SHORT],), "Lower the stride"),
        (Policy(), ([SHORT], [SHORT, LONG]), "text has 1 rows and text_pair has 2"),
        (Policy(), (None,), "must be a string or a list"),
        (Policy(), ({"text": [SHORT]},), "Pass one of its columns"),
    ],
)
def test_an_impossible_request_is_explained(policy, columns, message):
    with pytest.raises(HfpadError, match=message):
        tok(policy=policy)(*columns)


@pytest.mark.parametrize("bad", [None, float("nan"), 42, "a\ud800", b"bytes"])
def test_a_bad_text_is_named(bad):
    with pytest.raises(HfpadError, match="Row 1 of column 'text' is"):
        tok()([SHORT, bad])
    with pytest.raises(HfpadError, match="Row 1 of column 'text_pair' is"):
        tok()([SHORT, SHORT], [SHORT, bad])


@pytest.mark.parametrize(
    "container",
    [
        tuple,
        iter,
        np.array,
        pa.array,
        lambda t: pd.Series(t, index=[9, 3, 1, 0]),
        lambda t: datasets.Dataset.from_dict({"t": t})["t"],
    ],
)
def test_takes_any_collection_of_texts(container):
    assert torch.equal(tok()(container(TEXTS))["input_ids"], tok()(TEXTS)["input_ids"])


@pytest.mark.parametrize("policy", [Policy(), Policy.for_qa(), Policy.for_generation()])
def test_no_texts_give_an_empty_batch(policy):
    batch = tok(policy=policy)([])
    assert (batch["input_ids"].shape, batch["input_ids"].dtype, batch.ledger) == ((0, 0), torch.int64, Ledger())


def test_a_row_with_no_token_at_all_is_an_error():
    with pytest.raises(HfpadError, match="Row 0 has no tokens"):
        tok("gpt2")(["", "hi"])
    assert tok()([""])["input_ids"].tolist() == [[101, 102]]


def test_with_no_declared_limit_the_models_is_used_or_one_is_asked_for():
    unlimited = transformers.AutoTokenizer.from_pretrained(NAMES["distilbert"], model_max_length=int(1e30))
    policy = Policy(padding=Padding("max_length"))
    with pytest.raises(HfpadError, match=r"Set Policy\(max_length"):
        PolicyTokenizer(unlimited, policy)
    config = transformers.BertConfig(max_position_embeddings=40)
    assert PolicyTokenizer(unlimited, policy, model=config)(SHORT)["input_ids"].shape == (1, 40)
    assert PolicyTokenizer(unlimited)("word " * 2000)["input_ids"].shape == (1, 2002)
    with pytest.raises(HfpadError, match="fits no bucket"):
        PolicyTokenizer(unlimited, Policy(padding=Padding("buckets", buckets=[8])))(LONG)


def test_the_callers_tokenizer_is_never_changed():
    theirs = transformers.AutoTokenizer.from_pretrained(NAMES["gpt2"])
    before = theirs.backend_tokenizer.to_str()
    ours = PolicyTokenizer(theirs, Policy(8))
    assert ours(["hi", SHORT])["input_ids"][0, -1] == ours.pad_token_id == 50256
    assert ours.with_policy(Policy(pad_token=PadToken("add"))).pad_token_id == 50257
    assert ours.with_policy(Policy(pad_token=PadToken("unk"))).pad_token == theirs.unk_token
    with pytest.raises(HfpadError, match=r"no pad token. Use PadToken\('eos'\)"):
        ours.with_policy(Policy(pad_token=PadToken("error")))
    assert (theirs.pad_token, theirs.backend_tokenizer.to_str()) == (None, before)


def test_settings_shipped_in_the_backend_are_ignored():
    theirs = copy.deepcopy(stock("distilbert"))
    theirs.backend_tokenizer.enable_truncation(4)
    theirs.backend_tokenizer.enable_padding(length=40)
    assert PolicyTokenizer(theirs)(LONG)["input_ids"].shape == (1, 15)


def test_the_template_is_learned_from_any_post_processor():
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=copy.deepcopy(stock("bert").backend_tokenizer),
        pad_token="[PAD]",
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )
    theirs.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A [SEP] [CLS]:2", pair="$B:1 [SEP]:1 $A [SEP] [CLS]:2", special_tokens=[("[SEP]", 102), ("[CLS]", 101)]
    )
    for columns in (([SHORT],), ([SHORT], [LONG])):
        assert dict(PolicyTokenizer(theirs)(*columns, return_tensors=None)) == dict(theirs(*columns))


@expects_losses
@every_tokenizer
@given(texts)
def test_escaped_text_makes_no_control_token(name, text):
    reference = stock(name)
    batch = tok(name, Policy(special_text="escape"))([text], return_tensors=None)
    ids = [token for token, word in zip(batch["input_ids"][0], batch.word_ids(0), strict=True) if word is not None]
    assert not set(ids) & set(reference.all_special_ids) - {reference.unk_token_id}
    if not any(token.content in text for token in reference.added_tokens_decoder.values() if token.special):
        assert ids == plain_ids(name, text)


@expects_losses
@pytest.mark.parametrize("name", ["xlmr", "t5", "roberta"])
def test_escaping_keeps_the_characters_and_survives_pickling(name):
    escaping = pickle.loads(pickle.dumps(tok(name, Policy(special_text="escape"))))
    ids = escaping("a </s> b")["input_ids"][0].tolist()
    assert ids.count(escaping.eos_token_id) == 1
    assert "/s> b" in escaping.decode(ids[:-1])


@expects_losses
def test_each_thread_gets_its_own_length():
    shared = tok()

    def widths(limit):
        tokenizer = shared.with_policy(Policy(limit))
        return {tokenizer([LONG] * 4)["input_ids"].shape[1] for _ in range(300)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(widths, [5, 7, 9, 11])) == [{5}, {7}, {9}, {11}]
        list(pool.map(shared, [SHORT] * 200))
    assert shared.ledger.rows_in == 200


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_works_in_dataloader_workers(context):
    tokenizer = tok(policy=Policy(8, windows=Windows(2)))
    expected = tokenizer(TEXTS)
    loader = torch.utils.data.DataLoader(TEXTS, 4, collate_fn=tokenizer, num_workers=1, multiprocessing_context=context)
    [batch] = loader
    assert torch.equal(batch["input_ids"], expected["input_ids"])
    assert torch.equal(batch.offset_mapping, expected.offset_mapping)


def test_bookkeeping_survives_what_loaders_do_to_a_batch(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self, *args: self.clone())  # Pinning needs a GPU.
    batch = tok(policy=Policy(8, windows=Windows(2)))(TEXTS)
    pin = torch.utils.data._utils.pin_memory.pin_memory
    for other in (pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch), pin(batch), batch.copy().to("meta")):
        assert set(other) == {"input_ids", "attention_mask"}
        assert (other.ledger, other.word_ids(1)) == (batch.ledger, batch.word_ids(1))
        assert torch.equal(other.overflow_to_sample_mapping, batch.overflow_to_sample_mapping)
    assert batch["input_ids"].device.type == "cpu"

    rebuilt = Batch(dict(batch))
    assert (rebuilt.ledger, rebuilt.offset_mapping, rebuilt.extras) == (None, None, {})
    with pytest.raises(KeyError, match=r"batch\.offset_mapping"):
        batch["offset_mapping"]


@expects_losses
def test_saves_and_loads_with_its_policy_and_what_it_knows_of_the_model(tmp_path):
    policy = Policy(padding=Padding(side="left"), pad_token=PadToken("add"))
    config = transformers.GPT2Config(n_positions=12)
    saved = PolicyTokenizer.from_pretrained(NAMES["gpt2"], policy, model=config)
    saved.save_pretrained(tmp_path)
    loaded = PolicyTokenizer.from_pretrained(tmp_path)
    assert (loaded.policy, loaded.max_length) == (policy, 12)
    assert loaded(TEXTS, return_tensors=None) == saved(TEXTS, return_tensors=None)
    assert PolicyTokenizer.from_pretrained(tmp_path, Policy(5)).policy == Policy(5)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).pad_token_id == 50257


@expects_losses
def test_with_no_policy_the_tokenizers_own_sides_hold():
    theirs = transformers.AutoTokenizer.from_pretrained(NAMES["bert"], truncation_side="left", model_max_length=6)
    assert (
        PolicyTokenizer(theirs)([LONG], return_tensors=None)["input_ids"] == theirs([LONG], truncation=True).input_ids
    )


def test_decoding_skips_ignored_labels():
    assert tok().batch_decode(torch.tensor([[-100, 2166, -100], [-100] * 3])) == ["life", ""]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: PolicyTokenizer("gpt2"), "use PolicyTokenizer.from_pretrained"),
        (lambda: PolicyTokenizer.from_pretrained(NAMES["bert"], max_length=8), "Set it in the policy"),
        (lambda: PolicyTokenizer(stock("bert"), 128), "must be a Policy"),
        (lambda: PolicyTokenizer(stock("bert"), model="bert"), "must be a transformers model"),
        (lambda: PolicyTokenizer(stock("bert"), engine="fastest"), "engine cannot be"),
        (lambda: tok()(SHORT, padding=True), "the policy decides"),
        (lambda: tok()(SHORT).char_to_token(0), "Use its offset_mapping"),
        (lambda: tok()(SHORT, return_tensors="tf"), "'pt', 'np', None"),
    ],
)
def test_a_wrong_argument_is_explained(build, message):
    with pytest.raises(HfpadError, match=message):
        build()
