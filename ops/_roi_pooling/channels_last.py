"""With channels last, a vector of channels comes straight from the map.

Where many boxes overlap, they share the maxima of the map's 2 by 2 squares, and so read a third as much. They then
take one block of channels at a time, whose squares stay in the cache.
"""

from typing import NamedTuple

import numpy as np

from ort_lite import kernels, simd
from ort_lite.kernels import Tensor
from ort_lite.ops._roi_pooling.bins import (
    Bin,
    Grid,
    Rois,
    Sizes,
    Survey,
    bin_range,
    block_lanes,
    find_columns,
    lowest,
    maximum,
    new_columns,
    read_box,
    run_of_boxes,
)
from ort_lite.ops._shared import ceiling, combine_rows, fetch, is_streamed
from ort_lite.simd import Vector

_LARGE_BIN = 48  # cells that repay reading several with each vector
_SHARES = 128  # of the work on all blocks; each waits for its writes to drain
_LEAD = 6  # cells or bins by which fetches lead


class _Block(NamedTuple):
    """Neighbouring channels that are pooled together."""

    first: int
    channels: int


class _Rows(NamedTuple):
    """Rows of bins, counted through all boxes, and how many make one share of the work."""

    first: int
    end: int
    step: int


def pool_channels_last(features: Tensor, y: Tensor, rois: Rois, sizes: Sizes, survey: Survey) -> None:
    height, width, channels, pooled_h, _ = sizes
    count, map_size, has_squares = y.shape[0], height * width * channels, survey.overlaps_much
    depth = min(channels, block_lanes(y)) if has_squares else channels
    squares = kernels.scratch(height * width * depth if has_squares else 0, features.dtype)
    usable, row_cost = kernels.scratch(1, np.bool_), survey.cost * max(depth, 4 * simd.width(y)) // pooled_h
    first, shares = 0, max(_SHARES // ceiling(channels, depth), _SHARES // 8)
    while first < count:
        image, end = 0, count
        if has_squares:
            image, end, _ = run_of_boxes(rois, first, count, sizes)
        for channel in range(0, channels, depth):
            block = _Block(min(channel, channels - depth), depth)  # the last block overlaps its neighbour
            usable[0] = has_squares
            if has_squares:
                cells = features.window(image * map_size, map_size)
                kernels.parallel(_find_squares, height - 1, 2 * width * depth, cells, squares, usable, sizes, block)
            found = squares.window(0, squares.size if usable[0] else 0)
            rows = _Rows(first * pooled_h, end * pooled_h, ceiling((end - first) * pooled_h, shares))
            items = ceiling(rows.end - rows.first, rows.step)
            kernels.parallel(_pool_rows, items, row_cost * rows.step, rows, features, found, y, rois, sizes, block)
        first = end


def _find_squares(
    start: int, stop: int, cells: Tensor, squares: Tensor, usable: Tensor, sizes: Sizes, block: _Block
) -> None:
    """An item is a row of the map. A vector takes one cell's block, or several cells if it has all their channels."""
    _, width, channels, _, _ = sizes
    lanes, row_step, end = block_lanes(cells), width * channels, (stop * width - 1) * block.channels
    read, read_step = start * row_step + block.first, max(lanes, channels)
    has_minus_zero = simd.full(simd.width(cells), False, np.bool_)
    for written in range(start * width * block.channels, end, lanes):
        fetch(cells, read + row_step + _LEAD * read_step, block_lanes(cells) + 1)
        best = lowest(lanes, cells)
        for corner in (row_step + channels, row_step, channels, 0):
            best = simd.larger(cells.load(read + corner, lanes, end - written), best)
        squares.store(written, best, end - written)
        has_minus_zero = has_minus_zero | _minus_zeros(best, simd.width(cells))
        read += read_step
    if simd.any_of(has_minus_zero):  # squares are not in the order of their cells, which decides between 0 and -0
        usable[0] = False


@kernels.inline
def _minus_zeros(values: Vector, lanes: int) -> Vector:
    """As an integer, -0 is the lowest of all."""
    bits = values.view(f"i{values.dtype.itemsize}")
    return simd.fold(bits, np.minimum, lanes) == np.iinfo(bits.dtype).min


def _pool_rows(
    start: int,
    stop: int,
    rows: _Rows,
    features: Tensor,
    found: Tensor,
    y: Tensor,
    rois: Rois,
    sizes: Sizes,
    block: _Block,
) -> None:
    """An item is ``rows.step`` rows. ``found`` has the block's squares, or is empty."""
    height, width, channels, pooled_h, pooled_w = sizes
    first, end, columns = (
        rows.first + start * rows.step,
        min(rows.first + stop * rows.step, rows.end),
        new_columns(sizes),
    )
    cells = Grid(features.window(0, features.size), width * channels, channels, side=1)
    squares = Grid(found, width * block.channels, block.channels, side=2)
    for index in range(first // pooled_h, ceiling(end, pooled_h)):
        box = read_box(rois, index)
        find_columns(columns, box, sizes)
        for row in range(max(first, index * pooled_h), min(end, (index + 1) * pooled_h)):
            top, bottom = bin_range(row - index * pooled_h, pooled_h, box.top, box.bottom, height)
            for j in range(pooled_w):
                cell, down, across = top * width + columns.starts[j], bottom - top, columns.widths[j]
                if found.size > 0 and min(down, across) > 1:
                    grid, read = squares, cell * block.channels
                else:
                    grid, read = cells, (box.image * height * width + cell) * channels + block.first
                bin, written = Bin(read, down, across), (row * pooled_w + j) * channels + block.first
                if channels < block_lanes(y):
                    _pool_few_channels(grid, bin, y, written, end * pooled_w * channels)
                else:
                    _pool_many_channels(grid, bin, y, written, block.channels, channels)


def _pool_many_channels(grid: Grid, bin: Bin, y: Tensor, written: int, depth: int, channels: int) -> None:
    lanes = block_lanes(y)
    for next_channel in range(0, depth, lanes):
        channel = min(next_channel, depth - lanes)  # the last vector overlaps its neighbour
        best = maximum(grid, bin, channel, lowest(lanes, y))
        if is_streamed(y, channels):
            y.stream(written + channel, best)
        else:
            fetch(y, written + channel + _LEAD * channels, lanes)
            y.store(written + channel, best)


def _pool_few_channels(grid: Grid, bin: Bin, y: Tensor, written: int, end: int) -> None:
    """Spare lanes spill into the next bin, which is written later, but never past ``end``."""
    lanes, channels = simd.width(y), grid.column_step
    if 2 * channels <= lanes <= (bin.columns - grid.side + 1) * channels and bin.rows * bin.columns >= _LARGE_BIN:
        best = _maximum_along_rows(grid, bin)
        if not simd.any_of((best == 0) & (simd.arange(lanes) < channels)):  # else the order of cells picks 0 or -0
            y.store(written, best, end - written)
            return
    for channel in range(0, channels, lanes):
        y.store(written + channel, maximum(grid, bin, channel, lowest(lanes, y)), end - written - channel)


def _maximum_along_rows(grid: Grid, bin: Bin) -> Vector:
    """Each vector takes several neighbouring cells, of which every row of the bin has enough."""
    cells, row_step, channels, side = grid
    lanes, length = simd.width(cells), (bin.columns - side + 1) * channels
    best, step = lowest(lanes, cells), lanes // channels * channels
    for next_row in range(0, bin.rows, side):
        row = bin.start + min(next_row, bin.rows - side) * row_step
        for offset in range(0, length, step):
            at = row + min(offset, length - step)
            best = simd.larger(cells.load(at, lanes, cells.size - at), best)
    return combine_rows(best, simd.larger, channels, step)
