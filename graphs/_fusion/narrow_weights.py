"""Finds the weights that regions can keep narrow.

The runtime's optimizer leaves some widenings in the graph, such as a DequantizeLinear, and regions take those in. It
folds a Cast from float16 into a float32 weight. The values still show that, so such a weight is narrowed again.
"""

import numpy as np
import onnx_ir as ir

from ort_lite._compiler.vectors.target import session_target
from ort_lite.graphs._fusion.outliner import Facts, Role
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.values import is_weight, standard

_ROUNDING_LEVEL = 4  # the accuracy_level of MatMulNBits that lets the runtime multiply bytes
_FEWEST_HALVES = 1 << 14  # elements of a weight that is worth narrowing


def widens_a_weight(facts: Facts, node: ir.Node) -> bool:
    """Or rearranges one that is widened."""
    inputs = [value for value in node.inputs if value is not None]
    if not inputs or not all(is_weight(value) or facts.is_widened(value) for value in inputs):
        return False
    if facts.is_widened(inputs[0]):
        return standard(node, "Cast", "Reshape", "Transpose")
    is_narrow = facts.specs[inputs[0]].dtype in (np.float16, np.int8, np.uint8)
    return standard(node, "DequantizeLinear") or (standard(node, "Cast") and is_narrow)


def is_faster_in_bytes(node: ir.Node) -> bool:
    """Whether the runtime may round its input to bytes, and has instructions that multiply those."""
    may_round = node.op_type == "MatMulNBits" and node.attributes.get_int("accuracy_level") == _ROUNDING_LEVEL
    return may_round and session_target().has_dot_products


def halves_in(document: Document, facts: Facts) -> set[ir.Value]:
    """The large matrices of products and lookups that are float32, and lose nothing in float16."""
    readers = (node for node, role in facts.roles.items() if role is Role.PRODUCT or standard(node, "Gather"))
    weights = {value for node in readers for value in node.inputs if value is not None and is_weight(value)}
    return {value for value in weights if _holds_halves(document, value.const_value)}


def _holds_halves(document: Document, tensor: ir.TensorProtocol | None) -> bool:
    if tensor is None or tensor.dtype != ir.DataType.FLOAT or len(tensor.shape) != 2 or tensor.size < _FEWEST_HALVES:
        return False
    is_outside = isinstance(tensor, ir.ExternalTensor)
    data = document.external.mapped(ir.serde.serialize_tensor(tensor)) if is_outside else tensor.numpy()
    flat = data.reshape(-1).view(np.float32)
    with np.errstate(over="ignore"):
        parts = (flat[start : start + _FEWEST_HALVES] for start in range(0, flat.size, _FEWEST_HALVES))
        return all((part.astype(np.float16) == part).all() for part in parts)
