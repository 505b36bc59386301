"""One call of a torch operator, whose arguments are constants or a node's inputs."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ort_lite.pytorch._copies import private_copies
from ort_lite.pytorch._permitted import Overload
from ort_lite.pytorch._tensors import as_array, as_tensor

Inputs = Sequence[Any]


def _threads_from_environment() -> int:
    text = os.environ.get("ORT_LITE_TORCH_THREADS") or "1"
    if not (text.isdecimal() and 1 <= int(text) <= 1024):
        raise ValueError(f"ORT_LITE_TORCH_THREADS is {text!r}, but must be a whole number from 1 to 1024")
    return int(text)


# Idle threads spin, torch's and the runtime's alike, so two pools that take turns keep each other off the cores.
THREADS = _threads_from_environment()

# Each enumeration's members in the order of torch's numbers, which older exports hold in place of names.
_MEMBERS = {
    "ScalarType": (
        *("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"),
        *("complex32", "complex64", "complex128", "bool", "qint8", "quint8", "qint32", "bfloat16"),
    ),
    "Layout": ("strided",),
    "MemoryFormat": ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d"),
}
_DTYPES = {str(found).removeprefix("torch."): found for found in vars(torch).values() if isinstance(found, torch.dtype)}
_PYTHON_TYPES: dict[str, Any] = {
    "int": int,
    "float": int | float,
    "number": int | float,
    "complex": int | float,
    "str": str,
}


@dataclass(frozen=True)
class Input:
    """Stands for one of the node's inputs among the arguments."""

    position: int


class Invocation:
    """``arguments`` has, by name, constants, ``Input``s and lists of them. Raises if they do not fit the schema."""

    def __init__(self, overload: Overload, arguments: Mapping[str, Any]) -> None:
        self.overload = overload
        parameters = {parameter.name: parameter for parameter in overload._schema.arguments}
        if unknown := sorted(arguments.keys() - parameters.keys()):
            raise TypeError(f"{overload.name()} has no argument '{unknown[0]}'")
        if arguments.get("unsafe"):
            raise TypeError(f"a model may not turn off the checks of {overload.name()}")
        self._constants: dict[str, Any] = {}
        self._readers: list[tuple[str, Callable[[Inputs], Any]]] = []
        for name, parameter in parameters.items():
            if name not in arguments and parameter.has_default_value():
                continue
            given = arguments.get(name)
            if _is_constant(given):
                self._constants[name] = _converted(parameter.real_type, name, given)
            else:
                self._readers.append((name, _reader(parameter.real_type, name, given)))

    def arguments(self, inputs: Inputs) -> dict[str, Any]:
        arguments = self._constants.copy()
        for name, read in self._readers:
            arguments[name] = read(inputs)
        return arguments

    def __call__(self, inputs: Inputs) -> list[NDArray[Any]]:
        arguments, own_threads = self.arguments(private_copies(inputs)), torch.get_num_threads()
        if own_threads == THREADS:
            returned = self.overload(**arguments)
        else:
            try:
                torch.set_num_threads(THREADS)
                returned = self.overload(**arguments)
            finally:
                torch.set_num_threads(own_threads)
        if type(returned) is torch.Tensor:
            return [as_array(returned)]
        return [as_array(tensor) for tensor in flattened(returned)]


def flattened(returned: Any) -> list[torch.Tensor]:
    """An output that torch leaves undefined becomes an empty tensor."""
    if isinstance(returned, list | tuple):
        return [tensor for item in returned for tensor in flattened(item)]
    return [torch.zeros(0) if returned is None else returned]


def required(kind: Any) -> Any:
    return kind.getElementType() if isinstance(kind, torch.OptionalType) else kind


def _is_constant(given: Any) -> bool:
    """A tensor is none, since an operator could write to it unasked."""
    return all(map(_is_constant, given)) if isinstance(given, list) else not isinstance(given, Input | np.ndarray)


def _reader(kind: Any, name: str, given: Any) -> Callable[[Inputs], Any]:
    if isinstance(given, list):
        if not isinstance(required(kind), torch.ListType):
            raise TypeError(f"argument '{name}' is a list, but must be of type {kind}")
        readers = [_reader(required(kind).getElementType(), name, item) for item in given]
        return lambda inputs: [read(inputs) for read in readers]
    if not isinstance(given, Input):
        return lambda inputs: _converted(kind, name, given.copy() if isinstance(given, np.ndarray) else given)
    position = given.position
    convert = as_tensor if str(required(kind)) == "Tensor" else functools.partial(_converted, kind, name)
    return lambda inputs: convert(inputs[position])


def _converted(kind: Any, name: str, value: Any) -> Any:
    if value is None:
        if not isinstance(kind, torch.OptionalType):
            raise TypeError(f"argument '{name}' is missing")
        return None
    kind = required(kind)
    title = str(kind)
    if isinstance(value, np.ndarray):
        if title == "Tensor":
            return as_tensor(value)
        value = value.tolist()
    if isinstance(kind, torch.ListType):
        if not isinstance(value, list):  # torch repeats one number, where the schema gives a length
            return _converted(kind.getElementType(), name, value)
        return [_converted(kind.getElementType(), name, item) for item in value]
    if title == "Tensor" and isinstance(value, int | float):
        return value
    if title == "bool" and value in (0, 1):
        return bool(value)
    if title == "Device" and value == "cpu":
        return torch.device("cpu")
    if title == "ScalarType" and isinstance(value, str) and value in _DTYPES:
        return _DTYPES[value]
    if title in _MEMBERS:
        members = _MEMBERS[title]
        if value in members or (isinstance(value, int) and 0 <= value < len(members)):
            return getattr(torch, value if isinstance(value, str) else members[value])
    if title in _PYTHON_TYPES and isinstance(value, _PYTHON_TYPES[title]):
        return value
    raise TypeError(f"argument '{name}' is {value!r}, which is no {title} that a model may use")
