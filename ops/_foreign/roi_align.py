"""MMCVRoiAlign and MMCVRoIAlignRotated. An upright box is a rotated one with no angle, so they share all else."""

import math
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ort_lite import Builder, TensorSpec, kernels, onnx_op, require, simd
from ort_lite.kernels import Output, Tensor
from ort_lite.ops._foreign.sampling import Array, linear
from ort_lite.ops._shared import Shaped, ceiling, transpose, where
from ort_lite.simd import Vector

Float = TypeVar("Float", np.float32, np.float16)


@onnx_op("ort_lite.foreign::MMCVRoiAlign")
def roi_align(
    x: NDArray[Float],
    rois: NDArray[Float],
    *,
    output_height: int,
    output_width: int,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    mode: str = "avg",
    aligned: int = 1,
) -> NDArray[Float]:
    """Each box is (image, x1, y1, x2, y2). Any ``mode`` but "max" averages."""
    return _pooled(
        x, rois, Pooling(output_height, output_width, spatial_scale, sampling_ratio, aligned, mode == "max", 0)
    )


@onnx_op("ort_lite.foreign::MMCVRoIAlignRotated")
def roi_align_rotated(
    x: NDArray[Float],
    rois: NDArray[Float],
    *,
    output_height: int,
    output_width: int,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: int = 1,
    clockwise: int = 0,
) -> NDArray[Float]:
    """Each box is (image, centre x, centre y, width, height, radians)."""
    turn = -1 if clockwise else 1
    return _pooled(x, rois, Pooling(output_height, output_width, spatial_scale, sampling_ratio, aligned, False, turn))


# Where the samples are taken, for the numpy body and the kernel alike. Positions are float32, as in mmcv.

LOWEST = -10000.0  # what a maximum starts from
_LARGEST_NUMBER = 2.0**29
_MOST_SAMPLES = 2**26  # of one box


class Pooling(NamedTuple):
    rows: int
    columns: int
    scale: float
    sampling_ratio: int
    aligned: int
    takes_maximum: bool
    turn: int  # the sign of the angles, or 0 where boxes have none


class Side(NamedTuple):
    """One axis of a box."""

    start: np.float32
    bin: np.float32
    samples: int  # in a bin


class Box(NamedTuple):
    """Its sides are measured from a point of the map, around which it is turned."""

    image: int
    down: Side
    across: Side
    y: np.float32
    x: np.float32
    sin: np.float32
    cos: np.float32


def check(x: Shaped, rois: Shaped, how: Pooling) -> None:
    require(how.rows >= 1 and how.columns >= 1, "the output is {} by {}, but must not be empty", how.rows, how.columns)
    require(x.ndim == 4, "x has the shape {}, but must be [N, C, H, W]", x.shape)
    require(x.shape[2] > 0 and x.shape[3] > 0, "x has the shape {}, but its maps must not be empty", x.shape)
    numbers = 6 if how.turn else 5
    require(
        rois.ndim == 2 and rois.shape[1] == numbers, "rois has the shape {}, but must be [R, {}]", rois.shape, numbers
    )


def read_box(rois: Any, index: int, images: int, how: Pooling) -> Box:
    """``rois`` is indexed through all its elements."""
    first = index * (6 if how.turn else 5)
    image = np.float64(rois[first])
    require(-1 < image < images and images > 0, "box {} is on image {}, but there are {}", index, image, images)
    shift, zero, half = np.float32(0.5 if how.aligned else 0), np.float32(0), np.float32(0.5)
    x, y = _scaled(rois[first + 1], index, how) - shift, _scaled(rois[first + 2], index, how) - shift
    width, height = _scaled(rois[first + 3], index, how), _scaled(rois[first + 4], index, how)
    if not how.turn:  # those were the far corner
        width, height = width - shift - x, height - shift - y
    if not how.aligned:
        width, height = max(width, np.float32(1)), max(height, np.float32(1))
    down = _side(-height * half if how.turn else y, height, how.rows, how)
    across = _side(-width * half if how.turn else x, width, how.columns, how)
    samples = float(how.rows) * max(down.samples, 1) * how.columns * max(across.samples, 1)
    require(samples <= _MOST_SAMPLES, "box {} needs {} samples, but the limit is 2**26", index, samples)
    if not how.turn:
        return Box(int(image), down, across, zero, zero, zero, np.float32(1))
    angle = np.float64(rois[first + 5]) * how.turn
    require(math.isfinite(angle), "box {} has the angle {}, but it must be finite", index, angle)
    return Box(int(image), down, across, y, x, np.float32(math.sin(angle)), np.float32(math.cos(angle)))


