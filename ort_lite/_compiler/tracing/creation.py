"""New arrays, from sizes and from other arrays."""

import functools
from typing import Any

import numpy as np

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.sizes import ceiling
from ort_lite._compiler.tracing import shapes
from ort_lite._compiler.tracing.array import Array, as_array, new, number_type, with_numpy
from ort_lite._compiler.tracing.assumptions import assumptions, refuse
from ort_lite._compiler.tracing.dispatch import implements
from ort_lite._compiler.tracing.elementwise import common_type, step_as
from ort_lite._compiler.tracing.numbers import as_size, exact_ratio, needs_computing, number_for, size_of
from ort_lite._compiler.tracing.views import broadcast_arrays, ravel, with_shape


@implements(np.full, always=True)
def _full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Array:
    dtype = as_array(fill_value).dtype if dtype is None else number_type(dtype)
    return new(shapes.broadcast_to(step_as(fill_value, dtype), shapes.as_shape(shape)), order == "C")


@implements(np.full_like, elementwise=True)
def _full_like(a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Array:
    a = as_array(a)
    filled = _full(a.sizes if shape is None else shape, fill_value, a.dtype if dtype is None else dtype)
    return new(filled.step, a.keeps_c_order(order))


implements(np.zeros, np.empty, always=True)(lambda shape, dtype=None, order="C": _full(shape, 0.0, dtype, order))
implements(np.ones, always=True)(lambda shape, dtype=None, order="C": _full(shape, 1.0, dtype, order))
implements(np.zeros_like, np.empty_like, elementwise=True, always=True)(
    lambda a, dtype=None, order="K", *, shape=None: _full_like(a, 0, dtype, order, shape=shape)
)
implements(np.ones_like, elementwise=True)(
    lambda a, dtype=None, order="K", *, shape=None: _full_like(a, 1, dtype, order, shape=shape)
)


@implements(np.asarray, np.asanyarray, elementwise=True)
def asarray(a: Any, dtype: Any = None, order: str | None = None) -> Array:
    x = as_array(a)
    x = x if dtype is None or x.dtype == dtype else new(step_as(a, number_type(dtype)), x.is_in_order)
    if x.is_scalar:
        return new(x.step)
    if order in (None, "K") or (order == "C" and x.is_in_order):
        return x
    ordered = x.view_or_copy(x.step)
    ordered.is_in_order = order == "C"
    return ordered


@implements(np.array, elementwise=True)
def _array(object: Any, dtype: Any = None, *, copy: Any = True, order: str = "K", ndmin: int = 0) -> Array:
    x = asarray(object, dtype).copy(order) if copy else asarray(object, dtype, order)
    return with_shape(x, (1,) * (ndmin - len(x.sizes)) + x.sizes)


implements(np.ascontiguousarray)(lambda a, dtype=None: asarray(np.atleast_1d(as_array(a)), dtype, "C"))
implements(np.copy, elementwise=True)(lambda a, order="K": asarray(a).copy(order))


@implements(np.arange)
def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    given = [_as_python_number(value) for value in (start, stop, step)]
    first, last, stride = map(exact_ratio, given)
    are_integers = all(size_of(value) is not None for value in given)
    if not (first and last and stride) or not (are_integers or np.dtype(dtype).kind == "f"):
        return with_numpy(np.arange, (start, stop, step, dtype), {})  # its own rounding decides the count
    rise = assumptions().forced(stride[0])
    if rise == 0:
        raise ZeroDivisionError("division by zero")
    distance = (last[0] * first[1] - first[0] * last[1]) * stride[1] * (1 if rise > 0 else -1)
    counted = new(steps.counting(ceiling(assumptions().larger(distance, 0), abs(rise) * first[1] * last[1])))
    if stride != (1, 1):
        counted = counted * given[2]
    if first[0] != 0:
        counted = counted + given[0]
    return asarray(counted, float if dtype is None and not are_integers else dtype)


def _as_python_number(value: Any) -> Any:
    is_integer = needs_computing(value) or (isinstance(value, Array) and value.dtype.kind == "i")
    return number_for(as_size(value)) if is_integer else value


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
    rows, columns = m.shape[-2:] if m.ndim > 1 else m.shape * 2  # a vector is repeated as the rows of a square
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


class GridIndexer:
    """Stands for ``np.mgrid`` or ``np.ogrid``."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        bounds = [(0 if part.start is None else part.start, part.stop, part.step or 1) for part in parts]
        if any(size_of(bound) is None for three in bounds for bound in three):
            return with_numpy(lambda *each: self._original[_as_key(each, key)], bounds, {})
        grids = _meshgrid(*(_arange(*three) for three in bounds), sparse=self._original.sparse, indexing="ij")
        if not isinstance(key, tuple):
            return grids[0]
        return grids if self._original.sparse else np.stack(grids)


def _as_key(bounds: Any, like: Any) -> Any:
    parts = tuple(slice(*three) for three in bounds)
    return parts if isinstance(like, tuple) else parts[0]


@implements(np.ix_)
def _ix(*args: Any) -> tuple[Array, ...]:
    if any(x.ndim != 1 or x.dtype.kind == "b" for x in map(as_array, args)):
        refuse("np.ix_ of anything but lists of integers")
    return _meshgrid(*args, copy=False, sparse=True, indexing="ij")


@implements(np.diag)
def _diag(v: Any, k: int = 0) -> Any:
    v = as_array(v)
    if v.ndim not in (1, 2):
        raise ValueError("Input must be 1- or 2-d.")
    if v.ndim == 2:
        return np.diagonal(v, k)
    columns = np.pad(v, (max(k, 0), max(-k, 0)))
    return np.where(_diagonals(columns.size, None) == k, columns, v.dtype.type(0))


@implements(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> None:
    if not isinstance(a, Array) or a.ndim != 2 or as_array(val).ndim:
        refuse("this use of np.fill_diagonal", "it compiles for a matrix that the body made, and one value")
    a[_diagonals(*a.shape) == 0] = val


implements(np.diag_indices)(lambda n, ndim=2: (_arange(n),) * ndim)


@implements(np.diag_indices_from)
def _diag_indices_from(arr: Any) -> tuple[Array, ...]:
    x = as_array(arr)
    if x.ndim < 2:
        raise ValueError("input array must be at least 2-d")
    shapes.require_shape(x.step, x.sizes[:1] * x.ndim, ValueError, "All dimensions of input must be of equal length")
    return (_arange(x.shape[0]),) * x.ndim
