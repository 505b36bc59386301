"""A command's inputs: the files of ``--input``, in the model's types, and for timing made-up arrays for the rest."""

import os
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ort_lite._base.element_types import NUMPY_CODES, STRING, DType, canonical, name_of
from ort_lite._base.protected_files import protect
from ort_lite._cli import array_files
from ort_lite._cli.display import print_table, shape_text
from ort_lite._cli.sizes import Sizes

_RUNTIME_NAMES = {"float32": "float", "float64": "double"}
_DTYPES = {_RUNTIME_NAMES.get(dtype.name, name_of(dtype)): dtype for dtype in NUMPY_CODES}


def dtype_of(declared: Any) -> DType:
    """Of a tensor, or of the tensors in a sequence."""
    found = re.fullmatch(r"(?:optional\(|seq\()*tensor\((\w+)\)+", declared.type)
    if not found or found[1] not in _DTYPES:
        raise ValueError(f"input {declared.name!r} is a {declared.type}, which the runtime does not take from numpy")
    return _DTYPES[found[1]]


def is_numpy_tensor(declared: Any) -> bool:
    return declared.type in {f"tensor({name})" for name in _DTYPES}


def is_sequence(declared: Any) -> bool:
    return "seq(" in declared.type


def name_and_path(argument: str) -> tuple[str | None, str]:
    """Splits NAME=FILE where the file exists, since both a name and a path may hold an equals sign."""
    splits = [(argument[:at], argument[at + 1 :]) for at, character in enumerate(argument) if character == "="]
    candidates = [(None, argument), *splits]
    return next(((name, path) for name, path in candidates if os.path.exists(path)), candidates[-1])


def read_inputs(arguments: Sequence[str], session: Any, output: str | None = None) -> dict[str, Any]:
    """Those that the arguments give, converted to the model's types. None of their files may be ``output``."""
    feeds = {}
    for name, path in map(name_and_path, arguments):
        if output:
            protect(output, [path], "an input")
        is_proto = path.lower().endswith(".pb")
        read = _from_proto(name, path, session, output) if is_proto else _from_numpy(name, path, session)
        for key, value in read.items():
            if key in feeds:
                raise ValueError(f"input {key!r} is given twice")
            feeds[key] = value
    return {name: _converted(value, _find(name, session)) for name, value in feeds.items()}


def expectation(session: Any) -> str:
    inputs = (f"{found.name!r} ({found.type} {shape_text(found.shape)})" for found in session.get_inputs())
    return f"the model expects {', '.join(inputs) or 'no input'}"


def _declared(session: Any) -> dict[str, Any]:
    return {found.name: found for found in (*session.get_inputs(), *session.get_overridable_initializers())}


def _find(name: str, session: Any) -> Any:
    if found := _declared(session).get(name):
        return found
    raise ValueError(f"there is no input {name!r}; {expectation(session)}")


def _only_input(path: str, session: Any) -> str:
    if len(session.get_inputs()) != 1:
        raise ValueError(f"{path} holds one array, so pass it as NAME={path}; {expectation(session)}")
    return session.get_inputs()[0].name


def _from_numpy(name: str | None, path: str, session: Any) -> dict[str, Any]:
    content = array_files.read_numpy(path)
    if not isinstance(content, dict):
        return {name or _only_input(path, session): content}
    is_unnamed = "arr_0" in content and "arr_0" not in _declared(session)  # np.savez's name for a positional array
    if len(content) == 1 and (name or is_unnamed):
        return {name or _only_input(path, session): next(iter(content.values()))}
    if is_unnamed:
        raise ValueError(
            f"{path} holds arrays with no names, so write it with np.savez(path, NAME=array); {expectation(session)}"
        )
    if name:
        raise ValueError(f"{path} holds named arrays, so pass it as --input {path}")
    return content


def _from_proto(name: str | None, path: str, session: Any, output: str | None) -> dict[str, Any]:
    name = name or _input_for_proto(path, session)
    return {name: array_files.read_proto(path, _find(name, session).type, output)}


