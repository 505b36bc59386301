"""Types and shapes for every value, through custom nodes too.

onnx's own inference does the work, subgraphs included. A node that it does not know is replaced, in a
copy without weights, by a placeholder whose inference function asks the operator or the runtime.
"""

import contextlib
import functools
import math
from contextvars import ContextVar
from typing import Any

import onnx
import onnx_ir as ir
from onnx import numpy_helper

from ort_lite._base.source import graphs_in
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.carried import loosen_carried_shapes
from ort_lite.graphs._model.catalog import Catalog
from ort_lite.graphs._model.names import Renamer, subgraphs_in
from ort_lite.graphs._model.values import INFERRED, LARGEST_KNOWN_CONSTANT, plain, spec_from, type_from

_DOMAIN, _PLACEHOLDER = "ort_lite.inference", "Placeholder"
FIRST_OPSET_WITH_UNLIKE_BRANCHES = 11
_running: ContextVar["_Inference"] = ContextVar("inference")


@functools.cache
def _register_placeholder() -> None:
    schema = onnx.defs.OpSchema
    variadic = {
        "param_option": schema.FormalParameterOption.Variadic,
        "is_homogeneous": False,
        "min_arity": 0,
    }
    placeholder = schema(
        _PLACEHOLDER,
        _DOMAIN,
        1,
        inputs=[schema.FormalParameter("inputs", "T", **variadic)],  # type: ignore[arg-type]
        outputs=[schema.FormalParameter("outputs", "T", **variadic)],  # type: ignore[arg-type]
        type_constraints=[("T", [f"tensor({name.lower()})" for name in onnx.TensorProto.DataType.keys()[1:]], "")],
        attributes=[schema.Attribute("position", schema.AttrType.INT, "")],
    )
    placeholder.set_type_and_shape_inference_function(lambda context: _running.get().infer(context))
    onnx.defs.register_schema(placeholder)


@functools.cache
def _register_lenient_if() -> None:
    """It stands for the first version of If, which infers nothing where its branches give different shapes."""
    own = onnx.defs.get_schema("If", FIRST_OPSET_WITH_UNLIKE_BRANCHES)
    constraints = [(found.type_param_str, found.allowed_type_strs, "") for found in own.type_constraints]
    lenient = onnx.defs.OpSchema(
        "If",
        _DOMAIN,
        1,
        inputs=own.inputs,
        outputs=own.outputs,
        type_constraints=constraints,
        attributes=[*own.attributes.values()],
    )
    lenient.set_type_and_shape_inference_function(own.get_type_and_shape_inference_function())
    onnx.defs.register_schema(lenient)


class _Inference:
    def __init__(self, catalog: Catalog, prober: runtime.Prober) -> None:
        self.catalog, self.prober = catalog, prober
        self.originals: list[onnx.NodeProto] = []

    def replace(self, node: onnx.NodeProto) -> None:
        self.originals.append(onnx.NodeProto.FromString(node.SerializeToString()))
        node.domain, node.op_type = _DOMAIN, _PLACEHOLDER
        node.ClearField("attribute")
        node.attribute.add(name="position", type=onnx.AttributeProto.INT, i=len(self.originals) - 1)

    def infer(self, context: Any) -> None:
        node = self.originals[context.get_attribute("position").i]
        types = [context.get_input_type(at) if context.has_input(at) else None for at in range(len(node.input))]
        with contextlib.suppress(Exception):  # a faulty node stays untyped here, and is reported where it is used
            inferred = self._by_rule(node, types, context) if node in self.catalog else self._by_runtime(node, types)
            for position, type_proto in zip((at for at, name in enumerate(node.output) if name), inferred, strict=True):
                context.set_output_type(position, type_proto)

    def _by_rule(self, node: onnx.NodeProto, types: list[Any], context: Any) -> list[onnx.TypeProto]:
        specs = [found and spec_from(found, _constant(context.get_input_data(at))) for at, found in enumerate(types)]
        attributes = {found.name: plain(onnx.helper.get_attribute_value(found)) for found in node.attribute}
        operator = self.catalog.find(node, specs)
        known = {found.stored_as for found in operator.schema.attributes}
        given = {
            name: value for name, value in attributes.items() if name in known or operator.schema.takes_any_attribute
        }
        return [type_from(spec) for spec in self.catalog.infer(operator, specs, given, len(node.output))]

    def _by_runtime(self, node: onnx.NodeProto, types: list[Any]) -> list[onnx.TypeProto]:
        verdict = self.prober.probe(node, types)
        if verdict.reason:  # a repair needs the types after a node that has no kernel
            opset = self.prober.opsets.get(node.domain, 1)
            inputs, outputs = runtime.type_variables(node.domain, node.op_type, opset, len(types), len(node.output))
            bound = {name: found.tensor_type.elem_type for name, found in zip(inputs, types, strict=True) if found}
            codes = [bound[variable] for variable, name in zip(outputs, node.output, strict=True) if name]
        else:
            names = [name.removeprefix("tensor(").removesuffix(")") for name in verdict.output_types]
            codes = [onnx.TensorProto.DataType.Value(name.upper()) for name in names]
        return [onnx.helper.make_tensor_type_proto(code, None) for code in codes]


