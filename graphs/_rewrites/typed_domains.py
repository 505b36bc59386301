"""Moves each node of an operator with ``output_types`` to the domain that spells its signature."""

import onnx_ir as ir

from ort_lite import LoadError, TensorSpec
from ort_lite._base.domains import ABSENT, ATTRIBUTE_KINDS, NodeSignature
from ort_lite._base.element_types import code_of
from ort_lite._base.errors import InvalidNode, describe_exception
from ort_lite._base.source import Source
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite._host.failures import node_label
from ort_lite.graphs._model.document import Document, without_collection
from ort_lite.graphs._model.values import attributes_of, label_of, own_attributes, spec_of


def move_to_signatures(source: Source) -> Source:
    """The same source if it has no such node."""
    with without_collection():
        document = Document.of_session(source)
        served = [(node, document.catalog.find(node, [])) for node in document.custom_nodes()]
        moving = [(node, operator) for node, operator in served if operator.schema.outputs_vary]
        for node, operator in moving:
            _move(node, _signature_of(node, operator, document), document)
        return document.to_source() if moving else source


def _signature_of(node: ir.Node, operator: AnyOperator, document: Document) -> NodeSignature:
    inputs = _input_specs(node)
    try:
        others = _other_attributes(node, operator)
        outputs = document.catalog.infer(operator, inputs, attributes_of(node), len(node.outputs))
        if not outputs:
            raise ValueError("the node has no outputs")
    except Exception as error:  # the rule is the user's code
        raise InvalidNode(f"{node_label(label_of(node), operator.schema.title)}: {describe_exception(error)}") from None
    input_codes = tuple(ABSENT if spec is None else code_of(spec.dtype) for spec in inputs)
    return NodeSignature(node.domain, node.op_type, input_codes, tuple(code_of(spec.dtype) for spec in outputs), others)


def _input_specs(node: ir.Node) -> list[TensorSpec | None]:
    specs = [spec_of(value) for value in node.inputs]
    for value, spec in zip(node.inputs, specs, strict=True):
        if value is not None and not (spec and code_of(spec.dtype)):
            # No InvalidNode, so that the session looks for the cause in earlier nodes.
            raise LoadError(
                f"{label_of(node)!r} is a node of {node.domain}::{node.op_type}, whose inputs must be tensors, but "
                f"{value.name!r} is a sequence, or has a type that is unknown or that no operator can take"
            )
    return specs


def _other_attributes(node: ir.Node, operator: AnyOperator) -> tuple[tuple[str, str], ...]:
    named = {attribute.stored_as for attribute in operator.schema.attributes}
    others = sorted((found.name, found.type.name) for found in own_attributes(node) if found.name not in named)
    for name, kind in others:
        if kind not in ATTRIBUTE_KINDS:
            raise TypeError(f"attribute '{name}' is of kind {kind.lower()}, which no operator can take")
    return tuple(others)


def _move(node: ir.Node, signature: NodeSignature, document: Document) -> None:
    node.domain = signature.as_domain()
    document.model.opset_imports[node.domain] = 1
    for value in node.outputs:
        value.name = value.name or document.names.fresh("unused")  # a fixed slot cannot be skipped
