"""Says what a model needs, and what of that is missing."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

from ort_lite.graphs._diagnosing import stubs, substitution
from ort_lite.graphs._diagnosing.reports import FusedRegion, ValueReport
from ort_lite.graphs._diagnosing.reports import NodeReport as NodeReport
from ort_lite.graphs._fusing.regions import report_in
from ort_lite.graphs._model.document import Document, without_collection
from ort_lite.graphs._model.reading import ModelLike
from ort_lite.graphs._model.values import attributes_of, label_of, nodes_of, own_attributes, spec_from, spec_of, type_of

_REMEDY_FOR_UNKNOWN = "import its definition (--ops), or write it with onnx_op, starting from --stubs"


@dataclass(frozen=True)
class Inspection:
    """``custom_nodes`` are those of registered operators, and ``problems`` those that the runtime cannot run."""

    opsets: dict[str, int]
    inputs: list[ValueReport]
    outputs: list[ValueReport]
    custom_nodes: list[NodeReport]
    problems: list[NodeReport]
    regions: list[FusedRegion] = dataclasses.field(default_factory=list)

    def as_data(self) -> dict[str, Any]:
        """Plain lists and dictionaries, ready for JSON."""
        return dataclasses.asdict(self)

    def stubs(self) -> str:
        """Python source with a typed ``onnx_op`` skeleton for each unknown operator."""
        return stubs.write([node for node in self.problems if node.reason == "unknown operator"])


def inspect(model: ModelLike) -> Inspection:
    """Examine a model without opening a session for it."""
    with without_collection():
        return examine(Document(model))


def examine(document: Document) -> Inspection:
    custom: list[NodeReport] = []
    problems: list[NodeReport] = []
    suggestion = functools.cache(document.catalog.suggestion)
    for node in nodes_of(document.model):
        if node in document.catalog:
            report = _custom_report(node, document)
            (problems if report.reason else custom).append(report)
            continue
        verdict = substitution.verdict_on(node, document)
        if verdict.reason == "unknown operator":
            remedy = _REMEDY_FOR_UNKNOWN + suggestion(node.domain, node.op_type)
            problems.append(_report(node, reason=verdict.reason, detail=verdict.detail, remedy=remedy))
        elif verdict.reason:
            plan = substitution.plan_for(node, document, verdict)
            problems.append(
                _report(node, reason=verdict.reason, detail=verdict.detail, path=plan.path, remedy=plan.remedy)
            )
    graph = document.model.graph
    inputs = [_value(value) for value in graph.inputs if not value.is_initializer()]
    outputs = [_value(value) for value in graph.outputs]
    regions = [FusedRegion(name, *report_in(note)) for name, note in document.region_notes]
    return Inspection(dict(document.model.opset_imports), inputs, outputs, custom, problems, regions)


def _custom_report(node: ir.Node, document: Document) -> NodeReport:
    specs = [spec_of(value) for value in node.inputs]
    if any(value is not None and spec is None for value, spec in zip(node.inputs, specs, strict=True)):
        return _report(node, detail="its inputs' types are not known")
    operator = document.catalog.find(node, specs)
    try:
        document.catalog.infer(operator, specs, attributes_of(node), len(node.outputs))
    except Exception as error:
        return _report(
            node, reason="invalid", detail=str(error), remedy="correct the node, or the operator's signature"
        )
    return _report(
        node, path="compiled" if operator.is_compiled([spec.dtype if spec else None for spec in specs]) else "numpy"
    )


def _type_name(type_proto: onnx.TypeProto | None) -> str | None:
    if spec := spec_from(type_proto):
        return "string" if spec.dtype == object else spec.dtype.name
    kind = type_proto and type_proto.WhichOneof("value")
    return kind.removesuffix("_type") if kind and kind != "tensor_type" else None


def _value(value: ir.Value) -> ValueReport:
    spec = spec_from(type_of(value) if value.shape is None else ir.serde.serialize_value(value).type)
    return ValueReport(
        value.name or "",
        _type_name(type_of(value)),
        None if not spec or spec.dims is None else list(spec.dims),
    )


def _report(node: ir.Node, **findings: Any) -> NodeReport:
    inputs = ["" if value is None else _type_name(type_of(value)) for value in node.inputs]
    outputs = [_type_name(type_of(value)) for value in node.outputs]
    attributes = {attribute.name: attribute.type.name.lower() for attribute in own_attributes(node)}
    return NodeReport(label_of(node), node.domain, node.op_type, inputs, outputs, attributes, **findings)
