"""A model opened for examining or rewriting."""

import contextlib
import functools
import gc
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from ort_lite import LoadError
from ort_lite._base.domains import REGION_DOMAIN
from ort_lite._base.element_types import DType, name_of
from ort_lite._base.source import Source, graphs_in
from ort_lite.graphs._model import normalization, reader, runtime, shapes
from ort_lite.graphs._model.catalog import Catalog
from ort_lite.graphs._model.external import ExternalData
from ort_lite.graphs._model.inliner import inline_functions
from ort_lite.graphs._model.names import Names
from ort_lite.graphs._model.normalization import remove_repeated_nodes
from ort_lite.graphs._model.values import (
    INFERRED,
    nodes_of,
    set_element_type,
    set_type,
    standard,
    subgraphs_of,
    type_of,
)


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
    """Local functions are inlined, as the runtime would, but for those that a kernel takes over.

    Args:
        folder: Where the external data lies. By default beside the file, or for bytes in the current folder.
        leave_external_data: Neither check nor read it, since a session's options may supply it.
        also_inline: The domains and names of functions to inline although a kernel has them.
    """

    def __init__(
        self,
        source: reader.ModelLike,
        folder: str | None = None,
        *,
        leave_external_data: bool = False,
        also_inline: Collection[tuple[str, str]] = (),
    ) -> None:
        proto, self.was_text = reader.read(source)  # the runtime cannot read text
        file = None if isinstance(source, onnx.ModelProto | bytes) else Path(source)
        home = folder or (file.parent if file else "")
        self.has_imports = bool(proto.opset_import)
        self.catalog = Catalog()
        self._origin = Source(str(file) if file else b"", str(Path(home).absolute()))
        self.external = ExternalData(Path(home).absolute(), file, leave_external_data)
        opsets = normalization.unify_domains(proto)
        self.repeated_values = remove_repeated_nodes(proto)
        normalization.separate_constants_from_inputs(proto)
        normalization.trust_inputs(proto)
        normalization.settle_tensors(proto, self.external)

        def is_inlined(function: onnx.FunctionProto) -> bool:
            name = function.domain, function.name
            return name in also_inline or not (name in self.catalog.by_name or runtime.has_schema(*name, opsets))

        nodes = (node for graph in graphs_in(proto) for node in graph.node)
        # The name and the doc string of each region's node, which inlining removes.
        self.region_notes = [(node.name, node.doc_string) for node in nodes if node.domain.startswith(REGION_DOMAIN)]
        inline_functions(proto, is_inlined)
        self._map_types = normalization.take_map_types(proto.graph)
        try:
            self.model = ir.serde.deserialize_model(proto)
            if not _is_sorted(self.model.graph, set()):
                self.model.graph.sort()
        except (ValueError, RuntimeError) as error:
            raise LoadError(f"the model is not valid: {str(error.__cause__ or error)[:300]}") from error
        self.opset = self.model.opset_imports.get("", 0)
        self.prober = runtime.Prober(self.model.opset_imports)
        shapes.annotate(self.model, self.catalog, self.prober)
        self._replaced: list[ir.Node] = []
        self._output_positions: dict[ir.Value, list[int]] = {}

    @classmethod
    def of_session(cls, source: Source, also_inline: Collection[tuple[str, str]] = ()) -> "Document":
        """For a model that a session is opening. ``to_source`` gives it back."""
        document = cls(source.data, source.folder, leave_external_data=True, also_inline=also_inline)
        document._origin = source
        return document

    def infer_again(self) -> None:
        """After a change that gives values other types."""
        self.remove_replaced()
        for node in nodes_of(self.model):
            for value in node.outputs:
                set_type(value, None)
        shapes.annotate(self.model, self.catalog, self.prober)

    def set_opset(self, domain: str, version: int) -> None:
        self.model.opset_imports[domain] = version
        self.opset = self.model.opset_imports.get("", 0)
        self.prober = runtime.Prober(self.model.opset_imports)

    def cast_of(self, value: ir.Value, dtype: DType) -> ir.Node:
        """A new node, which is in no graph yet."""
        name = self.names.fresh(f"{value.name}_{name_of(dtype)}")
        node = ir.Node(
            "",
            "Cast",
            [value],
            [ir.AttrInt64("to", ir.DataType.from_numpy(dtype))],
            name=self.names.fresh(f"{name}/Cast"),
        )
        node.outputs[0].name, node.outputs[0].dtype = name, ir.DataType.from_numpy(dtype)
        set_type(node.outputs[0], type_of(value))
        set_element_type(node.outputs[0], dtype)
        return node

    def count_subnormals(self, weight: ir.Value) -> int:
        """0 for a damaged tensor, which is reported where it is used."""
        with contextlib.suppress(TypeError, ValueError):
            tensor = ir.convenience.get_const_tensor(weight)
            if tensor is not None and tensor.dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
                self.external.bring_in(proto := ir.serde.serialize_tensor(tensor))
                array = onnx.numpy_helper.to_array(proto)
                return int(np.count_nonzero(array[abs(array) < np.finfo(array.dtype).tiny]))
        return 0

    def custom_nodes(self) -> list[ir.Node]:
        return [node for node in nodes_of(self.model) if node in self.catalog]

    @functools.cached_property
    def names(self) -> Names:
        nodes = list(nodes_of(self.model))
        given = (value for graph in self.model.graphs() for value in (*graph.inputs, *graph.initializers.values()))
        values = (*given, *(value for node in nodes for value in node.outputs))
        return Names([*(value.name for value in values), *(node.name for node in nodes)])

    def replace(
        self,
        old_nodes: Sequence[ir.Node],
        new_nodes: Sequence[ir.Node],
        old_values: Sequence[ir.Value],
        new_values: Sequence[ir.Value],
    ) -> None:
        """The new nodes take the first old one's place, and the new values take the old ones' names.

        The old nodes stay until ``remove_replaced``, since each removal takes time for every output of the graph.
        """
        anchor, graph = old_nodes[0], old_nodes[0].graph
        assert graph is not None
        stem = anchor.name or old_values[0].name
        results = set(new_values)
        for position, node in enumerate(new_nodes):
            node.name = anchor.name if node is new_nodes[-1] else self.names.fresh(f"{stem}/{node.op_type}_{position}")
            self.model.opset_imports.setdefault(node.domain, 1)
            for value in node.outputs:
                value.name = None if value in results else self.names.fresh(f"{stem}/{position}_{value.index()}")
        new_nodes[-1].metadata_props.update(anchor.metadata_props)
        for old, new in zip(old_values, new_values, strict=True):
            self.take_over(old, new)
        constants = dict.fromkeys(node for node in new_nodes if _is_inner_constant(node, results))
        for node in constants:
            tensor = node.attributes["value"].as_tensor()
            initializer = ir.val(node.outputs[0].name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
            node.outputs[0].replace_all_uses_with(initializer)
            graph.register_initializer(initializer)
        graph.insert_after(anchor, [node for node in new_nodes if node not in constants])
        self._replaced += old_nodes

    def take_over(self, old: ir.Value, new: ir.Value) -> None:
        """``new`` gets the old value's name, type and notes, and its place wherever it is read."""
        new.name, new.type, new.doc_string = old.name, old.type or new.type, old.doc_string
        new.metadata_props.update(old.metadata_props)
        if INFERRED in old.meta:
            new.meta[INFERRED] = old.meta[INFERRED]
        if old.is_graph_output():
            assert old.graph is not None
            if old.shape is not None:  # another declared shape may be stale
                new.shape = old.shape
            self.replace_output(old.graph, old, new)
        old.replace_all_uses_with(new)

    def remove_replaced(self) -> None:
        self.remove(self._replaced)
        self._replaced = []

    def remove(self, nodes: Collection[ir.Node]) -> None:
        """Also removes the constants that only these nodes used.

        onnx_ir's ``RemoveUnusedNodesPass`` would also drop the model's own unused nodes, which the runtime runs.
        """
        inputs = {value for node in nodes for value in node.inputs if value is not None}
        _remove(nodes)
        unused = [value for value in inputs if not (value.uses() or value.is_graph_output() or value.is_graph_input())]
        for value in unused:
            if value.graph is not None and value.is_initializer():
                del value.graph.initializers[value.name or ""]
        _remove([node for value in unused if (node := value.producer()) and standard(node, "Constant")])

    def replace_output(self, graph: ir.Graph, old: ir.Value, new: ir.Value) -> None:
        if old not in self._output_positions:
            positions: dict[ir.Value, list[int]] = {}
            for position, value in enumerate(graph.outputs):
                positions.setdefault(value, []).append(position)
            self._output_positions |= positions
        self._output_positions[new] = self._output_positions.pop(old)
        for position in self._output_positions[new]:
            graph.outputs[position] = new

    def to_source(self) -> Source:
        """As a session takes it. Large external data stays where it is."""
        return self._origin.replaced_by(self.to_proto()[0])

    def to_proto(self) -> tuple[onnx.ModelProto, list[onnx.TensorProto]]:
        """The model, and those of its tensors that are still in the source's external data."""
        with without_collection():
            self.remove_replaced()
            proto = ir.serde.serialize_model(self.model)
        normalization.restore_map_types(proto.graph, self._map_types)
        tensors = (tensor for graph in graphs_in(proto) for tensor in getattr(graph, "initializer", ()))
        return proto, [tensor for tensor in tensors if tensor.data_location == tensor.EXTERNAL]


def _is_sorted(graph: ir.Graph, seen: set[ir.Node | None]) -> bool:
    seen.add(None)
    for node in graph:
        if any(value is not None and value.producer() not in seen for value in node.inputs):
            return False
        if not all(_is_sorted(subgraph, seen) for subgraph in subgraphs_of(node)):
            return False
        seen.add(node)
    return True


def _is_inner_constant(node: ir.Node, results: set[ir.Value]) -> bool:
    return node.op_type == "Constant" and "value" in node.attributes and node.outputs[0] not in results


def _remove(nodes: Collection[ir.Node]) -> None:
    by_graph: dict[ir.Graph, list[ir.Node]] = {}
    for node in nodes:
        if node.graph is not None:
            by_graph.setdefault(node.graph, []).append(node)
            for position in range(len(node.inputs)):  # first, since it may read from a node of another graph
                node.replace_input_with(position, None)
    for graph, members in by_graph.items():
        graph.remove(members, safe=True)
