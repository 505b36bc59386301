"""Where one of our nodes would change what a model does, although it computes the same as those it replaces."""

import numpy as np
import onnx_ir as ir

from ort_lite import ops
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.runtime import RANDOM_OPERATORS
from ort_lite.graphs._model.values import nodes_of, spec_of, standard, subgraphs_of
from ort_lite.graphs._rewrites.rules.match import Match, NoMatch


class Safety:
    def __init__(self, document: Document) -> None:
        self._document = document
        nodes = list(nodes_of(document.model))
        self.folded = _folded_values(nodes)
        self._scans_need = _values_that_scans_depend_on(nodes)

    def check(self, match: Match) -> None:
        """Raises ``NoMatch`` if the match is not valid, or not safe."""
        results = match.infer(self._document)
        if _passes_float16(match):
            raise NoMatch("the runtime computes float16 together with its neighbours, in float32")
        is_in_subgraph = match.nodes[0].graph is not self._document.model.graph
        if is_in_subgraph and match.outputs[0] in self.folded:
            # Runtime 1.24 fails on a large constant that is still in use in a branch which it inlines.
            raise NoMatch("it computes on constants or shapes, which the runtime folds")
        if is_in_subgraph and self._may_refuse_an_index_at_load(match):
            raise NoMatch("its constant index may be out of range, which in a subgraph is an error only if it runs")
        if any(spec.dims is None for spec in results) and not self._scans_need.isdisjoint(match.outputs):
            raise NoMatch("the rank of its result is not known, and the runtime needs it for a Scan")

    def unranked_before_scans(self) -> list[ir.Node]:
        """The nodes whose results a Scan needs the rank of, where only the runtime could infer that."""
        unranked = (value for value in self._scans_need if value and getattr(spec_of(value), "dims", None) is None)
        return [node for value in unranked if (node := value.producer())]

    def _may_refuse_an_index_at_load(self, match: Match) -> bool:
        """Our Gather checks constant indices when the model loads, and the runtime finds more constants than we do."""
        if match.operator is not ops.gather:
            return False
        data, indices, *axis = match.specs
        length = None if data.dims is None else data.dims[axis[0].value.item() if axis else 0]
        is_checked = indices.value is not None and isinstance(length, int)
        return not is_checked and (match.inputs[1] in self.folded or _is_constant(match.inputs[1]))


def _is_constant(value: ir.Value) -> bool:
    return value.is_initializer() and not value.is_graph_input()


def _folded_values(nodes: list[ir.Node]) -> set[ir.Value]:
    """Those computed from constants and shapes alone. The runtime folds or merges them, but never a custom node."""
    folded: set[ir.Value] = set()
    for node in nodes:
        is_fixed = all(value in folded or _is_constant(value) for value in node.inputs if value is not None)
        is_foldable = not node.domain and node.op_type not in RANDOM_OPERATORS and node.op_type not in ("If", "Loop")
        if standard(node, "Shape", "Size") or (is_fixed and is_foldable):
            folded.update(node.outputs)
    return folded


def _passes_float16(match: Match) -> bool:
    """Whether a float16 value that the runtime may keep in float32 goes between the match and another node."""
    given = [value for value in match.inputs if isinstance(value, ir.Value) and _is_float16(value)]
    if any(value.producer() is not None and not standard(value.producer(), "Constant") for value in given):
        return True
    only_moves_data = match.operator in (ops.gather, ops.unstack)
    return not only_moves_data and any(_is_float16(value) and value.uses() for value in match.outputs)


def _is_float16(value: ir.Value) -> bool:
    spec = spec_of(value)
    return spec is not None and spec.dtype == np.float16


def _values_that_scans_depend_on(nodes: list[ir.Node]) -> set[ir.Value | None]:
    """Those from whose shapes the runtime may infer what a Scan's body gives."""
    needed: set[ir.Value | None] = set()
    for node in reversed(nodes):
        if standard(node, "Scan") or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            for inner in (inner for graph in subgraphs_of(node) for inner in graph.all_nodes()):
                needed.update(inner.inputs, inner.outputs)
    return needed
