"""Gaussian elimination and Cholesky's method, on a stack of matrices, in float64 as numpy's are.

To solve ``a @ x = b``, the two stand side by side. Each column's largest entry is the pivot:

    1 2 | 5    swap    4 4 | 12    eliminate    4 4 | 12    substitute    . . | 1
    4 4 | 12           1 2 | 5                  . 1 | 2                   . . | 2

An entry of a small matrix is a vector, with a lane for each of several matrices. An entry of a large one is a scalar.
Either way a row is contiguous, so the same code subtracts rows from it, a few vectors at a time.
Nothing here fails: each routine also gives its pivots, from which the caller tells a singular matrix.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ort_lite._compiler.kernels.resources import parallel, scratch
from ort_lite._compiler.kernels.tensor import Tensor
from ort_lite._compiler.routines.control import Cell, for_loop, when
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.lanes import Number, any_of, full, join, lane, width
from ort_lite._compiler.vectors.vector import FLOAT64, Vector, convert, fma, index, larger, smaller, where

_LARGEST_SMALL = 24  # rows, and columns of the right-hand side
_PANEL = 8  # columns that are eliminated before the others are brought up to date
_VECTORS_IN_A_CHUNK = 4
_TINY = 2.0**-1000  # near where a reciprocal overflows


class _Job(NamedTuple):
    """``count`` matrices of ``size`` rows, and ``extra`` columns beside each."""

    tensors: tuple[Tensor, ...]
    pivots: Tensor
    count: Number
    size: Number
    extra: Number


@trace.inline
def solve(a: Tensor, b: Tensor, x: Tensor, pivots: Tensor, count: Number, size: Number, columns: Number) -> None:
    _start(_solve, _Job((a, b, x), pivots, count, size, columns))


@trace.inline
def inverse(a: Tensor, x: Tensor, pivots: Tensor, count: Number, size: Number) -> None:
    _start(_invert, _Job((a, x), pivots, count, size, size))


@trace.inline
def signed_pivots(a: Tensor, pivots: Tensor, count: Number, size: Number) -> None:
    """Their product is the determinant."""
    _start(_triangulate, _Job((a,), pivots, count, size, 0))


@trace.inline
def cholesky(a: Tensor, factor: Tensor, pivots: Tensor, count: Number, size: Number) -> None:
    """It reads and gives the lower triangle. The pivots are the squares of its diagonal."""
    _start(_factor, _Job((a, factor), pivots, count, size, 0))


def _start(method: Any, job: _Job) -> None:
    def run(lanes: int) -> None:
        groups = where(index(job.size) > 0, (index(job.count) + lanes - 1) // lanes, 0)
        cost = index(job.size) * (job.size + job.extra) * (8 * lanes + smaller(index(job.size), 1 << 10))
        parallel(_task, groups, cost, job, method=method, lanes=lanes)

    is_small = (job.size <= _LARGEST_SMALL) & (job.extra <= _LARGEST_SMALL)
    if isinstance(is_small, bool):
        run(width(FLOAT64) if is_small else 1)
    else:
        trace.branch(is_small, lambda: run(width(FLOAT64)), lambda: run(1))


class _Matrices:
    """As many as ``lanes``, in working memory. A chunk may reach past the end of its row, into padding."""

    def __init__(self, job: _Job, lanes: int) -> None:
        self.job, self.lanes, self.size, self.columns = job, lanes, job.size, job.size + job.extra
        self.chunk = _VECTORS_IN_A_CHUNK * width(FLOAT64) // lanes  # in entries
        self._stride = self.columns + self.chunk
        self._memory = scratch(index(job.size) * self._stride * lanes, FLOAT64)
        self._numbers: list[Vector] = []

    def begin(self, group: Vector) -> None:
        """Spare lanes repeat the last matrix."""
        self._numbers = [smaller(group * self.lanes + at, self.job.count - 1) for at in range(self.lanes)]
        with for_loop(0, self.size) as row:
            self.store(row, self.columns, full(self.chunk * self.lanes, 0, FLOAT64))

    def __getitem__(self, place: tuple[Number, Number]) -> Vector:
        return self.load(*place, entries=1)

    def load(self, row: Number, column: Number, entries: int) -> Vector:
        return self._memory.load((row * self._stride + column) * self.lanes, entries * self.lanes)

    def store(self, row: Number, column: Number, values: Vector) -> None:
        self._memory.store((row * self._stride + column) * self.lanes, values)

    def filled(self, value: Any) -> Vector:
        return full(self.lanes, value, FLOAT64)

    def spread(self, entry: Vector) -> Vector:
        """Over a chunk."""
        return join([entry] * self.chunk)

    def read(self, source: Tensor, columns: Number, put: Callable[[Vector, Vector, Vector], None]) -> None:
        with for_loop(0, self.size) as row, for_loop(0, columns) as column:
            places = [(number * self.size + row) * columns + column for number in self._numbers]
            put(row, column, join([source.load(at, 1) for at in places]).astype(FLOAT64))

    def write(self, target: Tensor, columns: Number, get: Callable[[Vector, Vector], Vector]) -> None:
        with for_loop(0, self.size) as row, for_loop(0, columns) as column:
            self.scatter(target, self.size * columns, row * columns + column, get(row, column))

    def scatter(self, target: Tensor, each: Number, offset: Number, entry: Vector) -> None:
        entry = entry.astype(target.dtype)
        for at, number in enumerate(self._numbers):
            target[number * each + offset] = lane(entry, at)

    def reduced(
        self, row: Vector, column: Vector, start: Number, stop: Number, factor: Callable[..., Vector]
    ) -> Vector:
        """A chunk of a row, less ``factor(other)`` times each other row from ``start`` to ``stop``."""
        rest = Cell(self.load(row, column, self.chunk))
        with for_loop(start, stop) as other:
            rest.set(fma(-self.spread(factor(other)), self.load(other, column, self.chunk), rest.get()))
        return rest.get()


@trace.inline
def _task(start: Vector, stop: Vector, job: _Job, *, method: Callable[..., None], lanes: int) -> None:
    matrices = _Matrices(job, lanes)
    with for_loop(start, stop) as group:
        matrices.begin(group)
        method(matrices, *job.tensors)


def _solve(m: _Matrices, a: Tensor, b: Tensor, x: Tensor) -> None:
    m.read(b, m.job.extra, lambda row, column, entry: m.store(row, m.size + column, entry))
    _triangulate(m, a)
    _substitute(m, x)


def _invert(m: _Matrices, a: Tensor, x: Tensor) -> None:
    with for_loop(0, m.size) as row, for_loop(0, m.size) as column:
        m.store(row, m.size + column, m.filled(row == column))
    _triangulate(m, a)
    _substitute(m, x)


def _triangulate(m: _Matrices, a: Tensor) -> None:
    m.read(a, m.size, m.store)
    with for_loop(0, m.size, _PANEL) as first:
        last = smaller(first + _PANEL, m.size)
        with for_loop(first, last) as column:
            _eliminate(m, first, column)
        with for_loop(first + 1, m.size) as row, for_loop(last, m.columns, m.chunk) as column:
            m.store(row, column, m.reduced(row, column, first, smaller(row, last), lambda other: m[row, other]))


def _eliminate(m: _Matrices, first: Vector, column: Vector) -> None:
    """One column of the panel that begins at ``first``. It keeps the multipliers.

    Whether a pivot comes out as exactly 0 depends on rounding. So this takes OpenBLAS's steps, which numpy's are.
    """
    with for_loop(first + 1, m.size) as row:
        total = Cell(m.filled(0))
        with for_loop(first, smaller(row, column)) as other:
            total.add(m[row, other] * m[other, column])
        m.store(row, column, m[row, column] - total.get())
    is_swapped = _bring_pivot_up(m, first, column)
    pivot = m[column, column]
    m.scatter(m.job.pivots, m.size, column, where(is_swapped, -pivot, pivot))
    scale = where(abs(pivot) < _TINY, 1 / _TINY, m.filled(1))
    reciprocal = 1 / where(pivot == 0, 1, pivot * scale)
    with for_loop(column + 1, m.size) as row:
        m.store(row, column, m[row, column] * scale * reciprocal)


def _bring_pivot_up(m: _Matrices, first: Vector, column: Vector) -> Vector:
    largest, best = Cell(abs(m[column, column])), Cell(convert(column, column.dtype, m.lanes))
    with for_loop(column + 1, m.size) as row:
        magnitude = abs(m[row, column])
        best.set(where(magnitude > largest.get(), row, best.get()))
        largest.set(larger(magnitude, largest.get()))
    with for_loop(column + 1, m.size) as row, when(any_of(best.get() == row)):
        is_chosen = m.spread(best.get()) == row
        with for_loop(first, m.columns, m.chunk) as at:
            upper, lower = m.load(column, at, m.chunk), m.load(row, at, m.chunk)
            m.store(column, at, where(is_chosen, lower, upper))
            m.store(row, at, where(is_chosen, upper, lower))
    return best.get() != column


def _substitute(m: _Matrices, x: Tensor) -> None:
    with for_loop(m.size, m.columns, m.chunk) as column, for_loop(0, m.size) as done:
        row = m.size - 1 - done
        rest = m.reduced(row, column, row + 1, m.size, lambda other: m[row, other])
        m.store(row, column, rest / m.spread(m[row, row]))
    m.write(x, m.job.extra, lambda row, column: m[row, m.size + column])


def _factor(m: _Matrices, a: Tensor, factor: Tensor) -> None:
    """It works on the transpose, whose rows are the factor's columns."""
    m.read(a, m.size, lambda row, column, entry: m.store(column, row, entry))
    with for_loop(0, m.size) as row:
        with for_loop(row, m.size, m.chunk) as column:
            m.store(row, column, m.reduced(row, column, 0, row, lambda other: m[other, row]))
        m.scatter(m.job.pivots, m.size, row, m[row, row])
        root: Any = np.sqrt(m[row, row])
        with for_loop(row + 1, m.size, m.chunk) as column:
            m.store(row, column, m.load(row, column, m.chunk) * m.spread(1 / root))
        m.store(row, row, root)
    m.write(factor, m.size, lambda row, column: where(column <= row, m[column, row], 0))
