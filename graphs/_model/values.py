"""What is known about values and nodes, in the terms of ``ort_lite``."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from ort_lite import TensorSpec
from ort_lite._base.element_types import name_of
from ort_lite._compiler.program.sizes import USUAL_SIZE

Types = Sequence[onnx.TypeProto | None]

INFERRED = "ort_lite.inferred"  # a value's TypeProto, kept beside the model so that it is not saved
SUPPLIED = "ort_lite.supplied"  # marks an initializer whose value a session's options replace
_SPEC = "ort_lite.spec"
FOR_FUNCTION = "ort_lite_standard_"  # starts the name of an attribute that only a standard form reads
LARGEST_KNOWN_CONSTANT = 1 << 12


def constant_of(value: ir.Value | None) -> NDArray[Any] | None:
    """A small constant's array. An initializer that is also an input, or is supplied, is none."""
    if value is None or value.is_graph_input() or SUPPLIED in value.meta:
        return None
    is_made = value.const_value is None and standard(value.producer(), "Constant")
    tensor = ir.convenience.get_const_tensor(value) if is_made else value.const_value
    if tensor is None or isinstance(tensor, ir.ExternalTensor) or tensor.size > LARGEST_KNOWN_CONSTANT:
        return None
    return tensor.numpy()


def is_weight(value: ir.Value | None) -> bool:
    """Whether it is a constant of any size."""
    if value is None or value.is_graph_input() or SUPPLIED in value.meta:
        return False
    producer = value.producer()
    return (
        value.is_initializer()
        if producer is None
        else standard(producer, "Constant") and "value" in producer.attributes
    )


def type_of(value: ir.Value | None) -> onnx.TypeProto | None:
    if value is None:
        return None
    if INFERRED in value.meta:
        return value.meta[INFERRED]
    if value.const_value is not None and not value.is_graph_input():  # whatever the model declares of it
        return onnx.helper.make_tensor_type_proto(value.const_value.dtype, value.const_value.shape.numpy())
    return declared_type(value)


def declared_type(value: ir.Value) -> onnx.TypeProto | None:
    return None if value.type is None else ir.serde.serialize_value(value, name="value").type


def spec_from(type_proto: onnx.TypeProto | None, value: NDArray[Any] | None = None) -> TensorSpec | None:
    """None unless it is a tensor of a known type."""
    if type_proto is None or not type_proto.tensor_type.elem_type:
        return None
    return TensorSpec(*_read_type(type_proto.SerializeToString()), value)


@functools.lru_cache(maxsize=4096)
def _read_type(serialized: bytes) -> tuple[Any, tuple[Any, ...] | None]:
    tensor = onnx.TypeProto.FromString(serialized).tensor_type
    dims = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    return onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), dims


def _dimension(dim: Any) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param.startswith("unk__") else dim.dim_param or None  # onnx's inference makes those up


def spec_of(value: ir.Value | None) -> TensorSpec | None:
    if value is None:
        return None
    meta = value.meta
    if _SPEC in meta:
        return meta[_SPEC]
    spec = spec_from(type_of(value), constant_of(value))
    if INFERRED in meta or value.is_initializer():  # the builder may still declare the others
        meta[_SPEC] = spec
    return spec


def key_of(specs: Sequence[TensorSpec | None], attributes: Mapping[str, Any]) -> Any:
    """Equal for nodes that an operator cannot tell apart."""
    inputs = tuple(spec and (spec.dtype, spec.dims, _exactly(spec.value)) for spec in specs)
    return inputs, tuple((name, _exactly(value)) for name, value in attributes.items())


def _exactly(value: Any) -> Any:
    if not hasattr(value, "tobytes"):
        return repr(value)
    return value.dtype, value.shape, tuple(value.flat) if value.dtype == object else value.tobytes()


def type_from(spec: TensorSpec) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(spec.dtype), spec.dims)


def declare(value: ir.Value, spec: TensorSpec) -> ir.Value:
    value.type = ir.TensorType(ir.DataType.from_numpy(spec.dtype))
    value.shape = None if spec.dims is None else ir.Shape(spec.dims)
    return value


def set_type(value: ir.Value, type_proto: onnx.TypeProto | None) -> None:
    """Replace what inference found. What the model declares stays."""
    value.meta.pop(_SPEC, None)
    value.meta.pop(INFERRED, None)
    if type_proto is not None:
        value.meta[INFERRED] = type_proto


def set_element_type(value: ir.Value, dtype: Any) -> None:
    spec = spec_of(value)
    set_type(value, type_from(TensorSpec(dtype, spec.dims if spec else None)))


def type_name(type_proto: onnx.TypeProto | None) -> str | None:
    if spec := spec_from(type_proto):
        return name_of(spec.dtype)
    kind = type_proto and type_proto.WhichOneof("value")
    return kind.removesuffix("_type") if kind and kind != "tensor_type" else None


def own_attributes(node: ir.Node) -> list[ir.Attr]:
    """Without those that only the model's function for its operator reads."""
    return [attribute for attribute in node.attributes.values() if not attribute.name.startswith(FOR_FUNCTION)]


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {attribute.name: plain(attribute.value) for attribute in own_attributes(node)}


def plain(value: Any) -> Any:
    """An attribute's value, from onnx or onnx_ir, as an operator takes it."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value.numpy() if hasattr(value, "numpy") else value


def label_of(node: ir.Node) -> str:
    return node.name or next((value.name for value in node.outputs if value.name), "")


def nodes_of(model: ir.Model) -> Iterator[ir.Node]:
    """Every node, those of subgraphs included, in an order that the model may change under."""
    return iter(list(model.graph.all_nodes()))


def subgraphs_of(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type is ir.AttributeType.GRAPH:
            yield attribute.value
        elif attribute.type is ir.AttributeType.GRAPHS:
            yield from attribute.value


def has_subgraph(node: ir.Node) -> bool:
    return next(subgraphs_of(node), None) is not None


def is_used_only_by(value: ir.Value, node: ir.Node) -> bool:
    return not value.is_graph_output() and value.graph is node.graph and [use.node for use in value.uses()] == [node]


def standard(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == "" and node.op_type in op_types


def assumed_size(spec: TensorSpec | None) -> float:
    """To compare nodes whose sizes are unknown, each unknown dimension counts as ``USUAL_SIZE``."""
    dims = (None, None) if spec is None or spec.dims is None else spec.dims
    return math.prod(float(size if isinstance(size, int) else USUAL_SIZE) for size in dims)
