"""embed follows the checkpoint's sentence-transformers files."""

import json
import shutil

import pytest
import torch
import transformers

import hfpad
from hfpad import HfpadError, HfpadWarning, Padding, Policy, Windows
from tests.inference.test_long_inputs import LETTERS, run_alone
from tests.support import SHORT, TEXTS, assert_close, tiny, tok

PROMPTS = {"query": "Find this: ", "document": "", "glued": "cha"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in ("bert", "roberta")}
    for kind, folder in folders.items():
        model, tokenizer = tiny(kind)
        model.save_pretrained(folder)
        tokenizer.tokenizer.save_pretrained(folder)
    return folders


@pytest.fixture
def checkpoint(saved, tmp_path):
    """Write a checkpoint's files around a tiny model, and load that."""

    def load(pooling, *, kind="bert", encoder=(), whole=(), modules=()):
        shutil.copytree(saved[kind], tmp_path, dirs_exist_ok=True)
        (tmp_path / "1_Pooling").mkdir(exist_ok=True)
        parts = enumerate([("Transformer", ""), ("Pooling", "1_Pooling"), *modules])
        for name, content in {
            "modules.json": [
                {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{module}"}
                for n, (module, path) in parts
            ],
            "1_Pooling/config.json": {"word_embedding_dimension": 16, **pooling},
            "sentence_bert_config.json": {"max_seq_length": 64, **dict(encoder)},
            "config_sentence_transformers.json": {"__version__": {}, "prompts": PROMPTS, **dict(whole)},
        }.items():
            (tmp_path / name).write_text(json.dumps(content))
        return transformers.AutoModel.from_pretrained(tmp_path)

    return load


def peer(name):
    return pytest.importorskip("sentence_transformers").SentenceTransformer(str(name), device="cpu")


EVERY_MODE = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@pytest.mark.parametrize(
    ("pooling", "options"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, {}),
        ({"pooling_mode_lasttoken": True, "pooling_mode_max_tokens": True}, {}),
        ({"pooling_mode": "mean"}, {"whole": {"default_prompt_name": "query", "truncate_dim": 5}}),
        ({"pooling_mode": EVERY_MODE}, {"kind": "roberta", "encoder": {"do_lower_case": True}}),
        ({"pooling_mode": EVERY_MODE, "include_prompt": False}, {"kind": "roberta"}),
    ],
)
def test_equals_sentence_transformers(checkpoint, pooling, options):
    model = checkpoint(pooling, **options)
    reference, texts = peer(model.name_or_path), [*TEXTS, "i", " spaced "]
    for side, name in [("right", None), ("left", "query"), ("right", "document"), ("right", "glued")]:
        tokenizer = tok(options.get("kind", "bert"), Policy(padding=Padding(side=side)))
        expected = reference.encode(texts, prompt_name=name, normalize_embeddings=True)
        assert_close(hfpad.embed(model, tokenizer, texts, prompt=name, normalize=True), expected)
    assert hfpad.embed(model, tokenizer, []).shape == (0, expected.shape[1])


def test_reads_what_sentence_transformers_saves_today(checkpoint, tmp_path):
    reference = peer(checkpoint({"pooling_mode": "cls"}).name_or_path)
    reference.save(str(folder := tmp_path / "again"), create_model_card=False)
    model = transformers.AutoModel.from_pretrained(folder)
    assert_close(hfpad.embed(model, tok("bert"), TEXTS, prompt="query"), reference.encode_query(TEXTS))


def test_a_real_checkpoint_has_its_own_window_and_no_warning(recwarn):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    reference, tokenizer, widths = peer(name), hfpad.PolicyTokenizer.from_pretrained(name), []
    model = reference[0].auto_model
    assert_close(hfpad.embed(model, tokenizer, TEXTS), reference.encode(TEXTS))
    model.register_forward_pre_hook(lambda _, a, kwargs: widths.append(kwargs["input_ids"].shape[1]), with_kwargs=True)
    hfpad.embed(model, tokenizer, "word " * 300)
    assert max(widths) == 256
    hfpad.embed(model, tokenizer.with_policy(Policy(400)), "word " * 300)
    assert max(widths) == 302
    assert not [each for each in recwarn if each.category is HfpadWarning]


