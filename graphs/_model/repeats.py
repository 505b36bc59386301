"""Values that several nodes define. Some exporters write a shared weight's node again for each use."""

from typing import Any

import onnx

from ort_lite import LoadError
from ort_lite._base.source import graphs_in, graphs_under
from ort_lite.graphs._model.names import subgraphs_in
from ort_lite.graphs._model.runtime import RANDOM_OPERATORS


def remove_repeated_nodes(model: onnx.ModelProto) -> list[str]:
    """Returns the values that they defined. Raises ``LoadError`` if two nodes of a graph may disagree on one."""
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
