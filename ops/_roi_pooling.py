"""ROIPooling."""

import itertools
import math
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ort_lite import Builder, TensorSpec, kernels, onnx_op, require, simd
from ort_lite.kernels import Output, Tensor
from ort_lite.ops._shared import LINE, Float, Shaped, ceiling, computed_type, lowest_finite, transpose
from ort_lite.simd import Vector

_LARGEST_CORNER = 2**29


@onnx_op("ai.ortlite::ROIPooling")
def roi_pooling(
    features: NDArray[Float],
    rois: NDArray[Float],
    *,
    pooled_h: int,
    pooled_w: int,
    scale: float = 1.0,
    box_order: Literal["yxyx", "xyxy"] = "yxyx",
    layout: Literal["NHWC", "NCHW"] = "NHWC",
) -> NDArray[Float]:
    """The maximum of each of ``pooled_h`` by ``pooled_w`` bins in each box ``[batch, corner, corner]``."""
    _check(features, rois, pooled_h, pooled_w, scale)
    maps = features if layout == "NHWC" else features.transpose(0, 2, 3, 1)
    maps = np.where(maps > -np.inf, maps, np.finfo(maps.dtype).min)
    pooled = np.zeros((len(rois), pooled_h, pooled_w, maps.shape[3]), maps.dtype)
    table = _Rois(rois.ravel(), scale, box_order == "xyxy", len(maps))
    with np.errstate(all="ignore"):
        boxes = [_read_box(table, index) for index in range(len(rois))]
    if pooled.size:
        channels = np.arange(maps.shape[3])
        for box, bins in zip(boxes, pooled, strict=True):
            rows = [slice(*_bin_range(i, pooled_h, box.top, box.bottom, maps.shape[1])) for i in range(pooled_h)]
            columns = [slice(*_bin_range(j, pooled_w, box.left, box.right, maps.shape[2])) for j in range(pooled_w)]
            for i, j in itertools.product(range(pooled_h), range(pooled_w)):
                cells = maps[box.image, rows[i], columns[j]].reshape(-1, len(channels))[::-1]
                if len(cells):  # reversed, since between 0 and -0 the last wins, as in MaxRoiPool
                    bins[i, j] = cells[cells.argmax(0), channels]
    return pooled if layout == "NHWC" else pooled.transpose(0, 3, 1, 2)


def _check(features: Shaped, rois: Shaped, pooled_h: int, pooled_w: int, scale: float) -> None:
    require(pooled_h >= 1, "pooled_h is {}, but must be 1 or more", pooled_h)
    require(pooled_w >= 1, "pooled_w is {}, but must be 1 or more", pooled_w)
    require(0 < scale < math.inf, "scale is {}, but must be finite and above 0", scale)
    require(features.ndim == 4, "features has the shape {}, but must have rank 4", features.shape)
    require(rois.ndim == 2 and rois.shape[1] == 5, "rois has the shape {}, but must be [R, 5]", rois.shape)


class _Rois(NamedTuple):
    """The input ``rois``, and what it takes to read a box from it."""

    numbers: NDArray[Any] | Tensor  # five for each box
    scale: float
    x_first: bool
    images: int


class _Box(NamedTuple):
    """In cells of its image's map. It includes its ends, and may reach outside the map."""

    image: int
    top: int
    left: int
    bottom: int
    right: int


def _read_box(rois: _Rois, index: int) -> _Box:
    image, message = np.float64(rois.numbers[5 * index]), "box {} has the batch index {}, but must be in [0, {})"
    require(-1 < image < rois.images and rois.images > 0, message, index, image, rois.images)
    y, x = (2, 1) if rois.x_first else (1, 2)
    top, left = _corner(rois, index, y), _corner(rois, index, x)
    return _Box(int(image), top, left, _corner(rois, index, y + 2), _corner(rois, index, x + 2))


def _corner(rois: _Rois, index: int, column: int) -> int:
    corner = np.float64(np.float32(rois.numbers[5 * index + column]) * np.float32(rois.scale))
    message = "box {} has the scaled corner {}, but must be finite and at most 2**29 in size"
    require(abs(corner) <= _LARGEST_CORNER, message, index, corner)
    return int(corner + 0.5) if corner >= 0 else int(corner - 0.5)


def _bin_range(position: int, bins: int, first: int, last: int, size: int) -> tuple[int, int]:
    """The start and stop of one of the bins that share the cells ``first`` to ``last``, on an axis of ``size``."""
    step = np.float32(max(last - first + 1, 1)) / np.float32(bins)
    start, end = int(np.float32(position) * step), np.float32(position + 1) * step
    stop = int(end) + int(int(end) < end)  # rounded up
    return min(max(first + start, 0), size), min(max(first + stop, 0), size)


