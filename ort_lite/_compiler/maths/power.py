"""Powers and roots, with the special cases of C's."""

import math
from typing import Any

import numpy as np

from ort_lite._compiler.maths import floats
from ort_lite._compiler.maths.exponentials import exp2_near_zero, expm1_near_zero
from ort_lite._compiler.maths.floats import LOG2_E
from ort_lite._compiler.maths.logarithms import ATANH_SQUARE_LIMIT
from ort_lite._compiler.maths.polynomials import fit_series, horner
from ort_lite._compiler.vectors import lanes, trace
from ort_lite._compiler.vectors.failure import fail_unless
from ort_lite._compiler.vectors.vector import FLOAT32, FLOAT64, Vector, convert, floating, fma, implements, unify, where

_LARGEST_EXPONENT = 1 << 18  # of a result, past which the cores' integer parts are not to be trusted


@implements(np.power)
def _power(base: Any, exponent: Any) -> Any:
    x, y = unify(base, exponent)
    known = None if isinstance(exponent, Vector) else float(exponent)
    if x.dtype.kind != "f":
        return _integer_power(x, y, known)
    if known in (1, 2, 3):
        return math.prod([x] * (int(known) - 1), start=x)
    if known == 0.5:  # as numpy does, though pow differs at -0 and -inf
        return np.sqrt(x)
    return 1 / x if known == -1 else x.holding(power(x, y).value)


@implements(np.float_power)
def _float_power(base: Any, exponent: Any) -> Vector:
    widest = max(getattr(operand, "lanes", 0) for operand in (base, exponent))
    x = convert(base, FLOAT64, widest)
    return x.holding(power(x, exponent).value)


@implements(np.cbrt)
def _cbrt(operand: Any) -> Vector:
    (x,) = floating(operand)
    size = abs(x)
    guess = np.exp2(np.log2(size) * (1 / 3))
    root = fma(size / (guess * guess) - guess, 1 / 3, guess)  # a step of Newton's method
    return where((size > 0) & (size < math.inf), floats.copysign(root, x), x)


