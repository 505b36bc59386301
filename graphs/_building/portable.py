"""Carries each operator's standard form in the model, as a local function of the same name.

A registered kernel wins over the function, and a runtime without the library inlines it. The runtime
mishandles overloads, so there is one body for each name, made for the model's opset and attributes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

from ort_lite import TensorSpec
from ort_lite.graphs._building.emitter import Emitter
from ort_lite.graphs._model.catalog import Catalog
from ort_lite.graphs._model.values import (
    INFERRED,
    AnyOperator,
    attributes_of,
    declare,
    key_of,
    nodes_of,
    spec_of,
    type_of,
)

_FIRST_IR_WITH_FUNCTIONS = 8


@dataclass(frozen=True, eq=False)
class Body:
    function: ir.Function
    text: bytes  # equal for bodies that can stand in for each other
    types: dict[ir.Value, onnx.TypeProto | None]  # the function itself has none, so that it serves other shapes too

    def instantiate(self, inputs: Sequence[ir.Value | None]) -> tuple[list[ir.Node], list[Any]]:
        """New nodes that compute it on these inputs, and their results."""
        twins: dict[Any, ir.Value | None] = dict(zip(self.function.inputs, inputs, strict=False))
        nodes = []
        for node in self.function:
            arguments = [twins.get(value) for value in node.inputs]
            nodes.append(
                ir.Node(node.domain, node.op_type, arguments, node.attributes.values(), num_outputs=len(node.outputs))
            )
            for value, twin in zip(node.outputs, nodes[-1].outputs, strict=True):
                twins[value], twin.meta[INFERRED] = twin, self.types[value]
        return nodes, [twins[value] for value in self.function.outputs]


class Bodies:
    """Each method raises NotImplementedError if the operator has no standard form for such a node."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._made: dict[Any, Body] = {}

    def of_node(self, node: ir.Node, catalog: Catalog) -> Body:
        specs = [spec_of(value) for value in node.inputs]
        if any(value is not None and spec is None for value, spec in zip(node.inputs, specs, strict=True)):
            raise NotImplementedError("the type of an input is not known")
        return self.make(catalog.find(node, specs), specs, attributes_of(node), len(node.outputs))

    def make(
        self, operator: AnyOperator, specs: Sequence[TensorSpec | None], attributes: Mapping[str, Any], count: int
    ) -> Body:
        key = operator, key_of(specs, attributes), count
        if key not in self._made:
            self._made[key] = self._build(operator, operator.schema.padded(specs), attributes, count)
        return self._made[key]

    def _build(
        self, operator: AnyOperator, specs: Sequence[TensorSpec | None], attributes: Mapping[str, Any], count: int
    ) -> Body:
        schema, emitter = operator.schema, Emitter(self._opset)
        parameters = [ir.Value(name=f"input_{position}") for position in range(len(specs))]
        for parameter, spec in zip(parameters, specs, strict=True):
            if spec:
                declare(parameter, spec).const_value = None if spec.value is None else ir.tensor(spec.value)
        given = [spec and parameter for parameter, spec in zip(parameters, specs, strict=True)]
        outputs: list[ir.Value] = []
        for value in _expanded(operator, emitter, given, attributes, count):  # each output must be a value of its own
            outputs.append(emitter.call("Identity", value) if value in parameters or value in outputs else value)
        if any((node.domain, node.op_type) == (schema.domain, schema.op_type) for node in emitter._nodes):
            raise NotImplementedError(f"the standard form of {schema.title} calls that same operator")
        types = {
            value: type_of(value)
            for value in (*parameters, *(value for node in emitter._nodes for value in node.outputs))
        }
        for value in types:
            value.type = value.shape = value.const_value = None
        imports = {node.domain: 1 for node in emitter._nodes} | {"": self._opset}
        graph = ir.Graph(parameters, outputs, nodes=emitter._nodes, opset_imports=imports)
        names = [ir.Attr(found.stored_as, ir.AttributeType.UNDEFINED, None) for found in schema.attributes]
        function = ir.Function(schema.domain, schema.op_type, graph=graph, attributes=names)
        return Body(function, ir.serde.serialize_function(function).SerializeToString(deterministic=True), types)


def _expanded(operator: AnyOperator, *arguments: Any) -> list[Any]:
    try:
        return operator.expand(*arguments)
    except (AttributeError, TypeError, ValueError) as error:
        reason = (
            "its values have no arithmetic; write graph.call('Add', x, 1)" if "magic handler" in str(error) else error
        )
        raise ValueError(f"the standard form of {operator.schema.title} fails: {reason}") from error


def body_or_none(make: Callable[..., Body], *arguments: Any) -> Body | None:
    try:
        return make(*arguments)
    except NotImplementedError:
        return None


def attach_functions(model: ir.Model, catalog: Catalog, bodies: Bodies) -> list[str]:
    """Returns the operators that have a standard form, but whose nodes cannot share one body."""
    found: dict[tuple[str, str], dict[bytes | None, Body | None]] = {}
    for node in nodes_of(model):
        if node in catalog:
            body = body_or_none(bodies.of_node, node, catalog)
            found.setdefault((node.domain, node.op_type), {})[body.text if body else None] = body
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
