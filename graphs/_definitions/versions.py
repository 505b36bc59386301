"""Which version of its operator a node is written for, and how it gets to another."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ort_lite._base.opsets import NEWEST_OPSET
from ort_lite.graphs._definitions.calls import Call, Unrepairable, dtype_of, misfit, rank_of
from ort_lite.graphs._definitions.upgrades import MEMORY_HINT, UPGRADES, may_take_later_axes
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.values import plain

OLDEST_TARGET = 21  # of a downgrade
_WITHOUT_INFINITY = (ir.DataType.FLOAT8E4M3FNUZ, ir.DataType.FLOAT8E5M2FNUZ)


@functools.cache
def versions_of(op_type: str) -> tuple[int, ...]:
    """The opsets at which a standard operator changed, oldest first."""
    opsets = range(1, onnx.defs.onnx_opset_version() + 1)
    schemas = (runtime.standard_schema("", op_type, {"": opset}) for opset in opsets)
    return tuple(sorted({schema.since_version for schema in schemas if schema}))


def changes_between(op_type: str, first: int, second: int) -> list[int]:
    low, high = sorted((first, second))
    return sorted({found for found in (*versions_of(op_type), *UPGRADES.get(op_type, ())) if low < found <= high})


def at_fitting_opset(call: Call) -> Call:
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
        return may_take_later_axes(call.at(min(call.opset, other)))
    return any((call.op_type, found) in (("RoiAlign", 16), ("DFT", 20), ("HammingWindow", 29)) for found in crossed)


def restamped(call: Call, opset: int) -> Call:
    """The same call at an opset that needs no upgrade. Raises ``Unrepairable`` if it would mean something else."""
    if call.domain:
        return call
    crossed, newest = changes_between(call.op_type, call.opset, opset), max(call.opset, opset)
    if max(crossed, default=0) > NEWEST_OPSET or (opset != call.opset and newest > onnx.defs.onnx_opset_version()):
        raise Unrepairable(f"its meaning at opset {newest} is newer than ort-lite or onnx")
    moved = call.at(opset, **{MEMORY_HINT: None}) if opset >= 6 else call.at(opset)
    if crossed and opset < call.opset:
        for version in crossed:
            needs = NEEDS.get((call.op_type, version))
            if version <= OLDEST_TARGET or (needs and needs(call)):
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


def _may_start_in_padding(call: Call) -> bool:
    """Such a window is dropped from opset 22, but counts in the shape that is inferred before that."""
    kernel = np.array(call.get("kernel_shape"))
    extent = (kernel - 1) * call.get("dilations", 1) + 1
    end_pads = call.get("pads", [0] * 2 * len(kernel))[len(kernel) :]
    return bool(call.get("ceil_mode") and np.any(np.add(end_pads, call.get("strides", 1)) > extent))


def _is_floored_on_floats(call: Call) -> bool:
    dtype = dtype_of(call.inputs[0])
    return not call.get("fmod") and (dtype is None or dtype.kind not in "iu")


# Since opset 21, most new versions only add types, and attributes whose defaults change nothing. For each of the
# others, whether a call needs what that version brought.
NEEDS: dict[tuple[str, int], Callable[[Call], bool]] = {
    ("AveragePool", 22): _may_start_in_padding,
    ("LpPool", 22): _may_start_in_padding,
    ("MaxPool", 22): _may_start_in_padding,
    ("Bernoulli", 22): lambda call: True,  # the runtime would take it, and invert its chances
    ("Attention", 24): lambda call: any(call.inputs[3:4]),  # a mask may be shorter than the keys
    ("Cast", 24): lambda call: call.get("to") in _WITHOUT_INFINITY,
    ("CastLike", 24): lambda call: dtype_of(call.inputs[1]) in [found.numpy() for found in _WITHOUT_INFINITY],
    ("BitShift", 28): lambda call: True,  # a shift by the whole width had no meaning
    ("Mod", 28): _is_floored_on_floats,
    ("Gemm", 29): lambda call: rank_of(call.inputs[0]) != 2,
    ("HammingWindow", 29): lambda call: True,  # its coefficients changed
    ("MeanVarianceNormalization", 29): lambda call: True,  # the runtime's kernel has no epsilon
    ("ScatterElements", 29): lambda call: call.get("reduction") == "mean",
    ("ScatterND", 29): lambda call: call.get("reduction") == "mean",
}
