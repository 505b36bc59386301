"""Whether a body can be trusted with read-only views of the runtime's memory.

numpy honours the flag, except in ``ufunc.at``. torch, and other native code, may write straight through it. So this
follows all that a body can reach, and any doubt costs the body a copy of its inputs.
"""

import builtins
import dis
import gc
import itertools
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from ort_lite._compiler import bytecode
from ort_lite._compiler.reachability import READING_ANY_GLOBAL, reachable
from ort_lite._custom_ops.operator import Operator

_TRUSTED_PACKAGES = {"numpy", "ml_dtypes", "ort_lite", *sys.stdlib_module_names} - {"ctypes", "_ctypes", "importlib"}
_UNTRUSTED_NAMES = READING_ANY_GLOBAL | {"at", "ctypeslib", "modules", "__import__"}
_MOST_OBJECTS = 2000


class _Untrusted(Exception):
    pass


def honours_read_only(body: Any) -> bool:
    try:
        found = list(itertools.islice(reachable([body], _reached_from), _MOST_OBJECTS))
    except _Untrusted:
        return False
    return len(found) < _MOST_OBJECTS


def _is_trusted(module: str | None) -> bool:
    return (module or "builtins").partition(".")[0] in _TRUSTED_PACKAGES


def _reached_from(item: Any) -> list[Any]:
    kind = type(item)
    if kind is FunctionType:
        held = [*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__]
        return held if _is_trusted(item.__globals__.get("__name__", "?")) else [*held, *_globals_of(item)]
    if issubclass(kind, Operator):
        return [item._body]
    if issubclass(kind, ModuleType | type):
        return _members_of(item)
    if kind is BuiltinFunctionType and (item.__name__ in _UNTRUSTED_NAMES or not _is_trusted(item.__module__)):
        raise _Untrusted
    return [] if kind is np.ufunc else [kind, *gc.get_referents(item)]


def _members_of(item: ModuleType | type) -> list[Any]:
    is_module = isinstance(item, ModuleType)
    if _is_trusted(item.__name__ if is_module else item.__module__):
        return []
    if isinstance(item, ModuleType) or "__weakref__" not in dir(item):  # the second is a class in native code
        raise _Untrusted
    return [*item.__bases__, *vars(item).values()]


def _globals_of(function: FunctionType) -> Iterator[Any]:
    """Of a module it gives only the member that the code names, such as ``scipy.special.erf``."""
    scope = {**vars(builtins), **function.__globals__}
    loaded: list[Any] = []
    for instruction in bytecode.instructions(function.__code__):
        name = instruction.argval if instruction.opcode in dis.hasname else None
        if name in _UNTRUSTED_NAMES or (instruction.opname == "IMPORT_NAME" and not _is_trusted(name or "?")):
            raise _Untrusted
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and loaded and type(loaded[0]) is ModuleType:
            loaded = [vars(loaded[0]).get(name or "", loaded[0])]
            continue
        yield from loaded
        loaded = []
        if instruction.opname == "LOAD_GLOBAL":
            if scope.get(name or "") is None:  # it will be set later, to anything
                raise _Untrusted
            loaded = [scope[name or ""]]
