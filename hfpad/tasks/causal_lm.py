"""Next-token prediction on plain text, and the rows that every causal task is made of."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from hfpad.arrays.ragged import Array, Ragged
from hfpad.encoding.encoder import Encoded, Encoder
from hfpad.encoding.engines.base import Tokens
from hfpad.errors import HfpadError, RowError
from hfpad.planning.cuts import plan_cuts
from hfpad.policies import Truncation, Windows
from hfpad.schema import IGNORE, TOKEN_WEIGHT, Schema
from hfpad.tasks.base import Rows, Task
from hfpad.tasks.examples import Examples


@dataclass(frozen=True)
class CausalLM(Task):
    """Every token is a target, and so is one EOS at the true end of the text.

    With windows each token is a target exactly once, and the overlap is context:

        window 0   a b c d
        window 1       - - e EOS
    """

    name = "causal_lm"
    label_kind = "causal_lm"
    column_fields = ("text",)

    text: str = "text"

    def rows(self, examples: Examples, encoder: Encoder) -> Rows:
        ids = without_bos(encoder.tokenize(examples.texts(self.text)), encoder).ids
        return causal_rows(ids, np.ones(len(ids.values), bool), encoder)


def with_own_labels(schema: Schema) -> Schema:
    """A causal schema whose labels cannot be made again from the ids, since some tokens are only context."""
    return replace(schema.with_columns(labels=replace(schema.columns["labels"], required=True)), copies_ids=False)


def causal_rows(ids: Ragged, weights: Array, encoder: Encoder, *, weighted: bool = False) -> Rows:
    """Rows of texts that end in EOS, under the policy. EOS has the weight of the token before it.

    Args:
        weights: For each token; 0 or False if it is no target.
        weighted: Keep them, as `token_weight`.
    """
    ended, is_added = with_eos(ids, encoder)
    weights = np.insert(weights, ids.offsets[1:][is_added], ids.like(weights).lasts(1)[is_added])
    encoded, labels = encode_targets(ended, weights.astype(bool, copy=False), encoder)
    rows = labelled(encoded, labels, is_added)
    return rows.with_columns(**{TOKEN_WEIGHT: encoded.layout.gather([weights], 0)}) if weighted else rows


def encode_targets(ids: Ragged, is_target: Array, encoder: Encoder) -> tuple[Encoded, Ragged]:
    """Rows of texts under the policy, and their labels. With windows, each target is in the labels of one."""
    template, policy = encoder.vocabulary.template(1).opening(), encoder.policy
    truncation, windows = policy.truncation, policy.windows
    if windows:
        # A window's first token is predicted from the one before it, so there must be one.
        truncation, windows = Truncation(), Windows(max(windows.stride, int(not template.special_count)))
    plan = plan_cuts([ids.lengths], encoder.budget(template, windows.stride if windows else 0), truncation, windows)
    encoded = encoder.encode(Tokens(ids), plan=plan, template=template)

    targets = encoded.layout.gather([np.where(is_target, ids.values, IGNORE)], IGNORE)
    if windows:
        stops = plan.spans[0].stops[:, 0]
        seen = np.where(np.diff(plan.source, prepend=-1) > 0, 0, np.roll(stops, 1))
        targets.values[encoded.layout.gather([ids.positions()], 0).values < seen[targets.row_numbers()]] = IGNORE
    return encoded, targets


def without_bos(tokens: Tokens, encoder: Encoder) -> Tokens:
    """Texts without a BOS of their own at the start, as from a chat template, where the tokenizer adds one anyway."""
    ids, bos = tokens.ids, encoder.vocabulary.tokenizer.bos_token_id
    if all(slot.token_id != bos for slot in encoder.vocabulary.template(1).opening().slots):
        return tokens
    has_bos = (ids.lengths > 0) & (np.append(ids.values, -1)[ids.starts] == bos)
    return Tokens(ids.slice(has_bos, ids.lengths - has_bos)) if has_bos.any() else tokens


def with_eos(ids: Ragged, encoder: Encoder) -> tuple[Ragged, Array]:
    """Texts that end in one EOS, and whether each had to be given it. It is added before any cut, so that a text which
    was cut does not teach the model to stop."""
    eos = encoder.vocabulary.tokenizer.eos_token_id
    if eos is None:
        raise HfpadError("This tokenizer has no EOS token to end a text with. Set its eos_token.")
    is_added = ids.lasts(-1) != eos
    return Ragged.from_lengths(np.insert(ids.values, ids.offsets[1:][is_added], eos), ids.lengths + is_added), is_added


def labelled(encoded: Encoded, labels: Ragged, has_added_eos: Array) -> Rows:
    """Finish causal rows: refuse examples with nothing to learn, and keep an added EOS out of the ledger."""
    source = encoded.plan.source
    targets = labels.like((labels.values != IGNORE) & (labels.positions() > 0)).row_sums()
    if (barren := np.flatnonzero(np.bincount(source, targets) == 0)).size:
        raise RowError(barren, "has no token to train on, or none is left after the cut.")

    reaches_end = encoded.plan.spans[-1].stops[:, -1] == encoded.tokens[-1].ids.lengths[source]
    is_eos_cut = has_added_eos & (np.bincount(source, reaches_end) == 0)
    costs = encoded.costs()
    costs = replace(costs, tokens_in=costs.tokens_in - has_added_eos, tokens_dropped=costs.tokens_dropped - is_eos_cut)
    return Rows(source, {"input_ids": encoded.input_ids, "labels": labels}, costs)
