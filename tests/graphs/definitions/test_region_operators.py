"""A function of nodes is data from outside: it is compiled safely, or refused with the reason."""

import numpy as np
import onnx
import pytest
from authoring import F32
from compiling import assert_like_numpy, run_on
from onnx import helper
from regions import DOMAINS, constant, function_of, integers, operator_of, session_of

import ort_lite
from ort_lite.graphs._definitions import region_operator, size_inputs, why_not
from ort_lite.graphs._definitions.limits import MOST_CONSTANT_BYTES, MOST_NODES

X = np.arange(42, dtype=np.float32).reshape(6, 7)


def node_of(text):
    return function_of(text).node[0]


def chain(link, count, first="v0 = Identity(x0)"):
    """``link`` makes ``{new}`` of ``{old}``."""
    links = (link.format(old=f"v{at}", new=f"v{at + 1}") for at in range(count))
    return f"{first} {' '.join(links)} y = Identity(v{count})"


@pytest.mark.parametrize(
    ("text", "dtypes", "opset", "reason"),
    [
        ("y = Add(a, b)", "ff", 11, None),
        ('y = Clip(a, "", b)', ["f", None, "f"], 13, None),
        ("y = Add(a, b)", "ff", 6, "opset 6 is older than 7"),
        ("y = Add(a, b)", "ff", 999, "opset 999 is newer than onnx"),
        ("y = Gelu(a)", "f", 17, "opset 17 has no Gelu"),
        ("y = Det(a)", "f", 17, "Det does not fuse"),
        ("y = os.system(a)", "f", 17, "system does not fuse"),
        ("y = Add(a, b)", "fd", 17, "at opset 17 its input B cannot be float64"),
        ("y = Add(a, b)", ["f", None], 17, "the type of an input is not known"),
        ('y = Add(a, "")', ["f", None], 17, "at opset 17 it needs the input B"),
        ("y = Identity(a)", "O", 17, "an input is string"),
        ("y = Cast<to = 8>(a)", "f", 17, "its to is 8"),
        ("y = Softmax<axis = 1.0>(a)", "f", 17, "at opset 17 its attribute axis must be of kind int"),
        ("y = Softmax<opset = 11>(a)", "f", 17, "at opset 17 it has no attribute opset"),
        ("y = ReduceSum<axes = [0]>(a)", "f", 13, "at opset 13 it has no attribute axes"),
        ("y = Softmax<axis: int = @axis>(a)", "f", 17, "its attribute axis is no plain value"),
        ('y = Resize<mode = "area">(a, "", b)', ["f", None, "f"], 17, "its mode is 'area'"),
        ("y, z = com.microsoft.SkipLayerNormalization(a, b, c)", "fff", 17, "its output 1 is used"),
        ('y = Sum(a, "")', ["f", None], 17, "at opset 17 it needs the input data_0"),
        ("y = com.microsoft.QuickGelu<alpha = 1>(a)", "f", 17, "its attribute alpha is unknown, or of the wrong type"),
        ('y = com.microsoft.BiasGelu(a, "")', ["f", None], 17, "its input bias is missing"),
        ("y = DeformConv(a, b, c)", "fff", 19, "DeformConv does not fuse"),
        ("y = com.microsoft.Gelu(a)", "i", 17, "its inputs are not all of one floating type"),
    ],
)
def test_why_not(text, dtypes, opset, reason):
    assert why_not(node_of(text), {"": opset, **DOMAINS}, list(dtypes)) == reason


def test_size_inputs_are_those_that_the_node_has():
    assert size_inputs(node_of('y = Slice(a, b, c, "", d)')) == (1, 2, 4)
    assert size_inputs(node_of("y = Pad(a, b, c)")) == (1,)
    assert size_inputs(node_of("y = Gather(a, b)")) == ()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y = Add(x0, y)", "no earlier node gives its input 'y'"),
        ("y = Neg(x0) y = Neg(x0)", "the name 'y' is already taken"),
        ("z = Neg(x0)", "nothing in the region gives its output 'y'"),
        ("y = test.F(x0)", "F does not fuse"),
        ("s = Cast<to = 7>(x0) y = Reshape(x0, s)", "'s' must be computed from constants and shapes alone"),
        (chain("{new} = Neg({old})", MOST_NODES), f"the limit is {MOST_NODES}"),
        (f"y = Sum({', '.join(['x0'] * 5000)})", "inputs and outputs; the limit is"),
    ],
    ids=lambda text: text[:30],
)
def test_a_malformed_function_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        operator_of(function_of(text), [X], [X])


