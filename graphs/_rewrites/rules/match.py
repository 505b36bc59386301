"""A group of standard nodes, and the node of ours that computes the same."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_lite import TensorSpec
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite.graphs._builder.emitter import Emitter
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.values import spec_of


class NoMatch(Exception):
    """The node stays as it is. The message says why."""


@dataclass
class Match:
    nodes: list[ir.Node]  # the new node takes the first one's place and name
    operator: AnyOperator
    inputs: list[Any]  # values, or arrays for new constants
    outputs: list[ir.Value]
    attributes: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if any(spec is None for spec in self.specs):
            raise NoMatch("the type of an input is not known")

    def infer(self, document: Document) -> list[TensorSpec]:
        """Raises ``NoMatch`` if the operator does not take such a node."""
        try:
            return document.catalog.infer(self.operator, self.specs, self.attributes, len(self.outputs))
        except (TypeError, ValueError) as error:
            raise NoMatch(str(error)) from None

    @property
    def name(self) -> tuple[str, str]:
        return self.operator.schema.domain, self.operator.schema.op_type

    @property
    def specs(self) -> list[Any]:
        return [
            TensorSpec(given.dtype, given.shape, given) if isinstance(given, np.ndarray) else spec_of(given)
            for given in self.inputs
        ]

    def apply(self, document: Document, successors: dict[ir.Value, ir.Value]) -> None:
        """``successors`` has the values that earlier matches replaced, and gets this one's."""
        emitter = Emitter(document.opset)
        inputs = [successors.get(given, given) if isinstance(given, ir.Value) else given for given in self.inputs]
        values = [emitter.constant(given) if isinstance(given, np.ndarray) else given for given in inputs]
        made = emitter._add_custom(self.operator, values, self.attributes, self.infer(document), None)
        document.replace(self.nodes, emitter._nodes, self.outputs, made)
        successors.update(zip(self.outputs, made, strict=True))


def dims_after(spec: TensorSpec | None, axis: int) -> tuple[Any, ...] | None:
    """None if it is not known how many there are."""
    if axis == -1:
        return ()
    return None if spec is None or spec.dims is None else tuple(spec.dims[axis + 1 :])
