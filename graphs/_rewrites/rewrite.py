"""The result of a rewrite."""

import functools
import os
from dataclasses import dataclass, field

import onnx

from ort_lite.graphs._model import writer
from ort_lite.graphs._model.document import Document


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
        return writer.whole_proto(self._document)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the new model, whole or not at all, in the form that the suffix names.

        External data is streamed to ``path + ".data"``, unless it is there already.
        """
        writer.save(self._document, path)

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
