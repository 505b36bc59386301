"""An operator's standard form, built for one node's opset, types and attributes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

from ort_lite import TensorSpec
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite.graphs._builder.emitter import IS_BLOCK, Emitter
from ort_lite.graphs._model.catalog import Catalog
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.values import INFERRED, attributes_of, declare, key_of, spec_of, type_of


@dataclass(frozen=True, eq=False)
class Body:
    graph: ir.Graph
    types: dict[ir.Value, onnx.TypeProto | None]  # the graph itself has none, so that it serves other shapes too
    operators: list[AnyOperator]  # its own, and then those whose standard forms it takes in

    def replace(self, node: ir.Node, document: Document) -> list[ir.Node]:
        """Puts a copy of the body in the node's place. Returns the new nodes."""
        copies: dict[Any, Any] = dict(zip(self.graph.inputs, node.inputs, strict=False))
        stem = node.name or node.op_type
        made = [self._copy(part, copies, lambda: document.names.fresh(f"{stem}/inner")) for part in self.graph]
        results = {old: copies[new] for old, new in zip(node.outputs, self.graph.outputs, strict=False) if old.name}
        document.replace([node], made, [*results], [*results.values()])
        return made

    def _copy(self, part: ir.Node, copies: dict[Any, Any], fresh_name: Callable[[], str]) -> ir.Node:
        attributes = [
            ir.AttrGraph(name, self._copy_block(found.value, copies, fresh_name)) if _is_block(found) else found
            for name, found in part.attributes.items()
        ]
        inputs = [copies.get(value) for value in part.inputs]
        node = ir.Node(part.domain, part.op_type, inputs, attributes, num_outputs=len(part.outputs))
        for value, copy in zip(part.outputs, node.outputs, strict=True):
            self._take_place(value, copy, copies)
        return node

    def _copy_block(self, block: ir.Graph, copies: dict[Any, Any], fresh_name: Callable[[], str]) -> ir.Graph:
        """It reads outer values directly, so each copy of the body needs its own, with names that nothing else has."""
        inputs = [self._take_place(value, ir.Value(name=fresh_name()), copies) for value in block.inputs]
        nodes = [self._copy(part, copies, fresh_name) for part in block]
        for node in nodes:
            node.name = fresh_name()
            for value in node.outputs:
                value.name = fresh_name()
        return ir.Graph(inputs, [copies[value] for value in block.outputs], nodes=nodes, name=block.name)

    def _take_place(self, value: ir.Value, copy: ir.Value, copies: dict[Any, Any]) -> ir.Value:
        copies[value], copy.meta[INFERRED] = copy, self.types[value]
        copy.type, copy.shape = value.type, value.shape
        return copy

    def typed_nodes(self) -> Iterator[tuple[onnx.NodeProto, list[onnx.TypeProto | None]]]:
        """Each node, with the types of its inputs."""
        for node in _with_nested(self.graph):
            yield ir.serde.serialize_node(node), [self.types[value] if value else None for value in node.inputs]


def _is_block(attribute: ir.Attr) -> bool:
    return attribute.type is ir.AttributeType.GRAPH and IS_BLOCK in attribute.value.meta


def _blocks_of(node: ir.Node) -> list[ir.Graph]:
    return [attribute.value for attribute in node.attributes.values() if _is_block(attribute)]


def _with_nested(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    found = list(nodes)
    for node in found:
        found += [inner for block in _blocks_of(node) for inner in block]
    return found


class Bodies:
    """The methods for one body raise NotImplementedError if the operator has no standard form for such a node."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._made: dict[Any, Body] = {}

    def of_node(self, node: ir.Node, catalog: Catalog) -> Body:
        specs = [spec_of(value) for value in node.inputs]
        if any(value is not None and spec is None for value, spec in zip(node.inputs, specs, strict=True)):
            raise NotImplementedError("the type of an input is not known")
        return self.make(catalog.find(node, specs), specs, attributes_of(node), len(node.outputs))

    def of_nodes(self, nodes: Iterable[ir.Node], catalog: Catalog) -> tuple[dict[ir.Node, Body], dict[ir.Node, str]]:
        """The body of each node that has one, and for each of the others the reason."""
        bodies, refusals = {}, {}
        for node in nodes:
            try:
                bodies[node] = self.of_node(node, catalog)
            except (NotImplementedError, TypeError, ValueError) as error:
                refusals[node] = str(error)
        return bodies, refusals

    def for_any_size(self, node: ir.Node, catalog: Catalog) -> Body:
        """The body for the node's ranks alone. Only a form that comes from a compiled body is sure to allow that."""
        declared = self.of_node(node, catalog)
        if declared.operators[0]._standard_form is not None:
            return declared
        specs = [x and TensorSpec(x.dtype, x.dims and [None] * len(x.dims)) for x in map(spec_of, node.inputs)]
        return self.make(declared.operators[0], specs, attributes_of(node), len(node.outputs))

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
        parameters = [ir.Value(name=f"input_{position}") for position in range(len(specs))]
        for parameter, spec in zip(parameters, specs, strict=True):
            if spec:
                declare(parameter, spec).const_value = None if spec.value is None else ir.tensor(spec.value)
        given = [spec and parameter for parameter, spec in zip(parameters, specs, strict=True)]
        emitter = _Expander(self._opset)
        outputs = emitter.expand(operator, given, attributes, count)
        nodes = _with_nested(emitter._nodes)
        ends = [x for node in nodes for block in _blocks_of(node) for x in (*block.inputs, *block.outputs)]
        made = (value for node in nodes for value in node.outputs)
        types = {value: type_of(value) for value in (*parameters, *ends, *made)}
        for value in types.keys() - set(ends):  # those declare only a type and a rank
            value.type = value.shape = value.const_value = None
        imports = {domain: opset for node in emitter._nodes for domain, opset in emitter._opsets(node.domain).items()}
        return Body(
            ir.Graph(parameters, outputs, nodes=emitter._nodes, opset_imports=imports), types, emitter.operators
        )


class _Expander(Emitter):
    """Where a standard form calls another custom operator, that one's standard form takes its place.

    The model's function for that name may have been made for other attributes, or may not exist.
    """

    def __init__(self, opset: int) -> None:
        super().__init__(opset)
        self.operators: list[AnyOperator] = []
        self._callers: list[AnyOperator] = []

    def expand(
        self, operator: AnyOperator, inputs: Sequence[Any], attributes: Mapping[str, Any], count: int
    ) -> list[ir.Value]:
        """Each output is a new value of its own."""
        if operator in self._callers:
            raise NotImplementedError(f"the standard form of {operator.schema.title} calls that same operator")
        self.operators.append(operator)
        self._callers.append(operator)
        try:
            results = operator.expand(self, inputs, attributes, count)
        except (AttributeError, TypeError, ValueError) as error:
            is_arithmetic = "magic handler" in str(error)
            reason = "its values have no arithmetic; write graph.call('Add', x, 1)" if is_arithmetic else error
            raise ValueError(f"the standard form of {operator.schema.title} fails: {reason}") from error
        finally:
            self._callers.pop()
        outputs, taken = [], set(inputs)
        for value in results:
            outputs.append(self.call("Identity", value) if value in taken else value)
            taken.add(value)
        return outputs

    def _add_custom(
        self,
        operator: AnyOperator,
        values: list[Any],
        attributes: Mapping[str, Any],
        specs: list[TensorSpec],
        name: str | None,
    ) -> list[ir.Value]:
        outputs = self.expand(operator, values, attributes, len(specs))
        return [
            declare(value, spec) if value.shape is None else value for value, spec in zip(outputs, specs, strict=True)
        ]
