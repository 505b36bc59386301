"""Refuses an output that would destroy a file from which it is made. Any link or spelling of a path counts."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from ort_lite._base.source import Source, tensors_in

Output = str | os.PathLike[str]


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
    protect(output, _external_files(model), "the model's external data")


def _external_files(model: Any) -> Iterator[str]:
    source = Source.of(model)
    if source.is_in_runtime_format() or not source.mentions(["location"]):
        return
    from google.protobuf.message import DecodeError

    with suppress(DecodeError):  # whoever opens it will say what it is
        entries = (entry for tensor in tensors_in(source.parse()) for entry in tensor.external_data)
        for location in {entry.value for entry in entries if entry.key == "location"}:
            yield os.path.join(source.folder or "", location)
