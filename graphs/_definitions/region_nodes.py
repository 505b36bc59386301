"""The nodes of a region: how each is read and run, or why it cannot be compiled."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

import ort_lite
from ort_lite._base.domains import ATTRIBUTE_KINDS
from ort_lite._base.element_types import NUMPY_CODES, DType, name_of
from ort_lite._base.opsets import NEWEST_OPSET, OLDEST_OPSET, canonical_domain
from ort_lite._compiler.tracing.array import Array, new
from ort_lite._compiler.tracing.storage import Storage
from ort_lite._custom_ops.compiled_body import CompiledBody
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite.graphs._definitions.arrays import is_tracing
from ort_lite.graphs._definitions.calls import DTypes, misfit
from ort_lite.graphs._definitions.evaluation import Evaluator
from ort_lite.graphs._definitions.limits import MOST_CONSTANT_BYTES
from ort_lite.graphs._definitions.node import Node
from ort_lite.graphs._definitions.operators import DEFINITIONS
from ort_lite.graphs._definitions.table import Definition, Tensor, any_of
from ort_lite.graphs._model.values import plain

_PLAIN_ATTRIBUTES = {getattr(AttributeProto, kind): form for kind, form in ATTRIBUTE_KINDS.items()}
_NUMBER_TYPES = {dtype: code for dtype, code in NUMPY_CODES.items() if dtype.kind in "biuf"}


class NotCompilable(ValueError):
    """Its message says why a node cannot be in a region."""


def why_not(node: onnx.NodeProto, opsets: Mapping[str, int], input_dtypes: DTypes) -> str | None:
    """The reason that a node cannot be in a region. The type of an input that is left out is None."""
    try:
        dtypes = [None if dtype is None else np.dtype(dtype) for dtype in input_dtypes]
        if any(name and dtype is None for name, dtype in zip(node.input, dtypes, strict=False)):
            return "the type of an input is not known"
        read_node(node, opsets).check(dtypes)
    except NotCompilable as reason:
        return str(reason)
    return None


def compiles(domain: str, op_type: str) -> bool:
    """Whether the operator has a definition that a region can hold."""
    return (domain, op_type) in DEFINITIONS and DEFINITIONS[domain, op_type].compiles


def size_inputs(node: onnx.NodeProto) -> tuple[int, ...]:
    """The positions of the inputs whose values are sizes, axes or settings.

    In a region they must be computed from constants and shapes alone.
    """
    definition = DEFINITIONS.get(_key(node))
    return tuple(at for at in definition.sizes if at < len(node.input) and node.input[at]) if definition else ()


class DefinedNode:
    """A node of ONNX's or of the runtime's."""

    def __init__(self, node: Node, definition: Definition) -> None:
        self.node, self.definition = node, definition
        self._evaluator = Evaluator(node, definition)
        self._fitting: set[tuple[DType | None, ...]] = set()

    def check(self, dtypes: DTypes) -> None:
        if tuple(dtypes) in self._fitting:
            return
        _check_are_numbers(dtypes)
        without_schema = self.definition.types or _mixed_types
        problem = misfit(self.node.call, dtypes) if self.node.schema else without_schema(self.node, dtypes)
        if reason := problem or any_of(self.definition.compiles_unless, self.definition.unless)(self.node, dtypes):
            raise NotCompilable(reason)
        self._fitting.add(tuple(dtypes))

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        is_half = self.definition.widens and bool(inputs) and inputs[0].dtype == np.float16
        results = self._evaluator.run(inputs)
        return [x.astype(np.float16) if is_half and x is not None and x.dtype == np.float32 else x for x in results]


def _mixed_types(node: Node, dtypes: DTypes) -> str | None:
    kinds = {dtype for dtype in dtypes if dtype is not None}
    return "its inputs are not all of one floating type" if len(kinds) > 1 or kinds.pop().kind != "f" else None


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
            raise NotCompilable(str(error)) from None
        if self.operator._specialize(padded, self.attributes):
            raise NotCompilable("it has a hand-written kernel")
        if not is_served:
            raise NotCompilable("its body is not compiled")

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


def read_node(proto: onnx.NodeProto, opsets: Mapping[str, int]) -> DefinedNode | UsersNode:
    """Raises ``NotCompilable``."""
    domain, op_type = key = _key(proto)
    is_standard = not domain and onnx.defs.has(op_type)
    if not is_standard and (operator := _registered(key)):
        try:
            return UsersNode(operator, operator.schema.complete_attributes(_attributes(proto)), len(proto.output))
        except (TypeError, ValueError) as error:
            raise NotCompilable(str(error)) from None
    if not compiles(*key) or proto.overload:
        raise NotCompilable(f"{op_type} does not fuse")
    inputs, outputs = ([name and "x" for name in names] for names in (proto.input, proto.output))
    unnamed = onnx.NodeProto(domain=domain, op_type=op_type, input=inputs, output=outputs, attribute=proto.attribute)
    read = _defined_node if op_type != "Constant" else _defined_node.__wrapped__  # no cache should hold its tensor
    return read(unnamed.SerializeToString(), 1 if domain else _standard_opset(op_type, opsets))


@functools.lru_cache(maxsize=1024)
def _defined_node(serialized: bytes, opset: int) -> DefinedNode:
    """A model has many nodes that differ only in their names."""
    proto = onnx.NodeProto.FromString(serialized)
    node, definition = Node(proto, {proto.domain: opset}), DEFINITIONS[proto.domain, proto.op_type]
    if others := [at for at, name in enumerate(proto.output) if name and at not in definition.outputs]:
        raise NotCompilable(f"its output {others[0]} is used")
    _attributes(proto)  # each must be whole, and in the node
    if proto.domain or not onnx.defs.has(proto.op_type):
        _check_arguments(definition, proto)
    elif node.schema is None:
        raise NotCompilable(f"opset {opset} has no {proto.op_type}")
    elif node.version > NEWEST_OPSET:
        raise NotCompilable(f"its version {node.version} is newer than ort-lite")
    elif problem := misfit(node.call):
        raise NotCompilable(problem)
    return DefinedNode(node, definition)


def _key(node: onnx.NodeProto) -> tuple[str, str]:
    return canonical_domain(node.domain), node.op_type


def _registered(key: tuple[str, str]) -> AnyOperator | None:
    return next((found for found in ort_lite.operators() if found.schema.key == key), None)


def _standard_opset(op_type: str, opsets: Mapping[str, int]) -> int:
    opset = {canonical_domain(domain): version for domain, version in opsets.items()}.get("", 0)
    if opset < OLDEST_OPSET:
        raise NotCompilable(f"opset {opset} is older than {OLDEST_OPSET}")
    if opset > onnx.defs.onnx_opset_version() and onnx.defs.has(op_type):
        raise NotCompilable(f"opset {opset} is newer than onnx")
    if (op_type, opset) == ("Resize", 10):  # its scales are not where ``size_inputs`` looks for them
        raise NotCompilable("Resize fuses from opset 11 on")
    return max(opset, 17) if op_type == "LayerNormalization" else opset  # the runtime's optimizer makes it at any


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    for attribute in node.attribute:
        if attribute.ref_attr_name or attribute.type not in _PLAIN_ATTRIBUTES:
            raise NotCompilable(f"its attribute {attribute.name} is no plain value")
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {name: _array_of(x) if isinstance(x, onnx.TensorProto) else plain(x) for name, x in values.items()}


def _array_of(tensor: onnx.TensorProto) -> Any:
    if tensor.data_location == tensor.EXTERNAL:
        raise NotCompilable("its tensor is in another file")
    if tensor.data_type not in _NUMBER_TYPES.values():
        raise NotCompilable("its tensor is not of numpy's integers, floats or bool")
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        array = numpy_helper.to_array(tensor)
    except (TypeError, ValueError) as error:
        raise NotCompilable(f"its tensor is damaged: {error}") from None
    if array.nbytes > MOST_CONSTANT_BYTES:
        raise NotCompilable(f"its tensor has over {MOST_CONSTANT_BYTES} bytes")
    array.flags.writeable = False
    return array


def _check_arguments(definition: Definition, node: onnx.NodeProto) -> None:
    """onnx has no schema for the runtime's own operators, so the definition's signature serves as one."""
    parameters = definition.signature.parameters
    for attribute in node.attribute:
        item, is_list = _PLAIN_ATTRIBUTES[attribute.type]
        default_type = (tuple if item is int else list) if is_list else item
        if attribute.name not in definition.keywords or type(parameters[attribute.name].default) is not default_type:
            raise NotCompilable(f"its attribute {attribute.name} is unknown, or of the wrong type")
    try:
        given = definition.signature.bind(*node.input, **dict.fromkeys(definition.keywords, True)).arguments
    except TypeError as error:
        raise NotCompilable(f"its inputs do not fit: {error}") from None
    if missing := [name for name, x in given.items() if not x and parameters[name].default is not None]:
        raise NotCompilable(f"its input {missing[0]} is missing")


def _check_are_numbers(dtypes: DTypes) -> None:
    for dtype in dtypes:
        if dtype is not None and dtype not in _NUMBER_TYPES:
            raise NotCompilable(f"an input is {name_of(dtype)}")
