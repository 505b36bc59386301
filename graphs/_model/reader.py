"""Reads a model from wherever a caller has it."""

import os
from pathlib import Path

import onnx

from ort_lite._base.model_forms import parse_model

ModelLike = str | os.PathLike[str] | bytes | onnx.ModelProto


def read(model: ModelLike) -> tuple[onnx.ModelProto, bool]:
    """A copy of our own, and whether it was text."""
    if isinstance(model, onnx.ModelProto | bytes):
        return parse_model(model if isinstance(model, bytes) else model.SerializeToString())
    return parse_model(Path(model).read_bytes(), os.fspath(model))
