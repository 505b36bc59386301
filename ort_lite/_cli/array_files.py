"""Reads .npy, .npz and .pb files, and writes .npz files."""

import io
import os
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ort_lite._base.files import replacing
from ort_lite._base.protected_files import protect

_NPY, _ZIP = np.lib.format.MAGIC_PREFIX, b"PK"
_SAVE_IT = "load it in Python, and write its arrays with np.save"


def read_numpy(path: str) -> NDArray[Any] | dict[str, NDArray[Any]]:
    with open(path, "rb") as opened:
        file: IO[bytes] = opened if opened.seekable() else io.BytesIO(opened.read())
        start = file.read(256)
        if not start.startswith((_NPY, _ZIP)):
            raise ValueError(f"{path} is {_why_no_data(start) or f'not a .npy, .npz or .pb file; {_SAVE_IT}'}")
        file.seek(0)
        try:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            members = dict(loaded)  # one that is no array comes as bytes
        except Exception as error:  # zipfile, zlib and the header's parser each have errors of their own
            if "allow_pickle" in str(error):
                raise ValueError(
                    f"{path} holds Python objects, and pickles are refused, since loading one runs code; "
                    "convert the array with .astype(str) or to numbers before saving it"
                ) from None
            raise ValueError(f"{path} is damaged or truncated: {error}") from None
    if others := [name for name, member in members.items() if not isinstance(member, np.ndarray)]:
        raise ValueError(f"{path} is a zip archive but no .npz file, since it holds {others[0]!r}; {_SAVE_IT}")
    return members


def _why_no_data(content: bytes) -> str | None:
    if content.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer; fetch the file itself with `git lfs pull`"
    return None if content else "empty"


def name_in_proto(path: str) -> str:
    """The name of the tensor in a .pb file, or an empty string."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        return onnx.load_tensor(path, format="protobuf").name
    except DecodeError:
        return ""


def read_proto(path: str, declared_type: str, output: str | None) -> Any:
    """An array, a list of them, or None. The file does not say which kind it holds, so the model's type does.

    ``output`` is the file that the command will write, which must not be this one's external data.
    """
    import onnx
    from onnx import external_data_helper, numpy_helper

    readers: dict[str, tuple[Any, Any]] = {
        "seq": (onnx.SequenceProto, numpy_helper.to_list),
        "optional": (onnx.OptionalProto, numpy_helper.to_optional),
    }
    kind, to_numpy = readers.get(declared_type.partition("(")[0], (onnx.TensorProto, numpy_helper.to_array))
    with open(path, "rb") as file:
        content = file.read()
    folder, data_files = os.path.dirname(path), []
    try:
        proto = kind.FromString(content)
        for tensor in filter(external_data_helper.uses_external_data, _tensors_in(proto)):
            data_files.append(os.path.join(folder, external_data_helper.ExternalDataInfo(tensor).location))
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor, folder)))
        value = to_numpy(proto)
    except Exception as error:  # protobuf's, numpy's or onnx's, by where the damage is
        description = _why_no_data(content) or f"no ONNX {declared_type}, or is damaged: {error}"
        raise ValueError(f"{path} is {description}") from None
    if output:
        protect(output, data_files, "an input's external data")
    return value


def _tensors_in(message: Any) -> Iterator[Any]:
    if message.DESCRIPTOR.name == "TensorProto":
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors_in(part)


def write_npz(path: str, arrays: Mapping[str, NDArray[Any]]) -> None:
    # np.savez takes names as keywords, and an output may be called "file".
    with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
