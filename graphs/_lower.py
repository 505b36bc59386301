"""Replaces custom nodes with standard ONNX."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ort_lite.graphs._document import Document, without_collection
from ort_lite.graphs._emitter import Emitter
from ort_lite.graphs._portable import expand
from ort_lite.graphs._reading import ModelLike
from ort_lite.graphs._rewrite import Decision, Rewrite
from ort_lite.graphs._values import attributes_of, label_of, nodes_of, spec_of, type_of

_STANDARD_DOMAINS = ("", "ai.onnx.ml")


def lower(model: ModelLike) -> Rewrite:
    """Replace every node of a registered operator with its standard form, or raise and name those without."""
    with without_collection():
        rewrite = Rewrite(document := Document(model))
        document.opset = document.model.opset_imports.setdefault("", 21)
        pending, refusals = list(nodes_of(document.model)), {}
        for node in pending:  # a standard form may itself call a custom operator, so this list grows
            if node not in document.catalog:
                continue
            decision = Decision(label_of(node), node.op_type, "standard ONNX")
            try:
                pending += _lower_node(node, rewrite)
            except (NotImplementedError, TypeError, ValueError) as error:
                if node.op_identifier() not in document.model.functions:
                    refusals.setdefault(str(error), decision.name)
            rewrite.changed.append(decision)
        if refusals:
            raise ValueError(
                "; ".join(f"node {name!r} cannot be lowered: {reason}" for reason, name in refusals.items())
            )
        _drop_functions(rewrite)
    return rewrite


def _lower_node(node: ir.Node, rewrite: Rewrite) -> list[ir.Node]:
    document = rewrite._document
    operator, emitter = (
        document.catalog.find(node, [spec_of(value) for value in node.inputs]),
        Emitter(document.opset),
    )
    outputs = expand(operator, emitter, node.inputs, attributes_of(node), len(node.outputs))
    if any(made.op_identifier() == node.op_identifier() for made in emitter._nodes):
        raise ValueError(f"the standard form of {operator.schema.title} calls that same operator")
    for made in emitter._nodes:
        types = [value and type_of(value) for value in made.inputs]
        if (
            made not in document.catalog
            and (verdict := document.prober.probe(ir.serde.serialize_node(made), types)).reason
        ):
            rewrite._note(
                f"a stock runtime cannot load the {made.op_type} that replaces {node.op_type}: {verdict.detail}"
            )
    if operator.standard_difference:
        rewrite._note(f"{node.op_type}: {operator.standard_difference}")
    document.replace([node], emitter._nodes, node.outputs, outputs)
    return emitter._nodes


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
