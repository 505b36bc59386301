"""Programs written against the release keep working, and so do models that it wrote. See release/."""

import json
import re
import warnings

import cases
import numpy as np
import pytest
import surface

import ort_lite
from ort_lite import graphs
from support import ROOT, RUNTIME, quiet_options, stock

RELEASED = json.loads((ROOT / "tests/release/surface.json").read_text())
MODELS = ROOT / "tests/release/models"
EXPECTED = {"built_in": cases.BUILT_IN, "users": cases.USERS, "contrib": cases.CONTRIB, **cases.PRIVATE_DOMAINS}
WITH_PRIVATE_DOMAINS = sorted((ROOT / "tests/release/private_domains").iterdir())


def still_accepts(released, current):
    """Whether every call that fitted the released parameters means the same with the current ones."""
    old, new = ([line.split(" ", 2) for line in lines] for lines in (released, current))
    old_order, new_order = ([name for name, kind, *_ in listed if "POSITIONAL" in kind] for listed in (old, new))
    if new_order[: len(old_order)] != old_order:
        return False
    by_name = {parameter[0]: parameter for parameter in new}
    for parameter in old:  # one that was required may gain a default
        if by_name.pop(parameter[0], [])[: len(parameter)] != parameter:
            return False
    return all(default or kind.startswith("VAR_") for _, kind, *default in by_name.values())


def is_kept(released, current):
    if isinstance(released, list):
        return isinstance(current, list) and still_accepts(released, current)
    return current == released or (released, current) == ("required", "optional")


def test_the_public_interface_has_only_grown():
    current = surface.surface()
    changed = {
        title: (entry, current.get(title))
        for title, entry in RELEASED.items()
        if not is_kept(entry, current.get(title))
    }
    assert changed == {}
    added = (title.split() for title, entry in current.items() if entry == "required" and title not in RELEASED)
    assert [words for words in added if f"ort-lite {words[1]} --help" in RELEASED] == []  # to a released command


@pytest.mark.parametrize(
    ("function", "is_compatible"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a=0, b=1, d=3, *rest, e=4, c=2, **others: 0, True),
        (lambda a, d=3, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, b=1, *, c=3: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
        (lambda renamed, b=1, *, c=2: 0, False),
    ],
)
def test_only_additions_to_a_signature_pass(function, is_compatible):
    assert still_accepts(surface.parameters(lambda a, b=1, *, c=2: 0), surface.parameters(function)) == is_compatible


def test_the_type_codes_of_onnxruntime_extensions_are_still_offered():
    extensions = pytest.importorskip("onnxruntime_extensions")
    assert ort_lite.PyCustomOpDef is ort_lite.PyOp is extensions.PyCustomOpDef


def stored(pattern):
    """A folder is named for the runtime that its models were written on."""
    for path in sorted(MODELS.glob(pattern)):
        is_newer = tuple(map(int, path.parent.name.split("."))) > RUNTIME
        skip = pytest.mark.skipif(is_newer, reason=f"ONNX Runtime {path.parent.name} wrote it, and this one is older")
        yield pytest.param(path, id=f"{path.parent.name}/{path.name}", marks=skip)


def assert_right(session, path):
    feeds = {found.name: cases.FEEDS[found.name] for found in session.get_inputs()}
    expected = EXPECTED[path.name.split("-")[0]]
    for found, (name, wanted) in zip(session.run(list(expected), feeds), expected.items(), strict=True):
        assert (found.dtype, found.shape) == (np.float32, wanted.shape), name
        np.testing.assert_allclose(found, wanted, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("kernels", ["numpy", pytest.param("auto", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("path", list(stored("*/*")))
def test_a_model_that_the_release_wrote_runs(path, kernels):
    cases.define_operators()
    with warnings.catch_warnings(action="error", category=UserWarning):
        session = ort_lite.InferenceSession(path, quiet_options(), kernels=kernels)
    served_by = "compiled" if kernels == "auto" and path.name.startswith("built_in") else "numpy"
    assert {node.path for node in session.custom_nodes()} == {served_by}
    assert_right(session, path)


@pytest.mark.parametrize("path", [*stored("*/built_in-*.onnx"), *stored("*/users-*.onnx")])
def test_a_model_that_the_release_wrote_can_be_rewritten(path):
    cases.define_operators()
    assert_right(stock(graphs.lower(path).model), path)
    assert_right(ort_lite.InferenceSession(graphs.optimize(path).model, quiet_options(), kernels="numpy"), path)


@pytest.mark.filterwarnings("ignore:ONNX Runtime has no kernel")
@pytest.mark.parametrize("path", WITH_PRIVATE_DOMAINS, ids=lambda path: path.name)
def test_a_private_domain_that_the_release_wrote_is_read(path):
    cases.define_operators()
    kind = path.name.split("-")[0]
    assert f"ort_lite.{kind}.".encode() in path.read_bytes()
    session = ort_lite.InferenceSession(path, quiet_options(), kernels="auto" if kind == "fused" else "numpy")
    served_by = {"reference": "reference", "fused": "compiled"}.get(kind, "numpy")
    assert [node.path for node in session.custom_nodes()] == [served_by]
    assert_right(session, path)


def test_every_model_is_present_and_holds_no_path():
    paths = [*MODELS.glob("*/*"), *WITH_PRIVATE_DOMAINS]
    assert len(paths) == 30
    for path in paths:
        assert not re.search(rb"[^\w/]/[a-z]+/\w", path.read_bytes()), path
