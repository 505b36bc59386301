"""The parts of a float, and what else vector functions are made of."""

import math
from decimal import Decimal
from typing import Any

import numpy as np

from ort_lite._compiler.maths.polynomials import PRECISE
from ort_lite._compiler.vectors import lanes, trace
from ort_lite._compiler.vectors.trace import I32, I64
from ort_lite._compiler.vectors.vector import Vector, constant, floating, fma, intrinsic, larger, smaller, where

PI_TAILS = (1.2246467991473532e-16, -2.9947698097183397e-33)  # pi - math.pi, and what that leaves out
PI = PRECISE.add(Decimal.from_float(math.pi), Decimal.from_float(PI_TAILS[0]))
LN2, LOG2_E = math.log(2), 1 / math.log(2)
# The high part has 9 bits in float32 and 32 in float64, so that a whole multiple of it is exact.
_LN2_PARTS = {4: (0.693359375, LN2 - 0.693359375), 8: (0.6931471803691238, 1.9082149292705877e-10)}


def ln2_parts(x: Vector) -> tuple[float, float]:
    return _LN2_PARTS[x.dtype.itemsize]


def high_and_low(number: Decimal, like: Vector) -> tuple[float, float]:
    """A constant as the nearest number of a vector's type, and what that leaves out."""
    high = float(like.dtype.type(float(number)))
    return high, float(PRECISE.subtract(number, Decimal.from_float(high)))


def has_fma() -> bool:
    return trace.current().unit.target.has_fma


def has_extremes_that_keep_nan(x: Vector) -> bool:
    """Whether LLVM's ``maximum`` and ``minimum`` of this type are one instruction each."""
    return x.dtype.kind == "f" and trace.current().unit.target.is_arm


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


def copysign(magnitude: Any, sign: Any) -> Vector:
    return intrinsic("copysign", *floating(magnitude, sign))


def clamp(x: Vector, low: float, high: float) -> Vector:
    """Keeps NaN."""
    if has_extremes_that_keep_nan(x):
        return np.minimum(np.maximum(x, low), high)  # type: ignore[return-value]
    return smaller(high, larger(low, x))


def _rounder(x: Vector) -> float:
    """A sum with this has no fraction, and its low bits are the other term as an integer."""
    return 1.5 * 2 ** mantissa_bits(x)


def nearest_whole(x: Vector, factor: float | Vector) -> tuple[Vector, Vector]:
    """``x * factor`` rounded, as a float and as an integer."""
    rounder = _rounder(x)
    shifted = fma(x, factor, rounder)
    return shifted - rounder, bits_of(shifted) - pattern(rounder, x)


def power_of_two(exponent: Vector, like: Vector) -> Vector:
    return ((exponent + exponent_bias(like)) << mantissa_bits(like)).view(like.dtype)


def scaled(x: Vector, whole: Vector) -> Vector:
    """``x * 2**whole``, which overflows or becomes subnormal with one rounding.

    ``x`` is within a factor of 2 of 1. ``whole`` is a float, at most twice the exponent's bias in size. The lowest
    gives 0 and makes no subnormal number on the way, which would be slow.
    """
    if trace.current().unit.target.has_avx512 and x.lanes and x.lanes * x.dtype.itemsize % 64 == 0:
        return _scaled_by_avx512(x, whole)
    # Two factors, since one could not be large or small enough. Their biased exponents add up to the low bits here.
    biased = (whole + (_rounder(x) + 2 * exponent_bias(x))).view(f"u{x.dtype.itemsize}")
    first = (biased >> 1) << mantissa_bits(x)
    second = (biased << mantissa_bits(x)) - first
    return x * first.view(x.dtype) * second.view(x.dtype)


def _scaled_by_avx512(x: Vector, whole: Vector) -> Vector:
    x = where(whole < -(exponent_bias(x) + mantissa_bits(x) + 1), 0, x)  # an underflow to 0 would be slow too
    count = 64 // x.dtype.itemsize
    name = f"llvm.x86.avx512.mask.scalef.{'ps' if count == 16 else 'pd'}.512"
    every_lane, current_rounding = constant(2**count - 1, np.dtype(f"u{count // 8}")).value, I32(4)
    for start in range(0, x.lanes, count):
        part, power = (lanes.take(operand, start, start + count) for operand in (x, whole))
        result = trace.external(name, part.llvm_type, part.value, power.value, part.value, every_lane, current_rounding)
        insert = f"llvm.vector.insert.{x.suffix}.{part.suffix}"
        x = x.holding(trace.external(insert, x.llvm_type, x.value, result, I64(start)))
    return x


def split(x: Vector) -> tuple[Vector, Vector]:
    """A positive normal number as ``mantissa * 2**exponent``, with the mantissa within a factor of √2 of 1."""
    above = bits_of(x) - pattern(math.sqrt(0.5), x)
    mantissa = ((above & (2 ** mantissa_bits(x) - 1)) + pattern(math.sqrt(0.5), x)).view(x.dtype)
    return mantissa, (above >> mantissa_bits(x)).astype(np.int32)
