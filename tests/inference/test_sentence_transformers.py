"""`embed` and `rerank` on what sentence-transformers saves, and on its objects, against that library."""

import json
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from torch import nn

import hfpad
from hfpad import HfpadError, HfpadWarning, Policy, PolicyTokenizer, Windows
from tests.modeling.families import build, word_tokenizer
from tests.support import assert_close

library = pytest.importorskip("sentence_transformers", minversion="6")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")

QUERY = "t5 t6"
TEXTS = ["t7 t8 t9 t10", " t11 ", "t12 t13 t14 t15 t16 t17"]
CHAT = (
    "{% for m in messages %}<s> t40 {{ m.content | trim }} t41 {% endfor %}{% if add_generation_prompt %}t42{% endif %}"
)
PAIRS = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ m.content }} "
    "{% elif m.role == 'query' %}<s> t40 {{ m.content }} "
    "{% elif m.role == 'document' %}t41 {{ m.content | trim }} t42 </s>{% endif %}{% endfor %}"
)
PARTS = "<s> {{ messages[-2].content[0].text }} t41 {{ messages[-1].content[0].text }} t42"


def save_plain(folder, kind="bert", head="", template=None, **settings):
    model, tokenizer = build(kind, head, **settings), PolicyTokenizer(word_tokenizer()).tokenizer
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return model.config.hidden_size


def embedder(folder, after=lambda size: [], before=lambda size: [], *, pooling="mean", encoder=None, **options):
    size = save_plain(folder / "plain", **options)
    first = modules.Transformer(str(folder / "plain"), **(encoder or {}))
    parts = [first, *before(size), modules.Pooling(size, pooling), *after(size)]
    for value in (value for part in parts[1:] for value in part.parameters()):
        value.data += torch.rand_like(value) / 4
    return library.SentenceTransformer(modules=parts, device="cpu", prompts={"query": "t30 t31 "})


def loaded(folder, head="", **where):
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(folder, **where)
    return model, transformers.AutoTokenizer.from_pretrained(folder, **where)


def save(model, folder, **options):
    model.save(str(folder), create_model_card=False, **options)
    return folder


def dense(size):
    return [modules.Dense(size, 6), modules.Normalize()]


EMBEDDERS = {
    "dense": {"after": dense},
    "every layer": {
        "after": lambda size: [
            modules.Normalize(),
            modules.Dense(size, 6, bias=False, activation_function=None, use_residual=True),
            modules.Dropout(0.5),
            modules.Dense(6, 6, activation_function=nn.GELU(), use_residual=True),
            modules.LayerNorm(6),
        ]
    },
    "before pooling": {"before": lambda size: [modules.Dense(size, size, module_input_name="token_embeddings")]},
    "weighted layers": {
        "before": lambda size: [modules.WeightedLayerPooling(size, 4, 1)],
        "output_hidden_states": True,
    },
    "chat": {
        "kind": "llama",
        "template": CHAT,
        "pooling": ("lasttoken", "mean"),
        "encoder": {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}},
    },
}


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embed_gives_the_librarys_vector(tmp_path, name):
    peer = embedder(tmp_path, **EMBEDDERS[name])
    pair = loaded(save(peer, tmp_path / "saved"))
    for prompt in (None, "query"):
        expected = peer.encode(TEXTS, prompt_name=prompt)
        assert_close(hfpad.embed(*pair, TEXTS, prompt=prompt), expected)
        assert_close(hfpad.embed(peer, peer.tokenizer, TEXTS, prompt=prompt), expected)
    assert hfpad.embed(*pair, []).shape == (0, expected.shape[1])


def test_an_object_is_run_as_it_is_now(tmp_path):
    peer = library.SentenceTransformer(str(save(embedder(tmp_path), tmp_path / "saved")), device="cpu")
    peer.extend([modules.Dense(peer[1].embedding_dimension, 6, activation_function=nn.LeakyReLU(0.5))])
    peer.default_prompt_name, peer.truncate_dim = "query", 4
    assert_close(hfpad.embed(peer, peer.tokenizer, TEXTS), peer.encode(TEXTS))
    with pytest.raises(HfpadError, match="Only embed and rerank take a SentenceTransformer"):
        hfpad.classify(peer, peer.tokenizer, TEXTS)
    with pytest.raises(HfpadError, match="cannot take vectors of"):
        hfpad.embed(
            embedder(tmp_path, lambda size: dense(2 * size), pooling=("cls", "max")),
            peer.tokenizer,
            TEXTS,
            pooling="cls",
        )


