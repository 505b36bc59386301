"""RoiAlign's kernel. A vector holds channels, so that they share the work of placing each sample."""

from typing import NamedTuple

import numpy as np

from ort_lite import kernels, simd
from ort_lite.kernels import Output, Tensor
from ort_lite.ops._foreign.roi_boxes import LOWEST, Box, Pooling, check, on_map, position, read_box
from ort_lite.ops._foreign.roi_planes import pool_planes
from ort_lite.ops._shared import ceiling, transpose
from ort_lite.simd import Vector

_PIXELS_FOR_A_SAMPLE = 3  # transposing this many costs about what one sample gains by it
_PIXELS_A_TASK = 256
_WIDE, _GATHERED = 64, 8  # lanes, with channels last and with channels first


class _Maps(NamedTuple):
    cells: Tensor
    images: int
    channels: int
    height: int
    width: int


def align(x: Tensor, rois: Tensor, out: Output, how: Pooling) -> None:
    check(x, rois, how)
    maps, count = _Maps(x, x.shape[0], x.shape[1], x.shape[2], x.shape[3]), rois.shape[0]
    samples = 0
    for index in range(count):  # this checks every box too
        box = read_box(rois, index, maps.images, how)
        samples += how.rows * how.columns * box.down.samples * box.across.samples
    y = out.allocate((count, maps.channels, how.rows, how.columns))
    if y.size == 0:
        return
    cost, plane = 32 * (samples // count + how.rows * how.columns), maps.height * maps.width
    if maps.channels > _GATHERED and samples * _PIXELS_FOR_A_SAMPLE > maps.images * plane:
        cells = kernels.scratch(x.size + _WIDE, np.float32)  # the last vector reads past its channels
        tasks = maps.images * ceiling(plane, _PIXELS_A_TASK)
        kernels.parallel(_put_channels_last, tasks, _PIXELS_A_TASK * maps.channels, maps, cells)
        transposed = _Maps(cells, maps.images, maps.channels, maps.height, maps.width)
        kernels.parallel(_pool, count * ceiling(maps.channels, _WIDE), cost, transposed, rois, y, how, lanes=_WIDE)
    elif maps.channels > 2:
        kernels.parallel(_pool, count * ceiling(maps.channels, _GATHERED), cost, maps, rois, y, how, lanes=_GATHERED)
    else:
        kernels.parallel(pool_planes, count * maps.channels, cost, x, rois, y, how)


def _put_channels_last(start: int, stop: int, maps: _Maps, cells: Tensor) -> None:
    plane, channels = maps.height * maps.width, maps.channels
    for task in range(start, stop):
        image, part = divmod(task, ceiling(plane, _PIXELS_A_TASK))
        first, pixel = image * channels * plane, part * _PIXELS_A_TASK
        pixels = min(_PIXELS_A_TASK, plane - pixel)
        transpose(cells, first + pixel * channels, channels, maps.cells, first + pixel, plane, channels, pixels)


def _pool(start: int, stop: int, maps: _Maps, rois: Tensor, y: Tensor, how: Pooling, lanes: int) -> None:
    """An item is one vector of channels for one box."""
    bins = how.rows * how.columns
    staged, nothing = kernels.scratch(bins * lanes, np.float32), simd.full(lanes, 0, np.float32)
    for item in range(start, stop):
        index, block = divmod(item, ceiling(maps.channels, lanes))
        box, channel = read_box(rois, index, maps.images, how), block * lanes
        for row in range(how.rows):
            for column in range(how.columns):
                pooled = _bin(maps, box, row, column, channel, how.takes_maximum, nothing)
                staged.store((row * how.columns + column) * lanes, pooled)
        written = (index * maps.channels + channel) * bins
        transpose(y, written, bins, staged, 0, lanes, bins, min(lanes, maps.channels - channel))


def _bin(maps: _Maps, box: Box, row: int, column: int, channel: int, takes_maximum: bool, nothing: Vector) -> Vector:
    pooled = nothing + LOWEST if takes_maximum else nothing
    for down in range(box.down.samples):
        line, depth = nothing, position(box.down, np.float32(row), down)
        for across in range(box.across.samples):
            y, x = on_map(box, depth, position(box.across, np.float32(column), across))
            is_near = -1 <= y <= maps.height and -1 <= x <= maps.width
            sample = _sample(maps, box.image, y, x, channel, nothing) if is_near else nothing
            if takes_maximum:
                pooled = simd.larger(sample, pooled)
            else:
                line = line + sample
        pooled = pooled + line
    return pooled if takes_maximum else pooled / max(box.down.samples * box.across.samples, 1)


def _sample(maps: _Maps, image: int, y: np.float32, x: np.float32, channel: int, like: Vector) -> Vector:
    top, bottom, low = _neighbours(y, maps.height)
    left, right, far = _neighbours(x, maps.width)
    high, near = np.float32(1) - low, np.float32(1) - far
    total = _channels(maps, image, top * maps.width + left, channel, like) * (high * near)
    total = total + _channels(maps, image, top * maps.width + right, channel, like) * (high * far)
    total = total + _channels(maps, image, bottom * maps.width + left, channel, like) * (low * near)
    return total + _channels(maps, image, bottom * maps.width + right, channel, like) * (low * far)


def _neighbours(at: np.float32, size: int) -> tuple[int, int, np.float32]:
    """The pixels before and after a position that is clamped to the map, and the second one's weight."""
    at = max(at, np.float32(0))
    before = int(at)
    if before >= size - 1:
        return size - 1, size - 1, np.float32(0)
    return before, before + 1, at - np.float32(before)


@kernels.inline
def _channels(maps: _Maps, image: int, pixel: int, channel: int, like: Vector) -> Vector:
    """Lanes past the last channel hold any value."""
    plane = maps.height * maps.width
    if like.lanes == _WIDE:
        return maps.cells.load((image * plane + pixel) * maps.channels + channel, _WIDE)
    planes = [image * maps.channels + np.minimum(channel + lane, maps.channels - 1) for lane in range(like.lanes)]
    return simd.join([maps.cells.load(first * plane + pixel, 1) for first in planes])
