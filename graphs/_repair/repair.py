"""Makes a model that a stock runtime loads, and says what still stands in the way."""

import onnxruntime

from ort_lite._base.opsets import OLDEST_OPSET
from ort_lite._base.runtime_errors import Complaint
from ort_lite._base.source import Source
from ort_lite.graphs._model.document import Document, without_collection
from ort_lite.graphs._model.kernel_faults import faults_in
from ort_lite.graphs._model.reader import ModelLike
from ort_lite.graphs._model.values import label_of, nodes_of
from ort_lite.graphs._repair import trials
from ort_lite.graphs._repair.changes import Changes
from ort_lite.graphs._repair.declarations import repair_shapes
from ort_lite.graphs._repair.diagnosis import diagnose
from ort_lite.graphs._repair.pipeline import apply_repairs
from ort_lite.graphs._repair.reports import NodeReport
from ort_lite.graphs._repair.standard_forms import use_standard_forms
from ort_lite.graphs._rewrites.rewrite import Decision, Rewrite

# What the oldest runtime that ort-lite supports has, which the installed one cannot tell.
OLDEST_RUNTIME, ITS_NEWEST_OPSET, ITS_MISSING_OPERATORS = "1.24", 25, ("DeformConv",)


def repair(model: ModelLike) -> Rewrite:
    """Turn a model that the runtime refuses into one of the same meaning that a stock runtime loads.

    ``changed`` lists each change, and ``left`` each node that still needs ort-lite, or that nothing can run.
    """
    with without_collection():
        document = Document(model)
        fault = trials.refusal_of(document.to_source() if document.was_text else Source.of(model))
        if not (fault or faults_in(document.model)):
            return Rewrite(document, notes=["a stock runtime already loads the model"])
        carried = {identifier[:2] for identifier in document.model.functions}
        rewrite, refusal = _repaired(document)
        if refusal and carried:  # the fault may lie in a function that a kernel takes over
            rewrite, refusal = _repaired(Document(model, also_inline=carried))
        if fault and not (refusal or rewrite.changed):  # reading it was enough, which inlines functions, for example
            rewrite.changed.append(Decision("the model", "", f"a plainer form: {fault}"))
        return rewrite


def _repaired(document: Document) -> tuple[Rewrite, str]:
    """Also returns why a stock runtime refuses the result, if it does."""
    changes, rewrite = Changes(), Rewrite(document)
    apply_repairs(document, changes, with_own_kernels=False)
    unlowered = use_standard_forms(document, changes, rewrite)
    refusal = trials.refusal_of(document.to_source())
    if Complaint.ANY_SHAPE.is_in(refusal):
        refusal = _try_without_shapes(document, changes, refusal)
    _list_changes(changes, rewrite)
    if refusal or faults_in(document.model):
        _list_what_is_left(rewrite, unlowered, refusal)
        for reason, node in {reason: node for node, reason in changes.obstacles.items()}.items():
            rewrite._note(f"{node.op_type} {label_of(node)!r} keeps the model from another opset: {reason}")
    _note_the_runtime_needed(rewrite)
    return rewrite, refusal


def _try_without_shapes(document: Document, changes: Changes, refusal: str) -> str:
    """They stay if they were not at fault. Returns the new refusal."""
    shapes = {value: value.shape for node in nodes_of(document.model) for value in node.outputs}
    repair_shapes(document, changes, refusal)
    remaining = trials.refusal_of(document.to_source())
    if remaining == refusal:
        changes.fixes.pop()
        for value, shape in shapes.items():
            value.shape = shape
    return remaining


def _list_changes(changes: Changes, rewrite: Rewrite) -> None:
    if changes.opsets and changes.opsets[0] != changes.opsets[1]:
        old, new = changes.opsets
        rewrite.changed.append(Decision("import of ai.onnx", "import", f"opset {new}, converted from {old}"))
    for node, change in changes.nodes.items():
        rewrite.changed.append(Decision(change.name, node.op_type, ", ".join(change.notes)))
    rewrite.changed += [found.decision for found in changes.fixes]


def _list_what_is_left(rewrite: Rewrite, unlowered: dict[str, str], refusal: str) -> None:
    copy = Document.of_session(rewrite._document.to_source())
    carried = {identifier[:2] for identifier in copy.model.functions}
    diagnosis = diagnose(copy)
    for found in diagnosis.custom_nodes:
        if (found.domain, found.op_type) not in carried:
            reason = unlowered.get(found.name, "it has no standard form")
            rewrite.left.append(Decision(found.name, found.op_type, f"it needs ort-lite: {reason}"))
    for found in diagnosis.problems:
        need = _what_it_needs(found, rewrite._document.opset)
        rewrite.left.append(Decision(found.name, found.op_type or found.reason or "", need))
    if not refusal:
        rewrite._note("a stock runtime loads the result, but may not run it rightly")
    else:
        rewrite._note("a stock runtime does not load the result" + ("" if rewrite.left else f": {refusal}"))


def _what_it_needs(problem: NodeReport, opset: int) -> str:
    if not problem.path:
        return f"nothing runs it: {problem.detail}; {problem.remedy}"
    is_new = (problem.is_too_new or problem.reason == "import") and opset >= OLDEST_OPSET
    newer = f", or a runtime newer than {onnxruntime.__version__}" if is_new else ""
    return f"it needs ort-lite{newer}: {problem.detail}"


def _note_the_runtime_needed(rewrite: Rewrite) -> None:
    document = rewrite._document
    used = {node.op_type for node in nodes_of(document.model) if not node.domain}
    lacks = [op_type for op_type in ITS_MISSING_OPERATORS if op_type in used]
    if document.opset > ITS_NEWEST_OPSET:
        lacks.append(f"opset {document.opset}")
    if lacks:
        rewrite._note(f"it needs a newer ONNX Runtime than {OLDEST_RUNTIME}, which has no {' and no '.join(lacks)}")
