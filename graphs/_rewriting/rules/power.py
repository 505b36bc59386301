"""Pow, with the Mul and the Add before it."""

import numpy as np
import onnx_ir as ir

from ort_lite import ops
from ort_lite.graphs._model.values import constant_of, is_used_only_by, spec_of, standard
from ort_lite.graphs._rewriting.rules.match import Declined, Match, neighbours

_ABSORBS_CONSTANTS = ("Conv", "ConvTranspose", "MatMul", "Gemm", "BatchNormalization")
_IN_GELU = frozenset({"Mul", "Add", "Cast"})


def convert(node: ir.Node, opset: int) -> Match:
    return Match([node], ops.pow_fusion, list(node.inputs), list(node.outputs))


def where_faster(node: ir.Node, opset: int) -> Match:
    match = convert(node, opset)
    x, exponent = match.specs
    if x.dtype.kind != "f":
        raise Declined("the built-in rounds large integer powers, so exact ones would change the result")
    single = exponent.value.item() if exponent.value is not None and exponent.value.size == 1 else None
    if single == 2 and _leads_to(node, "ReduceMean", frozenset({"Cast"}), 2):
        raise Declined("the runtime fuses it into a layer normalization")
    if single == 3 and _leads_to(node, "Tanh", _IN_GELU, 5):
        raise Declined("the runtime fuses it into a Gelu")
    for op_type, attribute in (("Add", "shift"), ("Mul", "scale")):
        _absorb(match, op_type, attribute)
    return match


def _leads_to(node: ir.Node, op_type: str, through: frozenset[str], depth: int) -> bool:
    return any(standard(found, op_type) for found in neighbours(node, ir.Node.successors, through, depth))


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
