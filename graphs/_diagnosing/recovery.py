"""What a session does when the runtime refuses its model."""

from collections import Counter
from dataclasses import dataclass

from ort_lite._base.source import Source
from ort_lite.graphs._diagnosing import inspect, reference, substitution
from ort_lite.graphs._model.document import Document, without_collection


@dataclass(frozen=True)
class Recovery:
    source: Source
    references: list[reference.Reference]  # the operators that it needs
    warning: str
    explanation: str = ""  # of what nothing can be done about


def recover(source: Source, fallback: bool) -> Recovery:
    """The model in binary form, with its functions inlined, and with the fallback if that is allowed.

    Raises ``LoadError`` if it is no model at all.
    """
    with without_collection():
        document = Document(source.data, source.folder, leave_external_data=True)
        stuck = [node for node in inspect.examine(document).problems if not _is_served(node, document, fallback)]
        served = substitution.substitute(document) if fallback else []
        source = source.replaced_by(document.to_proto()[0])
    if not served:
        return Recovery(source, [], "", _explain(stuck))
    counts = ", ".join(f"{count} {op_type}" for op_type, count in Counter(served).items())
    return Recovery(source, reference.named_in(source), _warning(counts), _explain(stuck))


def resume(source: Source) -> Recovery:
    """For a model that was saved after ``recover``."""
    return Recovery(source, reference.named_in(source), _warning("saved after an earlier fallback"))


def with_small_tensors_inside(source: Source) -> Source:
    """The runtime's inference cannot read external ones. Raises ``LoadError`` if any data is missing or cut short."""
    with without_collection():
        return source.replaced_by(Document(source.data, source.folder).to_proto()[0])


def _is_served(node: inspect.NodeReport, document: Document, fallback: bool) -> bool:
    """A faulty node of a registered operator counts, since the session reports that one itself."""
    if (node.domain, node.op_type) in document.catalog.by_name:
        return True
    return fallback and bool(node.path or reference.DOMAIN.fullmatch(node.domain))


def _warning(which: str) -> str:
    return f"ONNX Runtime has no kernel for some nodes ({which}), so ort-lite serves them; see custom_nodes()"


def _explain(nodes: list[inspect.NodeReport]) -> str:
    groups: dict[tuple[str, ...], list[str]] = {}
    for node in nodes:
        remedy = (
            "open it with fallback=True" if node.path else node.remedy.replace("--stubs", "`ort-lite inspect --stubs`")
        )
        title = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
        groups.setdefault((title, node.reason or "", node.detail, remedy), []).append(node.name)
    lines = [
        f"  {title} ({reason}) in {len(names)} node{'s' * (len(names) > 1)}, first {names[0]!r}: {detail}; {remedy}"
        for (title, reason, detail, remedy), names in groups.items()
    ]
    return "\n".join(["the model has operators that cannot run:", *lines]) if lines else ""
