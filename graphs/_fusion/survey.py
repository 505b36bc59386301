"""Goes through a model once, to learn each value's type and likely shape, and each node's role.

A node that has a meaning is traced alone. That shows whether it compiles, and it follows sizes through
arithmetic on shapes, where onnx's inference stops.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import onnx
import onnx_ir as ir

from ort_lite import TensorSpec
from ort_lite._compiler.program.expressions import Size
from ort_lite._compiler.program.program import Program
from ort_lite._compiler.program.sizes import value_of
from ort_lite._host.region_code import Unfit
from ort_lite.graphs._definitions import size_inputs, why_not
from ort_lite.graphs._fusion.function_format import code_for
from ort_lite.graphs._fusion.inferring import Inferrer
from ort_lite.graphs._fusion.outliner import Facts, Outline, Role, outline, reads_only_a_shape
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.values import constant_of, spec_of, standard, subgraphs_of

_VIEWS = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_PRODUCTS = ("MatMul", "FusedMatMul", "Gemm", "Einsum")
_FIXED_RANKS = {"GRU": 4, "Gemm": 2, "LSTM": 4, "NonZero": 2, "RNN": 4, "RoiAlign": 4, "STFT": 4}
_LONGEST_SIZE_VECTOR, _LONGEST_SIZE_CHAIN = 16, 200
_LIKELY_BATCH, _LIKELY_SIZE = 1, 128
_FARTHEST_FROM_SOFTMAX = 8


def survey(document: Document, barred: Mapping[ir.Node, str]) -> Facts:
    """``barred`` has the nodes that must stay out of regions, with the reasons."""
    surveyor = _Surveyor(document, barred)
    surveyor.visit(document.model.graph)
    roles = surveyor.facts.roles
    for node in roles:
        readers = node.successors()
        is_shared = len(readers) > 1 and all(roles.get(reader) is Role.WORK for reader in readers)
        if node.op_type == "ReorderOutput" and is_shared and not node.outputs[0].is_graph_output():
            roles[node] = Role.REORDER
    return surveyor.facts


def sizes_by_symbol(program: Program, shapes: Sequence[Sequence[int | str | None]]) -> dict[str, int | str | None]:
    pairs = zip(program.dimensions, shapes, strict=True)
    return {symbol.text: size for symbols, shape in pairs for symbol, size in zip(symbols or (), shape, strict=True)}


class _Surveyor:
    def __init__(self, document: Document, barred: Mapping[ir.Node, str]) -> None:
        self.facts = Facts(document.model.opset_imports)
        self._barred, self._inferrer = barred, Inferrer(self.facts.opsets)
        self._programs: dict[str, Program | str] = {}  # or the reason why there is none
        self._chain_lengths: dict[ir.Value | None, int] = {}
        self._computed_names: dict[object, str] = {}
        self._numbers = itertools.count()

    def visit(self, graph: ir.Graph) -> None:
        for value in (*graph.inputs, *graph.initializers.values()):
            if spec := spec_of(value):
                rank = len(spec.dims or ())
                self._record(value, spec, [_LIKELY_BATCH] + [_LIKELY_SIZE] * (rank - 1) if rank > 1 else [])
        for node in graph:
            for subgraph in subgraphs_of(node):
                self.visit(subgraph)
            self.facts.positions[node] = len(self.facts.positions)
            self._infer(node)
            try:
                self.facts.roles[node] = self._role_of(node)
            except Unfit as reason:
                self.facts.reasons[node] = str(reason)

    def _record(self, value: ir.Value, spec: TensorSpec, likely: Sequence[int]) -> None:
        """Gives each open size a name, and each new name a guess."""
        dims = spec.dims and tuple(f"?{next(self._numbers)}" if size is None else size for size in spec.dims)
        for axis, size in enumerate(dims or ()):
            if isinstance(size, str):
                self.facts.guesses.setdefault(size, likely[axis] if len(likely) == len(dims or ()) else _LIKELY_SIZE)
        self.facts.specs[value] = TensorSpec(spec.dtype, dims)

    def _infer(self, node: ir.Node) -> None:
        facts, inferred = self.facts, [spec_of(value) for value in node.outputs]
        if branches := [graph.outputs for graph in subgraphs_of(node)]:
            if standard(node, "If"):
                either = [_common(*map(facts.specs.get, pair)) for pair in zip(*branches, strict=False)]
                inferred = [_best(*pair) for pair in zip(inferred, either, strict=False)]
        else:
            proto = facts.protos[node] = _bare_proto(node)
            is_typed = all(value in facts.specs for value in node.inputs if value is not None)
            if is_typed and not all(map(_is_fixed, inferred)):
                found = self._inferrer.outputs(proto, list(map(self._with_value, node.inputs)))
                inferred = [_best(*pair) for pair in zip(inferred, found, strict=False)]
        if inferred and inferred[0] and inferred[0].dims is None and (rank := _rank_by_definition(node, facts)):
            inferred[0] = TensorSpec(inferred[0].dtype, (None,) * rank)
        first = facts.specs.get(node.inputs[0]) if node.inputs and node.inputs[0] else None
        for value, spec in zip(node.outputs, inferred, strict=False):
            if spec:
                self._record(value, spec, facts.likely_shape(first.dims if first else ()))

    def _with_value(self, value: ir.Value | None) -> TensorSpec | None:
        if value is None:
            return None
        spec, array = self.facts.specs[value], constant_of(value)
        is_setting = array is not None and array.size <= _LONGEST_SIZE_VECTOR
        return TensorSpec(spec.dtype, spec.dims, array) if is_setting else spec

    def _role_of(self, node: ir.Node) -> Role:
        facts = self.facts
        self._require_a_meaning(node)
        inputs = [value for value in node.inputs if value is not None]
        if any(not facts.is_size(value) for value in _size_operands(node, facts)):
            raise Unfit("one of its sizes or settings comes from data, and not from shapes and constants")
        if self._is_size_arithmetic(node, inputs):
            return Role.SIZE
        if all(constant_of(value) is not None or _is_weight(value) for value in inputs):
            raise Unfit("it computes on constants alone")
        if node.op_type in _PRODUCTS and not _is_in_attention(node):
            raise Unfit("the runtime's matrix products are faster, outside attention")
        self._trace(node)
        if node in self._barred:
            raise Unfit(self._barred[node])
        return Role.VIEW if standard(node, *_VIEWS) else Role.PRODUCT if node.op_type in _PRODUCTS else Role.WORK

    def _require_a_meaning(self, node: ir.Node) -> None:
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
        if any(facts.specs[value].dims is None for value in node.inputs if value is not None):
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
        if not all(_is_fixed(facts.specs.get(value)) for value in node.outputs):
            self._trace(node)
        self._chain_lengths.update(dict.fromkeys(node.outputs, length))
        return all(_is_short(facts.specs.get(value)) for value in node.outputs)

    def _trace(self, node: ir.Node) -> None:
        alone = outline(self.facts, [node], [value for value in node.outputs if value.name])
        if alone.function.domain not in self._programs:
            self._programs[alone.function.domain] = _program_or_reason(alone.function, "usual")
        program = self._programs[alone.function.domain]
        if isinstance(program, str) and standard(node, "Reshape"):  # such as one that parts batches from heads
            program = _program_or_reason(alone.function, "general")
            self.facts.unusual.add(node)
        if isinstance(program, str):
            raise Unfit(program)
        for value, step in zip(alone.outputs, program.outputs, strict=True):
            if not _is_fixed(self.facts.specs[value]):
                dims = tuple(self._dimension(size, program, alone) for size in step.shape)
                self.facts.specs[value] = TensorSpec(step.dtype, dims)

    def _dimension(self, size: Size, program: Program, alone: Outline) -> int | str | None:
        """In the model's terms. Equal formulas of equal sizes get one name."""
        if isinstance(size, int):
            return size
        given = sizes_by_symbol(program, [spec.dims or () for spec in alone.specs])
        if str(size) in given:
            return given[str(size)]
        key = str(size), tuple(found for symbol, found in given.items() if symbol in str(size))
        if key not in self._computed_names:
            name = self._computed_names[key] = f"?{next(self._numbers)}"
            likely = dict(zip(given, self.facts.likely_shape(list(given.values())), strict=True))
            self.facts.guesses[name] = max(value_of(size, likely), 1)
        return self._computed_names[key]