@pytest.mark.parametrize("pooling", ["mean", "max", "cls", "lasttoken"])
def test_the_prompt_begins_every_window_and_each_token_counts_once(checkpoint, pooling):
    model, tokenizer = checkpoint({"pooling_mode": "mean"}), tok("bert", Policy(10, windows=Windows(2)))
    first, second = (run_alone(model, f"q: {text}") for text in ("a b c d e f", "e f g h i j"))
    counted = torch.cat([first[:8], second[4:]])
    ends = (8 * first + 6 * second) / 14
    expected = {"mean": counted.mean(0), "max": counted.amax(0), "cls": ends[0], "lasttoken": ends[-1]}[pooling]
    assert_close(hfpad.embed(model, tokenizer, [SHORT, LETTERS], pooling=pooling, prompt="q: ")[1], expected)


def test_a_cut_keeps_the_prompt():
    model, tokenizer = tiny("bert", policy=Policy.for_generation(6))
    with pytest.warns(HfpadWarning, match="8 of 10 tokens dropped"):
        assert_close(hfpad.embed(model, tokenizer, LETTERS, prompt="q: "), run_alone(model, "q: i j").mean(0))


def test_files_that_are_out_of_reach_are_refused_unless_the_call_decides(tmp_path):
    model, tokenizer = tiny("bert")
    model.config.name_or_path = str(tmp_path / "since" / "deleted")
    assert_close(hfpad.embed(model, tokenizer, SHORT, pooling="mean"), run_alone(model, SHORT).mean(0))
    with pytest.raises(HfpadError, match=r"modules.json.* could not be fetched.*pass pooling="):
        hfpad.embed(model, tokenizer, SHORT)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modules": [("LSTM", "2_LSTM")]}, "modules include 'LSTM', which hfpad does not know"),
        ({"modules": [("Dense", "2_Dense")]}, "cannot be read"),
        ({"encoder": {"query_expansion": {"length": 32}}}, "the setting 'query_expansion'"),
        ({"encoder": {"transformer_task": "fill-mask"}}, "task is 'fill-mask'"),
        ({"encoder": {"processing_kwargs": {"text": {"add_special_tokens": False}}}}, "'add_special_tokens'"),
        ({"encoder": {"config_args": {"is_decoder": True}}}, "loaded with is_decoder=True"),
        (
            {"encoder": {"modality_config": {"text": {"method": "forward", "method_output_name": "pooler_output"}}}},
            "model is called as",
        ),
    ],
)
def test_what_is_not_known_is_refused(checkpoint, options, message):
    with pytest.raises(HfpadError, match=message):
        hfpad.embed(checkpoint({}, **options), tok("bert"), SHORT)


def test_a_module_of_the_checkpoints_own_is_refused_whatever_its_name(checkpoint, tmp_path):
    model, listed = checkpoint({}), tmp_path / "modules.json"
    listed.write_text(listed.read_text().replace("sentence_transformers.models.Pooling", "custom.Pooling"))
    with pytest.raises(HfpadError, match=r"'custom\.Pooling'"):
        hfpad.embed(model, tok("bert"), SHORT)


@pytest.mark.parametrize(
    ("pooling", "options", "message"),
    [
        ({}, {"prompt": "qeury"}, "Did you mean 'query'"),
        ({}, {"prompt": "long " * 60}, "A prompt of 60 tokens"),
        ({}, {"pooling": "sum"}, "pooling cannot be 'sum'"),
        ({"temperature": 2}, {}, "Pooling module has the setting 'temperature'"),
        ({"pooling_mode": "attention"}, {}, "cannot be read.*attention"),
    ],
)
def test_misuse_is_explained(checkpoint, pooling, options, message):
    with pytest.raises(HfpadError, match=message):
        hfpad.embed(checkpoint(pooling), tok("bert"), SHORT, **options)
