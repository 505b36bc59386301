"""The record of a repair."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from ort_lite.graphs._model.runtime import Reason, Verdict
from ort_lite.graphs._model.values import label_of
from ort_lite.graphs._rewrites.rewrite import Decision


@dataclass
class NodeChange:
    name: str
    notes: list[str]  # what became of it
    verdict: Verdict | None  # None if it only had to follow the model to another opset


class Fix(NamedTuple):
    """A change to something other than a node."""

    name: str
    reason: Reason
    fault: str
    action: str

    @property
    def decision(self) -> Decision:
        return Decision(self.name, self.reason, f"{self.action}: {self.fault}")


class Stranded(NamedTuple):
    """A node that the model's opset cannot express. It has its meaning at ``opset``, or at none."""

    opset: int | None
    reason: str
    verdict: Verdict


@dataclass
class Changes:
    """Nodes are those that the model had at first, whatever has replaced them since."""

    nodes: dict[ir.Node, NodeChange] = field(default_factory=dict)
    fixes: list[Fix] = field(default_factory=list)
    opsets: tuple[int, int] | None = None  # the old one and the new one
    stranded: dict[ir.Node, Stranded] = field(default_factory=dict)
    obstacles: dict[ir.Node, str] = field(default_factory=dict)  # why a node could not go to another opset
    origins: dict[ir.Node, ir.Node] = field(default_factory=dict)  # of the nodes that were made
    retyped: set[ir.Node] = field(default_factory=set)  # with inputs of new types, or integers that such a node gave

    def of_node(self, node: ir.Node, note: str, verdict: Verdict | None, made: Sequence[ir.Node]) -> None:
        origin = self.origins.get(node, node)
        change = self.nodes.setdefault(origin, NodeChange(label_of(origin), [], None))
        change.verdict = change.verdict or verdict
        if note not in change.notes:
            change.notes.append(note)
        self.origins.update(dict.fromkeys(made, origin))

    def of_opset(self, old: int, new: int) -> None:
        self.opsets = self.opsets[0] if self.opsets else old, new
