"""MaxRoiPool."""

import onnx_ir as ir

from ort_lite import ops
from ort_lite.graphs._model.values import attributes_of
from ort_lite.graphs._rewrites.rules.match import Match, NoMatch


def convert(node: ir.Node, opset: int) -> Match:
    given = attributes_of(node)
    if len(given.get("pooled_shape", ())) != 2:
        raise NoMatch("its pooled_shape is not two numbers")
    attributes = dict(zip(("pooled_h", "pooled_w"), given["pooled_shape"], strict=True))
    attributes |= {"scale": given.get("spatial_scale", 1.0), "box_order": "xyxy", "layout": "NCHW"}
    return Match([node], ops.roi_pooling, list(node.inputs), list(node.outputs), attributes)
