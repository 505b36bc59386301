"""What each of a model's known nodes means, and which of them the runtime refuses."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from ort_lite._base.element_types import name_of
from ort_lite.graphs._definitions import versions
from ort_lite.graphs._definitions.calls import Call, Unrepairable, dtype_of, misfit
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.inference import FIRST_OPSET_WITH_UNLIKE_BRANCHES
from ort_lite.graphs._model.values import has_subgraph, label_of, nodes_of, spec_of, standard, subgraphs_of, type_of


def verdict_on(node: ir.Node, prober: runtime.Prober) -> runtime.Verdict:
    """What the runtime makes of the node at the prober's opsets."""
    if node.op_type == "Constant" and not node.domain:
        return runtime.Verdict()
    call = Call.of(node, prober.opsets.get(node.domain, 1))
    if problem := misfit(call):
        try:
            return runtime.Verdict(
                "opset", f"{problem}; it is written for opset {versions.at_fitting_opset(call).opset}"
            )
        except Unrepairable:
            return runtime.Verdict("invalid", problem)
    if has_subgraph(node) and (node.domain, node.op_type) in runtime.known_operators():
        return verdict_on_control_flow(node, call)
    return prober.probe(ir.serde.serialize_node(node), [type_of(value) for value in node.inputs])


def verdict_on_control_flow(node: ir.Node, call: Call) -> runtime.Verdict:
    """It cannot be tried apart from its model. It only passes values on, so the schema's types decide."""
    if not standard(node, "If", "Loop", "Scan") or call.schema is None:
        return runtime.Verdict()
    results = [value for graph in subgraphs_of(node) for value in graph.outputs]
    dtypes = (dtype for dtype in map(dtype_of, [*node.inputs, *results]) if dtype is not None)
    allowed = {name for formal in call.schema.outputs for name in formal.types}
    if refused := [dtype for dtype in dtypes if runtime.as_in_schemas(dtype) not in allowed]:
        return runtime.Verdict("invalid", f"at opset {call.opset} it does not take {name_of(refused[0])}")
    if node.op_type == "If" and call.opset < FIRST_OPSET_WITH_UNLIKE_BRANCHES:
        pairs = zip(*(graph.outputs for graph in subgraphs_of(node)), strict=False)
        if any(_shapes_differ(pair) for pair in pairs):
            return runtime.Verdict("opset", f"at opset {call.opset} its branches must give the same shapes")
    return runtime.Verdict()


def _shapes_differ(values: Sequence[ir.Value]) -> bool:
    shapes = [spec.dims for spec in map(spec_of, values) if spec and spec.dims is not None]
    sizes = ({size for size in axis if isinstance(size, int)} for axis in zip(*shapes, strict=False))
    return len({*map(len, shapes)}) > 1 or any(len(found) > 1 for found in sizes)


class NodeVersions:
    """Each node is in ``calls``, in the model's order, or else in ``unclear`` with the reason."""

    def __init__(self, document: Document) -> None:
        self.calls: dict[ir.Node, Call] = {}
        self.unclear: dict[ir.Node, str] = {}
        self.refused: dict[ir.Node, runtime.Verdict] = {}
        for node in (node for node in nodes_of(document.model) if node not in document.catalog):
            verdict = verdict_on(node, document.prober)
            if verdict.reason != "unknown operator":
                self._read(node, Call.of(node, document.prober.opsets.get(node.domain, 1)), verdict)
        self._doubt(document.opset)

    def _read(self, node: ir.Node, call: Call, verdict: runtime.Verdict) -> None:
        if verdict.reason:
            self.refused[node] = verdict
        is_beyond_onnx = not node.domain and call.opset > onnx.defs.onnx_opset_version()
        if is_beyond_onnx and call.opset > runtime.usable_opset("", call.opset):
            self.unclear[node] = f"opset {call.opset} is newer than the runtime and onnx; upgrade one of them"
            return
        try:
            self.calls[node] = versions.at_fitting_opset(call) if verdict.reason else call
        except Unrepairable as reason:
            self.unclear[node] = str(reason)

    def _doubt(self, own: int) -> None:
        """A node in another opset's form may show that the whole model is. An operator that is too new does not."""
        standard = {node: call for node, call in self.calls.items() if not call.domain}
        fitting = {node: call for node, call in standard.items() if call.opset == own}
        others = {node: call.opset for node, call in standard.items() if call.opset != own and call.at(own).schema}
        for opset in set(others.values()):
            doubted = next((node for node, call in fitting.items() if versions.is_ambiguous(call, opset)), None)
            if doubted is None:
                continue
            for node in (node for node in others if others[node] == opset):
                del self.calls[node]
                self.unclear[node] = (
                    f"the model's opset may be wrong, and {doubted.op_type} {label_of(doubted)!r} computes "
                    f"something else at opset {opset}; set the opset that the model was made for"
                )
