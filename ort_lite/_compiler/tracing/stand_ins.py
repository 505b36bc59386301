"""What a traced body gets in place of the functions that would insist on real arrays and numbers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ort_lite._compiler import type_tests
from ort_lite._compiler.maths import erf
from ort_lite._compiler.program import steps
from ort_lite._compiler.tracing import numbers
from ort_lite._compiler.tracing.array import Array, call, leaves, mapped, result, with_numpy
from ort_lite._compiler.tracing.concatenation import Joiner
from ort_lite._compiler.tracing.creation import GridIndexer
from ort_lite._compiler.tracing.dispatch import ALWAYS_RECORDED, Recorded, implements
from ort_lite._compiler.tracing.elementwise import step_as
from ort_lite._compiler.tracing.numbers import FLOAT64, Number, python_type_of


class FunctionProxy:
    """It is called in place of ``original``, and otherwise passes for it."""

    def __init__(self, original: Any, behaviour: Callable[..., Any]) -> None:
        self.original, self._behaviour = original, behaviour

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._behaviour(*mapped(arguments, original_of), **mapped(keywords, original_of))

    def __getattr__(self, name: str) -> Any:
        if name == "dtype" and isinstance(self.original, type):  # by which numpy accepts it as a type
            return np.dtype(self.original)
        member = getattr(self.original, name)
        return for_numpy(member) if isinstance(self.original, np.ufunc) and callable(member) else member

    def __eq__(self, other: object) -> bool:
        return bool(self.original == original_of(other))

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, self.original) or (
            isinstance(value, Recorded) and issubclass(value.real_type, self.original)
        )

    def __hash__(self) -> int:
        return hash(self.original)

    def __or__(self, other: Any) -> Any:
        return self.original | original_of(other)

    def __ror__(self, other: Any) -> Any:
        return other | self.original

    def __repr__(self) -> str:
        return repr(self.original)


def original_of(value: Any) -> Any:
    return value.original if isinstance(value, FunctionProxy) else value


def for_numpy(function: Any) -> FunctionProxy:
    """numpy's own protocols miss a call with no array among its arguments, as in ``np.zeros(x.shape)``."""

    def behaviour(*arguments: Any, **keywords: Any) -> Any:
        given = list(leaves((arguments, keywords)))
        if function in ALWAYS_RECORDED or any(isinstance(value, Recorded) for value in given):
            return call(function, arguments, keywords)
        return with_numpy(function, arguments, keywords)

    return FunctionProxy(function, behaviour)


def for_scalar_type(kind: type) -> FunctionProxy:
    def behaviour(*arguments: Any) -> Any:
        if not any(isinstance(value, Recorded) for value in leaves(arguments)):
            return with_numpy(kind, arguments, {})
        return result(step_as(arguments[0], np.dtype(kind)))

    return FunctionProxy(kind, behaviour)


def _as_number(value: Any) -> Any:
    """A numpy scalar that sizes settle, such as ``np.sqrt(n)``, as a Python number."""
    if not isinstance(value, Array) or value.sizes or value.step.is_known:
        return value
    if numbers.reads_input(value.step):
        return value
    return Number(steps.cast(value.step, np.dtype({"b": bool, "f": float}.get(value.dtype.kind, int))))


def _int(*arguments: Any) -> Any:
    number = _as_number(arguments[0]) if len(arguments) == 1 else None
    return math.trunc(number) if isinstance(number, Number) else int(*arguments)


def _float(value: Any = 0.0) -> Any:
    number = _as_number(value)
    if not isinstance(number, Number):
        return float(value)
    return Number(numbers.step_as(number, FLOAT64), ratio=number.ratio or numbers.exact_ratio(number))


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Array) and value.sizes else len(value)


@implements(np.iterable)
def _iterable(y: Any) -> bool:
    return bool(y.sizes) if isinstance(y, Array) else not isinstance(y, Recorded) or y.real_type is np.ndarray


def _extreme(choose: Any, *arguments: Any, **keywords: Any) -> Any:
    items = list(arguments[0] if len(arguments) == 1 else arguments)
    if keywords or not any(isinstance(item, Number) for item in items) or not all(map(python_type_of, items)):
        return choose(items, **keywords)
    return functools.reduce(functools.partial(numbers.extreme, choose), items)


def _in_math(function: Any, ufunc: Any, *arguments: Any) -> Any:
    arguments = tuple(map(_as_number, arguments))
    is_recorded = len(arguments) == getattr(ufunc, "nin", 1) and all(map(python_type_of, arguments))
    if is_recorded and any(isinstance(argument, Number) for argument in arguments):
        return numbers.in_math(ufunc, *arguments)
    return function(*arguments)


_MATH: dict[Any, Any] = {
    math.sqrt: np.sqrt, math.exp: np.exp, math.log: np.log, math.log2: np.log2, math.log10: np.log10,
    math.sin: np.sin, math.cos: np.cos, math.tan: np.tan, math.tanh: np.tanh, math.pow: np.power, math.erf: erf,
}  # fmt: skip
_BEHAVIOURS: dict[Any, Callable[..., Any]] = {
    int: _int,
    float: _float,
    len: _len,
    min: functools.partial(_extreme, min),
    max: functools.partial(_extreme, max),
    issubclass: issubclass,
    **{function: functools.partial(_in_math, function, ufunc) for function, ufunc in _MATH.items()},
}
OF_PYTHON: dict[int, Any] = {
    id(original): FunctionProxy(original, behaviour) for original, behaviour in _BEHAVIOURS.items()
}
OF_PYTHON |= type_tests.OF_BUILTINS
OF_INDEXERS: dict[int, Any] = {id(grid): GridIndexer(grid) for grid in (np.mgrid, np.ogrid)}
OF_INDEXERS |= {id(np.r_): Joiner(makes_columns=False), id(np.c_): Joiner(makes_columns=True)}
