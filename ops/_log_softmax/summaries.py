"""A line's summary is its peak (its maximum), and its rest: the sum of exp(x - peak), less 1.

Elements that tie with the peak are counted and not summed. A peak is never under the lowest finite number, so a
stretch of -inf has the rest -1 and adds nothing when it is merged, while a whole line of them ends as NaN.
"""

import math
from typing import cast

import numpy as np

from ort_lite import kernels, simd
from ort_lite.kernels import Tensor
from ort_lite.ops._shared import computed_type, where
from ort_lite.simd import Vector

COST = 4  # of one element
SUMMANDS = 16  # added in a lane before its sum moves to float64
LEVEL = -32  # terms are scaled up by this power of two, so that a million tiny ones still count
UNSCALE = 2.0**LEVEL


@kernels.inline
def add_terms(terms: Vector | int, ties: Vector | int, below: Vector) -> tuple[Vector, Vector]:
    is_tie = below == 0
    return simd.add_exp(terms, where(is_tie, -np.inf, below), LEVEL), ties + is_tie.astype(np.int32)


@kernels.inline
def logs_of(rests: Vector, x: Tensor) -> Vector:
    return cast(Vector, np.log1p(rests.astype(computed_type(x))))


def merge(peak: float, rest: float, other_peak: float, other_rest: float) -> tuple[float, float]:
    if other_peak > peak:
        return other_peak, other_rest + (rest + 1) * math.exp(peak - other_peak)
    return peak, rest + (other_rest + 1) * math.exp(other_peak - peak)
