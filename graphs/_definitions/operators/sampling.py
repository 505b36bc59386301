"""Operators that read an image between its pixels."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from ort_lite.graphs._definitions.arrays import arange, from_axis, require, require_rank, require_shape
from ort_lite.graphs._definitions.node import Node
from ort_lite.graphs._definitions.operators.resizing import cubic, interpolates_no_floats, weighted
from ort_lite.graphs._definitions.sizes import larger
from ort_lite.graphs._definitions.table import Size, Tensor, any_of, defines, one_of

Tap = tuple[Tensor, Tensor]  # places along one axis, and their weights

_FAR = 2**30  # outside any image, and still an int32


def _taps(coordinates: Tensor, size: Size, mode: str, padding: str, aligns: bool) -> list[Tap]:
    """Along an axis of that size. Each place lies inside it, and one that stands for a padding of zeros weighs 0."""
    if mode == "linear" and padding != "reflection":
        return _linear_taps(coordinates if padding == "zeros" else coordinates.clip(0, size - 1), size)
    first = np.rint(coordinates) if mode == "nearest" else np.floor(coordinates)
    past = coordinates - first
    if mode == "nearest":
        weights = {0: np.ones_like(coordinates, bool)}
    elif mode == "linear":
        weights = {0: 1 - past, 1: past}
    else:
        weights = {shift: cubic(abs(past - shift), -0.75) for shift in (-1, 0, 1, 2)}
    if padding == "reflection":
        return [(_reflected(first.astype(np.int64) + shift, size, aligns), weight) for shift, weight in weights.items()]
    taps = []
    for shift, weight in weights.items():
        place = first.clip(-_FAR, _FAR).astype(np.int32) + shift
        inside = place.clip(0, size - 1)
        taps.append((inside, weight if padding == "border" else np.where(inside == place, weight, False)))
    return taps


def _linear_taps(coordinates: Tensor, size: Size) -> list[Tap]:
    """The nearest two pixels that exist. A weight falls to 0 at a distance of 1, so the padding needs no test."""
    lower = np.floor(coordinates).clip(0, larger(size - 2, 0))
    past, place = coordinates - lower, lower.astype(np.int32).clip(0, size - 1)
    near, far = (np.maximum(1 - abs(distance), 0) for distance in (past, past - 1))
    return [(place, near), (np.minimum(place + 1, size - 1), np.where(size > 1, far, 0))]


def _reflected(places: Tensor, size: Size, aligns: bool) -> Tensor:
    mirror = 2 * size - (2 if aligns else 1)  # twice the place that the far end reflects at
    places = places % (larger(mirror, 1) if aligns else 2 * size)
    return np.minimum(places, mirror - places).clip(0, size - 1)


def _sampled(images: Tensor, taps: Sequence[Sequence[Tap]]) -> Tensor:
    """Each axis has its taps, of the shape (batch, ...). Gives (batch, ..., channels)."""
    for size in images.shape[2:]:
        require(size < _FAR, f"an image of the shape {{}} is too large; each side must be under {_FAR}", images.shape)
    pixels, batch = np.moveaxis(images, 1, -1), from_axis(arange(images.shape[0]), 0, taps[0][0][0].ndim)
    terms = []
    for corner in itertools.product(*taps):
        places, shares = zip(*corner, strict=True)
        values, weights = pixels[(batch, *places)], functools.reduce(np.multiply, shares)[..., None]
        terms.append(weighted(values, np.broadcast_to(weights, values.shape)))  # so that no mask is stored
    return functools.reduce(np.add, terms)


_IS_UNDEFINED = any_of(
    interpolates_no_floats,
    one_of("mode", "linear", "nearest", "cubic", "bilinear", "bicubic"),
    one_of("padding_mode", "zeros", "border", "reflection"),
)


@defines("GridSample", unless=_IS_UNDEFINED)
def _grid_sample(x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int) -> Tensor:
    """onnx's own moves a cubic sample to the border before it finds the neighbours."""
    require_rank(x, 3)
    require_rank(grid, x.ndim, x.ndim)
    require_shape(grid, (x.shape[0], *grid.shape[1:-1], x.ndim - 2), "the grid")
    taps = []
    for axis, size in enumerate(x.shape[2:]):
        share = grid[..., -1 - axis]
        coordinates = (share + 1) / 2 * (size - 1) if align_corners else ((share + 1) * size - 1) / 2
        # As in the runtime, a point that is not finite or fits no index lies at the start of the axis.
        coordinates = np.where(abs(coordinates) <= 2.0**62, coordinates, 0 if align_corners else -0.5)
        taps.append(_taps(coordinates, size, mode.removeprefix("bi"), padding_mode, bool(align_corners)))
    return np.moveaxis(_sampled(x, taps), -1, 1).astype(x.dtype)


@defines("DeformConv", compiles=False)
def _deformable_convolution(
    x: Tensor, weights: Tensor, offsets: Tensor, bias: Tensor = None, mask: Tensor = None, *, node: Node
) -> Tensor:
    """onnx's own fails on an axis of one pixel."""
    kernel, windows, rank = weights.shape[2:], offsets.shape[2:], x.ndim - 2
    strides, dilations = (node.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads, groups = node.get("pads") or [0] * rank, node["group"]
    images = x.reshape(len(x) * node["offset_group"], x.shape[1] // node["offset_group"], *x.shape[2:])
    offsets = offsets.reshape(len(images), math.prod(kernel), rank, *windows)
    y = np.zeros((len(x), groups, len(weights) // groups, math.prod(windows)))
    for number, tap in enumerate(np.ndindex(kernel)):
        coordinates = [
            window * strides[axis] - pads[axis] + tap[axis] * dilations[axis] + offsets[:, number, axis]
            for axis, window in enumerate(np.indices(windows))
        ]
        taps = [*map(_linear_taps, np.nan_to_num(coordinates, nan=-_FAR), x.shape[2:])]
        samples = np.moveaxis(_sampled(images, taps), -1, 1)
        if mask is not None:
            samples *= mask.reshape(len(images), math.prod(kernel), 1, *windows)[:, number]
        matrices = weights[..., *tap].reshape(groups, -1, weights.shape[1])
        y += matrices @ samples.reshape(len(x), groups, weights.shape[1], math.prod(windows))
    y = y.reshape(len(x), len(weights), *windows)
    return y if bias is None else y + from_axis(bias, 1, y.ndim)


@defines("AffineGrid", compiles=False)
def _affine_grid(theta: Tensor, size: Tensor, *, node: Node) -> Tensor:
    """onnx's own counts its steps in floats, and so gives long axes too many."""
    ticks = [(2 * np.arange(n) + 1 - n) / (max(n - 1, 1) if node["align_corners"] else n) for n in size[2:]]
    points = np.stack([*np.meshgrid(*ticks, indexing="ij")[::-1], np.ones(size[2:])], -1)
    return np.einsum("...j,nij->n...i", points, theta)
