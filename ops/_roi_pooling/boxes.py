"""Where boxes and their bins lie on a map. The numpy body and the kernel both read them here."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ort_lite import require
from ort_lite.kernels import Tensor

_LARGEST_CORNER = 2**29


class Rois(NamedTuple):
    """The input ``rois``, and what it takes to read a box from it."""

    numbers: NDArray[Any] | Tensor  # five for each box
    scale: float
    x_first: bool
    images: int


class Box(NamedTuple):
    """In cells of its image's map. It includes its ends, and may reach outside the map."""

    image: int
    top: int
    left: int
    bottom: int
    right: int


def read_box(rois: Rois, index: int) -> Box:
    image, message = np.float64(rois.numbers[5 * index]), "box {} has the batch index {}, but must be in [0, {})"
    require(-1 < image < rois.images and rois.images > 0, message, index, image, rois.images)
    y, x = (2, 1) if rois.x_first else (1, 2)
    top, left = _corner(rois, index, y), _corner(rois, index, x)
    return Box(int(image), top, left, _corner(rois, index, y + 2), _corner(rois, index, x + 2))


def _corner(rois: Rois, index: int, column: int) -> int:
    corner = np.float64(np.float32(rois.numbers[5 * index + column]) * np.float32(rois.scale))
    message = "box {} has the scaled corner {}, but must be finite and at most 2**29 in size"
    require(abs(corner) <= _LARGEST_CORNER, message, index, corner)
    return int(corner + 0.5) if corner >= 0 else int(corner - 0.5)


def bin_range(position: int, bins: int, first: int, last: int, size: int) -> tuple[int, int]:
    """The start and stop of one of the bins that share the cells ``first`` to ``last``, on an axis of ``size``."""
    step = np.float32(max(last - first + 1, 1)) / np.float32(bins)
    start, end = int(np.float32(position) * step), np.float32(position + 1) * step
    stop = int(end) + int(int(end) < end)  # rounded up
    return min(max(first + start, 0), size), min(max(first + stop, 0), size)
