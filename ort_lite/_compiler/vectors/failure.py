"""How compiled code reports an error: it hands the bridge a message, and returns a status."""

from typing import Any

import numpy as np
from llvmlite import ir

from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.trace import FAILURE, I64, builder
from ort_lite._compiler.vectors.vector import BOOL, FLOAT64, INT64, Vector, convert, index

_DETAIL = ir.LiteralStructType([I64, I64, I64])


def detail(kind: str, content: Any, length: Any = None) -> Any:
    """The bridge's ``Detail``. ``content`` is 64 bits, or a pointer."""
    bits = builder().ptrtoint(content, I64) if isinstance(content.type, ir.PointerType) else content
    return trace.struct(_DETAIL, I64(ord(kind)), bits, length or I64(0))


def _as_detail(value: Any) -> Any:
    if hasattr(value, "as_detail"):
        return value.as_detail()
    if isinstance(value, tuple):
        return detail("h", trace.array_on_stack(I64, [index(size).value for size in value]), I64(len(value)))
    if not isinstance(value, Vector):
        return detail("s", trace.c_string(f"{value:.9g}" if isinstance(value, float) else str(value)))
    if value.dtype.kind == "f":
        return detail("f", convert(value, FLOAT64).view(INT64).value)
    return detail("u" if value.dtype == np.uint64 else "i", convert(value, INT64).value)


def fail(message: str, *details: Any) -> None:
    """Ends the current block."""
    described = trace.array_on_stack(_DETAIL, [_as_detail(value) for value in details])
    trace.external("ort_lite_fail", ir.VoidType(), trace.c_string(message), described, I64(len(details)))
    builder().ret(FAILURE)


def fail_unless(condition: Any, message: str, *details: Any) -> None:
    if getattr(condition, "lanes", 0):
        raise TypeError("a condition must be a scalar; reduce a vector with simd.any_of")
    with builder().if_then(builder().not_(convert(condition, BOOL).value), likely=False):
        fail(message, *details)
