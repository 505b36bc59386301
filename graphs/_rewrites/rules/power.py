"""Pow, with the Mul and the Add before it."""

import numpy as np
import onnx_ir as ir

from ort_lite import ops
from ort_lite.graphs._model.values import constant_of, is_used_only_by, spec_of, standard
from ort_lite.graphs._rewrites.rules.match import Match, NoMatch

_ABSORBS_CONSTANTS = ("Conv", "ConvTranspose", "MatMul", "Gemm", "BatchNormalization")


def convert(node: ir.Node, opset: int) -> Match:
    return Match([node], ops.pow_fusion, list(node.inputs), list(node.outputs))


def where_faster(node: ir.Node, opset: int) -> Match:
    match = convert(node, opset)
    if match.specs[0].dtype.kind != "f":
        raise NoMatch("the built-in rounds large integer powers, so exact ones would change the result")
    for op_type, attribute in (("Add", "shift"), ("Mul", "scale")):
        _absorb(match, op_type, attribute)
    return match


def _absorb(match: Match, op_type: str, attribute: str) -> None:
    producer = match.inputs[0].producer()
    if not standard(producer, op_type) or not is_used_only_by(match.inputs[0], match.nodes[-1]):
        return
    for x, other in (producer.inputs, producer.inputs[::-1]):
        number, spec = constant_of(other), spec_of(x)
        if number is None or spec is None or number.size != 1 or number.ndim > len(spec.dims or ()):
            continue
        # The attribute is a float32, and a shift of 0 is skipped, which an Add of 0 to -0 is not.
        with np.errstate(over="ignore"):
            is_exact = number.astype(np.float32) == number and number != 0
        if is_exact and not standard(x.producer(), *_ABSORBS_CONSTANTS):
            match.nodes.append(producer)
            match.inputs[0], match.attributes[attribute] = x, number.item()
            return
