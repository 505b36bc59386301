"""Reductions and running totals. All are made of four: sum, product, maximum and minimum."""

import functools
import math
from typing import Any

import numpy as np

from ort_lite._compiler.program import steps
from ort_lite._compiler.tracing.array import Array, as_array, new, number_type, result
from ort_lite._compiler.tracing.assumptions import assumptions, refuse
from ort_lite._compiler.tracing.claims import at_least
from ort_lite._compiler.tracing.dispatch import implements, record_call
from ort_lite._compiler.tracing.elementwise import step_as
from ort_lite._compiler.tracing.handlers import tracing
from ort_lite._compiler.tracing.numbers import BOOL, FLOAT64, Number, number_for, size_of
from ort_lite._compiler.tracing.selection import unselected
from ort_lite._compiler.tracing.shapes import one_axis, some_axes
from ort_lite._compiler.tracing.top_k import note_extreme
from ort_lite._compiler.tracing.views import broadcast_to, ravel
from ort_lite._compiler.vectors.vector import computed_as

_ON_TRUTHS = {np.logical_or: np.maximum, np.logical_and: np.minimum}
_COMBINING = (np.add, np.multiply, np.maximum, np.minimum)
_COST = 30  # to the compiler of a reduction over an open size, in arrays


def _axes(axis: Any, x: Array) -> tuple[int, ...]:
    return () if not x.sizes and axis in (0, -1) else some_axes(axis, len(x.sizes))


def _count(x: Array, axis: Any, dtype: Any, keepdims: bool, where: Any) -> Any:
    if where is not True:
        return _sum(broadcast_to(where, x.sizes), axis, dtype, keepdims=keepdims)
    return number_for(math.prod(x.sizes[at] for at in _axes(axis, x)))


def _prepared(ufunc: np.ufunc, x: Array, dtype: Any) -> tuple[np.ufunc, steps.Step, Any]:
    """One of the four functions, the operand in the type to compute in, and the result's type."""
    if ufunc not in (*_COMBINING, *_ON_TRUTHS):
        way_out = "add, multiply, maximum, minimum, logical_and and logical_or compile, as does np.logaddexp.reduce"
        refuse(f"reducing with np.{ufunc.__name__} in this way", way_out)
    dtype = number_type(ufunc.reduce(np.zeros(1, x.dtype), dtype=dtype).dtype)
    return _ON_TRUTHS.get(ufunc, ufunc), steps.cast(step_as(x, dtype), computed_as(dtype)), dtype


@implements(np.ufunc.reduce)
def reduce(
    ufunc: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    x = as_array(array)
    axes = _axes(axis, x)
    if ufunc is np.logaddexp and dtype is None and initial is None and where is True and x.dtype.kind == "f":
        return _log_sum_exp(x, axes, keepdims)
    function, step, dtype = _prepared(ufunc, x, dtype)
    if ufunc.identity is None and initial is None:
        if where is not True:
            raise ValueError(f"{ufunc.__name__} has no identity, so to use a where mask one has to specify 'initial'")
        for at in axes:
            message = f"{ufunc.__name__} has no identity, so it cannot reduce the empty axis {at} of the shape {{}}"
            assumptions().require(at_least(x.sizes[at], 1), ValueError, message, x.sizes)
    if where is not True:
        identity = steps.identity_of(function, step.dtype)
        step = as_array(np.where(broadcast_to(where, x.sizes), new(step), identity)).step
    total = new(steps.reduce(function, _without_selection(step, axes, function), axes))
    if not all(isinstance(x.sizes[at], int) for at in axes):
        tracing().staging.clock += _COST
    if initial is not None:
        total = function(total, new(step_as(initial, dtype)))
    shape = tuple(size for at, size in enumerate(total.sizes) if keepdims or at not in axes)
    return result(steps.reshape(steps.cast(total.step, dtype), shape), x)


def _without_selection(terms: steps.Step, axes: tuple[int, ...], function: np.ufunc) -> steps.Step:
    """For ``x[mask]``, the whole of ``x``, with the identity where the mask is false."""
    for axis in axes:
        if found := unselected(terms, axis):
            mask = steps.reshape(found.mask, (found.mask.count, *[1] * (len(terms.shape) - 1 - axis)))
            return as_array(np.where(new(mask), new(found.whole), steps.identity_of(function, terms.dtype))).step
    return terms


def _log_sum_exp(x: Array, axes: tuple[int, ...], keepdims: bool) -> Any:
    wide = x.astype(computed_as(x.dtype))
    peak = np.max(wide, axes, keepdims=True, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0)
    total: Any = (np.log(_sum(np.exp(wide - peak), axes, keepdims=True)) + peak).astype(x.dtype)
    return total if keepdims else result(total.squeeze(axes).step, x)


@implements(np.sum)
def _sum(a: Any, axis: Any = None, dtype: Any = None, **keywords: Any) -> Array:
    return _reduce_with(np.add, a, axis, dtype, keywords)


@implements(np.prod)
def _prod(a: Any, axis: Any = None, dtype: Any = None, **keywords: Any) -> Array:
    is_shape = isinstance(a, tuple | list) and any(isinstance(size, Number) for size in a)
    if is_shape and None not in map(size_of, a) and (axis, dtype, keywords) in ((None, None, {}), (None, int, {})):
        return as_array(math.prod(a))  # which can still serve as a size
    return _reduce_with(np.multiply, a, axis, dtype, keywords)


def _reduce_with(ufunc: np.ufunc, a: Any, axis: Any, dtype: Any, keywords: dict[str, Any]) -> Array:
    return record_call(np.ufunc.reduce, (ufunc, a, axis, dtype), keywords)


def _without_dtype(ufunc: np.ufunc, a: Any, axis: Any = None, **keywords: Any) -> Array:
    return _reduce_with(ufunc, a, axis, None, keywords)


implements(np.max, np.amax)(functools.partial(_without_dtype, np.maximum))
implements(np.min, np.amin)(functools.partial(_without_dtype, np.minimum))
implements(np.any)(functools.partial(_without_dtype, np.logical_or))
implements(np.all)(functools.partial(_without_dtype, np.logical_and))
implements(np.ptp)(
    lambda a, axis=None, *, keepdims=False: np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)
)
implements(np.count_nonzero)(
    lambda a, axis=None, *, keepdims=False: _sum(as_array(a).astype(BOOL), axis, keepdims=keepdims)
)