def _program_or_reason(function: onnx.FunctionProto, kind: Literal["usual", "general"]) -> Program | str:
    try:
        return code_for(function).usual_program(kind)
    except Exception as error:  # whatever went wrong, the runtime still has the node
        return str(Unfit.because_of(error))


def _bare_proto(node: ir.Node) -> onnx.NodeProto:
    return onnx.NodeProto(
        domain=node.domain,
        op_type=node.op_type,
        input=["" if value is None else f"in{position}" for position, value in enumerate(node.inputs)],
        output=[f"out{position}" if value.name else "" for position, value in enumerate(node.outputs)],
        attribute=[ir.serde.serialize_attribute(node.attributes[name]) for name in sorted(node.attributes)],
    )


def _rank_by_definition(node: ir.Node, facts: Facts) -> int | None:
    """Inference gives up where it lacks an input's shape or value, and all later nodes would then lack a rank."""
    if standard(node, "Transpose") and "perm" in node.attributes:
        return len(node.attributes["perm"].as_ints())
    if node.op_type in ("Conv", "ConvTranspose", "FusedConv") and node.inputs[1] in facts.specs:
        return len(facts.specs[node.inputs[1]].dims or ())
    return None if node.domain else _FIXED_RANKS.get(node.op_type)


def _size_operands(node: ir.Node, facts: Facts) -> list[ir.Value]:
    positions = size_inputs(facts.protos[node])
    return [value for position, value in enumerate(node.inputs) if position in positions and value is not None]


def _is_weight(value: ir.Value) -> bool:
    return (value.is_initializer() and not value.is_graph_input()) or standard(value.producer(), "Constant")


def _is_fixed(spec: TensorSpec | None) -> bool:
    return spec is not None and spec.dims is not None and all(isinstance(size, int) for size in spec.dims)


def _is_short(spec: TensorSpec | None) -> bool:
    return spec is not None and _is_fixed(spec) and math.prod(spec.dims or ()) <= _LONGEST_SIZE_VECTOR  # type: ignore[arg-type]


def _best(sure: TensorSpec | None, likely: TensorSpec | None) -> TensorSpec | None:
    if sure is None or likely is None or likely.dims is None:
        return sure or likely
    if sure.dims is None:
        return TensorSpec(sure.dtype, likely.dims)
    if len(sure.dims) != len(likely.dims):
        return sure
    pairs = zip(sure.dims, likely.dims, strict=True)
    return TensorSpec(
        sure.dtype, tuple(one if isinstance(one, int) or other is None else other for one, other in pairs)
    )


def _common(one: TensorSpec | None, other: TensorSpec | None) -> TensorSpec | None:
    if one is None or other is None or one.dims is None or other.dims is None or len(one.dims) != len(other.dims):
        return None
    return TensorSpec(one.dtype, tuple(a if a == b else None for a, b in zip(one.dims, other.dims, strict=True)))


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
