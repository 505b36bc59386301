"""Runs one node, on arrays or under the tracer.

A node in an old form is upgraded first. At opset 11, ``Softmax(x)`` on three axes becomes ``Flatten``, today's
``Softmax``, ``Shape`` and ``Reshape``. Each node then runs on its definition, or on ``onnx.reference`` if it has none.
"""

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from ort_lite import TensorSpec
from ort_lite._base.element_types import DType
from ort_lite.graphs._definitions.arrays import widened
from ort_lite.graphs._definitions.calls import Call, Unrepairable, Values, Writer
from ort_lite.graphs._definitions.node import Node
from ort_lite.graphs._definitions.operators import DEFINITIONS
from ort_lite.graphs._definitions.sizes import numbers_in
from ort_lite.graphs._definitions.table import UPGRADED_OPSET, Definition, Tensor
from ort_lite.graphs._definitions.upgrades import Upgrade, next_upgrade
from ort_lite.graphs._model.values import INFERRED, type_from

# These have no definition, and only move or reinterpret elements, so that 16-bit floats stay as they are.
IN_THEIR_OWN_TYPES = frozenset(
    {
        "BitCast",
        "CenterCropPad",
        "Compress",
        "OptionalGetElement",
        "OptionalHasElement",
        "ReverseSequence",
        "TensorScatter",
    }
)

_Kinds = tuple[tuple[DType, int] | None, ...]  # the type and the rank of each input


class Evaluator:
    """``definition`` takes the place of the table's for the node's own operator."""

    def __init__(self, node: Node, definition: Definition | None = None) -> None:
        self.node = node
        self.definition = definition or DEFINITIONS.get((node.domain, node.op_type))
        self._is_old = _upgrade_for(node.call) is not None
        self._upgraded: dict[_Kinds, _Upgraded] = {}

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The results may be of wider types than the node's outputs, and are not rounded to those."""
        if not self._is_old:
            return self._results(self.node, inputs)
        kinds = tuple(None if x is None else (x.dtype, x.ndim) for x in inputs)
        if kinds not in self._upgraded:
            self._upgraded[kinds] = _Upgraded(self.node.call, kinds)
        upgraded = self._upgraded[kinds]
        values = dict(zip(upgraded.inputs, inputs, strict=True))
        for node, inputs_of_node, outputs in upgraded.parts:
            results = self._results(node, [values[value] if value else None for value in inputs_of_node])
            values.update(zip(outputs, results, strict=False))
        return [values[value] for value in upgraded.outputs]

    def _results(self, node: Node, inputs: Sequence[Tensor]) -> list[Tensor]:
        is_own = node.op_type == self.node.op_type
        if definition := self.definition if is_own else DEFINITIONS.get((node.domain, node.op_type)):
            return _on_definition(definition, node, inputs)
        return node.on_reference(*(inputs if node.op_type in IN_THEIR_OWN_TYPES else map(widened, inputs)))


def _on_definition(definition: Definition, node: Node, inputs: Sequence[Tensor]) -> list[Tensor]:
    def argument(position: int, x: Tensor) -> Any:
        if x is not None and definition.lists_sizes and position in definition.sizes:
            return numbers_in(x)
        return widened(x) if definition.widens else x

    offered = node.attributes | {"node": node}
    keywords = {name: offered[name] for name in definition.keywords & offered.keys()}
    returned = definition.function(*(argument(*pair) for pair in enumerate(inputs)), **keywords)
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def _upgrade_for(call: Call) -> Upgrade | None:
    definition = DEFINITIONS.get((call.domain, call.op_type))
    return next_upgrade(call, definition.since if definition else UPGRADED_OPSET)


class _Upgraded(Writer):
    """The nodes that mean what an old call does on such inputs. Each part is one, with its inputs and outputs."""

    def __init__(self, call: Call, kinds: _Kinds) -> None:
        super().__init__(UPGRADED_OPSET)
        self.parts: list[tuple[Node, Sequence[ir.Value | None], Values]] = []
        self.inputs = [kind and _value_of(*kind) for kind in kinds]
        try:
            self.outputs = self.write(call.at(call.opset, self.inputs))
        except Unrepairable as reason:
            raise ValueError(f"it cannot be upgraded from opset {call.opset}: {reason}") from None

    def write(self, call: Call) -> Values:
        upgrade = _upgrade_for(call)
        return upgrade(self, call) if upgrade else self.add(call)

    def add(self, call: Call, types: Sequence[onnx.TypeProto | None] | None = None) -> Values:
        outputs = super().add(call, types)
        self.parts.append((Node(call.to_proto(), {"": call.opset}), self.nodes[-1].inputs, outputs))
        return outputs


def _value_of(dtype: DType, rank: int) -> ir.Value:
    value = ir.Value()
    value.meta[INFERRED] = type_from(TensorSpec(dtype, (None,) * rank))
    return value
