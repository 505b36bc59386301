"""A model as the runtime takes it: a path, or bytes and the folder of their external data."""

import mmap
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import onnx


@dataclass(frozen=True)
class Source:
    data: str | bytes
    folder: str | None = None

    @staticmethod
    def of(model: Any) -> "Source":
        if isinstance(model, str | os.PathLike):
            path = os.fsdecode(model)
            with open(path, "rb"):  # the system's own error is the clearest for a bad path
                return Source(path, os.path.dirname(os.path.abspath(path)))
        if isinstance(model, bytes | bytearray | memoryview):
            return Source(bytes(model))
        if hasattr(model, "SerializeToString"):
            return Source(model.SerializeToString())
        raise TypeError(f"a model is a path, bytes or an onnx.ModelProto, not {type(model).__name__}")

    def mentions(self, names: Iterable[str]) -> bool:
        """A quick test, with no parsing, that has false positives only."""
        if isinstance(self.data, bytes):
            return any(name.encode() in self.data for name in names)
        if not os.path.getsize(self.data):
            return False
        with open(self.data, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return any(content.find(name.encode()) >= 0 for name in names)

    def is_in_runtime_format(self) -> bool:
        return self.data.endswith(".ort") if isinstance(self.data, str) else self.data.startswith(b"ORTM", 4)

    def parse(self) -> "onnx.ModelProto":
        """External data stays on disk."""
        import onnx

        if isinstance(self.data, bytes):
            return onnx.load_model_from_string(self.data)
        return onnx.load(self.data, format="protobuf", load_external_data=False)

    def replaced_by(self, model: "onnx.ModelProto") -> "Source":
        data = model.SerializeToString()
        return Source(data, self.folder if b"location" in data else None)  # the key that names external data

    @property
    def folder_to_name(self) -> str | None:
        """The runtime finds the folder of a path by itself."""
        return self.folder if isinstance(self.data, bytes) else None


def graphs_in(model: "onnx.ModelProto") -> Iterator[Any]:
    """Everything in a model that holds nodes: its graph, its functions, and their subgraphs."""
    pending: list[Any] = [model.graph, *model.functions]
    while pending:
        graph = pending.pop()
        yield graph
        for node in graph.node:
            for attribute in node.attribute:
                if attribute.HasField("g") or attribute.graphs:
                    pending += attribute.graphs or [attribute.g]