def test_the_oldest_layout(tmp_path):
    peer = embedder(tmp_path, dense, pooling="cls")
    folder = save(peer, tmp_path / "saved", safe_serialization=False)
    inner = shutil.copytree(tmp_path / "plain", folder / "0_Transformer")
    (inner / "sentence_bert_config.json").write_text('{"max_seq_length": 20}')
    for file in [*folder.glob("*.safetensors"), *folder.glob("*.bin"), *folder.glob("*config*.json")]:
        file.unlink()
    (folder / "modules.json").write_text((folder / "modules.json").read_text().replace('""', '"0_Transformer"'))
    for pair in (loaded(inner), loaded(folder, subfolder="0_Transformer")):
        assert_close(hfpad.embed(*pair, TEXTS), peer.encode(TEXTS))
        assert hfpad.chunk(pair[1], "t5 " * 50)[0]["tokens"] == 20


def two_checkpoints(tmp_path, first, second, *, same_weights=False):
    """Save two that pool differently, and return the vectors of each."""
    peers = [embedder(tmp_path / "first"), embedder(tmp_path / "second", dense, pooling="cls")]
    for value in () if same_weights else peers[1][0].parameters():
        value.data *= 1.1
    for peer, folder in zip(peers, (first, second), strict=True):
        save(peer, folder)
    return [peer.encode(TEXTS) for peer in peers]


def test_a_subfolder_has_its_own_files(tmp_path):
    root = tmp_path / "saved"
    expected = two_checkpoints(tmp_path, root, root / "small")
    assert_close(hfpad.embed(*loaded(root), TEXTS), expected[0])
    model, tokenizer = loaded(root, subfolder="small")
    assert_close(hfpad.embed(model, tokenizer, TEXTS), expected[1])
    for value in model.parameters():  # as by a little more training
        value.data += 1e-6
    assert_close(hfpad.embed(model, loaded(root)[1], TEXTS), expected[1], 1e-3)


