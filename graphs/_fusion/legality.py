"""Gives each node of a model its role in a region, or the reason why it can have none.

A node that has a definition is traced alone, which shows whether it compiles.
"""

import math
from collections.abc import Mapping
from typing import Literal

import numpy as np
import onnx_ir as ir

from ort_lite._base.typical_sizes import TypicalSizes
from ort_lite.graphs._definitions import size_inputs, why_not
from ort_lite.graphs._fusion.outliner import Facts, OutlinedFunction, Role, outline, reads_only_a_shape
from ort_lite.graphs._fusion.region_code import RegionCode, Unfit
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.inference import Inferred
from ort_lite.graphs._model.shapes import ShapeAnalysis, bare_proto
from ort_lite.graphs._model.values import constant_of, standard, subgraphs_of

_VIEWS = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_PRODUCTS = ("MatMul", "FusedMatMul", "Gemm", "FusedGemm", "Einsum")
_WINDOWED = ("AveragePool", "Conv", "ConvTranspose", "FusedConv", "LpPool", "MaxPool")
_LONGEST_SIZE_VECTOR, _LONGEST_SIZE_CHAIN = 16, 200
_FARTHEST_FROM_SOFTMAX = 8


def classify_nodes(document: Document, barred: Mapping[ir.Node, str], dims: TypicalSizes | None = None) -> Facts:
    """``barred`` has the nodes that must stay out of regions, with the reasons. ``dims`` has typical sizes."""
    classifier = _Classifier(document, barred, dims)
    classifier.visit(document.model.graph)
    roles = classifier.facts.roles
    for node in roles:
        readers = node.successors()
        is_shared = len(readers) > 1 and all(roles.get(reader) is Role.WORK for reader in readers)
        if node.op_type == "ReorderOutput" and is_shared and not node.outputs[0].is_graph_output():
            roles[node] = Role.REORDER
    return classifier.facts


class _Classifier:
    def __init__(self, document: Document, barred: Mapping[ir.Node, str], dims: TypicalSizes | None) -> None:
        shapes = ShapeAnalysis(document.model, document.catalog, document.prober, speculates=True, dims=dims)
        tensors = {value: found for value, found in shapes.values.items() if found.dtype is not None}
        self.facts = Facts(document.model.opset_imports, tensors, shapes.usual_shape)
        self._barred = barred
        self._refusals: dict[tuple[str, str], str | None] = {}
        self._chain_lengths: dict[ir.Value | None, int] = {}

    def visit(self, graph: ir.Graph) -> None:
        for node in graph:
            subgraphs = list(subgraphs_of(node))
            for subgraph in subgraphs:
                self.visit(subgraph)
            if not subgraphs:
                self.facts.protos[node] = bare_proto(node)
            self.facts.positions[node] = len(self.facts.positions)
            try:
                self.facts.roles[node] = self._role_of(node)
            except Unfit as reason:
                self.facts.reasons[node] = str(reason)

    def _role_of(self, node: ir.Node) -> Role:
        facts = self.facts
        self._require_a_definition(node)
        inputs = [value for value in node.inputs if value is not None]
        if any(not facts.is_size(value) for value in _size_operands(node, facts)):
            raise Unfit("one of its sizes or settings comes from data, and not from shapes and constants")
        if self._is_size_arithmetic(node, inputs):
            return Role.SIZE
        if all(constant_of(value) is not None or _is_weight(value) for value in inputs):
            raise Unfit("it computes on constants alone")
        if node.op_type in _PRODUCTS and not _is_in_attention(node):
            raise Unfit("the runtime's matrix products are faster, outside attention")
        if node.op_type in _WINDOWED:
            raise Unfit("the runtime's convolutions and pools are faster")
        self._trace(node)
        if node in self._barred:
            raise Unfit(self._barred[node])
        return Role.VIEW if standard(node, *_VIEWS) else Role.PRODUCT if node.op_type in _PRODUCTS else Role.WORK

    def _require_a_definition(self, node: ir.Node) -> None:
        facts = self.facts
        if node not in facts.protos:
            raise Unfit("it has a subgraph")
        values = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
        if any(value not in facts.specs for value in values):
            raise Unfit("the type of an input or an output is not known")
        dtypes = [facts.specs[value].dtype if value else None for value in node.inputs]
        if reason := why_not(facts.protos[node], facts.opsets, dtypes):
            raise Unfit(reason)
        if any(facts.specs[value].dtype == np.float16 for value in values):
            raise Unfit("the runtime computes float16 together with its neighbours, in float32")
        if any(facts.specs[value].shape is None for value in node.inputs if value is not None):
            raise Unfit("the rank of an input is not known")

    def _is_size_arithmetic(self, node: ir.Node, inputs: list[ir.Value]) -> bool:
        facts = self.facts
        if node.domain:
            return False
        if standard(node, "Shape"):
            return True
        if reads_only_a_shape(node) or not all(map(facts.is_size, inputs)):
            return False
        length = 1 + sum(self._chain_lengths.get(value, 1) for value in inputs)
        if length > _LONGEST_SIZE_CHAIN:
            return False
        self._chain_lengths.update(dict.fromkeys(node.outputs, length))
        return all(value in facts.specs and _is_short(facts.specs[value]) for value in node.outputs)

    def _trace(self, node: ir.Node) -> None:
        alone = outline(self.facts, [node], [value for value in node.outputs if value.name])
        reason = self._refusal(alone, "usual")
        if reason and standard(node, "Reshape"):  # such as one that parts batches from heads
            reason = self._refusal(alone, "general")
            self.facts.unusual.add(node)
        if reason:
            raise Unfit(reason)

    def _refusal(self, alone: OutlinedFunction, kind: Literal["usual", "general"]) -> str | None:
        key = alone.function.domain, kind
        if key not in self._refusals:
            self._refusals[key] = None
            try:
                RegionCode(alone.function, alone.signature).usual_program(kind)
            except Exception as error:  # whatever went wrong, the runtime still has the node
                self._refusals[key] = str(Unfit.because_of(error))
        return self._refusals[key]


def _size_operands(node: ir.Node, facts: Facts) -> list[ir.Value]:
    positions = size_inputs(facts.protos[node])
    return [value for position, value in enumerate(node.inputs) if position in positions and value is not None]


def _is_weight(value: ir.Value) -> bool:
    return (value.is_initializer() and not value.is_graph_input()) or standard(value.producer(), "Constant")


def _is_short(found: Inferred) -> bool:
    return found.is_fixed and math.prod(found.shape or ()) <= _LONGEST_SIZE_VECTOR


def _is_in_attention(product: ir.Node) -> bool:
    """Whether it multiplies two activations, and makes the scores of a Softmax or uses its result."""
    if any(value is None or _is_weight(value) for value in product.inputs[:2]):
        return False
    for step in (ir.Node.successors, ir.Node.predecessors):
        frontier = {product}
        for _ in range(_FARTHEST_FROM_SOFTMAX):
            frontier = {found for node in frontier for found in step(node) if found.op_type not in _PRODUCTS}
            if any(standard(node, "Softmax") for node in frontier):
                return True
    return False
