import warnings
from typing import TypeVar

import numpy as np
import onnx
import pytest
from authoring import unary
from numpy.typing import NDArray

from ort_lite import InferenceSession, TensorSpec, graphs, onnx_op, ops
from support import assert_same, f32, normal, stock

Number = TypeVar("Number", np.float32, np.float64, np.int32)
BOXES = f32([[0, 0, 1, 4, 5], [0, 2, 2, 3, 7]])
FEEDS = {"features": normal(1, 8, 8, 3), "boxes": BOXES}


def built_in_operators(opset=21):
    graph = graphs.Graph(opset=opset)
    features = graph.input("features", np.float32, [1, "height", "width", 3])
    boxes = graph.call(ops.gather, graph.input("boxes", np.float32, ["count", 5]), [1, 0, 1])
    pooled = graph.call(ops.roi_pooling, features, boxes, pooled_h=2, pooled_w=2, box_order="yxyx")
    powered = graph.call(ops.pow_fusion, graph.call("Relu", pooled), 1.5, scale=2, shift=0.5)
    for position, plane in enumerate(graph.call(ops.unstack, graph.call(ops.log_softmax, powered, axis=1), axis=-1)):
        graph.output(f"plane{position}", plane)
    return graph.model()


@pytest.mark.parametrize("opset", [11, 12, 13, 17, 18, 21])
def test_a_model_is_valid_portable_and_can_be_lowered(opset):
    model = built_in_operators(opset)
    lowered = graphs.lower(model).model
    for valid in (model, lowered):
        onnx.checker.check_model(valid, full_check=True)
    assert not lowered.functions and {node.domain for node in lowered.graph.node} == {""}
    session = InferenceSession(model)
    assert [node.path for node in session.custom_nodes()] == ["compiled"] * 5
    assert [output.shape for output in session.get_outputs()] == [[3, 2, 2]] * 3
    for standard in (model, lowered):
        np.testing.assert_allclose(session.run(None, FEEDS), stock(standard).run(None, FEEDS), 1e-5, 1e-5)


def test_a_constant_axis_gives_a_shape_that_the_runtime_cannot_infer():
    graph = graphs.Graph()
    graph.output("y", graph.call(ops.gather, graph.input("x", np.float32, ["n", 9]), [[1, 2]], axis=1))
    assert InferenceSession(graph.model()).get_outputs()[0].shape == ["n", 1, 2]


def test_numbers_take_their_neighbours_type_and_outputs_may_repeat():
    graph = graphs.Graph()
    x = graph.input("x", np.float64, [2])
    y = graph.call("Add", x, 0.1)
    for name, value in {"y": y, "again": y, "same": x, "fixed": graph.constant([1, 2])}.items():
        graph.output(name, value)
    assert graph.model() == graph.model()
    onnx.checker.check_model(graph.model(), full_check=True)
    results = stock(graph.model()).run(None, {"x": np.zeros(2)})
    assert [result.tolist() for result in results] == [[0.1, 0.1], [0.1, 0.1], [0, 0], [1, 2]]


