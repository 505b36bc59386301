"""A model opened for examining or rewriting."""

import contextlib
import gc
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from ort_lite import LoadError
from ort_lite._base.files import replacing
from ort_lite._base.source import graphs_in
from ort_lite.graphs._model import inference, reading, runtime
from ort_lite.graphs._model.catalog import Catalog
from ort_lite.graphs._model.inlining import inline_functions
from ort_lite.graphs._model.values import INFERRED, nodes_of

_LARGEST_PROTO = 2**31 - 2**20


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """The collector would scan a large graph over and over while it is built."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Document:
    """Local functions are inlined, as the runtime would, but for those that a kernel takes over."""

    def __init__(self, source: reading.ModelLike, folder: str | None = None) -> None:
        self.catalog = Catalog()
        proto, self._external = reading.read(source, folder)
        self._normalize(proto)
        inline_functions(proto, self._is_inlined)
        self._map_types = _take_map_types(proto.graph)
        try:
            self.model = ir.serde.deserialize_model(proto)
            if not _is_sorted(self.model.graph, set()):
                self.model.graph.sort()
                proto = ir.serde.serialize_model(self.model)
        except (ValueError, RuntimeError) as error:
            raise LoadError(f"the model is not valid: {str(error.__cause__ or error)[:300]}") from error
        self.opset = self.model.opset_imports.get("", 0)
        self.prober = runtime.Prober(self.model.opset_imports)
        inference.annotate(self.model, proto, self.catalog, self.prober)
        self._names: set[str | None] | None = None
        self._maybe_unused: set[ir.Value] = set()  # checked once at the end, since listing a value's uses is slow

    def _is_inlined(self, function: onnx.FunctionProto) -> bool:
        name = function.domain, function.name
        return name not in self.catalog.by_name and name not in runtime.known_operators()

    def _normalize(self, proto: onnx.ModelProto) -> None:
        imported: dict[str, int] = {}
        for found in (*proto.opset_import, *(found for function in proto.functions for found in function.opset_import)):
            found.domain = "" if found.domain == "ai.onnx" else found.domain
            found.version = imported.setdefault(found.domain, found.version)  # the runtime does the same
        for graph in graphs_in(proto):
            reading.settle_tensors(graph, self._external)
        if proto.ir_version < 4:  # initializers had to be inputs then, and yet were constant
            constants = {tensor.name for tensor in proto.graph.initializer}
            inputs = [declared for declared in proto.graph.input if declared.name not in constants]
            proto.graph.ClearField("input")
            proto.graph.input.extend(inputs)
            proto.ir_version = 4

    def unique_name(self, wanted: str) -> str:
        if self._names is None:
            self._names = {
                value.name for graph in self.model.graphs() for value in (*graph.inputs, *graph.initializers.values())
            }
            for node in nodes_of(self.model):
                self._names.update([node.name, *(value.name for value in node.outputs)])
        while wanted in self._names:
            wanted += "_"
        self._names.add(wanted)
        return wanted

    def replace(
        self,
        old_nodes: Sequence[ir.Node],
        new_nodes: Sequence[ir.Node],
        old_values: Sequence[ir.Value],
        new_values: Sequence[ir.Value],
    ) -> None:
        """The new nodes take the first old one's place, and the new values take the old ones' names."""
        anchor, graph = old_nodes[0], old_nodes[0].graph
        assert graph is not None
        stem = anchor.name or old_values[0].name
        results = set(new_values)
        for position, node in enumerate(new_nodes):
            node.name = anchor.name if node is new_nodes[-1] else self.unique_name(f"{stem}/{node.op_type}_{position}")
            self.model.opset_imports.setdefault(node.domain, 1)
            for value in node.outputs:
                value.name = None if value in results else self.unique_name(f"{stem}/{position}_{value.index()}")
        new_nodes[-1].metadata_props.update(anchor.metadata_props)
        for old, new in zip(old_values, new_values, strict=True):
            new.metadata_props.update(old.metadata_props)
            new.doc_string = old.doc_string
            if INFERRED in old.meta:
                new.meta[INFERRED] = old.meta[INFERRED]
            new.name, new.type = old.name, old.type or new.type
            if old.shape is not None and old.is_graph_output():  # another declared shape may be stale
                new.shape = old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        self._maybe_unused.update(value for node in old_nodes for value in node.inputs if value is not None)
        constants = [node for node in new_nodes if _is_inner_constant(node, results)]
        for node in constants:
            initializer = ir.Value(name=node.outputs[0].name, const_value=node.attributes["value"].value)
            node.outputs[0].replace_all_uses_with(initializer)
            graph.register_initializer(initializer)
        graph.insert_after(anchor, [node for node in new_nodes if node not in constants])
        graph.remove(old_nodes, safe=True)

    def _to_proto(self) -> tuple[onnx.ModelProto, list[onnx.TensorProto]]:
        """The model, and those of its tensors that are still in the source's external data."""
        with without_collection():
            while self._maybe_unused:
                _remove_if_unused_constant(self._maybe_unused.pop())
            proto = ir.serde.serialize_model(self.model)
        for declared in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
            if declared.name in self._map_types:
                declared.type.ParseFromString(self._map_types[declared.name])
        tensors = (tensor for graph in graphs_in(proto) for tensor in getattr(graph, "initializer", ()))
        return proto, [tensor for tensor in tensors if tensor.data_location == tensor.EXTERNAL]

    def light_proto(self) -> tuple[onnx.ModelProto, str | None]:
        """The model with its external data left on disk, and the folder of that data."""
        proto, outside = self._to_proto()
        return proto, self._external.resolve_links(outside)

    def whole_proto(self) -> onnx.ModelProto:
        proto, outside = self._to_proto()
        if self._external.size(outside) > _LARGEST_PROTO:
            raise ValueError("the model is over 2 GB, which a ModelProto cannot hold; use .save(path)")
        for tensor in outside:
            self._external.bring_in(tensor)
        return proto

    def save(self, path: str | os.PathLike[str]) -> None:
        self._external.refuse_to_overwrite(Path(path))
        proto, outside = self._to_proto()
        with replacing(path) as partial:
            if outside:
                self._external.copy_to(partial.with_name(f"{partial.name}.data"), outside)
            partial.write_bytes(proto.SerializeToString())


def _take_map_types(graph: onnx.GraphProto) -> dict[str, bytes]:
    """onnx_ir has no map type, and classifiers from scikit-learn end in one."""
    taken = {}
    for declared in (*graph.input, *graph.output, *graph.value_info):
        if declared.type.HasField("map_type") or declared.type.sequence_type.elem_type.HasField("map_type"):
            taken[declared.name] = declared.type.SerializeToString()
            declared.ClearField("type")
    return taken


def _is_sorted(graph: ir.Graph, seen: set[ir.Node | None]) -> bool:
    seen.add(None)
    for node in graph:
        if any(value is not None and value.producer() not in seen for value in node.inputs):
            return False
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH and not _is_sorted(attribute.as_graph(), seen):
                return False
        seen.add(node)
    return True


def _is_inner_constant(node: ir.Node, results: set[ir.Value]) -> bool:
    return node.op_type == "Constant" and "value" in node.attributes and node.outputs[0] not in results


def _remove_if_unused_constant(value: ir.Value) -> None:
    graph, producer = value.graph, value.producer()
    if graph is None or value.uses() or value.is_graph_output() or value.is_graph_input():
        return
    if value.is_initializer():
        del graph.initializers[value.name or ""]
    elif producer and producer.graph is graph and producer.op_type == "Constant":
        graph.remove(producer, safe=True)
