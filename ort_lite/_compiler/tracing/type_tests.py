"""The few builtins that look past ``__class__``, and a watch for code that still has the real ones."""

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np

from ort_lite._compiler.tracing import bytecode
from ort_lite._compiler.tracing.array import Array, leaves
from ort_lite._compiler.tracing.assumptions import assumptions, refuse
from ort_lite._compiler.tracing.dispatch import implements
from ort_lite._compiler.tracing.origins import LIBRARIES, package_of
from ort_lite._compiler.tracing.recorded import Recorded

_REQUIRED: Any = object()


class _LikeType(type):
    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != 1:
            return type(*arguments, **keywords)
        (value,) = arguments
        found = value.real_type if isinstance(value, Recorded) else type(value)
        return cls if found is type else found

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)

    def __subclasscheck__(cls, other: Any) -> bool:
        return issubclass(other, type)


class _Type(type, metaclass=_LikeType):
    """Stands for ``type``."""

    __class_getitem__ = classmethod(lambda cls, item: type[item])


def _hasattr(value: Any, name: str) -> bool:
    return hasattr(value.real_type if isinstance(value, Recorded) else value, name)


def _getattr(value: Any, name: str, default: Any = _REQUIRED) -> Any:
    if default is _REQUIRED:
        return getattr(value, name)
    if isinstance(value, Recorded):
        return getattr(value, name) if hasattr(value.real_type, name) else default
    return getattr(value, name, default)


def _dir(*values: Any) -> list[str]:
    if not values:
        return sorted(sys._getframe(1).f_locals)
    return dir(*(value.real_type if isinstance(value, Recorded) else value for value in values))


@implements(np.iterable)
def _iterable(y: Any) -> bool:
    return bool(y.sizes) if isinstance(y, Array) else not isinstance(y, Recorded) or y.real_type is np.ndarray


BUILTINS: dict[str, Any] = {"type": _Type, "hasattr": _hasattr, "getattr": _getattr, "dir": _dir}
OF_BUILTINS: dict[int, Any] = {id(real): BUILTINS[real.__name__] for real in (type, hasattr, getattr, dir)}


@contextlib.contextmanager
def watching_calls() -> Iterator[None]:
    """Refuse ``type(x)`` in code of which no copy could be made, such as a method of an enum."""
    earlier, misled = sys.gettrace(), list[str]()

    def on_call(frame: FrameType, event: Any, argument: Any) -> Any:
        if _may_be_misled(frame):
            misled.append(f"type() in {frame.f_code.co_qualname}{assumptions().place()}")
        if earlier is None:
            return None
        try:
            return earlier(frame, event, argument)  # a debugger, or a measure of coverage
        finally:
            sys.settrace(on_call)

    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(earlier)
    if misled:  # a body that fails keeps its own error
        refuse(misled[0], "use isinstance")


def _may_be_misled(frame: FrameType) -> bool:
    if "type" not in frame.f_code.co_names or frame.f_builtins["type"] is not type:
        return False
    package = package_of(frame.f_globals)
    if package == "ort_lite" or package in LIBRARIES or not bytecode.asks_for_type(frame.f_code):
        return False
    return any(isinstance(value, Recorded) for value in leaves(dict(frame.f_locals)))
