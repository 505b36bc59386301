"""Copies of a body and of its helpers, whose globals are stand-ins. No module and no function is changed.

They keep sizes open in calls such as ``np.zeros(x.shape)`` and ``len(x)``. Other code, such as a method, gets the
same arrays through numpy's protocols. There a size that must be a number is forced to one. If that code needs a
real array, as ``np.asarray(x)`` and ``self.table[i]`` do, the body is traced again as a ``ReboundSnapshot``.
"""

import copy
import enum
import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np

from ort_lite._compiler import bytecode, type_tests
from ort_lite._compiler.reachability import LIBRARIES, PURE_PACKAGES, is_compilers
from ort_lite._compiler.snapshot import CACHED_FUNCTION, Snapshot
from ort_lite._compiler.syntax.rewrite import rewritten_code
from ort_lite._compiler.tracing import stand_ins
from ort_lite._compiler.tracing.array import constant, is_traced_type, mapped
from ort_lite._compiler.tracing.assumptions import refuse
from ort_lite._compiler.tracing.control_flow import CONTROL_FLOW
from ort_lite._compiler.tracing.dispatch import FUNCTIONS, has_stand_in, leaves
from ort_lite._compiler.tracing.handlers import tracing
from ort_lite._compiler.tracing.recorded import Proxy
from ort_lite._compiler.tracing.stand_ins import FunctionProxy, original_of

_CHANGING_MODULES = ("numpy.random", "random", "_random", "secrets", "time", "datetime", "uuid")
_STATELESS_MODULES = PURE_PACKAGES | {"builtins"}
_UNCHANGING = (NoneType, int, float, complex, str, bytes, range, slice, enum.Enum, np.generic, np.dtype)
_PLAIN_TESTS = "test it with `is`, in a function that is no generator and whose source can be read"
_MOST_MEMBERS_SEEN = 1024  # of a global container, in search of arrays and functions


