"""Vectors as wide as the processor, for hand-written kernels. docs/kernels.md is the reference.

A vector comes from ``tensor.load``. Python's operators and numpy's elementwise functions work on it.
"""

from ort_lite._compiler.maths.exponentials import add_exp
from ort_lite._compiler.maths.power import power
from ort_lite._compiler.vectors.lanes import (
    any_of,
    arange,
    first_of,
    fold,
    full,
    highest,
    join,
    lane,
    take,
    through_libm,
    total,
    transpose,
    width,
)
from ort_lite._compiler.vectors.vector import Vector, fma, larger

__all__ = [
    "Vector",
    "add_exp",
    "any_of",
    "arange",
    "first_of",
    "fma",
    "fold",
    "full",
    "highest",
    "join",
    "lane",
    "larger",
    "power",
    "take",
    "through_libm",
    "total",
    "transpose",
    "width",
]
