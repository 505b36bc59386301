"""Reads a model, in any of onnx's forms, and says what is wrong with one that is no model."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ort_lite import LoadError
from ort_lite._base.source import without_byte_order_mark

ModelLike = str | os.PathLike[str] | bytes | onnx.ModelProto

_TEXT_FORMS = {"json": "JSON", "textproto": "protobuf text", "onnxtxt": "text"}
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


@dataclass(frozen=True)
class Reading:
    proto: onnx.ModelProto  # a copy of our own, whose external data is still on disk
    file: Path | None
    was_text: bool


def read(model: ModelLike) -> Reading:
    if isinstance(model, onnx.ModelProto | bytes):
        name, file = "the model", None
        content = model if isinstance(model, bytes) else model.SerializeToString()
    else:
        name, file = os.fspath(model), Path(model)
        content = file.read_bytes()
    try:
        proto = onnx.load_model_from_string(content)
    except DecodeError:
        proto = onnx.ModelProto()
    if _is_model(proto):
        return Reading(proto, file, was_text=False)
    return Reading(_read_text(without_byte_order_mark(content), name), file, was_text=True)


def _is_model(proto: onnx.ModelProto) -> bool:
    return proto.HasField("graph") and bool(proto.opset_import or (proto.graph.node and proto.graph.output))


def _read_text(content: bytes, name: str) -> onnx.ModelProto:
    form = _text_form_of(content)
    if form is None:
        raise LoadError(f"{name} is {_diagnose(content)}")
    try:
        with warnings.catch_warnings(action="ignore"):  # that its text syntax is experimental
            proto = onnx.load_model_from_string(content, form)
    except Exception as error:  # each parser has errors of its own
        reason = " ".join(_message_of(error).split())[:300]
        raise LoadError(f"{name} is in onnx's {_TEXT_FORMS[form]} form, but does not parse: {reason}") from None
    if not _is_model(proto):
        raise LoadError(f"{name} is in onnx's {_TEXT_FORMS[form]} form, but has no graph")
    return proto


def _message_of(error: Exception) -> str:
    first = error.args[0] if error.args else ""
    return first.decode(errors="replace") if isinstance(first, bytes) else str(error)


def _text_form_of(content: bytes) -> str | None:
    """By content, since bytes have no suffix, and a binary model may have any."""
    if b"\0" in content or not (b"opset_import" in content or b"opsetImport" in content):
        return None
    lines = (line.strip() for line in content[:65536].splitlines())
    first = next((line for line in lines if line and not line.startswith(b"#")), b"")
    if first.startswith(b"{"):
        return "json"
    if first.startswith(b"<"):
        return None if first.lower().startswith((b"<!", b"<?", b"<html")) else "onnxtxt"
    return "textproto" if first[:1].isalpha() else None


def _diagnose(content: bytes) -> str:
    for offset, signature, description in _OTHER_FORMATS:
        if content.startswith(signature, offset):
            return f"not an ONNX model: it is {description}"
    if content.startswith(b"\x08"):  # a model begins with its IR version
        return f"an ONNX model that is truncated or damaged, at {len(content)} bytes; copy or download it again"
    return "not an ONNX model" if content else "empty"
