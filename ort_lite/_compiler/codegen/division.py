"""Division by a scalar, to the last bit but without the slow instruction.

A product with the reciprocal, corrected by its own exact residue, is rounded rightly unless that residue underflows
or something is not finite.
"""

import math

import numpy as np

from ort_lite._compiler.program.steps import Special
from ort_lite._compiler.scheduling.loop_body import Apply, Literal, Value
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.lanes import rarely
from ort_lite._compiler.vectors.vector import FLOAT32, Vector, fma, where

_LARGEST_DIVISOR, _SMALLEST_DIVIDEND = 2.0**30, np.float32(2.0**-78)


def divided(dividend: Vector, divisor: Vector, operands: tuple[Value, ...]) -> Vector:
    """``operands`` are what the two were computed from."""
    target, number = trace.current().unit.target, operands[1].detail.array if isinstance(operands[1], Literal) else None
    is_power_of_two = number is not None and math.frexp(abs(number))[0] == 0.5  # LLVM multiplies for that by itself
    if dividend.dtype != FLOAT32 or not dividend.lanes or divisor.lanes or not target.has_fma or is_power_of_two:
        return dividend / divisor
    if number is not None and 1 <= number <= _LARGEST_DIVISOR and _is_integer(operands[0]):
        return _corrected(dividend, divisor, 1 / divisor)
    if not target.has_avx512 or dividend.lanes < 16:  # narrower vectors divide as fast as they could be checked
        return dividend / divisor
    is_moderate = (divisor >= 1 / _LARGEST_DIVISOR) & (divisor <= _LARGEST_DIVISOR)
    result = _corrected(dividend, divisor, where(is_moderate, 1 / divisor, math.nan))
    is_tiny = (dividend.view(np.uint32) << 1) - 1 < int(_SMALLEST_DIVIDEND.view(np.uint32)) << 1  # and not 0
    return rarely(is_tiny | (result != result), lambda: dividend / divisor, result)


def _is_integer(value: Value) -> bool:
    return isinstance(value, Apply) and value.detail is Special.CAST and value.operands[0].dtype.kind != "f"


def _corrected(dividend: Vector, divisor: Vector, reciprocal: Vector) -> Vector:
    estimate = dividend * reciprocal
    return fma(-fma(estimate, divisor, -dividend), reciprocal, estimate)
