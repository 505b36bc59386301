"""Runs a generated case on the fallback, and on the runtime."""

import collections
import contextlib
import functools

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx import helper

from ort_lite._base.domains import REFERENCE_DOMAIN, signature_in
from ort_lite._base.element_types import ALL_CODES
from ort_lite.graphs import _fallback
from ort_lite.graphs._definitions.node import Node
from ort_lite.graphs._fallback.coverage import NEWEST_CHECKED, objection_to
from ort_lite.graphs._model.runtime import open_unoptimized, usable_ir_version, usable_opset
from support import declared

TYPES = {
    f"tensor({onnx.TensorProto.DataType.Name(code).lower()})": helper.tensor_dtype_to_np_dtype(code)
    for code in ALL_CODES
}
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
VERSIONS = collections.defaultdict(list)
for _schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda schema: schema.since_version):
    if _schema.since_version <= NEWEST_CHECKED.get(_schema.domain, 0):
        VERSIONS[_schema.name].append(_schema)


class NoAnswer(Exception):
    """The runtime refuses the case."""


def is_float(dtype):
    return "float" in dtype.name


def node_of(schema, case, named):
    """Returns the node and its inputs, with None for one that is left out."""
    inputs = [*case.inputs]
    for slot in schema.inputs[len(inputs) :]:
        value = named.get(slot.name)
        inputs.append(np.array(value, np.int64) if isinstance(value, list) else value)
    while inputs and inputs[-1] is None:
        inputs.pop()
    names = ["" if x is None else f"x{position}" for position, x in enumerate(inputs)]
    attributes = {name: value for name, value in named.items() if name in schema.attributes}
    outputs = [f"y{position}" for position in range(case.outputs)]
    node = helper.make_node(schema.name, names, outputs, domain=schema.domain, **attributes)
    return node, [None if x is None else np.asarray(x) for x in inputs]


def known_to(schema, case):
    names = {*schema.attributes, *(slot.name for slot in schema.inputs)}
    return {name: value for name, value in case.named.items() if name in names}


def output_types(schema, node, inputs):
    types = {name: declared(name, x.dtype).type for name, x in zip(node.input, inputs, strict=True) if name}
    inferred = {}
    with contextlib.suppress(Exception):
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, types)
    by_constraint = {slot.type_str: x.dtype for slot, x in zip(schema.inputs, inputs, strict=False) if x is not None}
    for position, name in enumerate(node.output):
        slot = schema.outputs[min(position, len(schema.outputs) - 1)]
        if name in inferred and inferred[name].tensor_type.elem_type:
            yield helper.tensor_dtype_to_np_dtype(inferred[name].tensor_type.elem_type)
        else:  # the first versions have no inference
            yield by_constraint.get(slot.type_str) or TYPES[min(slot.types)]


def on_the_fallback(schema, node, inputs):
    """None if it is refused. The runtime has kernels for most of these nodes, so a session would not use it."""
    opsets = {"": 21, schema.domain: schema.since_version}
    if objection_to(Node(node, opsets), [None if x is None else x.dtype for x in inputs]):
        return None
    arrays = [x.copy() for x in inputs if x is not None]
    dtypes = [*output_types(schema, node, inputs)]
    domain, holder = _fallback.stand_in_for(node, [x.dtype for x in arrays], dtypes, opsets)
    reference = _fallback.Reference(signature_in(domain, REFERENCE_DOMAIN))
    return functools.partial(reference.operator, *arrays, original=holder.value)


def converted(x, dtype):
    if x.dtype.kind == "O" and dtype.kind != "O":
        x = np.where(x == "", "0", x).astype(float)
    return x.astype(dtype)


