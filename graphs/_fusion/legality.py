"""Gives each node of a model its role in a region, or the reason why it can have none.

A node that has a definition is traced alone, which shows whether it compiles. A layer is not, since it is seldom like
another, and its region shows as much.
"""

import functools
import math
from collections.abc import Mapping
from typing import Literal

import onnx_ir as ir

from ort_lite._base.typical_sizes import TypicalSizes
from ort_lite._compiler.program import steps
from ort_lite.graphs._definitions import size_inputs, why_not
from ort_lite.graphs._definitions.table import MICROSOFT
from ort_lite.graphs._fusion import layouts, narrow_weights
from ort_lite.graphs._fusion.outliner import Facts, OutlinedFunction, Role, outline, reads_only_a_shape
from ort_lite.graphs._fusion.region_code import RegionCode, Unfit
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.inference import Inferred
from ort_lite.graphs._model.shapes import ShapeAnalysis, bare_proto
from ort_lite.graphs._model.values import constant_of, is_weight, standard, subgraphs_of

_VIEWS = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_PRODUCTS = ("MatMul", "FusedMatMul", "Gemm", "FusedGemm", "Einsum", "MatMulNBits")
_WINDOWED = ("AveragePool", "Conv", "ConvTranspose", "FusedConv", "LpPool", "MaxPool")
_MOVERS = ("Pad", "Slice", "Split", "Transpose")
_KEEPING_ZEROS = (
    *_VIEWS, *_MOVERS, "Cast", "Concat", "Gather",
    "Abs", "Add", "Mul", "Neg", "Pow", "Sqrt", "ReduceL2", "ReduceSum", "ReduceSumSquare",
)  # fmt: skip
_STEPS_OF_A_MAP = steps.Input, steps.Constant, steps.SizeValue, steps.Map, steps.Broadcast, steps.Reshape
_LONGEST_SIZE_VECTOR, _LONGEST_SIZE_CHAIN = 16, 200
_FARTHEST_FROM_SOFTMAX = 8


def classify_nodes(document: Document, barred: Mapping[ir.Node, str], dims: TypicalSizes | None = None) -> Facts:
    """``barred`` has the nodes that must stay out of regions, with the reasons. ``dims`` has typical sizes."""
    classifier = _Classifier(document, barred, dims)
    classifier.visit(document.model.graph)
    _mark_parts(classifier.facts)
    _mark_expanded_indices(classifier.facts.roles)
    for node in (node for node, role in classifier.facts.roles.items() if role is Role.WINDOWED and node.inputs[1:]):
        if (weights := node.inputs[1]) and is_weight(weights) and document.count_subnormals(weights):
            classifier.facts.subnormal.add(node)
    classifier.facts.halves = narrow_weights.halves_in(document, classifier.facts)
    return classifier.facts


def _mark_parts(facts: Facts) -> None:
    """A convolution pads its input, and takes some of its channels, for free. The other parts then need no copy either.

    Nor does a tensor that some regions read as tokens, and others through a Transpose as an image.
    """
    roles, last = facts.roles, layouts.channels_last(facts, facts.roles)

    def readers(node: ir.Node) -> list[ir.Node]:
        return [reader for reader in node.successors() if not reads_only_a_shape(reader)]

    def stays_in_regions(node: ir.Node) -> bool:
        if node not in roles or any(value.is_graph_output() for value in node.outputs):
            return False
        return all(stays_in_regions(x) if roles.get(x) is Role.VIEW else x in roles for x in readers(node))

    movers = [node for node in roles if roles[node] in (Role.WORK, Role.MAP) and standard(node, *_MOVERS)]
    movers = list(filter(stays_in_regions, movers))
    wholes = {node.inputs[0] for node in movers if any(roles[reader] is Role.WINDOWED for reader in readers(node))}
    for node in movers:
        source = node.inputs[0]
        assert source is not None
        if node.op_type == "Transpose":
            is_shared = any(other is not node and not reads_only_a_shape(other) for other in source.consumers())
            is_a_part = is_shared and layouts.moves_nothing(facts, node, last)
        else:
            is_a_part = source in wholes and (node.op_type != "Pad" or len(readers(node)) == 1)
        if is_a_part:
            roles[node] = Role.PART


def _mark_expanded_indices(roles: dict[ir.Node, Role]) -> None:
    """A scatter that makes its own Expand of the indices moves whole rows, and never stores them."""
    for node in [node for node in roles if standard(node, "Expand") and roles[node] is not Role.SIZE]:
        uses = node.outputs[0].uses()
        are_indices = all(standard(use.node, "ScatterElements") and use.node in roles and use.idx == 1 for use in uses)
        if are_indices and not node.outputs[0].is_graph_output():
            roles[node] = Role.PART


