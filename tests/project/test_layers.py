"""Imports run one way, and every public name is meant."""

import ast
import graphlib
import importlib
import pkgutil
import re

import pytest

import ort_lite
from support import ROOT

PUBLIC = {
    "ort_lite",
    "ort_lite.kernels",
    "ort_lite.simd",
    "ort_lite.ops",
    "ort_lite.graphs",
    "ort_lite.testing",
    "ort_lite.export",
    "ort_lite.pytorch",
}
# Lowest first. A module belongs to the longest name here that it begins with, and "" is the package itself.
LAYERS = [
    "_bridge",
    "_base",
    "_compiler",
    "_compiler.vectors",
    "_compiler.maths",
    "_compiler.kernels",
    "_compiler.numba",
    "_compiler.program",
    "_compiler.tracing",
    "_compiler.standard_form",
    "_compiler.scheduling",
    "_compiler.codegen",
    "_compiler.machine",
    "_custom_ops",
    "_host",
    "_session",
    "kernels",
    "simd",
    "",
    "ops",
    "graphs._model",
    "graphs._definitions",
    "graphs._builder",
    "graphs._fusion",
    "graphs._rewrites",
    "graphs._fallback",
    "graphs._repair",
    "graphs._inspection",
    "graphs",
    "testing",
    "_library",
    "export",
    "pytorch",
    "_cli",
    "__main__",
]


def modules():
    for folder, package in [("ort_lite", "ort_lite"), ("ops", "ort_lite.ops"), ("graphs", "ort_lite.graphs")]:
        for path in (ROOT / folder).rglob("*.py"):
            parts = path.relative_to(ROOT / folder).with_suffix("").parts
            yield ".".join([package, *parts]).removesuffix(".__init__"), path


MODULES = dict(modules())


def imports_of(path):
    """Those inside functions too."""
    for statement in ast.walk(ast.parse(path.read_text())):
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names if alias.name in MODULES)
        elif isinstance(statement, ast.ImportFrom):
            assert not statement.level, f"{path} has a relative import"
            for alias in statement.names if statement.module in MODULES else ():
                inner = f"{statement.module}.{alias.name}"
                yield inner if inner in (*MODULES, "ort_lite._bridge") else statement.module


def layer_of(module):
    inner = module.removeprefix("ort_lite").removeprefix(".")
    return max((layer for layer in LAYERS if f"{inner}.".startswith(f"{layer}.")), key=len)


def is_the_one_way_up(module, used):
    """A session whose model the runtime cannot open as it is, or that is to fuse it, asks graphs or ops."""
    if (module, used) == ("ort_lite._session.foreign", "ort_lite.ops._foreign"):
        return True
    return layer_of(module) == "_session" and layer_of(used) in ("graphs._repair", "graphs._rewrites", "graphs._fusion")


def is_the_front_end_for_nodes(module, used):
    """The meanings of nodes are traced as a body is."""
    tracers = ("_compiler.program", "_compiler.tracing", "_custom_ops")
    return layer_of(module) == "graphs._definitions" and layer_of(used) in tracers


def is_how_regions_are_judged(module, used):
    """Fusion reads the programs and the loops of its regions, and keeps what it finds in the cache."""
    is_theirs = layer_of(used) in (
        "_compiler.program",
        "_compiler.scheduling",
        "_compiler.vectors",
        "_compiler.machine",
    )
    return layer_of(module) == "graphs._fusion" and (is_theirs or used == "ort_lite._host.region_code")


IMPORTS = {
    module: {used for used in imports_of(path) if not is_the_one_way_up(module, used)}
    for module, path in MODULES.items()
}


def test_every_folder_of_the_compiler_and_of_graphs_is_a_layer():
    for module, path in MODULES.items():
        if path.name == "__init__.py" and module.rpartition(".")[0] in ("ort_lite._compiler", "ort_lite.graphs"):
            assert module.removeprefix("ort_lite.") in LAYERS


def test_imports_run_downward():
    rank = {module: LAYERS.index(layer_of(module)) for module in (*MODULES, "ort_lite._bridge")}
    assert [(module, used) for module in MODULES for used in IMPORTS[module] if rank[used] > rank[module]] == []


def test_no_modules_import_each_other():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) >= len(MODULES)


@pytest.mark.parametrize(
    ("package", "also"), [("ort_lite.ops", ()), ("ort_lite.graphs", ("ort_lite._base", "ort_lite.ops._foreign"))]
)
def test_ops_and_graphs_stand_on_the_public_names(package, also):
    used = {
        name
        for module in MODULES
        if module.startswith(package)
        for name in IMPORTS[module]
        if not is_the_front_end_for_nodes(module, name) and not is_how_regions_are_judged(module, name)
    }
    assert {name for name in used - PUBLIC if not name.startswith((package, *also))} == set()


def test_only_these_modules_are_public():
    found = {
        f"ort_lite.{module.name}"
        for module in pkgutil.iter_modules(ort_lite.__path__)
        if not module.name.startswith("_")
    }
    assert found <= PUBLIC


def test_only_one_package_imports_torch():
    importers = {module for module, path in MODULES.items() if re.search(r"(import|from) torch\b", path.read_text())}
    assert {layer_of(module) for module in importers} == {"pytorch"}


def public_names(module):
    """ort_lite.pytorch cannot be imported without torch, so its names are read from the source."""
    if module == "ort_lite.pytorch":
        return ast.literal_eval(MODULES[module].read_text().partition("__all__ = ")[2])
    return importlib.import_module(module).__all__


@pytest.mark.parametrize("name", sorted(PUBLIC))
def test_every_public_name_is_in_the_docs(name):
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert [public for public in public_names(name) if public not in manual] == []
