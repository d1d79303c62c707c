"""What hfpad's two tokenizers share: preparing datasets, configuring a model, and saving the policy."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from hfpad.chat.stopping import add_stop_tokens
from hfpad.data.mapper import Mapper, OnInvalid
from hfpad.data.on_ray import prepare_on_ray
from hfpad.data.prepare import prepare
from hfpad.data.ray_blocks import is_ray_dataset
from hfpad.encoding.configuring import Model, configured
from hfpad.encoding.holder import SetupHolder
from hfpad.encoding.setup import Setup
from hfpad.errors import HfpadError, cite, loading
from hfpad.formats import read_yaml, write_yaml
from hfpad.modeling.facts.model_facts import ModelFacts, find_config, hub_options
from hfpad.policies import Policy
from hfpad.tasks.base import Task

SAVED_FILE = "hfpad.yaml"


class TokenizerBase(SetupHolder):
    def prepare(
        self,
        dataset: Any,
        task: Task,
        *,
        num_proc: int | None = None,
        on_invalid: OnInvalid = "error",
        keep_columns: Sequence[str] = (),
    ) -> Any:
        """Turn a `Dataset`, a `DatasetDict`, a stream or a Ray dataset into unpadded, labelled rows, with a record.

        Args:
            num_proc: How many processes to use. A stream and Ray ignore it.
            on_invalid: Raise an `"error"` that names the first bad row, or `"skip"` and count bad rows.
            keep_columns: Source columns to carry along, repeated for each window. All others are left out.
        """
        mapper = self.mapper(task, on_invalid=on_invalid, keep_columns=keep_columns)
        return prepare_on_ray(dataset, mapper) if is_ray_dataset(dataset) else prepare(dataset, mapper, num_proc)

    def mapper(self, task: Task, *, on_invalid: OnInvalid = "error", keep_columns: Sequence[str] = ()) -> Mapper:
        """What `prepare` does to each block of rows, for a `map` of your own. Its `.ledger` keeps the totals.

        dataset.map(tok.mapper(task), batched=True, with_indices=True, remove_columns=dataset.column_names)
        """
        return Mapper(self._setup_for_rows, task, on_invalid, keep_columns)

    def configure(self, model: torch.nn.Module, *, probe: bool = True) -> None:
        """Fit a model and this tokenizer to each other.

        The model's configs get the pad id, and after `PadToken("add")` its embedding gets a row, the others' mean.
        Its generation config also gets the tokens that end a reply under the chat template.
        This tokenizer learns about the model, as if it had been given as `model=`.

        Args:
            probe: Run a few short rows through the model, padded and alone, to see what padding does to it.
        """
        self._learn(configured(self._setup, model, probe=probe))
        add_stop_tokens(model, self._setup.vocabulary.tokenizer)

    @property
    def _setup_for_rows(self) -> Setup:
        """A setup that makes the rows that `_setup` makes, but may know less of the model: see `StoredConfig`."""
        return self._setup

    def _learn(self, setup: Setup) -> None:
        """Keep what this setup knows about its model."""
        raise NotImplementedError

    @property
    def engine(self) -> str:
        """The engine for large jobs that need no offsets. Asking loads and probes it."""
        return self._setup_for_rows.vocabulary.engine.name


def checked_policy(policy: object) -> Policy:
    if not isinstance(policy, Policy):
        raise HfpadError(f"policy must be a Policy, not {cite(policy)}. Use Policy(...) or Policy.from_file(path).")
    return policy


def load_stock(name: str | Path, options: Mapping[str, Any]) -> Any:
    """The transformers tokenizer, with the folder on disk that it came from as its `loaded_from`.

    transformers itself forgets `subfolder`, `revision` and `cache_dir`, by which a checkpoint's other files are found.
    """
    with loading("tokenizer", name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    if options.keys() & {"subfolder", "revision", "cache_dir"}:
        with contextlib.suppress(OSError):
            where = {**hub_options(dict(options)), "local_files_only": True, "force_download": False}
            config = transformers.utils.cached_file(str(name), "tokenizer_config.json", **where)
            tokenizer.loaded_from = str(Path(config).parent)
    return tokenizer


def stored_beside(
    name: str | Path, policy: Policy | None, model: Model | None, options: Mapping[str, Any]
) -> tuple[Policy | None, Model]:
    """The policy and the model to load a tokenizer with: those given, or else what is stored with it."""
    saved = read_beside(name, options)
    if model is None:
        model = find_config(str(name), **options)
    if model is None:
        model = ModelFacts.from_dict(saved.get("model", {}))
    if policy is None:
        return Policy.from_dict(saved["policy"]) if "policy" in saved else None, model
    return checked_policy(policy), model


def read_beside(name: str | Path, options: Mapping[str, Any]) -> dict[str, Any]:
    """What hfpad saved in a tokenizer's folder or repository; nothing if it has no such file."""
    path = None
    with contextlib.suppress(OSError):
        path = transformers.utils.cached_file(str(name), SAVED_FILE, **hub_options(dict(options)))
    return read_yaml(path) if path else {}


def save_beside(folder: str | Path, policy: Policy | None, facts: ModelFacts) -> None:
    """Write the policy into a tokenizer's folder. With none, an earlier one must not stay there."""
    path = Path(folder, SAVED_FILE)
    if policy is None:
        path.unlink(missing_ok=True)
    else:
        write_yaml(path, {"policy": policy.to_dict(), "model": facts.to_dict()})
