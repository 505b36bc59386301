"""grid_sampler, from mmcv and mmdeploy."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ort_lite import Builder, onnx_op, require
from ort_lite.ops._foreign.sampling import Array, linear, pixels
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
    """``x`` at the points of ``grid``, which are (x, y) or (x, y, z) from -1 to 1. It is torch's ``grid_sample``."""
    require(x.ndim in (4, 5), "x has the shape {}, but must be [N, C, H, W] or [N, C, D, H, W]", x.shape)
    count, _, *sizes = x.shape
    require(all(size > 0 for size in sizes), "x has the shape {}, but its maps must not be empty", x.shape)
    is_grid = grid.ndim == x.ndim and grid.shape[0] == count and grid.shape[-1] == len(sizes)
    message = "grid has the shape {}, but must be [{}, ..., {}] with the rank of x"
    require(is_grid, message, grid.shape, count, len(sizes))
    require(x.ndim == 4 or interpolation_mode != _BICUBIC, "x has the shape {}, but bicubic needs rank 4", x.shape)

    def position(fraction: Array, size: int) -> Array:
        return (fraction + 1) / 2 * (size - 1) if align_corners else ((fraction + 1) * size - 1) / 2

    def padded(at: Array, size: int) -> Array:
        if padding_mode == _REFLECTION:
            first, span = (0, max(size - 1, 1)) if align_corners else (-0.5, size)
            distance = np.fmod(abs(at - first), 2 * span)
            at = first + np.minimum(distance, 2 * span - distance)
        return at if padding_mode == _ZEROS else at.clip(0, size - 1)

    maps, image = np.moveaxis(x, 1, -1), np.arange(count)[:, *[None] * len(sizes)]
    point = [position(grid[..., -1 - axis], size) for axis, size in enumerate(sizes)]
    if interpolation_mode == _BILINEAR:
        sampled = linear(maps, image, *map(padded, point, sizes))
    elif interpolation_mode == _NEAREST:
        sampled = pixels(maps, image, *map(np.rint, map(padded, point, sizes)))
    else:
        (rows, columns), (height, width) = point, sizes
        taps = [
            pixels(maps, image, padded(row, height), padded(column, width)) * (row_weight * column_weight)[..., None]
            for row, row_weight in _cubic_taps(rows)
            for column, column_weight in _cubic_taps(columns)
        ]
        sampled = sum(taps[1:], taps[0])
    return np.moveaxis(sampled, -1, 1)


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
    if graph.opset < 20 and any(len(graph.spec(value).dims or ()) == 5 for value in (x, grid)):
        raise NotImplementedError("GridSample of a volume needs opset 20")
    modes = ("bilinear", "nearest", "bicubic") if graph.opset < 20 else ("linear", "nearest", "cubic")
    padding = ("zeros", "border", "reflection")[padding_mode]
    return graph.call(
        "GridSample", x, grid, mode=modes[interpolation_mode], padding_mode=padding, align_corners=int(align_corners)
    )
