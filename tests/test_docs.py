"""The docs' examples run, and print what their comments say."""

import re

import pytest

from tests import reference
from tests.media.tiny import needs_idefics3
from tests.support import ROOT, expects_losses
from tests.training.test_trl import HAS_TRL

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))


@expects_losses
@pytest.mark.filterwarnings("ignore:hfpad.check found")
@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, printed = code_of(page), []
    if "trl." in code and not HAS_TRL:
        pytest.skip("needs TRL 1")
    if "SmolVLM" in code:
        needs_idefics3()
    exec(compile(code, page.name, "exec"), {"print": lambda *values: printed.append(" ".join(map(str, values)))})
    assert printed == re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE)


def test_the_reference_is_current():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.reference(), "Run python -m tests.reference."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)$", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
