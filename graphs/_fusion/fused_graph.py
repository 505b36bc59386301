"""Fuses the graph that the runtime has optimized, for a session or a compiled folder."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper

from ort_lite._base.source import Source, graphs_in, tensors_in
from ort_lite._base.typical_sizes import TypicalSizes
from ort_lite._compiler.vectors.target import Target
from ort_lite._host import options
from ort_lite._host.regions import Fusion
from ort_lite.graphs._fusion import function_format, planner, replacement
from ort_lite.graphs._fusion.legality import classify_nodes
from ort_lite.graphs._fusion.region_code import compile_all
from ort_lite.graphs._fusion.stored_regions import initializers_in
from ort_lite.graphs._model.document import Document, without_collection
from ort_lite.graphs._model.names import Names
from ort_lite.graphs._model.values import SUPPLIED, label_of, spec_of

_PLACE_KEYS = ("location", "offset", "length")


@dataclass(frozen=True)
class Supplied:
    """Initializers that a session's options supply. The runtime applies both kinds by name, whenever it opens a model.

    ``add_initializer`` shares a value, which replaces the model's after the optimizer has run. So no kernel may hold
    the model's. ``add_external_initializers`` injects one before it runs. So the optimized graph has that value
    already, perhaps transposed or merged into another, and must not get it again.
    """

    given: onnxruntime.SessionOptions | None = None
    injected: Sequence[onnx.TensorProto] = ()  # each has only a name, a type and a shape

    @staticmethod
    def to(model: onnx.ModelProto, given: onnxruntime.SessionOptions) -> "Supplied":
        names = options.injected_among(given, (tensor.name for tensor in model.graph.initializer))
        return Supplied(given, [_placeholder(found) for found in model.graph.initializer if found.name in names])

    def shared_in(self, model: onnx.ModelProto) -> frozenset[str]:
        return options.shared_among(self.given, initializers_in(model))

    def rename_injected(self, document: Document, shared: frozenset[str]) -> None:
        """One whose name has another use keeps it, and so gets its value again."""
        for tensor in self.injected:
            value = document.model.graph.initializers.get(tensor.name)
            if value is not None and not (value.is_graph_input() or value.is_graph_output() or tensor.name in shared):
                value.name = document.names.fresh(f"{tensor.name}/optimized")

    def add_placeholders(self, graph: onnx.GraphProto, names: Names) -> None:
        """The runtime wants an external initializer for each injected value, and first drops those that no node reads.

        So they are read in a branch that is never taken.
        """
        if not self.injected:
            return
        injected = {tensor.name for tensor in self.injected}
        for position in reversed(range(len(graph.initializer))):
            if graph.initializer[position].name in injected:
                del graph.initializer[position]
        graph.initializer.extend(self.injected)
        never = helper.make_tensor(names.fresh("supplied/never"), onnx.TensorProto.BOOL, [], [False])
        graph.initializer.append(never)

        def branch(read: Iterable[str]) -> onnx.GraphProto:
            nodes = [helper.make_node("Size", [name], [names.fresh(f"{name}/size")]) for name in read]
            result = helper.make_tensor_value_info(nodes[0].output[0], onnx.TensorProto.INT64, [])
            return helper.make_graph(nodes, "supplied", [], [result])

        name = names.fresh("supplied/If")
        branches = {"then_branch": branch(sorted(injected)), "else_branch": branch([never.name])}
        graph.node.append(helper.make_node("If", [never.name], [name], name, **branches))


def _placeholder(tensor: onnx.TensorProto) -> onnx.TensorProto:
    made = onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
    made.data_location = made.EXTERNAL
    made.external_data.add(key="location", value="supplied")
    return made


def fuse(
    optimized: Source, target: Target, checked: bool, dims: TypicalSizes, supplied: Supplied
) -> tuple[bytes, Fusion]:
    """The fused model has the same external data."""
    proto = optimized.parse()
    _drop_packed_weights(proto)
    drop_unused_imports(proto)
    shared = supplied.shared_in(proto)
    with without_collection():
        document = Document(proto, optimized.folder)
        for graph in document.model.graphs():
            for name in shared.intersection(graph.initializers):
                graph.initializers[name].meta[SUPPLIED] = True
        supplied.rename_injected(document, shared)
        plan = planner.plan(document.model, classify_nodes(document, {}, dims), {})
        regions, failures = compile_all((region.code for region in plan.regions), target, checked)
        plan.keep(lambda region: failures.get(region.code))
        declined = tuple((label_of(node), reason) for node, reason in plan.declined.items())
        reports = plan.reports()
        calls = replacement.replace(document, plan)
        _declare_lost_shapes(document)
        if supplied.given and supplied.given.optimized_model_filepath:
            for region, call in zip(plan.regions, calls, strict=True):
                call.attributes.add(function_format.body_attribute(region.code.function, region.code.signature))
        proto = document.to_proto()[0]
        supplied.add_placeholders(proto.graph, document.names)
        model = proto.SerializeToString()
    return model, Fusion(tuple(regions.values()), dict(zip(map(label_of, calls), reports, strict=True)), declined)


def _declare_lost_shapes(document: Document) -> None:
    """The runtime's inference loses ranks, as after an operator with a scalar input. A kernel needs them at opening."""
    for value in (value for node in document.custom_nodes() for value in node.inputs):
        if value is None or value.shape is not None or value.producer() is None or value.is_graph_output():
            continue
        if (spec := spec_of(value)) and spec.dims is not None:
            value.type = value.type or ir.TensorType(ir.DataType.from_numpy(spec.dtype))
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in spec.dims])


def _drop_packed_weights(model: onnx.ModelProto) -> None:
    """The runtime may have saved those too, under keys that onnx warns of."""
    for tensor in tensors_in(model):
        for position in reversed(range(len(tensor.external_data))):
            if tensor.external_data[position].key not in _PLACE_KEYS:
                del tensor.external_data[position]


def drop_unused_imports(model: onnx.ModelProto) -> None:
    """The runtime lists every domain that this process has registered so far, which the model may not need."""
    used = {"", "ai.onnx", *(node.domain for graph in graphs_in(model) for node in graph.node)}
    versions = {found.domain: found.version for found in model.opset_import if found.domain in used}
    model.ClearField("opset_import")
    model.opset_import.extend(helper.make_opsetid(*pair) for pair in sorted(versions.items()))
