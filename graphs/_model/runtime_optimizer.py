"""Asks the runtime's optimizer what it makes of each node, so that no rewrite has to guess."""

import functools
import warnings
from typing import NamedTuple

import onnx
import onnx_ir as ir
import onnxruntime

import ort_lite
from ort_lite._base.signals import scratch_folder
from ort_lite._base.source import graphs_under
from ort_lite.graphs._model import writer
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.values import label_of, nodes_of, standard

_REPAIRED = "ort_lite.repaired"  # stands for the domain of a node that the runtime refuses, so no rewrite takes it


class Fate(NamedTuple):
    """The runtime's node that does this one's work. ``is_last`` says that it gives this one's output."""

    domain: str
    op_type: str
    is_last: bool

    @property
    def description(self) -> str:
        if self.domain == _REPAIRED:
            return "the runtime has no kernel for it"
        return "the runtime folds it" if self.op_type == "Constant" else f"the runtime merges it into {self.op_type}"


class Foresight:
    """The runtime is asked at the first use, which must come before the model changes."""

    def __init__(self, document: Document) -> None:
        self._document = document

    @functools.cached_property
    def fates(self) -> dict[ir.Node, Fate]:
        """Of the nodes that it does not keep as they are. Empty for a model that does not open."""
        makers = _makers_of_values(self._document)
        fates: dict[ir.Node, Fate] = {}
        takers: dict[ir.Node, tuple[str, str]] = {}
        for node in reversed(list(nodes_of(self._document.model))):
            found = [maker for value in node.outputs for maker in makers.get(value.name or "", ())]
            own = (node.domain, node.op_type) if (node.domain, node.op_type) in found else next(iter(found), None)
            taker = own or next((takers[reader] for reader in node.successors() if reader in takers), None)
            if taker is not None:
                takers[node] = taker
                is_renamed = any(standard(reader, "Identity") for reader in node.successors())
                if (taker if is_renamed else own) != (node.domain, node.op_type):
                    fates[node] = Fate(*taker, is_last=own is not None)
        return fates


def _makers_of_values(document: Document) -> dict[str, list[tuple[str, str]]]:
    """For each value of the optimized model, the domain and the operator of its node. Subgraphs may share a name."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    with scratch_folder() as folder:
        options.optimized_model_filepath = str(folder / "optimized.onnx")
        writer.save(document, folder / "given.onnx")
        try:
            with warnings.catch_warnings(action="ignore"):
                session = ort_lite.InferenceSession(folder / "given.onnx", options, threads=1, kernels="numpy")
        except Exception:  # whoever opens the model will be told why
            return {}
        graphs = list(graphs_under([onnx.load(options.optimized_model_filepath, load_external_data=False).graph]))
    makers = {tensor.name: [("", "Constant")] for graph in graphs for tensor in graph.initializer}
    for node in (node for graph in graphs for node in graph.node):
        for name in filter(None, node.output):
            makers.setdefault(name, []).append((node.domain, node.op_type))
    repaired = {record.name for record in session.custom_nodes() if record.path == "repaired"}
    for refused in (found for found in nodes_of(document.model) if label_of(found) in repaired):
        makers |= {value.name: [(_REPAIRED, refused.op_type)] for value in refused.outputs if value.name}
    return makers
