"""A standard node apart from any graph, its check against its schema, and the writer that builds its replacement."""

import abc
import contextlib
import dataclasses
import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike

from ort_lite import TensorSpec
from ort_lite._base.element_types import DType, name_of
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.inference import infer_node
from ort_lite.graphs._model.values import INFERRED, Types, constant_of, plain, spec_of, type_from, type_of

Values = list[ir.Value]
DTypes = Sequence[DType | None]  # of a node's inputs, with None for one that is left out

_TAKE_ANY_ATTRIBUTE = ("LayerNormalization",)
_OPTION = onnx.defs.OpSchema.FormalParameterOption


class Unrepairable(Exception):
    """This way of repairing a node would not keep its meaning. The message says why."""


class Tier(enum.IntEnum):
    """The ways to serve a node, best first."""

    KERNEL = 1
    CASTS = 2
    BODY = 3
    NONE = 4


@dataclass(frozen=True)
class Call:
    """It means what the operator does at ``opset``, which need not be the model's."""

    domain: str
    op_type: str
    opset: int
    inputs: Sequence[Any]  # values, and None for one that is left out
    attributes: Mapping[str, ir.Attr]
    output_count: int = 1

    @staticmethod
    def of(node: ir.Node, opset: int, inputs: Sequence[ir.Value | None] | None = None) -> "Call":
        count = max((position + 1 for position, value in enumerate(node.outputs) if value.name), default=1)
        given = list(node.inputs if inputs is None else inputs)
        return Call(node.domain, node.op_type, opset, given, dict(node.attributes), count)

    @property
    def schema(self) -> Any:
        """onnx's, or None."""
        return runtime.standard_schema(self.domain, self.op_type, {self.domain: self.opset})

    def get(self, name: str, default: Any = None) -> Any:
        return plain(self.attributes[name].value) if name in self.attributes else default

    def at(self, opset: int, inputs: Sequence[Any] | None = None, /, **changes: Any) -> "Call":
        """At another opset, with other inputs and attributes. An attribute that is None is removed."""
        attributes = {name: found for name, found in self.attributes.items() if name not in changes}
        attributes |= _attributes({name: value for name, value in changes.items() if value is not None})
        given = self.inputs if inputs is None else inputs
        return dataclasses.replace(self, opset=opset, inputs=given, attributes=attributes)

    def to_proto(self) -> onnx.NodeProto:
        inputs = ["" if value is None else f"in{position}" for position, value in enumerate(self.inputs)]
        outputs = [f"out{position}" for position in range(self.output_count)]
        attributes = map(ir.serde.serialize_attribute, self.attributes.values())
        return onnx.NodeProto(
            domain=self.domain, op_type=self.op_type, input=inputs, output=outputs, attribute=attributes
        )

    def output_types(self) -> list[onnx.TypeProto | None]:
        """Where inference fails, as it does for a type that the operator lacks, an output follows its inputs."""
        inferred: Types = [None] * self.output_count
        if self.schema:
            types, constants = [*map(type_of, self.inputs)], [*map(constant_of, self.inputs)]
            prober = runtime.Prober({self.domain: self.opset})
            with contextlib.suppress(onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError):
                inferred = infer_node(self.to_proto(), types, constants, prober, strict=True)
        followed = [None if dtype is None else type_from(TensorSpec(dtype)) for dtype in self.dtypes_from_inputs()]
        return [found or other for found, other in zip(inferred, followed, strict=True)]

    def dtypes_from_inputs(self) -> list[DType | None]:
        """For each output, the type of the first input that must have the same one."""
        inputs, outputs = self.type_variables()
        bound = {
            name: dtype_of(value) for name, value in reversed(list(zip(inputs, self.inputs, strict=True))) if value
        }
        return [bound.get(name) for name in outputs]

    def type_variables(self) -> tuple[list[str], list[str]]:
        return runtime.type_variables(self.domain, self.op_type, self.opset, len(self.inputs), self.output_count)


