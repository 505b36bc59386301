"""Replaces custom nodes with standard ONNX."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ort_lite.graphs._building.portable import Bodies, Body
from ort_lite.graphs._model.document import Document, without_collection
from ort_lite.graphs._model.reading import ModelLike
from ort_lite.graphs._model.values import label_of, nodes_of
from ort_lite.graphs._rewriting.rewrite import Decision, Rewrite

_STANDARD_DOMAINS = ("", "ai.onnx.ml")


def lower(model: ModelLike) -> Rewrite:
    """Replace every node of a registered operator with its standard form, or raise and name those without."""
    with without_collection():
        rewrite = Rewrite(document := Document(model))
        document.opset = document.model.opset_imports.setdefault("", 21)
        pending, bodies, used = list(nodes_of(document.model)), Bodies(document.opset), {}
        refusals: dict[str, str] = {}
        for node in pending:  # a standard form may itself call a custom operator, so this list grows
            if node not in document.catalog:
                continue
            rewrite.changed.append(Decision(label_of(node), node.op_type, "standard ONNX"))
            try:
                body = bodies.of_node(node, document.catalog)
            except (NotImplementedError, TypeError, ValueError) as error:
                if node.op_identifier() not in document.model.functions:
                    refusals.setdefault(str(error), label_of(node))
                continue
            used[body.text] = body
            made, outputs = body.instantiate(node.inputs)
            document.replace([node], made, node.outputs, outputs)
            pending += made
        if refusals:
            raise ValueError("; ".join(f"node {name!r} cannot be lowered: {why}" for why, name in refusals.items()))
        for body in used.values():
            _note_differences(body, rewrite)
        _drop_functions(rewrite)
    return rewrite


def _note_differences(body: Body, rewrite: Rewrite) -> None:
    document, name = rewrite._document, body.function.name
    for node in (node for node in body.function if node not in document.catalog):
        verdict = document.prober.probe(
            ir.serde.serialize_node(node), [body.types[value] if value else None for value in node.inputs]
        )
        if verdict.reason:
            rewrite._note(f"a stock runtime cannot load the {node.op_type} that replaces {name}: {verdict.detail}")
    if difference := document.catalog.by_name[body.function.domain, name][-1].standard_difference:
        rewrite._note(f"{name}: {difference}")


def _drop_functions(rewrite: Rewrite) -> None:
    model = rewrite._document.model
    if any(node.op_identifier() in model.functions for node in nodes_of(model)):
        InlinePass()(model)
    model.functions.clear()
    foreign = [node for node in nodes_of(model) if node.domain not in _STANDARD_DOMAINS]
    rewrite.left += [
        Decision(label_of(node), node.op_type, f"no operator is registered for it in {node.domain}") for node in foreign
    ]
    for domain in set(model.opset_imports) - {*_STANDARD_DOMAINS, *(node.domain for node in foreign)}:
        del model.opset_imports[domain]
