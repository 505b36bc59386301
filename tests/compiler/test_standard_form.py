"""The standard form that a compiled body gives, on a stock runtime."""

import math

import numpy as np
import pytest
from authoring import F32, I64, Float
from compiling import assert_like_numpy, operator_for, run_on, with_numpy
from lowering import lowered, stock_session
from numpy.typing import NDArray

from ort_lite import TensorSpec, graphs, onnx_op, ops
from ort_lite.testing import check_op
from support import assert_same, stock

generator = np.random.default_rng(0)


def numbers(*shape, dtype=np.float32):
    return generator.integers(-9, 10, shape).astype(dtype)


def assigned(x):
    y = x.copy()
    y[1:-1, ::2] = 7
    y[y < 0] = 1
    return y


# Each takes a matrix. It is tried at every size from 0 up that numpy accepts.
BODIES = {
    "softmax": lambda x: np.exp(x - x.max(-1, keepdims=True)) / np.exp(x - x.max(-1, keepdims=True)).sum(-1)[:, None],
    "means": lambda x: (x.mean(0), x.var(1), x.mean(), np.linalg.norm(x, axis=0)),
    "totals": lambda x: (x.sum(0), x.sum(1), x.prod(1), x.sum(), x.cumsum(1), (x > 0).sum(0), (x > 0).sum()),
    "extremes from a start": lambda x: (x.max(0, initial=-3), x.min(1, initial=2), x.max(initial=0)),
    "truths": lambda x: ((x > 0).any(0), (x > 0).all(1), (x > 0).any()),
    "integers": lambda x: (x.astype(int).sum(0), x.astype(int).max(1, initial=0), x.astype(np.int8).min(0, initial=9)),
    "running products": lambda x: (x.astype(int).cumprod(1), x.astype(int).prod(0)),
    "positions": lambda x: (x.argmax(1), x.argmin()),
    "slices": lambda x: (x[1:], x[:-2, 1::2], x[-2:, :3], x[2:1], x[:, x.shape[1] // 2 :], np.diff(x)),
    "backwards": lambda x: (x[::-1], x[:, ::-2], x[-2::-1], x[:, 3:0:-1], x[:, -9::-1], x[1:3:-1]),
    "rows": lambda x: x[1] + x[-2],
    "reshapes": lambda x: (x.reshape(x.shape[::-1]), x.ravel(), x.T.reshape(1, x.size, 1), x[:, None, :, None]),
    "pairs": lambda x: x.reshape(x.shape[0], x.shape[1] // 2, 2).swapaxes(0, 2),
    "joined": lambda x: (np.concatenate([x, -x], 1), np.stack([x, x * 2], -1), np.tile(x, (2, 3)), x.repeat(2, 0)),
    "padded": lambda x: np.pad(x, ((1, 0), (2, 1)), constant_values=5),
    "reflected": lambda x: (np.pad(x, 1, "edge"), np.pad(x, 1, "reflect"), np.pad(x, 1, "wrap")),
    "rolled": lambda x: (np.roll(x, 2, 1), np.roll(x, -1)),
    "triangles": lambda x: (np.tril(x), np.triu(x, 1), np.diagonal(x)),
    "from sizes": lambda x: (np.arange(x.shape[1]) * x.shape[0], np.ones_like(x), x / math.sqrt(x.shape[1] + 1)),
    "broadcast": lambda x: (np.broadcast_to(x.sum(0), (2, *x.shape)), np.zeros(x.shape, x.dtype) + x.sum(0)),
    "products": lambda x: (x @ x.T, x.T @ x, np.stack([x, x]) @ x.T, np.einsum("ij,ij->i", x, x)),
    "integer products": lambda x: (x.astype(int) @ x.astype(int).T, (x > 0).T @ (x > 0)),
    "batched products": lambda x: (x[:, :, None] @ x[:, None, :], x[:, None, :] @ x.T, x @ x[:, :, None]),
    "gathered": lambda x: (x[:, x[0].astype(int) % x.shape[1] - 1], np.arange(20.0)[x.astype(int)]),
    "gathered along": lambda x: np.take_along_axis(x, x.astype(int) % x.shape[1], 1),
    "gathered twice": lambda x: x[x.astype(int) % x.shape[0] - 1, x.astype(int) % x.shape[1] - 1],
    "assigned": assigned,
    "remainders of one": lambda x: (np.fmod(1, abs(x).astype(int) + 1), x + 1 % (len(x) + 1)),
    "unchanged": lambda x: (x, x, np.float32([1, 2])),
}
SHAPES = [(4, 6), (3, 5), (1, 1), (1, 4), (2, 1), (2, 2), (0, 4), (3, 0), (0, 0)]


def accepted(body, shapes=SHAPES):
    for x in (numbers(*shape) for shape in shapes):
        try:
            yield x, with_numpy(body, x)
        except (ValueError, IndexError):
            continue


pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("opset", [21, pytest.param(11, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", BODIES)
def test_one_model_serves_every_size(name, opset):
    session = stock_session(lowered(BODIES[name], [numbers(4, 6)], is_open=True, opset=opset))
    for x, expected in accepted(BODIES[name]):
        assert_like_numpy(run_on(session, x), expected)


@pytest.mark.sweep
@pytest.mark.parametrize("name", BODIES)
def test_declared_sizes(name):
    for x, expected in accepted(BODIES[name], [(4, 6), (1, 4), (3, 0)]):
        assert_like_numpy(run_on(stock_session(lowered(BODIES[name], [x])), x), expected)


@pytest.mark.parametrize(
    ("body", "op_types"),
    [
        (lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6), "Mul ReduceMean Add Sqrt Div"),
        (lambda x: x[1:, ::2].sum(0), "Slice ReduceSum"),
        (lambda x: np.where(x > 0, x, np.zeros_like(x))[None], "Greater Where Unsqueeze"),
        (lambda x: x[np.arange(12).reshape(3, 4) % 4], "Gather"),
    ],
)
def test_nodes_are_those_that_a_person_would_write(body, op_types):
    nodes = lowered(body, [numbers(4, 6)]).graph.node
    assert " ".join(node.op_type for node in nodes if node.op_type != "Constant") == op_types


@pytest.mark.parametrize(
    "body",
    [
        lambda x, at: x[at],
        lambda x, at: x[at * 0, at],  # the flattened position would be in range
        lambda x, at: np.take_along_axis(x, at[:, None], 1),
    ],
)
@pytest.mark.parametrize("index", [4, -5])
def test_an_index_out_of_range_stays_an_error(body, index):
    x, at = numbers(4, 4), np.array([0, 3, -4, 1])
    session = stock_session(lowered(body, [x, at]))
    assert_like_numpy(run_on(session, x, at), with_numpy(body, x, at))
    with pytest.raises(Exception, match=r"(?i)out of"):
        run_on(session, x, np.array([0, index, 0, 0]))


@pytest.mark.parametrize("body", [lambda x: x[-4], lambda x: x[:-1][2].sum(), lambda x: x[[0, 3]]])
def test_so_does_a_plain_index_on_an_open_axis(body):
    session = stock_session(lowered(body, [numbers(4, 2)], is_open=True))
    with pytest.raises(Exception, match=r"(?i)out of"):
        run_on(session, numbers(3, 2))


@pytest.mark.parametrize("power", [np.square, lambda x: np.power(x, 2), lambda x: x**4])
def test_the_runtime_does_not_mistake_it_for_a_layer_norm(power):
    def body(x, floor, weight):
        centred = x - x.mean(-1, keepdims=True)
        return [y / np.sqrt(power(y).mean(-1, keepdims=True) + floor) * weight + weight for y in (x * 2, centred)]

    inputs = numbers(4, 6), np.array(50, np.float32), numbers(6)
    assert_like_numpy(run_on(stock_session(lowered(body, inputs)), *inputs), with_numpy(body, *inputs))


def scaled_rows():
    @onnx_op("test::ScaledRows", compiled=True)
    def operator(x: NDArray[Float], *, epsilon: float = 1e-6, axis: int = -1) -> NDArray[Float]:
        return (x / np.sqrt(np.mean(x * x, axis, keepdims=True) + epsilon)).reshape(x.shape[::-1])

    return operator


@pytest.mark.parametrize("second_shape", [(4, 6), (3, 5), (1, 5), ("rows", "columns")])
def test_nodes_that_differ_share_one_function(second_shape):
    operator, graph = scaled_rows(), graphs.Graph()
    graph.output("y0", graph.call(operator, graph.input("x0", np.float32, (4, 6)), epsilon=0.5))
    graph.output("y1", graph.call(operator, graph.input("x1", np.float32, second_shape), epsilon=8.0, axis=0))
    model = graph.model()
    assert len(model.functions) == 1
    first, second = numbers(4, 6), numbers(*(size if isinstance(size, int) else 7 for size in second_shape))
    expected = operator(first, epsilon=0.5), operator(second, epsilon=8.0, axis=0)
    assert_like_numpy(run_on(stock_session(model), first, second), expected)


def test_lower_says_how_it_differs():
    rewrite = graphs.lower(graphs.one_node_model(scaled_rows(), numbers(2, 3)))
    assert any("keeps only an index out of range" in note for note in rewrite.notes)


def test_a_form_attached_by_hand_wins():
    operator = operator_for(lambda x: np.maximum(x, 0), [numbers(3)])
    operator.standard(lambda graph, x: graph.call("Relu", x))
    model = graphs.lower(graphs.one_node_model(operator, numbers(3))).model
    assert ([node.op_type for node in model.graph.node], operator.standard_difference) == (["Relu"], "")


@pytest.mark.parametrize(
    ("body", "dims", "flags", "reason"),
    [
        (lambda x: sum(list(x)), [None, 3], {}, r"needs x0.shape\[0\] as a number.*declare"),
        (lambda x: x * 2 if x.shape[0] > 2 else x, [None, 3], {}, "branches on a size"),
        (lambda x: x.sum(0), None, {}, "needs the rank of x0"),
        (lambda x: x.view(np.int32), [4, 3], {}, "a view of float32 as int32 needs opset 26"),
        (lambda x: x + 1, [4, 3], {"elementwise": True}, "has no standard form; attach one"),
    ],
)
def test_refusals(body, dims, flags, reason):
    model = graphs.one_node_model(operator_for(body, [numbers(4, 3)], **flags), TensorSpec(np.float32, dims))
    assert not model.functions
    with pytest.raises(ValueError, match=reason):
        graphs.lower(model)


def test_bitwise_logic_is_refused_before_its_opset():
    with pytest.raises(ValueError, match="bitwise_xor of integers needs opset 18"):
        lowered(lambda x: x ^ 5, [numbers(3, dtype=np.int32)], opset=17)


@pytest.mark.sweep
def test_check_op_generates_inputs():
    @onnx_op("test::RmsNorm", compiled=True)
    def rms_norm(x: F32, weight: F32, *, epsilon: float = 1e-6) -> F32:
        return x * weight / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon)

    check_op(rms_norm, epsilon=0.25)


@pytest.mark.sweep
def test_check_op_varies_an_example():
    @onnx_op("test::Embed", compiled=True)
    def embed(table: F32, ids: I64, taps: F32) -> tuple[F32, F32]:
        rows = sum(table[ids] * taps[k] for k in range(len(taps)))
        return rows.reshape(len(ids), -1, 2), (rows.T @ rows).cumsum(0)

    check_op(
        embed, generator.standard_normal((5, 4), np.float32), np.array([0, 4, -2]), np.float32([0.3, -0.7]), threads=[2]
    )


def test_check_op_compares_the_derived_form():
    @onnx_op("test::SignOfNan", compiled=True)
    def sign_of_nan(x: F32) -> NDArray[np.bool_]:
        return np.signbit(x)

    with pytest.raises(AssertionError, match="the standard form gives False"):
        check_op(sign_of_nan, np.float32([-np.nan]), threads=[1])


@pytest.mark.sweep
def test_check_op_allows_for_cancelling_sums_and_outer_products():
    @onnx_op("test::Gram", compiled=True)
    def gram(x: F32) -> tuple[F32, F32]:
        return x @ x.T, x.sum(1)

    check_op(gram, generator.standard_normal((9, 40), np.float32) * 50, threads=[1])


def test_check_op_still_finds_a_small_fault_in_a_form():
    operator = operator_for(lambda x: x.sum(keepdims=True), [numbers(3)])
    operator.standard(lambda graph, x: graph.call("Mul", graph.call("ReduceSum", x), 1.0001))
    with pytest.raises(AssertionError, match="the standard form gives"):
        check_op(operator, np.float32([1, 2, 3]), threads=[1])


def on_stock(operator, *inputs, opset, **attributes):
    graph = graphs.Graph(opset=opset)
    feeds = {f"x{position}": x for position, x in enumerate(inputs)}
    values = [graph.input(name, x.dtype, x.shape) for name, x in feeds.items()]
    graph.output("y", graph.call(operator, *values, **attributes))
    return stock(graph.model()).run(None, feeds)[0]


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_standard_roi_pooling_rounds_nothing_and_skips_nan(dtype, opset):
    maps = (1 + np.finfo(dtype).eps * np.random.default_rng(0).permutation(96).reshape(2, 4, 4, 3)).astype(dtype)
    maps[1, 0, 0], maps[1, 1, 1], maps[0, :2, :2] = np.nan, np.nan, [np.nan, -np.inf, -0.0]
    rois = np.array([[1, 0, 0, 3, 3], [0, 0, 0, 3, 3], [1, 9, 9, 12, 12]], dtype)
    bins = np.fmax(maps, np.finfo(dtype).min).reshape(2, 2, 2, 2, 2, 3).max((2, 4))
    found = on_stock(ops.roi_pooling, maps, rois, opset=opset, pooled_h=2, pooled_w=2, box_order="yxyx")
    assert_same(found, np.stack([bins[1], bins[0], np.zeros_like(bins[0])]))


@pytest.mark.parametrize("opset", [11, 21])
def test_standard_integer_powers_are_exact(opset):
    x, exponent = np.int64([3, -7, 2**62 + 1, -1, -1, 5, 0]), np.int64([39, 21, 1, 2**62 + 1, -3, -1, 0])
    assert on_stock(ops.pow_fusion, x, exponent, opset=opset).tolist() == [3**39, -(7**21), 2**62 + 1, -1, -1, 0, 1]
