"""The version of ONNX Runtime."""

import onnxruntime

from ort_lite._base.errors import LoadError

RUNTIME_VERSION = tuple(int(part) for part in onnxruntime.__version__.split(".")[:2])


def check_runtime_version() -> None:
    if RUNTIME_VERSION < (1, 24):
        raise LoadError(f"ort-lite needs ONNX Runtime 1.24 or later, not {onnxruntime.__version__}; upgrade it")
