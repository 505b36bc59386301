"""Says what a model needs, and what of that is missing."""

import dataclasses
import functools
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ort_lite import InferenceSession
from ort_lite._base.source import Source
from ort_lite._model_tools import stubs
from ort_lite.graphs._fusion.function_format import report_in
from ort_lite.graphs._model.document import Document, without_collection
from ort_lite.graphs._model.kernel_faults import faults_in
from ort_lite.graphs._model.reader import ModelLike
from ort_lite.graphs._model.values import is_weight, nodes_of, spec_from, type_name, type_of
from ort_lite.graphs._repair import trials
from ort_lite.graphs._repair.declarations import stale_shapes
from ort_lite.graphs._repair.diagnosis import diagnose, report_of_fix
from ort_lite.graphs._repair.reports import FusedRegion, ValueReport, custom_report
from ort_lite.graphs._repair.reports import NodeReport as NodeReport


@dataclass(frozen=True)
class Inspection:
    """``custom_nodes`` are those of registered operators, and ``problems`` all that the runtime refuses.

    A session opens if every problem has a ``path``. ``subnormal_weights`` has each constant that holds subnormal
    numbers, with their count.
    """

    opsets: dict[str, int]
    inputs: list[ValueReport]
    outputs: list[ValueReport]
    custom_nodes: list[NodeReport]
    problems: list[NodeReport]
    regions: list[FusedRegion] = dataclasses.field(default_factory=list)
    subnormal_weights: dict[str, int] = dataclasses.field(default_factory=dict)

    def as_data(self) -> dict[str, Any]:
        """Plain lists and dictionaries, ready for JSON."""
        hidden = {found.name for found in dataclasses.fields(NodeReport) if not found.repr}
        return dataclasses.asdict(self, dict_factory=lambda pairs: {key: x for key, x in pairs if key not in hidden})

    def stubs(self) -> str:
        """Python source with a typed ``onnx_op`` skeleton for each operator that needs a definition."""
        return stubs.write([node for node in self.problems if node.has_stub])


def inspect(model: ModelLike) -> Inspection:
    """Examine a model, and open a session for it to be sure."""
    with without_collection():
        document = Document(model)
        opsets, graph = dict(document.model.opset_imports), document.model.graph
        inputs = [_value(value) for value in graph.inputs if not value.is_initializer()]
        outputs = [_value(value) for value in graph.outputs]
        regions = [FusedRegion(name, *report_in(note)) for name, note in document.region_notes]
        subnormal = _subnormal_weights(document)
        custom_nodes, problems = _custom_nodes_and_problems(document, Source.of(model))
        return Inspection(opsets, inputs, outputs, custom_nodes, problems, regions, subnormal)


def _subnormal_weights(document: Document) -> dict[str, int]:
    """A product with one can take a hundred times as long. Those of float16 are normal once they are widened."""
    stored = [value for graph in document.model.graphs() for value in graph.initializers.values()]
    made = [value for node in nodes_of(document.model) for value in node.outputs if is_weight(value)]
    counts: Counter[str] = Counter()
    for value in stored + made:
        counts[value.name or ""] += document.count_subnormals(value)
    return {name: count for name, count in counts.items() if count}


def _custom_nodes_and_problems(document: Document, source: Source) -> tuple[list[NodeReport], list[NodeReport]]:
    refusal = _session_refusal(source, fallback=False)
    if not (refusal or faults_in(document.model)):  # an unknown attribute is a problem all the same
        reports = [custom_report(node, document) for node in nodes_of(document.model) if node in document.catalog]
        return [found for found in reports if not found.reason], [found for found in reports if found.reason]
    diagnosis = diagnose(document)
    problems = diagnosis.problems
    if all(problem.path for problem in problems):
        if reason := _session_refusal(source, fallback=True):
            problems.append(NodeReport("the model", "", "", [], [], {}, None, "invalid", reason, "correct the model"))
        elif not problems:
            problems.append(report_of_fix(stale_shapes(refusal)))
    return diagnosis.custom_nodes, problems


def _session_refusal(source: Source, fallback: bool) -> str:
    with warnings.catch_warnings(action="ignore"):
        return trials.refusal_of(source, functools.partial(InferenceSession, fallback=fallback))


def _value(value: ir.Value) -> ValueReport:
    spec = spec_from(type_of(value) if value.shape is None else ir.serde.serialize_value(value).type)
    return ValueReport(
        value.name or "",
        type_name(type_of(value)),
        None if not spec or spec.dims is None else list(spec.dims),
    )
