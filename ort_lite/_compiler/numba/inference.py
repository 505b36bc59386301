"""Type inference for kernels: an operation on our objects is typed by tracing it into a throwaway function."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import errors, types, typing

from ort_lite._compiler.numba.conversions import CompileTime, RunTime, from_numba, is_ours, substitute, type_of
from ort_lite._compiler.vectors import trace

_BUILT_INS = (min, max, abs, int, float)
_FOLDED = (operator.add, operator.sub, operator.mul, operator.floordiv)


def is_traced(function: Any, operands: Sequence[Any]) -> bool:
    """Whether a call, with ``function`` a numba type or an operator, is ours rather than numba's."""
    if is_ours(function) or any(map(is_ours, operands)):
        return not isinstance(function, types.Dispatcher)
    key = getattr(function, "typing_key", function)
    # Folding keeps a count of lanes constant through arithmetic; numba compiles these built-ins slowly.
    is_constant = all(isinstance(operand, types.IntegerLiteral) for operand in operands)
    return any(key is ours for ours in (*_BUILT_INS, *(_FOLDED if is_constant else ())))


def apply(function: Any, *arguments: Any, **constants: Any) -> Any:
    function = substitute(function)
    if getattr(function, "__module__", "").startswith("numpy"):
        return function(*arguments, **constants)
    return trace.call(function, *arguments, **constants)


def without_mutation(function: Any) -> Any:
    """Vectors are values, so ``+=`` makes a new one."""
    name = getattr(function, "__name__", "")
    is_in_place = getattr(operator, name, None) is function and hasattr(int, f"__r{name[1:]}__") and name[0] == "i"
    return getattr(operator, f"__{name[1:]}__") if is_in_place else function


class TypingContext(typing.Context):
    unit: trace.Unit
    target_context: Any

    def start(self, unit: trace.Unit, target_context: Any) -> None:
        self.unit, self.target_context = unit, target_context
        self._results: dict[Any, Any] = {}

    def resolve_value_type(self, value: Any) -> Any:
        if isinstance(value, np.dtype) or value is math.prod or value is np.float16:
            return CompileTime(value)
        is_numpys = (getattr(value, "__module__", None) or "").startswith(("numpy", "numba"))
        if isinstance(value, FunctionType) and not is_numpys:
            return CompileTime(value)
        if hasattr(value, "py_func") and not isinstance(value, ModuleType):  # decorated with numba.njit
            return CompileTime(value.py_func)
        if isinstance(value, type) and issubclass(value, np.generic) and value not in np.sctypeDict.values():
            return CompileTime(value)
        return super().resolve_value_type(value)

    def resolve_function_type(self, function: Any, arguments: Sequence[Any], keywords: Any) -> Any:
        keywords = dict(keywords)
        if isinstance(function, str) or not is_traced(function, [*arguments, *keywords.values()]):
            if keywords or not all(isinstance(argument, types.Number | types.Boolean) for argument in arguments):
                return super().resolve_function_type(function, arguments, keywords)
            return self._resolve_arithmetic(function, tuple(arguments))
        if not isinstance(function, types.Type):
            function = CompileTime(function)
        result = self._try(
            lambda called, *rest, **named: apply(without_mutation(called), *rest, **named),
            (function, *arguments),
            keywords,
        )
        return typing.signature(result, *arguments, *keywords.values())

    @functools.cache  # noqa: B019 (there is one context, and it stays)
    def _resolve_arithmetic(self, function: Any, arguments: tuple[Any, ...]) -> Any:
        """numba searches all its templates anew for every ``+``, which would double the time to compile."""
        return super().resolve_function_type(function, arguments, {})

    def resolve_getattr(self, owner: Any, name: str) -> Any:
        if not is_ours(owner):
            return super().resolve_getattr(owner, name)
        if name == "__call__":
            return None
        return self._try(getattr, (owner, CompileTime(name)), {})

    def resolve_static_getitem(self, value: Any, index: Any) -> Any:
        return None if is_ours(value) else super().resolve_static_getitem(value, index)

    def resolve_static_setitem(self, owner: Any, position: Any, value: Any) -> Any:
        return None if is_ours(owner) else super().resolve_static_setitem(owner, position, value)

    def resolve_setitem(self, owner: Any, position: Any, value: Any) -> Any:
        if not isinstance(owner, RunTime):
            return super().resolve_setitem(owner, position, value)
        return self.resolve_function_type(operator.setitem, (owner, position, value), {})

    def _try(self, operation: Callable[..., Any], operands: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        key = operation.__name__, tuple(operands), tuple(keywords.items())
        if key not in self._results:
            with trace.new_function(self.unit, ir.Module(), "trial", []):
                try:
                    named = {name: self._stand_in(operand) for name, operand in keywords.items()}
                    self._results[key] = type_of(operation(*map(self._stand_in, operands), **named))
                except Exception as error:  # the types may still widen, and numba then asks again
                    raise errors.TypingError(str(error)) from error
        return self._results[key]

    def _stand_in(self, numba_type: Any) -> Any:
        slot = trace.stack_slot(self.target_context.get_value_type(numba_type))
        return from_numba(self.target_context, trace.builder().load(slot), numba_type)