def test_constants_are_small_whole_and_in_the_function():
    large = constant("y", np.zeros(MOST_CONSTANT_BYTES + 1, np.uint8))
    damaged, elsewhere = constant("y", X), constant("y", X)
    damaged.attribute[0].t.dims[:] = [2**40, 7]
    elsewhere.attribute[0].t.data_location = onnx.TensorProto.EXTERNAL
    for node, message in [(large, "constants take"), (damaged, "damaged"), (elsewhere, "in another file")]:
        function = helper.make_function("test", "F", ["x0"], ["y"], [node], [helper.make_opsetid("", 21)])
        with pytest.raises(ValueError, match=message):
            operator_of(function, [X], [X])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = Cast<to = 7>(x0) y = Add(a, x0)", "its input B cannot be float32"),
        ("y = Cast<to = 7>(x0)", "output 0 is int64, but is declared float32"),
        (integers(s=(2**20, 2**20)) + "c = ConstantOfShape(s) y = ReduceSum(c)", "elements from constants"),
        (integers(a=[0], b=[2**40], c=[1]) + "r = Range(a, b, c) y = Gather(x0, r)", "elements from constants"),
        (integers(s=(2**40, 2**40, 1, 1)) + "y = Expand(x0, s)", "is too large"),
        (integers(s=(2**62, 1)) + "y = Tile(x0, s)", "is too large"),
        (integers(s=(2**63 - 1, 0, 2**63 - 1, 0)) + "y = Pad(x0, s)", "is too large"),
        (integers(s=[1] * 20) + "y = Expand(x0, s)", "a tensor of rank 20"),
        (chain("{new} = Concat<axis = 0>({old}, {old})", 400), "a concatenation of 512 parts"),
        (chain("{new} = Mul({old}, {old})", 400, "v0 = Size(x0)"), "so long a formula"),
        (
            chain("t{new} = Transpose({old}) {new} = Reshape(t{new}, s)", 200, integers(s=(3, -1)) + "v0 = Neg(x0)"),
            "200 Transpose nodes",
        ),
    ],
    ids=lambda text: text[-30:],
)
def test_a_function_that_cannot_be_compiled_is_refused(text, message):
    with pytest.raises(Exception, match=message):
        run_on(session_of(operator_of(function_of(text), [X], [X]), X, shapes="dynamic"), X)


def test_it_is_not_registered():
    operator = region_operator(function_of("y = Neg(x0)"), ["f"], ["f"], "test", "Unlisted")
    assert operator not in ort_lite.operators()


def test_a_users_compiled_operator_joins_a_region():
    @ort_lite.onnx_op("test::Scaled", compiled=True, copy_inputs=True)
    def scaled(x: F32, *, factor: float) -> F32:
        x *= factor
        return x + np.arange(x.shape[-1], dtype=np.float32)

    operator = operator_of(function_of("a = Neg(x0) b = test.Scaled<factor = 3.0>(a) y = Add(a, b)"), [X], [X])
    expected = [-4 * X + np.arange(7, dtype=np.float32)]
    assert_like_numpy(operator(X), expected)
    assert_like_numpy(run_on(session_of(operator, X, shapes="dynamic"), X), expected)
    assert why_not(node_of("y = test.Scaled(a)"), {}, ["f"]) == "attribute 'factor' is required"


def test_a_users_numpy_operator_does_not():
    @ort_lite.onnx_op("test::Plain")
    def plain(x: F32) -> F32:
        return x

    assert why_not(node_of("y = test.Plain(a)"), {}, ["f"]) == "its body is not compiled"
