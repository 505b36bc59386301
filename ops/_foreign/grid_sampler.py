"""grid_sampler, from mmcv and mmdeploy."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ort_lite import Builder, onnx_op, require
from ort_lite.ops._foreign.sampling import Array, bilinear, pixels
from ort_lite.ops._shared import Float

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_SHARPNESS = -0.75  # of the bicubic filter


@onnx_op("ort_lite.foreign::grid_sampler", compiled=True)
def grid_sampler(
    x: NDArray[Float],
    grid: NDArray[Float],
    *,
    interpolation_mode: Literal[0, 1, 2],
    padding_mode: Literal[0, 1, 2],
    align_corners: bool,
) -> NDArray[Float]:
    """``x`` at the points of ``grid``, which are (x, y) from -1 to 1. It is ``torch.nn.functional.grid_sample``."""
    require(x.ndim == 4, "x has the shape {}, but must be [N, C, H, W]", x.shape)
    count, _, height, width = x.shape
    require(height > 0 and width > 0, "x has the shape {}, but its maps must not be empty", x.shape)
    is_grid = grid.ndim == 4 and grid.shape[0] == count and grid.shape[3] == 2
    require(is_grid, "grid has the shape {}, but must be [{}, rows, columns, 2]", grid.shape, count)

    def position(fraction: Array, size: int) -> Array:
        return (fraction + 1) / 2 * (size - 1) if align_corners else ((fraction + 1) * size - 1) / 2

    def padded(at: Array, size: int) -> Array:
        if padding_mode == _REFLECTION:
            first, span = (0, max(size - 1, 1)) if align_corners else (-0.5, size)
            distance = np.fmod(abs(at - first), 2 * span)
            at = first + np.minimum(distance, 2 * span - distance)
        return at if padding_mode == _ZEROS else at.clip(0, size - 1)

    maps, image = x.transpose(0, 2, 3, 1), np.arange(count)[:, None, None]
    rows, columns = position(grid[..., 1], height), position(grid[..., 0], width)
    if interpolation_mode == _BILINEAR:
        sampled = bilinear(maps, image, padded(rows, height), padded(columns, width))
    elif interpolation_mode == _NEAREST:
        sampled = pixels(maps, image, np.rint(padded(rows, height)), np.rint(padded(columns, width)))
    else:
        taps = [
            pixels(maps, image, padded(row, height), padded(column, width)) * (row_weight * column_weight)[..., None]
            for row, row_weight in _cubic_taps(rows)
            for column, column_weight in _cubic_taps(columns)
        ]
        sampled = sum(taps[1:], taps[0])
    return sampled.transpose(0, 3, 1, 2)


def _cubic_taps(at: Array) -> list[tuple[Array, Array]]:
    """The four whole positions around each one, with their weights."""

    def near(distance: Array) -> Array:
        return ((_SHARPNESS + 2) * distance - (_SHARPNESS + 3)) * distance * distance + 1

    def far(distance: Array) -> Array:
        return (((distance - 5) * distance + 8) * distance - 4) * _SHARPNESS

    before = np.floor(at)
    past = at - before
    weights = far(past + 1), near(past), near(1 - past), far(2 - past)
    return [(before + step, weight) for step, weight in enumerate(weights, -1)]


@grid_sampler.standard
def _standard(
    graph: Builder, x: Any, grid: Any, *, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Any:
    """GridSample may give another value at a point that is not finite."""
    if graph.opset < 16:
        raise NotImplementedError("GridSample needs opset 16")
    modes = ("bilinear", "nearest", "bicubic") if graph.opset < 20 else ("linear", "nearest", "cubic")
    padding = ("zeros", "border", "reflection")[padding_mode]
    return graph.call(
        "GridSample", x, grid, mode=modes[interpolation_mode], padding_mode=padding, align_corners=int(align_corners)
    )
