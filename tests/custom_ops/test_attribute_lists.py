"""Exporters write an item and a list of one for each other."""

from typing import Literal

import pytest
from authoring import F32

from ort_lite import InferenceSession, LoadError, graphs, onnx_op
from ort_lite.export import export_library
from support import RUNTIME, assert_same, f32, node_model, stock

X = f32([1, 2])
EXPECTED = f32([((1 * 3 + 0.5) * 4 + 7) * -1, ((2 * 3 + 0.5) * 4 + 7) * -1])
READS_STRING_LISTS = RUNTIME >= (1, 25)
SWAPPED = {"count": [3], "shift": [0.5], "whole": [4], "ints": 7, "floats": 1, "flag": [1]}
SWAPPED["mode"] = ["negate"] if READS_STRING_LISTS else "negate"


@pytest.fixture(scope="module")
def mixed():
    @onnx_op("test::Mixed", compiled=True)
    def mixed(
        x: F32,
        *,
        count: int,
        shift: float,
        whole: float,
        ints: list[int],
        floats: tuple[float, ...],
        flag: bool,
        mode: Literal["keep", "negate"],
    ) -> F32:
        y = ((x * count + shift) * whole + sum(ints)) * floats[0] * flag
        return -y if mode == "negate" else y

    return mixed


@pytest.mark.parametrize(
    "path", ["compiled", "numpy", "extensions", "lowered", pytest.param("library", marks=pytest.mark.slow)]
)
def test_on_every_path(mixed, path, tmp_path):
    model, feeds = node_model(mixed.schema.title, [X], **SWAPPED)
    if path == "library":
        export_library(model, tmp_path / "mixed.so", cpu="native")
        session = stock(model, tmp_path / "mixed.so")
    elif path == "lowered":
        session = stock(graphs.lower(model).model)
    else:
        session = InferenceSession(model, **{"host" if path == "extensions" else "kernels": path})
    assert_same(session.run(None, feeds)[0], EXPECTED)
    assert session.get_outputs()[0].type == "tensor(float)"


def test_inspect_agrees_with_a_session(mixed):
    assert not graphs.inspect(node_model(mixed.schema.title, [X], **SWAPPED)[0]).problems
    for wrong in ({"count": [3, 3]}, {"count": [3.0]}, {"ints": 0.5}, {"flag": [2]}, {"ints": "7"}):
        model, _ = node_model(mixed.schema.title, [X], **SWAPPED | wrong)
        (name,) = wrong
        assert f"attribute '{name}'" in graphs.inspect(model).problems[0].detail
        with pytest.raises(Exception, match=f"attribute '{name}'"):
            InferenceSession(model)


@pytest.mark.skipif(not READS_STRING_LISTS, reason="this runtime cannot read a list of strings")
@pytest.mark.parametrize("text", ["", "né", "a word of more than eight bytes"])
def test_strings(text):
    seen = []

    @onnx_op("test::Texts")
    def texts(x: F32, *, one: str, many: list[str]) -> F32:
        seen.append((one, many))
        return x

    model, feeds = node_model(texts.schema.title, [X], one=[text], many=text)
    InferenceSession(model).run(None, feeds)
    assert seen == [(text, [text])]


def test_a_listed_string_with_a_nul_is_refused():
    @onnx_op("test::Texts")
    def texts(x: F32, *, many: list[str]) -> F32:
        return x

    model, _ = node_model(texts.schema.title, [X], many=["whole", "cut\0short"])
    with pytest.raises(LoadError, match="attribute 'many' has a string with a NUL"):
        InferenceSession(model)
