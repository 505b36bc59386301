"""Carries each operator's standard form in the model, as a local function of the same name.

A registered kernel wins over the function, and a runtime without the library inlines it. The runtime
mishandles overloads, so there is one body for each name, made for the model's opset and attributes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ort_lite import TensorSpec
from ort_lite.graphs._emitter import Emitter
from ort_lite.graphs._values import AnyOperator, Catalog, attributes_of, declare, nodes_of, spec_of

_FIRST_IR_WITH_FUNCTIONS = 8


@dataclass(frozen=True, eq=False)
class Body:
    function: ir.Function
    text: bytes  # equal for bodies that can stand in for each other


class Bodies:
    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._made: dict[Any, Body | None] = {}

    def of_node(self, node: ir.Node, catalog: Catalog) -> Body | None:
        specs = [spec_of(value) for value in node.inputs]
        if any(value is not None and spec is None for value, spec in zip(node.inputs, specs, strict=True)):
            return None
        return self.make(catalog.find(node, specs), specs, attributes_of(node), len(node.outputs))

    def make(
        self,
        operator: AnyOperator,
        specs: Sequence[TensorSpec | None],
        attributes: Mapping[str, Any],
        count: int,
    ) -> Body | None:
        """None if the operator has no standard form for such a node."""
        inputs = tuple(spec and (spec.dtype, spec.dims, _exactly(spec.value)) for spec in specs)
        key = operator, inputs, tuple((name, _exactly(value)) for name, value in attributes.items()), count
        if key not in self._made:
            try:
                self._made[key] = self._build(operator, specs, attributes, count)
            except NotImplementedError:
                self._made[key] = None
        return self._made[key]

    def _build(
        self,
        operator: AnyOperator,
        specs: Sequence[TensorSpec | None],
        attributes: Mapping[str, Any],
        count: int,
    ) -> Body:
        schema, emitter = operator.schema, Emitter(self._opset)
        specs = schema.padded(specs)
        parameters = [ir.Value(name=f"input_{position}") for position in range(len(specs))]
        for parameter, spec in zip(parameters, specs, strict=True):
            if spec:
                declare(parameter, spec).const_value = None if spec.value is None else ir.tensor(spec.value)
        given = [spec and parameter for parameter, spec in zip(parameters, specs, strict=True)]
        outputs = expand(operator, emitter, given, attributes, count)
        for value in (*parameters, *(value for node in emitter._nodes for value in node.outputs)):
            value.type = value.shape = value.const_value = None  # the body serves nodes of other shapes too
        imports = {node.domain: 1 for node in emitter._nodes} | {"": self._opset}
        graph = ir.Graph(parameters, outputs, nodes=emitter._nodes, opset_imports=imports)
        names = [ir.Attr(found.stored_as, ir.AttributeType.UNDEFINED, None) for found in schema.attributes]
        function = ir.Function(schema.domain, schema.op_type, graph=graph, attributes=names)
        return Body(function, ir.serde.serialize_function(function).SerializeToString(deterministic=True))


def expand(
    operator: AnyOperator, emitter: Emitter, inputs: Sequence[Any], attributes: Mapping[str, Any], count: int
) -> list[ir.Value]:
    """The standard form, with each output a distinct value of its own making."""
    outputs: list[ir.Value] = []
    for value in operator.expand(emitter, inputs, attributes, count):
        outputs.append(emitter.call("Identity", value) if value in inputs or value in outputs else value)
    return outputs


def _exactly(value: Any) -> Any:
    return (value.dtype, value.shape, value.tobytes()) if hasattr(value, "tobytes") else repr(value)


def attach_functions(model: ir.Model, catalog: Catalog, bodies: Bodies) -> list[str]:
    """Returns the operators that have a standard form, but whose nodes cannot share one body."""
    found: dict[tuple[str, str], dict[bytes | None, Body | None]] = {}
    for node in nodes_of(model):
        if node in catalog:
            body = bodies.of_node(node, catalog)
            found.setdefault((node.domain, node.op_type), {})[body and body.text] = body
    conflicts = []
    for (domain, op_type), distinct in found.items():
        body, *others = distinct.values()
        if others:
            conflicts.append(f"{domain}::{op_type}")
            model.functions.pop((domain, op_type, ""), None)
        elif body and domain:  # a function cannot be in the default domain
            model.functions[domain, op_type, ""] = body.function
            model.ir_version = max(model.ir_version, _FIRST_IR_WITH_FUNCTIONS)
            for used in body.function.opset_imports:
                model.opset_imports.setdefault(used, 1)
    return conflicts