def _constant(tensor: onnx.TensorProto | None) -> Any:
    return None if tensor is None or tensor.data_location == tensor.EXTERNAL else numpy_helper.to_array(tensor)


def _without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    source = model.graph
    light = onnx.ModelProto(ir_version=max(model.ir_version, 4), opset_import=model.opset_import)
    for field in ("node", "input", "output", "value_info"):
        getattr(light.graph, field).extend(getattr(source, field))
    overridable = {declared.name for declared in source.input}
    for tensor in source.initializer:
        if tensor.name in overridable:
            continue
        if math.prod(tensor.dims) > LARGEST_KNOWN_CONSTANT:
            light.graph.initializer.add(
                name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, data_location=tensor.EXTERNAL
            )
        else:
            light.graph.initializer.append(tensor)
    return light


def _separate_subgraph_names(graph: onnx.GraphProto) -> None:
    """onnx keeps the contents of shape tensors in one table by name, so one branch's would show in another."""
    if subgraphs := [subgraph for node in graph.node for subgraph in subgraphs_in(node)]:
        renamer = Renamer(graph)
        for subgraph in subgraphs:
            renamer.rename_subgraph(subgraph, {})


def _forget_declared_shapes(graph: onnx.GraphProto) -> None:
    """The runtime tolerates stale shapes, so trust none but those of inputs and initializers.

    onnx prefers a declaration to the value itself, so one of a value that no node here makes must go or agree.
    """
    made = {name for node in graph.node for name in node.output}
    of_nodes = [declared for declared in graph.value_info if declared.name in made]
    graph.ClearField("value_info")
    graph.value_info.extend(of_nodes)
    tensors, inputs = ({found.name: found for found in part} for part in (graph.initializer, graph.input))
    for declared in (*graph.value_info, *graph.output):
        if declared.name in inputs:
            declared.CopyFrom(inputs[declared.name])
        elif tensor := tensors.get(declared.name):
            declared.type.CopyFrom(onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims))
        elif declared.type.HasField("tensor_type"):
            declared.type.tensor_type.ClearField("shape")


def annotate(model: ir.Model, proto: onnx.ModelProto, catalog: Catalog, prober: runtime.Prober) -> None:
    """``model`` was made from ``proto``, and has its nodes in the same order."""
    _register_placeholder()
    light, inference = _without_weights(proto), _Inference(catalog, prober)
    light.opset_import.add(domain=_DOMAIN, version=1)
    is_standard = functools.cache(
        lambda domain, name: runtime.standard_schema(domain, name, model.opset_imports) is not None
    )
    _separate_subgraph_names(light.graph)
    for graph in list(graphs_in(light)):
        _forget_declared_shapes(graph)
        for node in graph.node:
            if node in catalog or not is_standard(node.domain, node.op_type):
                inference.replace(node)
            elif node.op_type == "If" and model.opset_imports.get("", 1) < FIRST_OPSET_WITH_UNLIKE_BRANCHES:
                _register_lenient_if()
                node.domain = _DOMAIN
    token = _running.set(inference)
    try:
        inferred = _inferred_before_declared(light)
        while loosen_carried_shapes(light, inferred):
            inferred = _inferred(light)
    finally:
        _running.reset(token)
    _copy_types(model.graph, inferred.graph)


def _inferred_before_declared(model: onnx.ModelProto) -> onnx.ModelProto:
    """onnx keeps a declared type that is stale, so it gets only those that it cannot find by itself."""
    hidden = []
    for graph in graphs_in(model):
        made = {name for node in graph.node for name in node.output}
        for declared in (*graph.value_info, *graph.output):
            if declared.name in made and (code := declared.type.tensor_type.elem_type):
                hidden.append((declared, code))
                declared.ClearField("type")
    inferred = _inferred(model)
    declarations = (found for graph in graphs_in(inferred) for found in (*graph.value_info, *graph.output))
    typed = {found.name for found in declarations if found.type.tensor_type.elem_type}
    needed = [(declared, code) for declared, code in hidden if declared.name not in typed]
    for declared, code in needed:
        declared.type.tensor_type.elem_type = code
    return _inferred(model) if needed else inferred


def _inferred(model: onnx.ModelProto) -> onnx.ModelProto:
    """The runtime is more lenient than onnx, so a model that onnx rejects keeps the types that it declares."""
    try:
        return onnx.shape_inference.infer_shapes(model, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return model


def _copy_types(graph: ir.Graph, inferred: onnx.GraphProto) -> None:
    declared = (*inferred.value_info, *inferred.output, *inferred.input)
    types = {found.name: found.type for found in declared if found.type.WhichOneof("value")}
    values = list(zip(graph.inputs, (found.name for found in inferred.input), strict=True))
    for node, twin in zip(graph, inferred.node, strict=True):
        values += zip(node.outputs, twin.output, strict=False)
        for attribute in twin.attribute if node.op_type in ("If", "Loop", "Scan", "SequenceMap") else ():
            if attribute.HasField("g"):
                _copy_types(node.attributes[attribute.name].as_graph(), attribute.g)
    for value, name in values:
        if name in types:
            value.meta[INFERRED] = types[name]
