"""The manual's examples run, its links lead somewhere, and its figures are those of the results."""

import doctest
import importlib
import pkgutil
import re

import pytest

from support.paths import ROOT

PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted(ROOT.glob("docs/**/*.md")),
    *sorted(ROOT.glob("benchmarks/**/*.md")),
]
QUICK_PAGES = ("docs/guides/compress.md", "docs/guides/ops.md")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def examples(page, fence="python"):
    """An example that downloads a model, or needs the `real-model` extra, is fenced as "py"."""
    return re.findall(rf"^```{fence}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def uses_nnx(block):
    return re.search(r"\bnnx\.", block)


def run(blocks, page):
    namespace = {"__name__": __name__}
    for block in blocks:
        exec(compile(block, name_of(page), "exec"), namespace)
    return namespace


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=name_of(page), marks=() if name_of(page) in QUICK_PAGES else pytest.mark.slow)
        for page in PAGES
        if examples(page)
    ],
)
def test_a_pages_examples_run_in_order(page, tuned_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(run([block for block in examples(page) if not uses_nnx(block)], page)) > 2


def test_the_nnx_examples_run(tmp_path, monkeypatch):
    pytest.importorskip("flax.nnx", exc_type=ImportError)  # see test_nnx.py
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs/guides/compress.md"
    first, *rest = examples(page)
    blocks = [block for block in rest if uses_nnx(block)]
    assert blocks == [block for other in PAGES for block in examples(other) if uses_nnx(block)]
    assert run([first, *blocks], page)["y"].shape[-1] == 128


@pytest.mark.real_model
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "py")], ids=name_of)
def test_the_examples_with_real_models_run(page, tmp_path, monkeypatch, kernels_ran):
    monkeypatch.chdir(tmp_path)
    run([*examples(page)[:1], *examples(page, "py")], page)


def test_links_lead_to_files():
    """Building the manual checks the anchors too, but only notes a link to a file that it leaves out."""
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{name_of(page)} links to {target}"


@pytest.mark.slow
def test_the_figures_are_those_of_the_results():
    from benchmarks import figures

    for page in figures.PAGES:
        assert page.read_text() == figures.filled(page), "Run `python -m benchmarks.figures`."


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
