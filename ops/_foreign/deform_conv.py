"""Deformable convolution, under the names of mmcv, mmdeploy and the DCNv2 plugins."""

import json
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ort_lite import Builder, onnx_op, require
from ort_lite.ops._foreign.deformable import Convolution, convolve, standard_node
from ort_lite.ops._shared import Float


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
    return convolve(x, offset, mask, weight, bias, Convolution.of(stride, padding, dilation, groups, deform_groups))


@modulated_deform_conv.standard
def _modulated(graph: Builder, x: Any, offset: Any, mask: Any, weight: Any, bias: Any = None, **attributes: Any) -> Any:
    return standard_node(graph, x, offset, mask, weight, bias, Convolution.of(**attributes))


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
    return convolve(x, offset, None, weight, None, Convolution.of(stride, padding, dilation, groups, deform_groups))


@deform_conv.standard
def _plain(graph: Builder, x: Any, offset: Any, weight: Any, *, bias: int, im2col_step: int, **attributes: Any) -> Any:
    return standard_node(graph, x, offset, None, weight, None, Convolution.of(**attributes))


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
    return convolve(x, offset, mask, weight, bias, Convolution.of(stride, padding, dilation, groups, deform_groups))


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
        return convolve(x, offset, mask, weight, bias, _described(info))
    has_thirds = offset.ndim == 4 and offset.shape[1] % 3 == 0
    require(has_thirds, "offset has the shape {}, but must have three channels for each tap", offset.shape)
    offset, logits = np.split(offset, [offset.shape[1] // 3 * 2], axis=1)
    weight, bias = others
    return convolve(x, offset, 1 / (1 + np.exp(-logits)), weight, bias, _described(info))


@dcn_plugin.standard
def _plugin(graph: Builder, x: Any, offset: Any, *others: Any, info: str) -> Any:
    if len(others) == 2 and graph.opset >= 19:
        *offsets, logits = graph.call("Split", offset, axis=1, num_outputs=3, outputs=3)
        offset, others = graph.call("Concat", *offsets, axis=1), (graph.call("Sigmoid", logits), *others)
    mask, weight, bias = (None, *others)[-3:]
    return standard_node(graph, x, offset, mask, weight, bias, _described(info))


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
