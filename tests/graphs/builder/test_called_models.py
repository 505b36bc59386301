"""``Graph.call`` on a whole model, against the stock runtime on that model alone."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from ort_lite import InferenceSession, graphs, ops
from support import assert_same, f32, normal, stock

X = normal(2, 3, 4)


def parsed(text, opset=21, imports="", **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}{imports}]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def alone(model, x):
    return stock(model).run(None, {"x": x})


def around(model, shape=("n", 3, 4), opset=21):
    """The model between two negations."""
    graph = graphs.Graph(opset=opset)
    y = graph.call(model, graph.call("Neg", graph.input("x", np.float32, shape)))
    graph.output("y", graph.call("Neg", y))
    return graph.model()


BODIES = {
    "softmax over several axes": (11, "y = Softmax<axis = 1>(x)"),
    "attributes that became inputs": (
        9,
        "a = Slice<starts = [1], ends = [3], axes = [2]>(x) b = Clip<min = 0.1>(a) c = ReduceMean<axes = [1]>(b) "
        "y, i = TopK<k = 1>(c)",
    ),
    "an unused output": (9, "a, b = Split<axis = 2>(x) y = Dropout<ratio = 0.5>(b)"),
    "an old branch": (
        12,
        "c = Constant<value = bool {1}>() y = If(c) <then_branch = t () => (float[n, 3, 4] a) { a = Softmax(x) }, "
        "else_branch = e () => (float[n, 3, 4] a) { a = Abs(x) }>",
    ),
    "a loop": (
        13,
        "m = Constant<value = int64 {3}>() y = Loop(m, , x) <body = b (int64 i, bool c, float[n, 3, 4] s) => "
        "(bool d, float[n, 3, 4] t) { d = Identity(c) u = ReduceMax<axes = [1]>(x) t = Add(s, u) }>",
    ),
    "a newer opset": (22, "y = Sin(x)"),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_model_keeps_its_meaning_at_the_graphs_opset(name):
    opset, body = BODIES[name]
    model = parsed(f"(float[n, 3, 4] x) => (float[a, b, c] y) {{ {body} }}", opset)
    onnx.checker.check_model(built := around(model), full_check=True)
    assert_same(alone(built, X)[0], -alone(model, -X)[0])


def test_it_can_be_called_twice_with_functions_and_external_data(tmp_path, monkeypatch):
    text = """(float[n, 70] x, float[1] b) => (float[n, 70] y, float[n, 70] x) { p = MatMul(x, w) y = own.Shift(p, b) }
        <domain: "own", opset_import: ["": 17]> Shift (x, b) => (y) { m = ReduceMax<axes = [1]>(x) y = Add(m, x) }"""
    model = parsed(text, 17, ', "own": 1', w=normal(70, 70), b=f32([1]))
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    graph, x = graphs.Graph(), normal(5, 70)
    first, same = graph.call(path, graph.input("x", np.float32, ["rows", 70]), name="first")
    second, _ = graph.call(str(path), x=first)
    graph.output("y", second), graph.output("p", same)
    assert graph.spec(second).dims == ("rows", 70) and graph.model().graph.node[0].name == "first/MatMul"
    onnx.checker.check_model(graph.model(), full_check=True)
    assert_same(alone(graph.model(), x)[0], alone(path, alone(path, x)[0])[0])
    assert_same(alone(graph.model(), x)[1], x)


def test_its_names_for_sizes_and_its_stale_shapes_stay_behind():
    model = parsed("(float[n] x) => (float[1] y) <float[n] a> { a = Abs(x) y = Neg(a) }")
    graph = graphs.Graph()
    x, z = graph.input("x", np.float32, ["m"]), graph.input("z", np.float32, ["n"])
    graph.output("y", graph.call("Shape", graph.call("Concat", graph.call(model, x), graph.call(model, z), axis=0)))
    assert stock(graph.model()).run(None, {"x": normal(2), "z": normal(5)})[0] == [7]


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize("shape", [("n", "h", None), None])
def test_a_run_checks_the_sizes_that_the_model_declares(opset, shape):
    model = parsed(
        "(float[n, 3, 4] x) => (float[m, 12] y) { s = Constant<value = int64[2] {-1, 12}>() y = Reshape(x, s) }", 11
    )
    session = stock(around(model, shape, opset))
    assert_same(session.run(None, {"x": X})[0], X.reshape(2, 12))
    with pytest.raises(Exception, match="x must have size 3 on axis 1"):
        session.run(None, {"x": normal(2, 4, 3)})
    with pytest.raises(Exception, match=r"[Rr]ank"):
        session.run(None, {"x": normal(2, 3, 4, 2)})


def test_custom_nodes_keep_their_kernels_and_standard_forms():
    inner = graphs.Graph(opset=13)
    inner.output("y", inner.call(ops.log_softmax, inner.input("x", np.float32, ["n", 3, 4]), axis=1))
    graph = graphs.Graph()
    graph.output("y", graph.call(ops.log_softmax, graph.call(inner.model(), graph.input("x", np.float32, X.shape))))
    expected = X - np.log(np.exp(X).sum(1, keepdims=True))
    expected -= np.log(np.exp(expected).sum(2, keepdims=True))
    session = InferenceSession(graph.model(), kernels="numpy")
    assert len(session.custom_nodes()) == 2
    for runner in (session, stock(graph.model())):
        np.testing.assert_allclose(runner.run(None, {"x": X})[0], expected, atol=1e-6)


def test_other_domains_keep_their_versions():
    text = """(float[n, 2] x) => (int64[n] y, seq(map(int64, float)) odds) {
        y, s = ai.onnx.ml.LinearClassifier<coefficients = [1.0, -1.0, -1.0, 1.0], intercepts = [0.0, 0.5],
            classlabels_ints = [7, 9]>(x)
        odds = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 9]>(s) }"""
    model, graph, x = parsed(text, 9, ', "ai.onnx.ml": 1'), graphs.Graph(), normal(6, 2)
    for name, value in zip("ab", graph.call(model, graph.input("x", np.float32, ["n", 2])), strict=True):
        graph.output(name, value)
    (labels, odds), expected = alone(graph.model(), x), alone(model, x)
    assert labels.tolist() == expected[0].tolist() and odds == expected[1]
    encoder = "(int64[n] x) => (int64[n] y) { y = ai.onnx.ml.LabelEncoder<keys_int64s = [7], values_int64s = [1]>(x) }"
    with pytest.raises(ValueError, match=r"from opset 2 to 1 of ai\.onnx\.ml: LabelEncoder may differ"):
        graph.call(parsed(encoder, 21, ', "ai.onnx.ml": 2'), [7])


def test_a_mistake_adds_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, graph = parsed("(float[n, 3] x) => (float[n, 3] y) { y = Gelu(x) }"), graphs.Graph(opset=17)
    x = graph.input("x", np.float32, ["n", None])
    Path("text.onnx").write_text("no model")
    mistakes = {
        "the model: give each of its inputs once, by position or by name: x": lambda: graph.call(model, x, x=x),
        "each of its inputs once": lambda: graph.call(model),
        "its input 'x' must be float32, not float64": lambda: graph.call(model, np.ones((1, 3))),
        r"must have the shape \['n', 3\], not \[2, 3, 4\]": lambda: graph.call(model, X),
        "is not one value of this graph": lambda: graph.call(model, None),
        r"'y' cannot move from opset 21 to 17: .* try Graph\(opset=21\)": lambda: graph.call(model, x),
        "No such file.*absent.onnx": lambda: graph.call("absent.onnx", x),
        "text.onnx": lambda: graph.call("text.onnx", x),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(Exception, match=message):
            mistake()
    graph.output("y", x)
    assert [node.op_type for node in graph.model().graph.node] == ["Identity"]
