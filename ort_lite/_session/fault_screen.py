"""Finds in a model's outline the nodes that may meet a fault of the runtime, so that only such a model needs onnx."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ort_lite._base.domains import REGION_DOMAIN
from ort_lite._base.element_types import TYPE_ATTRIBUTES
from ort_lite._base.kernel_faults import WRONG_ON_LARGE_INT64, Avoidance, Dims, Rule, rule_for
from ort_lite._base.schema import Schema
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite._session.magnitudes import Limits, input_limits
from ort_lite._session.outline import (
    GraphScope,
    Message,
    Outline,
    Value,
    array_in,
    attribute_of,
    code_in,
    dims_in,
    domain_of,
    input_of,
    inputs_of,
)

_INT64 = 7
_CODES = {"string": 8, "bool": 9, "float16": 10, "float64": 11, "bfloat16": 16}
_FIELDS = {int: "i", float: "f", str: "s", list: "ints"}
_DOMAINS_OF_NUMBERS = ("", "com.microsoft", "com.microsoft.nchwc")
_ATTRIBUTES_OF_STRINGS = ("value_string", "value_strings")

# Each output of these has the type of the first input (for CastLike and Where, the second), or is listed below.
_TYPED_AS_THEIR_INPUT = """
    Abs Add Atan Attention AveragePool BatchNormalization CastLike Ceil Celu Clip Compress Concat Conv ConvTranspose Cos
    CumSum DepthToSpace DFT Div Dropout Einsum Elu Erf Exp Expand Flatten Floor Gather GatherElements GatherND Gelu Gemm
    GlobalAveragePool GlobalMaxPool GridSample GroupNormalization GRU HardSigmoid HardSwish Identity
    InstanceNormalization LayerNormalization LeakyRelu Log LogSoftmax LpNormalization LRN LSTM MatMul Max MaxPool Mean
    Min Mish Mod Mul Neg Pad Pow PRelu Range Reciprocal ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize RMSNormalization RNN RoiAlign RotaryEmbedding Round
    ScatterElements ScatterND Selu Sigmoid Sign Sin Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze STFT
    Sub Sum Tanh Tile TopK Transpose Trilu Unsqueeze Upsample Where
