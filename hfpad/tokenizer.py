"""`PolicyTokenizer`, the strict form: it takes no settings in a call, and gives a batch that is ready for the model."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import transformers

from hfpad.arrays.convert import TENSOR_KINDS, TensorKind, convert, to_numpy
from hfpad.batches.batch import Batch
from hfpad.batches.pad_rows import pad_rows
from hfpad.encoding.configuring import Model, described
from hfpad.encoding.encoder import Encoder
from hfpad.encoding.engines.copies import copy_tokenizer
from hfpad.encoding.holder import is_hfpad_tokenizer, setup_of
from hfpad.encoding.setup import Setup
from hfpad.encoding.stored_config import StoredConfig
from hfpad.encoding.texts import text_columns
from hfpad.encoding.vocabulary import Vocabulary
from hfpad.errors import HfpadError, check_choice, check_list, check_path, cite
from hfpad.ledger import Ledger, Tally
from hfpad.modeling.facts.model_facts import ModelFacts
from hfpad.policies import Policy, Side, Truncation
from hfpad.schema import IGNORE, STANDARD, TOKEN_INPUTS
from hfpad.settings import UnknownSettingError
from hfpad.tokenizer_base import TokenizerBase, checked_policy, load_stock, save_beside, stored_beside

_USE_AUTO = "For a tokenizer that does all that the stock one does, use hfpad.AutoTokenizer."


class StrictFormError(HfpadError, AttributeError):
    """A `PolicyTokenizer` was used as a stock tokenizer. Also an `AttributeError`, which `hasattr` relies on."""


class PolicyTokenizer(TokenizerBase):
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
        self, hf_tokenizer: Any, policy: Policy | None = None, *, model: Model | None = None, engine: str = "auto"
    ) -> None:
        _checked_stock(hf_tokenizer)
        is_frozen = is_hfpad_tokenizer(hf_tokenizer)
        if is_frozen:  # An `hfpad.AutoTokenizer` brings its policy and its model along.
            setup = setup_of(hf_tokenizer, "PolicyTokenizer")
            hf_tokenizer, policy = setup.vocabulary.tokenizer, policy or setup.asked
            model = setup.facts if model is None else model
        own = copy_tokenizer(hf_tokenizer, shares_model=is_frozen)
        self._start(own, policy, ModelFacts() if model is None else model, engine)

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        policy: Policy | None = None,
        *,
        model: Model | None = None,
        engine: str = "auto",
        **kwargs: Any,
    ) -> PolicyTokenizer:
        """Load a tokenizer, with its model's config and its saved policy where it has them.

        Args:
            policy: By default the saved one, or else `Policy()`.
            model: A model or a config, to use in place of the config that is stored with the tokenizer.
            **kwargs: For `AutoTokenizer.from_pretrained`.
        """
        refuse_policy_settings(kwargs)
        tokenizer = load_stock(name, kwargs)
        policy, model = stored_beside(name, policy, model, kwargs)
        self = cls.__new__(cls)
        self._start(tokenizer, policy, model, engine)
        return self

    def _start(self, tokenizer: Any, policy: Policy | None, model: Model, engine: str) -> None:
        default = Policy(truncation=Truncation(side=tokenizer.truncation_side))
        policy = default if policy is None else checked_policy(policy)
        vocabulary = Vocabulary(tokenizer, policy.pad_token, engine)
        if isinstance(model, transformers.PreTrainedConfig):
            config = StoredConfig(model)
            self._unread = config, described(vocabulary, policy, config.facts_for_rows(tokenizer, policy))
        else:
            self._setup = described(vocabulary, policy, model)
        self._tally = new_tally()

    @cached_property
    def _setup(self) -> Setup:  # type: ignore[override]
        config, for_rows = self._unread
        return for_rows.with_facts(config.facts)

    @property
    def _setup_for_rows(self) -> Setup:
        return self._setup if "_setup" in vars(self) else self._unread[1]

    def with_policy(self, policy: Policy) -> PolicyTokenizer:
        """The same tokenizer under another policy. It is cheap, and leaves this one as it is."""
        other = copy.copy(self)
        other._setup, other._tally = self._setup.with_policy(checked_policy(policy)), new_tally()
        return other

    def _learn(self, setup: Setup) -> None:
        self._setup = setup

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
            raise UnknownSettingError(
                f"A call takes no {min(misplaced)}: the policy decides. See tok.with_policy. {_USE_AUTO}"
            )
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
        arrays, layout = pad_rows(rows, STANDARD, encoder.setup)
        ledger = encoded.costs().ledger(len(encoded.input_ids))
        self._tally.add(ledger, encoder.remedy if text_pair is None else encoder.pair_remedy)

        is_bare = isinstance(text, str) and return_tensors is None and self.policy.windows is None

        def output(values: Any) -> Any:
            return convert(values[0] if is_bare else values, return_tensors)

        batch = Batch(
            {name: output(values) for name, values in arrays.items() if name in TOKEN_INPUTS},
            overflow_to_sample_mapping=convert(encoded.plan.source, return_tensors),
            offset_mapping=output(arrays["offset_mapping"].astype("int64")) if spans else None,
            ledger=ledger,
            token_origins={name: arrays[name] for name in ("sequence_ids", "word_ids") if name in arrays},
        )
        batch.made_layout = layout if self.policy.windows is None else replace(layout, examples=encoded.plan.source)
        return batch

    def decode(self, ids: Any, **kwargs: Any) -> str:
        """One row of ids as text, leaving out -100. Keywords go to the tokenizer's own `decode`."""
        values = to_numpy(ids)
        if values.ndim > 1:
            raise HfpadError(f"decode takes one row of ids, not the shape {values.shape}. Use batch_decode.")
        if values.size and values.dtype.kind not in "iu":
            raise HfpadError(f"decode takes token ids, which are whole numbers, not {cite(ids)}.")
        return self.tokenizer.decode(values[values != IGNORE].tolist(), **kwargs)

    def batch_decode(self, ids: Iterable[Any], **kwargs: Any) -> list[str]:
        """`decode` for each row."""
        return [self.decode(row, **kwargs) for row in check_list("ids", ids, "rows")]

    def save_pretrained(self, folder: str | Path, **kwargs: Any) -> None:
        """Save the tokenizer, which plain `AutoTokenizer` loads too, and beside it the policy."""
        if check_path("folder", folder).is_file():
            raise HfpadError(f"{folder} is a file. save_pretrained needs a folder.")
        self.tokenizer.save_pretrained(folder, **kwargs)
        save_beside(folder, self.policy, self._setup.facts)

    @property
    def tokenizer(self) -> Any:
        """hfpad's copy of the transformers tokenizer, with the pad token in force. Read it, but do not change it."""
        return self._setup_for_rows.vocabulary.tokenizer

    @property
    def policy(self) -> Policy:
        return self._setup_for_rows.asked

    @property
    def ledger(self) -> Ledger:
        """The totals of all calls to this tokenizer in this process. `prepare` and `mapper` keep their own."""
        return self._tally.ledger

    @property
    def max_length(self) -> int | None:
        """The limit in force: the policy's, or else the model's."""
        return self._setup_for_rows.max_length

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

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may keep attributes of its own, as long as none looks like a setting of the tokenizer.
        is_setting = type(self) is PolicyTokenizer or ("_tally" in vars(self) and hasattr(self.tokenizer, name))
        if is_setting and not name.startswith("_"):
            raise StrictFormError(
                f"A PolicyTokenizer never changes, so {name} cannot be set. Use tok.with_policy, or change the stock "
                f"tokenizer before you wrap it. {_USE_AUTO}"
            )
        super().__setattr__(name, value)

    def __len__(self) -> NoReturn:
        raise UnknownSettingError(f"A PolicyTokenizer has no len(). Use len(tok.tokenizer). {_USE_AUTO}")

    def __bool__(self) -> bool:
        return True

    if not TYPE_CHECKING:  # So type checkers still catch a misspelt name.

        def __getattr__(self, name: str) -> NoReturn:
            raise StrictFormError(f"A PolicyTokenizer has no {name}. {_USE_AUTO}")


def as_hfpad_tokenizer(tok: Any) -> Any:
    """One of hfpad's tokenizers as it is, and a stock one under the default policy."""
    if is_hfpad_tokenizer(tok):
        return tok
    own = PolicyTokenizer.__new__(PolicyTokenizer)  # Inference makes one for each call, so it shares the model.
    own._start(copy_tokenizer(_checked_stock(tok)), None, ModelFacts(), "auto")
    return own


def _checked_stock(tokenizer: Any) -> Any:
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise HfpadError(
            f"PolicyTokenizer wraps a transformers tokenizer, not {cite(tokenizer)}. "
            "For a name or a folder, use PolicyTokenizer.from_pretrained; and for a processor, PolicyProcessor."
        )
    return tokenizer


def refuse_policy_settings(options: Mapping[str, Any]) -> None:
    """Refuse the keywords of a `from_pretrained` that only a policy can set."""
    if misplaced := {"max_length", "padding", "truncation", "truncation_side", "stride"} & options.keys():
        raise HfpadError(f"{min(misplaced)} would be ignored here. Set it in the policy: see hfpad.Policy.")


def new_tally() -> Tally:
    return Tally("This is the only warning; batch.ledger counts each call, and tok.ledger all of them.")
