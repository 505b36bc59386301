"""Makes a whole model's nodes ready to join another graph: at that graph's opset, and in terms of its sizes."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import onnx
import onnx_ir as ir

from ort_lite import TensorSpec
from ort_lite._base.element_types import name_of
from ort_lite.graphs._definitions import versions
from ort_lite.graphs._definitions.calls import Call, Unrepairable, Values, Writer
from ort_lite.graphs._definitions.upgrades import next_upgrade
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.external import LARGEST_PROTO
from ort_lite.graphs._model.names import Names
from ort_lite.graphs._model.reader import ModelLike
from ort_lite.graphs._model.values import (
    FOR_FUNCTION,
    INFERRED,
    declare,
    declared_type,
    has_subgraph,
    label_of,
    nodes_of,
    set_type,
    spec_from,
    type_of,
)


class CalledModel:
    """Its functions are inlined, and its initializers count as constants."""

    def __init__(self, model: ModelLike) -> None:
        self._document = Document(model)
        self._graph = self._document.model.graph
        self.inputs = {value.name or "": value for value in self._graph.inputs if not value.is_initializer()}
        self._graph.inputs[:] = list(self.inputs.values())
        if not self._graph.outputs:
            raise ValueError("it has no output")

    def declared(self, name: str) -> TensorSpec | None:
        """None for an input that is no tensor."""
        return spec_from(declared_type(self.inputs[name]))

    def specialize(self, specs: Sequence[TensorSpec | None]) -> None:
        """Its own names for sizes must go, since the other graph may mean other sizes by them."""
        for graph in self._document.model.graphs():
            for value in (value for value in graph.inputs if value.shape is not None):
                value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape or ()])
        for value, spec in zip(self.inputs.values(), specs, strict=True):
            set_type(declare(value, spec) if spec else value, None)
        self._document.infer_again()

    def move_to(self, opsets: Mapping[str, int]) -> dict[str, int]:
        """Returns the version of each domain that it then uses. One that ``opsets`` lacks keeps its own."""
        document, used = self._document, {}
        for node in nodes_of(document.model):
            own = document.model.opset_imports.get(node.domain, 1)
            used[node.domain] = wanted = opsets.get(node.domain, own)
            try:
                if own != wanted and node not in document.catalog:
                    self._move(node, own, wanted)
            except (Unrepairable, TypeError, ValueError) as reason:
                remedy = "" if node.domain else f"; try Graph(opset={own}), or graphs.repair the model first"
                where = f"from opset {own} to {wanted}{node.domain and ' of ' + node.domain}"
                raise ValueError(f"its node {label_of(node)!r} cannot move {where}: {reason}{remedy}") from None
        if document.opset != opsets[""]:
            document.set_opset("", opsets[""])
            document.infer_again()
        return used

    def _move(self, node: ir.Node, own: int, wanted: int) -> None:
        if node.domain:
            schemas = [runtime.standard_schema(node.domain, node.op_type, {node.domain: at}) for at in (own, wanted)]
            if not all(schemas) or schemas[0].since_version != schemas[1].since_version:
                raise Unrepairable(f"{node.op_type} may differ between them")
            return
        call = Call.of(node, own)
        if not next_upgrade(call, wanted):
            if versions.changes_between(node.op_type, own, wanted) or own > onnx.defs.onnx_opset_version():
                for name in node.attributes.keys() - _restamped(call, wanted).attributes.keys():
                    del node.attributes[name]
        elif has_subgraph(node):
            raise Unrepairable(f"{node.op_type} has no equal there")
        else:
            writer = _Upgrader(wanted)
            results = writer.write(call)
            results = [x if x.producer() in writer.nodes else writer.call("Identity", wanted, x) for x in results]
            pairs = [(old, new) for old, new in zip(node.outputs, results, strict=False) if old.name]
            self._document.replace([node], writer.nodes, *zip(*pairs, strict=True))

    def take_nodes(self, inputs: Sequence[ir.Value], stem: str, node_stem: str) -> tuple[list[ir.Node], Values]:
        """Its nodes, which now read ``inputs``, and its outputs. Their names begin with the stems."""
        graph, outputs = self._graph, list(self._graph.outputs)
        self._bring_in_data()
        for node in nodes_of(self._document.model):
            for value in node.outputs:
                _declare_what_is_proved(value)
        self._rename(stem, node_stem)
        nodes, replacements = list(graph), dict(zip(self.inputs.values(), inputs, strict=True))
        constants = {value: _constant_node(value) for value in graph.initializers.values()}
        replacements |= {value: node.outputs[0] for value, node in constants.items()}
        graph.outputs.clear()
        for old, new in replacements.items():
            old.replace_all_uses_with(new)
        graph.remove(nodes)
        return [*constants.values(), *nodes], [replacements.get(value, value) for value in outputs]

    def _bring_in_data(self) -> None:
        values = (value for graph in self._document.model.graphs() for value in graph.initializers.values())
        outside = [value for value in values if isinstance(value.const_value, ir.ExternalTensor)]
        tensors = [ir.serde.serialize_tensor(value.const_value) for value in outside if value.const_value]
        if self._document.external.size(tensors) > LARGEST_PROTO:
            raise ValueError("it is over 2 GB, which the ModelProto of a graph cannot hold")
        for value, tensor in zip(outside, tensors, strict=True):
            self._document.external.bring_in(tensor)
            value.const_value = ir.serde.deserialize_tensor(tensor)

    def _rename(self, stem: str, node_stem: str) -> None:
        nodes = list(nodes_of(self._document.model))
        value_names, node_names = Names(value.name for value in self._values()), Names([])
        for value in [value for value in self._values() if value.name]:
            value.name = value_names.fresh(f"{stem}/{value.name}")
        for node in nodes:
            node.name, node.overload = node_names.fresh(f"{node_stem}/{node.name or node.op_type}"), ""
            for added in [word for word in node.attributes if word.startswith(FOR_FUNCTION)]:
                del node.attributes[added]  # the graph writes its own functions

    def _values(self) -> Iterator[ir.Value]:
        for graph in self._document.model.graphs():
            yield from dict.fromkeys([*graph.inputs, *graph.initializers.values()])
            yield from (value for node in graph for value in node.outputs)


def _restamped(call: Call, opset: int) -> Call:
    return call if call.op_type == "Constant" and call.opset < opset else versions.restamped(call, opset)


class _Upgrader(Writer):
    def write(self, call: Call) -> Values:
        upgrade = next_upgrade(call, self.opset)
        return upgrade(self, call) if upgrade else self.add(_restamped(call, self.opset))


def _declare_what_is_proved(value: ir.Value) -> None:
    """A declared size may be stale. Only an output's declared rank is kept, where inference finds none."""
    found = type_of(value)
    rank = len(value.shape) if value.is_graph_output() and value.shape is not None else None
    proved = spec_from(value.meta.get(INFERRED))
    set_type(value, None)
    if found is not None:
        with contextlib.suppress(ir.serde.SerdeError):  # onnx_ir has no map type, and the runtime infers those
            value.type = ir.serde.deserialize_type_proto_for_type(found)
    value.shape = None
    if proved and proved.dims is not None:
        value.shape = ir.Shape(proved.dims)
    elif spec_from(found) and rank is not None:
        value.shape = ir.Shape([None] * rank)


def _constant_node(initializer: ir.Value) -> ir.Node:
    tensor = initializer.const_value
    assert tensor is not None
    node = ir.Node("", "Constant", [], [ir.AttrTensor("value", tensor)], name=f"{initializer.name}/Constant")
    (output,) = node.outputs
    output.name, output.type, output.shape = (
        initializer.name,
        ir.TensorType(tensor.dtype),
        ir.Shape(tensor.shape.numpy()),
    )
    return node


def check_input(name: str, given: TensorSpec | None, declared: TensorSpec | None) -> None:
    """What the runtime would check of a feed, as far as it is known now."""
    if given is None or declared is None:
        return
    if given.dtype != declared.dtype:
        raise TypeError(f"its input {name!r} must be {name_of(declared.dtype)}, not {name_of(given.dtype)}")
    if given.dims is not None and declared.dims is not None and not agree(given.dims, declared.dims):
        raise ValueError(f"its input {name!r} must have the shape {list(declared.dims)}, not {list(given.dims)}")


def agree(first: Sequence[object], second: Sequence[object]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int))