def _input_for_proto(path: str, session: Any) -> str:
    """ONNX's test data names a tensor, or leaves that to its position in ``input_0.pb``, ``input_1.pb`` and so on."""
    own_name, required = array_files.name_in_proto(path), session.get_inputs()
    if own_name in _declared(session):
        return own_name
    numbered = re.fullmatch(r"input_(\d+)\.pb", os.path.basename(path))
    if numbered and int(numbered[1]) >= len(required):
        raise ValueError(f"there is no input number {numbered[1]} for {path}; {expectation(session)}")
    name = required[int(numbered[1])].name if numbered else _only_input(path, session)
    if own_name:
        warnings.warn(f"the tensor in {path} is named {own_name!r}, and is taken for input {name!r}", stacklevel=1)
    return name


def _converted(value: Any, declared: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, list):
        return [_cast(item, declared) for item in value]
    if is_sequence(declared):
        raise ValueError(f"input {declared.name!r} is a {declared.type}, which only a .pb file can hold")
    sizes = zip(declared.shape, value.shape, strict=False)
    has_other_size = any(isinstance(wanted, int) and wanted != size for wanted, size in sizes)
    if declared.shape and (len(declared.shape) != value.ndim or has_other_size):
        raise ValueError(
            f"input {declared.name!r} has the shape {list(value.shape)}, but must have {shape_text(declared.shape)}"
        )
    return _cast(value, declared)


def _cast(array: NDArray[Any], declared: Any) -> NDArray[Any]:
    found, wanted = canonical(array.dtype), dtype_of(declared)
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


class Feeds:
    """The inputs that files give, and made-up arrays for the rest. ``usual`` has the middle of each range."""

    def __init__(self, arguments: Sequence[str], sizes: Sizes, session: Any) -> None:
        declared = session.get_inputs()
        self.sizes, self._given = sizes, read_inputs(arguments, session)
        self._missing = [found for found in declared if found.name not in self._given]
        sizes.require_among(dict.fromkeys(size for found in declared for size in found.shape if isinstance(size, str)))
        from_files = _named_sizes(declared, self._given)
        if fixed := from_files.keys() & sizes.ranges:
            raise ValueError(f"--dim gives a range for {min(fixed)!r}, but an --input has that size")
        self._usual_sizes = from_files | sizes.middle()
        _announce_open_sizes(self._missing, self._usual_sizes)
        self.usual = self.with_sizes({})

    def with_sizes(self, sizes: dict[str, int]) -> dict[str, Any]:
        return self._given | _generate(self._missing, self._usual_sizes | sizes)

    def print(self) -> None:
        rows = [
            (name, array.dtype, shape_text(array.shape), "file" if name in self._given else "generated")
            for name, array in self.usual.items()
            if isinstance(array, np.ndarray)
        ]
        print_table("Inputs", ["name", "type", "shape", "from"], rows)


def _generate(missing: list[Any], sizes: dict[str, int]) -> dict[str, Any]:
    generator, feeds = np.random.default_rng(0), {}
    for found in missing:
        if is_sequence(found):
            raise ValueError(
                f"input {found.name!r} is a {found.type}, which cannot be generated; give it as a .pb file"
            )
        dtype = dtype_of(found)
        shape = [size if isinstance(size, int) else sizes.get(size, 1) for size in found.shape]
        # Integers are usually indices or lengths, for which 1 is the safest guess.
        values = generator.random(shape) if dtype.kind == "f" else np.full(shape, "text" if dtype.kind == "O" else 1)
        feeds[found.name] = np.asarray(values, dtype)
    return feeds


def _named_sizes(declared: list[Any], given: dict[str, Any]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for found in declared:
        if isinstance(array := given.get(found.name), np.ndarray):
            sizes |= {name: size for name, size in zip(found.shape, array.shape, strict=False) if isinstance(name, str)}
    return sizes


def _announce_open_sizes(missing: list[Any], sizes: dict[str, int]) -> None:
    names = dict.fromkeys(size for found in missing for size in found.shape if isinstance(size, str))
    if unset := [name for name in names if name not in sizes]:
        used = ", ".join(f"{name}=1" for name in unset)
        warnings.warn(f"the model leaves sizes open, so this uses {used}; set them with --dim NAME=N", stacklevel=1)
    if unnamed := [repr(found.name) for found in missing if None in found.shape]:
        warnings.warn(
            f"the model leaves unnamed sizes open in {', '.join(unnamed)}, so this uses 1; set them with --input",
            stacklevel=1,
        )
