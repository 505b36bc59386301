"""log, and the functions that are made of it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ort_lite._compiler.maths import floats
from ort_lite._compiler.maths.floats import LN2
from ort_lite._compiler.maths.polynomials import PRECISE, series
from ort_lite._compiler.vectors import lanes
from ort_lite._compiler.vectors.vector import Vector, floating, fma, implements, larger, where

ATANH_SQUARE_LIMIT = ((math.sqrt(2) - 1) / (math.sqrt(2) + 1)) ** 2


def _atanh_term(k: int) -> float:
    return 2 / (2 * k + 3)


def _parts(x: Vector, extra_exponent: Any) -> tuple[Vector, Vector, Vector, Vector]:
    """``whole, f, s, slope``, such that ``log(x) = whole * ln(2) + f + s * slope``. ``x`` is positive and normal.

    With ``s = f / (2 + f)``, ``log(1 + f) = 2 atanh(s)``, whose first term ``2s`` is ``f - s f``.
    """
    mantissa, exponent = floats.split(x)
    f = mantissa - 1
    s = f / (mantissa + 1)
    slope = fma(s * s, series(s * s, _atanh_term, 0, ATANH_SQUARE_LIMIT, (2, 7)), -f)
    return (exponent + extra_exponent).astype(x.dtype), f, s, slope


def _log_of_normal(x: Vector, extra_exponent: Any = 0) -> Vector:
    whole, f, s, slope = _parts(x, extra_exponent)
    high, low = floats.ln2_parts(x)
    return fma(whole, high, fma(s, slope, whole * low) + f)


def _log_in_base(base: int, x: Vector, extra_exponent: Any = 0) -> Vector:
    """The small terms are added first, so that a whole power of the base gives a whole number."""
    whole, f, s, slope = _parts(x, extra_exponent)
    e_high, e_low = floats.high_and_low(PRECISE.divide(1, PRECISE.ln(base)), x)
    small = fma(s * slope, e_high, f * e_low)
    if base == 2:
        return whole + fma(f, e_high, small)
    log_of_two = PRECISE.divide(PRECISE.ln(2), PRECISE.ln(base))
    two_high = round(float(log_of_two) * 2**16) / 2**16  # so short that a whole multiple is exact
    two_low = float(PRECISE.subtract(log_of_two, PRECISE.create_decimal_from_float(two_high)))
    return fma(whole, two_high, fma(f, e_high, fma(whole, two_low, small)))


def _of_any_number(of_normal: Callable[..., Vector], operand: Any) -> Vector:
    (x,) = floating(operand)

    def anywhere() -> Vector:
        is_tiny = x < float(np.finfo(x.dtype).tiny)
        finite = of_normal(where(is_tiny, x * 2.0**64, x), is_tiny.astype(np.int32) * -64)
        return where(x < math.inf, where(x > 0, finite, where(x == 0, -x.dtype.type(math.inf), math.nan)), x)

    return lanes.rarely(floats.not_positive_normal(x), anywhere, of_normal(x))


implements(np.log)(functools.partial(_of_any_number, _log_of_normal))
implements(np.log2)(functools.partial(_of_any_number, functools.partial(_log_in_base, 2)))
implements(np.log10)(functools.partial(_of_any_number, functools.partial(_log_in_base, 10)))


def _log1p_of_finite(x: Vector) -> Vector:
    """For ``x > -1``, or NaN. The second term makes up for the rounding of ``x + 1``."""
    rounded = x + 1
    return _log_of_normal(rounded) + (x - (rounded - 1)) / rounded


@implements(np.log1p)
def _log1p(operand: Any) -> Vector:
    (x,) = floating(operand)
    usual = floats.copysign(_log1p_of_finite(x), x)
    at_edge = floats.not_positive_normal(x + 1)
    edges = where(x < 0, where(x == -1, -x.dtype.type(math.inf), math.nan), x)
    return lanes.rarely(at_edge, lambda: where(at_edge, edges, usual), usual)


@implements(np.logaddexp)
def _logaddexp(left: Any, right: Any) -> Vector:
    x, y = floating(left, right)
    distance = where(x == y, 0, abs(x - y))  # of equal infinities too
    return larger(x, y) + _log1p_of_finite(np.exp(-distance))


def _log1p_or_log_of_double(argument: Vector, size: Vector) -> Vector:
    """``log1p(argument)``, where ``argument`` nears ``2 * size`` as that grows, and would overflow on the way."""
    is_huge = size > 2.0 ** floats.mantissa_bits(size)
    logarithm = _log1p(where(is_huge, size, argument))
    return where(is_huge, logarithm + LN2, logarithm)


@implements(np.arcsinh)
def _arcsinh(operand: Any) -> Vector:
    (x,) = floating(operand)
    size = abs(x)
    return floats.copysign(_log1p_or_log_of_double(fma(size, size / (1 + np.sqrt(fma(x, x, 1))), size), size), x)


@implements(np.arccosh)
def _arccosh(operand: Any) -> Vector:
    (x,) = floating(operand)
    excess = where(x < 1, math.nan, x - 1)
    return _log1p_or_log_of_double(excess + np.sqrt(fma(excess, excess, 2 * excess)), x)


@implements(np.arctanh)
def _arctanh(operand: Any) -> Vector:
    (x,) = floating(operand)
    size = abs(x)
    ratio = size / (1 - size)
    ratio = where(size < 0.5, fma(size, ratio, size), ratio)  # the same, with its rounding errors scaled down
    return floats.copysign(0.5 * _log1p(2 * ratio), x)
