"""The object itself: what it is, how it changes, and where it can go."""

import copy
import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import datasets
import pytest
import tokenizers
import transformers
from datasets.fingerprint import Hasher

import hfpad
from hfpad import HfpadError, Policy, PolicyTokenizer, Windows, tasks
from tests.auto.support import auto, warmed
from tests.support import LONG, NAMES, SHORT, TEXTS, expects_losses, stock, tiny, tok

ROWS = datasets.Dataset.from_dict({"text": TEXTS, "label": [0, 1, 0, 1]})


def prepared_ids(own, text):
    return own.prepare(datasets.Dataset.from_dict({"text": [text]}), tasks.Classification("text"))[0]["input_ids"]


def test_it_is_a_stock_tokenizer():
    own, reference = auto("t5"), stock("t5")
    assert isinstance(own, type(reference))
    assert isinstance(own, hfpad.AutoTokenizer)
    assert (type(own).__name__, repr(own), len(own)) == (type(reference).__name__, repr(reference), len(reference))
    added = {name for name in set(dir(own)) - set(dir(reference)) if not name.startswith("_")}
    assert added == {"policy", "ledger", "engine", "prepare", "mapper", "with_policy", "configure"}
    with pytest.raises(TypeError, match="multiple values"):
        own(SHORT, text=SHORT)
    with pytest.raises(HfpadError, match="from_pretrained"):
        hfpad.AutoTokenizer()


def test_a_plain_map_is_not_padded():
    own = auto("gpt2", Policy(128))
    assert ROWS.map(lambda rows: own(rows["text"]), batched=True)["input_ids"] == stock("gpt2")(TEXTS)["input_ids"]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """The folder of a byte-level tokenizer that is quick to load and to hash."""
    folder = tmp_path_factory.mktemp("small")
    stock("gpt2").train_new_from_iterator(TEXTS, 400, show_progress=False).save_pretrained(folder)
    return folder


def lower_case(tokenizer):
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()


@expects_losses
@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>"]}),
        lambda tokenizer: tokenizer.add_tokens(["u"]),  # It is in the vocabulary, which does not grow.
        lambda tokenizer: tokenizer.backend_tokenizer.add_tokens(["Mumbai local"]),
        lambda tokenizer: setattr(tokenizer, "add_bos_token", True),
        lambda tokenizer: setattr(tokenizer, "split_special_tokens", True),
        lambda tokenizer: setattr(tokenizer, "model_max_length", 4),
        lambda tokenizer: setattr(tokenizer, "truncation_side", "left"),
        lower_case,
    ],
)
def test_a_change_takes_effect_everywhere(change, small, tmp_path):
    text = f"<turn>{LONG}<|endoftext|>{LONG}"
    own, reference = warmed(auto(small, Policy(28))), transformers.AutoTokenizer.from_pretrained(small)
    datasets.Dataset.from_dict({"text": [text]}).save_to_disk(tmp_path / "rows")
    rows, task = datasets.load_from_disk(tmp_path / "rows"), tasks.Classification("text")
    before, hashed = own.prepare(rows, task)[0]["input_ids"], Hasher.hash(own)
    change(own), change(reference)
    expected = reference(text, truncation=True, max_length=min(28, reference.model_max_length))["input_ids"]
    assert before != expected
    assert own(text)["input_ids"] == own.prepare(rows, task)[0]["input_ids"] == own([text] * 50)["input_ids"][0]
    assert own(text)["input_ids"] == expected
    assert Hasher.hash(own) != hashed


def swap_two_pieces(backend):
    model = json.loads(backend.to_str())["model"]
    ids = model["vocab"]
    ids["The"], ids["!"] = ids["!"], ids["The"]
    backend.model = tokenizers.models.BPE(ids, list(map(tuple, model["merges"])))


