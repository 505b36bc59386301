"""``require``: one way to state a rule in a numpy body, a shape rule and a compiled kernel."""

from typing import Any

from ort_lite._base.errors import filled_in
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.failure import fail_unless
from ort_lite._custom_ops.dimension import Undecided


@trace.inline
def require(condition: Any, message: str, *details: Any) -> None:
    """Raise ``ValueError(message)`` unless ``condition`` holds. Each ``{}`` shows one of ``details``.

    In a shape rule, a condition on a dimension that is not yet known passes, and is checked at run time.

    >>> require(3 < 2, "axis {} does not fit the shape {}", 3, (4, 5))
    Traceback (most recent call last):
    ValueError: axis 3 does not fit the shape [4, 5]
    """
    if trace.active():
        fail_unless(condition, f"ValueError: {message}", *details)
    elif not isinstance(condition, Undecided) and not condition:
        raise ValueError(filled_in(message, details))
