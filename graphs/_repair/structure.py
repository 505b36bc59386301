"""Repairs faults in how a graph is put together, which are in no one node's types or version."""

from collections import ChainMap, Counter
from collections.abc import Iterator

import onnx_ir as ir

from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.normalization import give_the_same
from ort_lite.graphs._model.values import nodes_of, spec_of, standard, subgraphs_of
from ort_lite.graphs._repair.changes import Changes, Fix

_SCALES, _SIZES = 2, 3  # among the inputs of a Resize
_FIRST_OPSET_WITH_OPTIONAL_SCALES = 13
_REPEATED = "equal nodes define it more than once"


def repair_names(document: Document, changes: Changes) -> None:
    """onnx_ir's ``NameFixPass`` neither says what it renamed, nor asks whether two definitions agree."""
    for name in document.repeated_values:
        changes.fixes.append(Fix(name, "declaration", _REPEATED, "defined once"))
    for value in list(_repeated_in_subgraphs(document.model.graph, ChainMap())):
        name, value.name = value.name or "", document.names.fresh(value.name or "")
        changes.fixes.append(Fix(name, "declaration", _REPEATED, "numbered in the subgraph"))
    for graph in document.model.graphs():
        seen = Counter[str]()
        for node in (node for node in graph if node.name):
            seen[name := node.name or ""] += 1
            if seen[name] > 1:
                node.name = document.names.fresh(name)
        for name, count in seen.items():
            if count > 1:
                fault = f"{count} nodes have this name"
                changes.fixes.append(Fix(name, "declaration", fault, "numbered in all but the first"))


def _repeated_in_subgraphs(graph: ir.Graph, outer: ChainMap[str, ir.Node]) -> Iterator[ir.Value]:
    """``outer`` has the node that defines each value of the enclosing graphs."""
    scope = outer.new_child()
    for node in graph:
        for subgraph in subgraphs_of(node):
            yield from _repeated_in_subgraphs(subgraph, scope)
        for value in node.outputs:
            first = outer.get(value.name or "")
            if first is not None and give_the_same(*map(ir.serde.serialize_node, (first, node))):
                yield value
            if value.name:
                scope[value.name] = node


def repair_resizes(document: Document, changes: Changes) -> None:
    """Beside sizes, a Resize's scales must be empty. The runtime sees that only in a constant."""
    if document.opset < _FIRST_OPSET_WITH_OPTIONAL_SCALES:
        return
    nodes = [node for node in nodes_of(document.model) if _has_computed_empty_scales(node)]
    for node in nodes:
        node.replace_input_with(_SCALES, None)
        verdict = runtime.Verdict("invalid", "the runtime does not see that its scales are empty")
        changes.of_node(node, "without its empty scales", verdict, [])
    if nodes:
        document.infer_again()


def _has_computed_empty_scales(node: ir.Node) -> bool:
    if not (standard(node, "Resize") and len(node.inputs) > _SIZES and node.inputs[_SIZES]):
        return False
    spec = spec_of(node.inputs[_SCALES])
    return spec is not None and 0 in (spec.dims or ()) and spec.value is None
