import ast
import doctest
import importlib
import inspect
import re
import subprocess
import sys

import pytest
import transformers

import hfpad
from hfpad.data.record import TASKS
from hfpad.tasks.base import LABEL_KINDS
from tests.support import ROOT

ROOMS = """
moved errors limits settings storage formats policies schema ledger arrays masks planning batches modeling encoding
files chat tasks data packing tokenizer_base tokenizer auto collating loading training inference checking
report cli __main__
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


def trees(room):
    paths = [*(ROOT / "hfpad").glob(f"{room}.py"), *(ROOT / "hfpad" / room).rglob("*.py")]
    return [(path.relative_to(ROOT).as_posix(), ast.parse(path.read_text())) for path in paths]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(room):
    """Those that a room defines: its functions, classes and fields, and what it sets on `self`."""
    nodes = [node for _, tree in trees(room) for node in ast.walk(tree)]
    names = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    names |= {node.id for node in stored if isinstance(node, ast.Name)}
    names |= {node.attr for node in stored if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"}
    return set(filter(is_private, names))


def private_uses(tree):
    """The private names that a module imports, or reads from anything but its own object."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            yield from filter(is_private, [node.attr])
        elif isinstance(node, ast.ImportFrom):
            yield from filter(is_private, (alias.name for alias in node.names))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            yield from filter(is_private, [str(getattr(node.args[1], "value", ""))])


def test_no_room_reads_anothers_private_names():
    of_other_libraries = {"_fingerprint", "_indices", "_is_accelerate_prepared"}
    defined = {room: private_names(room) for room in ROOMS}
    for room in ROOMS:
        others = set().union(*defined.values()) - defined[room] - of_other_libraries
        for path, tree in trees(room):
            assert not others.intersection(private_uses(tree)), path


def test_one_file_knows_what_is_private_to_the_trainer():
    private = {
        name for name in re.findall(r"self\.(_\w+)", inspect.getsource(transformers.Trainer)) if is_private(name)
    }
    private.add("current_gradient_accumulation_steps")
    for path, tree in trees("training"):
        used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        used |= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
        assert path.endswith("internals.py") or not used & private, path


def test_only_tasks_and_the_inferring_module_branch_on_a_tasks_name():
    names = {*LABEL_KINDS, *TASKS} - {"custom", "completion"}  # which are also a format of datasets', and a column
    classes = {kind.__name__ for kind in TASKS.values()}
    for path, tree in (each for room in ROOMS if room != "tasks" for each in trees(room)):
        for node in ast.walk(tree) if not path.endswith("foreign_rows.py") else ():
            if isinstance(node, ast.Compare):
                assert not names & {str(part.value) for part in ast.walk(node) if isinstance(part, ast.Constant)}, path
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance":
                assert not classes & set(re.findall(r"\w+", ast.unparse(node.args[1]))), path


def test_every_room_is_listed():
    assert {path.stem for path in (ROOT / "hfpad").iterdir()} - {"__init__", "__pycache__", "py"} == set(ROOMS)


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(ROOT.glob("hfpad/**/*.py")) if ">>>" in path.read_text()],
    ids=lambda path: path.stem,
)
def test_docstring_examples(path):
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    failed, attempted = doctest.testmod(module)
    assert attempted > failed == 0
