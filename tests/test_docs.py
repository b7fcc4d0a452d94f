"""The examples in the README, the manual and the docstrings run."""

import doctest
import importlib
import pathlib
import pkgutil
import re

import pytest

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        exec(compile(block, page.name, "exec"), namespace)
    assert len(namespace) > 2


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_docstring_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Not `__path__`: to reach `kernels/`, an editable install adds the whole checkout to it.
    names = [
        info.name
        for package in ("mnnjax", "opencl_ffi")
        for info in pkgutil.walk_packages([str(ROOT / package)], f"{package}.")
    ]
    results = [doctest.testmod(importlib.import_module(name)) for name in names if name != "mnnjax.__main__"]
    assert sum(result.attempted for result in results) > 10
    assert sum(result.failed for result in results) == 0
