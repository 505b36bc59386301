"""Kernels of the runtime that load, and then fail or are wrong. No session may use one, and no repair lead to one."""

import warnings

import numpy as np
import onnx
import pytest
from repairing import BFLOAT16, assert_close, check_repair, one_node, served

from ort_lite import InferenceSession, LoadError, graphs
from support import RUNTIME, f32, normal, stock

ROW = f32([[[1, 2, 3, 4, 5, 6]]])
DILATED = {"kernel_shape": [2], "dilations": [2], "auto_pad": "SAME_UPPER"}


def too_new(model, feeds):
    """So that the model needs a repair, though none of its nodes does."""
    model.ir_version = 99
    return model, feeds


def with_unknown_length(model, feeds):
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "length"
    return model, feeds


WINDOWS = [
    ("AveragePool", [], DILATED, [2, 2, 3, 4, 5, 5]),
    ("AveragePool", [], DILATED | {"count_include_pad": 1}, [1, 2, 3, 4, 5, 2.5]),
    ("LpPool", [], DILATED | {"p": 1}, [2, 4, 6, 8, 10, 5]),
    ("MaxPool", [], DILATED | {"strides": [2]}, [3, 5, 5]),
    ("MaxPool", [], DILATED | {"strides": [2], "auto_pad": "SAME_LOWER"}, [2, 4, 6]),
    ("MaxPool", [], {"kernel_shape": [1], "strides": [2], "auto_pad": "SAME_UPPER"}, [1, 3, 5]),
    ("AveragePool", [], {"kernel_shape": [1], "strides": [3], "auto_pad": "SAME_UPPER"}, [1, 4]),
    ("Conv", [f32([[[10, 1]]])], {"dilations": [2], "auto_pad": "SAME_UPPER"}, [2, 13, 24, 35, 46, 50]),
]


@pytest.mark.parametrize(("op_type", "weights", "attributes", "expected"), WINDOWS)
def test_same_padding_is_written_out(op_type, weights, attributes, expected):
    model, feeds = one_node(op_type, [ROW], 19, weights, **attributes)
    (problem,) = graphs.inspect(model).problems
    assert problem.path == "repaired" and "auto_pad=SAME" in problem.detail
    assert_close(served(model).run(None, feeds), [f32([[expected]])])
    assert_close(stock(graphs.repair(model).model).run(None, feeds), [f32([[expected]])])
    check_repair(*too_new(model, feeds), f32([[expected]]))


def test_casts_do_not_lead_to_wrong_padding():
    check_repair(*one_node("AveragePool", [ROW.astype(BFLOAT16)], 22, **DILATED), f32([[[2, 2, 3, 4, 5, 5]]]))


def test_same_padding_of_an_unknown_length():
    check_repair(
        *too_new(*with_unknown_length(*one_node("MaxPool", [ROW], 19, **DILATED))), f32([[[2, 3, 4, 5, 6, 5]]])
    )
    model, feeds = too_new(*with_unknown_length(*one_node("MaxPool", [ROW], 19, **DILATED, strides=[2])))
    session = served(model)
    assert [found.path for found in session.custom_nodes()] == ["reference"]
    assert_close(session.run(None, feeds), [f32([[[3, 5, 5]]])])
    rewrite = graphs.repair(model)
    assert "pads wrongly" in rewrite.left[0].note and "may not run it rightly" in rewrite.notes[0]


def test_same_padding_that_the_runtime_has_right_is_left():
    model, _ = with_unknown_length(*one_node("Conv", [ROW], 19, [f32([[[1]]])], strides=[2], auto_pad="SAME_UPPER"))
    assert not graphs.inspect(model).problems and not graphs.repair(model).changed


def test_pads_as_wide_as_the_window():
    model, feeds = one_node("MaxPool", [ROW], 19, kernel_shape=[2], dilations=[4], pads=[2, 2])
    assert_close(served(model).run(None, feeds), [f32([[[3, 4, 5, 6, 3, 4]]])])