def test_the_runtimes_own_operators_and_counted_outputs():
    graph = graphs.Graph()
    halves = graph.call("Split", graph.call("com.microsoft::Gelu", graph.input("x", np.float32, [4])), num_outputs=2)
    graph.output("y", graph.call(ops.pow_fusion, halves[1], 2))
    np.testing.assert_allclose(InferenceSession(graph.model()).run(None, {"x": f32([0, 0, 10, 20])})[0], [100, 400])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda graph, x: graph.call("Rleu", x), "did you mean .*Relu"),
        (lambda graph, x: graph.call("Relu", x, alpha=1), "no attribute 'alpha'"),
        (lambda graph, x: graph.call("Relu", x, x), "at most 1"),
        (lambda graph, x: graph.call("Concat", x, x), "axis"),
        (lambda graph, x: graph.call("Softmax", x, axis="last"), "'axis' is 'last'"),
        (lambda graph, x: graph.call("Add", x, np.ones(3, np.int64)), "Add: .*type"),
        (lambda graph, x: graph.call("MatMul", x, normal(4, 4)), "MatMul: .*[Ii]ncompatible"),
        (lambda graph, x: graph.call(ops.log_softmax, x, axes=1), "no attribute 'axes'; it has axis"),
        (lambda graph, x: graph.call(ops.log_softmax, x, axis=2), "axis 2 is out of range"),
        (lambda graph, x: graph.call(ops.gather, x), "input 'indices' is missing"),
        (lambda graph, x: graph.call(ops.gather, x, [3], axis=1), "index 3 at position 0"),
        (lambda graph, x: graph.call(ops.roi_pooling, x, x, pooled_h=1, pooled_w=1), "name box_order"),
        (lambda graph, x: graph.call(ops.unstack, x), "pass outputs=N"),
        (lambda graph, x: graph.call(np.exp, x), "not an operator"),
        (lambda graph, x: graph.call("Relu", graphs.Graph().input("z", np.float32, [])), "not one value of this graph"),
        (lambda graph, x: graph.input("x", np.float32, []), "distinct"),
        (lambda graph, x: graph.input("z", np.float32, [-1]), "None for an unknown size"),
        (lambda graph, x: graph.output("y", x, [1, 4]), "has the shape"),
        (lambda graph, x: graph.model(), "no output"),
        (lambda graph, x: graphs.Graph(opset=99), "must be from 11 to"),
    ],
)
def test_a_mistake_is_reported_at_its_call_and_adds_nothing(mistake, message):
    graph = graphs.Graph()
    x = graph.input("x", np.float32, ["n", 3])
    with pytest.raises((TypeError, ValueError), match=message):
        mistake(graph, x)
    graph.output("y", graph.call("Neg", x))
    assert [node.op_type for node in graph.model().graph.node] == ["Neg"] and not graph.model().graph.initializer


def two_nodes(operator, first, second, dtype=np.float32, opset=21):
    graph = graphs.Graph(opset=opset)
    x = graph.input("x", dtype, [2, 3])
    for name, attributes in {"a": first, "b": second}.items():
        graph.output(name, graph.call(operator, x, **attributes), [2, 3])
    with warnings.catch_warnings(action="error"):
        return graph.model()


def references(model):
    (function,) = model.functions
    assert not function.overload
    return {found.ref_attr_name for node in function.node for found in node.attribute} - {""}


def assert_portable(model, x, expected):
    onnx.checker.check_model(model, full_check=True)
    assert not graphs.inspect(model).problems
    for session in (InferenceSession(model), stock(model), stock(graphs.lower(model).model)):
        for found, wanted in zip(session.run(None, {"x": x}), expected, strict=True):
            assert_same(found, wanted)


@pytest.mark.parametrize("opset", [11, 12, 21])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
@pytest.mark.parametrize(("factor", "is_the_attribute"), [(lambda k: k, True), (lambda k: k * k + 1, False)])
def test_nodes_with_different_attributes_share_one_function(factor, is_the_attribute, dtype, opset):
    @onnx_op("test::Times")
    def times(x: NDArray[Number], *, k: int = 2) -> NDArray[Number]:
        return x * factor(k)

    times.standard(lambda graph, x, *, k: graph.call("Mul", x, factor(k)))
    model, x = two_nodes(times, {}, {"k": 3}, dtype, opset), np.arange(6, dtype=dtype).reshape(2, 3)
    assert_portable(model, x, [x * factor(2), x * factor(3)])
    assert (references(model) == {"k"}) == (is_the_attribute and opset >= 12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("scale", "shift"), [(3, 0.5), (3, 0), (1, 0.5), (1, 0)])
