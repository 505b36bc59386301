"""ROIPooling."""

import itertools
import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ort_lite import Builder, TensorSpec, kernels, onnx_op, require, simd
from ort_lite.ops._shared import LINE, Float, ceiling, lowest_finite, transpose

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
    channels = np.arange(maps.shape[3] if pooled.size else 0)
    with np.errstate(all="ignore"):
        boxes = [_read_box(rois.ravel(), box, scale, box_order == "xyxy", len(maps)) for box in range(len(rois))]
    for box, (image, top, left, bottom, right) in enumerate(boxes if pooled.size else ()):
        rows = [slice(*_bin(i, pooled_h, top, bottom, maps.shape[1])) for i in range(pooled_h)]
        columns = [slice(*_bin(j, pooled_w, left, right, maps.shape[2])) for j in range(pooled_w)]
        for i, j in itertools.product(range(pooled_h), range(pooled_w)):
            cells = maps[image, rows[i], columns[j]].reshape(-1, len(channels))[::-1]
            if len(cells):  # between 0 and -0 the last wins, as in MaxRoiPool
                pooled[box, i, j] = cells[cells.argmax(0), channels]
    return pooled if layout == "NHWC" else pooled.transpose(0, 3, 1, 2)


def _check(features: Any, rois: Any, pooled_h: int, pooled_w: int, scale: float) -> None:
    require(pooled_h >= 1, "pooled_h is {}, but must be 1 or more", pooled_h)
    require(pooled_w >= 1, "pooled_w is {}, but must be 1 or more", pooled_w)
    require(0 < scale < math.inf, "scale is {}, but must be finite and above 0", scale)
    require(features.ndim == 4, "features has the shape {}, but must have rank 4", features.shape)
    require(rois.ndim == 2 and rois.shape[1] == 5, "rois has the shape {}, but must be [R, 5]", rois.shape)


def _read_box(rois: Any, box: int, scale: float, x_first: bool, images: int) -> tuple[int, int, int, int, int]:
    """The image, and the top, left, bottom and right cells, all inclusive."""
    image = np.float64(rois[5 * box])
    require(
        -1 < image < images and images > 0,
        "box {} has the batch index {}, but must be in [0, {})",
        box,
        image,
        images,
    )
    y, x = (2, 1) if x_first else (1, 2)
    top, left = _corner(rois, box, y, scale), _corner(rois, box, x, scale)
    return int(image), top, left, _corner(rois, box, y + 2, scale), _corner(rois, box, x + 2, scale)


def _corner(rois: Any, box: int, column: int, scale: float) -> int:
    corner = np.float64(np.float32(rois[5 * box + column]) * np.float32(scale))
    message = "box {} has the scaled corner {}, but must be finite and at most 2**29 in size"
    require(abs(corner) <= _LARGEST_CORNER, message, box, corner)
    return int(corner + 0.5) if corner >= 0 else int(corner - 0.5)


def _bin(position: int, bins: int, first: int, last: int, size: int) -> tuple[int, int]:
    step = np.float32(max(last - first + 1, 1)) / np.float32(bins)
    start, end = int(np.float32(position) * step), np.float32(position + 1) * step
    stop = int(end) + int(int(end) < end)
    return min(max(first + start, 0), size), min(max(first + stop, 0), size)


@roi_pooling.shape
def _shape(features: TensorSpec, rois: TensorSpec, *, pooled_h: int, pooled_w: int, scale: float, layout: str) -> Any:
    _check(features, rois, pooled_h, pooled_w, scale)
    if rois.value is not None and isinstance(features.shape[0], int):
        with np.errstate(all="ignore"):
            for box in range(len(rois.value)):
                _read_box(rois.value.ravel(), box, scale, False, features.shape[0])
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


_REGISTERS = 8  # of channels pooled at once
_STAGED_BINS = 64
_MOST_PLANES = 8  # channels that are quicker to pool one by one than to turn; half as many under deep boxes
_MOST_TURNED = 40  # cells for each bin; turning more costs more than it saves
_BOXES_A_TASK = 512
_DEEP_COVER = 8  # times that boxes must cover a map to repay finding its squares