def _float_type(x: Array, dtype: Any) -> Any:
    dtype = number_type((x.dtype if x.dtype.kind in "fc" else FLOAT64) if dtype is None else dtype)
    return dtype if dtype.kind in "fc" else refuse(f"a mean in {dtype}", "take it in a floating type, and cast that")


@implements(np.mean)
def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Any:
    x = as_array(a)
    some_axes(axis, x.ndim)  # unlike a sum, a mean of rank 0 takes no axis
    dtype = _float_type(x, dtype)
    wide = computed_as(dtype)
    count = _count(x, axis, wide, keepdims, where)
    return (_sum(x, axis, wide, keepdims=keepdims, where=where) / count).astype(dtype)


@implements(np.var)
def _var(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False, where: Any = True
) -> Any:
    x = as_array(a)
    dtype = _float_type(x, dtype)
    wide = computed_as(dtype)
    deviation = x - _mean(x, axis, wide, keepdims=True, where=where)
    count = np.maximum(as_array(_count(x, axis, wide, keepdims, where) - ddof), 0).astype(wide)
    return (_sum(deviation * deviation, axis, wide, keepdims=keepdims, where=where) / count).astype(dtype)


@implements(np.std)
def _std(a: Any, axis: Any = None, dtype: Any = None, **keywords: Any) -> Any:
    return np.sqrt(record_call(np.var, (a, axis, dtype), keywords))


def _position_of(ufunc: np.ufunc, a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    """The first position that holds the extreme, or a NaN."""
    given = as_array(a)
    x, at = (ravel(given), 0) if axis is None or not given.sizes else (given, one_axis(axis, given.ndim))
    is_extreme = x == reduce(ufunc, x, at, keepdims=True)
    is_extreme = is_extreme | (x != x) if x.dtype.kind == "f" else is_extreme
    length = x.sizes[at]
    narrow = np.int32 if assumptions().assumes(at_least(2**31 - 1, length)) else np.int64  # twice the lanes
    places = new(steps.reshape(steps.counting(length), (length, *[1] * (x.ndim - 1 - at)))).astype(narrow)
    first = reduce(np.minimum, np.where(is_extreme, places, np.iinfo(narrow).max), at, keepdims=True)
    if at == x.ndim - 1:
        note_extreme(first.step, x.step, ufunc)
    first = first if keepdims else as_array(first.squeeze(at))
    shape = (1,) * given.ndim if keepdims and x is not given else first.sizes
    return result(steps.reshape(first.astype(np.int64).step, shape))


implements(np.argmax)(functools.partial(_position_of, np.maximum))
implements(np.argmin)(functools.partial(_position_of, np.minimum))


@implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = as_array(x)
    rank = len(_axes(axis, x))
    if rank not in (1, 2) and not (ord is None and axis is None):
        raise ValueError("Improper number of dimensions to norm.")
    if ord is None or rank == 1:
        return _vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord is None else ord)
    if ord in ("fro", "f"):
        return _vector_norm(x, axis=axis, keepdims=keepdims)
    if ord not in (1, -1, np.inf, -np.inf):
        refuse(f"the matrix norm with ord={ord!r}", "the Frobenius norm compiles, and those with ord of 1 and np.inf")
    rows, columns = _axes(axis, x)
    sums = _vector_norm(x, axis=rows if abs(ord) == 1 else columns, keepdims=True, ord=1)
    return _vector_norm(sums, axis=(rows, columns), keepdims=keepdims, ord=math.copysign(np.inf, ord))


@implements(np.linalg.vector_norm)
def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    x = as_array(x)
    x = x.astype(_float_type(x, None))
    if isinstance(ord, str):
        raise ValueError(f"Invalid norm order '{ord}' for vectors")
    if ord == np.inf:
        return np.max(abs(x), axis, keepdims=keepdims, initial=0)
    if ord == -np.inf:
        return np.min(abs(x), axis, keepdims=keepdims)
    if ord in (0, 1):
        return _sum(abs(x) if ord else x != 0, axis, x.dtype, keepdims=keepdims)
    if ord == 2:
        return np.sqrt(_sum(x * x, axis, keepdims=keepdims))
    return _sum(abs(x) ** float(ord), axis, keepdims=keepdims) ** (1 / float(ord))


@implements(np.ufunc.accumulate)
def _accumulate(ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None) -> Array:
    x = ravel(array) if axis is None or not np.ndim(array) else as_array(array)
    function, step, dtype = _prepared(ufunc, x, dtype)
    running = steps.Scan((step,), step.dtype, step.shape, function, one_axis(axis or 0, x.ndim))
    return new(steps.cast(running, dtype), x.is_in_order)


implements(np.cumsum)(lambda a, axis=None, dtype=None: _accumulate(np.add, a, axis, dtype))
implements(np.cumprod)(lambda a, axis=None, dtype=None: _accumulate(np.multiply, a, axis, dtype))