def test_a_revision_has_its_own_files(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    commits = ["a" * 40, "b" * 40]
    folders = [tmp_path / "models--owner--name" / "snapshots" / commit for commit in commits]
    for commit, expected in zip(commits, two_checkpoints(tmp_path, *folders), strict=True):
        pair = loaded("owner/name", revision=commit, cache_dir=tmp_path, local_files_only=True)
        assert_close(hfpad.embed(*pair, TEXTS), expected)


@pytest.mark.parametrize("kind", [hfpad.PolicyTokenizer, hfpad.AutoTokenizer])
def test_hfpads_tokenizers_remember_a_cache_of_ones_own(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    commits = ["a" * 40, "b" * 40]
    folders = [tmp_path / "models--owner--name" / "snapshots" / commit for commit in commits]
    for commit, expected in zip(commits, two_checkpoints(tmp_path, *folders, same_weights=True), strict=True):
        where = {"revision": commit, "cache_dir": tmp_path, "local_files_only": True}
        model, tokenizer = loaded("owner/name", **where)[0], kind.from_pretrained("owner/name", **where)
        assert_close(hfpad.embed(model, tokenizer, TEXTS), expected)


def test_a_language_model_without_files_answers_yes_or_no(tmp_path):
    save_plain(tmp_path, "llama", "CausalLM", PAIRS)
    file = tmp_path / "tokenizer.json"
    file.write_text(file.read_text().replace('"t50"', '"yes"').replace('"t51"', '"no"'))
    assert_ranks_as(library.CrossEncoder(str(tmp_path), device="cpu"), *loaded(tmp_path, "ForCausalLM"))


def test_between_equal_weights_the_tokenizer_decides_or_the_call_is_refused(tmp_path):
    root = tmp_path / "saved"
    two_checkpoints(tmp_path, root, other := root / "other", same_weights=True)
    model = loaded(root, subfolder="other")[0]
    with pytest.raises(HfpadError, match="same weights and different"):
        hfpad.embed(model, word_tokenizer(), TEXTS)
    for file in other.glob("tokenizer*"):
        file.unlink()
    (other / "vocab.txt").write_text(
        "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *" ".join(TEXTS).split()])
    )
    expected = library.SentenceTransformer(str(other), device="cpu").encode(TEXTS)
    assert_close(
        hfpad.embed(model, transformers.AutoTokenizer.from_pretrained(root, subfolder="other"), TEXTS), expected
    )


def test_an_adapter_has_its_own_files(tmp_path):
    peft, peer = pytest.importorskip("peft"), embedder(tmp_path, dense)
    peer.add_adapter(peft.LoraConfig(init_lora_weights=False))
    assert_close(hfpad.embed(*loaded(save(peer, tmp_path / "saved")), TEXTS), peer.encode(TEXTS))


def assert_ranks_as(peer, *pair, **options):
    logits = peer.predict([(QUERY, text) for text in TEXTS], activation_fn=nn.Identity(), **options)
    results = hfpad.rerank(*pair, QUERY, TEXTS, **options)
    assert [each["index"] for each in results] == (-logits).argsort().tolist()
    assert_close([each["logit"] for each in results], sorted(logits.tolist(), reverse=True))
    assert all((each["start"], each["end"]) == (0, len(TEXTS[each["index"]])) for each in results)


def cross_encoder(folder, kind, head, template, **options):
    save_plain(folder, kind, head, template, num_labels=1)
    return library.CrossEncoder(str(folder), device="cpu", **options)


@pytest.mark.parametrize(("kind", "template"), [("bert", None), ("llama", PAIRS), ("llama", PARTS), ("bert", PAIRS)])
def test_rerank_gives_the_librarys_logits(tmp_path, kind, template):
    peer = cross_encoder(tmp_path / "plain", kind, "SequenceClassification", template)
    for folder in (tmp_path / "plain", save(peer, tmp_path / "saved")):
        assert_ranks_as(peer, *loaded(folder, "ForSequenceClassification"))
    assert_ranks_as(peer, peer, peer.tokenizer, prompt="t30 t31 ")


def test_a_chat_models_template_is_used_only_if_the_checkpoint_says_so(tmp_path):
    peer = cross_encoder(tmp_path / "plain", "llama", "SequenceClassification", CHAT)
    assert_ranks_as(peer, *loaded(save(peer, tmp_path / "saved"), "ForSequenceClassification"))
    model, tokenizer = loaded(tmp_path / "plain", "ForSequenceClassification")
    expected = model(torch.tensor([tokenizer(QUERY, TEXTS[0])["input_ids"]])).logits.item()
    assert_close(hfpad.rerank(model, tokenizer, QUERY, TEXTS[:1])[0]["logit"], expected)


@pytest.mark.parametrize("answers", [(50, 51), (50,)])
def test_a_language_model_that_reranks(tmp_path, answers):
    save_plain(tmp_path / "plain", "llama", "CausalLM", PAIRS)
    first = modules.Transformer(str(tmp_path / "plain"), transformer_task="text-generation")
    peer = library.CrossEncoder(modules=[first, library.cross_encoder.modules.LogitScore(*answers)], device="cpu")
    folder = save(peer, tmp_path / "saved")
    assert_ranks_as(peer, *loaded(folder, "ForCausalLM"))
    with pytest.raises(HfpadError, match="AutoModelForCausalLM"):
        hfpad.rerank(*loaded(folder, "ForSequenceClassification"), QUERY, TEXTS)


def test_a_reranker_whose_head_is_modules(tmp_path):
    def head(size):
        return [modules.Dense(size, 6), modules.LayerNorm(6), modules.Dense(6, 1, module_output_name="scores")]

    peer = library.CrossEncoder(modules=list(embedder(tmp_path, head, pooling="cls")), device="cpu")
    assert_ranks_as(peer, *loaded(save(peer, tmp_path / "saved")))


def test_the_score_is_the_checkpoints_activation(tmp_path):
    peer = cross_encoder(tmp_path / "plain", "bert", "SequenceClassification", None, activation_fn=nn.Tanh())
    pair = loaded(folder := save(peer, tmp_path / "saved"), "ForSequenceClassification")
    assert_close(hfpad.rerank(*pair, QUERY, TEXTS[:1])[0]["score"], float(peer.predict((QUERY, TEXTS[0]))))
    file = folder / "config_sentence_transformers.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "activation_fn": "mine.Tanh", "novelty": 1}))
    with pytest.warns(HfpadWarning, match="novelty"), pytest.raises(HfpadError, match=r"activation is 'mine\.Tanh'"):
        hfpad.rerank(*pair, QUERY, TEXTS)


def test_each_window_of_a_document_is_in_the_whole_template(tmp_path):
    peer = cross_encoder(tmp_path, "llama", "SequenceClassification", PAIRS)
    windows, document = ["t12 t13 t14", "t14 t15 t16", "t16 t17"], f"  {TEXTS[2]}"
    logits = peer.predict([(QUERY, window) for window in windows], activation_fn=nn.Identity())
    [best] = hfpad.rerank(peer, PolicyTokenizer(peer.tokenizer, Policy(10, windows=Windows(1))), QUERY, [document])
    assert document[best["start"] : best["end"]].strip() == windows[logits.argmax()]
    assert_close(best["logit"], float(logits.max()))
    with pytest.raises(HfpadError, match="Use rerank"):
        hfpad.classify(peer.model, peer.tokenizer, QUERY, text_pair=document)
    escaping = PolicyTokenizer(peer.tokenizer, Policy(special_text="escape"))
    with pytest.raises(HfpadError, match="Row 1 holds a control token"):
        hfpad.rerank(peer, escaping, QUERY, ["t5", "t5 </s>"])