@roi_pooling.kernel
def _resize(
    features: Any, rois: Any, out: Any, *, pooled_h: int, pooled_w: int, scale: float, box_order: Any, layout: Any
) -> None:
    _check(features, rois, pooled_h, pooled_w, scale)
    shape, count, channels_last = features.shape, rois.shape[0], layout == "NHWC"
    height, width, channels = (shape[1], shape[2], shape[3]) if channels_last else (shape[2], shape[3], shape[1])
    boxes, sizes = (rois, scale, box_order == "xyxy", shape[0]), (height, width, channels, pooled_h, pooled_w)
    covered, runs, end = 0.0, 0, 0
    while end < count:
        _, end, cells = _run_of_boxes(boxes, end, height, width)
        covered, runs = covered + cells, runs + 1
    y = out.allocate((count, pooled_h, pooled_w, channels) if channels_last else (count, channels, pooled_h, pooled_w))
    if y.size == 0:
        return
    cost = int(covered / count) + 4 * pooled_h * pooled_w  # of one channel of one box
    narrow, wide = simd.width(features), _REGISTERS * simd.width(features)
    is_deep = min(height, width) > 1 and covered > _DEEP_COVER * runs * height * width
    if channels_last and channels > 1:
        _pool_channels_last(features, y, boxes, sizes, cost * max(channels, 4 * narrow) // pooled_h, is_deep)
        return
    groups = ceiling(count, _BOXES_A_TASK)
    in_maps = float((runs + groups - 1) * height * width)
    has_few_channels = channels <= (_MOST_PLANES // 2 if is_deep else _MOST_PLANES)
    if has_few_channels or min(covered, in_maps) > _MOST_TURNED * count * pooled_h * pooled_w:
        kernels.parallel(_pool_planes, count * channels, 2 * cost, features, y, boxes, sizes)
        return
    lanes = wide if channels > wide else narrow
    items, item_cost = groups * ceiling(channels, lanes), cost * lanes * min(count, _BOXES_A_TASK)
    kernels.parallel(_pool_repacked, items, item_cost, features, y, boxes, sizes, covered > in_maps, lanes)


def _run_of_boxes(boxes: Any, first: int, height: int, width: int) -> tuple[int, int, float]:
    """The image of the box ``first``, the end of the boxes that follow on it, and the cells that they cover."""
    shared, covered = -1, 0.0
    for box in range(first, boxes[0].shape[0]):
        image, top, left, bottom, right = _read_box(boxes[0], box, boxes[1], boxes[2], boxes[3])
        if box > first and image != shared:
            return shared, box, covered
        shared = image
        covered += min(max(bottom - top, 0) + 1, height) * min(max(right - left, 0) + 1, width)
    return shared, boxes[0].shape[0], covered


@kernels.inline
def _start(lanes: int, x: Any) -> Any:
    return simd.full(lanes, lowest_finite(x.dtype), x.dtype)


def _maximum(cells: Any, start: int, rows: int, columns: int, steps: Any, side: int, lowest: Any) -> Any:
    """Of one bin, for a vector of channels. Spare lanes read on into the next cell, unused.

    Each cell holds the maximum of the square of that ``side`` which starts at it.
    """
    if rows <= 0 or columns <= 0:
        return np.zeros_like(lowest)
    best, row = lowest, start + rows * steps[0]
    while row > start:  # backwards, so that the last of equal values wins
        row = max(row - side * steps[0], start)
        at = row + columns * steps[1]
        while at > row:
            at = max(at - side * steps[1], row)
            best = simd.larger(cells.load(at, best.lanes, cells.size - at), best)
    return best


def _find_edges(edges: Any, first: int, last: int, size: int) -> None:
    """Where each column of bins starts, and how wide it is: the same for every row of a box."""
    for j in range(edges.size // 2):
        column, end = _bin(j, edges.size // 2, first, last, size)
        edges[2 * j], edges[2 * j + 1] = column, end - column


def _pool_planes(start: int, stop: int, features: Any, y: Any, boxes: Any, sizes: Any) -> None:
    """Turning would not pay, so an item is one channel of one box, pooled where it lies."""
    height, width, channels, pooled_h, pooled_w = sizes
    edges, image, top, bottom, channel = kernels.scratch(2 * pooled_w, np.int64), 0, 0, 0, channels
    for item in range(start, stop):
        if channel == channels:
            box, channel = divmod(item, channels)
            image, top, left, bottom, right = _read_box(boxes[0], box, boxes[1], boxes[2], boxes[3])
            _find_edges(edges, left, right, width)
        for i in range(pooled_h):
            row, row_end = _bin(i, pooled_h, top, bottom, height)
            read, written = ((image * channels + channel) * height + row) * width, (item * pooled_h + i) * pooled_w
            for j in range(pooled_w):
                best = _plane_maximum(features, read + edges[2 * j], row_end - row, edges[2 * j + 1], width)
                y.store(written + j, best)
        channel += 1


def _plane_maximum(plane: Any, start: int, rows: int, columns: int, width: int) -> Any:
    best, row = _start(1, plane), start + rows * width
    if rows <= 0 or columns <= 0:
        return np.zeros_like(best)
    lanes = simd.width(plane)
    if columns >= lanes:
        across = _start(lanes, plane)
        for first in range(start, row, width):
            for column in range(0, columns, lanes):
                across = simd.larger(plane.load(first + min(column, columns - lanes), lanes), across)
        if simd.highest(across) != 0:  # only the order of the cells decides between 0 and -0
            return simd.fold(across, simd.larger)
    while row > start:  # backwards, as in _maximum
        row -= width
        at = row + columns
        while at > row:
            at -= 1
            best = simd.larger(plane.load(at, 1), best)
    return best


def _pool_channels_last(features: Any, y: Any, boxes: Any, sizes: Any, row_cost: int, is_deep: bool) -> None:
    """Where boxes lie deep on a map, they share the maxima of its 2 by 2 squares, and read a third as much."""
    height, width, channels, pooled_h, _ = sizes
    map_size, first = height * width * channels, 0
    squares, usable = kernels.scratch(map_size if is_deep else 0, features.dtype), kernels.scratch(1, np.bool_)
    while first < y.shape[0]:
        end, usable[0] = y.shape[0], is_deep
        if is_deep:
            image, end, _ = _run_of_boxes(boxes, first, height, width)
            cells = features.window(image * map_size, map_size)
            kernels.parallel(_find_squares, height - 1, 2 * width * channels, cells, squares, usable, sizes)
        maps = (features, squares.window(0, map_size if usable[0] else 0))
        kernels.parallel(_pool_rows, (end - first) * pooled_h, row_cost, first * pooled_h, maps, y, boxes, sizes)
        first = end


def _find_squares(start: int, stop: int, cells: Any, squares: Any, usable: Any, sizes: Any) -> None:
    lanes, step, row_step = 2 * simd.width(cells), sizes[2], sizes[1] * sizes[2]
    end, has_minus_zero = stop * row_step - step, simd.full(lanes, False, np.bool_)
    for at in range(start * row_step, end, lanes):
        best = _start(lanes, cells)
        for offset in (row_step + step, row_step, step, 0):
            best = simd.larger(cells.load(at + offset, lanes, end - at), best)
        has_minus_zero = has_minus_zero | ((best == 0) & (np.copysign(1, best) < 0))
        squares.store(at, best, end - at)
    if simd.any_of(has_minus_zero):  # squares are not in the order of their cells, which decides between 0 and -0
        usable[0] = False


def _pool_rows(start: int, stop: int, skipped: int, maps: Any, y: Any, boxes: Any, sizes: Any) -> None:
    """An item is one row of bins, and vectors come straight from the map."""
    features, squares = maps
    height, width, channels, pooled_h, pooled_w = sizes
    narrow, wide = simd.width(y), _REGISTERS * simd.width(y)
    end, steps = (skipped + stop) * pooled_w * channels, (width * channels, channels)
    edges, image, top, bottom, i = kernels.scratch(2 * pooled_w, np.int64), 0, 0, 0, pooled_h
    for item in range(skipped + start, skipped + stop):
        if i == pooled_h:
            box, i = divmod(item, pooled_h)
            image, top, left, bottom, right = _read_box(boxes[0], box, boxes[1], boxes[2], boxes[3])
            _find_edges(edges, left, right, width)
        row, row_end = _bin(i, pooled_h, top, bottom, height)
        whole_map = features.window(image * height * steps[0], height * steps[0])
        for j in range(pooled_w):
            column, columns, rows = edges[2 * j], edges[2 * j + 1], row_end - row
            cells, side = (squares, 2) if squares.size > 0 and min(rows, columns) > 1 else (whole_map, 1)
            read, written = (row * width + column) * channels, (item * pooled_w + j) * channels
            for next_channel in range(0, channels if channels >= wide else 0, wide):
                channel = min(next_channel, channels - wide)
                best = _maximum(cells, read + channel, rows, columns, steps, side, _start(wide, y))
                if channels * y.itemsize % LINE:
                    y.store(written + channel, best)
                else:
                    y.stream(written + channel, best)
            for channel in range(0, channels if channels < wide else 0, narrow):
                few = _maximum(cells, read + channel, rows, columns, steps, side, _start(narrow, y))
                y.store(written + channel, few, end - written - channel)
        i += 1


def _cells_of(corners: Any, sizes: Any) -> tuple[int, int, int, int]:
    """The first row and column that a box's bins read, and how many of each."""
    _, top, left, bottom, right = corners
    height, width, _, pooled_h, pooled_w = sizes
    row, row_end = _bin(0, pooled_h, top, bottom, height)[0], _bin(pooled_h - 1, pooled_h, top, bottom, height)[1]
    column, column_end = _bin(0, pooled_w, left, right, width)[0], _bin(pooled_w - 1, pooled_w, left, right, width)[1]
    return row, column, row_end - row, column_end - column


def _pool_repacked(
    start: int, stop: int, features: Any, y: Any, boxes: Any, sizes: Any, whole_maps: bool, lanes: int
) -> None:
    """Channels are first, so a block of them is turned channels-last, pooled, and turned back.

    Boxes that overlap much share one turned map; otherwise only the cells of each box are turned.
    """
    height, width, channels, pooled_h, pooled_w = sizes
    narrow, wide = simd.width(y), _REGISTERS * simd.width(y)
    count, bins, lowest = y.shape[0], pooled_h * pooled_w, _start(wide, y)
    most = height * width if whole_maps else 0
    for box in range(0 if whole_maps else count):
        _, _, rows, columns = _cells_of(_read_box(boxes[0], box, boxes[1], boxes[2], boxes[3]), sizes)
        most = max(most, rows * columns)
    cells = kernels.scratch(most * min(lanes, channels) + lanes, lowest.dtype)
    staged, edges = kernels.local(_STAGED_BINS * wide, lowest.dtype), kernels.scratch(2 * pooled_w, np.int64)
    groups = ceiling(count, _BOXES_A_TASK)
    for item in range(start, stop):
        channel, first_box, turned = item // groups * lanes, item % groups * _BOXES_A_TASK, -1
        block = min(lanes, channels - channel)
        for box in range(first_box, min(first_box + _BOXES_A_TASK, count)):
            image, top, left, bottom, right = corners = _read_box(boxes[0], box, boxes[1], boxes[2], boxes[3])
            read, origin, pitch = (image * channels + channel) * height * width, 0, width
            _find_edges(edges, left, right, width)
            if not whole_maps:
                first_row, first, rows, pitch = _cells_of(corners, sizes)
                origin = first_row * pitch + first
                for row in range(rows):
                    at = read + (first_row + row) * width + first
                    transpose(cells, row * pitch * block, block, features, at, height * width, block, pitch)
            elif image != turned:
                transpose(cells, 0, block, features, read, height * width, block, height * width)
                turned = image
            written, filled, steps = (box * channels + channel) * bins, 0, (pitch * block, block)
            for i in range(pooled_h):
                row, row_end = _bin(i, pooled_h, top, bottom, height)
                for j in range(pooled_w):
                    at, rows, columns = (row * pitch + edges[2 * j] - origin) * block, row_end - row, edges[2 * j + 1]
                    if lanes == wide:
                        staged.store(filled * lanes, _maximum(cells, at, rows, columns, steps, 1, lowest))
                    else:
                        few = _maximum(cells, at, rows, columns, steps, 1, simd.take(lowest, 0, narrow))
                        staged.store(filled * lanes, few)
                    filled += 1
                    if filled == _STAGED_BINS or i * pooled_w + j == bins - 1:
                        transpose(y, written, bins, staged, 0, lanes, filled, block)
                        written, filled = written + filled, 0
