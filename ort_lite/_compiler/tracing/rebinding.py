"""Copies of a body and of its helpers, whose globals are stand-ins. No module and no function is changed.

Code that a copy cannot reach, such as a method, gets the same arrays through numpy's protocols. There a size
that must be a number is forced to one, and what cannot be recorded is refused, so the result is never wrong.
"""

import builtins
import dis
import functools
import itertools
import random
import sys
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from ort_lite._compiler.tracing import stand_ins
from ort_lite._compiler.tracing.array import constant, is_number_type, leaves, mapped
from ort_lite._compiler.tracing.assumptions import refuse
from ort_lite._compiler.tracing.stand_ins import StandIn, original_of
from ort_lite._compiler.tracing.table import FUNCTIONS

_CHANGING_MODULES = ("numpy.random", "random", "_random", "secrets", "time", "datetime", "uuid")
_LIBRARIES = frozenset({*sys.stdlib_module_names, "numpy", "scipy", "torch"})


def _module_of(value: Any) -> str:
    owner = getattr(value, "__self__", None)  # a method of a generator, as np.random.rand is
    value = type(owner) if owner is not None and not isinstance(owner, ModuleType) else value
    return str(value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", ""))


class _Changing:
    """Stands for a source of chance or of time."""

    def _refuse(self, *unused: Any, **ignored: Any) -> Any:
        refuse("a random number or a clock", "a compiled body would draw it only once; pass it as an input")

    __getattr__ = __call__ = _refuse


class _Module:
    def __init__(self, module: ModuleType, rebind: Callable[[Any], Any]) -> None:
        self._module, self._rebind = module, rebind

    def __getattr__(self, name: str) -> Any:
        return self._rebind(getattr(self._module, name))


class Rebinding:
    """For one pass through a body. It reads globals as they are then."""

    def __init__(self) -> None:
        self._made: dict[tuple[int, bool], tuple[Any, Any]] = {}

    def __call__(self, value: Any, keeps_identity: bool = False) -> Any:
        """With ``keeps_identity``, types and ufuncs stay themselves, for code that may test them with ``is``."""
        key = id(value), keeps_identity and not isinstance(value, FunctionType | np.ndarray)
        if key not in self._made:
            self._made[key] = value, value  # for a container that holds itself
            self._made[key] = value, self._stand_in(value, keeps_identity)
        return self._made[key][1]

    def _stand_in(self, value: Any, keeps_identity: bool) -> Any:
        rebind = functools.partial(self, keeps_identity=keeps_identity)
        if type(value) is np.ndarray:
            return constant(value, is_writable=False) if is_number_type(value.dtype) else value
        if type(value) in (list, tuple, dict):
            has_arrays = any(
                isinstance(leaf, np.ndarray | FunctionType) for leaf in itertools.islice(leaves(value), 1024)
            )
            return mapped(value, rebind) if has_arrays else value
        if not (
            callable(value)
            or isinstance(value, ModuleType | np.random.Generator | np.random.RandomState | random.Random)
        ):
            return value
        module = _module_of(value)
        if any(module == name or module.startswith(f"{name}.") for name in _CHANGING_MODULES):
            return _Changing()
        if isinstance(value, ModuleType):
            return _Module(value, rebind)
        if type(value) is functools.partial:
            return functools.partial(rebind(value.func), *rebind(value.args), **rebind(value.keywords))
        if keeps_identity and isinstance(value, type | np.ufunc) and value is not type:
            return value
        if id(value) in stand_ins.OF_PYTHON:
            return stand_ins.OF_PYTHON[id(value)]
        if isinstance(value, type):
            is_scalar = value in np.sctypeDict.values() and is_number_type(np.dtype(value))
            return stand_ins.for_scalar_type(value) if is_scalar else value
        if (
            isinstance(value, np.ufunc)
            or module.startswith("numpy")
            or (isinstance(value, FunctionType) and value in FUNCTIONS)
        ):
            return stand_ins.for_numpy(value)
        if isinstance(body := getattr(value, "_body", None), FunctionType):  # one operator's body may call another
            return StandIn(value, functools.partial(self._call_copy, body))
        if isinstance(value, FunctionType) and module.partition(".")[0] not in _LIBRARIES:
            return StandIn(value, functools.partial(self._call_copy, value))
        return value

    def _call_copy(self, function: FunctionType, *arguments: Any, **keywords: Any) -> Any:
        """Stand-ins for types do not cross a call, since the other side may test them with ``is``."""
        code = function.__code__
        if _writes_outside(code):
            refuse(
                f"{function.__name__}(), which assigns to a global or nonlocal name,", "a compiled body has no state"
            )
        rebind = functools.partial(self, keeps_identity=_tests_identity(code))
        names = _Names(function.__globals__, rebind)
        names["__builtins__"] = _Names(vars(builtins), rebind)
        names["__builtins__"]["__import__"] = lambda *given, **named: rebind(__import__(*given, **named))
        names["__name__"] = function.__globals__.get("__name__")
        cells = tuple(_rebound_cell(cell, rebind) for cell in function.__closure__ or ())
        copy = FunctionType(code, names, function.__name__, rebind(function.__defaults__), cells)
        copy.__kwdefaults__ = rebind(function.__kwdefaults__)
        return mapped(copy(*arguments, **keywords), original_of)


class _Names(dict[str, Any]):
    """A namespace that finds each stand-in when the code first asks for it."""

    def __init__(self, real: dict[str, Any], rebind: Callable[[Any], Any]) -> None:
        self._real, self._rebind = real, rebind

    def __missing__(self, name: str) -> Any:
        return self._rebind(self._real[name])


def _rebound_cell(cell: CellType, rebind: Callable[[Any], Any]) -> CellType:
    try:
        return CellType(rebind(cell.cell_contents))
    except ValueError:  # it is still empty
        return cell


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


@functools.lru_cache(maxsize=1024)
def _tests_identity(code: CodeType) -> bool:
    """Whether it has an ``is`` with anything but a constant such as None."""
    pairs = itertools.pairwise(_instructions(code))
    return any(second.opname == "IS_OP" and first.opname != "LOAD_CONST" for first, second in pairs)


@functools.lru_cache(maxsize=1024)
def _writes_outside(code: CodeType) -> bool:
    return any(
        found.opname == "STORE_GLOBAL" or (found.opname == "STORE_DEREF" and found.argval in code.co_freevars)
        for found in _instructions(code)
    )
