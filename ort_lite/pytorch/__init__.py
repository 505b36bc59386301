"""From PyTorch to ONNX Runtime in one call. docs/pytorch.md is the guide.

Importing this module lets new sessions run nodes that call torch: those that ``export`` writes, and ATen nodes.
"""

import importlib.util

if not (importlib.util.find_spec("torch") and importlib.util.find_spec("onnxscript")):
    raise ModuleNotFoundError(
        "ort_lite.pytorch needs torch and onnxscript; install them with `pip install 'ort-lite[torch]'`"
    )

from ort_lite.pytorch import _aten  # noqa: F401  defines the ATen operators
from ort_lite.pytorch._call import call
from ort_lite.pytorch._export import Report, export

__all__ = ["Report", "call", "export"]
