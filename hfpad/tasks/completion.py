"""A prompt that is read, and a completion that is learned."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np

from hfpad.arrays.ragged import Ragged
from hfpad.encoding.costs import joined_names
from hfpad.encoding.encoder import Encoder
from hfpad.encoding.engines.base import Tokens
from hfpad.errors import check_type
from hfpad.planning.cuts import CutPlan, cut, plan_cuts
from hfpad.schema import IGNORE, Schema
from hfpad.tasks.alignment import touched_ranges
from hfpad.tasks.base import Rows, Task
from hfpad.tasks.causal_lm import labelled, with_eos, with_own_labels, without_bos
from hfpad.tasks.chat import Chat
from hfpad.tasks.companions import (
    CONTEXT,
    RATINGS,
    SETTING,
    WEIGHTS,
    checked_companions,
    find_companions,
    read_companions,
    refuse_zero_labels,
)
from hfpad.tasks.examples import Examples


@dataclass(frozen=True)
class Completion(Task):
    """The loss is on the completion and one EOS.

    The two are tokenized as one text, with nothing put between them, and a token that spans the boundary is a target.
    A row that is too long loses the start of its prompt, and only then the end of its completion.
    Where the two are lists of messages, the task is `Chat(prompt, completion=completion)`.

    Args:
        weighted: As in `Chat`, for lists of messages.
        companions: Columns that it checks, as `Chat` does, such as `label` and `images`. It finds them itself.
    """

    name = "completion"
    label_kind = "causal_lm"
    column_fields = ("prompt", "completion")
    takes_windows = False

    prompt: str = "prompt"
    _: KW_ONLY
    completion: str = "completion"
    weighted: bool = False
    companions: Sequence[str] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_type("Completion.weighted", self.weighted, bool, "True or False")
        self._set("companions", checked_companions(self.companions))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*super().columns, *self.companions]))

    def schema(self) -> Schema:
        return replace(with_own_labels(super().schema()), has_prompts=True)

    def expects_weights(self, features: Mapping[str, Any]) -> bool:
        return False  # Text has no marks, and for lists of messages the task is `Chat`.

    def for_columns(self, holds_lists: Mapping[str, bool]) -> Task:
        if holds_lists.get(self.prompt):
            return Chat(self.prompt, completion=self.completion, weighted=self.weighted).for_columns(holds_lists)
        wanted = {*SETTING, *CONTEXT, *RATINGS, *WEIGHTS, "loss_mask"}
        found = find_companions(holds_lists, wanted, super().columns)
        return replace(self, companions=found) if holds_lists else self

    def for_split(self, split: Any) -> Completion:
        refuse_zero_labels(self.companions, split)
        return self

    def rows(self, examples: Examples, encoder: Encoder) -> Rows:
        prompts, completions = examples.texts(self.prompt), examples.texts(self.completion, may_be_blank=False)
        pairs = zip(read_companions(examples, self.companions), prompts, completions, strict=True)
        left_out = [
            beside.left_out([{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}])
            for beside, prompt, reply in pairs
        ]
        prompt, completion = split_at_completions(prompts, completions, encoder)
        completion, has_added_eos = with_eos(completion, encoder)

        template = encoder.vocabulary.template(1).opening(texts=2)
        truncation, total = encoder.policy.truncation, prompt.lengths + completion.lengths
        kept = plan_cuts([total], encoder.budget(template), truncation).kept
        # The first target is predicted from the token before it, so one must stay.
        least = np.minimum(prompt.lengths, int(not template.special_count))
        of_prompt = np.maximum(kept - completion.lengths, least)
        spans = (
            cut(prompt.lengths, of_prompt, "middle" if truncation.side == "middle" else "left"),
            cut(completion.lengths, kept - of_prompt, "right"),
        )
        plan = CutPlan(np.arange(len(prompts)), spans, kept)
        encoded = encoder.encode(Tokens(prompt), Tokens(completion), plan=plan, template=template)
        labels = encoded.layout.gather([np.full_like(prompt.values, IGNORE), completion.values], IGNORE)
        rows, counts = labelled(encoded, labels, has_added_eos), np.array([*map(len, left_out)], np.int64)
        return replace(rows, costs=replace(rows.costs, fields_left_out=counts, field_names=joined_names(left_out)))


def split_at_completions(prompts: Sequence[str], completions: Sequence[str], encoder: Encoder) -> tuple[Ragged, Ragged]:
    """Tokenize each pair as one text, and split it before the first token that touches the completion."""
    texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
    tokens = encoder.tokenize(texts, spans=True)
    ranges = [[(len(prompt), len(text))] for prompt, text in zip(prompts, texts, strict=True)]
    boundary = tokens.ids.like(touched_ranges(texts, tokens, ranges) < 0).row_sums()
    prompt = without_bos(Tokens(tokens.ids.slice(0, boundary)), encoder).ids
    return prompt, tokens.ids.slice(boundary, tokens.ids.lengths - boundary)
