"""What ``inspect`` says of a value and of a node."""

from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.values import attributes_of, label_of, own_attributes, spec_of, type_name, type_of


@dataclass(frozen=True)
class ValueReport:
    name: str
    type: str | None
    shape: list[int | str | None] | None


@dataclass(frozen=True)
class NodeReport:
    """``path`` is how ort-lite serves it, if it can. ``reason`` is why the runtime alone cannot, or is None.

    A type is None where it is not known, and "" for an absent input. A problem that is no node's, such as a stale
    declaration, has no ``op_type``.
    """

    name: str
    domain: str
    op_type: str
    input_types: list[str | None]
    output_types: list[str | None]
    attributes: dict[str, str]
    path: str | None = None
    reason: str | None = None
    detail: str = ""
    remedy: str = ""
    has_stub: bool = field(default=False, repr=False)  # it needs a definition, which onnx_op can give
    is_too_new: bool = field(default=False, repr=False)  # for this runtime


@dataclass(frozen=True)
class FusedRegion:
    """The names of the nodes that it replaced, and its neighbours, each with why it was left out."""

    name: str
    replaced: tuple[str, ...]
    left_out: tuple[tuple[str, str], ...]


def custom_report(node: ir.Node, document: Document) -> NodeReport:
    specs = [spec_of(value) for value in node.inputs]
    if any(value is not None and spec is None for value, spec in zip(node.inputs, specs, strict=True)):
        return report_of(node, detail="its inputs' types are not known")
    operator = document.catalog.find(node, specs)
    try:
        document.catalog.infer(operator, specs, attributes_of(node), len(node.outputs))
    except Exception as error:
        remedy = "correct the node, or the operator's signature"
        return report_of(node, reason="invalid", detail=str(error), remedy=remedy)
    is_compiled = operator.is_compiled([spec.dtype if spec else None for spec in specs])
    return report_of(node, path="compiled" if is_compiled else "numpy")


def report_of(node: ir.Node, **findings: Any) -> NodeReport:
    inputs = ["" if value is None else type_name(type_of(value)) for value in node.inputs]
    outputs = [type_name(type_of(value)) for value in node.outputs]
    attributes = {attribute.name: attribute.type.name.lower() for attribute in own_attributes(node)}
    return NodeReport(label_of(node), node.domain, node.op_type, inputs, outputs, attributes, **findings)
