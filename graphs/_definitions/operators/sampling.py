"""Operators that read an image between its pixels."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from ort_lite.graphs._definitions.arrays import from_axis
from ort_lite.graphs._definitions.node import Node
from ort_lite.graphs._definitions.operators.resizing import cubic, interpolates_no_floats
from ort_lite.graphs._definitions.table import Tensor, defines

Tap = tuple[Tensor, Tensor]  # places along one axis, and their weights

_FAR = 2.0**40  # outside any image, and still an index


def _taps(coordinates: Tensor, mode: str) -> list[Tap]:
    coordinates = np.clip(np.nan_to_num(coordinates, nan=-_FAR), -_FAR, _FAR)
    if mode == "nearest":
        return [(np.rint(coordinates).astype(np.int64), np.ones(coordinates.shape, bool))]
    lower = np.floor(coordinates).astype(np.int64)
    if mode == "linear":
        return [(place, 1 - abs(place - coordinates)) for place in (lower, lower + 1)]
    if mode == "cubic":
        return [(place, cubic(abs(place - coordinates), -0.75)) for place in (lower - 1, lower, lower + 1, lower + 2)]
    raise ValueError(f"ONNX has no mode {mode!r}")


def _sampled(images: Tensor, taps: Sequence[Sequence[Tap]]) -> Tensor:
    """Each axis has its taps, of the shape (batch, ...). Gives (batch, channels, ...), with 0 outside the images."""
    return functools.reduce(np.add, (_weighted(images, corner) for corner in itertools.product(*taps)))


def _weighted(images: Tensor, corner: Sequence[Tap]) -> Tensor:
    places, weight = [from_axis(np.arange(len(images)), 0, corner[0][0].ndim)], np.array(True)
    for (place, share), size in zip(corner, images.shape[2:], strict=True):
        places.append(place.clip(0, size - 1))
        weight = weight * share * (places[-1] == place)
    values = np.moveaxis(np.moveaxis(images, 1, -1)[tuple(places)], -1, 1)
    return np.where(weight[:, None] == 0, 0, values * weight[:, None])  # infinity times 0 is no number


def _padded(places: Tensor, size: int, node: Node) -> Tensor:
    match node["padding_mode"]:
        case "zeros":
            return places
        case "border":
            return places.clip(0, size - 1)
        case "reflection":
            mirror = 2 * size - (2 if node["align_corners"] else 1)  # twice the place that the far end reflects at
            places = places % (max(mirror, 1) if node["align_corners"] else 2 * size)
            return np.where(places < size, places, mirror - places)
    raise ValueError(f"ONNX has no padding_mode {node['padding_mode']!r}")


@defines("GridSample", compiles=False, unless=interpolates_no_floats)
def _grid_sample(x: Tensor, grid: Tensor, *, node: Node) -> Tensor:
    """onnx's own moves a cubic sample to the border before it finds the neighbours."""
    taps = []
    for size, share in zip(x.shape[2:], np.moveaxis(grid[..., ::-1], -1, 0), strict=True):
        coordinates = (share + 1) / 2 * (size - 1) if node["align_corners"] else ((share + 1) * size - 1) / 2
        found = _taps(coordinates, node["mode"])
        taps.append([(_padded(places, size, node), weights) for places, weights in found])
    return _sampled(x, taps)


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
        samples = _sampled(images, [_taps(found, "linear") for found in coordinates])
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
