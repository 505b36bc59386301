"""Reduces the several ways in which a model can say one thing to the one that the tools expect."""

import math
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from ort_lite import LoadError
from ort_lite._base.opsets import canonical_domain
from ort_lite._base.source import graphs_in, graphs_under, subgraphs_in
from ort_lite.graphs._model.external import ExternalData
from ort_lite.graphs._model.runtime import RANDOM_OPERATORS
from ort_lite.graphs._model.values import LARGEST_KNOWN_CONSTANT

_HOLD_TENSORS = (onnx.AttributeProto.TENSOR, onnx.AttributeProto.TENSORS, onnx.AttributeProto.SPARSE_TENSOR)


def unify_domains(model: onnx.ModelProto) -> dict[str, int]:
    """Spell the default domain as "", and give each domain one version. Returns those versions.

    As in the runtime, a model's last import of a domain counts, also inside its functions.
    """
    importers: list[Any] = [model, *model.functions]
    imports = [found for importer in importers for found in importer.opset_import]
    nodes = [node for graph in graphs_in(model) for node in graph.node]
    for part in (*imports, *nodes, *model.functions):
        part.domain = canonical_domain(part.domain)
    versions = {found.domain: found.version for found in model.opset_import}
    for importer in importers:
        own = {found.domain: versions.setdefault(found.domain, found.version) for found in importer.opset_import}
        importer.ClearField("opset_import")
        importer.opset_import.extend(onnx.helper.make_opsetid(*pair) for pair in own.items())
    return versions


def separate_constants_from_inputs(model: onnx.ModelProto) -> None:
    """Before IR version 4 an initializer had to be an input too, and was constant all the same."""
    if model.ir_version >= 4:
        return
    for graph in graphs_in(model):
        if isinstance(graph, onnx.GraphProto):
            constants = {tensor.name for tensor in graph.initializer}
            inputs = [declared for declared in graph.input if declared.name not in constants]
            graph.ClearField("input")
            graph.input.extend(inputs)
    model.ir_version = 4


def trust_inputs(model: onnx.ModelProto) -> None:
    """The runtime ignores what an output or a ``value_info`` declares of an input, which onnx_ir would prefer."""
    for graph in graphs_in(model):
        if isinstance(graph, onnx.GraphProto):
            inputs = {declared.name: declared.type for declared in graph.input if declared.HasField("type")}
            for declared in (*graph.output, *graph.value_info):
                if declared.name in inputs:
                    declared.type.CopyFrom(inputs[declared.name])


def settle_tensors(model: onnx.ModelProto, external: ExternalData) -> None:
    """Check external data, bring in all of it but large initializers, and make sparse tensors dense."""
    for graph in graphs_in(model):
        attributes = [found for node in graph.node for found in node.attribute if found.type in _HOLD_TENSORS]
        if isinstance(graph, onnx.FunctionProto):
            attributes += graph.attribute_proto
        else:
            for tensor in graph.initializer:
                external.settle(tensor, keep_outside=math.prod(tensor.dims) > LARGEST_KNOWN_CONSTANT)
            graph.initializer.extend(_dense(sparse, external) for sparse in graph.sparse_initializer)
            graph.ClearField("sparse_initializer")
        for node in graph.node:
            _make_string_a_tensor(node)
        for attribute in attributes:
            for tensor in [attribute.t] if attribute.HasField("t") else attribute.tensors:
                external.settle(tensor)
            if attribute.name == "sparse_value" and attribute.HasField("sparse_tensor"):
                attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor, external)))


def _make_string_a_tensor(node: onnx.NodeProto) -> None:
    """torch writes a string argument of an ATen node as a Constant whose value is no tensor."""
    for attribute in node.attribute if (node.domain, node.op_type) == ("", "Constant") else ():
        if attribute.name == "value" and attribute.type == attribute.STRING:
            text = onnx.helper.make_tensor("", onnx.TensorProto.STRING, [], [attribute.s])
            attribute.CopyFrom(onnx.helper.make_attribute("value", text))


def _dense(sparse: onnx.SparseTensorProto, external: ExternalData) -> onnx.TensorProto:
    for part in (sparse.values, sparse.indices):
        external.bring_in(part)
    values, places = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.full(tuple(sparse.dims), "" if values.dtype == object else 0, values.dtype)
    dense.flat[places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), dense.shape)] = values
    return numpy_helper.from_array(dense, sparse.values.name)


def take_map_types(graph: onnx.GraphProto) -> dict[str, bytes]:
    """onnx_ir has no map type, and classifiers from scikit-learn end in one."""
    taken = {}
    for declared in (*graph.input, *graph.output, *graph.value_info):
        if declared.type.HasField("map_type") or declared.type.sequence_type.elem_type.HasField("map_type"):
            taken[declared.name] = declared.type.SerializeToString()
            declared.ClearField("type")
    return taken


def restore_map_types(graph: onnx.GraphProto, taken: dict[str, bytes]) -> None:
    for declared in (*graph.input, *graph.output, *graph.value_info):
        if declared.name in taken:
            declared.type.ParseFromString(taken[declared.name])


def remove_repeated_nodes(model: onnx.ModelProto) -> list[str]:
    """Some exporters write a shared weight's node again for each use. Returns the values that such nodes defined.

    Raises ``LoadError`` if two nodes of a graph may disagree on one.
    """
    return [*dict.fromkeys(name for graph in graphs_in(model) for name in _remove_in(graph))]


def _remove_in(graph: Any) -> list[str]:
    definers: dict[str, onnx.NodeProto] = {}
    repeats, names = [], []
    for position, node in enumerate(graph.node):
        outputs = [name for name in node.output if name]
        repeated = [name for name in outputs if name in definers]
        if not repeated:
            definers.update(dict.fromkeys(outputs, node))
            continue
        first = definers[repeated[0]]
        if not give_the_same(first, node):
            raise LoadError(
                f"the model is not valid: the value {repeated[0]!r} is defined twice, by {_title(first)} and by "
                f"{_title(node)}, which may give different results; rename one of them, and its uses"
            )
        repeats.append(position)
        names += repeated
    for position in reversed(repeats):
        del graph.node[position]
    return names


def give_the_same(first: onnx.NodeProto, second: onnx.NodeProto) -> bool:
    return _essence(first) == _essence(second) and not _is_random(first)


def _essence(node: onnx.NodeProto) -> object:
    """All that decides its results. Attributes are compared as bytes, so that a NaN equals itself."""
    attributes = {}
    for attribute in node.attribute:
        copy = onnx.AttributeProto.FromString(attribute.SerializeToString())
        copy.ClearField("doc_string")
        copy.t.name = ""
        attributes[attribute.name] = copy.SerializeToString()
    return node.domain, node.op_type, node.overload, [*node.input], [*node.output], attributes


def _is_random(node: onnx.NodeProto) -> bool:
    inner = (found for graph in graphs_under(subgraphs_in(node)) for found in graph.node)
    drawing = (found for found in (node, *inner) if not found.domain and found.op_type in RANDOM_OPERATORS)
    return any(found.op_type != "Dropout" or any(found.input[2:]) for found in drawing)  # its input training_mode


def _title(node: onnx.NodeProto) -> str:
    return f"{node.op_type} {node.name!r}" if node.name else f"a {node.op_type} node"
