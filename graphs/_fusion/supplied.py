"""Initializers that a session's options supply. The runtime applies both kinds by name, whenever it opens a model.

``add_initializer`` shares a value, which replaces the model's after the optimizer has run. So no kernel may hold the
model's. ``add_external_initializers`` injects one before it runs. So the optimized graph has that value already,
perhaps transposed or merged into another, and must not get it again.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import onnx
from onnx import helper

from ort_lite._base.source import graphs_in
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.names import Names

Among = Callable[[Iterable[str]], frozenset[str]]  # gives those of some names that the options have


@dataclass(frozen=True)
class Supplied:
    injected: Sequence[onnx.TensorProto] = ()  # each has only a name, a type and a shape
    shared_among: Among = lambda names: frozenset()

    @staticmethod
    def to(model: onnx.ModelProto, injected_among: Among, shared_among: Among) -> "Supplied":
        names = injected_among(tensor.name for tensor in model.graph.initializer)
        return Supplied([_placeholder(found) for found in model.graph.initializer if found.name in names], shared_among)

    def shared_in(self, model: onnx.ModelProto) -> frozenset[str]:
        graphs = graphs_in(model)
        return self.shared_among(tensor.name for graph in graphs for tensor in getattr(graph, "initializer", ()))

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


def faulty_model(domain: str, op_type: str, imports: Iterable[onnx.OperatorSetIdProto]) -> bytes:
    """The runtime objects to its one node in words from the node's schema.

    No operator takes the input's type, so it does so before inference, which some runtimes abort for want of an output.
    """
    nested = helper.make_sequence_type_proto(helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, []))
    x = helper.make_value_info("x", helper.make_sequence_type_proto(nested))
    graph = helper.make_graph([helper.make_node(op_type, ["x"], [], domain=domain)], "trial", [x], [])
    return helper.make_model(graph, opset_imports=list(imports), ir_version=8).SerializeToString()
