"""The running totals of reductions."""

from typing import Any

import numpy as np

from ort_lite._base.element_types import DType
from ort_lite._compiler.program.steps import identity_of
from ort_lite._compiler.routines.control import Cell
from ort_lite._compiler.vectors.vector import Vector, constant, fma, shuffle, where


def identity(function: np.ufunc, dtype: DType, count: int) -> Vector:
    return constant(identity_of(function, dtype), dtype, count)


class Accumulator:
    """With ``compensates``, it is a compensated sum: it also adds up each addition's rounding error."""

    def __init__(self, function: np.ufunc, dtype: DType, count: int, compensates: bool = False) -> None:
        self._function, self._total = function, Cell(identity(function, dtype, count))
        self._compensation = Cell(constant(0, dtype, count)) if compensates else None

    def add(self, term: Vector) -> None:
        before = self._total.get()
        after = self._function(term, before)
        if self._compensation:
            taken = after - before
            self._compensation.set(self._compensation.get() + ((before - (after - taken)) + (term - taken)))
        self._total.set(after)

    def add_product(self, left: Vector, right: Vector) -> None:
        self._total.set(fma(left, right, self._total.get()))

    def get(self) -> Vector:
        total = self._total.get()
        if not self._compensation:
            return total
        compensation = self._compensation.get()
        return where(compensation == compensation, total + compensation, total)  # beside an infinity, the error is NaN


def prefix_scan(function: Any, vector: Vector) -> Vector:
    """Each lane combined with all those before it."""
    count, distance = vector.lanes, 1
    nothing = identity(function, vector.dtype, count)
    while distance < count:
        earlier = shuffle(nothing, vector, range(count - distance, 2 * count - distance))
        vector, distance = function(earlier, vector), 2 * distance
    return vector