WORDS = np.array([["a", "b"], ["c", "d"]], object)
ONES = np.ones((1, 1, 1, 1, 1, 1), "f")
BYTES = np.uint8([[[3]]]), np.uint8([[[5]], [[7]]]), np.uint8(1), np.uint8([1, 2])
KEYS = np.zeros((1, 1, 3, 1), "f"), f32([1, 3, 100]).reshape(1, 1, 3, 1)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "expected"),
    [
        ("Gather", [WORDS, np.array([1])], {}, WORDS[1:]),
        ("ConvInteger", BYTES, {}, np.int32([[[8], [10]]])),
        ("ReduceMax", [np.zeros(0, bool)], {}, [False]),
        ("MaxUnpool", [ONES, np.zeros(ONES.shape, int)], {"kernel_shape": [1] * 4}, ONES),
        (
            "Col2Im",
            [f32([[[1, 2], [10, 20]]]), np.array([4]), np.array([2])],
            {"dilations": [2]},
            f32([[[1, 2, 10, 20]]]),
        ),
        ("ScatterND", [np.float16([1]), np.array([[0]]), np.float16([3])], {"reduction": "max"}, np.float16([3])),
        ("Bernoulli", [f32([0, 1])], {}, f32([0, 1])),
        ("Attention", [ONES[0, 0], *KEYS, f32([[0, 0]])], {}, 2 * ONES[0, 0]),
    ],
)
def test_a_faulty_kernel_is_avoided(op_type, inputs, attributes, expected):
    model, feeds = one_node(op_type, [*map(np.asarray, inputs)], 24 if op_type == "Attention" else 21, **attributes)
    assert "the runtime's kernel loads, but" in graphs.inspect(model).problems[0].detail
    assert_close(served(model).run(None, feeds), [expected])
    assert_close(served(too_new(model, feeds)[0]).run(None, feeds), [expected])


def test_a_soft_cap_keeps_a_masked_key_out():
    model, feeds = one_node("Attention", [ONES[0, 0], *KEYS, f32([[0, 0, -np.inf]])], 23, softcap=1.0)
    session = served(model) if RUNTIME < (1, 32) else InferenceSession(model)
    assert_close(session.run(None, feeds), [2 * ONES[0, 0]])
    assert bool(session.custom_nodes()) == (RUNTIME < (1, 32))


def test_a_float64_gru_that_loads_needs_ort_lite():
    model, _ = one_node("GRU", [normal(1, 1, 1, dtype=float)], 14, [normal(1, 3, 1, dtype=float)] * 2, hidden_size=1)
    fault = "the runtime's kernel loads, but fails on float64"
    assert [(found.detail, found.path) for found in graphs.inspect(model).problems] == [(fault, "reference")]
    assert graphs.inspect(model).problems[0].remedy == "ort_lite.InferenceSession runs it on the fallback"
    assert [found.note for found in graphs.repair(model).left] == [f"it needs ort-lite: {fault}"]
    assert [found.path for found in served(model).custom_nodes()] == ["reference"]


@pytest.mark.parametrize("steps", [0, 2])
def test_a_sequence_of_length_0_is_copied(steps):
    x = np.arange(1, 1 + 2 * steps).reshape(steps, 2).astype(BFLOAT16)
    model, feeds = one_node("ReverseSequence", [x, np.array([0, steps])], 21)
    check_repair(model, feeds, f32([[1, 4], [3, 2]])[:steps])


def parsed(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "local": 1]> g {text}')


