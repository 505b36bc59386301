"""``ufunc.reduceat``: a reduction of each stretch of an axis."""

from collections.abc import Callable

import numpy as np

from ort_lite._compiler.kernels.resources import parallel
from ort_lite._compiler.kernels.tensor import Tensor
from ort_lite._compiler.routines.control import Cell, for_loop, in_vectors
from ort_lite._compiler.vectors import lanes, trace
from ort_lite._compiler.vectors.lanes import Number
from ort_lite._compiler.vectors.vector import FLOAT64, Vector, index, larger, smaller, where

FUNCTIONS = (
    *(np.add, np.multiply, np.maximum, np.minimum, np.fmax, np.fmin),
    *(np.logical_and, np.logical_or, np.logical_xor, np.bitwise_and, np.bitwise_or, np.bitwise_xor),
)
_BLOCK = 128  # terms that are added up apart, for accuracy


@trace.inline
def reduce_segments(
    x: Tensor, starts: Tensor, totals: Tensor, rows: Number, length: Number, width: Number, *, ufunc: np.ufunc
) -> None:
    """``x`` has the shape (rows, length, width). Each segment ends at the next start, but has at least one term."""
    cost = (index(length) // larger(starts.size, 1) + 1) * width
    parallel(_reduce_some, starts.size * rows, cost, x, starts, totals, length, width, ufunc=ufunc)


@trace.inline
def _reduce_some(
    first: Number,
    last: Number,
    x: Tensor,
    starts: Tensor,
    totals: Tensor,
    length: Number,
    width: Number,
    *,
    ufunc: np.ufunc,
) -> None:
    wide = FLOAT64 if x.dtype.kind == "f" and ufunc is np.add else x.dtype
    most = 2 * lanes.width(x)
    with for_loop(first, last) as item:
        row, segment = item // starts.size, item % starts.size
        start = starts[segment]
        stop = where(segment + 1 < starts.size, starts[smaller(segment + 1, starts.size - 1)], length)
        origin, count = (row * length + start) * width, larger(stop - start, 1)
        is_a_run = (index(width) == 1) & (count >= most)

        def across(column: Vector, some: int) -> None:
            total = _folded(ufunc, count, lambda at: x.load(origin + at * width + column, some).astype(wide))
            totals.store(item * width + column, total)

        def along() -> None:
            vectors = _folded(ufunc, count // most, lambda at: x.load(origin + at * most, most).astype(wide))
            total = Cell(lanes.fold(vectors, ufunc))
            with for_loop(count & -most, count) as at:
                total.set(ufunc(total.get(), x.load(origin + at, 1).astype(wide)))
            totals.store(item, total.get())

        trace.branch(is_a_run, along, lambda: in_vectors(width, most, across))


def _folded(ufunc: np.ufunc, count: Vector, term: Callable[[Vector], Vector]) -> Vector:
    """Of one term or more."""
    total = Cell(term(index(0)))
    with for_loop(1, count, _BLOCK) as start:
        part = Cell(term(start))
        with for_loop(start + 1, smaller(start + _BLOCK, count)) as at:
            part.set(ufunc(part.get(), term(at)))
        total.set(ufunc(total.get(), part.get()))
    return total.get()
