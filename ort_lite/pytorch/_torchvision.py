"""torchvision's operators that have a compiled one here. A call that one does not fit stays with torch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ort_lite import Builder, ops


def _deform_conv2d(
    graph: Builder,
    x: Any,
    weight: Any,
    offset: Any,
    mask: Any,
    bias: Any,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> Any:
    attributes = {
        "stride": [stride_h, stride_w],
        "padding": [pad_h, pad_w],
        "dilation": [dilation_h, dilation_w],
        "groups": groups,
        "deform_groups": offset_groups,
    }
    if use_mask:
        return graph.call("mmcv::MMCVModulatedDeformConv2d", x, offset, mask, weight, bias, **attributes)
    sums = graph.call("mmcv::MMCVDeformConv2d", x, offset, weight, **attributes)
    return graph.call("Add", sums, graph.call("Unsqueeze", bias, np.array([1, 2])))


def _roi_pool(graph: Builder, x: Any, rois: Any, scale: float, height: int, width: int) -> Any:
    """It lacks the second output, the place of each maximum, which torchvision's own function drops."""
    if graph.spec(x).dtype != np.float32:
        raise TypeError("torchvision rounds the corners in the input's type, and ROIPooling in float32")
    return graph.call(
        ops.roi_pooling, x, rois, pooled_h=height, pooled_w=width, scale=scale, box_order="xyxy", layout="NCHW"
    )


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "torchvision::deform_conv2d": _deform_conv2d,
    "torchvision::roi_pool": _roi_pool,
}
