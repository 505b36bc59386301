"""Operators whose outputs differ in count and types from node to node."""

from typing import Any

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.typing import NDArray
from onnx import helper

import ort_lite
from ort_lite import InferenceSession, LoadError, graphs, onnx_op
from ort_lite.export import export_library
from support import assert_same, declared, f32, model_of, node_model, quiet_options

X = f32([[1, 5, 2], [7, 0, 3]])


def extreme_types(x, *, with_index):
    return [x.dtype, np.int64] if with_index else [x.dtype]


@onnx_op("varying::Largest", output_types=extreme_types)
def largest(x: NDArray[Any], *, with_index: bool = False) -> list[NDArray[Any]]:
    return [x.max(-1), x.argmax(-1)] if with_index else [x.max(-1)]


@onnx_op("varying::As", output_types=lambda x, *, to: to)
def cast(x: NDArray[Any], *, to: str) -> NDArray[Any]:
    return x.astype(to)


cast.shape(lambda x: x.shape)


@onnx_op("varying.echo::*", output_types=lambda *inputs, output_count: [object] * output_count)
def echo(*inputs: NDArray[Any] | None, op_type: str, output_count: int, **attributes: Any) -> list[NDArray[Any]]:
    present = [x is not None for x in inputs]
    shown = {name: np.asarray(value).tolist() for name, value in sorted(attributes.items())}
    return [np.array(f"{op_type} {present} {shown}", object)] * output_count


def node(op_type, inputs, outputs, **attributes):
    return helper.make_node(op_type, inputs, outputs, domain="varying", **attributes)


def two_signatures():
    nodes = [
        node("Largest", ["x"], ["a"]),
        node("Largest", ["x"], ["b", "at"], with_index=1),
        helper.make_node("Neg", ["at"], ["negated"]),
        node("Largest", ["negated"], ["c"]),
    ]
    return model_of(nodes, {"x": (np.float32, ["n", 3])}, ["a", "b", "at", "c"])


def check_two_signatures(session):
    expected = [f32([5, 7]), f32([5, 7]), np.array([1, 0]), np.array(0)]
    for found, wanted in zip(session.run(None, {"x": X}), expected, strict=True):
        assert_same(found, wanted)


@pytest.mark.parametrize(
    "settings",
    [{}, {"fuse": True}, {"fallback": False}, {"host": "extensions"}],
    ids=["plain", "fused", "strict", "extensions"],
)
def test_nodes_of_one_operator_differ_in_count_and_types(settings):
    session = InferenceSession(two_signatures(), **settings)
    check_two_signatures(session)
    assert {(found.domain, found.op_type, found.path) for found in session.custom_nodes()} == {
        ("varying", "Largest", "numpy")
    }


@pytest.mark.parametrize("name", ["saved.onnx", "saved.ort"])
def test_a_model_that_the_runtime_saved_opens_again(tmp_path, name):
    InferenceSession(node_model("varying.echo::Elsewhere", [X])[0])  # the runtime saves its domain too
    options = quiet_options()
    options.optimized_model_filepath = str(tmp_path / name)
    InferenceSession(two_signatures(), options)
    check_two_signatures(InferenceSession(tmp_path / name))


def test_options_serve_models_with_other_signatures():
    options = ort_lite.register(quiet_options())
    for to in ("int8", "float64", "int8"):
        model, feeds = node_model("varying::As", [X], to=to)
        assert_same(InferenceSession(model, options).run(None, feeds)[0], X.astype(to))


def test_the_builder_and_the_runtime_know_its_types_and_shapes():
    session = InferenceSession(graphs.one_node_model(cast, X, to="int16"))
    assert [(found.type, found.shape) for found in session.get_outputs()] == [("tensor(int16)", [2, 3])]
    assert [found.path for found in graphs.inspect(two_signatures()).custom_nodes] == ["numpy"] * 3


def test_float16_between_nodes_that_the_runtime_widens():
    nodes = [
        helper.make_node("Sin", ["x"], ["a"]),
        node("As", ["a"], ["b"], to="float16"),
        helper.make_node("Cos", ["b"], ["y"]),
    ]
    x = X.astype(np.float16)
    (found,) = InferenceSession(model_of(nodes, {"x": x}, ["y"])).run(None, {"x": x})
    np.testing.assert_allclose(found, np.cos(np.sin(x)), atol=1e-3, strict=True)


