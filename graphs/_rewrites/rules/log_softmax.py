"""LogSoftmax."""

import onnx_ir as ir

from ort_lite import ops
from ort_lite.graphs._model.values import spec_of
from ort_lite.graphs._rewrites.rules.match import Match, NoMatch, dims_after


def convert(node: ir.Node, opset: int) -> Match:
    axis = node.attributes.get_int("axis", -1 if opset >= 13 else 1)
    trailing = dims_after(spec_of(node.inputs[0]), axis)
    if opset < 13 and (trailing is None or any(size != 1 for size in trailing)):
        raise NoMatch("before opset 13 it acts on all the axes from its own on")
    return Match([node], ops.log_softmax, list(node.inputs), list(node.outputs), {"axis": axis})
