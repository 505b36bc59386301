"""Finds in a model's outline the nodes that may meet a fault of the runtime, so that only such a model needs onnx."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ort_lite._base.kernel_faults import Avoidance, Dims, Rule, rule_for
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite._session.outline import (
    Message,
    Outline,
    Scope,
    array_in,
    attribute_of,
    code_in,
    dims_in,
    domain_of,
    input_of,
)

_UNKNOWN: Message = {}
_CODES = {"string": 8, "bool": 9, "float16": 10, "float64": 11, "bfloat16": 16}
_FIELDS = {int: "i", float: "f", str: "s", list: "ints"}
_DOMAINS_OF_NUMBERS = ("", "com.microsoft", "com.microsoft.nchwc")
_ATTRIBUTES_OF_STRINGS = ("value_string", "value_strings")

# Each output of these has the type of the first input (for Where, the second), or one that no rule asks about.
_TYPED_AS_THEIR_INPUT = """
    Abs Add AveragePool BatchNormalization Ceil Clip Compress Concat Conv ConvTranspose Cos CumSum DepthToSpace Div
    Einsum Elu Erf Exp Expand Flatten Floor Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GridSample GRU
    HardSigmoid HardSwish Identity InstanceNormalization LayerNormalization LeakyRelu Log LogSoftmax LSTM MatMul Max
    MaxPool Min Mod Mul Neg Pad Pow PRelu Range Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    Relu Reshape Resize RNN Round ScatterElements ScatterND Sigmoid Sin Slice Softmax Softplus Split Sqrt Squeeze Sub
    Sum Tanh Tile TopK Transpose Trilu Unsqueeze Where
"""
_KEEPS_ITS_TYPE = frozenset(_TYPED_AS_THEIR_INPUT.split())
_GIVES_INDICES = ("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "Shape", "Size")

# For a node whose result has a 0 only if one of these inputs has, their positions.
_SOURCES_OF_ZEROS = {
    **dict.fromkeys(("Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"), slice(1)),
    **dict.fromkeys(("Concat", "Mul"), slice(None)),
    "Where": slice(1, 3),
}
_CAN_EMPTY_A_TENSOR = ("Pad", "Range", "Resize", "Slice", "Split", "Tile", "TopK")


class _SetByTheCaller(Exception):
    """A rule has read an attribute that refers to one of its function's."""


class Risks(NamedTuple):
    suspects: dict[Avoidance, set[str]]  # the op_type of each node that may have a fault, under the way to avoid that
    harmful_optimizers: set[str]
    op_types: set[str]  # all that the model has
    functions: set[tuple[str, str]]  # the model's own, in which suspects may lie


def risks_in(outline: Outline, operators: Iterable[AnyOperator]) -> Risks:
    screening = _Screening(outline, operators)
    harmful = {"ExpandElimination"} if screening.may_expand_to_nothing() else set()
    return Risks(screening.suspects(), harmful, {op_type for _, op_type in outline.nodes}, outline.functions)


