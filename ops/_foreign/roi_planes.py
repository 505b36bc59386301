"""RoiAlign of maps with too few channels to fill a vector, such as masks. A vector holds the bins of a row."""

import numpy as np

from ort_lite import kernels, simd
from ort_lite.kernels import Tensor
from ort_lite.ops._foreign.roi_boxes import LOWEST, Box, Pooling, on_map, position, read_box
from ort_lite.ops._shared import where
from ort_lite.simd import Vector

_LANES = 8


def pool_planes(start: int, stop: int, x: Tensor, rois: Tensor, y: Tensor, how: Pooling) -> None:
    """An item is one channel of one box."""
    images, channels, height, width = x.shape[0], x.shape[1], x.shape[2], x.shape[3]
    for item in range(start, stop):
        index, channel = divmod(item, channels)
        box = read_box(rois, index, images, how)
        plane = x.window((box.image * channels + channel) * height * width, height * width)
        for row in range(how.rows):
            for column in range(0, how.columns, _LANES):
                columns = (simd.arange(_LANES, np.int64) + column).astype(np.float32)
                pooled = _bins(plane, height, width, box, row, columns, how.takes_maximum)
                y.store((item * how.rows + row) * how.columns + column, pooled, how.columns - column)


def _bins(plane: Tensor, height: int, width: int, box: Box, row: int, columns: Vector, takes_maximum: bool) -> Vector:
    nothing = simd.full(_LANES, 0, np.float32)
    pooled = nothing + LOWEST if takes_maximum else nothing
    for down in range(box.down.samples):
        line, depth = nothing, position(box.down, np.float32(row), down)
        for across in range(box.across.samples):
            y, x = on_map(box, depth, position(box.across, columns, across))
            is_near = (y >= -1) & (y <= height) & (x >= -1) & (x <= width)
            sample = where(is_near, _samples(plane, height, width, y, x), nothing)
            if takes_maximum:
                pooled = simd.larger(sample, pooled)
            else:
                line = line + sample
        pooled = pooled + line
    return pooled if takes_maximum else pooled / max(box.down.samples * box.across.samples, 1)


def _samples(plane: Tensor, height: int, width: int, y: Vector, x: Vector) -> Vector:
    top, bottom, low = _neighbours(y, height)
    left, right, far = _neighbours(x, width)
    high, near = 1 - low, 1 - far
    total = _pixels(plane, top * width + left) * (high * near)
    total = total + _pixels(plane, top * width + right) * (high * far)
    total = total + _pixels(plane, bottom * width + left) * (low * near)
    return total + _pixels(plane, bottom * width + right) * (low * far)


def _neighbours(at: Vector, size: int) -> tuple[Vector, Vector, Vector]:
    """The pixels before and after positions that are clamped to the map, and the second ones' weights."""
    at = where(at > 0, at, 0)
    whole = at.astype(np.int64)
    is_inside = whole < size - 1
    before = where(is_inside, whole, size - 1)
    return before, where(is_inside, whole + 1, before), where(is_inside, at - np.floor(at), 0)


@kernels.inline
def _pixels(plane: Tensor, pixels: Vector) -> Vector:
    return simd.join([plane.load(simd.lane(pixels, lane), 1) for lane in range(_LANES)])