def test_pow_fusions_share_one_function_whatever_their_scales_and_shifts(scale, shift, dtype):
    graph = graphs.Graph()
    x = graph.input("x", dtype, [4])
    graph.output("a", graph.call(ops.pow_fusion, x, 3, scale=2, shift=1))
    graph.output("b", graph.call(ops.pow_fusion, x, 3, scale=scale, shift=shift))
    x = np.array([-0.0, 0, 1.5, -2], dtype)
    assert_portable(graph.model(), x, [(2 * x + 1) ** 3, (scale * x + shift if shift else scale * x) ** 3])
    assert references(graph.model()) >= ({"scale", "shift"} if shift else {"scale"})


def test_an_attribute_of_a_standard_node_refers_to_the_operators():
    model, x = two_nodes(ops.log_softmax, {"axis": 0}, {}), np.zeros((2, 3), np.float32)
    assert references(model) == {"axis"}
    np.testing.assert_allclose(stock(model).run(None, {"x": x}), [x - np.log(2), x - np.log(3)], 1e-6)


def test_a_default_that_a_node_cannot_hold_is_not_rounded():
    @onnx_op("test::Plus")
    def plus(x: NDArray[np.float64], *, k: float = 0.1) -> NDArray[np.float64]:
        return x + k

    plus.standard(lambda graph, x, *, k: graph.call("Add", x, k))
    x = np.zeros((2, 3))
    assert_portable(two_nodes(plus, {}, {"k": 0.5}, np.float64), x, [x + 0.1, x + 0.5])


def test_a_standard_form_that_calls_another_operator_does_not_use_that_ones_function():
    (operator := unary(lambda x: 9 * x * x)).standard(lambda graph, x: graph.call(ops.pow_fusion, x, 2, scale=3))
    graph = graphs.Graph()
    x = graph.input("x", np.float32, [1])
    graph.output("a", graph.call(operator, x), [1])
    graph.output("b", graph.call(ops.pow_fusion, x, 2, scale=2))
    assert_portable(graph.model(), f32([1]), f32([[9], [4]]))


def test_nodes_whose_standard_forms_differ_in_structure_need_the_library():
    graph = graphs.Graph(opset=12)
    x = graph.input("x", np.float32, [2, 3])
    graph.output("y", graph.call(ops.log_softmax, graph.call(ops.log_softmax, x, axis=0), axis=-1))
    with pytest.warns(UserWarning, match="needs the library.*LogSoftmax"):
        model = graph.model()
    assert not model.functions
    np.testing.assert_allclose(
        *(
            session.run(None, {"x": normal(2, 3)})
            for session in (InferenceSession(model), stock(graphs.lower(model).model))
        ),
        1e-5,
    )


def test_one_node_model():
    with warnings.catch_warnings(action="error"):
        model = graphs.one_node_model(ops.unstack, TensorSpec(np.int32, ["n", 2]), axis=1)
    onnx.checker.check_model(model)
    assert_same(InferenceSession(model).run(["output_1"], {"x": np.int32([[1, 2]])})[0], np.int32([2]))
    assert InferenceSession(graphs.one_node_model(unary(np.negative), f32([1]))).run(["output"], {"x": f32([1])}) == [
        -1
    ]


def test_lower_names_an_operator_without_a_standard_form():
    with pytest.raises(ValueError, match="test::Unary has no standard form; attach one"):
        graphs.lower(graphs.one_node_model(unary(abs), f32([1])))


