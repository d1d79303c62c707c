"""How a sentence-transformers checkpoint is to be run. Whatever could change a result is understood, or refused."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from hfpad.errors import HfpadError, cite, warn
from hfpad.inference.checkpoint_folder import UnreachableError, folders_of
from hfpad.inference.layers import Layer
from hfpad.inference.saved_modules import Module, SavedModel, is_library_object, reading, unknown_error
from hfpad.modeling.facts.model_facts import unwrap

# The flags that older checkpoints have in place of `pooling_mode`, in the order in which the vectors are joined.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
POOLINGS = tuple(_POOLING_FLAGS.values())

# For each of the library's tasks, the model's output that it reads.
_OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits", "text-generation": "logits"}
_TOKENIZER_ARGUMENTS, _CONFIG_ARGUMENTS = ("tokenizer_args", "processor_kwargs"), ("config_args", "config_kwargs")
_TRANSFORMER_KEYS = (
    *("max_seq_length", "do_lower_case", "transformer_task", "modality_config", "module_output_name"),
    *("processing_kwargs", *_TOKENIZER_ARGUMENTS, *_CONFIG_ARGUMENTS, "model_args", "model_kwargs"),
    *("unpad_inputs", "backend", "query_length", "document_length"),  # These change no result for a text that fits.
)
# Options that say how to load, pad or cut. A text that fits gets the same result under any.
_BATCH_OPTIONS = {
    *("max_length", "model_max_length", "truncation", "truncation_side", "restore_suffix", "logits_to_keep"),
    *("padding", "padding_side", "pad_to_multiple_of", "return_tensors", "trust_remote_code", "use_fast", "use_cache"),
}
_SETTINGS = {
    *("model_type", "prompts", "default_prompt_name", "truncate_dim", "activation_fn"),
    *("similarity_fn_name", "keep_in_fp32_modules", "requirements"),
}


@dataclass(frozen=True)
class Checkpoint:
    """The defaults are those of a plain transformers model.

    Attributes:
        task: The library's name for the model's head, such as `"feature-extraction"` for none.
        chat: How texts are given to the chat template, if they are: `"flat"`, `"structured"` or `"auto"`.
        pooling: The modes whose vectors are joined.
        pools_prompt: Whether a prompt's tokens are pooled with the text's.
        token_layers, layers: Those before the pooling, and after it.
        answer_ids: For a language model that reranks: its token for "relevant", and perhaps that for "not".
        prompts: The named prompts.
        dimensions: How many of an embedding's first values are kept.
        activation: What a cross-encoder applies to its logit, or the name of it.
    """

    task: str | None = None
    max_length: int | None = None
    lowercases: bool = False
    chat: str | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    pooling: tuple[str, ...] = ("mean",)
    pools_prompt: bool = True
    token_layers: tuple[Layer, ...] = ()
    layers: tuple[Layer, ...] = ()
    answer_ids: tuple[int, ...] = ()
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    dimensions: int | None = None
    activation: Any = None

    @classmethod
    def of(cls, model: torch.nn.Module, tokenizer: Any, *, is_reranker: bool) -> Checkpoint:
        """Read sentence-transformers' object, or else the files where the model was loaded from.

        As in that library, an embedding model's modules do not apply to a reranker that was made of it, or the reverse.
        """
        inner = transformer_of(model)
        with reading(unwrap(inner).config.name_or_path):
            saved = SavedModel.of_object(model) if inner is not model else _saved_with(unwrap(model), tokenizer)
            if not saved.modules or (saved.settings.get("model_type") == "CrossEncoder") != is_reranker:
                return cls()
            return _understood(saved, unwrap(inner).config, tokenizer)

    def window(self, model_limit: int | None) -> int | None:
        """The length that the model was trained on, or else its limit."""
        return min(filter(None, (self.max_length, model_limit)), default=None)

    def cased(self, text: str) -> str:
        return text.lower() if self.lowercases else text


def transformer_of(model: torch.nn.Module) -> Any:
    """The transformers model in a `SentenceTransformer` or a `CrossEncoder`, and any other model as it is."""
    if not is_library_object(model):
        return model
    first = next(model.children(), None)
    if not hasattr(first, "auto_model"):
        raise HfpadError(
            f"This {type(model).__name__} begins with {type(first).__name__}, not with a Transformer module. "
            "Pass the transformers model in it, or run it with sentence-transformers."
        )
    return first.auto_model  # type: ignore[union-attr]


def window_of(tokenizer: Any, model_limit: int | None) -> int | None:
    """`Checkpoint.window` for the checkpoint that a tokenizer is of. If that is out of reach, the model's limit."""
    windows = set()
    with reading(tokenizer.name_or_path), contextlib.suppress(UnreachableError):
        for saved in map(SavedModel.read, folders_of(tokenizer)):
            windows.add(
                Checkpoint(max_length=_max_length(saved.modules[0]) if saved.modules else None).window(model_limit)
            )
    if len(windows) > 1:
        raise HfpadError(f"{cite(tokenizer.name_or_path)} holds checkpoints with different windows. Pass max_length.")
    return next(iter(windows), model_limit)


