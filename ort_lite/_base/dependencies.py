"""The version of ONNX Runtime, and onnxruntime-extensions, which is installed only where it has wheels."""

import importlib.util
from typing import Any

import numpy  # noqa: F401  first, since the runtime would turn a Ctrl-C during that import into an ImportError
import onnxruntime

from ort_lite._base.errors import LoadError

CONTRIB_DOMAIN = "ai.onnx.contrib"
EXTENSION_DOMAINS = frozenset({CONTRIB_DOMAIN, "com.microsoft.extensions"})
EXTENSIONS_REMEDY = "install it with `pip install onnxruntime-extensions`, which has wheels for Python 3.13 and earlier"


def has_extensions() -> bool:
    return importlib.util.find_spec("onnxruntime_extensions") is not None


def import_extensions(purpose: str) -> Any:
    if not has_extensions():
        message = f"{purpose} needs onnxruntime-extensions, which is not installed; {EXTENSIONS_REMEDY}"
        raise ModuleNotFoundError(message, name="onnxruntime_extensions")
    return importlib.import_module("onnxruntime_extensions")


def extensions_library() -> str:
    return import_extensions("this model").get_library_path()


RUNTIME_VERSION = tuple(int(part) for part in onnxruntime.__version__.split(".")[:2])


def check_runtime_version() -> None:
    if RUNTIME_VERSION < (1, 24):
        raise LoadError(f"ort-lite needs ONNX Runtime 1.24 or later, not {onnxruntime.__version__}; upgrade it")
