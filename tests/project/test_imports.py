"""Who may import whom."""

import ast
import collections
import graphlib
import importlib

import pytest

from support.paths import ROOT


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def uses(folder):
    """Yields each module of `folder` with every dotted name that it imports, or reaches through an import."""
    for path in sorted((ROOT / folder).rglob("*.py")):
        nodes, bound = list(ast.walk(ast.parse(path.read_text(encoding="utf-8")))), {}
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                for alias in node.names:
                    name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                    bound[alias.asname or alias.name] = name
                    yield module_name(path), name
        for node in nodes:
            is_attribute = isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)
            if is_attribute and bound.get(node.value.id, "").startswith("opencl_ffi"):
                yield module_name(path), f"{bound[node.value.id]}.{node.attr}"


@pytest.fixture(scope="module")
def library():
    return list(uses("mnnjax"))


def is_declared(name):
    """Whether each step of a dotted name is in the `__all__` of the module before it."""
    first, *rest = name.split(".")
    holder = importlib.import_module(first)
    for part in rest:
        if isinstance(holder, type(ast)) and part not in getattr(holder, "__all__", ()):
            return False
        holder = getattr(holder, part)
    return True


def test_mnnjax_takes_only_what_opencl_ffi_declares(library):
    taken = [(module, name) for module, name in library if name.startswith("opencl_ffi")]
    assert taken and not is_declared("opencl_ffi.queue.Queue")
    assert [(module, name) for module, name in taken if not is_declared(name)] == []


def test_no_packages_import_each_other(library):
    """A package is a folder or a module directly in `mnnjax`. A public name counts as `mnnjax` itself."""
    packages = {path.stem for path in (ROOT / "mnnjax").iterdir()}

    def package_of(name):
        second = [*name.split("."), ""][1]
        return second if second in packages else "mnnjax"

    graph = collections.defaultdict(set)
    for module, name in library:
        if name.split(".")[0] == "mnnjax" and package_of(name) != package_of(module):
            graph[package_of(module)].add(package_of(name))
    assert "_ops" in graph["_graph"]
    graphlib.TopologicalSorter(graph).prepare()  # It raises with the circle, if there is one.


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("mnnjax/_jaxpr", ("mnnjax", "opencl_ffi")),
        ("opencl_ffi", ("mnnjax",)),
        ("benchmarks", ("tests", "support")),
    ],
)
def test_a_layer_imports_nothing_above_it(folder, forbidden):
    own = folder.replace("/", ".")
    names = {name for _, name in uses(folder) if not name.startswith(own)}
    assert names
    assert {name for name in names if name.split(".")[0] in forbidden} == set()


def test_no_test_imports_another():
    tests = {path.stem for path in (ROOT / "tests").rglob("test_*.py")} | {"tests", "conftest"}
    assert [(module, name) for module, name in uses("tests") if tests & set(name.split("."))] == []


def test_nothing_imports_jaxs_private_modules(library):
    assert [use for use in [*library, *uses("opencl_ffi")] if use[1].startswith("jax._src")] == []
