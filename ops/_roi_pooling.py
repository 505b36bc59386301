"""ROIPooling."""

import itertools
import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ort_lite import Builder, TensorSpec, kernels, onnx_op, require, simd
from ort_lite.ops._shared import Float, ceiling, transpose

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
_BOXES_A_TASK = 512


@roi_pooling.kernel
def _resize(
    features: Any,
    rois: Any,
    out: Any,
    *,
    pooled_h: int,
    pooled_w: int,
    scale: float,
    box_order: Any,
    layout: Any,
) -> None:
    _check(features, rois, pooled_h, pooled_w, scale)
    shape, count, channels_last = features.shape, rois.shape[0], layout == "NHWC"
    height, width, channels = (shape[1], shape[2], shape[3]) if channels_last else (shape[2], shape[3], shape[1])
    boxes = (rois, scale, box_order == "xyxy", shape[0])
    covered, changes, previous = 0.0, 0, -1
    for box in range(count):
        image, top, left, bottom, right = _read_box(boxes[0], box, boxes[1], boxes[2], boxes[3])
        covered += min(max(bottom - top, 0) + 1, height) * min(max(right - left, 0) + 1, width)
        changes, previous = changes + (image != previous), image
    y = out.allocate((count, pooled_h, pooled_w, channels) if channels_last else (count, channels, pooled_h, pooled_w))
    if y.size == 0:
        return
    sizes = (height, width, channels, pooled_h, pooled_w)
    cost = int(covered / count) + 4 * pooled_h * pooled_w  # of one channel of one box
    narrow, wide = simd.width(features), _REGISTERS * simd.width(features)
    if channels_last:
        row_cost = cost * max(channels, 4 * narrow) // pooled_h
        if channels >= wide:
            kernels.parallel(_pool_in_place, count * pooled_h, row_cost, features, y, boxes, sizes, lanes=wide)
        else:
            kernels.parallel(_pool_in_place, count * pooled_h, row_cost, features, y, boxes, sizes, lanes=narrow)
        return
    groups = ceiling(count, _BOXES_A_TASK)
    whole_maps = covered > (changes + groups - 1) * height * width
    lanes = wide if channels > wide else narrow
    items, item_cost = groups * ceiling(channels, lanes), cost * lanes * min(count, _BOXES_A_TASK)
    if lanes == wide:
        kernels.parallel(_pool_repacked, items, item_cost, features, y, boxes, sizes, whole_maps, lanes=wide)
    else:
        kernels.parallel(_pool_repacked, items, item_cost, features, y, boxes, sizes, whole_maps, lanes=narrow)


@kernels.inline
def _lowest(x: Any) -> float:
    return float(np.finfo(x.dtype).min)


def _maximum(cells: Any, start: int, rows: int, row_step: int, columns: int, step: int, lowest: Any) -> Any:
    """Of one bin, for a vector of channels. Spare lanes read on into the next cell, unused."""
    if rows <= 0 or columns <= 0:
        return np.zeros_like(lowest)
    best = lowest
    for row in range(rows - 1, -1, -1):  # backwards, so that the last of equal values wins
        at = start + row * row_step + (columns - 1) * step
        for _ in range(columns):
            best = simd.larger(cells.load(at, best.lanes, cells.size - at), best)
            at -= step
    return best


def _pool_in_place(start: int, stop: int, features: Any, y: Any, boxes: Any, sizes: Any, lanes: int) -> None:
    """Channels are last, so vectors come straight from the map. An item is one row of bins."""
    height, width, channels, pooled_h, pooled_w = sizes
    lowest = simd.full(lanes, _lowest(features), features.dtype)
    end = stop * pooled_w * channels
    for box in range(start // pooled_h, ceiling(stop, pooled_h)):
        image, top, left, bottom, right = _read_box(boxes[0], box, boxes[1], boxes[2], boxes[3])
        for i in range(max(start - box * pooled_h, 0), min(stop - box * pooled_h, pooled_h)):
            row, row_end = _bin(i, pooled_h, top, bottom, height)
            for j in range(pooled_w):
                column, column_end = _bin(j, pooled_w, left, right, width)
                read = ((image * height + row) * width + column) * channels
                written = ((box * pooled_h + i) * pooled_w + j) * channels
                for next_channel in range(0, channels, lanes):
                    channel = max(0, min(next_channel, channels - lanes))
                    best = _maximum(
                        features,
                        read + channel,
                        row_end - row,
                        width * channels,
                        column_end - column,
                        channels,
                        lowest,
                    )
                    y.store(written + channel, best, end - written - channel)


def _pool_repacked(
    start: int, stop: int, features: Any, y: Any, boxes: Any, sizes: Any, whole_maps: bool, lanes: int
) -> None:
    """Channels are first, so a block of them is turned channels-last, pooled, and turned back.

    Boxes that overlap much share one turned map; otherwise only the cells of each box are turned.
    """
    height, width, channels, pooled_h, pooled_w = sizes
    lowest, count, bins = (
        simd.full(lanes, _lowest(features), features.dtype),
        boxes[0].shape[0],
        pooled_h * pooled_w,
    )
    cells = kernels.scratch(height * width * min(lanes, channels) + lanes, lowest.dtype)
    staged = kernels.local(_STAGED_BINS * lanes, lowest.dtype)
    groups = ceiling(count, _BOXES_A_TASK)
    for item in range(start, stop):
        channel, first_box, turned = item // groups * lanes, item % groups * _BOXES_A_TASK, -1
        block = min(lanes, channels - channel)
        for box in range(first_box, min(first_box + _BOXES_A_TASK, count)):
            image, top, left, bottom, right = _read_box(boxes[0], box, boxes[1], boxes[2], boxes[3])
            read = (image * channels + channel) * height * width
            if not whole_maps:
                first, end = (
                    _bin(0, pooled_w, left, right, width)[0],
                    _bin(pooled_w - 1, pooled_w, left, right, width)[1],
                )
                for row in range(
                    _bin(0, pooled_h, top, bottom, height)[0],
                    _bin(pooled_h - 1, pooled_h, top, bottom, height)[1],
                ):
                    cell = row * width + first
                    transpose(cells, cell * block, block, features, read + cell, height * width, block, end - first)
            elif image != turned:
                transpose(cells, 0, block, features, read, height * width, block, height * width)
                turned = image
            written, filled = (box * channels + channel) * bins, 0
            for i in range(pooled_h):
                row, row_end = _bin(i, pooled_h, top, bottom, height)
                for j in range(pooled_w):
                    column, column_end = _bin(j, pooled_w, left, right, width)
                    best = _maximum(
                        cells,
                        (row * width + column) * block,
                        row_end - row,
                        width * block,
                        column_end - column,
                        block,
                        lowest,
                    )
                    staged.store(filled * lanes, best)
                    filled += 1
                    if filled == _STAGED_BINS or i * pooled_w + j == bins - 1:
                        transpose(y, written, bins, staged, 0, lanes, filled, block)
                        written, filled = written + filled, 0
