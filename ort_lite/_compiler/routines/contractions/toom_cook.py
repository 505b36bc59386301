"""The Toom-Cook transforms of one axis, which Winograd's algorithm is made of.

A convolution is the transpose of a product of polynomials, and that takes only one multiplication at each of enough
points. F(2, 3) gets 2 outputs of 3 taps from 4 points, where the direct way multiplies 6 times:

>>> scheme = Scheme(outputs=2, taps=3)
>>> x, w = np.array([1, 2, 3, 4]), np.array([1, 10, 100])
>>> scheme.of_products @ ((scheme.of_weights @ w) * (scheme.of_inputs @ x))
array([321., 432.])
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ort_lite._compiler.vectors.vector import Vector, fma

Matrix = NDArray[np.float64]

# For each count of points, those that are taken with both signs. Infinity joins them, and for an even count 0.
# A search over simple fractions found that these have about the least ``error_growth``.
_POINTS: dict[int, tuple[float, ...]] = {
    2: (),
    3: (1,),
    4: (1,),
    5: (2 / 5, 5 / 4),
    6: (2 / 3, 3 / 2),
    7: (3 / 8, 7 / 8, 8 / 5),
    8: (1 / 2, 1, 2),
    9: (1 / 4, 3 / 4, 1, 5 / 2),
    10: (1 / 2, 3 / 4, 4 / 3, 2),
    11: (1 / 4, 1 / 2, 1, 4 / 3, 5 / 2),
}
MOST_POINTS = max(_POINTS)


class Scheme(NamedTuple):
    """F(outputs, taps). With a stride, each phase of the input has points of its own.

    A long kernel is cut into ``parts`` of as many taps as a tile has outputs. Part ``j`` of a tile then reads the
    inputs of the tile ``j`` further on, so they are transformed only once.
    """

    outputs: int
    taps: int
    parts: int = 1
    stride: int = 1

    @property
    def inputs(self) -> int:
        return (self.outputs - 1) * self.stride + self.taps

    @property
    def points(self) -> int:
        return len(self.of_inputs)

    @property
    def of_inputs(self) -> Matrix:
        return _matrices(self)[0]

    @property
    def of_weights(self) -> Matrix:
        return _matrices(self)[1]

    @property
    def of_products(self) -> Matrix:
        return _matrices(self)[2]

    @property
    def error_growth(self) -> float:
        """How many times the products' rounding errors grow in the worst output, for uncorrelated values."""
        return _error_growth(self)


@functools.cache
def _error_growth(scheme: Scheme) -> float:
    of_inputs, of_weights, of_products = map(np.square, _matrices(scheme))
    return math.sqrt((of_products @ (of_inputs.sum(1) * of_weights.sum(1))).max() / scheme.taps)


@functools.cache
def _matrices(scheme: Scheme) -> tuple[Matrix, Matrix, Matrix]:
    phases = []
    for phase in range(min(scheme.stride, scheme.taps)):
        inputs, taps = (np.eye(size)[phase :: scheme.stride] for size in (scheme.inputs, scheme.taps))
        of_inputs, of_weights, of_products = _without_stride(scheme.outputs, len(taps))
        phases.append((of_inputs @ inputs[: len(of_inputs)], of_weights @ taps, of_products.T))
    of_inputs, of_weights, of_products = map(np.concatenate, zip(*phases, strict=True))
    return of_inputs, of_weights, of_products.T


def _without_stride(outputs: int, taps: int) -> tuple[Matrix, Matrix, Matrix]:
    if taps == 1:
        return np.eye(outputs), np.ones((outputs, 1)), np.eye(outputs)
    count = outputs + taps - 1
    finite = [0.0] * (1 - count % 2) + [sign * point for point in _POINTS[count] for sign in (1, -1)]

    def evaluation(terms: int) -> Matrix:
        return np.vstack([np.vander(finite, terms, increasing=True), np.eye(terms)[-1]])

    # Rounding the coefficients makes 0, 1 and the pairs of equal size exact. The weights take all the scales.
    others = [finite[:at] + finite[at + 1 :] for at in range(count - 1)]
    monic = [np.polynomial.polynomial.polyfromroots(roots) for roots in (*others, finite)]
    of_inputs = np.array([np.pad(row, (0, count - len(row))) for row in monic]).round(12)
    scales = [math.prod(point - root for root in roots) for point, roots in zip(finite, others, strict=True)]
    return of_inputs, evaluation(taps) / np.array([*scales, 1])[:, None], evaluation(outputs).T


def transformed(matrix: Matrix, values: Sequence[Vector]) -> list[Vector]:
    """``matrix @ values``. The rows or columns of two opposite points share a sum and a difference."""
    matrix, terms = matrix.astype(np.float32), list(values)
    for one, other in _opposites(matrix.T):
        terms[one], terms[other] = terms[one] + terms[other], terms[one] - terms[other]
        matrix[:, one], matrix[:, other] = _halves(matrix[:, one], matrix[:, other])
    pairs = _opposites(matrix)
    for one, other in pairs:
        matrix[one], matrix[other] = _halves(matrix[one], matrix[other])
    results = [_weighted_sum(row.tolist(), terms) for row in matrix]
    for one, other in pairs:
        results[one], results[other] = results[one] + results[other], results[one] - results[other]
    return results


def _opposites(rows: Matrix) -> list[tuple[int, int]]:
    """The neighbours that differ only in signs, where sharing saves work."""
    alike = (abs(rows[:-1]) == abs(rows[1:])).all(1) & (np.count_nonzero(rows[1:], axis=1) > 2)
    return [(at, at + 1) for at in np.flatnonzero(alike).tolist()]


def _halves(one: Matrix, other: Matrix) -> tuple[Matrix, Matrix]:
    return (one + other) / 2, (one - other) / 2


def _weighted_sum(factors: list[float], terms: Sequence[Vector]) -> Vector:
    used = [(factor, term) for factor, term in zip(factors, terms, strict=True) if factor]
    (factor, total), *others = sorted(used, key=lambda pair: pair[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, term in others:
        total = total + term if factor == 1 else total - term if factor == -1 else fma(term, factor, total)
    return total
