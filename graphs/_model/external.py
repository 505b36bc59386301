"""A model's external data, which stays on disk until it is copied into a model or a new file."""

import math
import os
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx.external_data_helper import ExternalDataInfo

from ort_lite import LoadError

LARGEST_PROTO = 2**31 - 2**20  # bytes of data
_CHUNK, _ALIGNMENT = 1 << 24, 1 << 16


def _length(tensor: onnx.TensorProto) -> int:
    """In bytes. Types of under 8 bits are packed."""
    return (math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth + 7) // 8


def _checked_place(tensor: onnx.TensorProto) -> ExternalDataInfo:
    try:
        place, length = ExternalDataInfo(tensor), _length(tensor)
    except (TypeError, ValueError) as error:
        raise LoadError(f"the external data of {tensor.name!r} is not valid: {error}") from None
    if place.length and place.length != length:
        raise LoadError(f"the external data of {tensor.name!r} has {place.length} bytes, but its shape needs {length}")
    return place


def point_at(tensor: onnx.TensorProto, **place: object) -> None:
    tensor.data_location = tensor.EXTERNAL
    tensor.ClearField("external_data")
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))


class ExternalData:
    """Its files stay open, so a model that is saved over its source can still be saved again.

    With ``leave_to_runtime`` it stays where the model says, unchecked, since a session's options may supply it.
    """

    def __init__(self, folder: Path, model_file: Path | None, leave_to_runtime: bool = False) -> None:
        self._folder, self._model_file = folder, model_file and model_file.resolve()
        self._leave_to_runtime = leave_to_runtime
        self._files: dict[str, BinaryIO] = {}

    def settle(self, tensor: onnx.TensorProto, keep_outside: bool = False) -> None:
        """Check that the data of a tensor is there, if it is external, and bring it in unless it is to stay."""
        if self._leave_to_runtime or tensor.data_location != tensor.EXTERNAL:
            return
        if keep_outside:
            self._open(tensor)
        else:
            self.bring_in(tensor)

    def _open(self, tensor: onnx.TensorProto) -> BinaryIO:
        """The tensor's file, at the start of its data."""
        place = _checked_place(tensor)
        if place.location not in self._files:
            path = self._folder / place.location
            # As the runtime does, follow a link only to where the model itself is, as in Hugging Face's cache.
            homes = [self._folder.resolve(), *([self._model_file.parent] if self._model_file else [])]
            if not any(map(path.resolve().is_relative_to, homes)):
                raise LoadError(f"the model's external data is at {place.location!r}, outside the model's folder")
            if not path.is_file():
                raise LoadError(f"the model's external data {path} is missing; it must lie beside the model")
            self._files[place.location] = path.resolve().open("rb")
            weakref.finalize(self, self._files[place.location].close)
        file = self._files[place.location]
        if os.fstat(file.fileno()).st_size < (place.offset or 0) + _length(tensor):
            raise LoadError(f"the model's external data {file.name} is truncated, or is a Git LFS pointer")
        file.seek(place.offset or 0)
        return file

    def bring_in(self, tensor: onnx.TensorProto) -> None:
        if tensor.data_location != tensor.EXTERNAL:
            return
        tensor.raw_data = self._open(tensor).read(_length(tensor))
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")

    def mapped(self, tensor: onnx.TensorProto) -> NDArray[np.uint8]:
        """Its bytes, which take memory only for as long as the array lives."""
        file, length = self._open(tensor), _length(tensor)
        return np.memmap(file, np.uint8, "r", file.tell(), length).view(np.ndarray) if length else np.empty(0, np.uint8)

    def size(self, tensors: Iterable[onnx.TensorProto]) -> int:
        return sum(map(_length, tensors))

    def refuse_to_overwrite(self, output: Path) -> None:
        written = {output.resolve(), output.with_name(f"{output.name}.data").resolve()}
        if output.resolve() != self._model_file and written & {Path(file.name) for file in self._files.values()}:
            raise ValueError(f"writing {output} would overwrite the external data of the source model")

    def can_stay_for(self, output: Path) -> bool:
        """Whether ``output`` finds all these files where they are, and a new data file would replace one of them."""
        paths = {output.parent / location: file for location, file in self._files.items()}
        return output.with_name(f"{output.name}.data") in paths and all(
            path.is_file() and os.path.samestat(path.stat(), os.fstat(file.fileno())) for path, file in paths.items()
        )

    def copy_to(self, path: Path, tensors: Iterable[onnx.TensorProto]) -> None:
        with path.open("wb") as target:
            for tensor in tensors:
                source, length = self._open(tensor), _length(tensor)
                if length > _CHUNK:  # aligned, the runtime can map it into memory
                    target.write(bytes(-target.tell() % _ALIGNMENT))
                offset = target.tell()
                for done in range(0, length, _CHUNK):
                    target.write(source.read(min(_CHUNK, length - done)))
                point_at(tensor, location=path.name, offset=offset, length=target.tell() - offset)
