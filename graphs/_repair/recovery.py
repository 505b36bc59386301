"""What a session does when the runtime refuses its model."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from ort_lite import CustomNode, LoadError
from ort_lite._base.domains import REFERENCE_DOMAIN, signature_in
from ort_lite._base.source import Source
from ort_lite.graphs import _fallback
from ort_lite.graphs._model.document import Document, without_collection
from ort_lite.graphs._model.values import label_of
from ort_lite.graphs._repair.changes import Changes
from ort_lite.graphs._repair.declarations import repair_shapes
from ort_lite.graphs._repair.diagnosis import diagnose, report_of_fix
from ort_lite.graphs._repair.reports import NodeReport
from ort_lite.graphs._repair.standard_forms import use_runtime_kernels

_MOST_FIXES_NAMED = 3


@dataclass(frozen=True)
class Recovery:
    source: Source
    references: list[_fallback.Reference]  # the operators that it needs
    warning: str
    explanation: str = ""  # of what nothing can be done about
    repaired: tuple[CustomNode, ...] = ()
    parts_of_repairs: frozenset[str] = frozenset()


def recover(source: Source, fallback: bool) -> Recovery:
    """The model in binary form, with its functions inlined, and with repairs and the fallback if those are allowed.

    Raises ``LoadError`` if it is no model at all.
    """
    with without_collection():
        document = Document.of_session(source)
        unrepaired = None if fallback else document.to_source()
        diagnosis = diagnose(document)
        # The session itself reports a faulty node of a registered operator.
        problems = [
            found for found in diagnosis.problems if not document.catalog.is_registered(found.domain, found.op_type)
        ]
        if unrepaired and document.repeated_values:  # reading the model has already repaired those
            raise LoadError(_explain(problems))
        if unrepaired:
            return Recovery(unrepaired, [], "", _explain(problems))
        explanation = _explain([found for found in problems if not found.path])
        if diagnosis.has_lost_a_meaning:
            raise LoadError(explanation)
        source = document.to_source()
    served = [found for found in problems if found.path and not signature_in(found.domain, REFERENCE_DOMAIN)]
    nodes = [found for found in served if found.op_type and found.path == "repaired"]
    repaired = tuple(CustomNode(found.name, found.domain, found.op_type, "repaired") for found in nodes)
    references = _fallback.named_in(source) if any(found.path == "reference" for found in served) else []
    return Recovery(source, references, _warning(served), explanation, repaired, diagnosis.parts_of_repairs)


def without_stale_shapes(source: Source) -> Recovery:
    with without_collection():
        document, changes = Document.of_session(source), Changes()
        repair_shapes(document, changes, "the declared ones contradict the nodes")
        source = document.to_source()
    return Recovery(source, [], _warning([*map(report_of_fix, changes.fixes)]))


def resume(source: Source) -> Recovery:
    """For a model that was saved after ``recover``."""
    return Recovery(source, _fallback.named_in(source), _no_kernel_for("saved after an earlier fallback"))


def with_small_tensors_inside(source: Source) -> Source:
    """The runtime's inference cannot read external ones. Raises ``LoadError`` if any data is missing or cut short."""
    with without_collection():
        return source.replaced_by(Document(source.data, source.folder).to_proto()[0])


def lowered(source: Source, names: Collection[tuple[str, str]]) -> tuple[Source, list[CustomNode]]:
    """The model without the nodes of these domains and names, as far as that is possible, and the nodes that went."""
    with without_collection():
        document = Document.of_session(source)
        nodes = [node for node in document.custom_nodes() if (node.domain, node.op_type) in names]
        records = {node: CustomNode(label_of(node), node.domain, node.op_type, "repaired") for node in nodes}
        gone = use_runtime_kernels(document, nodes, Changes())
        return document.to_source() if gone else source, [records[node] for node in gone]


def _no_kernel_for(which: str) -> str:
    lack = f"ONNX Runtime has no kernel for some nodes ({which}), or a faulty one"
    return f"{lack}, so ort-lite serves them; see custom_nodes()"


def _warning(served: list[NodeReport]) -> str:
    counts = Counter(found.op_type for found in served if found.op_type)
    parts = [_no_kernel_for(", ".join(f"{count} {op_type}" for op_type, count in counts.items()))] if counts else []
    if fixes := [f"{found.name}: {found.detail}" for found in served if not found.op_type]:
        more = [f"{len(fixes) - _MOST_FIXES_NAMED} more"] * (len(fixes) > _MOST_FIXES_NAMED)
        listed = "; ".join(fixes[:_MOST_FIXES_NAMED] + more)
        parts.append(f"ort-lite has repaired the model in memory ({listed}), as `ort-lite repair` does for good")
    return "; ".join(parts)


def _explain(problems: list[NodeReport]) -> str:
    groups: dict[tuple[str, ...], list[str]] = {}
    for found in problems:
        remedy = found.remedy.replace("--stubs", "`ort-lite inspect --stubs`")
        title = "::".join(filter(None, [found.domain, found.op_type]))
        key = title, found.reason or "", found.detail, "open it with fallback=True" if found.path else remedy
        groups.setdefault(key, []).append(found.name)
    lines = []
    for (title, reason, detail, remedy), names in groups.items():
        place = f"{title} ({reason}) in {len(names)} node{'s' * (len(names) > 1)}, first" if title else f"({reason})"
        lines.append(f"  {place} {names[0]!r}: {detail}; {remedy}")
    has_nodes = any(found.op_type for found in problems)
    heading = "the model has operators that cannot run:" if has_nodes else "the runtime refuses the model:"
    return "\n".join([heading, *lines]) if lines else ""
