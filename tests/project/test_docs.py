"""The examples in the README, the manual and the docstrings run."""

import doctest
import importlib
import pkgutil
import re

import numpy as np
import pytest

from support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
QUICK_PAGES = ("README.md", "models.md", "ops.md")


def examples(page, fence="python"):
    """An example that downloads a model is fenced as "py"."""
    return re.findall(rf"^```{fence}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def uses_nnx(block):
    return re.search(r"\bnnx\.", block)


def run(blocks, page):
    namespace = {"__name__": __name__}
    for block in blocks:
        exec(compile(block, page.name, "exec"), namespace)
    return namespace


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=() if page.name in QUICK_PAGES else pytest.mark.slow)
        for page in PAGES
        if examples(page)
    ],
)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(run([block for block in examples(page) if not uses_nnx(block)], page)) > 2


def test_the_nnx_examples_run(tmp_path, monkeypatch):
    pytest.importorskip("flax.nnx", exc_type=ImportError)  # see test_nnx.py
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs/models.md"
    first, *rest = examples(page)
    blocks = [block for block in rest if uses_nnx(block)]
    assert blocks == [block for each in PAGES for block in examples(each) if uses_nnx(block)]
    assert run([first, *blocks], page)["y"].shape[-1] == 128


@pytest.mark.real_model
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "py")], ids=lambda page: page.name)
def test_the_examples_with_real_models_run(page, tmp_path, monkeypatch, kernels_ran):
    monkeypatch.chdir(tmp_path)
    namespace = run([*examples(page)[:1], *examples(page, "py")], page)
    if page.name == "models.md":  # the Llama example
        assert namespace["logits"].shape == (1, 49152)
        assert np.isfinite(namespace["logits"]).all()


@pytest.mark.slow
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
