"""``argmax`` and ``argmin`` of rows of floats, in one pass.

Each lane keeps its best value, and the first block that had it. Only the winning block is then searched again.
"""

import functools

import numpy as np

from ort_lite._compiler.kernels.resources import parallel
from ort_lite._compiler.kernels.tensor import Tensor
from ort_lite._compiler.routines.compaction import first_true
from ort_lite._compiler.routines.control import Cell, for_loop, when, while_loop
from ort_lite._compiler.vectors import lanes, trace
from ort_lite._compiler.vectors.lanes import Number
from ort_lite._compiler.vectors.vector import Vector, constant, index, larger, smaller, where

_BLOCK = 4  # registers


@trace.inline
def first_extremes(x: Tensor, positions: Tensor, length: Number, *, ufunc: np.ufunc) -> None:
    """The first position in each row that holds its maximum or minimum, or a NaN."""
    parallel(_search_some, where(index(length) > 0, positions.size, 0), length, x, positions, length, ufunc=ufunc)


@trace.inline
def _search_some(first: Number, last: Number, x: Tensor, positions: Tensor, length: Number, *, ufunc: np.ufunc) -> None:
    with for_loop(first, last) as number:
        row = x.window(number * length, length)
        start, stop = Cell(0), Cell(length)
        with when(row.size >= _BLOCK * lanes.width(row)):
            _narrow(row, start, stop, ufunc is np.maximum)
        positions[number] = _search(row, start.get(), stop.get(), ufunc is np.maximum)


def _narrow(row: Tensor, start: Cell, stop: Cell, is_max: bool) -> None:
    """Shrinks ``start:stop`` to the first extreme element. A row with a NaN is left whole."""
    width, choose = lanes.width(row), larger if is_max else smaller
    block = _BLOCK * width
    latest = row.size - block  # the last block overlaps the one before it
    counter = np.dtype(f"u{row.itemsize}")
    best, winner, turn = Cell(row.load(0, width)), Cell(constant(0, counter, width)), Cell(constant(0, counter, width))
    has_nan = Cell(best.get() != best.get())
    with for_loop(0, row.size, block) as at:
        parts = [row.load(smaller(at, latest) + part * width, width) for part in range(_BLOCK)]
        has_nan.set(has_nan.get() | functools.reduce(np.bitwise_or, map(np.isnan, parts)))
        extreme = functools.reduce(choose, parts)
        winner.set(where(extreme > best.get() if is_max else extreme < best.get(), turn.get(), winner.get()))
        best.set(choose(extreme, best.get()))
        turn.add(1)
    with when(~lanes.any_of(has_nan.get()) & (row.size // block < np.iinfo(np.uint32).max), likely=True):
        extreme = lanes.lane(lanes.fold(best.get(), choose), 0)
        turns = lanes.fold(where(best.get() == extreme, winner.get(), turn.get()), smaller)
        origin = smaller(index(lanes.lane(turns, 0)) * block, latest)
        start.set(origin + smaller(first_true(row.load(origin, block) == extreme), block - 1))
        stop.set(start.get() + 1)


def _search(row: Tensor, start: Vector, stop: Vector, is_max: bool) -> Vector:
    best, found, at = Cell(row[start]), Cell(start), Cell(start + 1)
    with while_loop(lambda: (at.get() < stop) & ~np.isnan(best.get())):
        value = row[at.get()]
        is_better = ~(value <= best.get() if is_max else value >= best.get())
        best.set(where(is_better, value, best.get()))
        found.set(where(is_better, at.get(), found.get()))
        at.add(1)
    return found.get()