def misfit(call: Call, dtypes: DTypes = ()) -> str:
    """Why the call is not as its operator's schema at its opset says, if it is not. Only given types are checked."""
    schema = call.schema
    if schema is None:
        is_standard = onnx.defs.has(call.op_type, call.domain)
        is_missing = is_standard and not runtime.has_schema(call.domain, call.op_type, {call.domain: call.opset})
        return f"opset {call.opset} does not have it" if is_missing else ""
    problem = next(_breaches(call, schema, dtypes), None)
    return f"at opset {call.opset} {problem}" if problem else ""


def _breaches(call: Call, schema: Any, dtypes: DTypes) -> Iterator[str]:
    formals = schema.attributes
    for name, attribute in call.attributes.items():
        if name in formals and int(formals[name].type) != attribute.type:
            yield f"its attribute {name} must be of kind {formals[name].type.name.lower()}"
        if name not in formals and not name.startswith("__") and call.op_type not in _TAKE_ANY_ATTRIBUTE:
            yield f"it has no attribute {name}"
    for name in (name for name, found in formals.items() if found.required and name not in call.attributes):
        yield f"it needs the attribute {name}"
    if not schema.min_input <= len(call.inputs) <= schema.max_input:
        yield f"it does not take {len(call.inputs)} inputs"
    slots = schema.inputs
    for slot, value in zip(slots, call.inputs, strict=False):
        if value is None and slot.option == _OPTION.Single:
            yield f"it needs the input {slot.name}"
    if call.output_count > schema.max_output:
        yield f"it does not give {call.output_count} outputs"
    bound: dict[str, DType] = {}
    for position, (dtype, variable) in enumerate(zip(dtypes, call.type_variables()[0], strict=False)):
        slot = slots[min(position, len(slots) - 1)]
        if dtype is None and slot.option == _OPTION.Variadic:
            yield f"it needs the input {slot.name}"
        if dtype is not None and (
            runtime.as_in_schemas(dtype) not in slot.types or bound.setdefault(variable, dtype) != dtype
        ):
            yield f"its input {slot.name} cannot be {name_of(dtype)}"


class Writer(abc.ABC):
    """Gathers the nodes, at one opset, that replace a node. ``tier`` is the worst way that any of them needed."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.nodes: list[ir.Node] = []
        self.tier = Tier.KERNEL

    @abc.abstractmethod
    def write(self, call: Call) -> Values:
        """Add nodes that mean what the call does, and return their results."""

    def call(self, op_type: str, opset: int, /, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.write(Call("", op_type, opset, inputs, _attributes(attributes)))[0]

    def constant(self, value: Any, dtype: DTypeLike = np.int64) -> ir.Value:
        tensor = ir.tensor(np.array(value, dtype))
        declared = onnx.helper.make_tensor_type_proto(tensor.dtype, tensor.shape.numpy())
        return self.add(Call("", "Constant", self.opset, [], {"value": ir.AttrTensor("value", tensor)}), [declared])[0]

    def add(self, call: Call, types: Sequence[onnx.TypeProto | None] | None = None) -> Values:
        """Add the call as it is."""
        inputs = list(call.inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        node = ir.Node(call.domain, call.op_type, inputs, call.attributes.values(), num_outputs=call.output_count)
        for value, found in zip(node.outputs, types or call.output_types(), strict=True):
            value.name, value.meta[INFERRED] = f"{len(self.nodes)}:{value.index()}", found
        self.nodes.append(node)
        return list(node.outputs)

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Undoes what was written if that turns out to be ``Unrepairable``, and carries on."""
        count, tier = len(self.nodes), self.tier
        try:
            yield
        except Unrepairable:
            del self.nodes[count:]
            self.tier = tier


def _attributes(values: Mapping[str, Any]) -> dict[str, ir.Attr]:
    return {found.name: found for found in ir.convenience.convert_attributes(values)}


def dtype_of(value: ir.Value | None) -> DType | None:
    spec = spec_of(value)
    return None if spec is None else spec.dtype


def rank_of(value: ir.Value | None) -> int | None:
    spec = spec_of(value)
    return None if spec is None or spec.dims is None else len(spec.dims)
