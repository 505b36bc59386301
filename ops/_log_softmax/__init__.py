"""LogSoftmax."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ort_lite import Builder, TensorSpec, onnx_op
from ort_lite.kernels import Output, Tensor
from ort_lite.ops._log_softmax.columns import are_small_slabs, normalize_columns, normalize_small_slabs
from ort_lite.ops._log_softmax.rows import normalize_rows
from ort_lite.ops._log_softmax.shares import are_few_long_lines, share_lines
from ort_lite.ops._shared import Float, checked_axis


@onnx_op("ai.ortlite::LogSoftmax")
def log_softmax(x: NDArray[Float], *, axis: int = -1) -> NDArray[Float]:
    """``x - log(sum(exp(x)))`` along one axis, accurate for the top class of a confident row too."""
    along = checked_axis(axis, x.ndim)
    if x.size == 0:
        return x.copy()
    with np.errstate(all="ignore"):
        below = x - x.max(along, keepdims=True).astype(np.promote_types(x.dtype, np.float32))
        # One maximum stays out of the sum, where it would swamp the others.
        is_top = below == 0
        rest = np.where(is_top, 0, np.exp(below)).sum(along, np.float64, keepdims=True)
        rest += is_top.sum(along, keepdims=True) - 1
        return (below - np.log1p(rest).astype(below.dtype)).astype(x.dtype, copy=False)


@log_softmax.shape
def _shape(x: TensorSpec, *, axis: int) -> Any:
    checked_axis(axis, x.ndim)
    return x.shape


@log_softmax.standard
def _standard(graph: Builder, x: Any, *, axis: int) -> Any:
    """Standard ONNX loses the accuracy of results near 0, and may not give NaN for a row with an infinity."""
    if graph.opset >= 13 or axis == -1:
        return graph.call("LogSoftmax", x, axis=axis)
    # Before opset 13 the standard operator flattens every axis from ``axis`` on.
    reduced = {"axes": [axis], "keepdims": 1}
    below = graph.call("Sub", x, graph.call("ReduceMax", x, **reduced))
    return graph.call("Sub", below, graph.call("Log", graph.call("ReduceSum", graph.call("Exp", below), **reduced)))


@log_softmax.kernel
def _resize(x: Tensor, out: Output, *, axis: int) -> None:
    """It sees x as [outer, length, inner], which is ``outer`` slabs of [length, inner].

    A line is the elements along the axis: a row if ``inner`` is 1, and otherwise a column of a slab.
    """
    along = checked_axis(axis, x.ndim)
    y = out.allocate(x.shape)
    if y.size == 0:
        return
    outer, length, inner = math.prod(x.shape[:along]), x.shape[along], math.prod(x.shape[along + 1 :])
    if are_few_long_lines(x, outer, length, inner):
        for slab in range(outer):
            share_lines(x, y, slab * length * inner, length, inner)
    elif are_small_slabs(x, outer, length, inner):
        normalize_small_slabs(x, y, length, inner)
    elif inner > 1:
        normalize_columns(x, y, length, inner)
    else:
        normalize_rows(x, y, length)