def test_lower_falls_back_on_the_models_own_function_and_lists_the_runtimes_operators():
    unary(abs)
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 17, "test": 1, "com.microsoft": 1]>
        g (float[1] x) => (float[1] y) { t = test.Unary(x) y = com.microsoft.Gelu(t) }
        <domain: "test", opset_import: ["": 17]> Unary (t) => (x) { x = Abs(t) }"""
    )
    result = graphs.lower(model)
    assert [(decision.op_type, decision.note) for decision in (*result.changed, *result.left)] == [
        ("Unary", "standard ONNX"),
        ("Gelu", "it is ONNX Runtime's own operator, in com.microsoft"),
    ]
    assert not result.model.functions and stock(result.model).run(None, {"x": f32([-20])}) == [20]


def test_lower_says_what_differs_and_what_will_not_load():
    notes = " ".join(graphs.lower(built_in_operators(22)).notes)
    assert "cannot load the MaxRoiPool" in notes and "LogSoftmax: Standard ONNX loses" in notes


@pytest.mark.parametrize("opset", [11, 13, 21])
@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        (ops.gather, [normal(3, 4, 2), f32([[-4.5, 9], [np.nan, 3]]), np.int32(-2)], {"out_of_range": "zero"}),
        (ops.gather, [np.array([["a", "b"], ["c", "d"]], object), np.int32([1, 5])], {"out_of_range": "zero"}),
        (ops.pow_fusion, [np.int32([2, 3]), np.uint8(3)], {}),
        (ops.pow_fusion, [normal(4, dtype=np.float16), np.float64(2)], {"scale": 0.5, "shift": 1}),
        (
            ops.roi_pooling,
            [normal(1, 3, 8, 8), BOXES],
            {"pooled_h": 2, "pooled_w": 3, "scale": 0.5, "box_order": "xyxy", "layout": "NCHW"},
        ),
    ],
)
def test_lower_covers_every_attribute(operator, inputs, attributes, opset):
    graph, feeds = graphs.Graph(opset=opset), {f"x{position}": np.asarray(x) for position, x in enumerate(inputs)}
    graph.output(
        "y", graph.call(operator, *(graph.input(name, x.dtype, x.shape) for name, x in feeds.items()), **attributes)
    )
    assert_same(
        stock(graphs.lower(graph.model()).model).run(None, feeds)[0],
        InferenceSession(graph.model()).run(None, feeds)[0],
    )


def test_a_model_with_our_nodes_can_be_quantized(tmp_path):
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        def __init__(self):
            self.remaining = [{"x": normal(4, 16)}]

        def get_next(self):
            return self.remaining.pop() if self.remaining else None

    graph = graphs.Graph()
    hidden = graph.call(
        ops.pow_fusion, graph.call("MatMul", graph.input("x", np.float32, [4, 16]), normal(16, 16) / 4), 2
    )
    graph.output("y", graph.call(ops.log_softmax, graph.call("MatMul", hidden, normal(16, 8, seed=1) / 8)))
    onnx.save(graph.model(), source := tmp_path / "model.onnx")
    quantization.quantize_dynamic(source, tmp_path / "dynamic.onnx")
    quantization.quantize_static(source, tmp_path / "static.onnx", Samples())
    for name in ("dynamic", "static"):
        session = InferenceSession(tmp_path / f"{name}.onnx")
        assert len(session.custom_nodes()) == 2
        assert any("Quantize" in node.op_type for node in onnx.load(tmp_path / f"{name}.onnx").graph.node)
        np.testing.assert_allclose(
            session.run(None, {"x": normal(4, 16)}), stock(source).run(None, {"x": normal(4, 16)}), atol=0.2
        )


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (lambda graph, x: x + 1, r"graph.call\('Add', x, 1\)"),
        (lambda graph, x: graph.Neg(x), r"graph.call\('Neg'"),
        (lambda graph, x: graph.call("Reshape", x, np.array(x.shape)), "use a Shape node"),
        (lambda graph, x: graph.call("Add", x, np.array(1.0)), "an array keeps its type"),
    ],
)
def test_a_mistake_in_a_standard_form_says_what_to_do(form, message):
    (operator := unary(abs)).standard(form)
    with pytest.raises(ValueError, match=f"the standard form of test::Unary fails: .*{message}"):
        graphs.one_node_model(operator, TensorSpec(np.float32, ["n"]))


@pytest.mark.parametrize("opset", [10, 999])
def test_an_opset_out_of_range_names_the_runtimes_newest(opset):
    with pytest.raises(ValueError, match=r"must be from 11 to \d+") as caught:
        graphs.Graph(opset=opset)
    newest = int(str(caught.value).split(" to ")[1].split()[0])
    assert graphs.Graph(opset=newest).opset == newest
    with pytest.raises(ValueError, match="must be from"):
        graphs.Graph(opset=newest + 1)