@roi_pooling.shape
def _shape(features: TensorSpec, rois: TensorSpec, *, pooled_h: int, pooled_w: int, scale: float, layout: str) -> Any:
    _check(features, rois, pooled_h, pooled_w, scale)
    if rois.value is not None and isinstance(features.shape[0], int):
        with np.errstate(all="ignore"):
            for index in range(len(rois.value)):
                _read_box(_Rois(rois.value.ravel(), scale, False, features.shape[0]), index)
    if layout == "NHWC":
        return rois.shape[0], pooled_h, pooled_w, features.shape[3]
    return rois.shape[0], features.shape[1], pooled_h, pooled_w


@roi_pooling.standard
def _standard(
    graph: Builder,
    features: Any,
    rois: Any,
    *,
    pooled_h: int,
    pooled_w: int,
    scale: float,
    box_order: str,
    layout: str,
) -> Any:
    """MaxRoiPool computes in float32, may pass on a NaN that ROIPooling skips, and checks no corner."""
    dtype = graph.spec(features).dtype
    if dtype != np.float32:  # the only type that the runtime's MaxRoiPool has
        features, rois = (graph.call("Cast", value, to=np.float32) for value in (features, rois))
    if box_order == "yxyx":
        rois = graph.call("Gather", rois, np.array([0, 2, 1, 4, 3]), axis=1)
    if layout == "NHWC":
        features = graph.call("Transpose", features, perm=[0, 3, 1, 2])
    pooled = graph.call("MaxRoiPool", features, rois, pooled_shape=[pooled_h, pooled_w], spatial_scale=scale)
    if layout == "NHWC":
        pooled = graph.call("Transpose", pooled, perm=[0, 2, 3, 1])
    return pooled if dtype == np.float32 else graph.call("Cast", pooled, to=dtype)


# The kernel pools in one of three ways. With channels last, a vector of channels comes straight from the map. With
# channels first, it transposes the map to get such vectors, or where that would not pay, takes a channel at a time.

_REGISTERS = 8  # of channels pooled at once
_STAGED_BINS = 64  # results that are transposed back at once
_FEW_CHANNELS = 8  # up to this many are quicker to pool one at a time; half as many where boxes overlap much
_MOST_TRANSPOSED = 40  # cells for each bin; transposing more costs more than it saves
_BOXES_A_TASK = 512
_MUCH_OVERLAP = 8  # times that boxes must cover a map to repay finding the maxima of its squares


class _Sizes(NamedTuple):
    height: int
    width: int
    channels: int
    pooled_h: int
    pooled_w: int


class _Grid(NamedTuple):
    """Cells with their channels last. Each holds the maximum of the square of ``side`` cells that starts at it."""

    cells: Tensor
    row_step: int
    column_step: int
    side: int


class _Bin(NamedTuple):
    start: int  # the position of its first element
    rows: int
    columns: int


