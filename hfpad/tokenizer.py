"""`PolicyTokenizer`, the front door."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import transformers

from hfpad.arrays.convert import TENSOR_KINDS, TensorKind, convert, to_numpy
from hfpad.chat.stopping import add_stop_tokens
from hfpad.data.mapper import Mapper, OnInvalid
from hfpad.data.on_ray import prepare_on_ray
from hfpad.data.prepare import prepare
from hfpad.data.ray_blocks import is_ray_dataset
from hfpad.encoding.batch import Batch
from hfpad.encoding.configuring import configured, described
from hfpad.encoding.encoder import Encoder
from hfpad.encoding.layouts import pad_rows
from hfpad.encoding.setup import Setup
from hfpad.encoding.texts import text_columns
from hfpad.encoding.vocabulary import Vocabulary
from hfpad.errors import HfpadError, check_choice, show
from hfpad.formats import read_yaml, write_yaml
from hfpad.ledger import Ledger, Tally
from hfpad.modeling.facts import ModelFacts, find_config, hub_options
from hfpad.policies import Policy, Side, Truncation
from hfpad.schema import IGNORE, STANDARD, TOKEN_INPUTS
from hfpad.settings import UnknownSettingError
from hfpad.tasks.base import Task

SAVED_FILE = "hfpad.yaml"


class PolicyTokenizer:
    """A transformers tokenizer under a policy. It is safe across threads, and picklable.

        tok = PolicyTokenizer.from_pretrained("distilbert/distilbert-base-uncased", Policy(128))
        model(**tok(["Chai is life", "So is coffee"]))
        prepared = tok.prepare(dataset, tasks.Classification("text", label="label"))

    Args:
        hf_tokenizer: It is copied and never changed, so add any tokens to it first.
        model: The model that the batches are for, or its config. hfpad reads from it the length limit, the inputs
            that it takes and how it numbers positions.
        engine: `"auto"` gives large jobs to an engine of `hfpad[fast]` where that is exact. `"tokenizers"`,
            `"fastokens"` or `"tokie"` forces one.
    """

    def __init__(
        self, hf_tokenizer: Any, policy: Policy | None = None, *, model: Any = None, engine: str = "auto"
    ) -> None:
        if not isinstance(hf_tokenizer, transformers.PreTrainedTokenizerBase):
            raise HfpadError(
                f"PolicyTokenizer wraps a transformers tokenizer, not {show(hf_tokenizer)}. "
                "For a name or a folder, use PolicyTokenizer.from_pretrained."
            )
        self._start(copy.deepcopy(hf_tokenizer), policy, ModelFacts() if model is None else model, engine)

    @classmethod
    def from_pretrained(
        cls, name: str | Path, policy: Policy | None = None, *, model: Any = None, engine: str = "auto", **kwargs: Any
    ) -> PolicyTokenizer:
        """Load a tokenizer, with its model's config and its saved policy where it has them.

        Args:
            policy: By default the saved one, or else `Policy()`.
            model: A model or a config, to use in place of the config that is stored with the tokenizer.
            **kwargs: For `AutoTokenizer.from_pretrained`.
        """
        if misplaced := {"max_length", "padding", "truncation", "truncation_side", "stride"} & kwargs.keys():
            raise HfpadError(f"{min(misplaced)} would be ignored here. Set it in the policy: see hfpad.Policy.")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **kwargs)
        saved = _read_saved(str(name), kwargs)
        if model is None:
            model = find_config(str(name), **kwargs)
        if model is None:
            model = ModelFacts.from_dict(saved.get("model", {}))
        if policy is None and saved:
            policy = Policy.from_dict(saved["policy"])
        self = cls.__new__(cls)
        self._start(tokenizer, policy, model, engine)
        return self

    def _start(self, tokenizer: Any, policy: Policy | None, model: Any, engine: str) -> None:
        policy = Policy(truncation=Truncation(side=tokenizer.truncation_side)) if policy is None else _checked(policy)
        self._setup = described(Vocabulary(tokenizer, policy.pad_token, engine), policy, model)
        self._tally = _new_tally()

    def with_policy(self, policy: Policy) -> PolicyTokenizer:
        """The same tokenizer under another policy. It is cheap, and leaves this one as it is."""
        other = copy.copy(self)
        other._setup, other._tally = self._setup.with_policy(_checked(policy)), _new_tally()
        return other

    def configure(self, model: Any, *, probe: bool = True) -> None:
        """Fit a model and this tokenizer to each other.

        The model's configs get the pad id, and after `PadToken("add")` its embedding gets a row of zeros.
        Its generation config also gets the tokens that end a reply under the chat template.
        This tokenizer learns about the model, as if it had been given as `model=`.

        Args:
            probe: Run a few short rows through the model, padded and alone, to see what padding does to it.
        """
        self._setup = configured(self._setup, model, probe=probe)
        add_stop_tokens(model, self._setup.vocabulary.tokenizer)

    def __call__(
        self,
        text: Any,
        text_pair: Any = None,
        *,
        return_tensors: TensorKind = "pt",
        return_offsets_mapping: bool = False,
        **misplaced: NoReturn,
    ) -> Batch:
        """Turn texts, or pairs of texts, into one padded batch.

        Args:
            text: A string, or a list, a `datasets` column, a Series or an array of strings.
            text_pair: The second text of each pair.
            return_tensors: `"pt"`, `"np"`, or None for lists. As in transformers, the lists for one bare string
                have no batch axis, unless there are windows.
            return_offsets_mapping: Fill `batch.offset_mapping`. With windows it is filled anyway.
        """
        if misplaced:
            raise UnknownSettingError(f"A call takes no {min(misplaced)}: the policy decides. See tok.with_policy.")
        check_choice("return_tensors", return_tensors, TENSOR_KINDS)
        encoder = Encoder(self._setup)
        has_offsets = encoder.vocabulary.engine.has_offsets
        spans = return_offsets_mapping or (has_offsets and self.policy.windows is not None)
        columns = text_columns(text, text_pair)
        encoded = encoder.encode(*(encoder.tokenize(texts, spans=spans, words=has_offsets) for texts in columns))

        rows = {**encoded.model_inputs(), "sequence_ids": encoded.layout.sequence_ids()}
        if has_offsets:
            rows["word_ids"] = encoded.word_ids()
        if spans:
            rows["offset_mapping"] = encoded.offset_mapping()
        arrays, _ = pad_rows(rows, STANDARD, encoder.setup)
        ledger = encoded.costs().ledger(len(encoded.input_ids))
        self._tally.add(ledger, encoder.remedy if text_pair is None else encoder.pair_remedy)

        is_bare = isinstance(text, str) and return_tensors is None and self.policy.windows is None

        def output(values: Any) -> Any:
            return convert(values[0] if is_bare else values, return_tensors)

        return Batch(
            {name: output(values) for name, values in arrays.items() if name in TOKEN_INPUTS},
            overflow_to_sample_mapping=convert(encoded.plan.source, return_tensors),
            offset_mapping=output(arrays["offset_mapping"].astype("int64")) if spans else None,
            ledger=ledger,
            token_origins={name: arrays[name] for name in ("sequence_ids", "word_ids") if name in arrays},
        )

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
        return Mapper(self._setup, task, on_invalid, keep_columns)

    def decode(self, ids: Any, **kwargs: Any) -> str:
        """One row of ids as text, leaving out -100. Keywords go to the tokenizer's own `decode`."""
        values = to_numpy(ids)
        if values.ndim > 1:
            raise HfpadError(f"decode takes one row of ids, not the shape {values.shape}. Use batch_decode.")
        return self.tokenizer.decode(values[values != IGNORE].tolist(), **kwargs)

    def batch_decode(self, ids: Iterable[Any], **kwargs: Any) -> list[str]:
        """`decode` for each row."""
        return [self.decode(row, **kwargs) for row in ids]

    def save_pretrained(self, folder: str | Path, **kwargs: Any) -> None:
        """Save the tokenizer, which plain `AutoTokenizer` loads too, and beside it the policy."""
        if Path(folder).is_file():
            raise HfpadError(f"{folder} is a file. save_pretrained needs a folder.")
        self.tokenizer.save_pretrained(folder, **kwargs)
        write_yaml(Path(folder, SAVED_FILE), {"policy": self.policy.to_dict(), "model": self._setup.facts.to_dict()})

    @property
    def tokenizer(self) -> Any:
        """hfpad's copy of the transformers tokenizer, with the pad token in force. Read it, but do not change it."""
        return self._setup.vocabulary.tokenizer

    @property
    def engine(self) -> str:
        """The engine for large jobs that need no offsets. Asking loads and probes it."""
        return self._setup.vocabulary.engine.name

    @property
    def policy(self) -> Policy:
        return self._setup.asked

    @property
    def ledger(self) -> Ledger:
        """The totals of all calls to this tokenizer in this process. `prepare` and `mapper` keep their own."""
        return self._tally.ledger

    @property
    def max_length(self) -> int | None:
        """The limit in force: the policy's, or else the model's."""
        return self._setup.max_length

    @property
    def padding_side(self) -> Side:
        """The side in force: the policy's, or else the tokenizer's."""
        return self._setup.side

    @property
    def model_input_names(self) -> list[str]:
        """The keys of a batch."""
        types = ["token_type_ids"] if self._setup.has_type_ids else []
        positions = [] if self._setup.first_position is None else ["position_ids"]
        return ["input_ids", *types, "attention_mask", *positions]

    @property
    def pad_token(self) -> str:
        return self.tokenizer.pad_token

    @property
    def pad_token_id(self) -> int:
        return self._setup.pad_id

    @property
    def eos_token_id(self) -> int | None:
        return self.tokenizer.eos_token_id

    def __repr__(self) -> str:
        return f"PolicyTokenizer({self.tokenizer.name_or_path!r}, {self.policy})"


