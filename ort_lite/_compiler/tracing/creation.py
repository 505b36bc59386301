"""New arrays, from sizes and from other arrays."""

import functools
import operator
from typing import Any

import numpy as np

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.sizes import ceiling
from ort_lite._compiler.tracing import shapes
from ort_lite._compiler.tracing.array import Array, as_array, new, number_type, with_numpy
from ort_lite._compiler.tracing.assumptions import assumptions
from ort_lite._compiler.tracing.elementwise import common_type, step_as
from ort_lite._compiler.tracing.numbers import Number, as_size, number_for, size_of
from ort_lite._compiler.tracing.table import implements
from ort_lite._compiler.tracing.views import broadcast_arrays, ravel, with_shape


@implements(np.full)
def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Array:
    dtype = as_array(fill_value).dtype if dtype is None else number_type(dtype)
    return new(shapes.broadcast_to(step_as(fill_value, dtype), shapes.as_shape(shape)), is_in_order=True)


@implements(np.full_like, elementwise=True)
def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Array:
    a = as_array(a)
    filled = _full(a.sizes if shape is None else shape, fill_value, a.dtype if dtype is None else dtype)
    return new(filled.step, a.is_in_order)


implements(np.zeros, np.empty)(lambda shape, dtype=None: _full(shape, 0.0, dtype))
implements(np.ones)(lambda shape, dtype=None: _full(shape, 1.0, dtype))
implements(np.zeros_like, np.empty_like, elementwise=True)(
    lambda a, dtype=None, *, shape=None: _full_like(a, 0, dtype, shape=shape)
)
implements(np.ones_like, elementwise=True)(lambda a, dtype=None, *, shape=None: _full_like(a, 1, dtype, shape=shape))


@implements(np.asarray, np.asanyarray, elementwise=True)
def asarray(a: Any, dtype: Any = None) -> Array:
    x = as_array(a)
    x = x if dtype is None or x.dtype == dtype else new(step_as(a, number_type(dtype)), x.is_in_order)
    return new(x.step) if x.is_scalar else x


@implements(np.array, elementwise=True)
def _array(object: Any, dtype: Any = None, *, copy: Any = True, ndmin: int = 0) -> Array:
    x = asarray(object, dtype)
    x = x.copy("K") if copy else x
    return with_shape(x, (1,) * (ndmin - len(x.sizes)) + x.sizes)


@implements(np.ascontiguousarray)
def _ascontiguousarray(a: Any, dtype: Any = None) -> Array:
    x = asarray(np.atleast_1d(as_array(a)), dtype)
    ordered = x if x.is_in_order else x.view_or_copy(x.step)
    ordered.is_in_order = True
    return ordered


implements(np.copy, elementwise=True)(lambda a, order="K": asarray(a).copy(order))


@implements(np.arange)
def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    ends = [
        end
        if isinstance(end, Number) or not isinstance(end, Array)
        else number_for(as_size(end))
        if end.dtype.kind == "i"
        else None
        for end in (start, stop)
    ]
    first, last = map(size_of, ends)
    if first is None or last is None or size_of(step) is None:  # numpy's own rounding decides how many floats there are
        return with_numpy(np.arange, (start, stop, step, dtype), {})
    stride = operator.index(step)
    if stride == 0:
        raise ZeroDivisionError("division by zero")
    count = ceiling(assumptions().larger(last - first if stride > 0 else first - last, 0), abs(stride))
    counted = new(steps.counting(count))
    counted = counted if stride == 1 else counted * stride
    return asarray(counted if first == 0 else counted + number_for(first), dtype)


@implements(np.linspace)
def _linspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None) -> Any:
    wide = common_type(start, stop, 1.0)
    start, stop = broadcast_arrays(new(step_as(start, wide)), new(step_as(stop, wide)))
    places = _arange(number_for(shapes.as_shape(num)[0]))[(..., *[None] * start.ndim)]
    last = np.maximum(as_array(num - 1 if endpoint else num), 1)
    spaced = places.astype(wide) * ((stop - start) / last.astype(wide)) + start
    spaced = np.where(places == last, stop, spaced)
    return asarray(np.floor(spaced) if dtype is not None and np.dtype(dtype).kind in "iu" else spaced, dtype)


def _diagonals(rows: Any, columns: Any) -> Any:
    """How far each position of a matrix lies above the main diagonal."""
    rows, columns = map(number_for, shapes.as_shape((rows, rows if columns is None else columns)))
    return _arange(columns) - _arange(rows)[:, None]


implements(np.eye)(lambda N, M=None, k=0, dtype=float: (_diagonals(N, M) == k).astype(dtype))
implements(np.identity)(lambda n, dtype=float: (_diagonals(n, n) == 0).astype(dtype))
implements(np.tri)(lambda N, M=None, k=0, dtype=float: (_diagonals(N, M) <= k).astype(dtype))


def _triangle(keeps: Any, m: Any, k: Any = 0) -> Any:
    m = as_array(m)
    rows, columns = (m.shape * 2)[-2:]
    return np.where(keeps(_arange(columns), _arange(rows)[:, None] + k), m, m.dtype.type(0))


implements(np.tril)(functools.partial(_triangle, np.less_equal))
implements(np.triu)(functools.partial(_triangle, np.greater_equal))


@implements(np.meshgrid)
def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Array, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = [ravel(x) for x in xi]
    grids = [
        with_shape(x, steps.with_size((1,) * len(xi), axis, x.sizes[0])) for x, axis in zip(lines, axes, strict=True)
    ]
    return tuple(grid.copy() if copy else grid for grid in (grids if sparse else broadcast_arrays(*grids)))


@implements(np.indices)
def _indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    grids = _meshgrid(*(_arange(size, dtype=dtype) for size in dimensions), sparse=sparse, indexing="ij")
    return grids if sparse else np.stack(grids)
