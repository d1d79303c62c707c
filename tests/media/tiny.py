"""Stock processors around a byte tokenizer, tiny models for them, and stock code to compare with.

None of these needs torchvision.
"""

import copy
from functools import cache

import datasets
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image

import hfpad
from hfpad import Policy, tasks

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
RATE = 16_000
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else ITEM if p.type == KIND else '' }}{% endfor %}"
    "{% endif %}</s>\n{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
TEXT = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 1024}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 4}
SPEECH = {"num_mel_bins": 16, "max_source_positions": 100}
SQUARE = {"height": 16, "width": 16}
TILINGS = {"image_grid_pinpoints": [[16, 32], [32, 16]]}
ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 255, (height, width, 3), np.uint8))


def sound(seconds, seed=0):
    return np.random.default_rng(seed).uniform(-0.5, 0.5, int(seconds * RATE)).astype(np.float32)


WIDE, TWIN, TALL = picture(64, 16), picture(64, 16, 1), picture(24, 40, 2)
EXCHANGES = [  # The first two share an image. The third has their ids, and other pixels.
    ([WIDE], "what is it?", "a pear"),
    ([WIDE], "\nis it ripe yet?", "not until autumn"),
    ([TWIN], "what is it?", "a fig"),
    ([TALL, WIDE], "which is older?", "the first"),
    ([], "good morning", "and to you"),
]
SPOKEN = [([sound(0.5)], "who?", "Ida"), ([], "hello", "hi"), ([sound(1.5, 1)], "and now?", "a crowd")]


def byte_tokenizer(*added, adds_bos=False, **named):
    """Line breaks merge, so that what a processor writes around an image can join the text beside it."""
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĊĊĊ"]
    merges = [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<pad>", "</s>", "<s>", "<|turn|>", *added, *named.values()])
    if adds_bos:
        special = [("<s>", core.token_to_id("<s>"))]
        core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=special)
    usual = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=named or None, **usual)


class QwenProcessor(transformers.Qwen2VLProcessor):
    """Without its video processor, which needs torchvision."""

    def __init__(self, image_processor, tokenizer, chat_template=None):
        self.image_token, self.image_token_id = tokenizer.image_token, tokenizer.image_token_id
        self.video_token, self.video_token_id = "<|video_pad|>", -1
        transformers.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)


def _qwen():
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 2048})
    return QwenProcessor(
        images, byte_tokenizer("<|begin|>", "<|end|>", image_token="<|pad|>")
    ), "<|begin|><|pad|><|end|>"


def _llava():
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=SQUARE)
    options = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    return transformers.LlavaProcessor(images, byte_tokenizer("<image>", adds_bos=True), **options), "<image>\n"


def _llava_next():
    images = transformers.LlavaNextImageProcessorPil(size={"shortest_edge": 16}, crop_size=SQUARE, **TILINGS)
    options = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    return transformers.LlavaNextProcessor(images, byte_tokenizer("<image>"), **options), "<image>"