def _module_of(value: Any) -> str:
    owner = getattr(value, "__self__", None)  # a method of a generator, as np.random.rand is
    value = type(owner) if owner is not None and not isinstance(owner, ModuleType) else value
    return str(value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", ""))


def _is_stateless(value: Any, module: str) -> bool:
    is_bound = not isinstance(getattr(value, "__self__", None), (ModuleType, NoneType))
    return module.partition(".")[0] in _STATELESS_MODULES and not is_bound and not isinstance(value, Iterator)


class _Changing:
    """Stands for a source of chance or of time."""

    def _refuse(self, *unused: Any, **ignored: Any) -> Any:
        refuse("a random number or a clock", "a compiled body would draw it only once; pass it as an input")

    __getattr__ = __call__ = _refuse


class _Module(Proxy):
    def __init__(self, module: ModuleType, rebind: Callable[[Any], Any]) -> None:
        self._module, self._rebind = module, rebind

    def __getattr__(self, name: str) -> Any:
        return self._rebind(getattr(self._module, name))


class Rebinding:
    """For one pass through a body.

    ``may_have_state`` says that the body has reached something that could answer differently the next time.
    """

    def __init__(self) -> None:
        self._made: dict[tuple[int, bool], tuple[Any, Any]] = {}
        self.may_have_state = False
        self._called: set[CodeType] = set()

    def verify_identity_tests(self, snapshot: Snapshot) -> None:
        """Only rewritten code asks the run whether a value is None, True or False."""
        known = tracing()
        tests = [bytecode.tests_for_none] * known.staging.may_be_none
        tests += [bytecode.tests_for_bool] * known.staging.may_be_bool
        for function in snapshot.functions if tests else ():
            code = function.__code__
            if not any(test(code) for test in tests):
                continue
            if any(test(_traced_code(code, function.__globals__)) for test in tests):
                what = f"`is` or `case` in {code.co_qualname} ({code.co_filename}:{code.co_firstlineno})"
                refuse(f"{what}, beside a value that the data may make None or a bool,", _PLAIN_TESTS)
            if code not in self._called:
                known.rebind_methods()

    def __call__(self, value: Any, keeps_identity: bool = False) -> Any:
        """With ``keeps_identity``, types and ufuncs stay themselves, for code that may test them with ``is``."""
        keeps_identity = keeps_identity and not isinstance(value, FunctionType | np.ndarray | list | dict | set)
        key = id(value), keeps_identity
        if key not in self._made:
            self._made[key] = value, value  # for a container that holds itself
            self._made[key] = value, self._stand_in(value, keeps_identity)
        for watch in tracing().staging.watches:
            watch.include([self._made[key][1]])
        return self._made[key][1]

    def _stand_in(self, value: Any, keeps_identity: bool) -> Any:
        rebind = functools.partial(self, keeps_identity=keeps_identity)
        if isinstance(value, _UNCHANGING) or any(value is own for own in type_tests.BUILTINS.values()):
            return value
        if type(value) is np.ndarray:
            return constant(value, is_writable=False) if is_traced_type(value.dtype) else value
        if isinstance(value, list | tuple | dict | set):
            return self._container(value)
        if id(value) in stand_ins.OF_INDEXERS:
            return stand_ins.OF_INDEXERS[id(value)]
        module = _module_of(value)
        if any(module == name or module.startswith(f"{name}.") for name in _CHANGING_MODULES):
            return _Changing()
        if isinstance(value, ModuleType | _Module):
            return _Module(value._module if isinstance(value, _Module) else value, rebind)
        if type(value) is functools.partial:
            return functools.partial(rebind(value.func), *rebind(value.args), **rebind(value.keywords))
        if keeps_identity and isinstance(value, type | np.ufunc) and value is not type:
            return value
        if callable(value) and (stand_in := self._callable(value, module)):
            return stand_in
        self.may_have_state |= not _is_stateless(value, module)
        return value

    def _container(self, value: Any) -> Any:
        """A copy, so that a body which fills a cache of its own leaves no stand-in there."""
        first = list(itertools.islice(leaves(value), _MOST_MEMBERS_SEEN))
        self.may_have_state |= not isinstance(value, tuple) or not all(isinstance(x, _UNCHANGING) for x in first)
        if not any(isinstance(leaf, np.ndarray) or callable(leaf) for leaf in first):
            return copy.copy(value)
        if isinstance(value, dict):
            members = copy.copy(value)
            members.update({key: self._member(member) for key, member in value.items()})
            return members
        if hasattr(value, "_make"):  # a named tuple
            return value._make(map(self._member, value))
        return type(value)(map(self._member, value)) if type(value) in (list, tuple) else value

    def _member(self, value: Any) -> Any:
        return self(value, keeps_identity=True)

    def _callable(self, value: Any, module: str) -> Any:
        """None for one that is called as it is."""
        if id(value) in stand_ins.OF_PYTHON:
            return stand_ins.OF_PYTHON[id(value)]
        if isinstance(value, type):
            is_scalar = value in np.sctypeDict.values() and is_traced_type(np.dtype(value))
            return stand_ins.for_scalar_type(value) if is_scalar else None
        is_recorded = isinstance(value, FunctionType) and value in FUNCTIONS
        if is_recorded or isinstance(value, np.ufunc) or module.startswith("numpy"):
            return stand_ins.for_numpy(value)
        if isinstance(body := getattr(value, "_body", None), FunctionType):  # one operator's body may call another
            return FunctionProxy(value, functools.partial(self._call_copy, body))
        if module.partition(".")[0] in LIBRARIES:
            return None
        if isinstance(value, CACHED_FUNCTION):
            return FunctionProxy(value, functools.partial(self._call_cached, value))
        if isinstance(value, FunctionType):
            return FunctionProxy(value, functools.partial(self._call_copy, value))
        return None

    def _call_cached(self, cached: Any, *arguments: Any, **keywords: Any) -> Any:
        """Its cache must not keep a stand-in."""
        if has_stand_in((arguments, keywords)):
            return self(cached.__wrapped__)(*arguments, **keywords)
        return self(cached(*arguments, **keywords))

    def _call_copy(self, function: Any, *arguments: Any, **keywords: Any) -> Any:
        """Stand-ins for types do not cross a call, since the other side may test them with ``is``."""
        code = vars(function).get("_own_code", function.__code__)  # as it was before any rewrite
        if bytecode.assigns_outer_name(code):  # a copy would assign to its own, unseen by other functions
            self.may_have_state = True
            return function(*arguments, **keywords)
        self.may_have_state |= bytecode.assigns_attribute(code)
        self._called.add(code)
        rebind = functools.partial(self, keeps_identity=bytecode.tests_identity(code))
        names = _Names(function.__globals__, rebind)
        # The body of a local class skips ``__missing__`` of the globals, and looks here.
        names["__builtins__"] = _Names(ChainMap(function.__globals__, function.__builtins__), rebind)
        load = function.__builtins__["__import__"]
        names["__builtins__"]["__import__"] = lambda *given, **named: rebind(load(*given, **named))
        names["__name__"] = function.__globals__.get("__name__")
        cells = tuple(_rebound_cell(cell, rebind) for cell in function.__closure__ or ())
        rebound = FunctionType(
            _traced_code(code, function.__globals__), names, function.__name__, rebind(function.__defaults__), cells
        )
        rebound.__kwdefaults__ = {name: rebind(value) for name, value in (function.__kwdefaults__ or {}).items()}
        if bytecode.tests_identity(code):  # so that a function is the same object, as an argument and as a global
            arguments, keywords = mapped((arguments, keywords), lambda x: rebind(x) if callable(x) else x)
        return mapped(rebound(*arguments, **keywords), original_of)


def _traced_code(code: CodeType, namespace: Mapping[str, Any]) -> CodeType:
    """A kernel of ``elementwise=True`` has no loops or branches, and the compiler's own functions need none."""
    if tracing().only_elementwise or is_compilers(namespace.get("__name__")):
        return code
    return rewritten_code(code, CONTROL_FLOW)


class ReboundSnapshot(Snapshot):
    """A copy of a snapshot for one pass, in which methods and objects too hold stand-ins for numpy and for arrays.

    It is the second choice, since a method that works on constants alone may do more with the real ones.
    """

    def __init__(self, source: Snapshot, rebind: Rebinding) -> None:
        self._source, self._rebind, self._tests_identity = source, rebind, False
        super().__init__(source.function)
        self._builtins.update(
            {name: rebind(x.original, self._tests_identity) for name, x in stand_ins.OF_BUILTINS.items()}
        )

    def _array(self, value: Any) -> Any:
        return self._rebind(value) if is_traced_type(value.dtype) else super()._array(value)

    def _function(self, function: Any) -> Any:
        made = super()._function(function)
        if made is not function and made.__code__ is function.__code__ and self._is_users(function.__globals__):
            self._tests_identity |= bytecode.tests_identity(function.__code__)
            made.__code__, made._own_code = _traced_code(function.__code__, function.__globals__), function.__code__
        return made

    def _shared(self, value: Any, module: str) -> Any:
        shared = super()._shared(value, module)
        return self._rebind(shared, keeps_identity=True) if module.partition(".")[0] == "numpy" else shared

    def _id(self, value: Any) -> int:
        return self._source._id(self._original_of(value))

    def _load(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        return self._source._import(name, *arguments, **keywords)


class _Names(dict[str, Any]):
    """A namespace that finds each stand-in when the code first asks for it."""

    def __init__(self, real: Mapping[str, Any], rebind: Callable[[Any], Any]) -> None:
        self._real, self._rebind = real, rebind

    def __missing__(self, name: str) -> Any:
        return self._rebind(self._real[name])


def _rebound_cell(cell: CellType, rebind: Callable[[Any], Any]) -> CellType:
    try:
        return CellType(rebind(cell.cell_contents))
    except ValueError:  # it is still empty
        return cell
