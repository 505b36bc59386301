"""The Python in the README, the guides and the docstrings runs."""

import doctest
import importlib
import re

import pytest

from support import ROOT, python, swept

pytestmark = pytest.mark.slow
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if "```python" in page.read_text() and page.name != "pytorch.md"  # which test_pytorch_export.py runs
]
MODULES_WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("ort_lite.").removesuffix(".__init__")
    for folder in ("ort_lite", "ops", "graphs")
    for path in sorted((ROOT / folder).rglob("*.py"))
    if ">>> " in path.read_text()
]


@pytest.mark.parametrize("page", swept(PAGES[:1], PAGES), ids=lambda page: page.name)
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    assert python("page.py", cwd=tmp_path).stderr == ""


@pytest.mark.parametrize("module", MODULES_WITH_EXAMPLES)
def test_docstring_examples(module):
    results = doctest.testmod(importlib.import_module(f"ort_lite.{module}"))
    assert results.attempted and not results.failed


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), (page.name, link)
