"""A model's inputs from .npy and .npz files, and its outputs to one."""

import os
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ort_lite._base.element_types import STRING, DType, canonical, name_of
from ort_lite._base.files import replacing
from ort_lite._cli.display import shape_text

_RUNTIME_NAMES = {"float": "float32", "double": "float64", "string": "object"}


def dtype_of(declared: Any) -> DType:
    name = declared.type.removeprefix("tensor(").removesuffix(")")
    try:
        return np.dtype(_RUNTIME_NAMES.get(name, name))
    except TypeError:
        raise ValueError(f"input {declared.name!r} is a {declared.type}, which an array file cannot hold") from None


def _read_file(path: str) -> Any:
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        if "pickle" in str(error):
            raise ValueError(
                f"{path} is no plain .npy or .npz file: pickles are refused, since loading one runs code"
            ) from None
        raise ValueError(f"{path} is damaged, or is no .npy or .npz file: {error}") from None


def _split(argument: str) -> tuple[str | None, str]:
    """Both a name and a path may hold an equals sign."""
    splits = [(argument[:at], argument[at + 1 :]) for at, character in enumerate(argument) if character == "="]
    candidates = [(None, argument), *splits]
    return next((pair for pair in candidates if os.path.exists(pair[1])), candidates[-1])


def read_inputs(arguments: Sequence[str], session: Any) -> dict[str, NDArray[Any]]:
    """Those that the arguments give, converted to the model's types."""
    required, arrays = session.get_inputs(), {}
    for name, path in map(_split, arguments):
        content = _read_file(path)
        if isinstance(content, dict) and name is not None:
            raise ValueError(f"{path} holds named arrays, so pass it as --input {path}")
        if not isinstance(content, dict) and name is None and len(required) != 1:
            raise ValueError(f"{path} holds one array, so pass it as NAME={path}; {expectation(session)}")
        for key, array in (content if isinstance(content, dict) else {name or required[0].name: content}).items():
            if key in arrays:
                raise ValueError(f"input {key!r} is given twice")
            arrays[key] = array
    declared = {found.name: found for found in (*required, *session.get_overridable_initializers())}
    if unknown := [name for name in arrays if name not in declared]:
        raise ValueError(f"there is no input {unknown[0]!r}; {expectation(session)}")
    return {name: _converted(np.asarray(array), declared[name]) for name, array in arrays.items()}


def expectation(session: Any) -> str:
    inputs = (f"{found.name!r} ({found.type} {shape_text(found.shape)})" for found in session.get_inputs())
    return f"the model expects {', '.join(inputs) or 'no input'}"


def _converted(array: NDArray[Any], declared: Any) -> NDArray[Any]:
    found, wanted = canonical(array.dtype), dtype_of(declared)
    sizes = zip(declared.shape, array.shape, strict=False)
    if declared.shape and (len(declared.shape) != array.ndim or any(isinstance(a, int) and a != b for a, b in sizes)):
        raise ValueError(
            f"input {declared.name!r} has the shape {list(array.shape)}, but must have {shape_text(declared.shape)}"
        )
    if found == wanted:
        return (np.char.decode(array) if array.dtype.kind == "S" else array).astype(wanted, order="C")
    problem = f"input {declared.name!r} is {name_of(found)}, but the model expects {name_of(wanted)}"
    if STRING in (found, wanted) or found.kind not in "biuf":
        raise ValueError(problem)
    with np.errstate(all="ignore"):
        converted = array.astype(wanted, order="C")
    only_rounds = found.kind == wanted.kind == "f" and np.array_equal(np.isinf(converted), np.isinf(array))
    if not only_rounds and not np.array_equal(converted, array):
        raise ValueError(f"{problem}, which cannot hold its values")
    warnings.warn(f"{problem}, so it is cast", stacklevel=1)
    return converted


def flatten_outputs(names: Sequence[str], results: Sequence[Any]) -> dict[str, NDArray[Any]]:
    """A sequence or a map becomes one array for each of its items, named ``output/item``."""
    flat: dict[str, NDArray[Any]] = {}
    for name, result in zip(names, results, strict=True):
        if isinstance(result, list | dict):
            items = result if isinstance(result, dict) else dict(enumerate(result))
            flat |= flatten_outputs([f"{name}/{key}" for key in items], list(items.values()))
        elif result is not None:
            array = np.asarray(result)
            flat[name] = array.astype(str) if array.dtype == STRING else array
    return flat


def write_outputs(path: str, arrays: Mapping[str, NDArray[Any]]) -> None:
    # np.savez takes names as keywords, and an output may be called "file".
    with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