def run_stock(schema, node, inputs, as_function=False):
    """float8 and bfloat16 pass through Cast nodes, since the runtime's Python API does not have them."""
    feeds, nodes = {}, []
    for name, x in zip(node.input, inputs, strict=True):
        if name and x.dtype.isbuiltin != 1:
            nodes.append(
                helper.make_node("Cast", [f"wide {name}"], [name], to=helper.np_dtype_to_tensor_dtype(x.dtype))
            )
            feeds[f"wide {name}"] = x.astype(FLOAT32)
        elif name:
            feeds[name] = x
    opsets = {"": 21, schema.domain: usable_opset(schema.domain, schema.since_version)}
    functions, outputs = [], [*node.output]
    dtypes = [*output_types(schema, node, inputs)]
    if as_function:
        functions.append(function_of(schema, node, inputs, opsets))
        attributes = {
            name: found.default_value for name, found in schema.attributes.items() if found.default_value.type
        }
        attributes |= {found.name: found for found in node.attribute}
        node = onnx.NodeProto(
            domain="body", op_type="F", input=node.input, output=outputs, attribute=attributes.values()
        )
        opsets["body"] = 1
    elif opsets[schema.domain] < schema.since_version:
        raise LookupError("the runtime is older")
    nodes.append(node)
    for position, dtype in enumerate(dtypes):
        if dtype.isbuiltin != 1:
            nodes.append(helper.make_node("Cast", [outputs[position]], [f"wide {position}"], to=1))
            outputs[position] = f"wide {position}"
    inputs = [declared(name, x.dtype, x.shape) for name, x in feeds.items()]
    model = helper.make_model(
        helper.make_graph(nodes, "case", inputs, [*map(declared, outputs)]),
        opset_imports=[helper.make_opsetid(*pair) for pair in opsets.items()],
        ir_version=usable_ir_version(onnx.IR_VERSION),
        functions=functions,
    )
    options = onnxruntime.RunOptions()
    options.log_severity_level = 4
    return open_unoptimized(model).run(None, feeds, options)


def function_of(schema, node, inputs, opsets):
    """The body that ONNX defines the operator by, for the runtime's newest opset."""
    if schema.has_function:
        function = onnx.FunctionProto.FromString(schema.function_body.SerializeToString())
    else:
        types = [onnx.TypeProto() if x is None else declared("x", x.dtype, x.shape).type for x in inputs]
        body = schema.get_context_dependent_function(node.SerializeToString(), [t.SerializeToString() for t in types])
        function = onnx.FunctionProto.FromString(body)
    function.domain, function.name = "body", "F"
    function.opset_import[0].version = opsets[""]
    return function


def on_the_runtime(schema, case, dtype, varies):
    """In float32, or the nearest type that it has. Without a kernel, by the function body or another version."""
    has_equivalent, case = bool(case.equivalent), case.equivalent or case
    named = {
        name: value for name, value in case.named.items() if name not in ("broadcast", "consumed_inputs", "is_test")
    }
    named = {name: value for name, value in named.items() if has_equivalent or name in known_to(schema, case)}
    versions = VERSIONS[schema.name]
    position = versions.index(schema)
    others = versions[position + 1 :][:2] if schema.since_version < 7 else versions[:position][::-1][:3]
    routes = [(schema, False)]
    if schema.has_function or schema.has_context_dependent_function:
        routes.append((schema, True))
    routes += [(other, False) for other in others if has_equivalent or named.keys() <= known_to(other, case).keys()]
    nearest = [FLOAT32, dtype] if is_float(dtype) else [dtype, np.dtype(np.int64), FLOAT32]
    errors = []
    for version, as_function in routes:
        node, inputs = node_of(version, case, named)
        slots = [version.inputs[min(at, len(version.inputs) - 1)].type_str for at in range(len(inputs))]
        for kind in nearest:
            given = [
                converted(x, kind)
                if x is not None and x.dtype == dtype and (is_float(dtype) or slot == slots[varies])
                else x
                for x, slot in zip(inputs, slots, strict=True)
            ]
            try:
                return run_stock(version, node, given, as_function)
            except Exception as error:
                errors.append(str(error)[:250])
    raise NoAnswer(errors)


def assert_agrees(found, expected):
    expected = np.asarray(expected)
    assert found.shape == expected.shape
    if is_float(found.dtype):
        rounding = float(ml_dtypes.finfo(found.dtype).eps)
        with np.errstate(over="ignore"):
            expected = expected.astype(found.dtype)
        np.testing.assert_allclose(found.astype(float), expected.astype(float), max(rounding, 1e-4), 1e-4)
    elif found.dtype.kind == "O" and expected.dtype.kind != "O":
        assert (found == np.where(expected == 0, "", expected.astype(int).astype(str))).all()
    else:
        expected = expected.astype(np.int64) if is_float(expected.dtype) else expected
        np.testing.assert_array_equal(found, expected.astype(found.dtype))
