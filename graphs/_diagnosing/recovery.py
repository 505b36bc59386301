"""What a session does when the runtime refuses its model."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import onnx

from ort_lite.graphs._diagnosing import inspect, substitution
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.document import Document, without_collection
from ort_lite.graphs._model.values import nodes_of


@dataclass(frozen=True)
class Recovery:
    model: onnx.ModelProto | None  # None if it is unchanged
    folder: str | None  # of its external data
    needs_extensions: bool
    references: dict[str, Any]
    warning: str
    explanation: str  # of what nothing can be done about


def recover(source: str | bytes, folder: str | None, fallback: bool) -> Recovery:
    """Raises ``LoadError`` if it is no model at all."""
    with without_collection():
        document = Document(source, folder)
        model = document.model
        needs_extensions = any(
            node.domain in runtime.EXTENSION_DOMAINS and node not in document.catalog for node in nodes_of(model)
        )
        stuck = [
            node
            for node in inspect.examine(document).problems
            if not (fallback and node.path) and (node.domain, node.op_type) not in document.catalog.by_name
        ]
        versions = dict(model.opset_imports), model.ir_version
        served, references = substitution.substitute(document) if fallback else ([], {})
        is_changed = served or versions != (dict(model.opset_imports), model.ir_version)
        counts = ", ".join(f"{count} {op_type}" for op_type, count in Counter(served).items())
        warning = f"ONNX Runtime has no kernel for some nodes ({counts}), so ort-lite serves them; see custom_nodes()"
        changed, folder = document.light_proto() if is_changed else (None, None)
        return Recovery(
            changed,
            folder,
            needs_extensions,
            references,
            warning if served else "",
            _explain(stuck),
        )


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
