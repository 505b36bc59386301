"""Puts one node in the place of each region."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ort_lite.graphs._fusion.outliner import Facts, RegionInput
from ort_lite.graphs._fusion.planner import FusionPlan
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.values import INFERRED, nodes_of, spec_of, standard, subgraphs_of

_FIRST_OPSET_WITH_CONSTANT_OF_SHAPE = 9


def replace(document: Document, plan: FusionPlan) -> list[ir.Node]:
    """Returns each region's node. Nodes and weights that only the regions used are removed."""
    if plan.regions:
        _loosen_stale_shapes(document.model)
    carriers = _Carriers(document, plan.facts)
    calls = []
    for region in plan.regions:
        anchor, outline = region.candidate.work[0], region.candidate.outline
        inputs = [carriers.value_for(given, anchor) for given in outline.inputs]
        function = outline.function
        call = ir.Node(function.domain, function.name, inputs, num_outputs=len(outline.outputs), name=region.name)
        document.model.opset_imports[function.domain] = 1
        calls.append(call)
    # Only now, since one region's inputs may be another's outputs.
    for region, call in zip(plan.regions, calls, strict=True):
        for old, new in zip(region.candidate.outline.outputs, call.outputs, strict=True):
            document.take_over(old, new)
            new.shape = old.shape  # the runtime infers nothing through a region
        region.candidate.work[0].prepend(call)
    work = [node for region in plan.regions for node in region.candidate.work]
    document.remove(_with_unused_free_nodes(work, plan.facts))
    document.model.graph.sort()
    _name_apart(document, calls)
    return calls


def _with_unused_free_nodes(replaced: Sequence[ir.Node], facts: Facts) -> set[ir.Node]:
    gone, pending = set(replaced), list(replaced)

    def is_unused(value: ir.Value) -> bool:
        return not value.is_graph_output() and all(use.node in gone for use in value.uses())

    # Free nodes that led nowhere in the first place must go too, if they read a value that goes.
    for node in pending:  # grows
        for reader in node.successors():
            if reader not in gone:
                gone.add(reader)
                pending.append(reader)
    while pending:
        for producer in pending.pop().predecessors():
            if facts.is_free(producer) and producer not in gone and all(map(is_unused, producer.outputs)):
                gone.add(producer)
                pending.append(producer)
    return gone


def _name_apart(document: Document, calls: Sequence[ir.Node]) -> None:
    """A region may be named after an output, and a node may have that name too."""
    taken = {node.name for node in set(nodes_of(document.model)).difference(calls)}
    for call in calls:
        if call.name in taken:
            call.name = document.names.fresh(call.name or "")
        taken.add(call.name)


class _Carriers:
    """Makes the empty tensors whose shapes carry sizes into regions."""

    def __init__(self, document: Document, facts: Facts) -> None:
        self._document, self._facts = document, facts
        self._made: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}

    def value_for(self, given: RegionInput, anchor: ir.Node) -> ir.Value:
        if not given.is_carried:
            return given.value
        key = given.value, anchor.graph
        if key not in self._made:
            self._made[key] = self._carrier_of(given.value, anchor)
        return self._made[key]

    def _carrier_of(self, sizes: ir.Value, anchor: ir.Node) -> ir.Value:
        zero = self._add(anchor, "Constant", [], value=ir.tensor(np.zeros(1, np.int64)))
        shape = self._add(anchor, "Concat", [zero, sizes], axis=0)
        if self._document.opset >= _FIRST_OPSET_WITH_CONSTANT_OF_SHAPE:
            return self._add(anchor, "ConstantOfShape", [shape])
        (rank,) = self._facts.usual_shape(self._facts.specs[sizes].shape)
        one = self._add(anchor, "Constant", [], value=ir.tensor(np.zeros((1,) * (1 + rank), np.float32)))
        return self._add(anchor, "Tile", [one, shape])

    def _add(
        self, anchor: ir.Node, op_type: str, inputs: list[ir.Value], **attributes: int | ir.TensorProtocol
    ) -> ir.Value:
        node = ir.node(op_type, inputs, attributes, name=self._document.names.fresh(f"sizes/{op_type}"))
        node.outputs[0].name = self._document.names.fresh(f"{node.name}:0")
        anchor.prepend(node)
        return node.outputs[0]


def _loosen_stale_shapes(model: ir.Model) -> None:
    """The runtime overrules a declared shape that its inference contradicts, but infers nothing through a region.

    So after one it would believe a stale shape, and plan its memory and the outputs of subgraphs by that.
    The model's own outputs stay as they are: a caller sees those, and the runtime only warns of them.
    """
    nodes = list(nodes_of(model))
    bodies = [graph for node in nodes if not standard(node, "If") for graph in subgraphs_of(node)]
    # A loop of no turns shapes its results by these, and a Scan needs their ranks.
    needed = {value for graph in bodies for value in graph.outputs}
    for value in (value for node in nodes for value in node.outputs):
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            continue
        if not (value.is_graph_output() and value.graph is model.graph):
            _loosen(value, needs_proof=value.graph is not model.graph and value not in needed)


def _loosen(value: ir.Value, needs_proof: bool) -> None:
    """With ``needs_proof`` a size stays only if inference confirms it, and otherwise unless that contradicts it."""
    spec = spec_of(value) if INFERRED in value.meta else None
    inferred = spec.dims if spec else None
    assert value.shape is not None
    if inferred is None:
        value.shape = None if needs_proof else value.shape
    elif len(inferred) != len(value.shape):
        value.shape = ir.Shape([None] * len(inferred))
    else:
        declared = [size if isinstance(size, int) else size.value for size in value.shape]
        value.shape = ir.Shape(
            [
                size if size == found or not (needs_proof or isinstance(found, int)) else None
                for size, found in zip(declared, inferred, strict=True)
            ]
        )
