"""Runs a model so that every tensor of its main graph is kept, with its regions compiled or as standard nodes."""

from collections.abc import Callable
from typing import Any

import onnx
import onnxruntime
from numpy.typing import NDArray

from ort_lite import InferenceSession
from ort_lite._base.domains import REGION_DOMAIN
from ort_lite._base.opsets import FIRST_IR_WITH_FUNCTIONS
from ort_lite._base.source import Source, graphs_in
from ort_lite._cli import inputs
from ort_lite._host.options import new_options
from ort_lite.graphs._fusion.function_format import function_of
from ort_lite.graphs._model import reader

_INLINED_DOMAIN = "ort_lite.inlined."  # no session compiles a function there
_SHADOW = " (from the standard nodes)"  # ends the name of a shadow's output


class Probe:
    """A copy of a model to change, and then to run once."""

    def __init__(self, path: str) -> None:
        self._source, self._model = Source.of(path), reader.read(path).proto
        self._functions = {(function.domain, function.name): function for function in self._model.functions}
        # In the order of the nodes.
        self.makers = {name: node for node in self._model.graph.node for name in node.output if name}
        self.shadows: dict[str, str] = {}  # for each output of a region, its shadow's

    def inline_regions(self) -> None:
        for node in [node for graph in graphs_in(self._model) for node in graph.node if self._body_of(node)]:
            self._leave_to_the_runtime(node)

    def add_shadows(self) -> None:
        """Each region of the main graph gets a shadow of standard nodes, on the same inputs."""
        for node in [node for node in self._model.graph.node if self._body_of(node)]:
            self.shadows |= {name: name + _SHADOW for name in node.output if name}
            outputs = [self.shadows.get(name, "") for name in node.output]
            shadow = self._model.graph.node.add()
            shadow.CopyFrom(node)
            shadow.name, shadow.output[:] = "", outputs
            self._leave_to_the_runtime(shadow)

    def run(self, open_session: Callable[..., InferenceSession], feeds: Any) -> dict[str, NDArray[Any]]:
        """It leaves out sequences, and tensors of a type that numpy lacks."""
        names, graph = [*self.makers, *self.shadows.values()], self._model.graph
        declared = {output.name for output in graph.output}
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in declared)
        source = self._source.replaced_by(self._model)
        settings = new_options(source.folder)
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = open_session(source.data, settings)
        readable = {output.name for output in session.get_outputs() if inputs.is_numpy_tensor(output)}
        names = [name for name in names if name in readable]
        return dict(zip(names, session.run(names, feeds), strict=True)) if names else {}

    def _body_of(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        """A region's: from its node in a model that a session saved, and otherwise from the model's functions."""
        if not node.domain.startswith(REGION_DOMAIN):
            return None
        return function_of(node) or self._functions.get((node.domain, node.op_type))

    def _leave_to_the_runtime(self, node: onnx.NodeProto) -> None:
        body, domain = self._body_of(node), _INLINED_DOMAIN + node.domain.removeprefix(REGION_DOMAIN)
        assert body is not None
        if (domain, node.op_type) not in self._functions:
            copy = self._functions[domain, node.op_type] = self._model.functions.add()
            copy.CopyFrom(body)
            copy.domain = domain
            self._model.opset_import.append(onnx.helper.make_opsetid(domain, 1))
            self._model.ir_version = max(self._model.ir_version, FIRST_IR_WITH_FUNCTIONS)
        node.domain = domain
        del node.attribute[:]
