"""Vector exp, log, tanh, sin, cos and erf, over their whole range.

No coefficient is tabulated: each polynomial is derived from its series when it compiles (see
``floats.series``). docs/performance.md gives each function's worst error, and where it occurs.
"""

import math
from typing import Any

import numpy as np

from ort_lite._compiler.maths import floats
from ort_lite._compiler.maths.floats import LN2, LOG2_E
from ort_lite._compiler.vectors import (
    lanes,
    trace,
)
from ort_lite._compiler.vectors.vector import FLOAT32, Vector, convert, floating, fma, implements, larger, where

ATANH_SQUARE_LIMIT = ((math.sqrt(2) - 1) / (math.sqrt(2) + 1)) ** 2
_PI_TAIL = 1.2246467991473532e-16  # pi - math.pi
_PI_SECOND_TAIL = -2.9947698097183397e-33


def expm1_near_zero(x: Vector) -> Vector:
    """For ``|x| <= ln(2) / 2``."""
    return fma(x * x, floats.series(x, lambda k: 1 / math.factorial(k + 2), -LN2 / 2, LN2 / 2, (4, 11)), x)


def _reduce_exp(x: Vector) -> tuple[Vector, Vector]:
    """``exp(x) = (1 + excess) * 2**exponent``."""
    whole, exponent = floats.nearest_whole(x, LOG2_E)
    high, low = floats.ln2_parts(x)
    return expm1_near_zero(fma(whole, -low, fma(whole, -high, x))), exponent


@implements(np.exp)
def _exp(operand: Any) -> Vector:
    (x,) = floating(operand)
    limit = 1.3 * LN2 * floats.exponent_bias(x)
    excess, exponent = _reduce_exp(floats.clamp(x, -limit, limit))
    return floats.scaled(excess + 1, exponent)


@trace.inline
def add_exp(total: Any, x: Any, level: Any = 0) -> Vector:
    """``total + exp(x) / 2**level``, for sums of probabilities: a term must be under 2**100, or NaN.

    ``level`` is a whole number under 2**14 in size. A ``total`` with fewer lanes takes ``x`` a part at a time, and
    so leaves registers free. This is faster than ``np.exp``. Terms near the smallest normal number may become 0,
    and in float32 the relative error of a term is under ``3e-7 + 1.4e-8 * |x|``.
    """
    level = convert(level, x.dtype, x.lanes)
    x = larger((level - floats.exponent_bias(x)) * LN2, x)
    if x.dtype != FLOAT32 or not trace.current().unit.target.has_fma:
        excess, exponent = _reduce_exp(x)
        return _add_products(total, excess + 1, floats.power_of_two(exponent - level.astype(exponent.dtype), x))
    rounder = (1.5 * 2**23 + 127) - level  # the low bits of a sum with it are the exponent, already biased
    shifted = fma(x, LOG2_E, rounder)
    fraction = fma(x, LOG2_E, rounder - shifted)
    return _add_products(total, exp2_near_zero(fraction, 4), (floats.bits_of(shifted) << 23).view(FLOAT32))


def _add_products(total: Any, left: Vector, right: Vector) -> Vector:
    step = getattr(total, "lanes", 0)
    if not 0 < step < left.lanes:
        return fma(left, right, total)
    if left.lanes % step:
        raise TypeError(f"add_exp cannot add {left.lanes} lanes onto {step}, which does not divide them")
    for start in range(0, left.lanes, step):
        total = fma(lanes.take(left, start, start + step), lanes.take(right, start, start + step), total)
    return total


def exp2_near_zero(x: Vector, degree: int) -> Vector:
    """For ``|x| <= 1 / 2``, to float32's accuracy. It is exactly 1 at 0."""
    slope = floats.series(x, lambda k: LN2 ** (k + 1) / math.factorial(k + 1), -0.5, 0.5, (degree, 7))
    return fma(slope, x, 1)


@implements(np.expm1)
def _expm1(operand: Any) -> Vector:
    (x,) = floating(operand)
    excess, exponent = _reduce_exp(floats.clamp(x, -50, LN2 * (floats.exponent_bias(x) + 1.25)))
    half_scale = floats.power_of_two(exponent - 1, x)  # the whole scale would overflow early
    return where(abs(x) < 2.0**-60, x, fma(half_scale, excess, half_scale - 0.5) * 2)


