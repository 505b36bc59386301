"""Repairs a model's opset imports and its IR version."""

from ort_lite import LoadError
from ort_lite._base.opsets import NEWEST_OPSET
from ort_lite.graphs._definitions import versions
from ort_lite.graphs._definitions.calls import Call, misfit
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.values import label_of, nodes_of
from ort_lite.graphs._repair.changes import Changes, Fix


def repair_imports(document: Document, changes: Changes) -> None:
    """The default domain's version is left for the planner, since nodes may have to change with it."""
    model = document.model
    used: dict[str, set[str]] = {"": set()}
    for node in (*nodes_of(model), *(node for function in model.functions.values() for node in function.all_nodes())):
        used.setdefault(node.domain, set()).add(node.op_type)
    for domain, version in list(model.opset_imports.items()):
        fault = f"the runtime does not have version {version}"
        if domain not in used and runtime.usable_opset(domain, version) != version:
            del model.opset_imports[domain]
            changes.fixes.append(Fix(f"import of {domain}", "import", fault, "removed, since no node uses it"))
        elif domain and domain in used and (usable := _usable(domain, version, used[domain])) != version:
            document.set_opset(domain, usable)
            fault = f"the runtime does not have all of its nodes at version {version}"
            changes.fixes.append(Fix(f"import of {domain}", "import", fault, f"set to version {usable}"))
    missing = [domain for domain in used if domain not in model.opset_imports]
    for domain in missing:
        version = _version_for(domain, used[domain]) if domain else _default_opset(document)
        document.set_opset(domain, version)
        changes.fixes.append(
            Fix(f"import of {domain or 'ai.onnx'}", "import", "it is missing", f"set to version {version}")
        )
    if set(missing) & {"", "ai.onnx.ml"}:
        document.infer_again()
    if (usable := runtime.usable_ir_version(model.ir_version or 8)) != model.ir_version:
        fault = f"the runtime does not read version {model.ir_version}"
        changes.fixes.append(Fix("IR version", "import", fault, f"set to {usable}"))
        model.ir_version = usable


def _usable(domain: str, version: int, op_types: set[str]) -> int:
    """The newest version up to this one that the runtime has, and at which the operators mean the same."""
    older = range(runtime.usable_opset(domain, version), 0, -1)
    for candidate in older if domain == "ai.onnx.ml" else older[:1]:
        if all(_is_the_same(domain, op_type, version, candidate) for op_type in op_types):
            return candidate
    return version


def _is_the_same(domain: str, op_type: str, version: int, candidate: int) -> bool:
    own, other = (runtime.standard_schema(domain, op_type, {domain: found}) for found in (version, candidate))
    if own is None or other is None:
        return own is other
    return not other.deprecated and (own.deprecated or own.since_version == other.since_version)


def _version_for(domain: str, op_types: set[str]) -> int:
    """The newest, as the runtime assumes."""
    is_standard = domain == "ai.onnx.ml"
    return _usable(domain, runtime.usable_opset(domain, NEWEST_OPSET), op_types) if is_standard else 1


def _default_opset(document: Document) -> int:
    """The runtime assumes its newest beside other imports. With none, the newest that fits every node is taken."""
    newest = runtime.usable_opset("", NEWEST_OPSET)
    if document.has_imports:
        return newest
    calls = {node: Call.of(node, newest) for node in nodes_of(document.model) if not node.domain}
    opsets = range(newest, 0, -1)
    fitting = [opset for opset in opsets if not any(misfit(call.at(opset)) for call in calls.values())]
    for node, call in calls.items():
        if fitting and versions.is_ambiguous(call.at(fitting[0]), fitting[-1]):
            raise LoadError(
                f"the model imports no opset, and what {node.op_type} {label_of(node)!r} computes depends on it; "
                "add the one that the model was made for to its opset_import"
            )
    return fitting[0] if fitting else newest