POOL = 'MaxPool<auto_pad="SAME_UPPER", kernel_shape=[2], dilations=[2]>'
FUNCTION = '<domain: "local", opset_import: ["": 18]> Pool'
PLACES = {
    "graph": f"{{ p = {POOL}(x) y = Abs(p) }}",
    "branch": f"""<bool c = {{1}}> {{ y = If(c) <then_branch = t () => (float[] a) {{ a = {POOL}(x) }},
                                              else_branch = e () => (float[] b) {{ b = Neg(x) }}> }}""",
    "function": f"{{ y = local.Pool(x) }} {FUNCTION} (a) => (b) {{ b = {POOL}(a) }}",
    "attribute of a function": f"""{{ y = local.Pool<mode="SAME_UPPER">(x) }} {FUNCTION} <mode> (a) => (b)
        {{ b = MaxPool<auto_pad: string = @mode, kernel_shape=[2], dilations=[2]>(a) }}""",
}


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_a_faulty_kernel_is_found_wherever_it_stands(tmp_path, place, fuse):
    onnx.save(parsed(f"(float[1, 1, 6] x) => (float[] y) {PLACES[place]}"), tmp_path / "m.onnx")
    assert_close(served(tmp_path / "m.onnx", fuse=fuse).run(None, {"x": ROW}), [f32([[[2, 3, 4, 5, 6, 5]]])])


def test_without_the_fallback_the_runtime_keeps_its_fault():
    model, feeds = one_node("MaxPool", [ROW], 19, **DILATED)
    assert_close(InferenceSession(model, fallback=False).run(None, feeds), stock(model).run(None, feeds))


@pytest.mark.parametrize(
    ("inputs", "nodes"),
    [
        ("string[4] x", "<int64[2] s = {2, 2}> { words = Reshape(x, s)"),
        ("int64[2, 2] x", "{ words = Cast<to=8>(x)"),
        ("int64[2, 2] x", '{ words = Constant<value = string[2, 2] {"1", "2", "3", "4"}>()'),
        ("string[2, 2] x", "{ s = SequenceConstruct(x) words = ConcatFromSequence<axis=0>(s)"),
    ],
)
def test_strings_are_traced_to_a_gather(inputs, nodes):
    model = parsed(f"({inputs}, int64[1] i) => (string[] y) {nodes} y = Gather(words, i) }}")
    x = np.arange(1, 5).reshape([dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim])
    feeds = {"x": x.astype(str).astype(object) if "string" in inputs else x, "i": np.array([1])}
    assert served(model).run(None, feeds)[0].tolist() == [["3", "4"]]


CROP = 'Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize">(x, roi, , sizes)'


def cropping(size, dtype="float"):
    constants = f"<float[4] roi = {{0, 0, 1, 0.5}}, int64[2] sizes = {{1, {size}}}>"
    return parsed(f"({dtype}[1, 3] x) => ({dtype}[] y) {constants} {{ y = {CROP} }}")


def test_a_crop_of_an_axis_that_keeps_its_size():
    feeds = {"x": f32([[0, 4, 8]])}
    assert_close(served(cropping(3)).run(None, feeds), [f32([[0, 2, 4]])])
    session = InferenceSession(cropping(5))
    assert_close(session.run(None, feeds), [f32([[0, 1, 2, 3, 4]])])
    assert not session.custom_nodes()


def test_a_faulty_kernel_that_nothing_replaces_is_refused():
    with pytest.raises(LoadError, match="does not crop an axis that keeps its size"):
        InferenceSession(cropping(3, "int32"))


def test_masked_products_of_attention_are_minus_infinity():
    node = "y, , , products = Attention<is_causal=1, qk_matmul_output_mode=2>(q, q, q)"
    model = parsed(f"(float[1, 1, 2, 1] q) => (float[] products) {{ {node} }}", 23)
    assert served(model).run(None, {"q": np.ones((1, 1, 2, 1), "f")})[0].ravel().tolist() == [1, -np.inf, 1, 1]


