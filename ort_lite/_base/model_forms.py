"""Parses a model in any of onnx's forms, and says what is wrong with a file that is no model."""

import codecs
import contextlib
import warnings
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError

from ort_lite._base.errors import LoadError

_TEXT_FORMS = {"json": "JSON", "textproto": "protobuf text", "onnxtxt": "text"}
_MISTAKEN_FOR_MODELS = (
    (0, b"version https://git-lfs", "a Git LFS pointer; fetch the file itself with `git lfs pull`"),
    (0, b"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint; export the model to ONNX"),
    (4, b"ORTM", "in ONNX Runtime's own format, which can be run but not examined or rewritten"),
)


class Parsed(NamedTuple):
    proto: onnx.ModelProto  # whose external data is still on disk
    was_text: bool


def parse_model(content: bytes, name: str = "the model") -> Parsed:
    """Raises ``LoadError`` if it is no model."""
    with contextlib.suppress(DecodeError):
        if _is_model(proto := onnx.load_model_from_string(content)):
            return Parsed(proto, was_text=False)
    content = _without_byte_order_mark(content)
    if (form := _text_form_of(content)) is None:
        raise LoadError(f"{name} is {_diagnose(content)}")
    try:
        with warnings.catch_warnings(action="ignore"):  # that its text syntax is experimental
            proto = onnx.load_model_from_string(content, form)
    except Exception as error:  # each parser has errors of its own
        reason = " ".join(_message_of(error).split())[:300]
        raise LoadError(f"{name} is in onnx's {_TEXT_FORMS[form]} form, but does not parse: {reason}") from None
    if not _is_model(proto):
        raise LoadError(f"{name} is in onnx's {_TEXT_FORMS[form]} form, but has no graph")
    return Parsed(proto, was_text=True)


def _is_model(proto: onnx.ModelProto) -> bool:
    return proto.HasField("graph") and bool(proto.opset_import or (proto.graph.node and proto.graph.output))


def _without_byte_order_mark(content: bytes) -> bytes:
    """Text that an editor or a shell saved with a mark, as the plain UTF-8 that onnx's parsers take."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        with contextlib.suppress(UnicodeError):  # it is not text after all
            return content.decode("utf-16").encode()
    return content.removeprefix(codecs.BOM_UTF8)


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
    for offset, signature, description in _MISTAKEN_FOR_MODELS:
        if content.startswith(signature, offset):
            return f"not an ONNX model: it is {description}"
    if content.startswith(b"\x08"):  # a model begins with its IR version
        return f"an ONNX model that is truncated or damaged, at {len(content)} bytes; copy or download it again"
    return "not an ONNX model" if content else "empty"
