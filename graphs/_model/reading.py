"""Reads a model file, and says what is wrong with one that is no model."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from ort_lite import LoadError
from ort_lite.graphs._model.external import ExternalData
from ort_lite.graphs._model.values import LARGEST_KNOWN_CONSTANT

ModelLike = str | os.PathLike[str] | bytes | onnx.ModelProto

_OTHER_FORMATS = (
    (0, b"version https://git-lfs", "a Git LFS pointer; fetch the file itself with `git lfs pull`"),
    (
        0,
        b"PK\x03\x04",
        "a zip archive, such as a PyTorch checkpoint or an .npz file; export the model to ONNX",
    ),
    (0, b"\x89HDF", "an HDF5 file, such as a Keras model; export the model to ONNX"),
    (0, b"\x93NUMPY", "a numpy array"),
    (0, b"GGUF", "a GGUF file"),
    (0, b"\x1f\x8b", "compressed with gzip; unpack it first"),
    (0, b"\x80", "a Python pickle; export the model to ONNX"),
    (0, b"<", "HTML or XML, as a failed download leaves"),
    (0, b"{", "JSON"),
    (4, b"TFL3", "a TensorFlow Lite model; convert it to ONNX"),
    (4, b"ORTM", "in ONNX Runtime's own format, which can be run but not examined or rewritten"),
    (8, b'{"', "a safetensors file, which holds weights but no graph"),
)


def read(model: ModelLike, folder: str | None) -> tuple[onnx.ModelProto, ExternalData]:
    """A model of our own, and its external data, which for one that is no file lies in ``folder``."""
    if isinstance(model, onnx.ModelProto | bytes):
        content = model if isinstance(model, bytes) else model.SerializeToString()
        name, external = "the model", ExternalData(Path(folder or "").absolute(), None)
    else:
        content = Path(model).read_bytes()
        name, external = os.fspath(model), ExternalData(Path(model).absolute().parent, Path(model))
    try:
        proto = onnx.load_model_from_string(content)
    except DecodeError:
        proto = onnx.ModelProto()
    if not proto.HasField("graph") or not proto.opset_import:
        raise LoadError(f"{name} is {_diagnose(content)}")
    return proto, external


def _diagnose(content: bytes) -> str:
    for offset, signature, description in _OTHER_FORMATS:
        if content.startswith(signature, offset):
            return f"not an ONNX model: it is {description}"
    if content.startswith(b"\x08"):  # a model begins with its IR version
        return f"an ONNX model that is truncated or damaged, at {len(content)} bytes; copy or download it again"
    return "not an ONNX model" if content else "empty"


def settle_tensors(graph: Any, external: ExternalData) -> None:
    """Make sparse tensors dense, check external data, and bring in all of it but large initializers."""
    if isinstance(graph, onnx.GraphProto):
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
        for tensor in graph.initializer:
            _settle_external(tensor, external, keep_outside=math.prod(tensor.dims) > LARGEST_KNOWN_CONSTANT)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.TENSOR:
                _settle_external(attribute.t, external, keep_outside=False)
            elif attribute.type == onnx.AttributeProto.SPARSE_TENSOR and node.op_type == "Constant":
                attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, places = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense.flat[places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), dense.shape)] = values
    return numpy_helper.from_array(dense, sparse.values.name)


def _settle_external(tensor: onnx.TensorProto, external: ExternalData, keep_outside: bool) -> None:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        external.open(tensor)
        if not keep_outside:
            external.bring_in(tensor)