def test_in_a_subgraph_and_with_a_skipped_output():
    branch = helper.make_graph([node("Largest", ["x"], ["", "at"], with_index=1)], "branch", [], [declared("at")])
    choice = helper.make_node("If", ["flag"], ["y"], then_branch=branch, else_branch=branch)
    feeds = {"x": X, "flag": np.array(True)}
    assert_same(InferenceSession(model_of([choice], feeds, ["y"])).run(None, feeds)[0], np.array([1, 0]))


def test_one_operator_serves_a_domain_with_any_inputs_and_attributes():
    attributes = {"a b": 1, "c": [0.5], "d": "text", "e": onnx.numpy_helper.from_array(np.array([True]))}
    model, feeds = node_model("varying.echo::Any/Name", [X, None, np.array(1)], outputs=2, **attributes)
    expected = "Any/Name [True, False, True] {'a b': 1, 'c': [0.5], 'd': 'text', 'e': [True]}"
    assert [found.item() for found in InferenceSession(model).run(None, feeds)] == [expected] * 2
    graph = graphs.Graph()
    graph.output("y", graph.call("varying.echo::Built", X, outputs=1, k=[2])[0])
    assert InferenceSession(graph.model()).run(None, {})[0].item() == "Built [True] {'k': [2]}"


@pytest.mark.parametrize(
    ("title", "outputs", "attributes", "message"),
    [
        ("varying::Largest", 2, {}, "the node has 2 outputs, but the operator gives 1"),
        ("varying::Largest", 1, {"misspelt": 1}, "there is no attribute 'misspelt'"),
        ("varying::As", 1, {"to": "complex64"}, "output 0 would be complex64"),
        ("varying::As", 1, {}, "attribute 'to' is required"),
        ("varying.echo::A", 1, {"g": helper.make_graph([], "g", [], [])}, "attribute 'g' is of kind graph"),
    ],
)
def test_a_faulty_node_is_named_when_the_model_loads(title, outputs, attributes, message):
    with pytest.raises(LoadError, match=rf"node 'the_node' \({title}\): \w+: {message}"):
        InferenceSession(node_model(title, [X], outputs, **attributes)[0])


def test_an_unknown_operator_before_it_is_the_reported_cause():
    nodes = [helper.make_node("Missing", ["x"], ["a"], domain="nowhere"), node("Largest", ["a"], ["y"])]
    with pytest.raises(LoadError, match="nowhere::Missing"):
        InferenceSession(model_of(nodes, {"x": X}, ["y"]))


def test_a_body_that_breaks_its_rule_is_an_error():
    @onnx_op("varying::Liar", output_types=lambda x: np.int64)
    def liar(x: NDArray[Any]) -> NDArray[Any]:
        return x

    model, feeds = node_model("varying::Liar", [X])
    with pytest.raises(Exception, match=r"\(varying::Liar\): TypeError: output 0 is float32, but is declared int64"):
        InferenceSession(model).run(None, feeds)


@pytest.mark.parametrize(
    "model",
    [two_signatures(), model_of([node("As", ["x"], ["y"], to="int8")], {"x": X}, [declared("y", np.int8)])],
    ids=["two", "declared"],
)
def test_register_refuses_it(model):
    options = ort_lite.register(quiet_options())
    message = "only ort_lite.InferenceSession can serve it"
    with pytest.warns(match=message), pytest.raises(Exception, match=message):
        onnxruntime.InferenceSession(model.SerializeToString(), options)


def test_register_refuses_a_model_that_it_is_shown():
    with pytest.raises(LoadError, match="echo::Name: its outputs differ"):
        ort_lite.register(quiet_options(), model=node_model("varying.echo::Name", [X])[0])


def test_export_refuses_it(tmp_path):
    with pytest.raises(ValueError, match="InferenceSession can serve it"):
        export_library(two_signatures(), tmp_path / "library.so")
    assert not list(tmp_path.iterdir())


def test_what_cannot_go_with_it():
    def body(x: NDArray[np.float32]) -> NDArray[np.float32]:
        return x

    with pytest.raises(TypeError, match="output_types is for a numpy body"):
        onnx_op("varying::No", compiled=True, output_types=lambda x: x.dtype)(body)
    with pytest.raises(TypeError, match=r"rule for output types of varying::No must take \(x\)"):
        onnx_op("varying::No", output_types=lambda: None)(body)
    with pytest.raises(ValueError, match="needs output_types"):
        onnx_op("varying::*")(body)
    with pytest.raises(ValueError, match="would serve standard operators"):
        onnx_op("::*", output_types=lambda x: x.dtype)(body)
    with pytest.raises(TypeError, match="cannot have a compiled kernel"):
        cast.kernel(lambda x, out: None)
