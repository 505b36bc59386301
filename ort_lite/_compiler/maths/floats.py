"""The parts that vector functions are made of: bit patterns, scaling and polynomials."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ort_lite._compiler.vectors.lanes import in_step
from ort_lite._compiler.vectors.vector import FLOAT32, Vector, convert, fma, larger, smaller

LN2, LOG2_E = math.log(2), 1 / math.log(2)
# The high part has 9 bits in float32 and 32 in float64, so that a whole multiple of it is exact.
_LN2_PARTS = {4: (0.693359375, LN2 - 0.693359375), 8: (0.6931471803691238, 1.9082149292705877e-10)}


def ln2_parts(x: Vector) -> tuple[float, float]:
    return _LN2_PARTS[x.dtype.itemsize]


def mantissa_bits(x: Vector) -> int:
    return int(np.finfo(x.dtype).nmant)


def exponent_bias(x: Vector) -> int:
    return int(np.finfo(x.dtype).maxexp) - 1


def bits_of(x: Vector) -> Vector:
    return x.view(f"i{x.dtype.itemsize}")


def pattern(number: float, like: Vector) -> int:
    return int(np.array(number, like.dtype).view(f"i{like.dtype.itemsize}"))


def outside(bits: Vector, low: int, high: int) -> Vector:
    """Not ``low <= bits < high``, in one comparison."""
    return (bits - low).view(f"u{bits.dtype.itemsize}") >= high - low


def not_positive_normal(x: Vector) -> Vector:
    return outside(bits_of(x), pattern(float(np.finfo(x.dtype).tiny), x), pattern(math.inf, x))


def clamp(x: Vector, low: float, high: float) -> Vector:
    """Keeps NaN."""
    return smaller(high, larger(low, x))


def nearest_whole(x: Vector, factor: float) -> tuple[Vector, Vector]:
    """``x * factor`` rounded, as a float and as an integer. Adding a large number drops the fraction."""
    rounder = 1.5 * 2 ** mantissa_bits(x)
    shifted = fma(x, factor, rounder)
    return shifted - rounder, bits_of(shifted) - pattern(rounder, x)


def power_of_two(exponent: Vector, like: Vector) -> Vector:
    return ((exponent + exponent_bias(like)) << mantissa_bits(like)).view(like.dtype)


def scaled(x: Vector, exponent: Vector) -> Vector:
    """``x * 2**exponent``, in two steps so that it can overflow or become subnormal with one rounding."""
    half = (exponent.view(np.int32) >> 1).view(exponent.dtype)  # AVX2 has no such shift of 64 bits
    return x * power_of_two(half, x) * power_of_two(exponent - half, x)


def split(x: Vector) -> tuple[Vector, Vector]:
    """A positive normal number as ``mantissa * 2**exponent``, with the mantissa within a factor of √2 of 1."""
    above = bits_of(x) - pattern(math.sqrt(0.5), x)
    mantissa = ((above & (2 ** mantissa_bits(x) - 1)) + pattern(math.sqrt(0.5), x)).view(x.dtype)
    return mantissa, (above >> mantissa_bits(x)).astype(np.int32)


def horner(x: Vector, coefficients: Sequence[Any]) -> Vector:
    """Coefficients from the constant term up."""
    partial = convert(coefficients[-1], x.dtype, x.lanes)
    for coefficient in coefficients[-2::-1]:
        partial = in_step(fma(partial, x, coefficient))
    return partial


def fit(function: Callable[[Any], Any], low: float, high: float, degree: int) -> list[Any]:
    """The polynomial through a function's values at Chebyshev's points, which is close to the best one."""
    interpolant = np.polynomial.Chebyshev.interpolate(function, degree, (low, high))
    return interpolant.convert(kind=np.polynomial.Polynomial).coef.tolist()


def series(x: Vector, term: Callable[[int], float], low: float, high: float, degrees: tuple[int, int]) -> Vector:
    """A power series on an interval: fitted with the first degree in float32, cut at the second in float64."""
    if x.dtype != FLOAT32:
        return horner(x, [term(power) for power in range(degrees[1] + 1)])
    return horner(x, fit_series(term, low, high, degrees[0]))


def fit_series(term: Callable[[int], float], low: float, high: float, degree: int) -> list[float]:
    return fit(np.polynomial.Polynomial([term(power) for power in range(20)]), low, high, degree)
