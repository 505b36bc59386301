"""Imports run one way, and every public name is meant."""

import ast
import graphlib
import importlib
import pkgutil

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
}
ABOVE_GRAPHS = ("ort_lite._cli", "ort_lite.__main__", "ort_lite.testing", "ort_lite.export")
EXCEPTIONS = {
    ("ort_lite._hosting.opening", "ort_lite.graphs._diagnosing.recovery"),  # after a failed load only
    ("ort_lite.graphs._model.document", "ort_lite._base.files"),
    ("ort_lite.graphs._model.document", "ort_lite._base.source"),
    ("ort_lite.graphs._model.inference", "ort_lite._base.source"),
    ("ort_lite.graphs._diagnosing.reference", "ort_lite._base.schema"),
}


def modules():
    for folder, package in [("ort_lite", "ort_lite"), ("ops", "ort_lite.ops"), ("graphs", "ort_lite.graphs")]:
        for path in (ROOT / folder).rglob("*.py"):
            yield (
                ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]).removesuffix(".__init__"),
                path,
            )


MODULES = dict(modules())


def imports(statements):
    for statement in statements:
        if isinstance(statement, ast.ImportFrom) and statement.module.startswith("ort_lite"):
            for alias in statement.names:
                inner = f"{statement.module}.{alias.name}"
                yield inner if inner in (*MODULES, "ort_lite._bridge") else statement.module


def layer(module):
    prefixes = {3: ABOVE_GRAPHS, 2: "ort_lite.graphs", 1: "ort_lite.ops", 0: "ort_lite"}
    return next(number for number, prefix in prefixes.items() if module.startswith(prefix))


def test_imports_run_one_way():
    for module, path in MODULES.items():
        for used in imports(ast.walk(ast.parse(path.read_text()))):
            if (module, used) not in EXCEPTIONS:
                assert layer(used) <= layer(module), (module, used)
                assert layer(module) not in (1, 2) or layer(used) == layer(module) or used in PUBLIC, (module, used)
    graphlib.TopologicalSorter(
        {module: set(imports(ast.parse(path.read_text()).body)) for module, path in MODULES.items()}
    ).prepare()


def test_only_these_modules_are_public():
    found = {
        f"ort_lite.{module.name}"
        for module in pkgutil.iter_modules(ort_lite.__path__)
        if not module.name.startswith("_")
    }
    assert found <= PUBLIC


@pytest.mark.parametrize("name", sorted(PUBLIC))
def test_every_public_name_is_in_the_docs(name):
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert [public for public in importlib.import_module(name).__all__ if public not in manual] == []
