"""Replaces custom nodes with their standard forms, at the oldest opset that has all of those."""

from itertools import starmap

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedOpsetsPass

from ort_lite._base.opsets import NEWEST_OPSET, OLDEST_WRITTEN_OPSET
from ort_lite.graphs._builder.standard_forms import Bodies, Body
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.kernel_faults import fault_of
from ort_lite.graphs._model.values import label_of
from ort_lite.graphs._repair.changes import Changes
from ort_lite.graphs._repair.planner import Planner
from ort_lite.graphs._repair.reports import custom_report
from ort_lite.graphs._rewrites.rewrite import Rewrite


def use_standard_forms(document: Document, changes: Changes, rewrite: Rewrite) -> dict[str, str]:
    """Returns the names of the custom nodes that stay, each with the reason."""
    if not _needing_a_kernel(document):
        return {}
    opset, obstacle = _opset_for(document), ""
    if opset > document.opset:
        planner = Planner(document, with_own_kernels=False)
        plan = planner.plan_at(opset)
        if planner.is_possible(plan):
            planner.carry_out(plan, changes)
        else:
            node, reason = next(iter(plan.inexpressible.items()))
            obstacle = f"its standard form needs opset {opset}, which {node.op_type} {label_of(node)!r} bars: {reason}"
    bodies, refusals = _bodies_at(document.opset, _needing_a_kernel(document), document)
    for node, body in bodies.items():
        changes.of_node(node, "standard ONNX", None, body.replace(node, document))
        for operator in body.operators:
            rewrite._note_difference(operator)
    document.remove_replaced()
    RemoveUnusedOpsetsPass(process_functions=False)(document.model)
    document.set_opset("", document.opset)
    planner = Planner(document, with_own_kernels=False, rewritten=changes.origins)  # for the standard forms' nodes
    planner.carry_out(planner.best_plan(), changes)
    return {label_of(node): obstacle or reason for node, reason in refusals.items()}


def use_runtime_kernels(document: Document, nodes: list[ir.Node], changes: Changes) -> list[ir.Node]:
    """For a session, and for nodes whose standard forms suit any opset. Returns those that it has replaced."""
    # A faulty node stays, since its own operator gives the clearest error.
    nodes = [node for node in nodes if not custom_report(node, document).reason]
    bodies, _ = _bodies_at(max(document.opset, OLDEST_WRITTEN_OPSET), nodes, document)
    bodies = {node: body for node, body in bodies.items() if not any(starmap(fault_of, body.typed_nodes()))}
    verdict = runtime.Verdict("type", "the runtime has a kernel for it only on a GPU")
    for node, body in bodies.items():
        changes.of_node(node, "as its standard form", verdict, body.replace(node, document))
    document.remove_replaced()
    if bodies and not document.opset:
        document.set_opset("", OLDEST_WRITTEN_OPSET)
    return list(bodies)


def _needing_a_kernel(document: Document) -> list[ir.Node]:
    return [node for node in document.custom_nodes() if node.op_identifier() not in document.model.functions]


def _opset_for(document: Document) -> int:
    best, pending = document.opset, _needing_a_kernel(document)
    for opset in range(document.opset, runtime.usable_opset("", NEWEST_OPSET) + 1):
        bodies, refusals = _bodies_at(opset, pending, document)
        best, pending = opset if bodies else best, list(refusals)
    return best


def _bodies_at(opset: int, nodes: list[ir.Node], document: Document) -> tuple[dict[ir.Node, Body], dict[ir.Node, str]]:
    bodies, refusals = Bodies(max(opset, OLDEST_WRITTEN_OPSET)).of_nodes(nodes, document.catalog)
    if opset < OLDEST_WRITTEN_OPSET:
        return {}, dict.fromkeys(bodies, f"its standard form needs opset {OLDEST_WRITTEN_OPSET}") | refusals
    return bodies, refusals
