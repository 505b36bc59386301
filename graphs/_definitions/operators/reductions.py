"""Reductions, running sums, the global pools and the softmaxes."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ort_lite._compiler.program.steps import with_size
from ort_lite.graphs._definitions.arrays import along, require, require_rank, tensor
from ort_lite.graphs._definitions.calls import DTypes
from ort_lite.graphs._definitions.node import Node
from ort_lite.graphs._definitions.sizes import is_assumed, larger, only_number, smaller
from ort_lite.graphs._definitions.table import Size, Tensor, defines, only_floats

Axes = tuple[int, ...]


def total(x: Tensor, axes: Axes) -> Tensor:
    return np.sum(x, axes, x.dtype, keepdims=True)


def mean(x: Tensor, axes: Axes) -> Tensor:
    """As in the runtime, it is 0 for no elements."""
    count = larger(math.prod(x.shape[axis] for axis in axes), 1)
    if x.dtype.kind == "f":
        return total(x, axes) / count
    if x.dtype.itemsize == 8:  # only Python's integers hold the sum
        exact = total(x.astype(object), axes)
        return np.asarray(np.frompyfunc(lambda whole: int(Fraction(whole, count)), 1, 1)(exact), x.dtype)
    wide = total(x.astype(np.int64), axes)
    return ((wide - np.fmod(wide, count)) // count).astype(x.dtype)


def _extreme(function: np.ufunc, x: Tensor, axes: Axes) -> Tensor:
    if all(is_assumed(x.shape[axis] >= 1) for axis in axes):
        return function.reduce(x, axes, keepdims=True)
    ends: Any = (False, True) if x.dtype.kind == "b" else (-np.inf, np.inf)
    lowest, highest = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if x.dtype.kind in "iu" else ends
    return function.reduce(x, axes, keepdims=True, initial=lowest if function is np.maximum else highest)


def _norm(x: Tensor, axes: Axes) -> Tensor:
    """The squares of integers may overflow where their root does not."""
    x = x if x.dtype.kind == "f" else x.astype(np.float64)
    return np.sqrt(total(x * x, axes))


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    peak = _extreme(np.maximum, x, axes)
    peak = np.where(np.isfinite(peak), peak, 0)
    return np.log(total(np.exp(x - peak), axes)) + peak


def _reduce(
    reduction: Callable[[Tensor, Axes], Tensor],
    x: Tensor,
    axes: Sequence[Size] | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    given = axes or (() if noop_with_empty_axes else range(x.ndim))
    chosen = tuple(sorted({normalize_axis_index(operator.index(axis), x.ndim) for axis in given}))
    reduced = reduction(x, chosen)
    return reduced if keepdims else np.squeeze(reduced, chosen)


def _wide_integers(node: Node, dtypes: DTypes) -> str | None:
    return "its sum could overflow" if dtypes[0] in (np.dtype(np.int64), np.dtype(np.uint64)) else None


def _define_reduction(op_type: str, reduction: Callable[[Tensor, Axes], Tensor], **fields: Any) -> None:
    defines(op_type, sizes=(1,), **fields)(functools.partial(_reduce, reduction))


_define_reduction("ReduceSum", total)
_define_reduction("ReduceMean", mean, compiles_unless=_wide_integers)
_define_reduction("ReduceProd", lambda x, axes: np.prod(x, axes, x.dtype, keepdims=True))
_define_reduction("ReduceMax", functools.partial(_extreme, np.maximum))
_define_reduction("ReduceMin", functools.partial(_extreme, np.minimum))
_define_reduction("ReduceL1", lambda x, axes: total(abs(x), axes))
_define_reduction("ReduceSumSquare", lambda x, axes: total(x * x, axes))
_define_reduction("ReduceL2", _norm, compiles_unless=only_floats)
_define_reduction("ReduceLogSum", lambda x, axes: np.log(total(x, axes)), unless=only_floats)
_define_reduction("ReduceLogSumExp", _log_sum_exp, unless=only_floats)


def _position(find: Any, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    axis = normalize_axis_index(axis, x.ndim)
    if select_last_index:
        return x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=bool(keepdims))
    return find(x, axis, keepdims=bool(keepdims))


defines("ArgMax")(functools.partial(_position, np.argmax))
defines("ArgMin")(functools.partial(_position, np.argmin))


def _running(function: np.ufunc, x: Tensor, axes: list[Size], *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = normalize_axis_index(operator.index(only_number(axes, "axis")), x.ndim)
    totals = function.accumulate(np.flip(x, axis) if reverse else x, axis, x.dtype)
    if exclusive:
        shape: Any = with_size(x.shape, axis, smaller(x.shape[axis], 1))
        first = np.broadcast_to(tensor(function.identity, x.dtype), shape)
        totals = np.concatenate([first, totals[along(axis, slice(-1))]], axis)
    return np.flip(totals, axis) if reverse else totals


defines("CumSum", sizes=(1,))(functools.partial(_running, np.add))
defines("CumProd", sizes=(1,))(functools.partial(_running, np.multiply))


def spatial_axes(x: Tensor) -> Axes:
    require_rank(x, 3)
    return tuple(range(2, x.ndim))


def pooled_axes(x: Tensor) -> Axes:
    for size in x.shape[1:]:
        require((size > 0) | (x.shape[0] == 0), "the shape {} has nothing to pool", x.shape)
    return spatial_axes(x)


defines("GlobalAveragePool")(lambda x: mean(x, pooled_axes(x)))
defines("GlobalMaxPool")(lambda x: _extreme(np.maximum, x, pooled_axes(x)))
# No upgrade holds the first version's fractional p.
defines("GlobalLpPool", since=1)(lambda x, *, p: total(abs(x) ** float(p), pooled_axes(x)) ** (1 / p))


@defines("Softmax")
def _softmax(x: Tensor, *, axis: int) -> Tensor:
    axes = (normalize_axis_index(axis, x.ndim),)
    weights = np.exp(x - _extreme(np.maximum, x, axes))
    return weights * (1 / total(weights, axes))


def softmax_for_a_product(x: Tensor, *, axis: int) -> Tensor:
    """Subnormal weights, as from a mask of -100, can slow a product a hundredfold. The runtime too makes them 0."""
    axes = (normalize_axis_index(axis, x.ndim),)
    shifted = x - _extreme(np.maximum, x, axes)
    weights = np.exp(np.where(shifted < -87.34, -np.inf, shifted) if x.dtype == np.float32 else shifted)
    return weights * (1 / total(weights, axes))


@defines("LogSoftmax")
def _log_softmax(x: Tensor, *, axis: int) -> Tensor:
    axes = (normalize_axis_index(axis, x.ndim),)
    shifted = x - _extreme(np.maximum, x, axes)
    # The peak's own 1 stays out of the sum, where it would swallow small terms.
    is_peak = shifted == 0
    others = total(np.where(is_peak, 0, np.exp(shifted)), axes) + (total(is_peak.astype(x.dtype), axes) - 1)
    return shifted - np.log1p(others)
