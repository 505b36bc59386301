"""Turns a document into a whole model again: in memory, or as a file."""

import os
from pathlib import Path

import onnx

from ort_lite._base.files import replacing
from ort_lite.graphs._model.document import Document

_LARGEST_PROTO = 2**31 - 2**20


def whole_proto(document: Document) -> onnx.ModelProto:
    proto, outside = document.to_proto()
    if document.external.size(outside) > _LARGEST_PROTO:
        raise ValueError("the model is over 2 GB, which a ModelProto cannot hold; use .save(path)")
    for tensor in outside:
        document.external.bring_in(tensor)
    return proto


def save(document: Document, path: str | os.PathLike[str]) -> None:
    serializer = onnx.serialization.registry.get(_form_for(Path(path)))
    document.external.refuse_to_overwrite(Path(path))
    proto, outside = document.to_proto()
    with replacing(path) as partial:
        # Packed anew, the source's own data would give a copy of the source the wrong weights.
        if outside and not document.external.can_stay_for(Path(path)):
            document.external.copy_to(partial.with_name(f"{partial.name}.data"), outside)
        partial.write_bytes(serializer.serialize_proto(proto))


def _form_for(path: Path) -> str:
    """Both onnx and the runtime read a file by its suffix."""
    if path.name.lower().endswith(".ort"):
        raise ValueError(
            f"the runtime would take {path} to be in its own format, and not load it; name a file that ends in .onnx"
        )
    form = onnx.serialization.registry.get_format_from_file_extension(path.suffix) or "protobuf"
    if form == "onnxtxt":
        raise ValueError(f"{path} names onnx's text syntax, which cannot hold every model; use .onnx, .json or .txtpb")
    return form
