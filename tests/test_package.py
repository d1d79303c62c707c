import ast
import doctest
import graphlib
import importlib
import inspect
import re
import subprocess
import sys
from collections import Counter
from functools import cache
from importlib.metadata import version

import pytest
import transformers
from packaging.version import Version

import hfpad
from hfpad.data.record import TASKS
from hfpad.tasks.base import LABEL_KINDS
from tests.support import NAMES, ROOT

ROOMS = """
moved errors _compat limits settings storage formats policies schema ledger arrays masks planning batches modeling
encoding files chat tasks data packing tokenizer_base tokenizer auto media collating loading inference training checking
report cli __main__
""".split()  # noqa: SIM905
IN_MODELING = ("facts", None, "probes", "padding_free", "head", "generation")  # None is for its own modules.
SOURCES = {path.relative_to(ROOT).as_posix(): path.read_text() for path in sorted(ROOT.glob("hfpad/**/*.py"))}
TREES = {path: ast.parse(source) for path, source in SOURCES.items()}


def test_importing_loads_neither_torch_nor_transformers():
    script = (
        "import sys, hfpad, hfpad.cli; hfpad.Policy(8); hfpad.pad_sequences([[1]]); hfpad.Ledger();"
        "print([name for name in ('torch', 'transformers', 'datasets') if name in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_tokenizing_preparing_and_loading_import_no_model_code():
    bare = "import sys; from transformers import AutoTokenizer; print('torch._dynamo' in sys.modules)"
    if Version(version("transformers")) < Version("5.27") and _printed(bare) == "True\n":
        pytest.skip("this release of transformers imports that with AutoTokenizer itself")
    script = (
        "import sys, datasets, hfpad; hfpad.length_report, hfpad.make_loader;"
        "rows = datasets.Dataset.from_dict({'text': ['Yes']});"
        f"tokenizers = hfpad.PolicyTokenizer.from_pretrained({NAMES['bert']!r}, hfpad.Policy(8)),"
        f"hfpad.AutoTokenizer.from_pretrained({NAMES['distilbert']!r}, hfpad.Policy(8));"
        "[tok.prepare(rows, hfpad.tasks.Classification()) for tok in tokenizers];"
        "print([name for name in ('torch._dynamo', 'transformers.modeling_utils') if name in sys.modules])"
    )
    assert _printed(script) == "[]\n"


def _printed(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout


def test_type_checkers_see_exactly_the_names_that_load():
    tree = ast.parse((ROOT / "hfpad" / "__init__.py").read_text())
    declared = [node.asname for node in ast.walk(tree) if isinstance(node, ast.alias) and node.asname]
    assert sorted(declared) == hfpad.__all__
    assert all(getattr(hfpad, name) for name in declared)


@cache
def imports():
    """For each file, the files of hfpad that it imports from, wherever in it and even if only for types."""

    def file_of(module):
        return next(
            (path for end in (".py", "/__init__.py") if (path := module.replace(".", "/") + end) in TREES), None
        )

    def imported(node):
        return {file_of(f"{node.module}.{alias.name}") or file_of(node.module) for alias in node.names}

    nodes = {
        path: [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)] for path, tree in TREES.items()
    }
    found = {path: set().union(*map(imported, each)) - {None, "hfpad/__init__.py"} for path, each in nodes.items()}
    return {path: used for path, used in found.items() if path != "hfpad/__init__.py"}


def place_of(path):
    room, *inner = path.removesuffix(".py").split("/")[1:]
    return ROOMS.index(room), IN_MODELING.index(inner[0] if len(inner) > 1 else None) if room == "modeling" else 0


def test_imports_run_one_way():
    assert [(path, used) for path in imports() for used in imports()[path] if place_of(used) > place_of(path)] == []


def test_no_modules_import_each_other_in_a_circle():
    assert len(list(graphlib.TopologicalSorter(imports()).static_order())) == len(imports())


def test_no_two_modules_share_a_name():
    names = Counter(path.rpartition("/")[2] for path in SOURCES)
    assert {name for name, times in names.items() if times > 1} == {"__init__.py", "base.py"}


def test_few_files_know_how_a_flat_batch_says_its_boundaries():
    assert len([path for path, source in SOURCES.items() if "cu_seq_lens" in source]) <= 5


def trees(room):
    return [(path, tree) for path, tree in TREES.items() if path.startswith((f"hfpad/{room}.py", f"hfpad/{room}/"))]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@cache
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
    defined = {room: private_names(room) for room in ROOMS}
    for room in set(ROOMS) - {"_compat"}:
        others = set().union(*defined.values()) - defined[room]
        for path, tree in trees(room):
            assert not others.intersection(private_uses(tree)), path


def test_one_file_knows_what_is_private_to_other_libraries():
    documented = {"_asdict", "_getframe", "_replace"}  # by Python itself
    own = set().union(*map(private_names, ROOMS)) | documented | {"_compat"}
    of_trainer = set(filter(is_private, re.findall(r"self\.(_\w+)", inspect.getsource(transformers.Trainer))))
    of_trainer = of_trainer - {"_track_num_input_tokens"} | {"current_gradient_accumulation_steps"}  # an override
    for path, tree in TREES.items() - {("hfpad/_compat.py", TREES["hfpad/_compat.py"])}:
        assert not {name for name in private_uses(tree) if not name.startswith("_hfpad")} - own, path
        assert not re.search(
            r"from \w+(\.\w+)*\._[a-z]\w* import|\w\.__version__ *[<>=]", SOURCES[path].replace("hfpad._compat", "")
        ), path
        if path.startswith("hfpad/training/"):
            assert not of_trainer & set(re.findall(r"\w+", SOURCES[path])), path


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
