"""Runs the part of a fixed loop that does not depend on the data, to see whether one of its checks would fail.

    for k in range(1, 30):
        factorial *= k           # Python has no trouble with 21!, but int64 has
        y += x**k / factorial

Such a loop is better unrolled, so that Python itself computes those numbers.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ort_lite._compiler.program import constant_folding, steps
from ort_lite._compiler.program.blocks import Check, Effect
from ort_lite._compiler.program.expressions import Size, as_atom, atoms_of, substituted
from ort_lite._compiler.program.steps import Step

_MOST_REHEARSED = 512  # turns


def fails(count: int, turn: Size, effects: Sequence[Effect], carried: Mapping[Step, tuple[Step, Step]]) -> bool:
    """``carried`` has each parameter's first and next value."""
    known = {parameter for parameter, (first, _) in carried.items() if first.is_known and not first.shape}
    while unknown := {parameter for parameter in known if not _is_settled(carried[parameter][1], known, turn)}:
        known -= unknown
    checks = [x.holds for x in effects if isinstance(x, Check) and _is_settled(x.holds, known, turn)]
    ordered = steps.in_order([*checks, *(carried[parameter][1] for parameter in known)])
    state = {parameter: constant_folding.array_of(carried[parameter][0]) for parameter in known}
    for position in range(min(count, _MOST_REHEARSED) if checks else 0):
        values = _computed(ordered, state, {as_atom(turn): position})
        if not all(values[holds] for holds in checks):
            return True
        state = {parameter: values[carried[parameter][1]] for parameter in known}
    return False


def _is_settled(result: Step, parameters: set[Step], turn: Size) -> bool:
    def is_plain(step: Step) -> bool:
        if isinstance(step, steps.SizeValue):
            return atoms_of(step.size) == atoms_of(turn)
        return not step.shape and isinstance(step, steps.Constant | steps.Map) and _is_numpys(step)

    return all(step in parameters or is_plain(step) for step in steps.in_order([result]))


def _is_numpys(step: Step) -> bool:
    function = getattr(step, "function", np.where)
    return function is np.where or isinstance(function, np.ufunc | steps.Special)


def _computed(ordered: list[Step], state: dict[Step, Any], turn: dict[Any, Size]) -> dict[Step, Any]:
    values = dict(state)
    for step in ordered:
        if step not in values:
            operands = [values[operand] for operand in step.operands]
            value = constant_folding.compute(step, operands, lambda size: substituted(size, turn))
            values[step] = np.asarray(value, step.dtype)
    return values
