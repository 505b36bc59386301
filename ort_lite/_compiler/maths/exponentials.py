"""exp, and the functions that are made of it."""

import math
from typing import Any

import numpy as np

from ort_lite._compiler.maths import floats
from ort_lite._compiler.maths.floats import LN2, LOG2_E
from ort_lite._compiler.maths.polynomials import fit_series, horner, odd_series, series
from ort_lite._compiler.vectors import lanes, trace
from ort_lite._compiler.vectors.vector import FLOAT32, Vector, convert, floating, fma, implements, larger, where


def _exp_term(k: int) -> float:
    return 1 / math.factorial(k + 2)


def _exp2_term(k: int) -> float:
    return LN2 ** (k + 1) / math.factorial(k + 1)


def _sinh_term(k: int) -> float:
    return 1 / math.factorial(2 * k + 3)


def _curvature(x: Vector) -> Vector:
    """``(exp(x) - 1 - x) / x**2``, for ``|x| <= ln(2) / 2``."""
    return series(x, _exp_term, -LN2 / 2, LN2 / 2, (4, 10))


def expm1_near_zero(x: Vector) -> Vector:
    """For ``|x| <= ln(2) / 2``."""
    return fma(x * x, _curvature(x), x)


def exp2_near_zero(x: Vector, degrees: tuple[int, int]) -> Vector:
    """For ``|x| <= 1 / 2``. It is exactly 1 at 0."""
    return fma(series(x, _exp2_term, -0.5, 0.5, degrees), x, 1)


def _reduce(x: Vector) -> tuple[Vector, Vector, Vector]:
    """``x = rest + whole * ln(2)``: the rest, and ``whole`` as a float and as an integer."""
    whole, exponent = floats.nearest_whole(x, LOG2_E)
    high, low = floats.ln2_parts(x)
    return fma(whole, -low, fma(whole, -high, x)), whole, exponent


def _exp_parts(x: Vector) -> tuple[Vector, Vector]:
    """``exp(x) = mantissa * 2**whole``, in the range of ``floats.scaled``."""
    limit = 2 * floats.exponent_bias(x) * LN2
    rest, whole, _ = _reduce(floats.clamp(x, -limit, limit))
    if floats.has_fma():
        return fma(fma(_curvature(rest), rest, 1), rest, 1), whole
    return expm1_near_zero(rest) + 1, whole


@implements(np.exp)
def _exp(operand: Any) -> Vector:
    return floats.scaled(*_exp_parts(*floating(operand)))


def one_plus_exp(x: Vector) -> Vector:
    """Of float32, with the bits of ``1 + np.exp(x)``. The power of two is halved, or it would overflow early."""
    rest, _, exponent = _reduce(floats.clamp(x, -80, 89))
    if not floats.has_fma():
        return (expm1_near_zero(rest) + 1) * 2 * floats.power_of_two(exponent - 1, x) + 1
    doubled = [2 * coefficient for coefficient in (1, 1, *fit_series(_exp_term, -LN2 / 2, LN2 / 2, 4))]
    return fma(horner(rest, doubled), floats.power_of_two(exponent - 1, x), 1)


@implements(np.exp2)
def _exp2(operand: Any) -> Vector:
    (x,) = floating(operand)
    x = floats.clamp(x, -2 * floats.exponent_bias(x), 2 * floats.exponent_bias(x))
    whole, _ = floats.nearest_whole(x, 1)
    return floats.scaled(exp2_near_zero(x - whole, (5, 11)), whole)


@implements(np.expm1)
def _expm1(operand: Any) -> Vector:
    (x,) = floating(operand)
    rest, _, exponent = _reduce(floats.clamp(x, -50, LN2 * (floats.exponent_bias(x) + 1.25)))
    half_scale = floats.power_of_two(exponent - 1, x)  # the whole scale would overflow early
    return where(abs(x) < 2.0**-60, x, fma(half_scale, expm1_near_zero(rest), half_scale - 0.5) * 2)


@implements(np.tanh)
def _tanh(operand: Any) -> Vector:
    (x,) = floating(operand)
    rest, _, exponent = _reduce(floats.clamp(abs(x) * 2, 0, 40))
    scale = floats.power_of_two(exponent, x)
    grown = fma(scale, expm1_near_zero(rest), scale - 1)
    return floats.copysign(grown / (grown + 2), x)


def _half_of_exp(size: Vector) -> Vector:
    """Finite a little beyond where ``exp`` itself overflows."""
    mantissa, whole = _exp_parts(size)
    return floats.scaled(mantissa, whole - 1)


@implements(np.cosh)
def _cosh(operand: Any) -> Vector:
    half = _half_of_exp(abs(*floating(operand)))
    return half + 0.25 / half


@implements(np.sinh)
def _sinh(operand: Any) -> Vector:
    (x,) = floating(operand)
    half = _half_of_exp(abs(x))
    return floats.copysign(where(abs(x) < 1, odd_series(x, _sinh_term, 1, (3, 6)), half - 0.25 / half), x)


@trace.inline
def add_exp(total: Any, x: Any, level: Any = 0) -> Vector:
    """``total + exp(x) / 2**level``, for sums of probabilities: a term must be under 2**100, or NaN.

    ``level`` is a whole number under 2**14 in size. A ``total`` with fewer lanes takes ``x`` a part at a time, and
    so leaves registers free. This is faster than ``np.exp``. Terms near the smallest normal number may become 0,
    and in float32 the relative error of a term is under ``3e-7 + 1.4e-8 * |x|``.
    """
    level = convert(level, x.dtype, x.lanes)
    x = larger((level - floats.exponent_bias(x)) * LN2, x)
    if x.dtype != FLOAT32 or not floats.has_fma():
        rest, _, exponent = _reduce(x)
        scale = floats.power_of_two(exponent - level.astype(exponent.dtype), x)
        return _add_products(total, expm1_near_zero(rest) + 1, scale)
    rounder = (1.5 * 2**23 + 127) - level  # the low bits of a sum with it are the exponent, already biased
    shifted = fma(x, LOG2_E, rounder)
    fraction = fma(x, LOG2_E, rounder - shifted)
    return _add_products(total, exp2_near_zero(fraction, (4, 4)), (floats.bits_of(shifted) << 23).view(FLOAT32))


def _add_products(total: Any, left: Vector, right: Vector) -> Vector:
    step = getattr(total, "lanes", 0)
    if not 0 < step < left.lanes:
        return fma(left, right, total)
    if left.lanes % step:
        raise TypeError(f"add_exp cannot add {left.lanes} lanes onto {step}, which does not divide them")
    for start in range(0, left.lanes, step):
        total = fma(lanes.take(left, start, start + step), lanes.take(right, start, start + step), total)
    return total
