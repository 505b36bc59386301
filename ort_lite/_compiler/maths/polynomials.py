"""Polynomials that stand in for functions. No coefficient is tabulated: each is derived when it compiles."""

import decimal
import functools
import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

from ort_lite._compiler.vectors.lanes import scheduling_barrier
from ort_lite._compiler.vectors.vector import FLOAT32, Vector, convert, fma

PRECISE = decimal.Context(prec=40)
_TERMS = 40  # enough for a series whose terms shrink by a factor of three or more


def horner(x: Vector, coefficients: Sequence[Any]) -> Vector:
    """Coefficients from the constant term up."""
    partial = convert(coefficients[-1], x.dtype, x.lanes)
    for coefficient in coefficients[-2::-1]:
        partial = scheduling_barrier(fma(partial, x, coefficient))
    return partial


@functools.cache
def fit(function: Callable[[Decimal], Decimal], low: float, high: float, degree: int) -> tuple[float, ...]:
    """The polynomial through a function's values at Chebyshev's points, which is close to the best one."""
    angles = [math.pi * (k + 0.5) / (degree + 1) for k in range(degree + 1)]
    points = [Decimal.from_float((low + high + (high - low) * math.cos(angle)) / 2) for angle in angles]
    with decimal.localcontext(PRECISE):
        differences = [function(point) for point in points]  # Newton's divided differences, made in place
        for order in range(1, degree + 1):
            for k in range(degree, order - 1, -1):
                differences[k] = (differences[k] - differences[k - 1]) / (points[k] - points[k - order])
        coefficients: list[Decimal] = []
        for point, difference in zip(reversed(points), reversed(differences), strict=True):
            times_x, padded = [difference, *coefficients], [*coefficients, Decimal(0)]
            coefficients = [raised - point * same for raised, same in zip(times_x, padded, strict=True)]
    return tuple(map(float, coefficients))


@functools.cache
def fit_series(term: Callable[[int], float], low: float, high: float, degree: int) -> tuple[float, ...]:
    """``term(k)`` is the coefficient of ``x**k``. It is the key of the cache, so it should not be a new lambda."""
    terms = [Decimal.from_float(term(power)) for power in reversed(range(_TERMS))]
    return fit(lambda x: functools.reduce(lambda partial, lower: partial * x + lower, terms), low, high, degree)


def series(x: Vector, term: Callable[[int], float], low: float, high: float, degrees: tuple[int, int]) -> Vector:
    """A power series on an interval, fitted with the first degree in float32 and the second in float64."""
    return horner(x, fit_series(term, low, high, degrees[0] if x.dtype == FLOAT32 else degrees[1]))


def odd_series(x: Vector, term: Callable[[int], float], limit: float, degrees: tuple[int, int]) -> Vector:
    """``x + term(0) x**3 + term(1) x**5 + ...`` for ``|x| <= limit``. It may lose the sign of a zero."""
    square = x * x
    return fma(square * x, series(square, term, 0, limit**2, degrees), x)
