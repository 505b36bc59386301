"""Pools, as reductions over windows. onnx's own misplace the windows for several kinds of padding."""

import functools
import math
from typing import Any

import numpy as np

from ort_lite.graphs._definitions.arrays import along, arange, from_axis, is_tracing, require
from ort_lite.graphs._definitions.node import Node
from ort_lite.graphs._definitions.operators.reductions import pooled_axes
from ort_lite.graphs._definitions.operators.windows import WindowAxis, has_unknown_padding, padded_axes, windows
from ort_lite.graphs._definitions.sizes import is_assumed, larger, smaller
from ort_lite.graphs._definitions.table import Size, Tensor, defines


def _axes(node: Node, x: Tensor) -> list[WindowAxis]:
    pooled_axes(x)  # for its checks
    return padded_axes(node, x, node["kernel_shape"])


def _with_overhang(node: Node, axis: WindowAxis) -> WindowAxis:
    """With ``ceil_mode`` the last window may hang over the padding's end, unless it would start in the padding."""
    if not node.get("ceil_mode") or node["auto_pad"].startswith("SAME"):
        return axis
    return axis._replace(after=min(axis.after + axis.stride, axis.span) - 1)


def _count_of_windows(node: Node, axis: WindowAxis) -> Size:
    """Where no window fits, the runtime rounds the negative quotient toward 0, so there may be a partial one."""
    count = _with_overhang(node, axis).room // axis.stride + 1
    return larger(count, smaller(1 - -axis.room // axis.stride, 1))


def _pool_windows(node: Node, x: Tensor, fill: Any) -> Tensor:
    axes = _axes(node, x)
    extended = [_with_overhang(node, axis) for axis in axes]
    if all(is_assumed(axis.room >= 0) for axis in extended):
        return windows(x, extended, fill)
    found = windows(x, [axis._replace(after=axis.after + larger(-axis.room, 0)) for axis in extended], fill)
    for at, axis in enumerate(axes, 2):
        count = _count_of_windows(node, axis)
        require(count >= 0, f"a window of {axis.span} does not fit axis {at} of the shape {{}}", x.shape)
        found = found[along(at, slice(count))]
    return found


def _tap_axes(x: Tensor) -> tuple[int, ...]:
    return tuple(range(x.ndim, 2 * x.ndim - 2))


def _window_sums(node: Node, x: Tensor) -> Tensor:
    return _pool_windows(node, x, 0).sum(_tap_axes(x))


@defines("AveragePool", unless=has_unknown_padding)
def _average_pool(x: Tensor, *, node: Node) -> Tensor:
    sums = _window_sums(node, x)
    counts = [_counted_taps(node, axis, sums, at) for at, axis in enumerate(_axes(node, x), 2)]
    return sums / math.prod(counts)


def _counted_taps(node: Node, axis: WindowAxis, sums: Tensor, at: int) -> Any:
    """For each window along the axis, how many of its taps the mean is of. At least 1, for a mean of 0."""
    if node.get("count_include_pad") or node["auto_pad"] == "VALID":
        axis = axis._replace(size=axis.before + axis.size + axis.after, before=0, after=0)
    is_unpadded = all(isinstance(pad, int) and pad == 0 for pad in (axis.before, axis.after))
    if is_unpadded and not node.get("ceil_mode") and is_assumed(axis.room >= 0):
        return axis.taps
    starts = arange(sums.shape[at]) * axis.stride - axis.before
    first, end = (np.clip(-((starts - edge) // axis.dilation), 0, axis.taps) for edge in (0, axis.size))
    return from_axis(np.maximum(end - first, 1).astype(sums.dtype), at, sums.ndim)


@defines("LpPool", unless=has_unknown_padding, since=1)  # no upgrade holds a fractional p
def _lp_pool(x: Tensor, *, node: Node) -> Tensor:
    return _window_sums(node, abs(x) ** float(node["p"])) ** (1 / node["p"])


@defines("MaxPool", unless=has_unknown_padding)
def _max_pool(x: Tensor, *, node: Node) -> Tensor:
    """A window with a NaN gives NaN. The runtime's kernels differ among themselves in that."""
    lowest: Any = (np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)).min
    # Only a dilated window can lie in the padding alone. The runtime then gives the lowest finite number.
    fill = -np.inf if x.dtype.kind == "f" and max(node.get("dilations") or [1]) == 1 else lowest
    values = _pool_windows(node, x, fill)
    largest = values.max(_tap_axes(x))
    return largest if node.output_count == 1 or is_tracing() else (largest, _places_of(largest, values, x, node))


def _places_of(largest: Tensor, values: Tensor, x: Tensor, node: Node) -> Tensor:
    """The flat index in ``x`` of each window's first maximum."""
    plane = math.prod(x.shape[2:])
    in_plane = np.arange(plane).reshape(1, 1, *x.shape[2:], order="F" if node.get("storage_order") else "C")
    places = _pool_windows(node, in_plane, -1)

    def or_at(found: Tensor, tap: tuple[int, ...]) -> Tensor:
        value = values[..., *tap]
        return np.where((found < 0) & ((value == largest) | np.isnan(value)), places[..., *tap], found)

    found = functools.reduce(or_at, np.ndindex(values.shape[x.ndim :]), np.full(largest.shape, -1))
    return found + from_axis(np.arange(math.prod(x.shape[:2])).reshape(x.shape[:2]) * plane, 0, x.ndim)
