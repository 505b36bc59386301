"""LogSoftmax."""

import onnx_ir as ir

from ort_lite import ops
from ort_lite.graphs._definitions.calls import Call
from ort_lite.graphs._definitions.upgrades import may_take_later_axes, softmax_axis
from ort_lite.graphs._model.values import spec_of
from ort_lite.graphs._rewrites.rules.match import Match, NoMatch, dims_after


def convert(node: ir.Node, opset: int) -> Match:
    call = Call.of(node, opset)
    axis = softmax_axis(call)
    trailing = dims_after(spec_of(node.inputs[0]), axis)
    if may_take_later_axes(call) and (trailing is None or any(size != 1 for size in trailing)):
        raise NoMatch("at this opset it acts on all the axes from its own on")
    return Match([node], ops.log_softmax, list(node.inputs), list(node.outputs), {"axis": axis})
