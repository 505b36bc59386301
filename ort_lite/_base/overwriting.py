"""Refuses an output that would destroy a file from which it is made. Any link or spelling of a path counts."""

import os
import sys
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ort_lite._base.source import Source, tensors_in, without_byte_order_mark

Output = str | os.PathLike[str]

_LOCATION_KEYS = ("location", "\0".join("location"))  # the second is how it looks in UTF-16


def protect(output: Output, paths: Iterable[str], role: str) -> None:
    if not os.path.isfile(output):
        return
    for path in paths:
        if os.path.isfile(path) and os.path.samefile(output, path):
            raise ValueError(f"writing {os.fspath(output)} would overwrite {role}, {path}; name another file")


def protect_modules(output: Output) -> None:
    """The files that define operators are among those imported."""
    # Through __dict__, since asking a lazy module for an attribute imports it.
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    protect(output, (file for file in files if isinstance(file, str)), "an imported Python module")


def protect_model(output: Output, model: Any) -> None:
    if isinstance(model, str | os.PathLike):
        protect(output, [os.fsdecode(model)], "the model")
    if os.path.isfile(output):  # or the model need not be read
        protect(output, _external_files(model), "the model's external data")


def _external_files(model: Any) -> list[str]:
    source = Source.of(model)
    if source.is_in_runtime_format() or not source.mentions(_LOCATION_KEYS):
        return []
    import onnx

    content = without_byte_order_mark(source.data if isinstance(source.data, bytes) else Path(source.data).read_bytes())
    for form in ("protobuf", "json", "textproto", "onnxtxt"):
        # Each parser has errors of its own. If none succeeds, whoever opens the model says what is wrong.
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            if (proto := onnx.load_model_from_string(content, form)).HasField("graph"):
                entries = (entry for tensor in tensors_in(proto) for entry in tensor.external_data)
                locations = {entry.value for entry in entries if entry.key == "location"}
                return [os.path.join(source.folder or "", location) for location in locations]
    return []
