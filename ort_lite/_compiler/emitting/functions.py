"""A step's function, on vectors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ort_lite._base.element_types import DType
from ort_lite._compiler.kernels.tensor import from_stored, stored_type, to_stored
from ort_lite._compiler.program.steps import INT64, Special
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.lanes import rarely
from ort_lite._compiler.vectors.vector import (
    FLOAT32,
    OVERLOADS,
    Vector,
    computed_as,
    convert,
    fma,
    larger,
    smaller,
    where,
)


def as_vector(operand: Any, dtype: DType) -> Vector:
    """With a type of its own, whatever stands beside it."""
    made = operand if isinstance(operand, Vector) else convert(operand, computed_as(dtype))
    return Vector(made.dtype, made.lanes, made.value) if made.weak else made


def applied(function: Any, operands: Sequence[Any], dtypes: Sequence[DType], result: DType) -> Vector:
    """An operand is a vector, or a numpy scalar, which lets a function such as ``power`` see its value."""
    first, *others = operands
    first = as_vector(first, dtypes[0])
    if function is Special.CAST:
        return as_vector(first.astype(result), result)
    if function is Special.BITS:
        return from_stored(to_stored(first, dtypes[0]).view(stored_type(result)), result)
    if function is Special.POSITION:
        size = as_vector(others[0], INT64)
        return as_vector(larger(smaller(where(first < 0, first + size, first), size - 1), 0), INT64)
    if function is not np.power:
        others = [as_vector(*pair) for pair in zip(others, dtypes[1:], strict=True)]
    if function is np.true_divide and not others[0].lanes:
        return divided(first, others[0])
    return as_vector(OVERLOADS.get(function, function)(first, *others), result)


def divided(dividend: Vector, divisor: Vector) -> Vector:
    """``dividend / divisor`` to the last bit, for a scalar divisor.

    Division is slow. A product with the reciprocal, corrected by its own exact residue, is rounded rightly
    unless that residue underflows or something is not finite. Those cases, and divisors of unusual size, divide.
    """
    if dividend.dtype != FLOAT32 or dividend.lanes < 8 or not trace.current().unit.target.has_fma:
        return dividend / divisor
    reciprocal = where((divisor >= 2.0**-30) & (divisor <= 2.0**30), 1 / divisor, math.nan)
    estimate = dividend * reciprocal
    result = fma(-fma(estimate, divisor, -dividend), reciprocal, estimate)
    is_tiny = (dividend.view(np.uint32) << 1) - 1 < int(np.float32(2.0**-78).view(np.uint32)) << 1  # and not 0
    return rarely(is_tiny | (result != result), lambda: dividend / divisor, result)
