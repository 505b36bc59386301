"""The circular functions and their inverses."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ort_lite._compiler.maths import floats
from ort_lite._compiler.maths.polynomials import PRECISE, odd_series
from ort_lite._compiler.vectors import lanes
from ort_lite._compiler.vectors.vector import FLOAT32, FLOAT64, Vector, floating, fma, implements, where


def _sin_term(k: int) -> float:
    return (-1) ** (k + 1) / math.factorial(2 * k + 3)


@functools.cache
def _tan_term(k: int) -> float:
    """From ``tan' = 1 + tan**2``. Term -1 is that of ``x`` itself."""
    return 1 if k < 0 else sum(_tan_term(i) * _tan_term(k - 2 - i) for i in range(-1, k)) / (2 * k + 3)


def _arctan_term(k: int) -> float:
    return (-1) ** (k + 1) / (2 * k + 3)


def _arcsin_term(k: int) -> float:
    return math.comb(2 * k + 2, k + 1) / (4 ** (k + 1) * (2 * k + 3))


def _less_multiple_of_pi(x: Vector, multiple: Vector) -> Vector:
    """Exact enough near every zero, since a fused step rounds only what is left."""
    if x.dtype != FLOAT32:
        parts = [math.pi, *floats.PI_TAILS]
    else:
        high = float(np.float32(math.pi))
        middle = float(np.float32(math.pi - high))
        parts = [high, middle, math.pi - high - middle + floats.PI_TAILS[0]]
    wide = x.dtype if floats.has_fma() else FLOAT64
    rest = x.astype(wide)
    for part in parts:
        rest = fma(multiple.astype(wide), -part, rest)
    return rest.astype(x.dtype)


def _sine_past(size: Vector, multiple: Vector, turns: Vector) -> Vector:
    """``sin(size - multiple * pi)``, negated where ``turns`` is odd."""
    angle = _less_multiple_of_pi(size, multiple)
    value = odd_series(angle, _sin_term, math.sqrt(2.6), (4, 8))
    # Within an ULP of the peak, the polynomial's rounding could miss 1, or pass it.
    is_peak = abs(fma(angle, angle, -(math.pi**2) / 4)) < math.pi * math.sqrt(np.finfo(size.dtype).eps)
    value = where(is_peak, floats.copysign(1, angle), value)
    return (floats.bits_of(value) ^ (turns << (8 * size.dtype.itemsize - 1))).view(size.dtype)


def _negated_like(value: Vector, x: Vector) -> Vector:
    """``-value`` where ``x`` has its sign bit set."""
    return (floats.bits_of(value) ^ floats.bits_of(x) ^ floats.bits_of(abs(x))).view(x.dtype)


def _sin(x: Vector) -> Vector:
    return _negated_like(_sine_past(abs(x), *floats.nearest_whole(abs(x), 1 / math.pi)), x)


def _cos(x: Vector) -> Vector:
    whole, turns = floats.nearest_whole(abs(x) + math.pi / 2, 1 / math.pi)
    return _sine_past(abs(x), whole - 0.5, turns)


def _tan(x: Vector) -> Vector:
    whole, quarters = floats.nearest_whole(abs(x), 2 / math.pi)
    value = odd_series(_less_multiple_of_pi(abs(x), whole * 0.5), _tan_term, 0.8, (6, 14))
    return _negated_like(where(quarters & 1, -1 / value, value), x)


def _periodic(name: str, of_moderate: Callable[[Vector], Vector], operand: Any) -> Vector:
    """Huge angles need more bits of pi than three floats hold, so they go to the C library."""
    (x,) = floating(operand)
    if x.dtype != FLOAT32 and not floats.has_fma():
        return lanes.through_libm(name, x)
    usual, is_huge = of_moderate(x), abs(x) > 2.0**17
    return lanes.rarely(is_huge, lambda: where(is_huge, lanes.through_libm(name, x), usual), usual)


implements(np.sin)(functools.partial(_periodic, "sin", _sin))
implements(np.cos)(functools.partial(_periodic, "cos", _cos))
implements(np.tan)(functools.partial(_periodic, "tan", _tan))


def _plus_eighths(angle: Vector, eighths: Any) -> Vector:
    """``angle`` plus so many eighths of a turn."""
    high, low = floats.high_and_low(PRECISE.divide(floats.PI, 4), angle)
    return fma(eighths, high, fma(eighths, low, angle))


@implements(np.arctan2)
def _arctan2(left: Any, right: Any) -> Vector:
    """The angle from the nearest axis or diagonal is small, and is then mirrored into place."""
    y, x = floating(left, right)
    is_steep, is_leftward = abs(y) > abs(x), np.signbit(x)
    small, large = where(is_steep, abs(x), abs(y)), where(is_steep, abs(y), abs(x))
    is_diagonal = (small + small > large) | (small == math.inf)
    scale = where(large > 1, x.dtype.type(0.5), 1)  # so that the sum below cannot overflow
    rise = where(is_diagonal, (small - large) * scale, small)
    run = where(is_diagonal, fma(small, scale, large * scale), large)
    slope = where(small == large, 0, rise / run)  # two zeros or two infinities would give NaN
    angle, eighths = odd_series(slope, _arctan_term, 0.5, (5, 12)), is_diagonal.astype(x.dtype)
    eighths = where(is_steep, 2 - eighths, eighths)
    eighths = where(is_leftward, 4 - eighths, eighths)
    return floats.copysign(_plus_eighths(where(is_steep ^ is_leftward, -angle, angle), eighths), y)


implements(np.arctan)(lambda x: _arctan2(floating(x)[0], 1))


def _arcsine_parts(x: Vector) -> tuple[Vector, Vector]:
    """Whether ``|x| > 1 / 2``; and there ``arccos(|x|)``, from the sine of its half, or else ``arcsin(x)``."""
    is_far = abs(x) > 0.5
    angle = odd_series(where(is_far, np.sqrt(fma(abs(x), -0.5, 0.5)), x), _arcsin_term, 0.5, (5, 12))
    return is_far, where(is_far, angle + angle, angle)


@implements(np.arcsin)
def _arcsin(operand: Any) -> Vector:
    (x,) = floating(operand)
    is_far, angle = _arcsine_parts(x)
    return floats.copysign(where(is_far, _plus_eighths(-angle, x.dtype.type(2)), angle), x)


@implements(np.arccos)
def _arccos(operand: Any) -> Vector:
    (x,) = floating(operand)
    is_far, angle = _arcsine_parts(x)
    return where(x > 0.5, angle, _plus_eighths(-angle, where(is_far, x.dtype.type(4), 2)))


@implements(np.deg2rad, np.radians)
def _radians(operand: Any) -> Vector:
    (x,) = floating(operand)
    return x * (x.dtype.type(math.pi) / 180)  # the factor is rounded as numpy's is


@implements(np.rad2deg, np.degrees)
def _degrees(operand: Any) -> Vector:
    (x,) = floating(operand)
    return x * (180 / x.dtype.type(math.pi))
