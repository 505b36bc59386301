"""Binary search in a table whose size is open. Several searches advance together, so that their loads overlap."""

import numpy as np

from ort_lite._compiler.kernels.resources import parallel
from ort_lite._compiler.kernels.tensor import Tensor
from ort_lite._compiler.routines.control import Cell, in_vectors, while_loop
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.lanes import Number
from ort_lite._compiler.vectors.vector import INT64, Vector

_TOGETHER = 8
_COST = 40  # of one search, in simple operations


def sorts_before(left: Number, right: Number) -> Number:
    """NaN sorts last. It serves arrays as well as vectors."""
    return ~(right <= left) & ~np.isnan(left) if left.dtype.kind == "f" else left < right


def is_passed(entry: Number, value: Number, side: str) -> Number:
    return sorts_before(entry, value) if side == "left" else ~sorts_before(value, entry)


@trace.inline
def search(table: Tensor, values: Tensor, found: Tensor, *, side: str) -> None:
    parallel(_search_some, values.size, _COST, table, values, found, side=side)


@trace.inline
def _search_some(first: Number, last: Number, table: Tensor, values: Tensor, found: Tensor, *, side: str) -> None:
    def search_together(start: Vector, width: int) -> None:
        wanted = [values[first + start + lane] for lane in range(width)]
        passed, undecided = [Cell(0) for _ in wanted], Cell(table.size)
        with while_loop(lambda: undecided.get() > 0):
            stride = (undecided.get() + 1) >> 1
            undecided.add(-stride)
            for count, value in zip(passed, wanted, strict=True):
                count.add(is_passed(table[count.get() + stride - 1], value, side).astype(INT64) * stride)
        for lane, count in enumerate(passed):
            found[first + start + lane] = count.get()

    in_vectors(last - first, _TOGETHER, search_together)
