"""With channels first, the map is transposed to get vectors of channels, or is taken a channel at a time."""

from typing import NamedTuple

from ort_lite import kernels, simd
from ort_lite.kernels import Tensor
from ort_lite.ops._roi_pooling.bins import (
    Bin,
    Box,
    Columns,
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
)
from ort_lite.ops._shared import LINE, ceiling, computed_type, transpose
from ort_lite.simd import Vector

_STAGED_BINS = 64  # results that are transposed back at once
_FEW_CHANNELS = 8  # up to this many are quicker to pool one at a time; half as many where boxes overlap much
_MOST_TRANSPOSED = 40  # cells for each bin; transposing more costs more than it saves
_BOXES_A_TASK = 512


def pool_channels_first(features: Tensor, y: Tensor, rois: Rois, sizes: Sizes, survey: Survey) -> None:
    height, width, channels, pooled_h, pooled_w = sizes
    count, groups = y.shape[0], ceiling(y.shape[0], _BOXES_A_TASK)
    in_maps = float((survey.runs + groups - 1) * height * width)  # the cells to transpose, if whole maps are
    has_few_channels = channels <= (_FEW_CHANNELS // 2 if survey.overlaps_much else _FEW_CHANNELS)
    if has_few_channels or min(survey.covered, in_maps) > _MOST_TRANSPOSED * count * pooled_h * pooled_w:
        kernels.parallel(_pool_planes, count * channels, 2 * survey.cost, features, y, rois, sizes)
        return
    lanes = block_lanes(y) if channels > block_lanes(y) else simd.width(y)
    items, cost = groups * ceiling(channels, lanes), survey.cost * lanes * min(count, _BOXES_A_TASK)
    kernels.parallel(_pool_transposed, items, cost, features, y, rois, sizes, survey.covered > in_maps, lanes)


def _pool_planes(start: int, stop: int, features: Tensor, y: Tensor, rois: Rois, sizes: Sizes) -> None:
    """An item is one channel of one box."""
    height, width, channels, pooled_h, pooled_w = sizes
    columns = new_columns(sizes)
    for index in range(start // channels, ceiling(stop, channels)):
        box = read_box(rois, index)
        find_columns(columns, box, sizes)
        for item in range(max(start, index * channels), min(stop, (index + 1) * channels)):
            plane = (box.image * channels + item - index * channels) * height * width
            _pool_plane(features, plane, box, columns, sizes, y, item * pooled_h * pooled_w)


def _pool_plane(
    features: Tensor, plane: int, box: Box, columns: Columns, sizes: Sizes, y: Tensor, written: int
) -> None:
    for i in range(sizes.pooled_h):
        top, bottom = bin_range(i, sizes.pooled_h, box.top, box.bottom, sizes.height)
        for j in range(sizes.pooled_w):
            bin = Bin(plane + top * sizes.width + columns.starts[j], bottom - top, columns.widths[j])
            y.store(written + i * sizes.pooled_w + j, _plane_maximum(features, bin, sizes.width))


def _plane_maximum(features: Tensor, bin: Bin, width: int) -> Vector:
    """Of one bin in one channel, as a vector of one lane."""
    if bin.rows <= 0 or bin.columns <= 0:
        return simd.full(1, 0, features.dtype)
    lanes, end = simd.width(features), bin.start + bin.rows * width
    if bin.columns >= lanes:
        across = lowest(lanes, features)
        for row in range(bin.start, end, width):
            for column in range(0, bin.columns, lanes):
                across = simd.larger(features.load(row + min(column, bin.columns - lanes), lanes), across)
        if simd.highest(across) != 0:  # only the order of the cells decides between 0 and -0
            return simd.fold(across, simd.larger)
    best, row = lowest(1, features), end
    while row > bin.start:  # backwards, as in ``maximum``
        row -= width
        at = row + bin.columns
        while at > row:
            at -= 1
            best = simd.larger(features.load(at, 1), best)
    return best


class _Region(NamedTuple):
    """A rectangle of a map's cells."""

    top: int
    left: int
    rows: int
    columns: int


class _Block(NamedTuple):
    """Neighbouring channels that are pooled together, and the memory for that."""

    first: int
    channels: int
    lanes: int  # of the vector that holds them
    cells: Tensor  # a region of their map, with channels last
    staged: Tensor  # a vector for each bin that is pooled but not yet written


def _pool_transposed(
    start: int, stop: int, features: Tensor, y: Tensor, rois: Rois, sizes: Sizes, whole_maps: bool, lanes: int
) -> None:
    """An item is a block of channels for a group of boxes. It is transposed, pooled, and transposed back.

    With ``whole_maps``, a run of boxes shares one transposed map. Otherwise each transposes only its own cells.
    """
    count, whole_map = y.shape[0], _Region(0, 0, sizes.height, sizes.width)
    most_cells = sizes.height * sizes.width if whole_maps else _largest_region(rois, count, sizes)
    cells = kernels.scratch(most_cells * min(lanes, sizes.channels) + lanes, computed_type(y))
    staged = kernels.local(_STAGED_BINS * block_lanes(y), computed_type(y))
    columns, groups = new_columns(sizes), ceiling(count, _BOXES_A_TASK)
    for item in range(start, stop):
        channel, first_box = item // groups * lanes, item % groups * _BOXES_A_TASK
        block, transposed_image = _Block(channel, min(lanes, sizes.channels - channel), lanes, cells, staged), -1
        for index in range(first_box, min(first_box + _BOXES_A_TASK, count)):
            box = read_box(rois, index)
            region = whole_map if whole_maps else _region_of(box, sizes)
            if not whole_maps or box.image != transposed_image:
                _transpose_region(block, features, box.image, region, sizes)
                transposed_image = box.image
            find_columns(columns, box, sizes)
            _pool_box(block, region, box, columns, sizes, y, index)


def _region_of(box: Box, sizes: Sizes) -> _Region:
    """The cells that a box's bins read."""
    height, width, _, pooled_h, pooled_w = sizes
    top, _ = bin_range(0, pooled_h, box.top, box.bottom, height)
    _, bottom = bin_range(pooled_h - 1, pooled_h, box.top, box.bottom, height)
    left, _ = bin_range(0, pooled_w, box.left, box.right, width)
    _, right = bin_range(pooled_w - 1, pooled_w, box.left, box.right, width)
    return _Region(top, left, bottom - top, right - left)


def _largest_region(rois: Rois, count: int, sizes: Sizes) -> int:
    most_cells = 0
    for index in range(count):
        region = _region_of(read_box(rois, index), sizes)
        most_cells = max(most_cells, region.rows * region.columns)
    return most_cells


def _transpose_region(block: _Block, features: Tensor, image: int, region: _Region, sizes: Sizes) -> None:
    """Fill ``block.cells``."""
    plane_size = sizes.height * sizes.width
    start = (image * sizes.channels + block.first) * plane_size + region.top * sizes.width + region.left
    rows, length = region.rows, region.columns
    if length == sizes.width:  # whole rows lie end to end, like one long row
        rows, length = 1, rows * length
    for row in range(rows):
        written, read = row * length * block.channels, start + row * sizes.width
        transpose(block.cells, written, block.channels, features, read, plane_size, block.channels, length)


def _pool_box(block: _Block, region: _Region, box: Box, columns: Columns, sizes: Sizes, y: Tensor, index: int) -> None:
    """Pool the box ``index`` from ``block.cells``, which holds ``region``, and write its bins with channels first."""
    grid, bins = Grid(block.cells, region.columns * block.channels, block.channels, 1), sizes.pooled_h * sizes.pooled_w
    narrow, wide = simd.width(y), block_lanes(y)
    written, waiting = (index * sizes.channels + block.first) * bins, 0
    for i in range(sizes.pooled_h):
        top, bottom = bin_range(i, sizes.pooled_h, box.top, box.bottom, sizes.height)
        for j in range(sizes.pooled_w):
            start = (top - region.top) * grid.row_step + (columns.starts[j] - region.left) * grid.column_step
            bin = Bin(start, bottom - top, columns.widths[j])
            if block.lanes == wide:
                block.staged.store(waiting * wide, maximum(grid, bin, 0, lowest(wide, y)))
            else:
                block.staged.store(waiting * narrow, maximum(grid, bin, 0, lowest(narrow, y)))
            for offset in range(0, block.channels, LINE // y.itemsize):  # the lines that these results will fill
                y.prefetch(written + waiting * block.channels + offset)
            waiting += 1
            if waiting == _STAGED_BINS or i * sizes.pooled_w + j == bins - 1:
                transpose(y, written, bins, block.staged, 0, block.lanes, waiting, block.channels)
                written, waiting = written + waiting, 0
