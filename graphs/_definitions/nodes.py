"""Finds what one node means, or why it cannot be compiled."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

import ort_lite
from ort_lite._base.element_types import NUMPY_CODES, DType, name_of
from ort_lite._compiler.tracing.array import Array, new
from ort_lite._compiler.tracing.storage import Storage
from ort_lite._custom_ops.compiled_body import CompiledBody
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite.graphs._definitions import operators
from ort_lite.graphs._definitions.arrays import is_tracing
from ort_lite.graphs._definitions.limits import MOST_CONSTANT_BYTES
from ort_lite.graphs._definitions.sizes import numbers_in
from ort_lite.graphs._definitions.table import Meaning, Tensor

OLDEST_OPSET, NEWEST_OPSET = 7, 29

_PLAIN_ATTRIBUTES = {
    AttributeProto.INT: int, AttributeProto.FLOAT: float, AttributeProto.STRING: str,
    AttributeProto.INTS: list, AttributeProto.FLOATS: list, AttributeProto.STRINGS: list,
    AttributeProto.TENSOR: np.ndarray,
}  # fmt: skip
_NUMBER_TYPES = {dtype: code for dtype, code in NUMPY_CODES.items() if dtype.kind in "biuf"}
_TYPE_NAMES = {
    dtype: f"tensor({onnx.TensorProto.DataType.Name(code).lower()})" for dtype, code in _NUMBER_TYPES.items()
}

DTypes = Sequence[DType | None]


class Declined(ValueError):
    """Its message says why a node cannot be in a region."""


def why_not(node: onnx.NodeProto, opsets: Mapping[str, int], input_dtypes: DTypes) -> str | None:
    """The reason that a node cannot be in a region. The type of an input that is left out is None."""
    try:
        dtypes = [None if dtype is None else np.dtype(dtype) for dtype in input_dtypes]
        if any(name and dtype is None for name, dtype in zip(node.input, dtypes, strict=False)):
            return "the type of an input is not known"
        read_node(node, opsets).check(dtypes)
    except Declined as reason:
        return str(reason)
    return None


def size_inputs(node: onnx.NodeProto) -> tuple[int, ...]:
    """The positions of the inputs whose values are sizes, axes or settings.

    In a region they must be computed from constants and shapes alone.
    """
    meaning = operators.MEANINGS.get(_key(node))
    return tuple(at for at in meaning.size_inputs if at < len(node.input) and node.input[at]) if meaning else ()


@dataclass(frozen=True)
class KnownNode:
    """A node of ONNX's or of the runtime's. ``schema`` is None for the runtime's."""

    meaning: Meaning
    schema: onnx.defs.OpSchema | None
    keywords: dict[str, Any]

    def check(self, dtypes: DTypes) -> None:
        _check_are_numbers(dtypes)
        if self.schema:
            _check_types(self.schema.name, self.schema.since_version, tuple(dtypes))
        elif len(kinds := {dtype for dtype in dtypes if dtype is not None}) > 1 or kinds.pop().kind != "f":
            raise Declined("its inputs are not all of one floating type")
        if self.meaning.objection and (reason := self.meaning.objection(dtypes, self.keywords)):
            raise Declined(reason)

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        widens = self.meaning.widens
        is_half = widens and bool(inputs) and inputs[0].dtype == np.float16

        def argument(position: int, x: Tensor) -> Any:
            if self.meaning.lists_sizes and position in self.meaning.size_inputs:
                return numbers_in(x)
            return x.astype(np.float32) if widens and x.dtype == np.float16 else x

        arguments = [None if x is None else argument(position, x) for position, x in enumerate(inputs)]
        returned = self.meaning.function(*arguments, **self.keywords)
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        return [x.astype(np.float16) if is_half and x is not None and x.dtype == np.float32 else x for x in results]


@dataclass(frozen=True)
class UsersNode:
    """A node of a registered operator. Only a compiled body can be part of a region."""

    operator: AnyOperator
    attributes: dict[str, Any]
    output_count: int

    def check(self, dtypes: DTypes) -> None:
        _check_are_numbers(dtypes)
        try:
            padded, body = self.operator.schema.padded(dtypes), self.operator._compiled
            is_served = body is not None and body.serves(padded)
        except TypeError as error:
            raise Declined(str(error)) from None
        if self.operator._specialize(padded, self.attributes):
            raise Declined("it has a hand-written kernel")
        if not is_served:
            raise Declined("its body is not compiled")

    @functools.cached_property
    def _body(self) -> CompiledBody:
        """Every kernel of the region, and its numpy body, reads the globals that the first did."""
        assert self.operator._compiled is not None
        return self.operator._compiled.frozen()

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        inputs, body = self.operator.schema.padded(inputs), self._body
        if is_tracing():
            own = [None if x is None else Array(Storage(x.step, body.copy_inputs), is_in_order=True) for x in inputs]
            return [*map(new, body.results(own, self.attributes, self.output_count))]
        assert body.snapshot is not None
        returned = body.snapshot.function(
            *(None if x is None else np.array(x, order="C") for x in inputs), **self.attributes
        )
        return list(returned) if self.operator.schema.returns_sequence else [returned]


