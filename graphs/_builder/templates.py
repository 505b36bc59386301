"""Merges the bodies of several nodes into one, with a blank wherever their constants or attributes differ.

The bodies are walked together, from their outputs back. A merged value stands for one value of each body,
and equals it once the blanks are filled for that body. Either every body makes its value by the same
operator, or some have an arithmetic step with a number, which the others get with a number that changes nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_lite.graphs._builder.standard_forms import Body
from ort_lite.graphs._model.values import spec_from, standard

_NEUTRAL = {"Add": -0.0, "Sub": 0.0, "Mul": 1.0, "Div": 1.0}  # adding +0 would turn -0 into +0
_HAVE_ARITHMETIC = (np.float32, np.float64, np.int32, np.int64)  # at every opset


@dataclass(frozen=True)
class Blank:
    """An attribute that a merged node lacks. ``values`` has it for each body."""

    node: ir.Node
    values: list[ir.Attr]


@dataclass(frozen=True)
class Merged:
    graph: ir.Graph
    blanks: list[Blank]


class _StructureDiffers(Exception):
    pass


def merge(bodies: Sequence[Body]) -> Merged | None:
    """None if the bodies differ in structure."""
    if len({len(body.graph.inputs) for body in bodies}) > 1 or len({len(body.graph.outputs) for body in bodies}) > 1:
        return None
    try:
        return _Merger(bodies).merged()
    except _StructureDiffers:
        return None


Values = tuple[Any, ...]  # one for each body


class _Merger:
    def __init__(self, bodies: Sequence[Body]) -> None:
        self._bodies = bodies
        self._inputs = [ir.Value(name=value.name) for value in bodies[0].graph.inputs]
        self._nodes: list[ir.Node] = []
        self._blanks: list[Blank] = []
        self._used: set[ir.Node] = set()
        self._merged: dict[Values, ir.Value | None] = {(None,) * len(bodies): None}
        self._merged.update(zip(zip(*(body.graph.inputs for body in bodies), strict=True), self._inputs, strict=True))

    def merged(self) -> Merged:
        wanted = list(zip(*(body.graph.outputs for body in self._bodies), strict=True))
        pending = wanted[::-1]
        while pending:  # with no recursion, since a body may be a long chain
            if pending[-1] in self._merged:
                pending.pop()
            else:
                pending += self._merge_or_list_missing(pending[-1])
        outputs: list[Any] = [self._merged[values] for values in wanted]
        imports = {domain: opset for body in self._bodies for domain, opset in body.graph.opset_imports.items()}
        return Merged(ir.Graph(self._inputs, outputs, nodes=self._nodes, opset_imports=imports), self._blanks)

    def _merge_or_list_missing(self, values: Values) -> list[Values]:
        """Merge these values if their inputs are merged already, and otherwise return the inputs that are not."""
        if any(value is None for value in values):
            raise _StructureDiffers
        if len({_outline(value) for value in values}) == 1 and values[0].producer() is not None:
            return self._merge_nodes([value.producer() for value in values])
        for op_type in _NEUTRAL:
            steps = [_arithmetic_step(value, op_type) for value in values]
            if any(steps):
                return self._merge_steps(values, op_type, steps)
        raise _StructureDiffers

    def _merge_nodes(self, nodes: list[ir.Node]) -> list[Values]:
        first, inputs = nodes[0], list(zip(*(node.inputs for node in nodes), strict=True))
        if missing := [values for values in inputs if values not in self._merged]:
            return missing[::-1]
        if not standard(first, "Constant"):
            if not self._used.isdisjoint(nodes):  # computed twice, a random value would be two
                raise _StructureDiffers
            self._used.update(nodes)
        attributes = [[node.attributes[name] for node in nodes] for name in first.attributes]
        arguments = [self._merged[values] for values in inputs]
        node = self._add(first.domain, first.op_type, arguments, attributes, len(first.outputs))
        self._merged.update(zip(zip(*(node.outputs for node in nodes), strict=True), node.outputs, strict=True))
        return []

    def _merge_steps(self, values: Values, op_type: str, steps: list[tuple[ir.Value, ir.Attr] | None]) -> list[Values]:
        complete = [
            step or (value, _neutral_number(body, value, op_type))
            for body, value, step in zip(self._bodies, values, steps, strict=True)
        ]
        operands, numbers = zip(*complete, strict=True)
        if operands not in self._merged:
            return [operands]
        number = self._add("", "Constant", [], [list(numbers)], 1).outputs[0]
        self._merged[values] = self._add("", op_type, [self._merged[operands], number], [], 1).outputs[0]
        return []

    def _add(
        self, domain: str, op_type: str, inputs: list[ir.Value | None], attributes: list[list[ir.Attr]], count: int
    ) -> ir.Node:
        node = ir.Node(domain, op_type, inputs, num_outputs=count, name=f"{op_type}_{len(self._nodes)}")
        for position, value in enumerate(node.outputs):
            value.name = f"{node.name}:{position}"
        for values in attributes:
            if values[0].type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS):  # it would read values by name
                raise _StructureDiffers
            if len({ir.serde.serialize_attribute(found).SerializeToString() for found in values}) == 1:
                node.attributes.add(values[0])
            else:
                self._blanks.append(Blank(node, values))
        self._nodes.append(node)
        return node


def _outline(value: ir.Value) -> Any:
    """Equal for values whose nodes differ in nothing but their inputs and the values of their attributes."""
    node = value.producer()
    if node is None:
        return value.name
    kinds = frozenset((found.name, found.type) for found in node.attributes.values())
    return node.domain, node.op_type, len(node.inputs), len(node.outputs), value.index(), kinds


def _arithmetic_step(value: ir.Value, op_type: str) -> tuple[ir.Value, ir.Attr] | None:
    """The operand and the number, if ``value`` is ``operand <op_type> number``."""
    node: Any = value.producer()
    if not standard(node, op_type):
        return None
    orders = [node.inputs, node.inputs[::-1]] if op_type in ("Add", "Mul") else [node.inputs]
    for operand, other in orders:
        number = other.producer().attributes.get("value") if standard(other.producer(), "Constant") else None
        if number is not None and number.value.shape.rank() == 0:
            return operand, number
    return None


def _neutral_number(body: Body, value: ir.Value, op_type: str) -> ir.Attr:
    spec = spec_from(body.types[value])
    if spec is None or spec.dtype not in _HAVE_ARITHMETIC:
        raise _StructureDiffers
    return ir.AttrTensor("value", ir.tensor(np.array(_NEUTRAL[op_type]).astype(spec.dtype)))
