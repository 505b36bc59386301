"""Serves standard nodes that the runtime has no kernel for: with one of our kernels, or on ``onnx.reference``."""

import contextlib
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ort_lite import TensorSpec, ops
from ort_lite.graphs._diagnosing import reference
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.values import declare, nodes_of, spec_from, subgraphs_of, type_of
from ort_lite.graphs._rewriting import rules
from ort_lite.graphs._rewriting.rules.match import Declined, Match


@dataclass(frozen=True)
class Plan:
    path: str | None
    remedy: str
    match: Match | None = None


def verdict_on(node: ir.Node, document: Document) -> runtime.Verdict:
    if node.op_type == "Constant" and not node.domain:
        return runtime.Verdict()
    types = [type_of(value) for value in node.inputs]
    has_subgraph = bool(list(subgraphs_of(node)))
    if has_subgraph and (node.domain, node.op_type) in runtime.known_operators():
        return runtime.Verdict()
    return document.prober.probe(ir.serde.serialize_node(node), types)


def _specs(values: Any) -> list[TensorSpec | None]:
    return [spec_from(type_of(value)) for value in values if value is not None and value.name]


def plan_for(node: ir.Node, document: Document, verdict: runtime.Verdict) -> Plan:
    if verdict.reason not in ("type", "opset"):
        return Plan(None, "correct the model, for instance with a Cast")
    if not node.domain and node.op_type in rules.ONE_FOR_ONE:
        with contextlib.suppress(Declined):
            match = rules.ONE_FOR_ONE[node.op_type](node, document.opset)
            match.infer(document)
            return Plan("compiled", f"ort_lite.InferenceSession runs it as {match.operator.schema.title}", match)
    any_type = ops.gather.schema.inputs[0]
    if not all(spec and any_type.allows(spec.dtype) for spec in _specs([*node.inputs, *node.outputs])):
        return Plan(None, "none: the fallback needs tensors of known, whole-byte types")
    dtypes = [spec and spec.dtype for spec in map(spec_from, map(type_of, node.inputs))]
    if reason := reference.why_not(node, dtypes, document.model.opset_imports):
        return Plan(None, f"none: {reason}")
    return Plan("reference", "ort_lite.InferenceSession runs it on onnx.reference")


def substitute(document: Document) -> list[str]:
    """Returns the operators of the nodes that were replaced."""
    model, served = document.model, list[str]()
    successors: dict[ir.Value, ir.Value] = {}
    opsets = dict(model.opset_imports)
    for node in nodes_of(model):
        if node in document.catalog or not (verdict := verdict_on(node, document)).reason:
            continue
        plan = plan_for(node, document, verdict)
        if plan.path:
            served.append(node.op_type)
        if plan.match:
            plan.match.apply(document, successors)
        elif plan.path:
            _move_to_reference(node, document, opsets)
    document.remove_replaced()
    for domain, opset in opsets.items():
        model.opset_imports[domain] = runtime.usable_opset(domain, opset)
    model.ir_version = runtime.usable_ir_version(model.ir_version)
    return served


def _move_to_reference(node: ir.Node, document: Document, opsets: dict[str, int]) -> None:
    inputs = [value for value in node.inputs if value is not None]
    outputs = [value for value in node.outputs if value.name]
    specs: list[Any] = _specs([*inputs, *outputs])
    dtypes, original = [spec.dtype for spec in specs], ir.serde.serialize_node(node)
    for attribute in original.attribute:
        document.external.bring_in(attribute.t)
    domain, holder = reference.stand_in_for(original, dtypes[: len(inputs)], dtypes[len(inputs) :], opsets)
    twin = ir.Node(domain, node.op_type, inputs, [holder], num_outputs=len(outputs))
    document.replace([node], [twin], outputs, list(map(declare, twin.outputs, specs[len(inputs) :])))
