"""Reading a map between its pixels.

``maps`` is ``[images, height, width, channels]``, or a volume with a depth before the height. A point has an array for
each of those axes. They broadcast with ``image``, and the channels follow their axes.
"""

import functools
import itertools
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def pixels(maps: Array, image: Array | int, *point: Array) -> Array:
    """The point is whole numbers, held as floats. A pixel outside the map is 0."""
    axes = list(zip(point, maps.shape[1:-1], strict=True))
    inside = functools.reduce(operator.and_, (test for at, size in axes for test in (at >= 0, at < size)))
    nearest = maps[image, *(at.astype(np.int32).clip(0, size - 1) for at, size in axes)]
    return np.where(inside[..., None], nearest, 0)


def linear(maps: Array, image: Array | int, *point: Array) -> Array:
    """Bilinear in a map, and trilinear in a volume."""
    taps = []
    for given, size in zip(point, maps.shape[1:-1], strict=True):
        at = given.clip(-2, size + 1)  # so that an infinity lies outside like any other
        before = np.floor(at)
        taps.append([(before, 1 - (at - before)), (before + 1, at - before)])
    corners = [
        pixels(maps, image, *corner) * functools.reduce(operator.mul, weights)[..., None]
        for corner, weights in (zip(*chosen, strict=True) for chosen in itertools.product(*taps))
    ]
    return sum(corners[1:], corners[0])
