"""What several operators have in common."""

from typing import Any, TypeVar

import numpy as np

from ort_lite import kernels, require

Float = TypeVar("Float", np.float16, np.float32, np.float64)
Element = TypeVar("Element", bound=np.generic)

# A long copy is cut into pieces of this many bytes, so that threads can share it.
PIECE = 1 << 16


def checked_axis(axis: Any, rank: Any) -> Any:
    require(rank >= 1, "the input is a scalar, but must have rank 1 or more")
    require(
        -rank <= axis < rank,
        "axis {} is out of range for rank {}; it must be in [{}, {}]",
        axis,
        rank,
        -rank,
        rank - 1,
    )
    return axis + rank if axis < 0 else axis


def is_word(size: int) -> bool:
    return size == 1 or size == 2 or size == 4 or size == 8


def parallel_on_words(run: Any, items: int, cost: int, size: int, arguments: Any) -> None:
    """Give the run step the unsigned type of ``size`` bytes, so that it moves slices without a call."""
    if size == 1:
        kernels.parallel(run, items, cost, np.uint8, *arguments)
    elif size == 2:
        kernels.parallel(run, items, cost, np.uint16, *arguments)
    elif size == 4:
        kernels.parallel(run, items, cost, np.uint32, *arguments)
    else:
        kernels.parallel(run, items, cost, np.uint64, *arguments)


def ceiling(count: int, group: int) -> int:
    return (count + group - 1) // group
