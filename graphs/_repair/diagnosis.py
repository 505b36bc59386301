"""Does to a refused model all that a session can, and reports each problem with what became of it."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

from ort_lite._base.domains import COMPILED_DOMAIN, REFERENCE_DOMAIN, REGION_DOMAIN, TYPED_DOMAIN, signature_in
from ort_lite.graphs._fallback import substitution
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.values import label_of, nodes_of, type_of
from ort_lite.graphs._repair.changes import Changes, Fix
from ort_lite.graphs._repair.pipeline import apply_repairs
from ort_lite.graphs._repair.reports import NodeReport, custom_report, report_of
from ort_lite.graphs._repair.standard_forms import use_runtime_kernels
from ort_lite.graphs._repair.verdicts import verdict_on

_IN_A_SESSION = "ort_lite.InferenceSession runs it"
_WRITE_IT = "import its definition (--ops), or write it with onnx_op, starting from --stubs"
_IMPORT_PYTORCH = "it calls torch, so import ort_lite.pytorch first, or pass --ops ort_lite.pytorch"
_REGISTER_IT = (
    "the model is already compiled, so register the libmodel.so beside it, or use the model that it came from"
)


@dataclass(frozen=True)
class Diagnosis:
    custom_nodes: list[NodeReport]
    problems: list[NodeReport]  # the nodes first, in the model's order
    parts_of_repairs: frozenset[str]  # the names of the nodes that repairs made for ort-lite's kernels
    has_lost_a_meaning: bool  # a node stays, and means something else at the model's new opset


def diagnose(document: Document) -> Diagnosis:
    """The document becomes the model that a session opens."""
    given = {node: report_of(node) for node in nodes_of(document.model)}
    changes = Changes()
    apply_repairs(document, changes, with_own_kernels=True)
    nodes = [node for node in document.custom_nodes() if not document.catalog.is_registered(node.domain, node.op_type)]
    use_runtime_kernels(document, nodes, changes)
    findings: dict[ir.Node, dict[str, Any]] = {
        node: _findings_of(change.verdict)
        | {"path": "repaired", "remedy": f"{_IN_A_SESSION} {', '.join(change.notes)}"}
        for node, change in changes.nodes.items()
        if change.verdict
    }
    custom, parts, examiner = [], set(), _Examiner(document, changes)
    for node in nodes_of(document.model):
        origin = changes.origins.get(node, node)
        if node.domain.startswith(REGION_DOMAIN) or (node in document.catalog and node is not origin):
            parts.update([label_of(node)] if node is not origin else [])
        elif node in document.catalog:
            report = custom_report(node, document)
            if report.reason:
                findings[node] = {"reason": report.reason, "detail": report.detail, "remedy": report.remedy}
            elif document.catalog.is_lowered(node.domain, node.op_type):
                custom.append(dataclasses.replace(report, path="repaired"))
            else:
                custom.append(report)
        elif found := examiner.serve(node):
            given.setdefault(origin, report_of(node))
            findings[origin] = found
    document.remove_replaced()
    problems = [dataclasses.replace(report, **findings[node]) for node, report in given.items() if node in findings]
    has_lost = changes.opsets is not None and not all(findings[node].get("path") for node in changes.stranded)
    return Diagnosis(custom, problems + _fixes_in(changes), frozenset(parts), has_lost)


def _findings_of(verdict: runtime.Verdict) -> dict[str, Any]:
    return {"reason": verdict.reason, "detail": verdict.detail, "is_too_new": verdict.is_too_new}


def _fixes_in(changes: Changes) -> list[NodeReport]:
    fixes = list(changes.fixes)
    if changes.opsets and runtime.usable_opset("", old := changes.opsets[0]) != old:
        fault = f"the runtime does not have version {old}"
        fixes.append(Fix("import of ai.onnx", "import", fault, f"converted to version {changes.opsets[1]}"))
    return [*map(report_of_fix, fixes)]


def report_of_fix(found: Fix) -> NodeReport:
    remedy = f"in an ort_lite.InferenceSession it is {found.action}"
    return NodeReport(found.name, "", "", [], [], {}, "repaired", found.reason, found.fault, remedy)


class _Examiner:
    """For the nodes that remain after the repairs."""

    def __init__(self, document: Document, changes: Changes) -> None:
        self._document, self._stranded, self._obstacles = document, changes.stranded, changes.obstacles
        self._opsets = dict(document.model.opset_imports)
        self._suggestions: dict[object, str] = {}

    def serve(self, node: ir.Node) -> dict[str, Any] | None:
        """Moves a node that the runtime refuses to the reference, if it can. Returns the findings for its report."""
        if signature_in(node.domain, REFERENCE_DOMAIN):
            detail = "it was saved after a fallback"
            return {"reason": "type", "detail": detail, "path": "reference", "remedy": f"{_IN_A_SESSION} again"}
        stranded = self._stranded.get(node)
        verdict = stranded.verdict if stranded else verdict_on(node, self._document.prober)
        if not verdict.reason:
            return None
        findings = _findings_of(verdict)
        opsets = self._opsets | ({node.domain: stranded.opset} if stranded and stranded.opset else {})
        if verdict.reason == "unknown operator" and _calls_torch(node):
            return findings | {"remedy": _IMPORT_PYTORCH}
        if verdict.reason == "unknown operator" and node.domain.startswith(COMPILED_DOMAIN):
            return findings | {"remedy": _REGISTER_IT}
        if verdict.reason == "unknown operator":
            return findings | {"remedy": _WRITE_IT + self._suggestion(node), "has_stub": True}
        if stranded and not stranded.opset:
            return findings | {"remedy": "correct the node" if verdict.reason == "invalid" else stranded.reason}
        if verdict.reason == "invalid":
            return findings | {"remedy": "correct the model, for instance with a Cast"}
        if not onnx.defs.has(node.op_type, node.domain):
            return findings | {"remedy": _WRITE_IT, "has_stub": True}
        if reason := substitution.why_not(node, opsets):
            obstacle = stranded.reason if stranded else self._obstacles.get(node)
            return findings | {"remedy": "none: " + ", and ".join(filter(None, [obstacle, reason]))}
        substitution.move_to_reference(node, self._document, opsets)
        return findings | {"path": "reference", "remedy": f"{_IN_A_SESSION} on the fallback"}

    def _suggestion(self, node: ir.Node) -> str:
        report = report_of(node)
        key = node.domain, node.op_type, *report.input_types, *report.attributes.items(), len(node.outputs)
        if key not in self._suggestions:
            self._suggestions[key] = self._document.catalog.suggestion(
                node.domain, node.op_type, lambda domain, op_type: self._would_load(node, domain, op_type)
            )
        return self._suggestions[key]

    def _would_load(self, node: ir.Node, domain: str, op_type: str) -> bool:
        """Whether the same node is right under that other name."""
        own = node.domain, node.op_type
        node.domain, node.op_type = domain, op_type
        try:
            if node in self._document.catalog:
                return not custom_report(node, self._document).reason
            verdict = verdict_on(node, runtime.Prober({domain: 1} | self._opsets))
            is_typed = all(type_of(value) is not None for value in node.inputs if value is not None)
            return not verdict.reason and bool(verdict.output_types or not is_typed)
        finally:
            node.domain, node.op_type = own


def _calls_torch(node: ir.Node) -> bool:
    domain = (signature_in(node.domain, TYPED_DOMAIN) or node).domain  # as in a model that the runtime saved
    return domain in ("ort_lite.pytorch", "org.pytorch.aten") or (domain, node.op_type) == ("", "ATen")
