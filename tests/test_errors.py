"""No message can act on a terminal, wherever its parts came from."""

import pickle

import pandas as pd
import pytest

from hfpad import HfpadError, HfpadWarning, Policy
from hfpad.errors import EngineError, RowError, warn
from tests.support import tok

ESCAPES, SPELT = "\x1b[2J\x9b\r\u202e", r"\x1b[2J\x9b\r\u202e"


@pytest.mark.parametrize("error", [HfpadError(ESCAPES), EngineError(ESCAPES), RowError([1], ESCAPES)], ids=repr)
def test_an_error_spells_out_escapes(error):
    assert str(error).endswith(SPELT)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_a_warning_spells_out_escapes():
    with pytest.warns(HfpadWarning) as caught:
        warn(f"Köln{ESCAPES}")
    assert (str(caught[0].message), caught[0].filename) == (f"Köln{SPELT}", __file__)


def test_an_escape_in_a_policys_path():
    with pytest.raises(HfpadError) as caught:
        Policy.from_file(f"{ESCAPES}.yaml")
    assert f"Cannot read {SPELT}.yaml" in str(caught.value)


def test_an_escape_in_a_dataframes_cell():
    with pytest.raises(HfpadError) as caught:
        tok("gpt2")([pd.DataFrame({"a": ["\x1b[2J"]})])
    assert r"\x1b[2J" in str(caught.value)
    assert str(caught.value).isprintable()
