"""``require`` in a traced body."""

import re
from typing import Any

from ort_lite._base.errors import filled_in
from ort_lite._compiler.program import steps
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.tracing.array import Array
from ort_lite._compiler.tracing.assumptions import assumptions
from ort_lite._compiler.tracing.numbers import BOOL, Number, claim_of, size_of
from ort_lite._compiler.tracing.recorded import Recorded


def record_requirement(condition: Any, message: str, *details: Any) -> None:
    """A rule about sizes is checked before a run's work, and one about the data along with it."""
    message, shown = with_details(message, details)
    is_on_data = isinstance(condition, Recorded) and not (isinstance(condition, Number) and condition.claim)
    if not is_on_data and not any(isinstance(detail, Step) for detail in shown):
        assumptions().require(claim_of(condition), ValueError, message, *shown)
        return
    holds = condition.step if is_on_data or isinstance(condition, Number) else steps.constant(bool(condition))
    if holds.count != 1:
        raise ValueError("the truth value of an array with more than one element is ambiguous; use .all() or .any()")
    assumptions().check(steps.reshape(steps.cast(holds, BOOL), ()), ValueError, message, *shown)


def with_details(message: str, details: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """Each open number that an f-string put in the message becomes a detail too."""
    in_text, given, merged = assumptions().in_text, list(details), []
    blank = re.compile("|".join(map(re.escape, ["{}", *in_text])))
    blanks = blank.findall(message)
    for text in blanks:
        if text in in_text:
            merged.append(Number(in_text[text]))
        else:
            merged.append(given.pop(0) if given else text)
    for text in blanks:
        in_text.pop(text, None)
    return blank.sub("{}", message), tuple(map(_as_detail, merged))


def _as_detail(detail: Any) -> Any:
    if isinstance(detail, Number) and detail.claim is None and (size := size_of(detail)) is not None:
        return size
    if isinstance(detail, tuple | list) and None not in (sizes := tuple(map(size_of, detail))):
        return sizes
    if isinstance(detail, Number | Array) and not detail.step.shape:
        return detail.step
    return filled_in("{}", [detail])
