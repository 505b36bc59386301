"""A model's nodes and declarations, read from its file without onnx and without its weights.

Each message is a dictionary, with the keys that onnx.proto gives its fields. A field that is unset has no key.
"""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ort_lite import _bridge
from ort_lite._base.kernel_faults import Dims
from ort_lite._base.opsets import canonical_domain
from ort_lite._base.source import Source

Message = dict[str, Any]
Layout = dict[int, tuple[str, Any, bool]]  # for a field's number: its key, its kind, and whether it is repeated

_FLOAT32, _INT64 = 1, 7
_DTYPES: dict[int, np.dtype[Any]] = {_INT64: np.dtype("<i8"), _FLOAT32: np.dtype("<f4")}

_TENSOR: Layout = {
    1: ("dims", int, True),
    2: ("data_type", int, False),
    4: ("float_data", bytes, False),
    7: ("int64_data", int, True),
    8: ("name", str, False),
    9: ("raw_data", bytes, False),
    13: ("external_data", {1: ("key", str, False), 2: ("value", str, False)}, True),
}
_SPARSE_TENSOR: Layout = {1: ("values", _TENSOR, False), 2: ("indices", _TENSOR, False)}
_DIMENSION: Layout = {1: ("dim_value", int, False), 2: ("dim_param", str, False), 3: ("denotation", str, False)}
_TENSOR_TYPE: Layout = {1: ("elem_type", int, False), 2: ("shape", {1: ("dim", _DIMENSION, True)}, False)}
_VALUE_INFO: Layout = {1: ("name", str, False), 2: ("type", {1: ("tensor_type", _TENSOR_TYPE, False)}, False)}
_GRAPH: Layout = {
    5: ("initializer", _TENSOR, True),
    11: ("input", _VALUE_INFO, True),
    12: ("output", {1: ("name", str, False)}, True),
    15: ("sparse_initializer", _SPARSE_TENSOR, True),
}
_ATTRIBUTE: Layout = {
    1: ("name", str, False),
    2: ("f", float, False),
    3: ("i", int, False),
    4: ("s", bytes, False),
    5: ("t", _TENSOR, False),
    6: ("graphs", _GRAPH, True),  # the field g
    8: ("ints", int, True),
    9: ("strings", str, True),
    10: ("tensors", _TENSOR, True),
    11: ("graphs", _GRAPH, True),
    21: ("ref_attr_name", str, False),
    22: ("sparse_tensors", _SPARSE_TENSOR, True),  # the field sparse_tensor
    23: ("sparse_tensors", _SPARSE_TENSOR, True),
}
_NODE: Layout = {
    1: ("input", str, True),
    2: ("output", str, True),
    3: ("name", str, False),
    4: ("op_type", str, False),
    5: ("attribute", _ATTRIBUTE, True),
    7: ("domain", str, False),
}
_GRAPH[1] = ("node", _NODE, True)
_FUNCTION: Layout = {
    1: ("name", str, False),
    4: ("parameters", str, True),  # the field input
    5: ("results", str, True),  # the field output
    7: ("node", _NODE, True),
    10: ("domain", str, False),
    11: ("attribute_proto", _ATTRIBUTE, True),
}
_MODEL: Layout = {
    7: ("graph", _GRAPH, False),
    8: ("opset_import", {1: ("domain", str, False), 2: ("version", int, False)}, True),
    25: ("functions", _FUNCTION, True),
}


class GraphScope:
    """A graph or a function."""

    def __init__(self, graph: Message, outer: "GraphScope | None" = None) -> None:
        self.graph, self._outer = graph, outer
        self.root: GraphScope = outer.root if outer else self
        self.nodes: list[Message] = graph.get("node", [])

    @functools.cached_property
    def _definitions(self) -> dict[str, Message]:
        """An initializer that is also an input can be overridden, so the input counts."""
        given = (*self.graph.get("initializer", ()), *self.graph.get("input", ()))
        made = {name: node for node in self.nodes for name in node.get("output", ())}
        return {found.get("name", ""): found for found in given} | made

    def definition(self, name: str) -> Message | None:
        """The node, the input or the tensor that gives a value. None for an input of a function."""
        found = self._definitions.get(name) if name else None
        if found is None:
            return self._outer.definition(name) if self._outer else None
        return _tensor_of_constant(found) if found.get("op_type") == "Constant" else found


class Value(NamedTuple):
    name: str  # empty for an absent input
    scope: GraphScope

    @property
    def definition(self) -> Message:
        return self.scope.definition(self.name) or {}


