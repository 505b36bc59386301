"""ONNX Runtime's NhwcConv, which it has only for GPUs."""

from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ort_lite import Builder, onnx_op, require
from ort_lite.ops._shared import Real, check_per_channel


@onnx_op("ort_lite.foreign::NhwcConv", compiled=True)
def nhwc_conv(
    x: NDArray[Real],
    weight: NDArray[Real],
    bias: NDArray[Real] | None = None,
    *,
    auto_pad: Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"] = "NOTSET",
    dilations: tuple[int, ...] = (1, 1),
    group: int = 1,
    kernel_shape: tuple[int, ...] | None = None,
    pads: tuple[int, ...] = (0, 0, 0, 0),
    strides: tuple[int, ...] = (1, 1),
) -> NDArray[Real]:
    """ONNX's Conv of ``x [N, H, W, C]`` with ``weight [M, kh, kw, C / group]``, which gives ``[N, Ho, Wo, M]``."""
    _check_attributes(auto_pad, dilations, group, pads, strides)
    _check_shapes(x, weight, bias, group, kernel_shape)
    filters, *kernel, depth = weight.shape
    extents = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    margins: list[tuple[int, int]] = [(pads[0], pads[2]), (pads[1], pads[3])]
    if auto_pad.startswith("SAME"):
        margins = [_same_margins(auto_pad, *axis) for axis in zip(x.shape[1:3], extents, strides, strict=True)]
    padded = np.pad(x, [(0, 0), *margins, (0, 0)])
    fits = (padded.shape[1] >= extents[0]) & (padded.shape[2] >= extents[1])
    require(fits, "x has the shape {}, which is too small for a window of {} by {}", x.shape, *extents)
    windows = sliding_window_view(padded, tuple(extents), axis=(1, 2))
    windows = windows[:, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]]
    pixels = windows.shape[:3]
    windows = windows.reshape(*pixels, group, depth, *kernel)
    by_group = weight.reshape(group, filters // group, *kernel, depth)
    y = np.einsum("nhwgcij,gmijc->nhwgm", windows, by_group, optimize=True).reshape(*pixels, filters)
    return y if bias is None else y + bias


def _same_margins(auto_pad: str, length: int, extent: int, stride: int) -> tuple[int, int]:
    total = max(extent - 1 - (length - 1) % stride, 0)
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def _check_attributes(auto_pad: str, dilations: Any, group: int, pads: Any, strides: Any) -> None:
    for name, steps in (("strides", strides), ("dilations", dilations)):
        require(len(steps) == 2 and min(steps) > 0, "{} is {}, but must be two numbers above 0", name, str(steps))
    require(len(pads) == 4 and min(pads) >= 0, "pads is {}, but must be four numbers of 0 or more", str(pads))
    require(auto_pad == "NOTSET" or not any(pads), "auto_pad is {}, so the node must have no pads", auto_pad)
    require(group > 0, "group is {}, but must be above 0", group)


def _check_shapes(x: Any, weight: Any, bias: Any, group: int, kernel_shape: Any) -> None:
    require(x.ndim == 4, "x has the shape {}, but must be [N, H, W, C]", x.shape)
    message = "weight has the shape {}, but must be [M, kh, kw, C / group] for x of shape {} and {} groups"
    fits = weight.ndim == 4 and weight.shape[3] * group == x.shape[3] and weight.shape[0] % group == 0
    require(fits, message, weight.shape, x.shape, group)
    fits = kernel_shape is None or tuple(kernel_shape) == weight.shape[1:3]
    require(fits, "kernel_shape is {}, but weight has the shape {}", str(kernel_shape), weight.shape)
    if bias is not None:
        check_per_channel("bias", bias, weight.shape[0])


@nhwc_conv.standard
def _standard(graph: Builder, x: Any, weight: Any, bias: Any, *, auto_pad: str, pads: Any, **attributes: Any) -> Any:
    _check_attributes(auto_pad, attributes["dilations"], attributes["group"], pads, attributes["strides"])
    attributes |= {"pads": pads} if auto_pad == "NOTSET" else {"auto_pad": auto_pad}
    given = {name: value for name, value in attributes.items() if value is not None}
    x, weight = (graph.call("Transpose", value, perm=[0, 3, 1, 2]) for value in (x, weight))
    return graph.call("Transpose", graph.call("Conv", x, weight, bias, **given), perm=[0, 2, 3, 1])