@pytest.mark.parametrize("changes_the_copy", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda backend: backend.add_tokens(["u"]),  # It is in the vocabulary, which does not grow.
        lambda backend: backend.add_special_tokens(["u"]),
        lambda backend: setattr(backend, "normalizer", tokenizers.normalizers.Lowercase()),
        lambda backend: setattr(backend.pre_tokenizer, "add_prefix_space", True),
        lambda backend: setattr(backend, "post_processor", tokenizers.processors.BertProcessing(("a", 7), ("b", 8))),
        lambda backend: setattr(backend.model, "dropout", 1.0),
        lambda backend: backend.train_from_iterator(
            [SHORT, LONG[:9]], tokenizers.trainers.BpeTrainer(show_progress=False)
        ),
        swap_two_pieces,
    ],
)
def test_a_change_to_the_backend_takes_effect_and_reaches_no_copy(change, changes_the_copy, small):
    def ids(own):
        [found] = {tuple(row) for row in (own.encode(LONG), own([LONG] * 50)["input_ids"][0], prepared_ids(own, LONG))}
        return list(found)

    pair = [warmed(auto(small))]
    pair.append(pair[0].with_policy(Policy(100)))
    changed, other = reversed(pair) if changes_the_copy else pair
    before, reference = ids(other), transformers.AutoTokenizer.from_pretrained(small)
    change(changed.backend_tokenizer), change(reference.backend_tokenizer)
    assert ids(changed) == reference.encode(LONG) != before == ids(other)


def test_a_backend_that_was_taken_earlier_reaches_no_copy(small):
    own, plain = auto(small), transformers.AutoTokenizer.from_pretrained(small)
    backend, before = own.backend_tokenizer, own.encode(LONG)
    copies = [own.with_policy(None), PolicyTokenizer(own), PolicyTokenizer(plain)]
    backend.model.dropout = plain.backend_tokenizer.model.dropout = 1.0
    assert own.encode(LONG) == plain.encode(LONG) != before
    assert [prepared_ids(each, LONG) for each in copies] == [before] * 3


def test_a_policy_tokenizer_refuses_tokens_that_were_added_behind_it(small):
    strict = PolicyTokenizer.from_pretrained(small)
    strict.tokenizer.add_tokens(["Mumbai local"])
    with pytest.raises(HfpadError, match="before you wrap it"):
        strict(LONG)


@expects_losses
@pytest.mark.parametrize("policy", [None, Policy.for_generation(4), Policy(4, pad_token=hfpad.PadToken("add"))])
def test_training_a_new_vocabulary_keeps_the_policy(policy, small):
    own = auto(small, policy).train_new_from_iterator([LONG], 300, show_progress=False)
    assert isinstance(own, hfpad.AutoTokenizer)
    assert own.policy == policy
    whole = own.encode(LONG, truncation=False)
    assert own.decode(whole) == LONG
    assert len(own) <= 301 < len(auto(small))
    assert own.encode(LONG) == (whole if policy is None else whole[-4:] if own.padding_side == "left" else whole[:4])


@pytest.mark.parametrize("kind", [None, "pt"])
@pytest.mark.parametrize(
    ("texts", "options"), [([LONG], {}), ([SHORT, LONG], {}), ([LONG.split()], {"is_split_into_words": True})]
)
def test_encode_gives_stocks_windows(texts, options, kind):
    options = {"return_overflowing_tokens": True, "truncation": True, "max_length": 9, "padding": True, **options}
    own = auto()
    actual, expected = (each.encode(*texts, return_tensors=kind, **options) for each in (own, stock("distilbert")))
    assert actual.equal(expected) if kind else actual == expected
    assert (own.ledger.rows_in, own.ledger.rows_out) == (1, len(expected))


@pytest.mark.parametrize("engine", ["tokenizers", "fastokens"])
def test_a_new_special_token_is_one_id_throughout(engine, small, tmp_path):
    own = hfpad.AutoTokenizer.from_pretrained(small, engine=engine)
    assert len(prepared_ids(own, "<tool>")) > 1
    own.add_special_tokens({"extra_special_tokens": ["<tool>"]})
    own.save_pretrained(tmp_path)
    loaded = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert own.encode("<tool>") == prepared_ids(own, "<tool>") == loaded.encode("<tool>") == [len(own) - 1]
    assert own.engine == engine


def test_languages(tmp_path):
    pieces = [(piece, -1.0) for piece in ["<s>", "<pad>", "</s>", "<unk>", "▁a", "▁b"]]
    transformers.MBart50Tokenizer(vocab=pieces, src_lang="en_XX", tgt_lang="de_DE").save_pretrained(tmp_path)
    own, reference = (kind.AutoTokenizer.from_pretrained(tmp_path) for kind in (hfpad, transformers))
    rows = datasets.Dataset.from_dict({"source": ["a"], "target": ["b"]})
    seen = set()
    for source, target in [("en_XX", "de_DE"), ("fr_XX", "de_DE"), ("fr_XX", "hi_IN")]:
        for tokenizer in (own, reference):
            tokenizer.src_lang, tokenizer.tgt_lang = source, target
        expected, row = reference("a", text_target="b"), own.prepare(rows, tasks.Seq2Seq())[0]
        assert own("a", text_target="b") == expected
        assert (row["input_ids"], row["labels"]) == (expected["input_ids"], expected["labels"])
        seen.add((row["input_ids"][0], row["labels"][0]))
    assert len(seen) == 3