def _scaled(number: Any, index: int, how: Pooling) -> np.float32:
    scaled = np.float32(number) * np.float32(how.scale)
    message = "box {} holds {} once it is scaled, but must be finite and at most 2**29 in size"
    require(abs(scaled) <= _LARGEST_NUMBER, message, index, np.float64(scaled))
    return scaled


def _side(start: np.float32, size: np.float32, bins: int, how: Pooling) -> Side:
    bin = size / np.float32(bins)
    return Side(start, bin, how.sampling_ratio if how.sampling_ratio > 0 else max(math.ceil(bin), 0))


def position(side: Side, bin: Any, sample: Any) -> Any:
    """``bin`` is float32."""
    inside = (np.float32(sample) + np.float32(0.5)) * side.bin / np.float32(side.samples)
    return side.start + bin * side.bin + inside


def on_map(box: Box, down: Any, across: Any) -> tuple[Any, Any]:
    return down * box.cos - across * box.sin + box.y, down * box.sin + across * box.cos + box.x


def _pooled(features: Array, rois: Array, how: Pooling) -> Array:
    """Each bin is the mean, or the maximum, of a grid of samples."""
    check(features, rois, how)
    images, channels, height, width = features.shape
    maps = np.pad(features.transpose(0, 2, 3, 1).astype(np.float32), [(0, 0), (0, 1), (0, 1), (0, 0)], "edge")
    pooled = np.empty((len(rois), how.rows, how.columns, channels), features.dtype)
    for index in range(len(rois)):
        box = read_box(rois.ravel(), index, images, how)
        counts = how.rows, how.columns, box.down.samples, box.across.samples
        row, column, down, across = np.ix_(*(np.arange(count, dtype=np.float32) for count in counts))
        y, x = on_map(box, position(box.down, row, down), position(box.across, column, across))
        is_near = (y >= -1) & (y <= height) & (x >= -1) & (x <= width)
        samples = np.where(is_near[..., None], linear(maps, box.image, y.clip(0, height - 1), x.clip(0, width - 1)), 0)
        if how.takes_maximum:
            pooled[index] = np.fmax.reduce(samples, (2, 3), initial=LOWEST)
        else:
            pooled[index] = samples.sum((2, 3), np.float64) / max(box.down.samples * box.across.samples, 1)
    return pooled.transpose(0, 3, 1, 2)


def _shape(x: TensorSpec, rois: TensorSpec, rows: int, columns: int, turn: int) -> Any:
    check(x, rois, Pooling(rows, columns, 1.0, 0, 1, False, turn))
    return rois.shape[0], x.shape[1], rows, columns


@roi_align.shape
def _upright_shape(x: TensorSpec, rois: TensorSpec, *, output_height: int, output_width: int) -> Any:
    return _shape(x, rois, output_height, output_width, turn=0)


@roi_align_rotated.shape
def _rotated_shape(x: TensorSpec, rois: TensorSpec, *, output_height: int, output_width: int) -> Any:
    return _shape(x, rois, output_height, output_width, turn=1)


@roi_align.standard
def _standard(graph: Builder, x: Any, rois: Any, *, mode: str, aligned: int, **attributes: Any) -> Any:
    """RoiAlign does not check that a box is finite, and may fail on one that is inside out."""
    if mode == "max":
        raise NotImplementedError("RoiAlign takes the maximum of weighted corners, and not that of samples")
    if graph.opset >= 16:
        attributes["coordinate_transformation_mode"] = "half_pixel" if aligned else "output_half_pixel"
    elif aligned:
        raise NotImplementedError("RoiAlign needs opset 16 for aligned boxes")
    attributes["sampling_ratio"] = max(attributes["sampling_ratio"], 0)
    images = graph.call("Cast", graph.call("Gather", rois, np.array(0), axis=1), to=np.int64)
    return graph.call("RoiAlign", x, graph.call("Gather", rois, np.arange(1, 5), axis=1), images, **attributes)


@roi_align.kernel
def _upright_kernel(
    x: Tensor,
    rois: Tensor,
    out: Output,
    *,
    output_height: int,
    output_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    mode: str,
    aligned: int,
) -> None:
    align(x, rois, out, Pooling(output_height, output_width, spatial_scale, sampling_ratio, aligned, mode == "max", 0))


@roi_align_rotated.kernel
def _rotated_kernel(
    x: Tensor,
    rois: Tensor,
    out: Output,
    *,
    output_height: int,
    output_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: int,
    clockwise: int,
) -> None:
    turn = -1 if clockwise else 1
    align(x, rois, out, Pooling(output_height, output_width, spatial_scale, sampling_ratio, aligned, False, turn))


# In the kernel a vector holds channels, which share the work of placing each sample. Where there are too few to fill
# one, as in a mask, it holds the bins of a row.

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
