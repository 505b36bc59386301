"""Nodes of compiled bodies: every kind of signature, kernels for new sizes, long sums, and exported libraries."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import pytest
from authoring import F32, I64, Float, run
from compiling import as_tuple, assert_like_numpy, operator_for, run_on, session_of
from numpy.typing import NDArray
from onnx import helper

import ort_lite
from ort_lite import TensorSpec, graphs, onnx_op, require
from ort_lite.export import export_library
from support import assert_same, model_of, node_model, normal, quiet_options, stock

X = normal(5, 6)


@onnx_op("test::Norm", compiled=True)
def norm(
    x: NDArray[Float], weight: NDArray[Float] | None = None, bias: NDArray[Float] | None = None, *, axis: int = -1
) -> NDArray[Float]:
    y = x / np.sqrt(np.mean(x * x, axis, keepdims=True) + 1e-6)
    if weight is not None:
        y *= weight
    return y if bias is None else y + bias


@onnx_op("test::Deal", compiled=True)
def deal(*parts: F32, sizes: list[int], flip: bool = False) -> list[F32]:
    joined = np.concatenate(parts, -1)
    return np.split(joined[..., ::-1] if flip else joined, np.cumsum(sizes)[:-1], -1)


@onnx_op("test::Loss", compiled=True)
def loss(
    x: F32,
    labels: I64,
    *,
    reduction: Literal["mean", "none"] = "mean",
    weights: F32 | None = None,
    scales: list[float] | None = None,
    ignored: int | None = None,
    label: str = "",
) -> tuple[F32, I64]:
    picked = x[np.arange(len(labels)), labels] * math.prod(scales or []) * (2 if label.startswith("double") else 1)
    if weights is not None:
        picked *= weights[labels]
    kept = np.ones_like(labels, bool) if ignored is None else labels != ignored
    return (picked[:] * kept).mean() if reduction == "mean" else picked * kept, np.count_nonzero(kept[None], 1)


@onnx_op("test::Shift", compiled=True, copy_inputs=True)
def shift(x: F32) -> tuple[F32, F32]:
    before = x[0].copy()
    x -= x[0]
    return x, before


LABELS = np.array([0, 5, 2, 2, -1])


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "shapes"),
    [
        (norm, [X], {"axis": 0}, "unknown"),
        (norm, [X.astype(np.float16), None, normal(6, dtype=np.float16)], {}, "dynamic"),
        (norm, [X.astype(np.float64), normal(5, 1, dtype=np.float64)], {}, "static"),
        (deal, [X, X[:, :1].copy(), X], {"sizes": [2, 0, 11], "flip": True}, "dynamic"),
        (deal, [X], {"sizes": [6]}, "unknown"),
        (loss, [X, LABELS], {}, "dynamic"),
        (loss, [X, LABELS], {"reduction": "none", "weights": normal(6), "ignored": 2}, "unknown"),
        (loss, [X, LABELS], {"scales": [0.5, 3.0], "label": "doubled"}, "static"),
        (shift, [X], {}, "dynamic"),
    ],
)
def test_every_kind_of_input_output_and_attribute(operator, inputs, attributes, shapes):
    expected = as_tuple(operator(*(x if x is None else x.copy() for x in inputs), **attributes))
    stored = {name: as_stored(value) for name, value in attributes.items()}
    found = run(operator, *inputs, outputs=len(expected), attributes=stored, shapes=shapes, kernels="checked")
    assert_like_numpy(found, expected)
    assert_same(X, normal(5, 6))


def as_stored(value):
    if isinstance(value, np.ndarray):
        return helper.make_tensor("value", helper.np_dtype_to_tensor_dtype(value.dtype), value.shape, value)
    return value


def horner(x):
    total = np.zeros(len(x), x.dtype)
    for column in list(range(x.shape[1])):  # a list needs the size as a number
        total = total * 2 + x[:, column]
    return total


def test_runs_at_once_each_get_a_kernel_for_their_own_sizes():
    arrays = [np.arange(5 * width).reshape(5, width) for width in range(11)]
    session = session_of(horner, arrays[0], shapes="dynamic")
    with ThreadPoolExecutor(4) as pool:
        for x, (found,) in zip(arrays * 3, pool.map(lambda x: run_on(session, x), arrays * 3), strict=True):
            assert_same(found, horner(x))


def test_a_declared_size_that_is_stale_is_not_trusted():
    operator = operator_for(lambda x: x.mean(-1) * len(x), [X])
    nodes = [helper.make_node("Relu", ["x0"], ["r"]), helper.make_node("Body", ["r"], ["y"], domain="test")]
    model = model_of(nodes, {"x0": (np.float32, [None, None])}, ["y"])
    model.graph.value_info.append(helper.make_tensor_value_info("r", 1, [5, 6]))
    options = quiet_options()
    options.enable_mem_reuse = False
    session = ort_lite.InferenceSession(model, options)
    for x in (X, normal(7, 9), normal(5, 9)):
        assert_like_numpy(run_on(session, x), operator(np.maximum(x, 0)))


def test_a_new_session_reads_globals_again():
    table = np.arange(20, dtype=np.float32)
    for value in (0, 5):
        table[13] = value
        assert_same(run_on(session_of(lambda x: x + table, table), table)[0], table * 2)


@pytest.mark.parametrize(
    ("shape", "axis"), [((3_000_001,), 0), ((3, 500_009), 1), ((500_009, 3), 0), ((40_001, 70), 0)], ids=str
)
def test_a_long_sum_is_as_accurate_as_a_pairwise_one(shape, axis):
    """A constant is the worst case for a running total. Pairwise sums err by a few units in the last place."""
    x = np.full(shape, 0.1, np.float32)
    session = session_of(lambda x: x.sum(axis), x, shapes="dynamic", kernels="compiled")
    for terms in (x, abs(normal(*shape))):
        exact = terms.sum(axis, np.float64)
        pairwise = np.ascontiguousarray(np.moveaxis(terms, axis, -1)).sum(-1)
        allowed = max(abs(pairwise / exact - 1).max(), 2 * np.finfo(np.float32).eps)
        assert abs(run_on(session, terms)[0] / exact - 1).max() <= allowed


def test_explain_shows_the_loops_or_says_whether_the_flag_would_do():
    text = norm.explain(TensorSpec(np.float32, ["rows", 768]), assembly=True)
    assert all(words in text for words in ("is compiled", "vector", "thread", "Assembly", "sqrt"))
    assert "enough for this body" in operator_for(np.cumsum, [X], compiled=False).explain(X)
    assert "would not be enough: np.linalg.pinv" in operator_for(np.linalg.pinv, [X], compiled=False).explain(X)


@onnx_op("test::Fold", compiled=True)
def fold(x: F32, *, parts: int = 2, scale: float = 1.0) -> F32:
    require(x.shape[-1] % parts == 0, "{} does not split into {} parts", x.shape[-1], parts)
    return sum(np.split(x, parts, -1)) * scale


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "fold.so"
    export_library(node_model("test::Fold", [X], parts=3)[0], path, cpu="native")
    return path


@pytest.mark.parametrize(
    ("x", "attributes", "message"),
    [
        (normal(6), {"parts": 3}, r"no kernel .* inputs of shape \[6\]; this library serves the ranks"),
        (X, {}, "no kernel for the node's attribute values"),
        (X, {"parts": 3, "scale": 2.0}, "no kernel for the node's attribute values"),
        (normal(2, 7), {"parts": 3}, "7 does not split into 3 parts"),
    ],
)
def test_a_library_refuses_what_its_model_did_not_have(library, x, attributes, message):
    model, feeds = node_model("test::Fold", [x], **attributes)
    with pytest.raises(Exception, match=message):
        stock(model, library).run(None, feeds)


@pytest.mark.parametrize("shape", [(0, 0), (1, 3), (4, 0), (33, 51)])
def test_a_library_serves_any_open_size(library, shape):
    model, feeds = node_model("test::Fold", [normal(*shape)], parts=3, scale=1.0)
    assert_same(stock(model, library).run(None, feeds)[0], fold(feeds["x0"], parts=3))


@pytest.mark.parametrize("shapes", ["dynamic", "unknown"])
def test_a_size_that_the_body_forces_must_be_declared(shapes, tmp_path):
    model, _ = node_model(operator_for(horner, [X]).schema.title, [X], shapes=shapes)
    message = r"needs x0.shape\[1\] as a number \(.*in horner\)" if shapes == "dynamic" else "needs the rank of x0"
    with pytest.raises(ValueError, match=message):
        export_library(model, tmp_path / "library.so", cpu="native")
    with pytest.raises(ValueError, match=message):
        graphs.lower(model)
    assert not list(tmp_path.iterdir())


def test_with_no_model_export_names_what_it_skips(tmp_path):
    class Enough(Exception):
        pass

    def stop(compilations):
        raise Enough

    with pytest.warns(UserWarning, match="leaves out .*test::Fold.*name a model"), pytest.raises(Enough):
        export_library(None, tmp_path / "library.so", cpu="native", progress=stop)
