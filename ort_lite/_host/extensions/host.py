"""``host="extensions"``: the numpy bodies, run by onnxruntime-extensions."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import onnx
import onnxruntime

from ort_lite._base.dependencies import extensions_library
from ort_lite._base.errors import LoadError
from ort_lite._base.opsets import canonical_domain
from ort_lite._base.source import Source, graphs_under
from ort_lite._host import options
from ort_lite._host.bridge.host import BridgeHost
from ort_lite._host.extensions import bodies, strings
from ort_lite._host.host import BoundNode, HostedModel, Kernels

Served = set[tuple[str, str]]  # domains and names


class ExtensionsHost:
    def __init__(self, kernels: Kernels, disabled_optimizers: set[str]) -> None:
        if kernels not in ("auto", "numpy"):
            raise ValueError(f"host='extensions' runs numpy bodies only, so it cannot serve kernels={kernels!r}")
        self.gate = bodies.gate
        self.check_feeds: Callable[[Any], None] | None = None
        self._bridge = BridgeHost("numpy", disabled_optimizers)
        self._nodes: dict[str, BoundNode] = {}  # by the unique name of the node, as are the bodies
        self._bodies: dict[str, bodies.HostedBody] = {}

    def adapt(self, hosted: HostedModel) -> Source:
        if hosted.source.is_in_runtime_format():
            raise LoadError("host='extensions' must rewrite the model, which the .ort format does not allow")
        model = hosted.source.parse()
        served = hosted.registered_names
        _drop_served_functions(model, served)
        labels = _name_uniquely(_nodes_in([model.graph]), served)
        self._nodes = {}
        for node in self._bind(hosted, model):
            record = dataclasses.replace(node.record, name=labels[node.record.name])
            self._nodes[node.record.name] = dataclasses.replace(node, record=record)
        self._bodies = {name: bodies.HostedBody(node) for name, node in self._nodes.items()}
        if any(body.takes_strings for body in self._bodies.values()):
            strings.refuse_bad_constants(model)
            self.check_feeds = strings.refuse_bad_feeds
        _call_bodies(model, self._bodies)
        return hosted.source.replaced_by(model)

    def _bind(self, hosted: HostedModel, model: onnx.ModelProto) -> list[BoundNode]:
        """Open the model on the bridge, which checks its nodes and finds their types."""
        source = hosted.source.replaced_by(_without_external_weights(model))
        trial = options.trial_options(source.folder_to_name)
        trial.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._bridge.register(hosted, trial)
        options.register_libraries(trial, hosted.libraries)
        return self._bridge.load(lambda: onnxruntime.InferenceSession(source.data, trial, ["CPUExecutionProvider"]))

    def register(self, hosted: HostedModel, session_options: onnxruntime.SessionOptions, /) -> None:
        options.register_libraries(session_options, [*hosted.libraries, extensions_library()])

    def load(self, open_model: Callable[[], object]) -> list[BoundNode]:
        open_model()
        return list(self._nodes.values())

    def translate(self, error: Exception) -> None:
        bodies.reraise(error)


def _nodes_in(roots: Iterable[Any]) -> list[onnx.NodeProto]:
    return [node for graph in graphs_under(roots) for node in graph.node]


def _operator_of(node: onnx.NodeProto) -> tuple[str, str]:
    return canonical_domain(node.domain), node.op_type


def _drop_served_functions(model: onnx.ModelProto, served: Served) -> None:
    """An operator wins over a function of its name."""
    kept = [
        function for function in model.functions if (canonical_domain(function.domain), function.name) not in served
    ]
    called = set(map(_operator_of, _nodes_in([model.graph])))
    calls_one = any((canonical_domain(function.domain), function.name) in called for function in kept)
    if calls_one and served & set(map(_operator_of, _nodes_in(kept))):
        # Each call needs a body of its own. A remedy inlines the functions, and then this is tried again.
        raise LoadError("host='extensions' cannot serve an operator inside a function that cannot be inlined")
    model.ClearField("functions")
    model.functions.extend(kept)


def _name_uniquely(nodes: list[onnx.NodeProto], served: Served) -> dict[str, str]:
    """Subgraphs may share names. Returns, for the new name of each served node, the one that the user knows."""
    known_as = [node.name or next(iter(node.output), "") for node in nodes]
    uses, labels = collections.Counter(known_as), dict[str, str]()
    for node, label in zip(nodes, known_as, strict=True):
        if _operator_of(node) in served:
            node.name = label if label and uses[label] == 1 else f"{label} #{len(labels)}"
            labels[node.name] = label
    return labels


def _without_external_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that takes them as inputs, since the caller's options may be all that has them."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    inputs = {declared.name for declared in model.graph.input}
    for position, tensor in reversed(list(enumerate(model.graph.initializer))):
        if tensor.data_location == tensor.EXTERNAL:
            del copy.graph.initializer[position]
            if tensor.name not in inputs:
                copy.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    return copy


def _call_bodies(model: onnx.ModelProto, by_name: Mapping[str, bodies.HostedBody]) -> None:
    domains = set()
    for graph in reversed(list(graphs_under([model.graph]))):  # inner graphs first, since rewriting a graph copies them
        nodes: list[onnx.NodeProto] = []
        for node in graph.node:
            nodes += by_name[node.name].nodes_for(node) if node.name in by_name else [node]
        domains |= {canonical_domain(node.domain) for node in nodes}
        graph.ClearField("node")
        graph.node.extend(nodes)
    for domain in domains - {canonical_domain(found.domain) for found in model.opset_import}:
        model.opset_import.add(domain=domain, version=1 if domain else 13)
