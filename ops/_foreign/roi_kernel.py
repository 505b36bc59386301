"""RoiAlign's kernel.

A vector holds channels, which share the work of placing each sample. Where there are too few to fill one, as in a
mask, it holds the bins of a row.
"""

from typing import Any, NamedTuple

import numpy as np

from ort_lite import kernels, simd
from ort_lite.kernels import Output, Tensor
from ort_lite.ops._foreign.roi_boxes import LOWEST, Box, Pooling, check, on_map, position, read_box
from ort_lite.ops._shared import ceiling, transpose, where
from ort_lite.simd import Vector

_PIXELS_FOR_A_SAMPLE = 3  # transposing this many costs about what one sample gains by it
_PIXELS_A_TASK = 256
_WIDE, _GATHERED = 64, 8  # lanes, with channels last and with channels first
_BINS = 8  # lanes, where they hold bins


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
        kernels.parallel(_pool_planes, count * maps.channels, cost, maps, rois, y, how)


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
                pooled = _bin(_sample_channels, maps, box, row, np.float32(column), channel, how.takes_maximum, nothing)
                staged.store((row * how.columns + column) * lanes, pooled)
        written = (index * maps.channels + channel) * bins
        transpose(y, written, bins, staged, 0, lanes, bins, min(lanes, maps.channels - channel))


def _pool_planes(start: int, stop: int, maps: _Maps, rois: Tensor, y: Tensor, how: Pooling) -> None:
    """An item is one channel of one box."""
    nothing = simd.full(_BINS, 0, np.float32)
    for item in range(start, stop):
        index, channel = divmod(item, maps.channels)
        box = read_box(rois, index, maps.images, how)
        for row in range(how.rows):
            for column in range(0, how.columns, _BINS):
                columns = (simd.arange(_BINS, np.int64) + column).astype(np.float32)
                pooled = _bin(_sample_plane, maps, box, row, columns, channel, how.takes_maximum, nothing)
                y.store((item * how.rows + row) * how.columns + column, pooled, how.columns - column)


def _bin(
    take: Any, maps: _Maps, box: Box, row: int, column: Any, channel: int, takes_maximum: bool, nothing: Vector
) -> Vector:
    """The maximum or the mean of a bin's samples. ``column`` is a float32, or a vector of them."""
    pooled = nothing + LOWEST if takes_maximum else nothing
    for down in range(box.down.samples):
        line, depth = nothing, position(box.down, np.float32(row), down)
        for across in range(box.across.samples):
            y, x = on_map(box, depth, position(box.across, column, across))
            sample = take(maps, box.image, y, x, channel, nothing)
            if takes_maximum:
                pooled = simd.larger(sample, pooled)
            else:
                line = line + sample
        pooled = pooled + line
    return pooled if takes_maximum else pooled / max(box.down.samples * box.across.samples, 1)


def _sample_channels(maps: _Maps, image: int, y: np.float32, x: np.float32, channel: int, nothing: Vector) -> Vector:
    if not (-1 <= y <= maps.height and -1 <= x <= maps.width):
        return nothing
    return _bilinear(_channels, maps, image, _neighbours(y, maps.height), _neighbours(x, maps.width), channel, nothing)


def _sample_plane(maps: _Maps, image: int, y: Vector, x: Vector, channel: int, nothing: Vector) -> Vector:
    is_near = (y >= -1) & (y <= maps.height) & (x >= -1) & (x <= maps.width)
    rows, columns = _vector_neighbours(y, maps.height), _vector_neighbours(x, maps.width)
    return where(is_near, _bilinear(_pixels, maps, image, rows, columns, channel, nothing), nothing)


@kernels.inline
def _bilinear(read: Any, maps: _Maps, image: int, rows: Any, columns: Any, channel: int, like: Vector) -> Vector:
    (top, bottom, low), (left, right, far) = rows, columns
    high, near = 1 - low, 1 - far
    total = read(maps, image, top * maps.width + left, channel, like) * (high * near)
    total = total + read(maps, image, top * maps.width + right, channel, like) * (high * far)
    total = total + read(maps, image, bottom * maps.width + left, channel, like) * (low * near)
    return total + read(maps, image, bottom * maps.width + right, channel, like) * (low * far)


def _neighbours(at: np.float32, size: int) -> tuple[int, int, np.float32]:
    """The pixels before and after a position that is clamped to the map, and the second one's weight."""
    at = max(at, np.float32(0))
    before = int(at)
    if before >= size - 1:
        return size - 1, size - 1, np.float32(0)
    return before, before + 1, at - np.float32(before)


def _vector_neighbours(at: Vector, size: int) -> tuple[Vector, Vector, Vector]:
    """The same for each lane, without a branch."""
    at = where(at > 0, at, 0)
    whole = at.astype(np.int64)
    is_inside = whole < size - 1
    before = where(is_inside, whole, size - 1)
    return before, where(is_inside, whole + 1, before), where(is_inside, at - np.floor(at), 0)


@kernels.inline
def _pixels(maps: _Maps, image: int, pixels: Vector, channel: int, like: Vector) -> Vector:
    size = maps.height * maps.width
    plane = maps.cells.window((image * maps.channels + channel) * size, size)
    return simd.join([plane.load(simd.lane(pixels, lane), 1) for lane in range(like.lanes)])


@kernels.inline
def _channels(maps: _Maps, image: int, pixel: int, channel: int, like: Vector) -> Vector:
    """Lanes past the last channel hold any value."""
    plane = maps.height * maps.width
    if like.lanes == _WIDE:
        return maps.cells.load((image * plane + pixel) * maps.channels + channel, _WIDE)
    planes = [image * maps.channels + np.minimum(channel + lane, maps.channels - 1) for lane in range(like.lanes)]
    return simd.join([maps.cells.load(first * plane + pixel, 1) for first in planes])