"""
_KEEPS_ITS_TYPE = frozenset(_TYPED_AS_THEIR_INPUT.split())
_SECOND_OUTPUTS = {"Dropout": _CODES["bool"], "MaxPool": _INT64, "TopK": _INT64}
_GIVES_INDICES = ("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "Shape", "Size")
_GIVES_FLOATS = ("DequantizeLinear", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_MOVES_DATA = ("ExpandDims", "GatherND", "Pad", "Range", "SampleOp", "Trilu", "Unique")  # in com.microsoft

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
    input_limits: Limits | None  # within which its int64 kernels are right; None if they may be wrong on any input


def risks_in(outline: Outline, operators: Iterable[AnyOperator]) -> Risks:
    screening = _Screening(outline, operators)
    harmful = {"ExpandElimination"} if screening.may_expand_to_nothing() else set()
    op_types, limits = {op_type for _, op_type in outline.nodes}, input_limits(outline, screening.int64_nodes())
    return Risks(screening.suspects(), harmful, op_types, outline.functions, limits)


class _Screening:
    def __init__(self, outline: Outline, operators: Iterable[AnyOperator]) -> None:
        self._outline = outline
        self._schemas: dict[tuple[str, str], list[Schema]] = {}  # of the custom operators that the model uses
        for schema in (operator.schema for operator in operators):
            if schema.key in outline.nodes:
                self._schemas.setdefault(schema.key, []).append(schema)
        self._traced: dict[tuple[Value, int], bool] = {}  # by a value and a type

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

    def int64_nodes(self) -> Iterator[tuple[str, list[Value]]]:
        """Each whose kernel may be wrong on large integers, with its inputs. Those of a region are compiled."""
        for op_type in WRONG_ON_LARGE_INT64:
            for node, scope in self._outline.nodes.get(("", op_type), ()):
                is_spared = op_type == "Mod" and not any(map(attribute_of(node, "fmod").get, ("i", "ref_attr_name")))
                inputs = [value for value in inputs_of(node, scope) if value.name]
                if is_spared or not inputs or domain_of(scope.root.graph).startswith(REGION_DOMAIN):
                    continue
                if self.may_have_type(inputs[0], _INT64):
                    yield op_type, inputs[:1] if op_type.startswith("Reduce") else inputs

    def may_have_type(self, value: Value, code: int) -> bool:
        """Follows the value back to where its type is stated."""
        if code != _INT64 and code not in self._possible_codes:
            return False
        pending, seen, verdict = [value], set(), False
        while pending and not verdict:
            key = pending.pop(), code
            if key in self._traced:
                verdict = self._traced[key]
            elif key not in seen:
                seen.add(key)
                found = self._has_type(*key)
                verdict = found is True
                pending += found if isinstance(found, list) else []
        self._traced.update({(value, code): True} if verdict else dict.fromkeys(seen, False))
        return verdict

    def _has_type(self, value: Value, code: int) -> bool | list[Value]:
        """True also where that is not known. A list has the values whose type it takes."""
        definition = value.definition
        domain, op_type = domain_of(definition), definition.get("op_type", "")
        is_first = definition.get("output", [value.name])[0] == value.name
        if (domain, op_type) in self._schemas:
            return _output_has_type(self._schemas[domain, op_type], value, code)
        if not domain and op_type in _SECOND_OUTPUTS and not is_first:
            return code == _SECOND_OUTPUTS[op_type]
        if not domain and op_type in _KEEPS_ITS_TYPE:
            return [Value(input_of(definition, int(op_type in ("CastLike", "Where"))), value.scope)]
        if not domain and op_type in _GIVES_INDICES:
            return code == _INT64
        if code == _INT64 and (op_type in _GIVES_FLOATS or (domain == "com.microsoft" and op_type not in _MOVES_DATA)):
            return False
        if op_type == "ConstantOfShape":
            definition = attribute_of(definition, "value").get("t", {})
        stated = attribute_of(definition, "to").get("i") if (domain, op_type) == ("", "Cast") else code_in(definition)
        return self._outline.sources_of(value) or stated in (None, code)

    @functools.cached_property
    def _possible_codes(self) -> set[int | None]:
        """Of the types that rules ask about, those that anything in the model can give."""
        outline, everything = self._outline, set(_CODES.values())
        codes = {_CODES["bool"], *map(code_in, outline.given_values())}
        if not all(map(code_in, outline.inputs)):  # a sequence, a map or an optional
            codes |= everything
        for attribute in outline.attributes:
            name = attribute.get("name")
            if name in TYPE_ATTRIBUTES:
                codes |= everything if "ref_attr_name" in attribute else {attribute.get("i")}
            elif name in _ATTRIBUTES_OF_STRINGS:
                codes.add(_CODES["string"])
        others = {name for name in outline.nodes if name[0] not in _DOMAINS_OF_NUMBERS} - outline.functions
        slots = (slot for schemas in self._schemas.values() for schema in schemas for slot in schema.outputs)
        codes.update(code for slot in slots if not slot.variable for code in slot.codes)
        return codes | everything if others - self._schemas.keys() else codes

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


def _output_has_type(schemas: list[Schema], value: Value, code: int) -> bool | list[Value]:
    """For a node of a custom operator."""
    node, followed = value.definition, []
    for schema in schemas:
        slot = schema.outputs[min(node["output"].index(value.name), len(schema.outputs) - 1)]
        if code not in slot.codes:
            continue
        variables = [found.variable for found in schema.inputs]
        if not slot.variable or slot.variable not in variables:
            return True
        followed.append(Value(input_of(node, variables.index(slot.variable)), value.scope))
    return followed


class _OutlinedNode:
    """It knows the shapes of the graph's inputs and of constants. Others that a model declares may be stale."""

    def __init__(self, node: Message, scope: GraphScope, screening: _Screening) -> None:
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
        return self._screening.may_have_type(Value(input_of(self._node, 0), self._scope), _CODES[type_name])

    def dims(self, position: int) -> Dims | None:
        return dims_in(self._definition(position))

    def constant(self, position: int) -> NDArray[Any] | None:
        return array_in(self._definition(position))

    def _definition(self, position: int) -> Message:
        return Value(input_of(self._node, position), self._scope).definition