def test_a_lone_causal_query_among_open_sizes():
    inputs = "float[1, 1, n, 1] q, float[1, 1, m, 1] k, float[1, 1, m, 1] v, float[1, 1, p, 1] past"
    model = parsed(f"({inputs}) => (float[] y) {{ y, a, b = Attention<is_causal=1>(q, k, v, , past, past) }}", 23)
    feeds = {"q": 0 * ONES[0, 0], "k": KEYS[0], "v": KEYS[1], "past": 5 * ONES[0, 0]}
    assert_close(served(model).run(None, feeds), [3 * ONES[0, 0]])  # the mean of the past and the first new value


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        "<int64[2] s = {2, 0}> {",
        "<int64[1] c = {2}, int64[1] b = {0}> { s = Concat<axis=0>(c, b)",
        "{ s = Shape(empty)",
        "<int64[2] c = {3, 1}, int64 b = {1}> { s = Sub(c, b)",
    ],
)
def test_an_expand_from_1_to_0(shape, fuse):
    nodes = "a = Neg(x) e = Expand(a, s) y = Abs(e)"
    model = parsed(f"(float[2, 1] x, float[2, 0] empty) => (float[] y) {shape} {nodes} }}")
    feeds = {"x": np.ones((2, 1), "f"), "empty": np.ones((2, 0), "f")}
    assert InferenceSession(model, fuse=fuse).run(None, feeds)[0].shape == (2, 0)


@pytest.mark.parametrize(("opset", "axis"), [(9, 1), (10, -1), (11, 1), (18, -2)])
def test_top_k_of_an_empty_batch(opset, axis):
    node = f"TopK<axis={axis}, k=2>(x)" if opset < 10 else f"TopK<axis={axis}>(x, k)"
    session = InferenceSession(
        parsed(f"(float[a, b, c] x) => (float[] y, int64[] i) <int64[1] k = {{2}}> {{ y, i = {node} }}", opset)
    )
    for shape in [(0, 3, 4), (2, 3, 4), (1, 2, 2)]:
        x = normal(*shape)
        order = np.argsort(-x, axis).take([0, 1], axis)
        assert_close(session.run(None, {"x": x}), [np.take_along_axis(x, order, axis), order])


def normalizer(attributes):
    return parsed(f'(string[3] x) => (string[] y) {{ y = StringNormalizer<stopwords=["été"], {attributes}>(x) }}')


@pytest.mark.filterwarnings("ignore:ort-lite has repaired")
@pytest.mark.parametrize("locale", ["", ', locale="en_US"', ', locale="de_DE.UTF-8"'])
def test_case_is_changed_whatever_locales_the_machine_has(locale):
    model, feeds = normalizer(f'case_change_action="LOWER"{locale}'), {"x": np.array(["Red", "ÉTÉ", "ÄΩ"], object)}
    assert InferenceSession(model).run(None, feeds)[0].tolist() == ["red", "äω"]
    assert stock(graphs.repair(model).model).run(None, feeds)[0].tolist() == ["red", "äω"]


def test_a_locale_with_its_own_cases_is_not_replaced():
    with pytest.raises(Exception, match="tr_XX"):
        InferenceSession(normalizer('case_change_action="LOWER", locale="tr_XX.UTF-8"'))


@pytest.mark.sweep
def test_same_padding_on_generated_windows():
    """The expected values are the maxima of windows that numpy cuts from a padded row."""
    rng = np.random.default_rng(0)
    for _ in range(100):
        length, size, stride, dilation = (int(rng.integers(1, limit)) for limit in (12, 4, 6, 3))
        is_upper, x = rng.random() < 0.5, normal(1, 1, length)
        extent, count = (size - 1) * dilation + 1, -(-length // stride)
        total = max((count - 1) * stride + extent - length, 0)
        before = total // 2 if is_upper else total - total // 2
        padded = np.pad(x[0, 0], (before, total - before), constant_values=-np.inf)
        expected = f32([padded[at * stride :][:extent:dilation].max() for at in range(count)])
        attributes = {"kernel_shape": [size], "strides": [stride], "dilations": [dilation]}
        model, feeds = one_node("MaxPool", [x], 19, auto_pad="SAME_UPPER" if is_upper else "SAME_LOWER", **attributes)
        if rng.random() < 0.5:
            with_unknown_length(model, feeds)
        with warnings.catch_warnings(action="ignore"):
            found = InferenceSession(model).run(None, feeds)[0][0, 0]
        has_an_element = np.isfinite(expected)  # ONNX does not say what a window of padding alone gives
        np.testing.assert_array_equal(found[has_an_element], expected[has_an_element])
