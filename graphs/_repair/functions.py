"""Writes a node as the body that ONNX defines for its operator."""

import numpy as np
import onnx
import onnx_ir as ir

from ort_lite.graphs._definitions.calls import Call, Unrepairable, Values, Writer, dtype_of
from ort_lite.graphs._definitions.versions import OLDEST_TARGET
from ort_lite.graphs._model.values import spec_of, type_of
from ort_lite.graphs._repair.casts import FLOATS


def expand(graph: Writer, call: Call) -> Values:
    is_empty = any(spec and 0 in (spec.dims or ()) for spec in map(spec_of, call.inputs))
    function = _function_of(call)
    opset = next((found.version for found in function.opset_import if not found.domain), None)
    opset = opset or (max(graph.opset, OLDEST_TARGET) if call.domain else call.opset)
    defaults = (found.default_value for found in call.schema.attributes.values() if found.default_value.name)
    given = {found.name: ir.serde.deserialize_attribute(found) for found in defaults} | dict(call.attributes)
    values = dict(zip(function.input, call.inputs, strict=False))
    for node in function.node:
        if not all(name in values or name in function.input for name in node.input if name):
            raise Unrepairable("a subgraph of its reads a value from outside")
        inputs = [values.get(name) for name in node.input]
        inner = Call(node.domain, node.op_type, opset, inputs, _resolved(node, given), len(node.output))
        if is_empty and inner.op_type == "Reshape":
            raise Unrepairable("its function body may not allow for empty tensors")
        results = graph.add(inner) if node.op_type == "Constant" else graph.write(inner)
        if "stash_type" not in given and _narrows_float64(inner, results):
            raise Unrepairable("its function body computes float64 in a narrower type")
        values.update((name, value) for name, value in zip(node.output, results, strict=True) if name)
    outputs = function.output[: call.output_count]
    if len(outputs) < call.output_count or not all(name in values for name in outputs):
        raise Unrepairable("its function body does not give every output")
    return [values[name] for name in outputs]


def _function_of(call: Call) -> onnx.FunctionProto:
    schema = call.schema
    if schema and schema.has_function:
        text = schema.get_function_with_opset_version(min(schema.function_opset_versions))
    elif schema and schema.has_context_dependent_function:
        types = [(type_of(value) or onnx.TypeProto()).SerializeToString() for value in call.inputs]
        opset = min(schema.context_dependent_function_opset_versions)
        try:
            text = schema.get_context_dependent_function_with_opset_version(
                opset, call.to_proto().SerializeToString(), types
            )
        except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
            raise Unrepairable(f"onnx cannot make its function body: {error}") from None
    else:
        text = b""
    function = onnx.FunctionProto.FromString(text)
    if not function.node:
        raise Unrepairable("it has no function body")
    return function


def _resolved(node: onnx.NodeProto, given: dict[str, ir.Attr]) -> dict[str, ir.Attr]:
    attributes = {}
    for attribute in node.attribute:
        if attribute.type in (attribute.GRAPH, attribute.GRAPHS):
            raise Unrepairable("its function body holds a subgraph")
        if not attribute.ref_attr_name:
            attributes[attribute.name] = ir.serde.deserialize_attribute(attribute)
        elif found := given.get(attribute.ref_attr_name):
            attributes[attribute.name] = ir.Attr(attribute.name, found.type, found.value)
    return attributes


def _narrows_float64(call: Call, results: Values) -> bool:
    is_cast = call.op_type in ("Cast", "CastLike")
    return is_cast and dtype_of(call.inputs[0]) == np.float64 and dtype_of(results[0]) in FLOATS[:-1]
