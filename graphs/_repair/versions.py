"""Which version of its operator a node is written for, and how it gets to another."""

import functools
from typing import Any

import onnx
import onnx_ir as ir

from ort_lite.graphs._definitions.calls import Call, Unrepairable, rank_of
from ort_lite.graphs._definitions.upgrades import UPGRADES, Upgrade
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.values import plain
from ort_lite.graphs._repair import downgrades

OLDEST_OPSET = 7  # for which the runtime has every kernel
NEWEST_OPSET = 29  # whose changes the upgrades and the downgrades account for

_HINT = "consumed_inputs"  # an attribute before opset 6, which never affected a result
_TAKE_ANY_ATTRIBUTE = ("LayerNormalization",)
_SINGLE = onnx.defs.OpSchema.FormalParameterOption.Single


@functools.cache
def versions_of(op_type: str) -> tuple[int, ...]:
    """The opsets at which a standard operator changed, oldest first."""
    opsets = range(1, onnx.defs.onnx_opset_version() + 1)
    schemas = (runtime.standard_schema("", op_type, {"": opset}) for opset in opsets)
    return tuple(sorted({schema.since_version for schema in schemas if schema}))


def changes_between(op_type: str, first: int, second: int) -> list[int]:
    low, high = sorted((first, second))
    return sorted({found for found in (*versions_of(op_type), *UPGRADES.get(op_type, ())) if low < found <= high})


def misfit(call: Call) -> str:
    """Why the call's inputs, outputs and attributes are not those of its operator at its opset, if they are not."""
    schema = call.schema
    if schema is None:
        is_standard = onnx.defs.has(call.op_type, call.domain)
        is_missing = is_standard and not runtime.has_schema(call.domain, call.op_type, {call.domain: call.opset})
        return f"opset {call.opset} does not have it" if is_missing else ""
    formals = schema.attributes
    for name, attribute in call.attributes.items():
        if name in formals and int(formals[name].type) != attribute.type:
            return f"at opset {call.opset} its attribute {name} must be of kind {formals[name].type.name.lower()}"
        if name not in formals and not name.startswith("__") and call.op_type not in _TAKE_ANY_ATTRIBUTE:
            return f"at opset {call.opset} it has no attribute {name}"
    if missing := [name for name, found in formals.items() if found.required and name not in call.attributes]:
        return f"at opset {call.opset} it needs the attribute {missing[0]}"
    if not schema.min_input <= len(call.inputs) <= schema.max_input:
        return f"at opset {call.opset} it does not take {len(call.inputs)} inputs"
    for formal, value in zip(schema.inputs, call.inputs, strict=False):
        if value is None and formal.option == _SINGLE:
            return f"at opset {call.opset} it needs the input {formal.name}"
    if call.output_count > schema.max_output:
        return f"at opset {call.opset} it does not give {call.output_count} outputs"
    return ""


def as_meant(call: Call) -> Call:
    """The call at the nearest opset whose operator it fits. Raises ``Unrepairable`` if there is none."""
    if not (problem := misfit(call)):
        return call
    versions = () if call.domain else versions_of(call.op_type)
    older, newer = [v for v in reversed(versions) if v < call.opset], [v for v in versions if v > call.opset]
    for version in (*older, *newer):
        if not misfit(call.at(version)):
            return call.at(version)
    raise Unrepairable(problem)


def is_ambiguous(call: Call, other: int) -> bool:
    """Whether the same node is valid at that other opset too, and computes something else there."""
    if call.domain or misfit(call) or misfit(call.at(other)):
        return False
    crossed = changes_between(call.op_type, call.opset, other)
    if call.op_type in ("Softmax", "LogSoftmax", "Hardmax") and 13 in crossed:
        axis = call.get("axis", 1)
        return axis != -1 and axis + 1 != rank_of(call.inputs[0])
    return any((call.op_type, found) in (("RoiAlign", 16), ("DFT", 20), ("HammingWindow", 29)) for found in crossed)


def next_upgrade(call: Call, opset: int) -> Upgrade | None:
    """The first that lies between the call and ``opset``. A deprecated operator has one at its own version."""
    if call.domain:
        return None
    upgrades = UPGRADES.get(call.op_type, {})
    if pending := [version for version in upgrades if call.opset < version <= opset]:
        return upgrades[min(pending)]
    last = max(upgrades, default=opset + 1)
    return upgrades[last] if last <= opset and runtime.is_deprecated(call.op_type, opset) else None


def restamped(call: Call, opset: int) -> Call:
    """The same call at an opset that needs no upgrade. Raises ``Unrepairable`` if it would mean something else."""
    if call.domain:
        return call
    crossed, newest = changes_between(call.op_type, call.opset, opset), max(call.opset, opset)
    if max(crossed, default=0) > NEWEST_OPSET or (opset != call.opset and newest > onnx.defs.onnx_opset_version()):
        raise Unrepairable(f"its meaning at opset {newest} is newer than ort-lite or onnx")
    moved = call.at(opset, **{_HINT: None}) if opset >= 6 else call.at(opset)
    if crossed and opset < call.opset:
        for version in crossed:
            needs = downgrades.NEEDS.get((call.op_type, version))
            if version <= downgrades.OLDEST_TARGET or (needs and needs(call)):
                raise Unrepairable(f"it needs opset {version}")
        kept = moved.schema.attributes if moved.schema else {}
        defaults = [name for name, found in call.attributes.items() if name not in kept and _is_default(found, call)]
        moved = moved.at(opset, **dict.fromkeys(defaults))
    if problem := misfit(moved):
        raise Unrepairable(problem)
    return moved


def _is_default(attribute: ir.Attr, call: Call) -> bool:
    formal: Any = call.schema.attributes.get(attribute.name)
    if formal is None or not formal.default_value.name:
        return False
    return bool(plain(onnx.helper.get_attribute_value(formal.default_value)) == plain(attribute.value))
