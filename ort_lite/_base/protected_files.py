"""Refuses an output that would destroy one of its sources, or a model's weights. Any link or spelling counts."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ort_lite._base.errors import LoadError
from ort_lite._base.source import Source, tensors_in

Output = str | os.PathLike[str]

_LOCATION_KEYS = ("location", "\0".join("location"))  # the second is how it looks in UTF-16
_TEXT_SUFFIXES = (".json", ".onnxjson", ".txtpb", ".textproto", ".prototxt", ".pbtxt", ".onnxtxt", ".onnxtext")
_OUTPUT_SUFFIXES = (".onnx", ".npz", ".so", ".py")  # no weights are kept under these, so the folder need not be read
_LARGEST_MODEL = 2**31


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


def protect_other_models(target: Path, output: Path) -> None:
    """``target`` is about to be replaced, and is ``output`` or its external data.

    Old data goes only if the old ``output`` reads it and no other model in the folder does.
    """
    if not target.is_file() or target.suffix in _OUTPUT_SUFFIXES:
        return
    candidates = [path for path in target.parent.iterdir() if _may_be_a_model(path) and not path.samefile(target)]
    readers = [path for path in candidates if _reads(path, target)]
    others = [path for path in readers if not (output.exists() and path.samefile(output))]
    if others:
        raise FileExistsError(f"{target} holds the weights of {others[0]}; name another output")
    if target != output and not readers:
        raise FileExistsError(f"{target} may hold the weights of another model; remove it, or name another output")


def _may_be_a_model(path: Path) -> bool:
    if not (os.access(path, os.R_OK) and path.is_file() and path.stat().st_size < _LARGEST_MODEL):
        return False
    with path.open("rb") as file:
        return file.read(1) == b"\x08" or path.suffix in _TEXT_SUFFIXES  # a binary model begins with its IR version


def _reads(model: Path, data: Path) -> bool:
    return any(os.path.isfile(path) and data.samefile(path) for path in _external_files(model))


def _external_files(model: Any) -> list[str]:
    source = Source.of(model)
    if source.is_in_runtime_format() or not source.mentions(_LOCATION_KEYS):
        return []
    from ort_lite._base.model_forms import parse_model  # not at the top: it imports onnx

    try:
        proto, _ = parse_model(source.data if isinstance(source.data, bytes) else Path(source.data).read_bytes())
    except LoadError:  # whoever opens the model says what is wrong
        return []
    entries = (entry for tensor in tensors_in(proto) for entry in tensor.external_data)
    locations = {entry.value for entry in entries if entry.key == "location"}
    return [os.path.join(source.folder or "", location) for location in locations]