@roi_pooling.kernel
def _resize(
    features: Tensor,
    rois: Tensor,
    out: Output,
    *,
    pooled_h: int,
    pooled_w: int,
    scale: float,
    box_order: str,
    layout: str,
) -> None:
    _check(features, rois, pooled_h, pooled_w, scale)
    shape, count, channels_last = features.shape, rois.shape[0], layout == "NHWC"
    height, width, channels = (shape[1], shape[2], shape[3]) if channels_last else (shape[2], shape[3], shape[1])
    table = _Rois(rois, scale, box_order == "xyxy", shape[0])
    sizes = _Sizes(height, width, channels, pooled_h, pooled_w)
    covered, runs, end = 0.0, 0, 0
    while end < count:  # this checks every box too
        _, end, cells = _run_of_boxes(table, end, count, sizes)
        covered, runs = covered + cells, runs + 1
    y = out.allocate((count, pooled_h, pooled_w, channels) if channels_last else (count, channels, pooled_h, pooled_w))
    if y.size == 0:
        return
    cost = int(covered / count) + 4 * pooled_h * pooled_w  # of one channel of one box
    narrow, wide = simd.width(features), _REGISTERS * simd.width(features)
    overlaps_much = min(height, width) > 1 and covered > _MUCH_OVERLAP * runs * height * width
    if channels_last and channels > 1:
        _pool_channels_last(features, y, table, sizes, cost * max(channels, 4 * narrow) // pooled_h, overlaps_much)
        return
    groups = ceiling(count, _BOXES_A_TASK)
    in_maps = float((runs + groups - 1) * height * width)  # the cells to transpose, if whole maps are
    has_few_channels = channels <= (_FEW_CHANNELS // 2 if overlaps_much else _FEW_CHANNELS)
    if has_few_channels or min(covered, in_maps) > _MOST_TRANSPOSED * count * pooled_h * pooled_w:
        kernels.parallel(_pool_planes, count * channels, 2 * cost, features, y, table, sizes)
        return
    lanes = wide if channels > wide else narrow
    items, item_cost = groups * ceiling(channels, lanes), cost * lanes * min(count, _BOXES_A_TASK)
    kernels.parallel(_pool_transposed, items, item_cost, features, y, table, sizes, covered > in_maps, lanes)


def _run_of_boxes(rois: _Rois, first: int, count: int, sizes: _Sizes) -> tuple[int, int, float]:
    """A run is consecutive boxes on one image. Gives that image, the run's end, and the cells that it covers."""
    image, covered = -1, 0.0
    for index in range(first, count):
        box = _read_box(rois, index)
        if index > first and box.image != image:
            return image, index, covered
        rows, columns = max(box.bottom - box.top, 0) + 1, max(box.right - box.left, 0) + 1
        image, covered = box.image, covered + min(rows, sizes.height) * min(columns, sizes.width)
    return image, count, covered


class _Columns(NamedTuple):
    """Where each column of a box's bins starts, and how wide it is: the same for every row of them."""

    starts: Tensor
    widths: Tensor


@kernels.inline
def _new_columns(sizes: _Sizes) -> _Columns:
    return _Columns(kernels.scratch(sizes.pooled_w, np.int64), kernels.scratch(sizes.pooled_w, np.int64))


def _find_columns(columns: _Columns, box: _Box, sizes: _Sizes) -> None:
    for j in range(sizes.pooled_w):
        start, stop = _bin_range(j, sizes.pooled_w, box.left, box.right, sizes.width)
        columns.starts[j], columns.widths[j] = start, stop - start


@kernels.inline
def _lowest(lanes: int, x: Tensor) -> Vector:
    return simd.full(lanes, lowest_finite(x.dtype), x.dtype)


def _maximum(grid: _Grid, bin: _Bin, channel: int, lowest: Vector) -> Vector:
    """Of one bin, for a vector of channels. Spare lanes read on into the next cell, unused."""
    if bin.rows <= 0 or bin.columns <= 0:
        return simd.full(lowest.lanes, 0, lowest.dtype)
    start = bin.start + channel
    best, row = lowest, start + bin.rows * grid.row_step
    while row > start:  # backwards, so that the last of equal values wins
        row = max(row - grid.side * grid.row_step, start)
        at = row + bin.columns * grid.column_step
        while at > row:
            at = max(at - grid.side * grid.column_step, row)
            best = simd.larger(grid.cells.load(at, best.lanes, grid.cells.size - at), best)
    return best


# Channels last


def _pool_channels_last(
    features: Tensor, y: Tensor, rois: _Rois, sizes: _Sizes, row_cost: int, overlaps_much: bool
) -> None:
    """Where many boxes overlap, they share the maxima of the map's 2 by 2 squares, and read a third as much."""
    count, row_size = y.shape[0], sizes.width * sizes.channels
    map_size = sizes.height * row_size
    squares, usable = kernels.scratch(map_size if overlaps_much else 0, features.dtype), kernels.scratch(1, np.bool_)
    first = 0
    while first < count:
        end, usable[0] = count, overlaps_much
        if overlaps_much:
            image, end, _ = _run_of_boxes(rois, first, count, sizes)
            cells = features.window(image * map_size, map_size)
            kernels.parallel(_find_squares, sizes.height - 1, 2 * row_size, cells, squares, usable, sizes)
        found = squares.window(0, map_size if usable[0] else 0)
        rows, skipped = (end - first) * sizes.pooled_h, first * sizes.pooled_h
        kernels.parallel(_pool_rows, rows, row_cost, skipped, features, found, y, rois, sizes)
        first = end


def _find_squares(start: int, stop: int, cells: Tensor, squares: Tensor, usable: Tensor, sizes: _Sizes) -> None:
    lanes, step, row_step = 2 * simd.width(cells), sizes.channels, sizes.width * sizes.channels
    end, has_minus_zero = stop * row_step - step, simd.full(lanes, False, np.bool_)
    for at in range(start * row_step, end, lanes):
        best = _lowest(lanes, cells)
        for offset in (row_step + step, row_step, step, 0):
            best = simd.larger(cells.load(at + offset, lanes, end - at), best)
        has_minus_zero = has_minus_zero | ((best == 0) & (np.copysign(1, best) < 0))
        squares.store(at, best, end - at)
    if simd.any_of(has_minus_zero):  # squares are not in the order of their cells, which decides between 0 and -0
        usable[0] = False


def _pool_rows(
    start: int, stop: int, skipped: int, features: Tensor, squares: Tensor, y: Tensor, rois: _Rois, sizes: _Sizes
) -> None:
    """An item is one row of bins, counted from the row ``skipped``. ``squares`` is empty unless it can be used."""
    height, width, channels, pooled_h, pooled_w = sizes
    first, end, row_step, columns = skipped + start, skipped + stop, width * channels, _new_columns(sizes)
    for index in range(first // pooled_h, ceiling(end, pooled_h)):
        box = _read_box(rois, index)
        _find_columns(columns, box, sizes)
        cells = features.window(box.image * height * row_step, height * row_step)
        for item in range(max(first, index * pooled_h), min(end, (index + 1) * pooled_h)):
            top, bottom = _bin_range(item - index * pooled_h, pooled_h, box.top, box.bottom, height)
            for j in range(pooled_w):
                bin = _Bin(top * row_step + columns.starts[j] * channels, bottom - top, columns.widths[j])
                if squares.size > 0 and min(bin.rows, bin.columns) > 1:
                    grid = _Grid(squares, row_step, channels, side=2)
                else:
                    grid = _Grid(cells, row_step, channels, side=1)
                _pool_bin(grid, bin, y, (item * pooled_w + j) * channels, end * pooled_w * channels)


def _pool_bin(grid: _Grid, bin: _Bin, y: Tensor, written: int, end: int) -> None:
    """Every channel of one bin. Spare lanes spill into the next, which is written later, but never past ``end``."""
    channels, narrow, wide = grid.column_step, simd.width(y), _REGISTERS * simd.width(y)
    if channels < wide:
        for channel in range(0, channels, narrow):
            y.store(written + channel, _maximum(grid, bin, channel, _lowest(narrow, y)), end - written - channel)
        return
    for next_channel in range(0, channels, wide):
        channel = min(next_channel, channels - wide)  # the last vector overlaps its neighbour
        best = _maximum(grid, bin, channel, _lowest(wide, y))
        if channels * y.itemsize % LINE == 0:
            y.stream(written + channel, best)
        else:
            y.store(written + channel, best)


# Channels first, one at a time


def _pool_planes(start: int, stop: int, features: Tensor, y: Tensor, rois: _Rois, sizes: _Sizes) -> None:
    """An item is one channel of one box."""
    height, width, channels, pooled_h, pooled_w = sizes
    columns = _new_columns(sizes)
    for index in range(start // channels, ceiling(stop, channels)):
        box = _read_box(rois, index)
        _find_columns(columns, box, sizes)
        for item in range(max(start, index * channels), min(stop, (index + 1) * channels)):
            plane = (box.image * channels + item - index * channels) * height * width
            _pool_plane(features, plane, box, columns, sizes, y, item * pooled_h * pooled_w)


def _pool_plane(
    features: Tensor, plane: int, box: _Box, columns: _Columns, sizes: _Sizes, y: Tensor, written: int
) -> None:
    for i in range(sizes.pooled_h):
        top, bottom = _bin_range(i, sizes.pooled_h, box.top, box.bottom, sizes.height)
        for j in range(sizes.pooled_w):
            bin = _Bin(plane + top * sizes.width + columns.starts[j], bottom - top, columns.widths[j])
            y.store(written + i * sizes.pooled_w + j, _plane_maximum(features, bin, sizes.width))


def _plane_maximum(features: Tensor, bin: _Bin, width: int) -> Vector:
    """Of one bin in one channel, as a vector of one lane."""
    if bin.rows <= 0 or bin.columns <= 0:
        return simd.full(1, 0, features.dtype)
    lanes, end = simd.width(features), bin.start + bin.rows * width
    if bin.columns >= lanes:
        across = _lowest(lanes, features)
        for row in range(bin.start, end, width):
            for column in range(0, bin.columns, lanes):
                across = simd.larger(features.load(row + min(column, bin.columns - lanes), lanes), across)
        if simd.highest(across) != 0:  # only the order of the cells decides between 0 and -0
            return simd.fold(across, simd.larger)
    best, row = _lowest(1, features), end
    while row > bin.start:  # backwards, as in _maximum
        row -= width
        at = row + bin.columns
        while at > row:
            at -= 1
            best = simd.larger(features.load(at, 1), best)
    return best


# Channels first, transposed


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
    start: int, stop: int, features: Tensor, y: Tensor, rois: _Rois, sizes: _Sizes, whole_maps: bool, lanes: int
) -> None:
    """An item is a block of channels for a group of boxes. It is transposed, pooled, and transposed back.

    With ``whole_maps``, a run of boxes shares one transposed map. Otherwise each transposes only its own cells.
    """
    count, whole_map = y.shape[0], _Region(0, 0, sizes.height, sizes.width)
    most_cells = sizes.height * sizes.width if whole_maps else _largest_region(rois, count, sizes)
    cells = kernels.scratch(most_cells * min(lanes, sizes.channels) + lanes, computed_type(y))
    staged = kernels.local(_STAGED_BINS * _REGISTERS * simd.width(y), computed_type(y))
    columns, groups = _new_columns(sizes), ceiling(count, _BOXES_A_TASK)
    for item in range(start, stop):
        channel, first_box = item // groups * lanes, item % groups * _BOXES_A_TASK
        block, transposed_image = _Block(channel, min(lanes, sizes.channels - channel), lanes, cells, staged), -1
        for index in range(first_box, min(first_box + _BOXES_A_TASK, count)):
            box = _read_box(rois, index)
            region = whole_map if whole_maps else _region_of(box, sizes)
            if not whole_maps or box.image != transposed_image:
                _transpose_region(block, features, box.image, region, sizes)
                transposed_image = box.image
            _find_columns(columns, box, sizes)
            _pool_box(block, region, box, columns, sizes, y, index)


def _region_of(box: _Box, sizes: _Sizes) -> _Region:
    """The cells that a box's bins read."""
    height, width, _, pooled_h, pooled_w = sizes
    top, _ = _bin_range(0, pooled_h, box.top, box.bottom, height)
    _, bottom = _bin_range(pooled_h - 1, pooled_h, box.top, box.bottom, height)
    left, _ = _bin_range(0, pooled_w, box.left, box.right, width)
    _, right = _bin_range(pooled_w - 1, pooled_w, box.left, box.right, width)
    return _Region(top, left, bottom - top, right - left)


def _largest_region(rois: _Rois, count: int, sizes: _Sizes) -> int:
    most_cells = 0
    for index in range(count):
        region = _region_of(_read_box(rois, index), sizes)
        most_cells = max(most_cells, region.rows * region.columns)
    return most_cells


def _transpose_region(block: _Block, features: Tensor, image: int, region: _Region, sizes: _Sizes) -> None:
    """Fill ``block.cells``."""
    plane_size = sizes.height * sizes.width
    start = (image * sizes.channels + block.first) * plane_size + region.top * sizes.width + region.left
    rows, length = region.rows, region.columns
    if length == sizes.width:  # whole rows lie end to end, like one long row
        rows, length = 1, rows * length
    for row in range(rows):
        written, read = row * length * block.channels, start + row * sizes.width
        transpose(block.cells, written, block.channels, features, read, plane_size, block.channels, length)


def _pool_box(
    block: _Block, region: _Region, box: _Box, columns: _Columns, sizes: _Sizes, y: Tensor, index: int
) -> None:
    """Pool the box ``index`` from ``block.cells``, which holds ``region``, and write its bins with channels first."""
    grid, bins = _Grid(block.cells, region.columns * block.channels, block.channels, 1), sizes.pooled_h * sizes.pooled_w
    narrow, wide = simd.width(y), _REGISTERS * simd.width(y)
    written, waiting = (index * sizes.channels + block.first) * bins, 0
    for i in range(sizes.pooled_h):
        top, bottom = _bin_range(i, sizes.pooled_h, box.top, box.bottom, sizes.height)
        for j in range(sizes.pooled_w):
            start = (top - region.top) * grid.row_step + (columns.starts[j] - region.left) * grid.column_step
            bin = _Bin(start, bottom - top, columns.widths[j])
            if block.lanes == wide:
                block.staged.store(waiting * wide, _maximum(grid, bin, 0, _lowest(wide, y)))
            else:
                block.staged.store(waiting * narrow, _maximum(grid, bin, 0, _lowest(narrow, y)))
            waiting += 1
            if waiting == _STAGED_BINS or i * sizes.pooled_w + j == bins - 1:
                transpose(y, written, bins, block.staged, 0, block.lanes, waiting, block.channels)
                written, waiting = written + waiting, 0