class WithoutVideo:
    """For a processor that would insist on a video processor, which needs torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        return type(argument)


class OnevisionProcessor(WithoutVideo, transformers.LlavaOnevisionProcessor):
    pass


class Gemma4Processor(WithoutVideo, transformers.Gemma4Processor):
    pass


def _llava_onevision():
    images = transformers.LlavaOnevisionImageProcessorPil(size=SQUARE, **TILINGS)
    return OnevisionProcessor(images, byte_tokenizer("<image>", "<video>"), num_image_tokens=16), "<image>"


def _gemma4():
    """It takes clips too."""
    marks = {f"{name}_token": f"<{name}>" for name in ("boi", "eoi", "image", "boa", "eoa", "audio")}
    images = transformers.Gemma4ImageProcessorPil(patch_size=2, max_soft_tokens=70)
    return Gemma4Processor(transformers.Gemma4AudioFeatureExtractor(), images, byte_tokenizer(**marks), None), "<image>"


def _idefics3():
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    return transformers.Idefics3Processor(images, byte_tokenizer("<global-img>", *tiles), 4), "<image>"


def _gemma3():
    tokenizer = byte_tokenizer(boi_token="<boi>", eoi_token="<eoi>", image_token="<image_soft_token>")
    images = transformers.Gemma3ImageProcessorPil(size=SQUARE)
    return transformers.Gemma3Processor(images, tokenizer, image_seq_length=4), "<boi>"


def _mllama():
    images = transformers.MllamaImageProcessorPil(size=SQUARE)
    return transformers.MllamaProcessor(images, byte_tokenizer("<|image|>", "<|python_tag|>"), ""), "<|image|>"


def _paligemma():
    images = transformers.SiglipImageProcessorPil(size=SQUARE)
    images.image_seq_length = 16
    return transformers.PaliGemmaProcessor(images, byte_tokenizer(image_token="<image>")), "<image>"


def _whisper():
    return transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=2)


def _qwen2_audio():
    marks = ("<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>")
    return transformers.Qwen2AudioProcessor(_whisper(), byte_tokenizer(*marks)), "".join(marks)


def _audioflamingo3():
    return transformers.AudioFlamingo3Processor(_whisper(), byte_tokenizer("<sound>")), "<sound>"


_PROCESSORS = {"qwen2_vl": _qwen, "qwen3_vl": _qwen, "llava": _llava, "idefics3": _idefics3, "gemma3": _gemma3}
_PROCESSORS |= {"llava_next": _llava_next, "llava_onevision": _llava_onevision, "gemma4": _gemma4}
_PROCESSORS |= {"mllama": _mllama, "paligemma": _paligemma}
_PROCESSORS |= {"qwen2_audio": _qwen2_audio, "audioflamingo3": _audioflamingo3}
_GRID = {"depth": 2, "num_heads": 2, "patch_size": 4}
_CONFIGS = {
    "qwen2_vl": {
        "text_config": {**TEXT, "rope_parameters": ROPE},
        "vision_config": {**_GRID, "embed_dim": 16, "hidden_size": 32},
    },
    "qwen3_vl": {
        "text_config": {**TEXT, "rope_parameters": ROPE},
        "vision_config": {**_GRID, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}
        | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
    },
    "llava": {"text_config": {**TEXT, "model_type": "llama"}, "vision_config": VISION, "vision_feature_layer": -1},
    "llava_next": {"text_config": {**TEXT, "model_type": "llama"}, "vision_config": VISION, **TILINGS},
    "llava_onevision": {"text_config": {**TEXT, "model_type": "qwen2"}, "vision_config": VISION, **TILINGS},
    "gemma4": {  # As in its small models, the last layers take the keys and values of earlier ones.
        "text_config": {**TEXT, "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
        | {"sliding_window": 8, "num_kv_shared_layers": 2, "global_head_dim": 16}
        | {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 8},
        "vision_config": {**VISION, "patch_size": 2, "num_key_value_heads": 2, "head_dim": 8}
        | {"position_embedding_size": 64},
        "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
        | {"subsampling_conv_channels": [128, 4]},
    },
    "idefics3": {"text_config": {**TEXT, "model_type": "llama"}, "vision_config": VISION, "scale_factor": 2},
    "gemma3": {
        "text_config": {**TEXT, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": {**VISION, "vision_use_head": False},
        "mm_tokens_per_image": 4,
    },
    "mllama": {
        "text_config": {**TEXT, "cross_attention_layers": [1]},
        "vision_config": {
            **VISION,
            "num_global_layers": 1,
            "intermediate_layers_indices": [0],
            "vision_output_dim": 32,
        },
    },
    "qwen2_audio": {
        "text_config": {**TEXT, "model_type": "qwen2"},
        "audio_config": {**SPEECH, "d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2}
        | {"encoder_ffn_dim": 16},
    },
    "audioflamingo3": {
        "text_config": {**TEXT, "model_type": "qwen2"},
        "audio_config": {**SPEECH, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        | {"intermediate_size": 16},
    },
}
WITH_IMAGES = ["qwen2_vl", "qwen3_vl", "llava", "idefics3", "gemma3"]
MORE_WITH_IMAGES = ["llava_next", "llava_onevision", "gemma4"]
WITH_AUDIO = ["qwen2_audio", "audioflamingo3"]


def needs_idefics3():
    if getattr(transformers.Idefics3ImageProcessorPil, "is_dummy", False):
        pytest.skip("in this release of transformers, SmolVLM's image processor needs torchvision")


def kind_of(family):
    return "audio" if family in WITH_AUDIO else "image"


def exchanges_of(family):
    return SPOKEN if family in WITH_AUDIO else EXCHANGES


@cache
def stock_processor(family):
    if family == "idefics3":
        needs_idefics3()
    processor, item = _PROCESSORS[family]()
    processor.chat_template = TEMPLATE.replace("ITEM", repr(item)).replace("KIND", repr(kind_of(family)))
    if family == "gemma4":
        processor.chat_template = processor.chat_template.replace("else '' }}", "else '<audio>' }}")
    return processor


@cache
def _wrapped(family):
    return hfpad.PolicyProcessor(stock_processor(family))


def proc(family, policy=None):
    """A fresh PolicyProcessor that shares what has been learned."""
    return _wrapped(family).with_policy(policy or Policy())


@cache
def _model(family):
    tokenizer, kind = stock_processor(family).tokenizer, kind_of(family)
    item_id = getattr(tokenizer, f"{kind}_token_id", None) or getattr(stock_processor(family), f"{kind}_token_id")
    options = copy.deepcopy(_CONFIGS[family])
    options["text_config"] |= {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(family, **options)
    setattr(config, f"{kind}_token_id", item_id)
    if family.startswith("qwen") and kind == "image":
        config.vision_start_token_id = tokenizer.convert_tokens_to_ids("<|begin|>")
    if family == "gemma4":
        config.audio_token_id = tokenizer.audio_token_id
    torch.manual_seed(0)
    auto = transformers.AutoModelForSeq2SeqLM if kind == "audio" else transformers.AutoModelForImageTextToText
    model = auto.from_config(config).eval()
    for weight in model.parameters():  # Weights that begin at zero would hide the images.
        weight.data += 0.1 * torch.randn_like(weight)
    return model


def tiny_model(family):
    return copy.deepcopy(_model(family))


def conversation(items, question, reply=None, *, inline=False):
    """With `inline`, each part holds its own item."""
    kinds = ["audio" if isinstance(item, np.ndarray) else "image" for item in items]
    parts = [{"type": kind, **({kind: item} if inline else {})} for kind, item in zip(kinds, items, strict=True)]
    asked = [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]
    return asked if reply is None else [*asked, {"role": "assistant", "content": [{"type": "text", "text": reply}]}]


def dataset(exchanges):
    """Conversations with placeholders, beside a column of `datasets.Image` or of samples."""
    messages = [conversation(*exchange) for exchange in exchanges]
    items = [exchange[0] for exchange in exchanges]
    if any(isinstance(item, np.ndarray) for each in items for item in each):
        return datasets.Dataset.from_dict(
            {"messages": messages, "audios": [[*map(np.ndarray.tolist, i)] for i in items]}
        )
    rows = datasets.Dataset.from_dict({"messages": messages, "images": items})
    return rows.cast_column("images", datasets.List(datasets.Image()))


@cache
def prepared(family):
    return proc(family).prepare(dataset(exchanges_of(family)), tasks.Chat())


def stock_inputs(processor, *exchanges, **options):
    """What `apply_chat_template` gives for some exchanges, which hold their own items."""
    chats = [conversation(*exchange, inline=True) for exchange in exchanges]
    padding = {"padding": True, "padding_side": "right"} if len(chats) > 1 else {}
    if padding and hasattr(processor, "feature_extractor"):  # Clips are padded as they are alone.
        padding = {"text_kwargs": padding}
    options |= {"tokenize": True, "return_dict": True, "processor_kwargs": {**padding, "return_tensors": "pt"}}
    return {name: torch.as_tensor(value) for name, value in processor.apply_chat_template(chats, **options).items()}


@cache
def alone(family):
    """Each exchange's logits by stock code, and the gradient of the mean loss over all the replies' tokens."""
    model, logits, labels = tiny_model(family), [], prepared(family)["labels"]
    for exchange in exchanges_of(family):
        logits.append(model(**stock_inputs(stock_processor(family), exchange)).logits[0])
    targets = torch.tensor([label for row in labels for label in row[1:]])
    torch.nn.functional.cross_entropy(torch.cat([each[:-1] for each in logits]), targets).backward()
    return [each.detach() for each in logits], gradient_of(model)


def gradient_of(model):
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])