def read_node(node: onnx.NodeProto, opsets: Mapping[str, int]) -> KnownNode | UsersNode:
    """Raises ``Declined``."""
    domain, op_type = key = _key(node)
    meaning = operators.MEANINGS.get(key)
    is_standard = not domain and onnx.defs.has(op_type)
    if not is_standard and (operator := _registered(key)):
        try:
            return UsersNode(operator, operator.schema.complete_attributes(_attributes(node)), len(node.output))
        except (TypeError, ValueError) as error:
            raise Declined(str(error)) from None
    if meaning is None or node.overload:
        raise Declined(f"{op_type} does not fuse")
    opset = opsets.get(domain, 0) if domain else opsets.get("", opsets.get("ai.onnx", 0))
    if not domain and opset < OLDEST_OPSET:
        raise Declined(f"opset {opset} is older than {OLDEST_OPSET}")
    if (domain, op_type, opset) == ("", "Resize", 10):
        raise Declined("Resize fuses from opset 11 on")
    if others := [at for at, name in enumerate(node.output) if name and at not in meaning.outputs]:
        raise Declined(f"its output {others[0]} is used")
    attributes, parameters = _attributes(node), meaning.signature.parameters
    schema = _schema(op_type, opset) if is_standard else None
    for attribute in node.attribute:
        if not _takes(meaning, schema, attribute):
            raise Declined(f"its attribute {attribute.name} is unknown, or of the wrong type")
    offered = {"opset": opset, "output_count": len(node.output)}
    keywords = attributes | {name: value for name, value in offered.items() if name in parameters}
    _check_arguments(meaning, node, keywords)
    return KnownNode(meaning, schema, keywords)


def _key(node: onnx.NodeProto) -> tuple[str, str]:
    return "" if node.domain == "ai.onnx" else node.domain, node.op_type


def _registered(key: tuple[str, str]) -> AnyOperator | None:
    return next((found for found in ort_lite.operators() if (found.schema.domain, found.schema.op_type) == key), None)


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: _value_of(attribute) for attribute in node.attribute}


def _value_of(attribute: AttributeProto) -> Any:
    if attribute.ref_attr_name or attribute.type not in _PLAIN_ATTRIBUTES:
        raise Declined(f"its attribute {attribute.name} is no plain value")
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRING:
        return value.decode(errors="replace")
    if attribute.type == AttributeProto.STRINGS:
        return [item.decode(errors="replace") for item in value]
    return _array_of(value) if attribute.type == AttributeProto.TENSOR else value


def _array_of(tensor: onnx.TensorProto) -> Any:
    if tensor.data_location == tensor.EXTERNAL:
        raise Declined("its tensor is in another file")
    if tensor.data_type not in _NUMBER_TYPES.values():
        raise Declined("its tensor is not of numpy's integers, floats or bool")
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        array = numpy_helper.to_array(tensor)
    except (TypeError, ValueError) as error:
        raise Declined(f"its tensor is damaged: {error}") from None
    if array.nbytes > MOST_CONSTANT_BYTES:
        raise Declined(f"its tensor has over {MOST_CONSTANT_BYTES} bytes")
    array.flags.writeable = False
    return array


@functools.lru_cache(maxsize=1024)
def _schema(op_type: str, opset: int) -> onnx.defs.OpSchema:
    if op_type == "LayerNormalization":  # the runtime's optimizer makes it at older opsets too, with the same meaning
        opset = max(opset, 17)
    try:
        schema = onnx.defs.get_schema(op_type, min(opset, onnx.defs.onnx_opset_version()))
    except onnx.defs.SchemaError:
        raise Declined(f"opset {opset} has no {op_type}") from None
    if opset > onnx.defs.onnx_opset_version() or schema.since_version > NEWEST_OPSET:
        raise Declined(f"its meaning in opset {opset} is too new")
    return schema


def _takes(meaning: Meaning, schema: onnx.defs.OpSchema | None, attribute: AttributeProto) -> bool:
    parameter = meaning.signature.parameters.get(attribute.name)
    if parameter is None or parameter.kind is not parameter.KEYWORD_ONLY or attribute.name in ("opset", "output_count"):
        return False
    if schema:
        declared = schema.attributes.get(attribute.name)
        return declared is not None and int(declared.type) == attribute.type  # type: ignore[call-overload]
    if isinstance(parameter.default, tuple):
        return bool(attribute.type == AttributeProto.INTS)
    return type(parameter.default) is _PLAIN_ATTRIBUTES[attribute.type]


def _check_arguments(meaning: Meaning, node: onnx.NodeProto, keywords: Mapping[str, Any]) -> None:
    try:
        given = meaning.signature.bind(*node.input, **keywords).arguments
    except TypeError as error:
        raise Declined(f"its inputs or attributes do not fit: {error}") from None
    for name, value in given.items():
        parameter = meaning.signature.parameters[name]
        is_required = parameter.kind is not parameter.KEYWORD_ONLY and parameter.default is parameter.empty
        if is_required and "" in (value if isinstance(value, tuple) else [value]):
            raise Declined(f"its input {name} is missing")


def _check_are_numbers(dtypes: DTypes) -> None:
    for dtype in dtypes:
        if dtype is not None and dtype not in _NUMBER_TYPES:
            raise Declined(f"an input is {name_of(dtype)}")


@functools.lru_cache(maxsize=4096)
def _check_types(op_type: str, opset: int, dtypes: tuple[DType | None, ...]) -> None:
    schema = _schema(op_type, opset)
    if not schema.min_input <= len(dtypes) <= schema.max_input:
        raise Declined(f"it has {len(dtypes)} inputs")
    formals, bound = schema.inputs, dict[str, DType]()
    for position, dtype in enumerate(dtypes):
        formal = formals[min(position, len(formals) - 1)]
        if dtype is not None and (
            _TYPE_NAMES[dtype] not in formal.types or bound.setdefault(formal.type_str, dtype) != dtype
        ):
            raise Declined(f"its input {formal.name} cannot be {name_of(dtype)}")
