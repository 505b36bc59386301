"""Deformable convolution, under the names of mmcv, mmdeploy and the DCNv2 plugins."""

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ort_lite import Builder, onnx_op, require
from ort_lite.ops._foreign.sampling import Array, linear
from ort_lite.ops._shared import Float

Pair = tuple[int, int]  # for the height, and for the width


class Convolution(NamedTuple):
    stride: Pair
    padding: Pair  # on both sides
    dilation: Pair
    groups: int
    deform_groups: int

    @classmethod
    def of(cls, stride: Any, padding: Any, dilation: Any, groups: Any, deform_groups: Any) -> "Convolution":
        """From a node's attributes, which give a pair as one number or two."""
        if isinstance(padding, Sequence) and len(padding) == 4 and padding[::2] == padding[1::2]:
            padding = padding[::2]  # mmdeploy writes [h, h, w, w]
        for name, count in (("groups", groups), ("deformable groups", deform_groups)):
            is_valid = isinstance(count, int) and count >= 1
            require(is_valid, "the count of {} is {}, but must be an integer, 1 or more", name, repr(count))
        pairs = _pair("stride", stride, 1), _pair("padding", padding, 0), _pair("dilation", dilation, 1)
        return cls(*pairs, groups, deform_groups)


def _pair(name: str, given: Any, least: int) -> Pair:
    numbers = list(given) if isinstance(given, Sequence) else [given]
    is_valid = len(numbers) in (1, 2) and all(isinstance(number, int) and number >= least for number in numbers)
    require(is_valid, "{} is {}, but must be one or two integers, each {} or more", name, str(given), least)
    return numbers[0], numbers[-1]


