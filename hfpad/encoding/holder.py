"""How the other rooms reach the setup of either of hfpad's tokenizers."""

from __future__ import annotations

from typing import Any

from hfpad.encoding.setup import Setup
from hfpad.errors import HfpadError
from hfpad.ledger import Tally


class SetupHolder:
    """The base of `PolicyTokenizer` and `AutoTokenizer`."""

    _setup: Setup
    _tally: Tally


def is_hfpad_tokenizer(tok: Any) -> bool:
    return isinstance(tok, SetupHolder)


def tally_of(tok: SetupHolder) -> Tally:
    """The running count behind `tok.ledger`."""
    return tok._tally


def setup_of(tok: Any, user: str) -> Setup:
    """The setup that a tokenizer holds now. `user` names who needs it, for the error if it is none of hfpad's."""
    if not isinstance(tok, SetupHolder):
        raise HfpadError(
            f"{user} needs a PolicyTokenizer or an hfpad.AutoTokenizer, not {type(tok).__name__}. "
            "Use PolicyTokenizer(it), or load it with hfpad.AutoTokenizer.from_pretrained."
        )
    return tok._setup
