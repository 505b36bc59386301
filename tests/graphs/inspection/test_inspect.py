import ast
import io
import json
import pickle
import runpy

import numpy as np
import onnx
import pytest
from authoring import unary
from onnx.helper import make_node as node

from ort_lite import InferenceSession, LoadError, graphs
from support import DOMAIN, declared, f32, model_of, normal

X = normal(2, 3)


def test_every_problem_is_listed_at_once():
    nodes = [
        node("LogSoftmax", ["x"], ["a"], domain=DOMAIN),
        node("Cast", ["a"], ["b"], to=onnx.TensorProto.DOUBLE),
        node("Erf", ["b"], ["c"]),
        node("MaxRoiPool", ["x", "x"], ["d"], pooled_shape=[1, 1]),
        node("LogSoftmx", ["x"], ["e"], domain=DOMAIN),
        node("Mystery", ["e"], ["f"], domain="vendor"),
        node("LogSoftmax", ["x"], ["g"], domain=DOMAIN, axes=1),
        node("Gelu", ["x"], ["h"], domain="com.microsoft"),
        node("Sqrt", ["whole"], ["i"]),
    ]
    inputs = {"x": (np.float32, None), "whole": (np.int32, ["n", 2])}
    report = graphs.inspect(model_of(nodes, inputs, list("cdfghi"), opset=22))
    assert [(found.name, found.path) for found in report.custom_nodes] == [("a", "compiled")]
    assert [(found.name, found.reason, found.path) for found in report.problems] == [
        ("c", "type", "repaired"),
        ("d", "opset", "repaired"),
        ("e", "unknown operator", None),
        ("f", "unknown operator", None),
        ("g", "invalid", None),
        ("i", "invalid", None),
    ]
    assert json.loads(json.dumps(report.as_data()))["inputs"][1] == {
        "name": "whole",
        "type": "int32",
        "shape": ["n", 2],
    }


def test_subnormal_weights_are_counted_wherever_they_are_stored(tmp_path):
    large = np.resize(f32([1, -1e-40, 0, np.nan, 1.2e-38]), 5000)
    weights = {"large": large, "wide": np.array([1e-40, 1e-310]), "half": np.float16([1e-7]), "plain": f32([0, 1])}
    nodes = [node("Constant", [], ["made"], value=onnx.numpy_helper.from_array(f32([1e-45, 1e-39])))]
    nodes += [node("Identity", [name], [f"y_{name}"]) for name in weights]
    model = model_of(nodes, {}, [found.output[0] for found in nodes], weights)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    report = graphs.inspect(tmp_path / "model.onnx")
    assert json.loads(json.dumps(report.as_data()))["subnormal_weights"] == {"large": 1000, "wide": 1, "made": 2}


def test_nodes_are_examined_inside_functions_and_under_either_name_of_the_default_domain():
    unary(abs)
    inner = [node("Unary", ["a"], ["b"], domain="test"), node("Mystery", ["b"], ["c"], domain="vendor")]
    imports = [onnx.helper.make_opsetid(domain, 1) for domain in ("test", "vendor")]
    function = onnx.helper.make_function("local", "F", ["a"], ["c"], inner, imports)
    function.value_info.append(declared("c", np.float64, [2, 3]))
    nodes = [node("F", ["x"], ["f"], domain="local"), node("Erf", ["f"], ["y"])]
    model = model_of(nodes, {"x": X}, ["y"], functions=[function])
    model.graph.node[1].domain = "ai.onnx"
    report = graphs.inspect(model)
    assert [(found.op_type, found.path) for found in report.custom_nodes] == [("Unary", "numpy")]
    assert [(found.op_type, found.input_types, found.reason) for found in report.problems] == [
        ("Mystery", ["float32"], "unknown operator"),
        ("Erf", ["float64"], "type"),
    ]


def test_a_session_names_every_unknown_operator_with_near_matches():
    nodes = [
        node("Gathr", ["x", "x"], ["a"], domain=DOMAIN),
        node("Mystery", ["a"], ["b"], domain="vendor"),
        node("Nope", ["b"], ["y"]),
    ]
    with pytest.raises(
        LoadError, match=r"(?s)ai.ortlite::Gathr.*did you mean .*ai.ortlite::Gather.*vendor::Mystery.*Nope"
    ):
        InferenceSession(model_of(nodes, {"x": X}, ["y"]))


@pytest.mark.parametrize(
    "name", ["Plain", "class", "np", "9 lives", 'a"""\n\'); import os #\\', "né\u2028", "__import__"]
)
def test_stubs_keep_names_as_data_and_fit_the_nodes(tmp_path, name):
    attributes = {name: 1, "lambda": [0.5], "x0": "text"}
    nodes = [
        node(name, ["x", "", "x"], ["a"], domain=f"stub {name}", **attributes),
        node(name, ["wide", "at", "wide"], ["b"], domain=f"stub {name}", sometimes=2.0, **attributes),
    ]
    feeds = {"x": X, "wide": X.astype(float), "at": np.array(1)}
    model = model_of(nodes, feeds, [declared("a", np.float32), declared("b", float)])
    source = graphs.inspect(model).stubs()
    assert "os" not in {
        alias.name for found in ast.walk(ast.parse(source)) if isinstance(found, ast.Import) for alias in found.names
    }
    (tmp_path / "stubs.py").write_text(source, encoding="ascii")
    runpy.run_path(str(tmp_path / "stubs.py"))
    assert not graphs.inspect(model).problems
    with pytest.raises(Exception, match="NotImplementedError: write the body"):
        InferenceSession(model).run(None, feeds)


def an_npz():
    np.savez(buffer := io.BytesIO(), x=X)
    return buffer.getvalue()


GOOD = model_of([node("Add", ["x", "w"], ["y"])], {"x": f32(1)}, ["y"], {"w": normal(5000)})


@pytest.mark.parametrize("open_model", [InferenceSession, graphs.inspect, graphs.optimize, graphs.lower])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (GOOD.SerializeToString()[:9000], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (an_npz(), "zip archive"),
        (pickle.dumps([1]), "not an ONNX model"),
        (b"<!DOCTYPE html>", "not an ONNX model"),
        (b"hello", "not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, open_model, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(LoadError, match=f"model.onnx is .*{message}"):
        open_model(tmp_path / "model.onnx")


@pytest.mark.parametrize("open_model", [InferenceSession, graphs.optimize])
def test_missing_or_short_external_data(tmp_path, open_model):
    model = onnx.load_model_from_string(GOOD.SerializeToString())
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "weights").write_bytes(b"short")
    with pytest.raises(LoadError, match="weights is truncated"):
        open_model(tmp_path / "model.onnx")
    (tmp_path / "weights").unlink()
    with pytest.raises(LoadError, match="weights is missing"):
        open_model(tmp_path / "model.onnx")