def _convolve(
    x: Array, offset: Array, mask: Array | None, weight: Array, bias: Array | None, how: Convolution
) -> Array:
    """Each tap reads ``x`` at its usual place plus its offset, which is (dy, dx), and is multiplied by its mask."""
    count, _, rows, columns = shape = _output_shape(x, offset, mask, weight, bias, how)
    (_, channels, height, width), outputs = x.shape, rows * columns
    filters, group_channels, *window = weight.shape

    def usual(axis: int) -> Array:
        """``[outputs, taps along the axis]``."""
        starts = np.divmod(np.arange(outputs), columns)[axis] * how.stride[axis] - how.padding[axis]
        return starts.astype(x.dtype)[:, None] + np.arange(window[axis], dtype=x.dtype) * how.dilation[axis]

    def by_output(per_tap: Array) -> Array:
        """As ``[count, outputs, taps down, taps across, deformable groups]``."""
        return per_tap.reshape(count, how.deform_groups, *window, outputs).transpose(0, 4, 2, 3, 1)

    maps = x.reshape(count * how.deform_groups, channels // how.deform_groups, height, width).transpose(0, 2, 3, 1)
    samples = linear(
        maps,
        np.arange(count * how.deform_groups).reshape(count, 1, 1, 1, how.deform_groups),
        usual(0)[:, :, None, None] + by_output(offset[:, 0::2]),
        usual(1)[:, None, :, None] + by_output(offset[:, 1::2]),
    )
    if mask is not None:
        samples = samples * by_output(mask)[..., None]
    patches = samples.reshape(count, outputs, *window, how.groups, group_channels)
    kernels = weight.reshape(how.groups, filters // how.groups, group_channels, *window)
    y = np.einsum("npijgc,gocij->ngop", patches, kernels, optimize=True).reshape(shape)
    return y if bias is None else y + bias[:, None, None]


def _output_shape(
    x: Array, offset: Array, mask: Array | None, weight: Array, bias: Array | None, how: Convolution
) -> tuple[int, int, int, int]:
    require(x.ndim == 4, "x has the shape {}, but must be [N, C, H, W]", x.shape)
    require(weight.ndim == 4, "weight has the shape {}, but must have rank 4", weight.shape)
    (count, channels, *sizes), (filters, group_channels, *window) = x.shape, weight.shape
    require(sizes[0] > 0 and sizes[1] > 0, "x has the shape {}, but its maps must not be empty", x.shape)
    fits = channels == group_channels * how.groups and filters % how.groups == 0 and window[0] * window[1] > 0
    require(
        fits,
        "weight has the shape {}, which does not suit {} channels in {} groups",
        weight.shape,
        channels,
        how.groups,
    )
    require(
        channels % how.deform_groups == 0, "{} channels do not make {} deformable groups", channels, how.deform_groups
    )
    rows, columns = (
        (sizes[axis] + 2 * how.padding[axis] - how.dilation[axis] * (window[axis] - 1) - 1) // how.stride[axis] + 1
        for axis in (0, 1)
    )
    require(rows > 0 and columns > 0, "x has the shape {}, which is smaller than the window", x.shape)
    taps = how.deform_groups * window[0] * window[1]
    for name, given, wanted in (
        ("offset", offset, (count, 2 * taps, rows, columns)),
        ("mask", mask, (count, taps, rows, columns)),
        ("bias", bias, (filters,)),
    ):
        if given is not None:
            require(given.shape == wanted, "{} has the shape {}, but must have {}", name, given.shape, wanted)
    return count, filters, rows, columns


def _standard_node(graph: Builder, x: Any, offset: Any, mask: Any, weight: Any, bias: Any, how: Convolution) -> Any:
    if graph.opset < 19:
        raise NotImplementedError("DeformConv needs opset 19")
    return graph.call(
        "DeformConv",
        *(x, weight, offset, bias, mask),
        strides=list(how.stride),
        pads=[*how.padding, *how.padding],
        dilations=list(how.dilation),
        group=how.groups,
        offset_group=how.deform_groups,
    )


@onnx_op("ort_lite.foreign::MMCVModulatedDeformConv2d", compiled=True)
def modulated_deform_conv(
    x: NDArray[Float],
    offset: NDArray[Float],
    mask: NDArray[Float],
    weight: NDArray[Float],
    bias: NDArray[Float] | None = None,
    *,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    deform_groups: int,
) -> NDArray[Float]:
    return _convolve(x, offset, mask, weight, bias, Convolution.of(stride, padding, dilation, groups, deform_groups))


@modulated_deform_conv.standard
def _modulated(graph: Builder, x: Any, offset: Any, mask: Any, weight: Any, bias: Any = None, **attributes: Any) -> Any:
    return _standard_node(graph, x, offset, mask, weight, bias, Convolution.of(**attributes))


@onnx_op("ort_lite.foreign::MMCVDeformConv2d", compiled=True)
def deform_conv(
    x: NDArray[Float],
    offset: NDArray[Float],
    weight: NDArray[Float],
    *,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    deform_groups: int,
    bias: int = 0,
    im2col_step: int = 32,
) -> NDArray[Float]:
    """mmcv writes ``bias`` and ``im2col_step``, which have no effect."""
    return _convolve(x, offset, None, weight, None, Convolution.of(stride, padding, dilation, groups, deform_groups))


@deform_conv.standard
def _plain(graph: Builder, x: Any, offset: Any, weight: Any, *, bias: int, im2col_step: int, **attributes: Any) -> Any:
    return _standard_node(graph, x, offset, None, weight, None, Convolution.of(**attributes))


@onnx_op("ort_lite.foreign::DCNv2", compiled=True, attribute_names={"deform_groups": "deformable_group"})
def dcn_v2(
    x: NDArray[Float],
    offset: NDArray[Float],
    mask: NDArray[Float],
    weight: NDArray[Float],
    bias: NDArray[Float] | None = None,
    *,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int = 1,
    deform_groups: int = 1,
) -> NDArray[Float]:
    return _convolve(x, offset, mask, weight, bias, Convolution.of(stride, padding, dilation, groups, deform_groups))


dcn_v2.standard(_modulated)


@onnx_op("ort_lite.foreign::DCNv2Plugin", compiled=True)
def dcn_plugin(
    x: NDArray[Float],
    offset: NDArray[Float],
    *others: NDArray[Float],
    name: Literal["DCNv2"] = "DCNv2",
    info: str = "{}",
) -> NDArray[Float]:
    """``others`` is mask, weight and bias. Without the mask, the last third of ``offset`` holds its logits."""
    require(len(others) in (2, 3), "the node has {} inputs, but must have 4 or 5", 2 + len(others))
    if len(others) == 3:
        mask, weight, bias = others
        return _convolve(x, offset, mask, weight, bias, _described(info))
    has_thirds = offset.ndim == 4 and offset.shape[1] % 3 == 0
    require(has_thirds, "offset has the shape {}, but must have three channels for each tap", offset.shape)
    offset, logits = np.split(offset, [offset.shape[1] // 3 * 2], axis=1)
    weight, bias = others
    return _convolve(x, offset, 1 / (1 + np.exp(-logits)), weight, bias, _described(info))


@dcn_plugin.standard
def _plugin(graph: Builder, x: Any, offset: Any, *others: Any, info: str) -> Any:
    if len(others) == 2 and graph.opset >= 19:
        *offsets, logits = graph.call("Split", offset, axis=1, num_outputs=3, outputs=3)
        offset, others = graph.call("Concat", *offsets, axis=1), (graph.call("Sigmoid", logits), *others)
    mask, weight, bias = (None, *others)[-3:]
    return _standard_node(graph, x, offset, mask, weight, bias, _described(info))


def _described(info: str) -> Convolution:
    """What ``info`` leaves out is 1, as in the plugin."""
    try:
        given = json.loads(info or "{}")
    except ValueError:
        given = None
    require(isinstance(given, dict), "info is {}, but must be a JSON object", repr(info))
    names = "stride", "padding", "dilation", "groups", "deformable_groups"
    require(set(given) <= set(names), "info is {}, but can hold only {}", info, ", ".join(names))
    return Convolution.of(*(given.get(name, 1) for name in names))