class _Classifier:
    def __init__(self, document: Document, barred: Mapping[ir.Node, str], dims: TypicalSizes | None) -> None:
        shapes = ShapeAnalysis(document.model, document.catalog, document.prober, speculates=True, dims=dims)
        tensors = {value: found for value, found in shapes.values.items() if found.dtype is not None}
        usual_shape = functools.cache(shapes.usual_shape)
        self.facts = Facts(document.model.opset_imports, tensors, usual_shape, document.names)
        self._barred = barred
        self._traces: dict[tuple[str, str], Role | str] = {}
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
        if narrow_weights.is_faster_in_bytes(node):
            raise Unfit("the runtime multiplies it in 8 bits, for which this processor has instructions")
        if standard(node, "DFT", "STFT") and _must_not_be_zero(node):
            raise Unfit("the model divides by its result or takes its logarithm, and an exact transform has zeros")
        if narrow_weights.widens_a_weight(facts, node):
            self._traced_role(node)
            role = Role.WIDENING
        elif all(constant_of(value) is not None or is_weight(value) for value in inputs):
            raise Unfit("it computes on constants alone")
        else:
            role = _role_of_a_layer(facts, node) or self._traced_role(node)
        if node in self._barred:
            raise Unfit(self._barred[node])
        return role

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

    def _traced_role(self, node: ir.Node) -> Role:
        alone = outline(self.facts, [node], [value for value in node.outputs if value.name])
        found = self._trace(alone, "usual")
        if isinstance(found, str) and standard(node, "Reshape"):  # such as one that parts batches from heads
            found = self._trace(alone, "general")
            self.facts.unusual.add(node)
        if isinstance(found, str):
            raise Unfit(found)
        if node.op_type in _PRODUCTS and _is_in_attention(node):
            return Role.ATTENTION
        return Role.VIEW if standard(node, *_VIEWS) else found

    def _trace(self, alone: OutlinedFunction, kind: Literal["usual", "general"]) -> Role | str:
        """Whether it is a map or other work, or why it does not compile."""
        key = alone.function.domain, kind
        if key not in self._traces:
            try:
                program = RegionCode(alone.function, alone.signature).usual_program(kind)
                is_a_map = all(isinstance(step, _STEPS_OF_A_MAP) for step in program.steps)
                self._traces[key] = Role.MAP if is_a_map else Role.WORK
            except Exception as error:  # whatever went wrong, the runtime still has the node
                self._traces[key] = str(Unfit.because_of(error))
        return self._traces[key]


def _role_of_a_layer(facts: Facts, node: ir.Node) -> Role | None:
    if not is_a_layer(node.domain, node.op_type):
        return None
    if node.op_type in _WINDOWED:
        return Role.WINDOWED
    return None if _is_in_attention(node) and not any(map(facts.is_widened, node.inputs)) else Role.PRODUCT


def is_a_layer(domain: str, op_type: str) -> bool:
    """An Einsum is none, since it may be any sum of products."""
    return domain in ("", MICROSOFT) and op_type in (*_PRODUCTS, *_WINDOWED) and op_type != "Einsum"


def _size_operands(node: ir.Node, facts: Facts) -> list[ir.Value]:
    positions = size_inputs(facts.protos[node])
    return [value for position, value in enumerate(node.inputs) if position in positions and value is not None]


def _is_short(found: Inferred) -> bool:
    return found.is_fixed and math.prod(found.shape or ()) <= _LONGEST_SIZE_VECTOR


def _must_not_be_zero(transform: ir.Node) -> bool:
    """A model that takes a phase as ``atan(imag / real)`` relies on the runtime's rounding errors to avoid 0 / 0."""
    zeros = list(transform.outputs)
    for value in zeros:  # grows
        for reader, position in value.uses():
            if standard(reader, "Log", "Reciprocal") or (standard(reader, "Div") and position == 1):
                return True
            adds_a_constant = reader.op_type == "Add" and any(map(is_weight, reader.inputs))
            if standard(reader, *_KEEPING_ZEROS) and not adds_a_constant:
                zeros += [output for output in reader.outputs if output not in zeros]
    return False


def _is_in_attention(product: ir.Node) -> bool:
    """Whether it multiplies two activations, and makes the scores of a Softmax or uses its result."""
    if any(value is None or is_weight(value) for value in product.inputs[:2]):
        return False
    for step in (ir.Node.successors, ir.Node.predecessors):
        frontier = {product}
        for _ in range(_FARTHEST_FROM_SOFTMAX):
            frontier = {found for node in frontier for found in step(node) if found.op_type not in _PRODUCTS}
            if any(standard(node, "Softmax") for node in frontier):
                return True
    return False
