"""Reading a map between its pixels.

``maps`` is ``[images, height, width, channels]``. The other arguments broadcast, and the channels follow their axes.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def pixels(maps: Array, image: Array | int, row: Array, column: Array) -> Array:
    """Rows and columns are whole numbers, held as floats. A pixel outside the map is 0."""
    _, height, width, _ = maps.shape
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    nearest = maps[image, row.astype(np.int32).clip(0, height - 1), column.astype(np.int32).clip(0, width - 1)]
    return np.where(inside[..., None], nearest, 0)


def bilinear(maps: Array, image: Array | int, y: Array, x: Array) -> Array:
    _, height, width, _ = maps.shape
    y, x = y.clip(-2, height + 1), x.clip(-2, width + 1)  # so that an infinity lies outside like any other
    top, left = np.floor(y), np.floor(x)
    corners = [
        pixels(maps, image, row, column) * (row_weight * column_weight)[..., None]
        for row, row_weight in ((top, 1 - (y - top)), (top + 1, y - top))
        for column, column_weight in ((left, 1 - (x - left)), (left + 1, x - left))
    ]
    return sum(corners[1:], corners[0])
