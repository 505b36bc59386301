"""numpy's broadcasting in compiled code: the shape of a result, and an operand laid out like it."""

from typing import Any

import numpy as np

from ort_lite._base.broadcasting import MISMATCH, common_size, sizes_fit
from ort_lite._compiler.kernels.resources import scratch
from ort_lite._compiler.kernels.shape import Shape
from ort_lite._compiler.vectors import lanes, trace
from ort_lite._compiler.vectors.failure import fail_unless
from ort_lite._compiler.vectors.vector import larger


def _from_end(shape: Shape, distance: Any) -> Any:
    one = distance.holding(trace.I64(1))
    return trace.branch(distance <= shape.length(), lambda: shape[-distance], lambda: one)


def broadcast_pair(first: Any, second: Any) -> Shape:
    left, right = Shape.of(first), Shape.of(second)
    rank = larger(left.length(), right.length())
    sizes = scratch(rank, np.int64)
    with trace.loop(rank - rank, rank, 1) as axis:
        one, other = _from_end(left, rank - axis), _from_end(right, rank - axis)
        fail_unless(sizes_fit(one, other), f"ValueError: {MISMATCH}", left, right)
        sizes[axis] = common_size(one, other)
    return Shape.at(sizes.pointer, rank)


@trace.inline
def _refuse_unless(condition: Any, shape: Any, target: Any) -> None:
    fail_unless(condition, "ValueError: the shape {} does not broadcast to {}", shape, target)


def layout_of(shape: Any, target: Any) -> Any:
    """Pairs of extent and stride, innermost first, with neighbouring axes merged. There are at least two."""
    _refuse_unless(len(shape) <= len(target), shape, target)
    layout = scratch(2 * len(target) + 4, np.int64)
    used, stride = 0, 1
    for distance in range(1, len(target) + 1):
        extent = target[-distance]
        size = shape[-distance] if distance <= len(shape) else 1
        _refuse_unless(sizes_fit(size, extent) & (common_size(size, extent) == extent), shape, target)
        if extent == 1:
            continue
        if used and (layout[used - 1] == 0) == (size == 1):
            layout[used - 2] *= extent
        else:
            layout[used], layout[used + 1] = extent, 0 if size == 1 else stride
            used += 2
        stride *= size
    while used < 4:
        layout[used], layout[used + 1] = 1, 0
        used += 2
    return layout[:used]


def expand(buffer: Any, x: Any, layout: Any, start: int, count: int) -> None:
    """Fill the buffer with ``x`` as broadcast, from ``start`` on. The buffer is one vector longer than needed."""
    width = lanes.width(buffer)
    run, advances, rows, row_stride = layout[0], layout[1] != 0, layout[2], layout[3]
    filled = 0
    while filled < count:
        rest, column = divmod(start + filled, run)
        rest, row = divmod(rest, rows)
        source = row * row_stride
        for axis in range(4, layout.size, 2):
            rest, along = divmod(rest, layout[axis])
            source += along * layout[axis + 1]
        while row < rows and filled < count:
            length = min(run - column, count - filled)
            if advances:
                for offset in range(length):
                    buffer[filled + offset] = x.read(source + column + offset, buffer.dtype)
            else:
                repeated = lanes.full(width, x.read(source, buffer.dtype), buffer.dtype)
                for offset in range(0, length, width):
                    buffer.store(filled + offset, repeated)
            filled, source, row, column = filled + length, source + row_stride, row + 1, 0
