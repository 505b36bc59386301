"""A model opened for examining or rewriting."""

import contextlib
import gc
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
import onnx.inliner
import onnx_ir as ir

from ort_lite import LoadError
from ort_lite._files import replacing
from ort_lite.graphs import _inference, _reading, _runtime
from ort_lite.graphs._values import INFERRED, Catalog, nodes_of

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
    """Local functions are inlined, as the runtime would, but for those that stand in for our operators."""

    def __init__(self, source: _reading.ModelLike, folder: str | None = None) -> None:
        self.catalog = Catalog()
        proto, own_folder = _reading.read(source)
        self._folder = Path(folder or own_folder).absolute()
        proto = self._normalized(proto)
        self._map_types = _take_map_types(proto.graph)
        try:
            self.model = ir.serde.deserialize_model(proto)
            if not _is_sorted(self.model.graph, set()):
                self.model.graph.sort()
                proto = ir.serde.serialize_model(self.model)
        except (ValueError, RuntimeError) as error:
            raise LoadError(f"the model is not valid: {str(error.__cause__ or error)[:300]}") from error
        ir.external_data.set_base_dir(self.model.graph, self._folder)
        self.opset = self.model.opset_imports.get("", 0)
        self.prober = _runtime.Prober(self.model.opset_imports)
        _inference.annotate(self.model, proto, self.catalog, self.prober)
        self._names: set[str | None] | None = None

    def _normalized(self, proto: onnx.ModelProto) -> onnx.ModelProto:
        kept = [
            (found.domain, found.name)
            for found in proto.functions
            if (found.domain, found.name) in self.catalog.by_name
        ]
        if len(kept) < len(proto.functions):
            imported = {found.domain: found.version for found in proto.opset_import}
            for function in proto.functions:
                for found in function.opset_import:
                    if found.domain not in imported:
                        proto.opset_import.append(found)
                    found.version = imported.setdefault(found.domain, found.version)  # the runtime does the same
            proto = onnx.inliner.inline_selected_functions(proto, kept, exclude=True)
        for found in proto.opset_import:
            found.domain = "" if found.domain == "ai.onnx" else found.domain
        for graph in _reading.graphs_of(proto.graph):
            _reading.settle_tensors(graph, self._folder)
        if proto.ir_version < 4:  # initializers had to be inputs then, and yet were constant
            constants = {tensor.name for tensor in proto.graph.initializer}
            inputs = [declared for declared in proto.graph.input if declared.name not in constants]
            proto.graph.ClearField("input")
            proto.graph.input.extend(inputs)
            proto.ir_version = 4
        return proto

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
            new.name, new.type, new.shape = (
                old.name,
                old.type or new.type,
                new.shape if old.shape is None else old.shape,
            )
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        feeding = {value for node in old_nodes for value in node.inputs if value is not None}
        constants = [node for node in new_nodes if _is_inner_constant(node, results)]
        for node in constants:
            initializer = ir.Value(name=node.outputs[0].name, const_value=node.attributes["value"].value)
            node.outputs[0].replace_all_uses_with(initializer)
            graph.register_initializer(initializer)
        graph.insert_after(anchor, [node for node in new_nodes if node not in constants])
        graph.remove(old_nodes, safe=True)
        for value in feeding:
            _remove_if_unused_constant(value)

    def to_proto(self) -> onnx.ModelProto:
        """External data stays where it is, relative to the source's folder."""
        with without_collection():
            proto = ir.serde.serialize_model(self.model)
        for declared in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
            if declared.name in self._map_types:
                declared.type.ParseFromString(self._map_types[declared.name])
        return proto

    def _external_bytes(self) -> int:
        tensors = (value.const_value for graph in self.model.graphs() for value in graph.initializers.values())
        return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, ir.ExternalTensor))

    def whole_proto(self) -> onnx.ModelProto:
        if self._external_bytes() > _LARGEST_PROTO:
            raise ValueError("the model is over 2 GB, which a ModelProto cannot hold; use .save(path)")
        proto = self.to_proto()
        onnx.load_external_data_for_model(proto, str(self._folder))
        return proto

    def save(self, path: str | os.PathLike[str]) -> None:
        with replacing(path) as partial:
            weights = [
                (value, value.const_value) for graph in self.model.graphs() for value in graph.initializers.values()
            ]
            try:
                if self._external_bytes():
                    ir.external_data.unload_from_model(
                        self.model, partial.parent, f"{partial.name}.data", size_threshold_bytes=1 << 14
                    )
                partial.write_bytes(self.to_proto().SerializeToString())
            finally:
                for value, tensor in weights:
                    value.const_value = tensor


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
