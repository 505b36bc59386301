"""A step's function, on vectors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ort_lite._base.element_types import DType
from ort_lite._compiler.kernels.tensor import from_stored, stored_type, to_stored
from ort_lite._compiler.program.steps import INT64, Special
from ort_lite._compiler.vectors.vector import (
    OVERLOADS,
    Vector,
    computed_as,
    convert,
    larger,
    smaller,
    where,
)


def as_vector(operand: Any, dtype: DType) -> Vector:
    """As a vector or scalar that is not weak, so that other operands do not change its type."""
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
    return as_vector(OVERLOADS.get(function, function)(first, *others), result)
