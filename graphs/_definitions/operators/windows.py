"""The windows that convolutions and pools slide over ``[batch, channels, *sizes]``.

Two taps with a stride of 2 and a padding of 1 before see ``[1, 2, 3]`` as ``[[0, 1], [2, 3]]``.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ort_lite.graphs._definitions.arrays import require_rank
from ort_lite.graphs._definitions.node import Node
from ort_lite.graphs._definitions.sizes import larger
from ort_lite.graphs._definitions.table import Size, Tensor, one_of

has_unknown_padding = one_of("auto_pad", "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")


class WindowAxis(NamedTuple):
    """How a window slides along one spatial axis."""

    size: Size
    taps: int
    stride: int
    dilation: int
    before: Size
    after: Size

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def room(self) -> Size:
        """How far the window can slide."""
        return self.before + self.size + self.after - self.span

    def padded_by(self, total: Size, auto_pad: str) -> "WindowAxis":
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return self._replace(before=before, after=total - before)


def given_axes(node: Node, x: Tensor, kernel: Sequence[int]) -> list[WindowAxis]:
    """With the padding that ``pads`` gives, and none for an ``auto_pad``."""
    require_rank(x, 3)
    rank = x.ndim - 2
    strides, dilations = (node.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = (node.get("pads") if node.get("auto_pad", "") in ("NOTSET", "") else None) or [0] * 2 * rank
    if {len(kernel), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise ValueError(f"the kernel's shape, the strides, the dilations or the pads do not suit {rank} spatial axes")
    if min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise ValueError("the kernel's sizes, the strides and the dilations must be positive, and no pad negative")
    return list(map(WindowAxis, x.shape[2:], kernel, strides, dilations, pads[:rank], pads[rank:]))


def padded_axes(node: Node, x: Tensor, kernel: Sequence[int]) -> list[WindowAxis]:
    """``SAME_*`` pads so that a window starts at each stride of the input."""
    axes, auto_pad = given_axes(node, x, kernel), node.get("auto_pad", "")
    if not auto_pad.startswith("SAME"):
        return axes
    return [axis.padded_by(larger(axis.span - 1 - _past_last_start(axis), 0), auto_pad) for axis in axes]


def _past_last_start(axis: WindowAxis) -> Size:
    return 0 if axis.stride == 1 else (axis.size - 1) % axis.stride


def windows(x: Tensor, axes: Sequence[WindowAxis], fill: Any = 0) -> Tensor:
    """A view, ``[batch, channels, *positions, *taps]``."""
    padded = np.pad(x, [(0, 0), (0, 0), *((axis.before, axis.after) for axis in axes)], constant_values=fill)
    every: Tensor = sliding_window_view(padded, [axis.span for axis in axes], tuple(range(2, x.ndim)))
    steps = [axis.stride for axis in axes] + [axis.dilation for axis in axes]
    return every[..., *(slice(None, None, step) for step in steps)]
