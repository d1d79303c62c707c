"""The policy that a model was trained under, which `tag`, `classify` and the pipeline follow unless told otherwise."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hfpad.encoding.holder import is_hfpad_tokenizer
from hfpad.errors import HfpadError, cite, warn
from hfpad.policies import Policy, Truncation
from hfpad.tasks.word_rule import CONFIG_KEY as WORDS_KEY
from hfpad.tasks.word_rule import WordRule
from hfpad.tokenizer_base import read_beside

POLICY_KEY = "hfpad_policy"
CONFIG_KEYS = (POLICY_KEY, WORDS_KEY)
ADAPTER_KEY = "adapter"
"""An adapter is saved with no model config, so those keys go under this one in the tokenizer's `hfpad.yaml`.
So do a classifier's `label_names` and `problem_type`."""

_CUTTING = ("max_length", "truncation", "windows", "special_text")


@dataclass(frozen=True)
class Trained:
    """How a model's training texts became rows, as far as that is known.

    Attributes:
        policy: Its padding and pad token say nothing, as they change no answer.
        is_of_rows: Whether the Trainer saved the policy. Otherwise it was only found beside a stock tokenizer.
        label_names, problem_type: Those that were saved beside an adapter.
    """

    policy: Policy | None = None
    max_question_length: int | None = None
    words: WordRule | None = None
    is_of_rows: bool = True
    label_names: Sequence[str] = ()
    problem_type: str | None = None

    @classmethod
    def of(cls, config: object, tok: object) -> Trained:
        """From the model's config, and what that lacks from the folder that the tokenizer was loaded from."""
        saved = {key: getattr(config, key) for key in CONFIG_KEYS if getattr(config, key, None) is not None}
        name = getattr(getattr(tok, "tokenizer", tok), "name_or_path", None)
        beside = read_beside(name, {"local_files_only": True}) if name and POLICY_KEY not in saved else {}
        saved = {**beside.get(ADAPTER_KEY, {}), **saved}
        of_head = cls(
            words=WordRule.of(saved.get(WORDS_KEY)),
            label_names=saved.get("label_names", ()),
            problem_type=saved.get("problem_type"),
        )
        if POLICY_KEY not in saved:  # One of hfpad's tokenizers has read its own policy, or was given another.
            is_unread = "policy" in beside and not is_hfpad_tokenizer(tok)
            return replace(of_head, policy=Policy.from_dict(beside["policy"]) if is_unread else None, is_of_rows=False)
        settings = saved[POLICY_KEY]
        try:
            settings = dict(settings) if isinstance(settings, Mapping) else settings
            questions = settings.pop("max_question_length", None) if isinstance(settings, dict) else None
            return replace(of_head, policy=Policy.from_dict(settings), max_question_length=questions)
        except HfpadError as error:
            raise HfpadError(f"config.{POLICY_KEY} cannot be read. {error} Upgrade hfpad, or delete it.") from None

    def head_of(self, config: Any) -> tuple[list[str], str | None]:
        """A classifier's label names and problem type: its config's, or its adapter's where the config has none."""
        own, saved = [config.id2label[number] for number in range(len(config.id2label))], list(self.label_names)
        if len(own) != len(saved):
            return own, config.problem_type
        unnamed = [f"LABEL_{number}" for number in range(len(own))]
        if own == unnamed:
            own = saved
        elif saved not in (own, unnamed):
            warn(
                f"The adapter beside this tokenizer was trained on the labels {cite(saved)}, and results have the "
                f"model's, {cite(own)}. If this model is that adapter, load it with those as id2label."
            )
            return own, config.problem_type
        return own, config.problem_type or self.problem_type

    def save_policy_in(self, config: object) -> None:
        """Write the policy, or remove an earlier run's if there is none."""
        if self.policy is None:
            vars(config).pop(POLICY_KEY, None)
            return
        settings: dict[str, Any] = {name: value for name, value in self.policy.to_dict().items() if name in _CUTTING}
        questions = {"max_question_length": self.max_question_length} if self.max_question_length else {}
        setattr(config, POLICY_KEY, settings | questions)

    def fills(self, asked: Policy, model_limit: int | None) -> bool:
        """Whether training chose how to cut, and the tokenizer's own policy does not."""
        if self.policy is None or chooses_cuts(asked):
            return False
        is_shorter = (self.policy.max_length or 0) < (model_limit or 2**62) and self.policy.max_length is not None
        return is_shorter or chooses_cuts(replace(self.policy, max_length=None))

    def filled(self, asked: Policy, model_limit: int | None) -> Policy:
        """The tokenizer's policy, with what it leaves open as it was in training."""
        if self.policy is None or chooses_cuts(asked):
            return asked
        if self.fills(asked, model_limit):
            padding = (
                replace(asked.padding, strategy="longest", buckets=None) if asked.padding.buckets else asked.padding
            )
            asked = replace(self.policy, padding=padding, pad_token=asked.pad_token, special_text=asked.special_text)
        return replace(asked, special_text="escape") if self.policy.special_text == "escape" else asked

    def without_mere_cut(self) -> Trained:
        """A limit that lay beside a stock tokenizer is no reason to drop text. Its windows are worth having."""
        is_mere_cut = not self.is_of_rows and self.policy is not None and self.policy.windows is None
        return replace(self, policy=None) if is_mere_cut else self


def chooses_cuts(policy: Policy) -> bool:
    """Whether a policy says anything about where a text is cut."""
    return bool(policy.max_length or policy.windows or policy.truncation != Truncation())