def setup_of(tok: Any, user: str) -> Setup:
    """The setup that a tokenizer holds now. `user` names who needs it, for the error if it is none of hfpad's."""
    if not isinstance(tok, PolicyTokenizer):
        raise HfpadError(f"{user} needs a PolicyTokenizer, not {type(tok).__name__}. Use PolicyTokenizer(it).")
    return tok._setup


def is_hfpad_tokenizer(tok: Any) -> bool:
    return isinstance(tok, PolicyTokenizer)


def as_hfpad_tokenizer(tok: Any) -> PolicyTokenizer:
    """One of hfpad's tokenizers as it is, and a stock one under the default policy."""
    return tok if isinstance(tok, PolicyTokenizer) else PolicyTokenizer(tok)


def _new_tally() -> Tally:
    return Tally("This is the only warning; batch.ledger counts each call, and tok.ledger all of them.")


def _checked(policy: object) -> Policy:
    if not isinstance(policy, Policy):
        raise HfpadError(f"policy must be a Policy, not {show(policy)}. Use Policy(...) or Policy.from_file(path).")
    return policy


def _read_saved(name: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    path = None
    with contextlib.suppress(OSError):
        path = transformers.utils.cached_file(name, SAVED_FILE, **hub_options(kwargs))
    return read_yaml(path) if path else {}