def test_a_new_chat_template_and_a_new_side_reach_tasks_and_collators():
    own = auto("smollm", Policy(64))
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
    rows, collate = datasets.Dataset.from_dict({"messages": [messages]}), hfpad.Collator(own)
    own.prepare(rows, tasks.Chat())
    own.chat_template = own.chat_template.replace("helpful", "terse")
    assert "terse" in own.decode(own.prepare(rows, tasks.Chat())[0]["input_ids"])
    own.padding_side = "left"
    assert collate([{"input_ids": [5]}, {"input_ids": [5, 6]}])["attention_mask"].tolist() == [[0, 1], [1, 1]]
    assert own.policy.padding.side == "left"


@expects_losses
def test_copies_are_whole_and_independent():
    own = auto("bert", Policy(8))
    own(LONG)
    for other in (pickle.loads(pickle.dumps(own)), copy.deepcopy(own), own.with_policy(own.policy)):
        assert (type(other), other.policy, other.ledger) == (type(own), own.policy, hfpad.Ledger())
        assert other(LONG) == own(LONG)
        other.add_tokens(["new token"])
        other.truncation_side = "left"
        assert (len(own), own.truncation_side, own.policy) == (30522, "right", Policy(8))


@expects_losses
def test_use_does_not_change_the_hash(small):
    own = auto(small, Policy(8))
    before = Hasher.hash(own)
    own(TEXTS * 100, padding=True), own(LONG, padding="max_length"), own.prepare(ROWS, tasks.Classification("text"))
    assert before == Hasher.hash(own) == Hasher.hash(hfpad.AutoTokenizer.from_pretrained(small, Policy(8)))
    assert before != Hasher.hash(auto(small, Policy(9)))


def test_the_fallback_does_not_change_the_hash_and_a_chosen_pad_token_does(small):
    own = hfpad.AutoTokenizer.from_pretrained(small)
    before, padded = Hasher.hash(own), own(TEXTS, padding=True)
    assert Hasher.hash(own) == before
    assert pickle.loads(pickle.dumps(own))(TEXTS, padding=True) == padded
    own.pad_token = own.eos_token
    assert Hasher.hash(own) != before


@expects_losses
def test_other_processes(small):
    own = auto(small, Policy(8))
    assert ROWS.map(lambda row: own(row["text"]), num_proc=2)["input_ids"] == own(TEXTS)["input_ids"]


@expects_losses
def test_threads_with_other_settings():
    own, limits = auto("bert"), [4, 6, 8, 10] * 50
    with ThreadPoolExecutor(4) as pool:
        batches = pool.map(lambda limit: own([LONG] * 8, truncation=True, max_length=limit)["input_ids"], limits)
    assert [set(map(len, batch)) for batch in batches] == [{limit} for limit in limits]
    assert own.ledger.tokens_dropped == sum(8 * (15 - limit) for limit in limits)


@pytest.mark.parametrize("words", [False, True])
def test_a_panic_is_an_error(words):
    keywords = {"truncation": "only_second", "max_length": 12, "stride": 6, "return_overflowing_tokens": True}
    texts = (SHORT.split(), LONG.split()) if words else (SHORT, LONG)
    with pytest.raises(HfpadError, match=r"lower the stride.*max_length=12, stride=6"):
        auto("bert")(*texts, is_split_into_words=words, **keywords)


