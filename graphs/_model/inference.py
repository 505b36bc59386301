"""The types and shapes of one node's outputs, from an operator's rule or traced body, from onnx or from the runtime."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from ort_lite import TensorSpec
from ort_lite._compiler.program.expressions import Size
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.catalog import Catalog
from ort_lite.graphs._model.values import Types, plain, spec_from, type_from

FIRST_OPSET_WITH_UNLIKE_BRANCHES = 11

Sizes = Sequence[Any]  # each is a Size, or None where it is not known
Constants = Sequence[NDArray[Any] | None]


class Inferred(NamedTuple):
    """What is known of a value. ``shape`` is None where the rank is not."""

    dtype: Any = None  # None unless it is a tensor of a known type
    shape: Sizes | None = None
    contents: NDArray[Any] | None = None  # a small constant's array, or an array of sizes and None
    other_type: bytes = b""  # the TypeProto of what is no tensor

    @property
    def is_fixed(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    @property
    def constant(self) -> NDArray[Any] | None:
        if self.contents is None or self.contents.dtype != object or self.dtype == object:
            return self.contents
        return self.contents.astype(self.dtype) if all(isinstance(n, int) for n in self.contents.flat) else None

    def as_type(self, names: dict[Size, str]) -> onnx.TypeProto | None:
        if self.dtype is None:
            return onnx.TypeProto.FromString(self.other_type) if self.other_type else None
        dims = self.shape and [size if isinstance(size, int) else names.get(size) for size in self.shape]
        return type_from(TensorSpec(self.dtype, dims))

    @staticmethod
    def of(found: onnx.TypeProto | None, sizes: dict[str, Size]) -> "Inferred":
        """The inverse of ``as_type``."""
        if spec := spec_from(found):
            shape = [sizes.get(size) if isinstance(size, str) else size for size in spec.dims or ()]
            return Inferred(spec.dtype, None if spec.dims is None else tuple(shape))
        if found is None or found.WhichOneof("value") in (None, "tensor_type"):
            return Inferred()
        inner = nameless = onnx.TypeProto.FromString(found.SerializeToString())
        while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
            inner = getattr(inner, kind).elem_type
        for dim in inner.tensor_type.shape.dim:
            dim.ClearField("dim_param")
        return Inferred(other_type=nameless.SerializeToString())


def infer_node(
    node: onnx.NodeProto,
    types: Types,
    constants: Constants,
    prober: runtime.Prober,
    catalog: Catalog | None = None,
    *,
    strict: bool = False,
    trusts_runtime: bool = False,
) -> Types:
    """None stands for whatever is left out or not known. The graphs in ``node`` get the types of their inputs.

    Args:
        strict: Raise an error for a node that breaks its schema. The runtime and repair accept some of those.
        trusts_runtime: Take shapes from the runtime too. It may abort on those of a model that it has not opened.
    """
    if catalog and node in catalog:
        return _by_operator(node, types, constants, catalog)
    schema = runtime.standard_schema(node.domain, node.op_type, prober.opsets)
    if schema and strict:
        return _by_schema(schema, _alone(node, types, constants, prober))
    if trusts_runtime and not (schema and schema.has_type_and_shape_inference_function):
        with contextlib.suppress(Exception):
            return _by_session(_alone(node, types, constants, prober))
    if not schema:
        return _by_probe(node, types, prober, strict)
    graph = onnx.shape_inference.infer_shapes(_alone(node, types, constants, prober)).graph
    node.CopyFrom(graph.node[0])
    found = {output.name: output.type for output in (*graph.value_info, *graph.output) if output.type.ByteSize()}
    return [found.get(name) for name in node.output]


def _alone(node: onnx.NodeProto, types: Types, constants: Constants, prober: runtime.Prober) -> onnx.ModelProto:
    """A model of the one node, with its constants as initializers."""
    least = FIRST_OPSET_WITH_UNLIKE_BRANCHES if node.op_type == "If" else 1
    opsets = {domain: max(prober.opsets.get(domain, 1), least) for domain in ("", node.domain)}
    given = list(zip(node.input, types, constants, strict=True))
    inputs = [(name, found) for name, found, array in given if array is None and found is not None]
    model = runtime.one_node_model(node, inputs, opsets)
    model.graph.initializer.extend(
        numpy_helper.from_array(array, name) for name, _, array in given if array is not None
    )
    return model


def _by_operator(node: onnx.NodeProto, types: Types, constants: Constants, catalog: Catalog) -> Types:
    specs = list(map(spec_from, types, constants))
    operator = catalog.find(node, specs)
    known = {found.stored_as for found in operator.schema.attributes}
    attributes = {
        found.name: plain(helper.get_attribute_value(found))
        for found in node.attribute
        if found.name in known or operator.schema.takes_any_attribute
    }
    return [type_from(spec) for spec in catalog.infer(operator, specs, attributes, len(node.output))]


def _by_schema(schema: onnx.defs.OpSchema, model: onnx.ModelProto) -> Types:
    (node,), constants = model.graph.node, {tensor.name: tensor for tensor in model.graph.initializer}
    types = {name: helper.make_tensor_type_proto(tensor.data_type, tensor.dims) for name, tensor in constants.items()}
    types |= {given.name: given.type for given in model.graph.input}
    if any(name and name not in types for name in node.input):
        return [None] * len(node.output)
    found = onnx.shape_inference.infer_node_outputs(schema, node, types, constants, None, list(model.opset_import))
    return [found.get(name) for name in node.output]


def _by_session(model: onnx.ModelProto) -> Types:
    """The runtime shows an unknown rank as it does rank 0."""
    outputs = runtime.open_unoptimized(model).get_outputs()
    found = {output.name: _tensor_type(output.type, output.shape or None) for output in outputs}
    return [found.get(name) for name in model.graph.node[0].output]


def _by_probe(node: onnx.NodeProto, types: Types, prober: runtime.Prober, strict: bool) -> Types:
    """Only the element types."""
    verdict = prober.probe(node, types)
    if not verdict.reason:
        found = dict(zip(filter(None, node.output), map(_tensor_type, verdict.output_types), strict=False))
        return [found.get(name) for name in node.output]
    if strict:
        raise ValueError(verdict.detail)
    # A repair needs the types after a node that has no kernel.
    opset = prober.opsets.get(node.domain, 1)
    inputs, outputs = runtime.type_variables(node.domain, node.op_type, opset, len(types), len(node.output))
    codes = {variable: given.tensor_type.elem_type for variable, given in zip(inputs, types, strict=True) if given}
    return [helper.make_tensor_type_proto(codes[name], None) if codes.get(name) else None for name in outputs]


def _tensor_type(text: str, dims: Sequence[int | str | None] | None = None) -> onnx.TypeProto | None:
    """From the runtime's spelling, such as ``tensor(float)``."""
    if not text.startswith("tensor("):
        return None
    code = onnx.TensorProto.DataType.Value(text.removeprefix("tensor(").removesuffix(")").upper())
    return helper.make_tensor_type_proto(code, dims)