def _saved_with(model: torch.nn.Module, tokenizer: Any) -> SavedModel:
    folders = folders_of(tokenizer, model)
    first, *others = [*map(SavedModel.read, folders)] or [SavedModel()]
    for folder, other in zip(folders[1:], others, strict=True):
        if other.fingerprint() != first.fingerprint():
            raise HfpadError(
                f"{str(folders[0].path)!r} and {str(folder.path)!r} have the same weights and different "
                "sentence-transformers files, and the model does not say which it is from. Copy yours to a folder of "
                "its own and load that, or pass the SentenceTransformer or CrossEncoder as the model."
            )
    return first


def _understood(saved: SavedModel, config: Any, tokenizer: Any) -> Checkpoint:
    transformer, *modules = saved.modules
    if transformer.kind != "Transformer":
        raise unknown_error(f"first module is {cite(transformer.kind)}")
    if unknown := saved.settings.keys() - _SETTINGS:  # sentence-transformers passes over them too.
        warn(f"Left out of config_sentence_transformers.json, as hfpad does not know them: {cite(sorted(unknown))}.")
    prompts = {key: prompt or "" for key, prompt in (saved.settings.get("prompts") or {}).items()}
    checkpoint = replace(
        _read_transformer(transformer, config, tokenizer),
        prompts=prompts,
        default_prompt=prompts.get(saved.settings.get("default_prompt_name"), ""),
        dimensions=saved.settings.get("truncate_dim"),
        activation=saved.settings.get("activation_fn"),
    )
    for module in modules:
        if module.kind == "Pooling":
            checkpoint = replace(checkpoint, **_read_pooling(module), token_layers=checkpoint.layers, layers=())
        elif module.kind == "LogitScore":
            module.check_keys("true_token_id", "false_token_id", "module_input_name")
            ids = module.config["true_token_id"], module.config.get("false_token_id")
            checkpoint = replace(checkpoint, answer_ids=tuple(number for number in ids if number is not None))
        else:
            checkpoint = replace(checkpoint, layers=(*checkpoint.layers, Layer.of(module)))
    return checkpoint


def _read_transformer(module: Module, config: Any, tokenizer: Any) -> Checkpoint:
    module.check_keys(*_TRANSFORMER_KEYS)
    task = module.config.get("transformer_task", "feature-extraction")
    if task not in _OUTPUTS:
        raise unknown_error(f"task is {cite(task)}")
    modalities = module.config.get("modality_config") or {}
    call = modalities.get("message") or modalities.get("text") or {}
    if modalities and (call["method"], call["method_output_name"]) != ("forward", _OUTPUTS[task]):
        raise unknown_error(f"model is called as {cite(call)}")
    if unknown := _options(module.config.get("processing_kwargs") or {}, "common", "text").keys() - _BATCH_OPTIONS:
        raise unknown_error(f"texts are tokenized with {cite(min(unknown))}")
    _check_loaded_with(_options(module.config, *_CONFIG_ARGUMENTS), config, "model")
    _check_loaded_with(_options(module.config, *_TOKENIZER_ARGUMENTS), tokenizer, "tokenizer")
    lowercases, is_chat = bool(module.config.get("do_lower_case")), "message" in modalities
    if lowercases and is_chat:
        raise unknown_error("chat template is to be put in lower case")
    template_kwargs = _options(module.config.get("processing_kwargs") or {}, "chat_template")
    return Checkpoint(
        task=task,
        max_length=_max_length(module),
        lowercases=lowercases,
        chat=call.get("format", "auto") if is_chat else None,
        template_kwargs={key: value for key, value in template_kwargs.items() if key not in _BATCH_OPTIONS},
    )


def _read_pooling(module: Module) -> dict[str, Any]:
    config = module.config
    module.check_keys(
        *_POOLING_FLAGS, "pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension"
    )
    if not config:
        raise ValueError("Pooling has no config.json")
    modes = config.get("pooling_mode") or [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if not set(modes) <= set(POOLINGS):
        raise ValueError(f"pooling_mode is {modes}")
    return {"pooling": tuple(modes), "pools_prompt": config.get("include_prompt", True)}


def _max_length(transformer: Module) -> int | None:
    """From the first of the places where a release may have put it."""
    config = transformer.config
    calls = _options(config.get("processing_kwargs") or {}, "common", "text", "chat_template")
    loading = _options(config, *_TOKENIZER_ARGUMENTS)
    length = calls.get("max_length") or loading.get("model_max_length") or config.get("max_seq_length")
    return int(length) if length and float(length) < 1e9 else None  # transformers writes "no limit" as 1e30


def _options(config: Mapping[str, Any], *groups: str) -> dict[str, Any]:
    return {key: value for group in groups for key, value in (config.get(group) or {}).items()}


def _check_loaded_with(arguments: Mapping[str, Any], loaded: Any, name: str) -> None:
    """sentence-transformers passes these to `from_pretrained`, so the user must have done the same."""
    for key, value in arguments.items():
        if key not in _BATCH_OPTIONS and getattr(loaded, key, getattr(loaded, "init_kwargs", {}).get(key)) != value:
            raise HfpadError(f"The checkpoint's {name} is to be loaded with {key}={cite(value)}. Pass that too.")
