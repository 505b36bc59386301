"""The functions that numpy lacks: erf, erfc and expit."""

import functools
import math
from decimal import Decimal
from typing import Any, cast

import numpy as np

from ort_lite._compiler.maths import floats
from ort_lite._compiler.maths.exponentials import add_exp, exp2_near_zero
from ort_lite._compiler.maths.polynomials import PRECISE, fit, horner, series
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.vector import FLOAT32, Vector, floating, fma, where

_CENTRE = 4  # of the map ``t = (x - centre) / (x + centre)``, under which the tail of erfc is nearly flat


def _overridable(function: trace.Function) -> trace.Function:
    """As numpy's own functions do, it lets an array of another kind take the call. A traced body has such arrays."""

    @functools.wraps(function)
    def dispatch(x: Any) -> Any:
        if isinstance(x, Vector | np.ndarray) or not hasattr(x, "__array_function__"):
            return function(x)
        return x.__array_function__(dispatch, (type(x),), (x,), {})

    return cast(trace.Function, dispatch)


@trace.inline
@_overridable
def expit(operand: Any) -> Vector:
    """``1 / (1 + exp(-x))``, in a form that cannot overflow."""
    (x,) = floating(operand)
    small = np.exp(-abs(x))
    return where(x < 0, small, 1) / (1 + small)


@trace.inline
@_overridable
def erf(x: Any) -> Any:
    """The error function, which numpy lacks: of an array, or in compiled code.

    >>> erf(np.array([0.0, 1.0], np.float32)).tolist()
    [0.0, 0.8427007794380188]
    """
    if not isinstance(x, Vector):
        array = np.asarray(x)
        exact = np.fromiter(map(math.erf, array.ravel().tolist()), np.float64, array.size).reshape(array.shape)
        return (
            exact.item() if type(x) in (int, float) else exact.astype(array.dtype if array.dtype.kind == "f" else float)
        )
    (x,) = floating(x)
    if x.dtype == FLOAT32:  # its few bits allow a shorter way
        far = 1 - add_exp(0, horner(floats.clamp(abs(x), 1, 4) - 1, fit(_log_erfc_past_one, 0, 3, 8)))
    else:
        far = 1 - _erfc_tail(abs(x), 6)
    return where(abs(x) < 1, _erf_near_zero(x), floats.copysign(far, x))


@trace.inline
@_overridable
def erfc(operand: Any) -> Vector:
    """``1 - erf(x)``, accurate where it is tiny too."""
    (x,) = floating(operand)
    tail = _erfc_tail(abs(x), 14 if x.dtype == FLOAT32 else 38)  # past which ``exp`` is 0 at no cost
    return where(abs(x) < 0.5, 1 - _erf_near_zero(x), where(x < 0, 2 - tail, tail))


def one_plus_erf(x: Vector) -> Vector:
    """Of float32, within 1.5 ULP of 1.

    ``log2(erfc(x)) / x`` is nearly a line. Its error counts in proportion to ``erfc``, so it is fitted where that is
    large, and stays good enough up to 4, from where ``erf`` rounds to 1.
    """
    size = floats.clamp(abs(x), 0, 4)
    slope = horner(size, fit(_slope_of_log_erfc, 0.05, 2.2, 7))
    whole, exponent = floats.nearest_whole(size, slope)
    mantissa = exp2_near_zero(fma(size, slope, -whole), (5, 5))
    return 1 + floats.copysign(fma(-mantissa, floats.power_of_two(exponent, x), 1), x)


def _slope_of_log_erfc(x: Decimal) -> Decimal:
    return Decimal.from_float(math.log2(math.erfc(float(x))) / float(x))


def _erf_term(k: int) -> float:
    """Of ``erf(x) / x - 1``, in powers of ``x**2``."""
    if k == 0:
        return float(PRECISE.subtract(PRECISE.divide(2, PRECISE.sqrt(floats.PI)), 1))
    return 2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1))


def _erf_near_zero(x: Vector) -> Vector:
    return fma(x, series(x * x, _erf_term, 0, 1, (6, 12)), x)


def _log_erfc_past_one(excess: Decimal) -> Decimal:
    return Decimal.from_float(math.log(math.erfc(float(excess) + 1)))


def _flattened_erfc(t: Decimal) -> Decimal:
    """``erfc(x) * exp(x**2) * (2 x + 1) - 1``, by Laplace's continued fraction."""
    x = _CENTRE * (1 + t) / (1 - t)
    fraction = x
    for depth in range(20 + int(300 / x**2), 0, -1):
        fraction = x + depth / (2 * fraction)
    return (2 * x + 1) / (fraction * floats.PI.sqrt()) - 1


def _erfc_tail(size: Vector, limit: float) -> Vector:
    """``erfc(size)`` from 1/2 up to the limit, and level beyond."""
    x = floats.clamp(size, 0.5, limit)
    low, high = ((end - _CENTRE) / (end + _CENTRE) for end in (0.5, limit))
    degree = 9 if x.dtype == FLOAT32 else 17 if limit <= 6 else 21
    flattened = horner((x - _CENTRE) / (x + _CENTRE), fit(_flattened_erfc, low, high, degree))
    # exp would magnify the rounding error of the square, so that is found from the halves of x, and made up for.
    top = (floats.bits_of(x) & -(2 ** (floats.mantissa_bits(x) // 2 + 1))).view(x.dtype)
    square, bottom = x * x, x - top
    square_error = fma(bottom, bottom, fma(top + top, bottom, fma(top, top, -square)))
    gaussian = np.exp(-square)
    return fma(gaussian, fma(-square_error, flattened + 1, flattened), gaussian) / fma(x, 2, 1)