class Outline:
    """It is empty unless the model ``is_binary``: in ONNX's binary format.

    ``nodes`` has those of the graph, of the functions and of all their subgraphs, by domain and ``op_type``. A function
    in ``served`` is left out, since a kernel takes its place.
    """

    def __init__(self, source: Source, served: Iterable[tuple[str, str]] = ()) -> None:
        model: Message = {}
        self.is_binary = False
        if not source.is_in_runtime_format():
            with contextlib.suppress(ValueError), source.content() as content:
                model, self.is_binary = _bridge.read_message(content, _MODEL), True
        self.opsets = {found.get("domain", ""): found.get("version", 0) for found in model.get("opset_import", ())}
        named = [((domain_of(found), found.get("name", "")), found) for found in model.get("functions", ())]
        functions = dict(named)
        self.functions = functions.keys() - served
        self._bodies = {name: GraphScope(functions[name]) for name in self.functions}
        overloads = [found for name, found in named if name in self.functions and found is not functions[name]]
        self.scopes = [GraphScope(model.get("graph", {})), *self._bodies.values(), *map(GraphScope, overloads)]
        self.nodes: dict[tuple[str, str], list[tuple[Message, GraphScope]]] = {}
        self.attributes: list[Message] = []
        for scope in self.scopes:  # which grows
            self.attributes += scope.graph.get("attribute_proto", ())
            for node in scope.nodes:
                self.nodes.setdefault((domain_of(node), node.get("op_type", "")), []).append((node, scope))
                for attribute in node.get("attribute", ()):
                    self.attributes.append(attribute)
                    if "graphs" in attribute:
                        self.scopes += [GraphScope(graph, scope) for graph in attribute["graphs"]]
        self._scope_of = {id(scope.graph): scope for scope in self.scopes}

    def sources_of(self, value: Value) -> list[Value]:
        """The values that it may be, if it only passes into or out of a function, or out of an If."""
        node, root = value.definition, value.scope.root
        if not node and value.name in (parameters := root.graph.get("parameters", ())):
            calls = self.nodes.get((domain_of(root.graph), root.graph.get("name", "")), ())
            return [Value(input_of(call, parameters.index(value.name)), scope) for call, scope in calls]
        name = domain_of(node), node.get("op_type", "")
        if name in self._bodies:
            results = [(self._bodies[name], self._bodies[name].graph.get("results", []))]
        elif name == ("", "If"):
            branches = (graph for found in node.get("attribute", ()) for graph in found.get("graphs", ()))
            results = [(self._scope_of[id(g)], [x.get("name", "") for x in g.get("output", ())]) for g in branches]
        else:
            return []
        position = node["output"].index(value.name)
        return [Value(names[position], scope) for scope, names in results if position < len(names)]

    @property
    def inputs(self) -> list[Message]:
        """Those of the main graph."""
        return self.scopes[0].graph.get("input", [])

    def given_values(self) -> Iterator[Message]:
        """All the inputs and tensors."""
        for scope in self.scopes:
            yield from scope.graph.get("input", ())
            yield from scope.graph.get("initializer", ())
            yield from (sparse.get("values", {}) for sparse in scope.graph.get("sparse_initializer", ()))
        yield from (attribute["t"] for attribute in self.attributes if "t" in attribute)

    def data_files(self) -> set[str]:
        """The locations of its external data."""
        sparse = [found for scope in self.scopes for found in scope.graph.get("sparse_initializer", ())]
        tensors = list(self.given_values())
        for attribute in self.attributes:
            sparse += attribute.get("sparse_tensors", ())
            tensors += attribute.get("tensors", ())
        tensors += [part for found in sparse for part in found.values()]
        entries = (entry for found in tensors for entry in found.get("external_data", ()))
        return {entry.get("value", "") for entry in entries if entry.get("key") == "location"}


def domain_of(message: Message) -> str:
    return canonical_domain(message.get("domain", ""))


def attribute_of(node: Message, name: str) -> Message:
    for attribute in node.get("attribute", ()):
        if attribute.get("name") == name:
            return attribute
    return {}


def input_of(node: Message, position: int) -> str:
    names = node.get("input", ())
    return names[position] if position < len(names) else ""


def inputs_of(node: Message, scope: GraphScope) -> list[Value]:
    return [Value(name, scope) for name in node.get("input", ())]


def _tensor_of_constant(node: Message) -> Message:
    """The node itself if its value has a rare form."""
    for attribute in node.get("attribute", ()):
        if "t" in attribute:
            return attribute["t"]
        if "ints" in attribute:
            return {"data_type": _INT64, "dims": [len(attribute["ints"])], "int64_data": attribute["ints"]}
        if "f" in attribute:
            return {"data_type": _FLOAT32, "float_data": np.float32(attribute["f"]).tobytes()}
        if "i" in attribute:
            return {"data_type": _INT64, "int64_data": [attribute["i"]]}
    return node


def _tensor_type(definition: Message) -> Message:
    return definition.get("type", {}).get("tensor_type", {})


def code_in(definition: Message) -> int | None:
    """The element type of an input or a tensor."""
    return definition.get("data_type") or _tensor_type(definition).get("elem_type")


def dims_in(definition: Message) -> Dims | None:
    """The shape of an input or a tensor."""
    if "data_type" in definition:
        return definition.get("dims", ())
    return [*map(_dimension, declared_dims(definition))] if "shape" in _tensor_type(definition) else None


def declared_dims(declaration: Message) -> list[Message]:
    return _tensor_type(declaration).get("shape", {}).get("dim", [])


def _dimension(dim: Message) -> int | str | None:
    size = dim.get("dim_value", -1)
    return size if size >= 0 else dim.get("dim_param") or None


def array_in(definition: Message) -> NDArray[Any] | None:
    """The elements of a small tensor of int64 or float32."""
    dtype = _DTYPES.get(definition.get("data_type", 0))
    data = definition.get("raw_data") or definition.get("float_data")
    if dtype is None or (data and len(data) % dtype.itemsize):
        return None
    array = np.frombuffer(data, dtype) if data else np.array(definition.get("int64_data", []))
    return array if array.size == math.prod(definition.get("dims", ())) else None  # the reader cuts long lists short
