"""Where RoiAlign takes its samples, for the numpy body and the kernel alike. Positions are float32, as in mmcv."""

import math
from typing import Any, NamedTuple

import numpy as np

from ort_lite import require
from ort_lite.ops._shared import Shaped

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
