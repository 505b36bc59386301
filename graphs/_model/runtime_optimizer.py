"""Reads from the runtime's optimized graph what became of each node, so that no rewrite has to guess."""

from collections.abc import Collection
from typing import NamedTuple

import onnx
import onnx_ir as ir

from ort_lite._base.source import graphs_under
from ort_lite.graphs._model.values import label_of, nodes_of, standard

_REPAIRED = "ort_lite.repaired"  # stands for the domain of a node that the runtime refuses, so no rewrite takes it


class Counterpart(NamedTuple):
    """The runtime's node that does this one's work. ``is_last`` says that it gives this one's output."""

    domain: str
    op_type: str
    is_last: bool

    @property
    def description(self) -> str:
        if self.domain == _REPAIRED:
            return "the runtime has no kernel for it"
        return "the runtime folds it" if self.op_type == "Constant" else f"the runtime merges it into {self.op_type}"


def counterparts_of(
    model: ir.Model, optimized: onnx.GraphProto, repaired: Collection[str]
) -> dict[ir.Node, Counterpart]:
    """Of the nodes that the runtime does not keep as they are. ``repaired`` names those that it refused."""
    makers = _makers_of_values(optimized)
    for refused in (found for found in nodes_of(model) if label_of(found) in repaired):
        makers |= {value.name: [(_REPAIRED, refused.op_type)] for value in refused.outputs if value.name}
    counterparts: dict[ir.Node, Counterpart] = {}
    takers: dict[ir.Node, tuple[str, str]] = {}
    for node in reversed(list(nodes_of(model))):
        found = [maker for value in node.outputs for maker in makers.get(value.name or "", ())]
        own = (node.domain, node.op_type) if (node.domain, node.op_type) in found else next(iter(found), None)
        taker = own or next((takers[reader] for reader in node.successors() if reader in takers), None)
        if taker is not None:
            takers[node] = taker
            is_renamed = any(standard(reader, "Identity") for reader in node.successors())
            if (taker if is_renamed else own) != (node.domain, node.op_type):
                counterparts[node] = Counterpart(*taker, is_last=own is not None)
    return counterparts


def _makers_of_values(optimized: onnx.GraphProto) -> dict[str, list[tuple[str, str]]]:
    """For each value, the domain and the operator of its node. Subgraphs may share a name."""
    graphs = list(graphs_under([optimized]))
    makers = {tensor.name: [("", "Constant")] for graph in graphs for tensor in graph.initializer}
    for node in (node for graph in graphs for node in graph.node):
        for name in filter(None, node.output):
            makers.setdefault(name, []).append((node.domain, node.op_type))
    return makers
