"""Replaces custom nodes with their standard forms, at the oldest opset that has all of those."""

import onnx_ir as ir

from ort_lite.graphs._builder.standard_forms import Bodies, Body
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.kernel_faults import fault_of
from ort_lite.graphs._model.values import label_of, nodes_of
from ort_lite.graphs._repair import versions
from ort_lite.graphs._repair.changes import Changes
from ort_lite.graphs._repair.planner import Planner
from ort_lite.graphs._rewrites.rewrite import Rewrite

_OLDEST_OPSET = 11  # that a standard form is written for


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
        changes.of_node(node, "standard ONNX", None, _replace(document, node, body))
        for operator in body.operators:
            if operator.standard_difference:
                rewrite._note(f"{operator.schema.op_type}: {operator.standard_difference}")
    document.remove_replaced()
    still_used = {
        "",
        *(node.domain for node in nodes_of(document.model)),
        *(key[0] for key in document.model.functions),
    }
    for domain in {node.domain for node in bodies} - still_used:
        document.model.opset_imports.pop(domain, None)
    document.set_opset("", document.opset)
    planner = Planner(document, with_own_kernels=False, rewritten=changes.origins)  # for the standard forms' nodes
    planner.carry_out(planner.best_plan(), changes)
    return {label_of(node): obstacle or reason for node, reason in refusals.items()}


def use_runtime_kernels(document: Document, nodes: list[ir.Node], changes: Changes) -> list[ir.Node]:
    """For a session, and for nodes whose standard forms suit any opset. Returns those that it has replaced."""
    bodies, _ = _bodies_at(max(document.opset, _OLDEST_OPSET), nodes, document)
    bodies = {node: body for node, body in bodies.items() if not _meets_a_fault(body)}
    verdict = runtime.Verdict("type", "the runtime has a kernel for it only on a GPU")
    for node, body in bodies.items():
        changes.of_node(node, "as its standard form", verdict, _replace(document, node, body))
    document.remove_replaced()
    if bodies and not document.opset:
        document.set_opset("", _OLDEST_OPSET)
    return list(bodies)


def _meets_a_fault(body: Body) -> bool:
    types = {node: [body.types[value] if value else None for value in node.inputs] for node in body.graph}
    return any(fault_of(ir.serde.serialize_node(node), types[node]) for node in body.graph)


def _replace(document: Document, node: ir.Node, body: Body) -> list[ir.Node]:
    made, outputs = body.instantiate(node.inputs)
    document.replace([node], made, node.outputs, outputs)
    return made


def _needing_a_kernel(document: Document) -> list[ir.Node]:
    custom = (node for node in nodes_of(document.model) if node in document.catalog)
    return [node for node in custom if node.op_identifier() not in document.model.functions]


def _opset_for(document: Document) -> int:
    best, pending = document.opset, _needing_a_kernel(document)
    for opset in range(document.opset, runtime.usable_opset("", versions.NEWEST_OPSET) + 1):
        bodies, refusals = _bodies_at(opset, pending, document)
        best, pending = opset if bodies else best, list(refusals)
    return best


def _bodies_at(opset: int, nodes: list[ir.Node], document: Document) -> tuple[dict[ir.Node, Body], dict[ir.Node, str]]:
    maker, bodies, refusals = Bodies(max(opset, _OLDEST_OPSET)), {}, {}
    for node in nodes:
        try:
            body = maker.of_node(node, document.catalog)
        except (NotImplementedError, TypeError, ValueError) as error:
            refusals[node] = str(error)
            continue
        if opset < _OLDEST_OPSET:
            refusals[node] = f"its standard form needs opset {_OLDEST_OPSET}"
        else:
            bodies[node] = body
    return bodies, refusals
