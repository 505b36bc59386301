"""Applies the rules for the runtime's faulty kernels to nodes whose inputs' types are inferred."""

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from ort_lite._base.kernel_faults import Avoidance, Dims, Fault, rule_for
from ort_lite.graphs._model.values import Types, constant_of, nodes_of, plain, spec_from, type_name, type_of


class _TypedNode:
    def __init__(self, node: onnx.NodeProto, types: Types, values: Sequence[ir.Value | None] = ()) -> None:
        self._node, self._types, self._values = node, types, values
        self.op_type = node.op_type

    def get(self, name: str, default: Any) -> Any:
        given = (plain(onnx.helper.get_attribute_value(found)) for found in self._node.attribute if found.name == name)
        value = next(given, default)
        is_right = type(value) is type(default) and (type(value) is not list or all(type(x) is int for x in value))
        return value if is_right else default

    def has_input(self, position: int) -> bool:
        return any(self._node.input[position : position + 1])

    def has_output(self, position: int) -> bool:
        return any(self._node.output[position : position + 1])

    def may_take(self, name: str) -> bool:
        return bool(self._types) and type_name(self._types[0]) == name

    def dims(self, position: int) -> Dims | None:
        spec = spec_from(self._types[position]) if position < len(self._types) else None
        return spec.dims if spec else None

    def constant(self, position: int) -> NDArray[Any] | None:
        return constant_of(self._values[position]) if position < len(self._values) else None


def _described(fault: Fault) -> str:
    return f"the runtime's kernel loads, but {fault.text}"


def fault_of(node: onnx.NodeProto, types: Types) -> str | None:
    """One that needs a repair. ``types`` has None for an input that is absent, or whose type is not known."""
    rule = None if node.domain else rule_for("", node.op_type)  # the builder may write the others for a GPU
    fault = rule(_TypedNode(node, types)) if rule else None
    return _described(fault) if fault and fault.avoidance is Avoidance.REPAIR else None


def faults_in(model: ir.Model, avoidance: Avoidance = Avoidance.REPAIR) -> dict[ir.Node, str]:
    faults = {node: rule(_typed(node)) for node in nodes_of(model) if (rule := rule_for(node.domain, node.op_type))}
    return {node: _described(fault) for node, fault in faults.items() if fault and fault.avoidance is avoidance}


def _typed(node: ir.Node) -> _TypedNode:
    return _TypedNode(ir.serde.serialize_node(node), [*map(type_of, node.inputs)], node.inputs)
