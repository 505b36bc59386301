"""Our own code for the operators that ``onnx.reference`` gets wrong, or fails on, for some attributes or types."""

from ort_lite.graphs._fallback.corrections import (  # noqa: F401
    arithmetic,
    classical,
    layout,
    quantized,
    random,
    recurrent,
    resizing,
    sampling,
    windows,
)
from ort_lite.graphs._fallback.corrections.table import CORRECTIONS

__all__ = ["CORRECTIONS"]
