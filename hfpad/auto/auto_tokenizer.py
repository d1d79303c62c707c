"""`hfpad.AutoTokenizer`, for code that was written against transformers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from hfpad.auto import subclasses
from hfpad.auto.attributes import Overwritten, apply_policy, policy_after_assignment
from hfpad.auto.calls import Call, by_name, declared_limit, widths_of
from hfpad.auto.fast_pad import check_eos_is_trained, columns_of, lengths_of, pad_to_tensors
from hfpad.auto.routing import encode_call
from hfpad.auto.snapshots import Snapshots
from hfpad.auto.stock_call import run
from hfpad.encoding.configuring import Model, described
from hfpad.encoding.setup import Setup
from hfpad.encoding.stored_config import StoredConfig
from hfpad.errors import HfpadError, check_path
from hfpad.ledger import Ledger, Tally
from hfpad.modeling.facts.batch_watch import padding_problem
from hfpad.modeling.facts.model_facts import ModelFacts
from hfpad.policies import PadToken, Policy, Truncation
from hfpad.tokenizer_base import TokenizerBase, checked_policy, load_stock, save_beside, stored_beside


class AutoTokenizer(TokenizerBase):
    """The stock tokenizer, which also counts what it cuts, is safe across threads, and can follow a policy.

    tok = hfpad.AutoTokenizer.from_pretrained(name)               # every call means what it does in transformers
    tok = hfpad.AutoTokenizer.from_pretrained(name, Policy(128))  # and the policy fills in what a call leaves out
    """

    # Whatever hfpad keeps on the object has this prefix, and so stays clear of every stock class's names.
    _hfpad_class: Any
    _hfpad_policy: Policy | None = None
    _hfpad_facts: ModelFacts | StoredConfig = ModelFacts()
    _hfpad_overwritten: Overwritten
    _hfpad_snapshots: Snapshots
    _hfpad_tally: Tally

    def __new__(cls, *args: Any, **kwargs: Any) -> AutoTokenizer:
        if cls is AutoTokenizer:
            raise HfpadError("Load one with hfpad.AutoTokenizer.from_pretrained(name).")
        self = object.__new__(cls)  # As from code that calls `type(tok)(...)`.
        vars(self).update(_hfpad_overwritten={}, _hfpad_snapshots=Snapshots("auto"), _hfpad_tally=_new_tally())
        return self

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        policy: Policy | None = None,
        *,
        model: Model | None = None,
        engine: str = "auto",
        **kwargs: Any,
    ) -> Any:
        """Load a tokenizer as transformers does. The result is an instance of the class that transformers chooses.

        Args:
            policy: By default the saved one, if there is one.
            model: A model or a config, to use in place of the config that is stored with the tokenizer.
            engine: As for `PolicyTokenizer`.
            **kwargs: For `transformers.AutoTokenizer.from_pretrained`.
        """
        stock = load_stock(name, kwargs)
        if not isinstance(stock, transformers.PreTrainedTokenizerBase):
            raise HfpadError(f"{type(stock).__name__} holds several tokenizers. Load each from its subfolder.")
        policy, model = stored_beside(name, policy, model, kwargs)
        self = _around(stock, Snapshots(engine), policy, {})
        for side in kwargs.keys() & {"padding_side", "truncation_side"}:
            setattr(self, side, kwargs[side])
        if isinstance(model, transformers.PreTrainedConfig):
            self._hfpad_facts = StoredConfig(model)
        elif isinstance(model, ModelFacts):
            self._hfpad_facts = model
        else:
            vocabulary = self._hfpad_snapshots.vocabulary(self._stock(), self._policy_or_default().pad_token)
            self._hfpad_facts = described(vocabulary, self._policy_or_default(), model).facts
            return self
        if policy is not None or engine != "auto":
            self._setup_for_rows.announced()
        return self

    def with_policy(self, policy: Policy | None) -> Any:
        """A copy under another policy, or under none. Later changes to one do not reach the other."""
        snapshots, stock = self._hfpad_snapshots, self._stock()
        with snapshots.lock:
            if policy is not None:
                checked_policy(policy)
                with contextlib.suppress(HfpadError):  # Made here, it serves every copy. The new policy may mend it.
                    snapshots.vocabulary(stock, self._policy_or_default().pad_token)
            other = _around(*snapshots.with_copy(stock), policy, self._hfpad_overwritten)
        other._hfpad_facts = self._hfpad_facts
        if policy is not None:
            other._setup_for_rows.announced(snapshots.latest_setup)
        return other

    def train_new_from_iterator(self, *args: Any, **kwargs: Any) -> Any:
        """A tokenizer with a new vocabulary, as in transformers, under the same policy."""
        trained = self.with_policy(None)._stock().train_new_from_iterator(*args, **kwargs)
        other = _around(trained, Snapshots(self._hfpad_snapshots.engine), self._hfpad_policy, {})
        other._hfpad_facts = self._hfpad_facts
        return other

    @property
    def backend_tokenizer(self) -> Any:
        """As in transformers. A change to it takes effect at once, and reaches no copy."""
        return self._hfpad_snapshots.lend_backend(self._stock())

    @property
    def policy(self) -> Policy | None:
        """The policy, with the sides that were assigned since. None if there is none."""
        return self._hfpad_policy

    @property
    def _tally(self) -> Tally:  # type: ignore[override]
        return self._hfpad_tally

    @property
    def ledger(self) -> Ledger:
        """The totals of all calls to this tokenizer in this process. `prepare` and `mapper` keep their own."""
        return self._hfpad_tally.ledger

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._encode(by_name(self._hfpad_class.__call__, args, kwargs), _call)

    def encode(self, *args: Any, **kwargs: Any) -> Any:
        return self._encode(by_name(self._hfpad_class.encode, args, kwargs), _encode)["input_ids"]

    def tokenize(self, *args: Any, **kwargs: Any) -> Any:
        stock = self._stock()
        with self._hfpad_snapshots.lock:
            return run(stock, partial(stock.tokenize, *args), kwargs)

    # These two only read the backend, so they go around the property above.
    def decode(self, *args: Any, **kwargs: Any) -> Any:
        return self._stock().decode(*args, **kwargs)

    def convert_tokens_to_string(self, *args: Any, **kwargs: Any) -> Any:
        return self._stock().convert_tokens_to_string(*args, **kwargs)

    def pad(self, *args: Any, **kwargs: Any) -> Any:
        stock, policy = self._stock(), self._hfpad_policy
        call = Call({"padding": True, **by_name(type(stock).pad, args, kwargs)})
        columns = columns_of(call.get("encoded_inputs"))
        is_first = call.pads and self._fall_back_to_eos()
        if "pad_token" in self._hfpad_overwritten and stock.pad_token == stock.eos_token:
            check_eos_is_trained(columns, stock, warns=is_first)
        if policy is not None:
            policy = self._policy_with_limit(policy)
            limit = call.get("max_length") or policy.max_length
            if call.get("padding") is True:
                call = replace(call, padding=widths_of(policy, limit, call.get("pad_to_multiple_of")))
            elif call.get("padding") == "max_length":
                call = call.changed(max_length=limit)
        if (batch := pad_to_tensors(stock, columns, call, pads_labels=policy is not None)) is not None:
            return self._checked(batch, call)
        arguments = call.arguments
        if call.padding is not None:
            lengths = lengths_of(columns, stock) or [len(columns[stock.model_input_names[0]])]
            arguments = call.changed(padding="max_length", max_length=call.width(stock, max(lengths))).arguments
        return self._checked(stock.pad(**arguments), call)

    def apply_chat_template(self, *args: Any, **kwargs: Any) -> Any:
        if self._hfpad_policy is not None and self._hfpad_policy.special_text == "escape":
            # The rendered text comes back through `__call__`, and the template's own control tokens must stay.
            kwargs["tokenizer_kwargs"] = {"split_special_tokens": False, **(kwargs.get("tokenizer_kwargs") or {})}
        return self._hfpad_class.apply_chat_template(self, *args, **kwargs)

    def add_tokens(self, *args: Any, **kwargs: Any) -> Any:
        with self._hfpad_snapshots.lock:
            self._hfpad_snapshots.forget()  # A Python tokenizer has no backend to show it.
            return self._stock().add_tokens(*args, **kwargs)

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> Any:
        """Save a folder that plain `AutoTokenizer` loads, with the policy beside it if there is one."""
        check_path("save_directory", save_directory)
        # Stock's own upload takes only the files that it wrote.
        pushes_policy = self._hfpad_policy is not None and kwargs.pop("push_to_hub", False)
        with self._hfpad_snapshots.lock:
            files = self._stock().save_pretrained(save_directory, *args, **kwargs)
        if Path(save_directory).is_dir():
            save_beside(save_directory, self._hfpad_policy, self._facts())
        if pushes_policy:
            options = {name: kwargs[name] for name in kwargs.keys() & {"commit_message", "private", "token"}}
            self._hfpad_class.push_to_hub(self, kwargs.get("repo_id", Path(save_directory).name), **options)
        return files

    def __setattr__(self, name: str, value: Any) -> None:
        if self._hfpad_policy is not None:
            vars(self)["_hfpad_policy"] = policy_after_assignment(self._hfpad_policy, name, value)
        if name in ("pad_token", "pad_token_id"):  # It is the user's own now, even if it is the fallback again.
            self._hfpad_overwritten = {key: each for key, each in self._hfpad_overwritten.items() if key != "pad_token"}
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if self._hfpad_policy is None and self._hfpad_overwritten:  # Padding set the pad token; use changes no hash.
            return self.with_policy(None).__reduce_ex__(protocol)
        return subclasses.new, (AutoTokenizer, self._hfpad_class), *super().__reduce_ex__(2)[2:]

    @property
    def _setup(self) -> Setup:  # type: ignore[override]
        return self._hfpad_snapshots.setup(self._stock(), self._policy_or_default(), self._facts())

    @property
    def _setup_for_rows(self) -> Setup:
        return self._hfpad_snapshots.setup(self._stock(), self._policy_or_default(), self._facts(for_rows=True))

    def _facts(self, *, for_rows: bool = False) -> ModelFacts:
        if not isinstance(known := self._hfpad_facts, StoredConfig):
            return known
        return known.facts_for_rows(self._stock(), self._hfpad_policy) if for_rows else known.facts

    def _learn(self, setup: Setup) -> None:
        self._hfpad_facts = setup.facts
        self._fall_back_to_eos()

    def _fall_back_to_eos(self) -> bool:
        """Take EOS as the pad token if there is none, and say whether that happened now.

        With no policy this waits until stock would raise, since scripts test `pad_token is None` to add their own.
        """
        stock = self._stock()
        with self._hfpad_snapshots.lock:
            if stock.pad_token is not None or stock.eos_token is None:
                return False
            stock.pad_token = stock.eos_token
            self._hfpad_overwritten = {**self._hfpad_overwritten, "pad_token": (None, stock.pad_token)}
            return True

    def _stock(self) -> Any:
        """This very tokenizer without hfpad's methods, so that stock code which calls itself meets no policy."""
        return subclasses.view(self._hfpad_class, self)

    def _policy_or_default(self) -> Policy:
        return self._hfpad_policy or Policy(truncation=Truncation(side=self._stock().truncation_side))

    def _policy_with_limit(self, policy: Policy) -> Policy:
        facts = self._facts(for_rows=True)
        if policy.max_length is None:
            limits = (declared_limit(self), facts.max_length)
        else:
            limits = (policy.max_length, facts.max_length if facts.virtual_tokens else None)
        limit = min(filter(None, limits), default=None)
        return policy if limit == policy.max_length else replace(policy, max_length=limit)

    def _encode(self, arguments: dict[str, Any], method: Callable[..., Any]) -> Any:
        policy = self._hfpad_policy
        call = Call.under(policy and self._policy_with_limit(policy), arguments)
        if call.pads:
            self._fall_back_to_eos()
        pad_token = PadToken() if policy is None else policy.pad_token
        result = encode_call(self._stock(), method, call, self._hfpad_snapshots, pad_token, self._hfpad_tally)
        return self._checked(result, call)

    def _checked(self, batch: Any, call: Call) -> Any:
        """Refuse a batch of tensors in which the policy's padding would change the model's answers."""
        policy, mask = self._hfpad_policy, batch.get("attention_mask") if isinstance(batch, Mapping) else None
        if policy is None or policy.padding.strategy == "free" or getattr(mask, "ndim", 0) != 2:
            return batch
        if (facts := self._facts()).minds_padding(self._stock().padding_side):
            is_fixed = policy.padding.strategy == "max_length" or call.get("padding") == "max_length"
            if problem := padding_problem(facts, mask, is_fixed=is_fixed):
                raise HfpadError(problem)
        return batch


def _around(stock: Any, snapshots: Snapshots, policy: Policy | None, earlier: Overwritten) -> Any:
    """An `AutoTokenizer` that takes over a stock tokenizer."""
    overwritten = apply_policy(stock, policy, earlier)
    vars(stock).update(_hfpad_policy=policy, _hfpad_overwritten=overwritten)
    vars(stock).update(_hfpad_snapshots=snapshots, _hfpad_tally=_new_tally())
    return subclasses.view(subclasses.subclass(AutoTokenizer, stock.__class__), stock)


def _call(stock: Any, /, **arguments: Any) -> Any:
    return stock(**arguments)


def _encode(stock: Any, /, **arguments: Any) -> Any:
    ids = stock.encode(**arguments)
    if arguments.get("return_overflowing_tokens") and hasattr(stock, "backend_tokenizer"):  # Its rows are windows.
        return {"input_ids": ids, "overflow_to_sample_mapping": stock(**arguments)["overflow_to_sample_mapping"]}
    return {"input_ids": ids}


def _new_tally() -> Tally:
    return Tally("This is the only warning; tok.ledger counts all calls.")
