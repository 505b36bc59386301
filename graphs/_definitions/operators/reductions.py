"""Reductions, running sums, the global pools and the softmaxes."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ort_lite._base.element_types import DType
from ort_lite.graphs._definitions.arrays import along, require, require_rank, tensor, with_size
from ort_lite.graphs._definitions.operators.arithmetic import only_floats
from ort_lite.graphs._definitions.sizes import is_assumed, larger, smaller
from ort_lite.graphs._definitions.table import Objection, Size, Tensor, means

Axes = tuple[int, ...]


def total(x: Tensor, axes: Axes) -> Tensor:
    return np.sum(x, axes, x.dtype, keepdims=True)


def mean(x: Tensor, axes: Axes) -> Tensor:
    """As in the runtime, it is 0 for no elements."""
    count = larger(math.prod(x.shape[axis] for axis in axes), 1)
    if x.dtype.kind == "f":
        return total(x, axes) / count
    wide = total(x.astype(np.int64), axes)
    return ((wide - np.fmod(wide, count)) // count).astype(x.dtype)


def _extreme(function: np.ufunc, x: Tensor, axes: Axes) -> Tensor:
    if all(is_assumed(x.shape[axis] >= 1) for axis in axes):
        return function.reduce(x, axes, keepdims=True)
    ends: Any = (False, True) if x.dtype.kind == "b" else (-np.inf, np.inf)
    lowest, highest = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if x.dtype.kind in "iu" else ends
    return function.reduce(x, axes, keepdims=True, initial=lowest if function is np.maximum else highest)


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    peak = _extreme(np.maximum, x, axes)
    peak = np.where(np.isfinite(peak), peak, 0)
    return np.log(total(np.exp(x - peak), axes)) + peak


def _reduce(
    reduction: Callable[[Tensor, Axes], Tensor],
    x: Tensor,
    listed: list[Size] | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    given = listed or axes or (() if noop_with_empty_axes else range(x.ndim))
    chosen = tuple(sorted({normalize_axis_index(operator.index(axis), x.ndim) for axis in given}))
    reduced = reduction(x, chosen)
    return reduced if keepdims else np.squeeze(reduced, chosen)


def _wide_integers(dtypes: Sequence[DType | None], attributes: Mapping[str, Any]) -> str | None:
    return "its sum could overflow" if dtypes[0] in (np.dtype(np.int64), np.dtype(np.uint64)) else None


_REDUCTIONS: list[tuple[str, Callable[[Tensor, Axes], Tensor], Objection | None]] = [
    ("ReduceSum", total, None),
    ("ReduceMean", mean, _wide_integers),
    ("ReduceProd", lambda x, axes: np.prod(x, axes, x.dtype, keepdims=True), None),
    ("ReduceMax", functools.partial(_extreme, np.maximum), None),
    ("ReduceMin", functools.partial(_extreme, np.minimum), None),
    ("ReduceL1", lambda x, axes: total(abs(x), axes), None),
    ("ReduceSumSquare", lambda x, axes: total(x * x, axes), None),
    ("ReduceL2", lambda x, axes: np.sqrt(total(x * x, axes)), only_floats),
    ("ReduceLogSum", lambda x, axes: np.log(total(x, axes)), only_floats),
    ("ReduceLogSumExp", _log_sum_exp, only_floats),
]
for _name, _reduction, _objection in _REDUCTIONS:
    means(_name, sizes=(1,), unless=_objection)(functools.partial(_reduce, _reduction))


def _position(find: Any, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    axis = normalize_axis_index(axis, x.ndim)
    if select_last_index:
        return x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=bool(keepdims))
    return find(x, axis, keepdims=bool(keepdims))


means("ArgMax")(functools.partial(_position, np.argmax))
means("ArgMin")(functools.partial(_position, np.argmin))


def _running(function: np.ufunc, x: Tensor, axes: list[Size], *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    if len(axes) != 1:
        raise ValueError(f"it takes one axis, but is given {len(axes)}")
    axis = normalize_axis_index(operator.index(axes[0]), x.ndim)
    totals = function.accumulate(np.flip(x, axis) if reverse else x, axis, x.dtype)
    if exclusive:
        first = np.broadcast_to(tensor(function.identity, x.dtype), with_size(x.shape, axis, smaller(x.shape[axis], 1)))
        totals = np.concatenate([first, totals[along(axis, slice(-1))]], axis)
    return np.flip(totals, axis) if reverse else totals


means("CumSum", sizes=(1,))(functools.partial(_running, np.add))
means("CumProd", sizes=(1,))(functools.partial(_running, np.multiply))


def spatial_axes(x: Tensor) -> Axes:
    require_rank(x, 3)
    return tuple(range(2, x.ndim))


def _pooled_axes(x: Tensor) -> Axes:
    for size in x.shape[1:]:
        require((size > 0) | (x.shape[0] == 0), "the shape {} has nothing to pool", x.shape)
    return spatial_axes(x)


means("GlobalAveragePool")(lambda x: mean(x, _pooled_axes(x)))
means("GlobalMaxPool")(lambda x: _extreme(np.maximum, x, _pooled_axes(x)))
means("GlobalLpPool")(lambda x, *, p=2: total(abs(x) ** float(p), _pooled_axes(x)) ** (1 / p))


def _softmax_axes(x: Tensor, axis: int | None, opset: int) -> Axes:
    """Before opset 13, all axes from the given one on count as one."""
    first = normalize_axis_index((1 if opset < 13 else -1) if axis is None else axis, x.ndim)
    return tuple(range(first, x.ndim)) if opset < 13 else (first,)


@means("Softmax")
def _softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    axes = _softmax_axes(x, axis, opset)
    weights = np.exp(x - _extreme(np.maximum, x, axes))
    return weights * (1 / total(weights, axes))


def softmax_for_a_product(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    """Weights under 1e-30 become 0. A mask of -100 would give subnormal ones, which slow a product a hundredfold."""
    axes = _softmax_axes(x, axis, opset)
    shifted = x - _extreme(np.maximum, x, axes)
    weights = np.exp(np.where(shifted < -70, -np.inf, shifted) if x.dtype == np.float32 else shifted)
    return weights * (1 / total(weights, axes))


@means("LogSoftmax")
def _log_softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    axes = _softmax_axes(x, axis, opset)
    shifted = x - _extreme(np.maximum, x, axes)
    # The peak's own 1 stays out of the sum, where it would swallow small terms.
    is_peak = shifted == 0
    others = total(np.where(is_peak, 0, np.exp(shifted)), axes) + (total(is_peak.astype(x.dtype), axes) - 1)
    return shifted - np.log1p(others)
