"""Write ONNX Runtime operators in Python, and run them compiled, threaded and safely.

This module lists the names for operators and sessions. The other public ones are ``kernels`` and ``simd`` for
hand-written kernels, ``ops``, ``graphs``, ``testing``, ``export`` and ``pytorch``. docs/architecture.md has the layers.
"""

import importlib.util
from typing import Any

if not importlib.util.find_spec("ort_lite._bridge"):
    raise ImportError(
        f"{__path__[0]} is ort-lite's unbuilt source, and hides any installed copy; "
        "run from another folder, or install it with `pip install -e .`"
    )

from ort_lite._base import signals as _stopping  # noqa: F401  first, for the command's Ctrl-C
from ort_lite._base.dependencies import import_extensions as _import_extensions
from ort_lite._base.errors import LoadError
from ort_lite._compiler.maths.functions import erf
from ort_lite._custom_ops.checks import require
from ort_lite._custom_ops.decorator import onnx_op
from ort_lite._custom_ops.operator import Builder, Operator
from ort_lite._custom_ops.registry import operators
from ort_lite._custom_ops.shapes import TensorSpec, broadcast_shapes
from ort_lite._host.host import CustomNode
from ort_lite._session.session import InferenceSession, register

__all__ = [
    "Builder",
    "CustomNode",
    "InferenceSession",
    "LoadError",
    "Operator",
    "TensorSpec",
    "broadcast_shapes",
    "erf",
    "onnx_op",
    "operators",
    "register",
    "require",
]


def __getattr__(name: str) -> Any:
    # Code written for onnxruntime-extensions imports its type codes on the same line as onnx_op.
    if name in ("PyCustomOpDef", "PyOp"):
        return _import_extensions(f"ort_lite.{name}").PyCustomOpDef
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