class _Screening:
    def __init__(self, outline: Outline, operators: Iterable[AnyOperator]) -> None:
        self._outline, self._operators = outline, operators
        self._traced: dict[tuple[int, int], bool] = {}  # by a node's id and a type

    def suspects(self) -> dict[Avoidance, set[str]]:
        found: dict[Avoidance, set[str]] = {avoidance: set() for avoidance in Avoidance}
        for (domain, op_type), nodes in self._outline.nodes.items():
            if (rule := rule_for(domain, op_type)) is None:
                continue
            for node, scope in nodes:
                for avoidance in self._avoidances(rule, _OutlinedNode(node, scope, self)):
                    found[avoidance].add(op_type)
        return found

    def _avoidances(self, rule: Rule, node: "_OutlinedNode") -> Iterable[Avoidance]:
        try:
            fault = rule(node)
        except _SetByTheCaller:
            return list(Avoidance)
        if fault and fault.avoidance is Avoidance.REPAIR:  # if inference clears it of that, another may remain
            return Avoidance.REPAIR, Avoidance.RETRY
        return [fault.avoidance] if fault else ()

    def may_have_type(self, name: str, scope: Scope, code: int) -> bool:
        """Follows the value back to where its type is stated."""
        if code not in self._possible_codes:
            return False
        passed, verdict = [], None
        while verdict is None:
            definition = scope.definition(name) or _UNKNOWN
            passed.append(key := (id(definition), code))
            verdict = self._traced.get(key, _has_type(definition, code))
            self._traced[key] = True  # which ends a cycle
            name = input_of(definition, 1 if definition.get("op_type") == "Where" else 0)
        self._traced.update(dict.fromkeys(passed, verdict))
        return verdict

    @functools.cached_property
    def _possible_codes(self) -> set[int | None]:
        """Of the types that rules ask about, those that anything in the model can give."""
        outline, everything = self._outline, set(_CODES.values())
        codes = {_CODES["bool"], *map(code_in, outline.given_values())}
        if not all(map(code_in, outline.inputs)):  # a sequence, a map or an optional
            codes |= everything
        for attribute in outline.attributes:
            name = attribute.get("name")
            if name in ("to", "dtype", "output_dtype", "output_datatype"):
                codes |= everything if "ref_attr_name" in attribute else {attribute.get("i")}
            elif name in _ATTRIBUTES_OF_STRINGS:
                codes.add(_CODES["string"])
        others = {name for name in outline.nodes if name[0] not in _DOMAINS_OF_NUMBERS} - outline.functions
        for schema in (operator.schema for operator in self._operators):
            if schema.key in outline.nodes:
                others.discard(schema.key)
                codes.update(code for slot in schema.outputs if not slot.variable for code in slot.codes)
        return codes | everything if others else codes

    def may_expand_to_nothing(self) -> bool:
        """The runtime's ``ExpandElimination`` removes an Expand from 1 to 0, if it can work out the shape."""
        pending = [(input_of(node, 1), scope) for node, scope in self._outline.nodes.get(("", "Expand"), ())]
        seen = set(pending)
        while pending:
            name, scope = pending.pop()
            definition = scope.definition(name)
            if definition is None:
                return True
            if positions := _SOURCES_OF_ZEROS.get(definition.get("op_type", "")):
                sources = {(source, scope) for source in definition.get("input", ())[positions]} - seen
                pending += sources
                seen |= sources
            elif self._may_have_a_zero(definition):
                return True
        return False

    def _may_have_a_zero(self, definition: Message) -> bool:
        if definition.get("op_type") == "Shape":
            return self._may_have_an_empty_tensor
        if definition.get("op_type") == "ConstantOfShape":
            definition = attribute_of(definition, "value").get("t", {})
        if "type" in definition:  # an input, whose value the optimizer does not know
            return False
        array = array_in(definition)
        return array is None or not array.all()

    @functools.cached_property
    def _may_have_an_empty_tensor(self) -> bool:
        if any(("", op_type) in self._outline.nodes for op_type in _CAN_EMPTY_A_TENSOR):
            return True
        return any(0 in (dims_in(given) or ()) for given in self._outline.given_values())


def _has_type(definition: Message, code: int) -> bool | None:
    """True also where that is not known, and None for a node that has its input's type."""
    op_type = "" if domain_of(definition) else definition.get("op_type")
    if op_type in _KEEPS_ITS_TYPE:
        return None
    if op_type in _GIVES_INDICES:
        return False
    stated = attribute_of(definition, "to").get("i") if op_type == "Cast" else code_in(definition)
    return stated in (None, code)


class _OutlinedNode:
    """It knows the shapes of the graph's inputs and of constants. Others that a model declares may be stale."""

    def __init__(self, node: Message, scope: Scope, screening: _Screening) -> None:
        self._node, self._scope, self._screening = node, scope, screening
        self.op_type: str = node["op_type"]

    def get(self, name: str, default: Any) -> Any:
        attribute = attribute_of(self._node, name)
        if attribute.get("ref_attr_name"):
            raise _SetByTheCaller
        value = attribute.get(_FIELDS[type(default)], type(default)() if attribute else default)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def has_input(self, position: int) -> bool:
        return bool(input_of(self._node, position))

    def has_output(self, position: int) -> bool:
        return any(self._node.get("output", ())[position : position + 1])

    def may_take(self, type_name: str) -> bool:
        return self._screening.may_have_type(input_of(self._node, 0), self._scope, _CODES[type_name])

    def dims(self, position: int) -> Dims | None:
        return dims_in(self._definition(position))

    def constant(self, position: int) -> NDArray[Any] | None:
        return array_in(self._definition(position))

    def _definition(self, position: int) -> Message:
        return self._scope.definition(input_of(self._node, position)) or _UNKNOWN