@implements(np.tanh)
def _tanh(operand: Any) -> Vector:
    (x,) = floating(operand)
    excess, exponent = _reduce_exp(floats.clamp(abs(x) * 2, 0, 40))
    scale = floats.power_of_two(exponent, x)
    grown = fma(scale, excess, scale - 1)
    return np.copysign(grown / (grown + 2), x)


def _log_of_normal(x: Vector, extra_exponent: Any = 0) -> Vector:
    """With ``s = f / (2 + f)``, ``log(1 + f) = 2 atanh(s)``, whose first term ``2s`` is ``f - s f``."""
    mantissa, exponent = floats.split(x)
    whole, f = (exponent + extra_exponent).astype(x.dtype), mantissa - 1
    s = f / (mantissa + 1)
    rest = floats.series(s * s, lambda k: 2 / (2 * k + 3), 0, ATANH_SQUARE_LIMIT, (2, 9))
    high, low = floats.ln2_parts(x)
    return fma(whole, high, fma(s, fma(s * s, rest, -f), whole * low) + f)


@implements(np.log)
def _log(operand: Any) -> Vector:
    (x,) = floating(operand)

    def anywhere() -> Vector:
        is_tiny = x < float(np.finfo(x.dtype).tiny)
        finite = _log_of_normal(where(is_tiny, x * 2.0**64, x), is_tiny.astype(np.int32) * -64)
        return where(x < math.inf, where(x > 0, finite, where(x == 0, -x.dtype.type(math.inf), math.nan)), x)

    return lanes.rarely(floats.not_positive_normal(x), anywhere, _log_of_normal(x))


@implements(np.log1p)
def _log1p(operand: Any) -> Vector:
    (x,) = floating(operand)
    rounded = x + 1
    usual = np.copysign(_log_of_normal(rounded) + (x - (rounded - 1)) / rounded, x)
    at_edge = floats.not_positive_normal(rounded)
    edges = where(x < 0, where(x == -1, -x.dtype.type(math.inf), math.nan), x)
    return lanes.rarely(at_edge, lambda: where(at_edge, edges, usual), usual)


def _less_multiple_of_pi(x: Vector, multiple: Vector) -> Vector:
    """Exact enough near every zero, since a fused step rounds only what is left."""
    if x.dtype != FLOAT32:
        parts = [math.pi, _PI_TAIL, _PI_SECOND_TAIL]
    else:
        high = float(np.float32(math.pi))
        middle = float(np.float32(math.pi - high))
        parts = [high, middle, math.pi - high - middle + _PI_TAIL]
    wide = x.dtype if trace.current().unit.target.has_fma else np.dtype(np.float64)
    rest = x.astype(wide)
    for part in parts:
        rest = fma(multiple.astype(wide), -part, rest)
    return rest.astype(x.dtype)


def _sine(operand: Any, name: str) -> Vector:
    (x,) = floating(operand)
    if x.dtype != FLOAT32 and not trace.current().unit.target.has_fma:
        return lanes.through_libm(name, x)
    size = abs(x)
    if name == "sin":
        multiple, turns = floats.nearest_whole(size, 1 / math.pi)
        sign = floats.bits_of(x) ^ floats.bits_of(size)
    else:
        whole, turns = floats.nearest_whole(size + math.pi / 2, 1 / math.pi)
        multiple, sign = whole - 0.5, 0
    angle = _less_multiple_of_pi(size, multiple)
    square = angle * angle
    rest = floats.series(square, lambda k: (-1) ** (k + 1) / math.factorial(2 * k + 3), 0, 2.6, (4, 10))
    value = floats.bits_of(fma(square * angle, rest, angle))
    usual = (value ^ sign ^ (turns << (8 * x.dtype.itemsize - 1))).view(x.dtype)
    is_huge = size > 2.0**17
    return lanes.rarely(is_huge, lambda: where(is_huge, lanes.through_libm(name, x), usual), usual)


implements(np.sin)(lambda x: _sine(x, "sin"))
implements(np.cos)(lambda x: _sine(x, "cos"))


@trace.inline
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
    if x.dtype != FLOAT32:
        return lanes.through_libm("erf", x)

    def term(k: int) -> float:
        return 2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) - (k == 0)

    near = fma(x, floats.series(x * x, term, 0, 1, (6, 0)), x)
    log_of_tail = floats.fit(np.vectorize(lambda past_one: math.log(math.erfc(past_one + 1))), 0, 3, 8)
    far = 1 - add_exp(0, floats.horner(floats.clamp(abs(x), 1, 4) - 1, log_of_tail))
    return where(abs(x) < 1, near, np.copysign(far, x))
