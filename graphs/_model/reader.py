"""Reads a model from wherever a caller has it."""

import os
from pathlib import Path

import onnx

from ort_lite._base.model_forms import Parsed, parse_model

ModelLike = str | os.PathLike[str] | bytes | onnx.ModelProto


def read(model: ModelLike) -> Parsed:
    """A copy of our own."""
    if isinstance(model, onnx.ModelProto | bytes):
        return parse_model(model if isinstance(model, bytes) else model.SerializeToString())
    return parse_model(Path(model).read_bytes(), os.fspath(model))