@implements(np.hypot)
def _hypot(left: Any, right: Any) -> Vector:
    x, y = map(abs, floating(left, right))
    large, small = where(x > y, x, y), where(x > y, y, x)
    # Scaling by a power of two keeps the squares in range.
    edge, step = (x.dtype.type(2.0 ** (floats.exponent_bias(x) * tenths // 10)) for tenths in (4, 7))
    is_large, is_small = large > edge, large < 1 / edge
    scale = where(is_large, 1 / step, where(is_small, step, 1))
    large, small = large * scale, small * scale
    length = np.sqrt(fma(large, large, small * small)) * where(is_large, step, where(is_small, 1 / step, 1))
    return where((x == math.inf) | (y == math.inf), math.inf, length)


def _integer_power(x: Vector, y: Vector, known: float | None) -> Vector:
    """By squaring, with one step for each bit that the exponent can have."""
    fail_unless(~lanes.any_of(y < 0), "ValueError: integers cannot be raised to a negative power")
    result, square = convert(1, x.dtype, x.lanes), x
    for bit in range(8 * x.dtype.itemsize if known is None else int(abs(known)).bit_length()):
        result, square = where((y >> bit) & 1, result * square, result), square * square
    return x.holding(result.value)


@trace.inline
def power(x: Vector, y: Any) -> Vector:
    """``x ** y`` in the type of ``x``. Unlike the operator, it keeps all the bits of a float64 exponent."""
    if not x.lanes:
        return lanes.lane(power(convert(x, x.dtype, 1), y), 0)
    y = convert(y, FLOAT64, x.lanes)
    if x.dtype != FLOAT32 and not floats.has_fma():
        return lanes.through_libm("pow", x, y)
    mantissa, exponent = (_float32_core if x.dtype == FLOAT32 else _float64_core)(abs(x), y)
    limit = floats.exponent_bias(x) - 2
    usual = (floats.bits_of(mantissa) + (exponent << floats.mantissa_bits(x))).view(x.dtype)
    is_special = floats.not_positive_normal(x) | floats.outside(exponent, -limit, limit)
    return lanes.rarely(is_special, lambda: _with_special_values(x, y, mantissa, exponent), usual)


def _with_special_values(x: Vector, y: Vector, mantissa: Vector, exponent: Vector) -> Vector:
    """Zeros, negative bases, overflow and underflow are common in real data, so they stay in vectors."""
    limit = 2 * floats.exponent_bias(x) - 4
    size = floats.scaled(mantissa, floats.clamp(exponent, -limit, limit).astype(np.int32).astype(x.dtype))
    size = where((x == 0) & (y != 0), where(y < 0, x.dtype.type(math.inf), 0), size)
    is_whole, half_is_whole = (np.rint(part) == part for part in (y, y * 0.5))
    signed = where(is_whole & ~half_is_whole, floats.copysign(size, x), size)
    result = where((x < 0) & ~is_whole, math.nan, signed)
    is_hard = floats.not_positive_normal(abs(x)) & (x != 0)
    is_hard = is_hard | floats.outside(exponent, -_LARGEST_EXPONENT, _LARGEST_EXPONENT)

    def exactly() -> Vector:
        return where(is_hard, lanes.through_libm("pow", x.astype(FLOAT64), y).astype(x.dtype), result)

    return lanes.rarely(is_hard, exactly, result)


def _log2_term(k: int) -> float:
    return 2 * LOG2_E / (2 * k + 1)


def _float32_core(x: Vector, y: Vector) -> tuple[Vector, Vector]:
    """``x ** y = mantissa * 2**exponent``. The logarithm needs 34 bits, so it is taken in float64."""
    narrow, whole = floats.split(x)
    mantissa = narrow.astype(FLOAT64)
    s = (mantissa - 1) / (mantissa + 1)
    series = fit_series(_log2_term, 0, ATANH_SQUARE_LIMIT, 4)
    log2 = fma(s, horner(s * s, series), whole.astype(FLOAT64))
    # After this sum, the low word is the product's fraction and the high word its whole part.
    aligner = 1.5 * 2**20
    words = fma(y, log2, aligner).view(np.int32)
    low, high = lanes.take(words, 0, step=2), lanes.take(words, 1, step=2)
    # The error before the last rounding stays under half an ULP, so that a power like 3 ** 7 is exact.
    fraction = low.astype(FLOAT32 if floats.has_fma() else FLOAT64) * 2.0**-32
    return exp2_near_zero(fraction, (5, 7)).astype(FLOAT32), high - (floats.pattern(aligner, y) >> 32) - (low >> 31)


def _exact_product(left: Any, right: Any) -> tuple[Vector, Vector]:
    product = left * right
    return product, fma(left, right, -product)


def _exact_sum(large: Vector, small: Vector) -> tuple[Vector, Vector]:
    rounded = large + small
    return rounded, small - (rounded - large)


def _float64_core(x: Vector, y: Vector) -> tuple[Vector, Vector]:
    """The logarithm needs 64 bits, so its leading terms are pairs of a value and its rounding error."""
    mantissa, whole = floats.split(x)
    f = mantissa - 1
    inverse = 1 / (mantissa + 1)
    s = f * inverse
    s_error = fma(-s, f, fma(s, -2, f)) * inverse
    square, square_error = _exact_product(s, s)
    cube, cube_error = _exact_product(square, s)
    cube_error = fma(square, 3 * s_error, fma(square_error, s, cube_error))
    rest = square * horner(square, [2 / (2 * k + 5) for k in range(11)])
    factor, factor_error = _exact_sum(convert(2 / 3, FLOAT64, x.lanes), rest)
    factor_error = factor_error + 2.0**-53 / 3  # what 2 / 3 lost
    tail, tail_error = _exact_product(cube, factor)
    tail_error = fma(cube, factor_error, fma(cube_error, factor, tail_error))
    tail_error = fma(square * square * 0.8, s_error, tail_error)  # the error of s, through ``rest``
    high, low = floats.ln2_parts(x)
    log, first_error = _exact_sum(whole.astype(FLOAT64) * high, 2 * s)
    log, second_error = _exact_sum(log, tail)
    log_error = fma(whole.astype(FLOAT64), low, fma(s_error, 2, tail_error) + (first_error + second_error))
    log, log_error = _exact_sum(log, log_error)
    product, product_error = _exact_product(y, log)
    nearest, exponent = floats.nearest_whole(product, LOG2_E)
    reduced = fma(nearest, -high, product) + fma(nearest, -low, fma(y, log_error, product_error))
    return expm1_near_zero(reduced) + 1, exponent
