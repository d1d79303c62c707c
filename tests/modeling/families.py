"""A tiny random model of any family in transformers, and a tokenizer for it.

A default config is cut down by what the words in each setting's name mean. Windows, blocks and capacities become so
small that a row of thirty tokens crosses them.
"""

import dataclasses
from functools import cache

import tokenizers
import torch
import transformers

HEADS = ("CausalLM", "Seq2SeqLM", "MaskedLM", "SequenceClassification", "TokenClassification", "QuestionAnswering")
WORDS, LAYERS, HEAD_COUNT, HEAD_SIZE = 200, 4, 4, 16
WIDTH = HEAD_COUNT * HEAD_SIZE
START, PAD, END, UNKNOWN, OTHER = range(5)
TEXTS = [" ".join(f"t{10 + (length * 29 + place**2) % 190}" for place in range(length)) for length in (13, 3, 34, 6)]

_TOKEN_ROLES = {"bos": START, "cls": START, "start": START, "pad": PAD, "eos": END, "sep": END, "unk": UNKNOWN}
_NEEDED = {"vocab_size": WORDS, "pad_token_id": PAD, "head_dim": HEAD_SIZE, "num_experts_per_tok": 2}
_NEEDED |= {"n_routed_experts": 4, "num_key_value_heads": HEAD_COUNT, "n_shared_experts": 1}
_BY_FAMILY = {  # What a default config leaves out, or ties to sizes that no longer hold.
    "bamba": {"attn_layer_indices": [2], "mamba_d_head": HEAD_SIZE},
    "blenderbot": {"encoder_layers": LAYERS},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": LAYERS - 2},
    "esmc": {"vocab_size": WORDS},
    "falcon_h1": {"mamba_d_head": HEAD_SIZE, "mamba_d_ssm": 2 * WIDTH},
    "funnel": {"block_sizes": [1, 2]},
    "gpt_neo": {"attention_types": [[["local", "global"], LAYERS // 2]]},
    "granitemoehybrid": {"layer_types": ["full_attention", *["linear_attention"] * (LAYERS - 1)]},
    "layoutlmv3": {"coordinate_size": 12, "shape_size": 8},
    "lfm2": {"layer_types": ["conv", "conv", "full_attention", "conv"]},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"]},
    "lilt": {"hidden_size": 96},
    "longcat_flash": {"head_dim": HEAD_SIZE // 2},
    "mamba2": {"num_heads": 2 * HEAD_COUNT},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "pegasus_x": {"block_size": 4},
    "perceiver": {"vocab_size": WORDS},
    "reformer": {"axial_pos_shape": (8, 16), "axial_pos_embds_dim": (16, WIDTH - 16), "hash_seed": 1},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 2 * HEAD_SIZE},
}


def _size_of(name):
    """The most that a setting of this name may be, or None to leave it."""
    words = set(name.split("_"))

    def has(*options):
        return not words.isdisjoint(options)

    if has("acoustic", "context", "cycles", "stack") or name == "max_pos_emb":
        return None
    if has("vocab"):
        return WORDS if has("size") or name.endswith("vocab") else None
    if has("positions") or {"position", "embeddings"} <= words:
        return 128
    if has("window", "chunk", "capacity", "budget", "radius", "floor") or name in ("local_attention", "index_topk"):
        return 12
    if has("group", "groups") and not has("hidden", "conv"):
        return 1
    if has("tok", "topk", "k", "period", "interval") or name in ("num_kv_shared_layers", "top_k_experts"):
        return 2
    if has("offset") and has("layer"):
        return 1
    if has("experts", "expert") and not has("size", "dim"):
        return 4
    if (has("layers", "layer", "depth") and not has("size", "input", "dim")) or name == "num_blocks":
        return LAYERS
    if (has("head", "kv") and has("dim", "size", "d", "channels")) or name == "rotary_dim":
        return HEAD_SIZE // 2 if has("rope", "nope", "rotary") else HEAD_SIZE
    if has("heads", "head"):
        return 2 * HEAD_COUNT if has("mamba") else 32 if has("index", "indexer") else HEAD_COUNT
    if has("block") and has("size"):
        return 3
    if has("rank", "state"):
        return HEAD_SIZE
    if has("intermediate", "ffn", "ff", "dff", "inner", "ssm", "mlp"):
        return 2 * WIDTH
    return WIDTH if has("hidden", "model", "embd", "emb", "embed", "embedding", "dim", "width", "latents") else None


def _small_value(name, value, layers):
    if isinstance(value, transformers.PreTrainedConfig):
        return small_config(value)
    words = name.split("_")
    if words[-1] in ("id", "index") and isinstance(value, int | list):
        role = next((role for word, role in _TOKEN_ROLES.items() if word in words), None)
        return role if role is not None else OTHER if {"token", "mask"} & set(words) else dataclasses.MISSING
    if isinstance(value, list | tuple) and len(value) == layers and layers > LAYERS:
        kinds = [kind for place, kind in enumerate(value) if kind not in value[:place]]
        chosen = [kinds[place % len(kinds)] for place in range(LAYERS)]
        return [min(each, _size_of(name) or each) if type(each) is int else each for each in chosen]
    if value is None:
        return _NEEDED.get(name, dataclasses.MISSING)
    size = _size_of(name) if type(value) is int else None
    return dataclasses.MISSING if size is None else min(value, size)


def small_config(config, **settings):
    layers = getattr(config, "num_hidden_layers", None)
    names = [field.name for field in dataclasses.fields(config)]
    values = {name: vars(config).get(config.attribute_map.get(name, name), ...) for name in names}
    small = {name: _small_value(name, value, layers) for name, value in values.items()}
    small = {name: value for name, value in small.items() if value is not dataclasses.MISSING}
    return type(config)(**{**small, **_BY_FAMILY.get(config.model_type, {}), **settings})


def build(kind, head="", **settings):
    """A model such as `build("xglm", "CausalLM")`. Every weight is random, so no gate of zeros can hide a leak."""
    auto = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    default = transformers.AutoConfig.for_model(kind)
    if head == "CausalLM":
        settings = {**{name: True for name in ("is_decoder", "causal") if hasattr(default, name)}, **settings}
    config = small_config(default, **{"num_labels": 2 if head == "QuestionAnswering" else 5, **settings})
    if config.is_encoder_decoder:
        config.decoder_start_token_id = START
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > 15_000_000:
            raise MemoryError("The config could not be made small.")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += torch.empty_like(weight).uniform_(-0.15, 0.15)
    return model


@cache
def word_tokenizer(*, closes=True, pads=True):
    """A tokenizer of the words `t5` to `t199`, which opens a text with `<s>`, and may close it with `</s>`."""
    # transformers reads a vocabulary for stop strings by way of the word "abcdef".
    names = ["<s>", "<pad>", "</s>", "<unk>", "abcdef", *(f"t{number}" for number in range(5, WORDS))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(names, range(WORDS), strict=True)), "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if closes:
        backend.post_processor = tokenizers.processors.RobertaProcessing(("</s>", END), ("<s>", START), False, False)
    else:
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        sep_token="</s>",
        unk_token="<unk>",
        pad_token="<pad>" if pads else None,
        model_input_names=["input_ids", "attention_mask"],
    )
