"""onnxruntime-extensions, which is installed with ort-lite only where it has wheels."""

import importlib.util
from typing import Any

EXTENSIONS_REMEDY = "install it with `pip install onnxruntime-extensions`, which has wheels for Python 3.13 and earlier"


def has_extensions() -> bool:
    return importlib.util.find_spec("onnxruntime_extensions") is not None


def import_extensions(purpose: str) -> Any:
    if not has_extensions():
        message = f"{purpose} needs onnxruntime-extensions, which is not installed; {EXTENSIONS_REMEDY}"
        raise ModuleNotFoundError(message, name="onnxruntime_extensions")
    return importlib.import_module("onnxruntime_extensions")
