"""Pools and transposed convolution. onnx's own misplace the windows for several kinds of padding."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ort_lite.graphs._definitions.arrays import from_axis
from ort_lite.graphs._definitions.node import Node
from ort_lite.graphs._definitions.table import Tensor, defines


@dataclasses.dataclass(frozen=True)
class WindowAxis:
    """How a window slides along one spatial axis."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def padded_by(self, total: int, node: Node) -> "WindowAxis":
        before = total // 2 if node["auto_pad"] == "SAME_UPPER" else total - total // 2
        return dataclasses.replace(self, before=before, after=total - before)


def _axes(node: Node, x: Tensor, kernel: Sequence[int]) -> list[WindowAxis]:
    rank = x.ndim - 2
    strides, dilations = (node.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = (node.get("pads") if node["auto_pad"] in ("NOTSET", "") else None) or [0] * 2 * rank
    return [
        WindowAxis(*found)
        for found in zip(x.shape[2:], kernel, strides, dilations, pads[:rank], pads[rank:], strict=True)
    ]


def _pool_axes(node: Node, x: Tensor) -> list[WindowAxis]:
    axes = _axes(node, x, node["kernel_shape"])
    if not node["auto_pad"].startswith("SAME"):
        return axes
    return [
        axis.padded_by(max((axis.size - 1) // axis.stride * axis.stride + axis.span - axis.size, 0), node)
        for axis in axes
    ]


def _places(node: Node, axis: WindowAxis) -> Tensor:
    """For each tap and each window, its place in the unpadded input."""
    room = axis.before + axis.size + axis.after - axis.span
    count = room // axis.stride + 1
    if node.get("ceil_mode"):
        count = -(-room // axis.stride) + 1
        if (count - 1) * axis.stride >= axis.before + axis.size:  # the last window would start in the padding
            count -= 1
    return np.add.outer(np.arange(axis.taps) * axis.dilation, np.arange(count) * axis.stride) - axis.before


def _taps(node: Node, x: Tensor) -> Iterator[tuple[Tensor, Tensor, tuple[Tensor, ...]]]:
    """For each tap of the kernel: its element in each window, whether that is inside the input, and where it is."""
    for places in itertools.product(*(_places(node, axis) for axis in _pool_axes(node, x))):
        grids = np.ix_(*places)
        clipped = tuple(grid.clip(0, size - 1) for grid, size in zip(grids, x.shape[2:], strict=True))
        yield x[..., *clipped], functools.reduce(np.logical_and, map(np.equal, grids, clipped)), clipped


def _window_sums(node: Node, x: Tensor) -> Tensor:
    return functools.reduce(np.add, (np.where(is_inside, values, 0) for values, is_inside, _ in _taps(node, x)))


@defines("AveragePool", compiles=False)
def _average_pool(x: Tensor, *, node: Node) -> Tensor:
    counts = []
    for axis in _pool_axes(node, x):
        low, high = (-axis.before, axis.size + axis.after) if node.get("count_include_pad") else (0, axis.size)
        places = _places(node, axis)
        counts.append(((low <= places) & (places < high)).sum(0))
    return _window_sums(node, x) / np.maximum(functools.reduce(np.multiply.outer, counts), 1)


@defines("LpPool", compiles=False, since=1)  # no upgrade holds a fractional p
def _lp_pool(x: Tensor, *, node: Node) -> Tensor:
    return _window_sums(node, abs(x) ** node["p"]) ** (1 / node["p"])


@defines("MaxPool", compiles=False)
def _max_pool(x: Tensor, *, node: Node) -> tuple[Tensor, Tensor]:
    limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    largest, found_at = np.array(limits.min, x.dtype), np.array(-1)
    for values, is_inside, places in _taps(node, x):
        wins = is_inside & ((found_at < 0) | (values > largest) | np.isnan(values))
        place = np.ravel_multi_index(places, x.shape[2:], order="F" if node.get("storage_order") else "C")
        largest, found_at = np.where(wins, values, largest), np.where(wins, place, found_at)
    planes = np.arange(math.prod(x.shape[:2])).reshape(x.shape[:2]) * math.prod(x.shape[2:])
    return largest, found_at + from_axis(planes, 0, x.ndim)


@defines("ConvTranspose", compiles=False)
def _transposed_convolution(x: Tensor, weights: Tensor, bias: Tensor = None, *, node: Node) -> Tensor:
    axes, groups = _axes(node, x, weights.shape[2:]), node["group"]
    extras = node.get("output_padding") or [0] * len(axes)
    sizes = [(axis.size - 1) * axis.stride + axis.span + extra for axis, extra in zip(axes, extras, strict=True)]
    whole: Any = np.zeros((len(x), groups * weights.shape[1], *sizes), x.dtype)
    columns = x.reshape(len(x), groups, x.shape[1] // groups, math.prod(x.shape[2:]))
    for tap in np.ndindex(weights.shape[2:]):
        matrices = weights[..., *tap].reshape(groups, -1, weights.shape[1]).mT
        reached = [
            slice(at * axis.dilation, at * axis.dilation + axis.size * axis.stride, axis.stride)
            for at, axis in zip(tap, axes, strict=True)
        ]
        whole[..., *reached] += (matrices @ columns).reshape(*whole.shape[:2], *x.shape[2:])
    if wanted := node.get("output_shape"):
        totals = [size - kept for size, kept in zip(sizes, wanted[-len(axes) :], strict=True)]
        axes = [_trimmed(axis, total, node) for axis, total in zip(axes, totals, strict=True)]
    elif node["auto_pad"].startswith("SAME"):
        axes = [
            axis.padded_by(max(size - axis.size * axis.stride, 0), node) for axis, size in zip(axes, sizes, strict=True)
        ]
    whole = np.pad(whole, [(0, 0), (0, 0), *((0, max(-axis.after, 0)) for axis in axes)])
    y = whole[..., *(slice(axis.before, size - axis.after) for axis, size in zip(axes, sizes, strict=True))]
    return y if bias is None else y + from_axis(bias, 1, y.ndim)


def _trimmed(axis: WindowAxis, total: int, node: Node) -> WindowAxis:
    """An ``output_shape`` that is larger than the result adds zeros at the end."""
    return axis.padded_by(total, node) if total >= 0 else dataclasses.replace(axis, before=0, after=total)
