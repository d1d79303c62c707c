import ast
import doctest
import importlib
import subprocess
import sys

import pytest

import hfpad
from tests.support import ROOT

ROOMS = """
errors limits settings formats storage policies ledger arrays masks planning modeling encoding files chat tasks data
packing tokenizer loading training inference report cli __main__
""".split()  # noqa: SIM905


def test_importing_loads_neither_torch_nor_transformers():
    script = (
        "import sys, hfpad, hfpad.cli; hfpad.Policy(8); hfpad.pad_sequences([[1]]); hfpad.Ledger();"
        "print([name for name in ('torch', 'transformers', 'datasets') if name in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_type_checkers_see_exactly_the_names_that_load():
    tree = ast.parse((ROOT / "hfpad" / "__init__.py").read_text())
    declared = [node.asname for node in ast.walk(tree) if isinstance(node, ast.alias) and node.asname]
    assert sorted(declared) == hfpad.__all__
    assert all(getattr(hfpad, name) for name in declared)


@pytest.mark.parametrize("room", ROOMS)
def test_imports_run_one_way(room):
    for path in [*(ROOT / "hfpad").glob(f"{room}.py"), *(ROOT / "hfpad" / room).rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("hfpad"):
                used = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                assert set(used) <= {"__version__", *ROOMS[: ROOMS.index(room) + 1]}, path


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(ROOT.glob("hfpad/**/*.py")) if ">>>" in path.read_text()],
    ids=lambda path: path.stem,
)
def test_docstring_examples(path):
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    failed, attempted = doctest.testmod(module)
    assert attempted > failed == 0
