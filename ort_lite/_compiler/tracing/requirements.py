"""``require`` in a traced body."""

from typing import Any

from ort_lite._base.errors import filled_in
from ort_lite._compiler.program import steps
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.tracing.array import Array
from ort_lite._compiler.tracing.assumptions import assumptions
from ort_lite._compiler.tracing.numbers import BOOL, Number, claim_of, size_of
from ort_lite._compiler.tracing.table import Recorded


def record_requirement(condition: Any, message: str, *details: Any) -> None:
    """A rule about sizes is checked before a run's work, and one about the data along with it."""
    shown = tuple(map(_as_detail, details))
    is_on_data = isinstance(condition, Recorded) and not (isinstance(condition, Number) and condition.claim)
    if not is_on_data and not any(isinstance(detail, Step) for detail in shown):
        assumptions().require(claim_of(condition), ValueError, message, *shown)
        return
    holds = condition.step if isinstance(condition, Recorded) else steps.constant(bool(condition))  # type: ignore[attr-defined]
    if holds.count != 1:
        raise ValueError("the truth value of an array with more than one element is ambiguous; use .all() or .any()")
    assumptions().check(steps.reshape(steps.cast(holds, BOOL), ()), ValueError, message, *shown)


def _as_detail(detail: Any) -> Any:
    if isinstance(detail, Number) and detail.claim is None and (size := size_of(detail)) is not None:
        return size
    if isinstance(detail, tuple | list) and None not in (sizes := tuple(map(size_of, detail))):
        return sizes
    if isinstance(detail, Number | Array) and not detail.step.shape:
        return detail.step
    return filled_in("{}", [detail])
