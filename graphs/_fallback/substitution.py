"""Moves the standard nodes that no repair serves to the fallback."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from ort_lite import TensorSpec, ops
from ort_lite.graphs._definitions.node import Node
from ort_lite.graphs._fallback.coverage import objection_to
from ort_lite.graphs._fallback.stand_ins import stand_in_for
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.values import declare, spec_from, type_of


def _specs(values: Any) -> list[TensorSpec | None]:
    return [spec_from(type_of(value)) for value in values if value is not None and value.name]


def why_not(node: ir.Node, opsets: Mapping[str, int]) -> str | None:
    any_type = ops.gather.schema.inputs[0]
    if not all(spec and any_type.allows(spec.dtype) for spec in _specs([*node.inputs, *node.outputs])):
        return "the fallback needs tensors of known, whole-byte types"
    dtypes = [spec.dtype if spec else None for spec in map(spec_from, map(type_of, node.inputs))]
    return objection_to(Node(ir.serde.serialize_node(node), opsets), dtypes)


def move_to_reference(node: ir.Node, document: Document, opsets: Mapping[str, int]) -> None:
    inputs = [value for value in node.inputs if value is not None]
    outputs = [value for value in node.outputs if value.name]
    specs: list[Any] = _specs([*inputs, *outputs])
    dtypes, original = [spec.dtype for spec in specs], ir.serde.serialize_node(node)
    for attribute in original.attribute:
        document.external.bring_in(attribute.t)
    domain, holder = stand_in_for(original, dtypes[: len(inputs)], dtypes[len(inputs) :], opsets)
    stand_in = ir.Node(domain, node.op_type, inputs, [holder], num_outputs=len(outputs))
    document.replace([node], [stand_in], outputs, list(map(declare, stand_in.outputs, specs[len(inputs) :])))
