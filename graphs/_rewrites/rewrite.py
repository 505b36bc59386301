"""The result of a rewrite, and how it becomes a model in memory or a file."""

import functools
import os
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from ort_lite._base.files import replacing
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.external import LARGEST_PROTO


@dataclass(frozen=True)
class Decision:
    """What became of a node or a group of nodes. ``note`` says into what, or why not.

    A fused region has ``replaced`` and ``left_out``, as its ``CustomNode`` does.
    """

    name: str
    op_type: str
    note: str
    replaced: tuple[str, ...] = ()
    left_out: tuple[tuple[str, str], ...] = ()


@dataclass
class Rewrite:
    """``changed`` and ``left`` hold a ``Decision`` each. ``notes`` say where results can differ."""

    _document: Document = field(repr=False)
    changed: list[Decision] = field(default_factory=list)
    left: list[Decision] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @functools.cached_property
    def model(self) -> onnx.ModelProto:
        """The new model, with any external data brought in."""
        proto, outside = self._document.to_proto()
        if self._document.external.size(outside) > LARGEST_PROTO:
            raise ValueError("the model is over 2 GB, which a ModelProto cannot hold; use .save(path)")
        for tensor in outside:
            self._document.external.bring_in(tensor)
        return proto

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the new model, whole or not at all, in the form that the suffix names.

        External data is streamed to ``path + ".data"``, unless it is there already.
        """
        serializer = onnx.serialization.registry.get(_form_for(Path(path)))
        self._document.external.refuse_to_overwrite(Path(path))
        proto, outside = self._document.to_proto()
        with replacing(path) as partial:
            # Packed anew, the source's own data would give a copy of the source the wrong weights.
            if outside and not self._document.external.can_stay_for(Path(path)):
                self._document.external.copy_to(partial.with_name(f"{partial.name}.data"), outside)
            partial.write_bytes(serializer.serialize_proto(proto))

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _note_difference(self, operator: AnyOperator) -> None:
        """For an operator that has replaced its standard form, or been replaced by it."""
        if operator.standard_difference:
            self._note(f"{operator.schema.op_type}: {operator.standard_difference}")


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
