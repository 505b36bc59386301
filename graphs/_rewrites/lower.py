"""Replaces custom nodes with standard ONNX."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedOpsetsPass

from ort_lite.graphs._builder.standard_forms import Bodies, Body
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.document import Document, without_collection
from ort_lite.graphs._model.reader import ModelLike
from ort_lite.graphs._model.values import label_of, nodes_of
from ort_lite.graphs._rewrites.rewrite import Decision, Rewrite

_STANDARD_DOMAINS = ("", "ai.onnx.ml")
_OPSET_IF_NONE = 21


def lower(model: ModelLike) -> Rewrite:
    """Replace every node of a registered operator with its standard form, or raise and name those without.

    Nodes of other domains, such as ``com.microsoft``, stay and are listed in ``left``.
    """
    with without_collection():
        inlined: set[tuple[str, str]] = set()
        changed: list[Decision] = []
        while True:
            document = Document(model, also_inline=inlined)
            document.opset = document.model.opset_imports.setdefault("", _OPSET_IF_NONE)
            bodies, refusals = Bodies(document.opset).of_nodes(document.custom_nodes(), document.catalog)
            # Where the operator has no standard form, the model's own function for it will do.
            carried = {(node.domain, node.op_type) for node in refusals if _has_function(node, document)}
            if not carried:
                break
            inlined |= carried
            changed += [_lowered(node) for node in (*bodies, *refusals) if (node.domain, node.op_type) in carried]
        if refusals:
            first_with = {why: label_of(node) for node, why in reversed(refusals.items())}
            raise ValueError("; ".join(f"node {name!r} cannot be lowered: {why}" for why, name in first_with.items()))
        rewrite = Rewrite(document, changed)
        for node, body in bodies.items():
            rewrite.changed.append(_lowered(node))
            body.replace(node, document)
        document.remove_replaced()
        for body in dict.fromkeys(bodies.values()):
            _note_differences(body, rewrite)
        _list_nonstandard_nodes(rewrite)
    return rewrite


def _has_function(node: ir.Node, document: Document) -> bool:
    return node.op_identifier() in document.model.functions


def _lowered(node: ir.Node) -> Decision:
    return Decision(label_of(node), node.op_type, "standard ONNX")


def _note_differences(body: Body, rewrite: Rewrite) -> None:
    name = body.operators[0].schema.op_type
    for node, types in body.typed_nodes():
        verdict = rewrite._document.prober.probe(node, types)
        if verdict.reason:
            rewrite._note(f"a stock runtime cannot load the {node.op_type} that replaces {name}: {verdict.detail}")
    for operator in body.operators:
        rewrite._note_difference(operator)


def _list_nonstandard_nodes(rewrite: Rewrite) -> None:
    """Also drops the functions and the imports that no node needs any more."""
    model = rewrite._document.model
    model.functions.clear()
    RemoveUnusedOpsetsPass()(model)
    for node in (node for node in nodes_of(model) if node.domain not in _STANDARD_DOMAINS):
        if (node.domain, node.op_type) in runtime.known_operators():
            reason = f"it is ONNX Runtime's own operator, in {node.domain}"
        else:
            reason = f"no operator is registered for it in {node.domain}"
        rewrite.left.append(Decision(label_of(node), node.op_type, reason))