def test_offsets_are_right_where_stock_is_wrong():
    text, own = "a <mask>b c", hfpad.AutoTokenizer.from_pretrained(NAMES["roberta"], add_prefix_space=True)
    spans = own(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    assert [text[start:stop].strip() for start, stop in spans] == ["a", "<mask>", "b", "c"]


def test_saving(tmp_path):
    policy = Policy(8, windows=Windows(2))
    auto("bert", policy).save_pretrained(tmp_path)
    plain = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (type(plain), plain(LONG)) == (type(stock("bert")), stock("bert")(LONG))
    assert (
        hfpad.AutoTokenizer.from_pretrained(tmp_path).policy
        == PolicyTokenizer.from_pretrained(tmp_path).policy
        == policy
    )
    assert hfpad.AutoTokenizer.from_pretrained(tmp_path, truncation_side="left").policy.truncation.side == "left"
    auto("bert").save_pretrained(tmp_path)
    assert hfpad.AutoTokenizer.from_pretrained(tmp_path).policy is None


@pytest.mark.parametrize("by_saving", [False, True])
def test_the_policy_goes_to_the_hub(by_saving, tmp_path):
    own, uploaded = auto("bert", Policy(8)), []

    def upload(self, folder, repo_id, *args, **kwargs):
        uploaded.extend(path.name for path in Path(folder).iterdir())

    with (
        mock.patch("huggingface_hub.HfApi.create_repo"),
        mock.patch("transformers.utils.hub.create_repo", create=True),
        mock.patch("transformers.utils.hub.create_and_tag_model_card"),
        mock.patch.object(transformers.utils.PushToHubMixin, "_upload_modified_files", upload),
    ):
        own.save_pretrained(tmp_path, push_to_hub=True) if by_saving else own.push_to_hub("name")
    assert {"hfpad.yaml", "tokenizer.json"} <= set(uploaded)


def test_a_tokenizer_trained_from_it_works():
    new = auto("gpt2").train_new_from_iterator(TEXTS, 300, show_progress=False)
    assert new.decode(new(LONG)["input_ids"]) == LONG
    assert new.ledger.rows_in == 1


@expects_losses
def test_what_takes_a_policy_tokenizer_takes_it():
    model, strict = tiny("bert", "ForSequenceClassification", Policy(8))
    own, task = auto("bert", Policy(8)), tasks.Classification("text", label="label")
    own.configure(model)
    batches = [next(iter(hfpad.make_loader(t.prepare(ROWS, task), t, batch_size=4))) for t in (own, strict)]
    assert batches[0]["input_ids"].equal(batches[1]["input_ids"])
    assert hfpad.classify(model, own, TEXTS) == hfpad.classify(model, strict, TEXTS)
    assert str(hfpad.length_report(ROWS, own, task)) == str(hfpad.length_report(ROWS, strict, task))
    assert PolicyTokenizer(own)(TEXTS)["input_ids"].equal(strict(TEXTS)["input_ids"])
    targets = [tasks.Seq2Seq("text", target="text", target_tokenizer=t) for t in (own, strict)]
    assert own.prepare(ROWS, targets[0])[:] == strict.prepare(ROWS, targets[1])[:]
    reader, _ = tiny("bert", "ForQuestionAnswering")
    answers = [
        hfpad.pipeline("question-answering", reader, tokenizer=t)(SHORT, LONG) for t in (auto("bert"), tok("bert"))
    ]
    assert answers[0] == answers[1]


@pytest.mark.parametrize(
    "use",
    [
        len,
        lambda strict: strict.pad,
        lambda strict: strict(SHORT, truncation=True),
        lambda strict: setattr(strict, "src_lang", "de_DE"),
        lambda strict: setattr(strict, "truncation_side", "left"),
        lambda strict: setattr(strict, "padding_side", "left"),
    ],
)
def test_a_policy_tokenizer_points_here(use):
    with pytest.raises(HfpadError, match=r"hfpad\.AutoTokenizer"):
        use(tok())
    assert tok()
    assert not hasattr(tok(), "pad")


def test_a_stage_written_in_python_is_left_to_stock(small):
    class Halves:
        def pre_tokenize(self, text):
            text.split(lambda _, piece: piece.split(" ", "removed"))

    own, reference = auto(small), transformers.AutoTokenizer.from_pretrained(small)
    for tokenizer in (own, reference):
        tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.PreTokenizer.custom(Halves())
    assert own(TEXTS * 20, return_offsets_mapping=True) == reference(TEXTS * 20, return_offsets_mapping=True)


@expects_losses
def test_mistrals_own_format(tmp_path):
    data = Path(pytest.importorskip("mistral_common").__file__).parent / "data"
    shutil.copy(max(data.glob("tekken_*.json")), tmp_path / "tekken.json")
    transformers.MistralConfig().save_pretrained(tmp_path)
    own = hfpad.AutoTokenizer.from_pretrained(tmp_path, Policy(8))
    plain = type(own).__bases__[1]
    assert plain.__name__ == "MistralCommonBackend"
    expected = plain.__call__(own, TEXTS, truncation=True, max_length=8)["input_ids"]
    assert own(TEXTS)["input_ids"] == own.prepare(ROWS, tasks.Classification("text"))["input_ids"] == expected
    assert own.ledger.rows_truncated == 2
    assert PolicyTokenizer(own)(TEXTS[1], return_tensors=None)["input_ids"] == expected[1]
