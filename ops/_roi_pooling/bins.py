"""What the numpy body and every way of pooling have in common: boxes, their bins, and the maximum of one."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ort_lite import kernels, require, simd
from ort_lite.kernels import Tensor
from ort_lite.ops._shared import LINE, computed_type, lowest_finite
from ort_lite.simd import Vector

_LARGEST_CORNER = 2**29
_MUCH_OVERLAP = 5  # times that boxes must cover a map to repay finding the maxima of its squares


class Rois(NamedTuple):
    """The input ``rois``, and what it takes to read a box from it."""

    numbers: NDArray[Any] | Tensor  # five for each box
    scale: float
    x_first: bool
    images: int


class Box(NamedTuple):
    """In cells of its image's map. It includes its ends, and may reach outside the map."""

    image: int
    top: int
    left: int
    bottom: int
    right: int


def read_box(rois: Rois, index: int) -> Box:
    image, message = np.float64(rois.numbers[5 * index]), "box {} has the batch index {}, but must be in [0, {})"
    require(-1 < image < rois.images and rois.images > 0, message, index, image, rois.images)
    y, x = (2, 1) if rois.x_first else (1, 2)
    top, left = _corner(rois, index, y), _corner(rois, index, x)
    return Box(int(image), top, left, _corner(rois, index, y + 2), _corner(rois, index, x + 2))


def _corner(rois: Rois, index: int, column: int) -> int:
    corner = np.float64(np.float32(rois.numbers[5 * index + column]) * np.float32(rois.scale))
    message = "box {} has the scaled corner {}, but must be finite and at most 2**29 in size"
    require(abs(corner) <= _LARGEST_CORNER, message, index, corner)
    return int(corner + 0.5) if corner >= 0 else int(corner - 0.5)


def bin_range(position: int, bins: int, first: int, last: int, size: int) -> tuple[int, int]:
    """The start and stop of one of the bins that share the cells ``first`` to ``last``, on an axis of ``size``."""
    step = np.float32(max(last - first + 1, 1)) / np.float32(bins)
    start, end = int(np.float32(position) * step), np.float32(position + 1) * step
    stop = int(end) + int(int(end) < end)  # rounded up
    return min(max(first + start, 0), size), min(max(first + stop, 0), size)


class Sizes(NamedTuple):
    height: int
    width: int
    channels: int
    pooled_h: int
    pooled_w: int


class Grid(NamedTuple):
    """Cells with their channels last. Each holds the maximum of the square of ``side`` cells that starts at it."""

    cells: Tensor
    row_step: int
    column_step: int
    side: int


class Bin(NamedTuple):
    start: int  # the position of its first element
    rows: int
    columns: int


class Survey(NamedTuple):
    """Of all boxes."""

    runs: int
    covered: float  # cells, counted once for each box
    cost: int  # of one channel of one box
    overlaps_much: bool


def survey_boxes(rois: Rois, count: int, sizes: Sizes) -> Survey:
    """This checks every box too."""
    covered, runs, end = 0.0, 0, 0
    while end < count:
        _, end, cells = run_of_boxes(rois, end, count, sizes)
        covered, runs = covered + cells, runs + 1
    height, width, _, pooled_h, pooled_w = sizes
    overlaps_much = min(height, width) > 1 and covered > _MUCH_OVERLAP * runs * height * width
    return Survey(runs, covered, int(covered / max(count, 1)) + 4 * pooled_h * pooled_w, overlaps_much)


def run_of_boxes(rois: Rois, first: int, count: int, sizes: Sizes) -> tuple[int, int, float]:
    """A run is consecutive boxes on one image. Gives that image, the run's end, and the cells that it covers."""
    image, covered = -1, 0.0
    for index in range(first, count):
        box = read_box(rois, index)
        if index > first and box.image != image:
            return image, index, covered
        rows, columns = max(box.bottom - box.top, 0) + 1, max(box.right - box.left, 0) + 1
        image, covered = box.image, covered + min(rows, sizes.height) * min(columns, sizes.width)
    return image, count, covered


class Columns(NamedTuple):
    """Where each column of a box's bins starts, and how wide it is: the same for every row of them."""

    starts: Tensor
    widths: Tensor


@kernels.inline
def new_columns(sizes: Sizes) -> Columns:
    return Columns(kernels.scratch(sizes.pooled_w, np.int64), kernels.scratch(sizes.pooled_w, np.int64))


def find_columns(columns: Columns, box: Box, sizes: Sizes) -> None:
    for j in range(sizes.pooled_w):
        start, stop = bin_range(j, sizes.pooled_w, box.left, box.right, sizes.width)
        columns.starts[j], columns.widths[j] = start, stop - start


@kernels.inline
def block_lanes(x: Tensor) -> int:
    """The channels that are pooled at once. They fit in the registers, and a usual map of them in the second cache."""
    return min(8 * simd.width(x), 4 * LINE // computed_type(x).itemsize)


@kernels.inline
def lowest(lanes: int, x: Tensor) -> Vector:
    return simd.full(lanes, lowest_finite(x.dtype), x.dtype)


def maximum(grid: Grid, bin: Bin, channel: int, floor: Vector) -> Vector:
    """Of one bin, for a vector of channels. Spare lanes read on into the next cell, unused."""
    if bin.rows <= 0 or bin.columns <= 0:
        return simd.full(floor.lanes, 0, floor.dtype)
    # Cells are taken backwards, so that the last of equal values wins.
    start, best = bin.start + channel, floor
    down, across = (bin.rows - grid.side) * grid.row_step, (bin.columns - grid.side) * grid.column_step
    if max(bin.rows, bin.columns) <= 2 * grid.side and start + down + across + best.lanes <= grid.cells.size:
        return _corners_maximum(grid.cells, start, down, across, best)
    row = start + bin.rows * grid.row_step
    while row > start:
        row = max(row - grid.side * grid.row_step, start)
        at = row + bin.columns * grid.column_step
        while at > row:
            at = max(at - grid.side * grid.column_step, row)
            best = simd.larger(grid.cells.load(at, best.lanes, grid.cells.size - at), best)
    return best


@kernels.inline
def _corners_maximum(cells: Tensor, start: int, down: int, across: int, best: Vector) -> Vector:
    """A small bin is all corners. Reading one twice costs less than a loop whose length cannot be foreseen."""
    for offset in (down + across, down, across, 0):
        best = simd.larger(cells.load(start + offset, best.lanes), best)
    return best
