"""torch's optimizer of ONNX models, kept from the nodes that it would get wrong."""

import math
from collections.abc import Sequence

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes.common import NameFixPass

_HIDDEN = "ort_lite.hidden"
_DISTINCTION = "ort_lite_call_number"
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def optimized(program: torch.onnx.ONNXProgram, input_names: Sequence[str], output_names: Sequence[str]) -> ir.Model:
    """A copy of the program's model, which shares its weights."""
    copy = torch.onnx.ONNXProgram(program.model.clone(), None)
    onnxscript.optimizer.inline(copy.model)
    onnxscript.optimizer.fold_constants(copy.model)
    hidden = [node for node in copy.model.graph.all_nodes() if _is_nearly_neutral(node)]
    for node in hidden:
        node.domain = _HIDDEN
    for position, node in enumerate(copy.model.graph.all_nodes()):
        if node.domain:  # it may be random
            keep_apart(node, position)
    copy.optimize()
    for node in copy.model.graph.all_nodes():
        node.attributes.pop(_DISTINCTION, None)
        if node.domain == _HIDDEN:
            node.domain = ""
    # A value that is an input and an output, or two outputs, had one name until now.
    for values, names in [(copy.model.graph.inputs, input_names), (copy.model.graph.outputs, output_names)]:
        for value, name in zip(values, names, strict=False):
            value.name = name
    return NameFixPass()(copy.model).model


def keep_apart(node: ir.Node, number: int) -> None:
    """The optimizer merges nodes that have the same inputs and attributes."""
    node.attributes[_DISTINCTION] = ir.AttrInt64(_DISTINCTION, number)


def _is_nearly_neutral(node: ir.Node) -> bool:
    """The optimizer drops these, such as the ``+ 1e-8`` that keeps a divisor from 0."""
    if node.domain or node.op_type not in _NEUTRAL:
        return False
    tensors = [ir.convenience.get_const_tensor(value) for value in node.inputs if value]
    numbers = [float(tensor.numpy().item()) for tensor in tensors if tensor is not None and tensor.size == 1]
    neutral = _NEUTRAL[node.op_type]
    return any(number != neutral and math.isclose(number, neutral, abs_tol=1e-4) for number in numbers)
