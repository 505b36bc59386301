"""Python's builtins and ``math``, for numbers and arrays that only a run will show."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from types import CellType
from typing import Any

import numpy as np

from ort_lite._compiler.maths import erf, erfc
from ort_lite._compiler.program import steps
from ort_lite._compiler.syntax.backend import Variable
from ort_lite._compiler.tracing import iteration, numbers, pairs
from ort_lite._compiler.tracing.alternatives import Either, without
from ort_lite._compiler.tracing.array import Array, mapped
from ort_lite._compiler.tracing.branches import as_integer, distributed, scalar_kind
from ort_lite._compiler.tracing.carried import EVERY_EXIT
from ort_lite._compiler.tracing.control_flow import CONTROL_FLOW
from ort_lite._compiler.tracing.dispatch import implements, record_call
from ort_lite._compiler.tracing.handlers import tracing
from ort_lite._compiler.tracing.lists import GrowingList
from ort_lite._compiler.tracing.numbers import BOOL, FLOAT64, Number, python_type_of
from ort_lite._compiler.tracing.recorded import Recorded


def _as_number(value: Any) -> Any:
    return value.as_number() if isinstance(value, Array) and not value.sizes else value


def _int(*arguments: Any, **keywords: Any) -> Any:
    number = _as_number(arguments[0]) if len(arguments) == 1 and not keywords else None
    return math.trunc(number) if isinstance(number, Number) else int(*arguments, **keywords)


def _float(value: Any = 0.0) -> Any:
    number = _as_number(value)
    if not isinstance(number, Number):
        return float(value)
    if number.python_type is complex:
        raise TypeError("float() argument must be a string or a real number, not 'complex'")
    return Number(numbers.step_as(number, FLOAT64), ratio=number.ratio or numbers.exact_ratio(number))


def _complex(*arguments: Any, **keywords: Any) -> Any:
    parts = [*map(_as_number, arguments)]
    if keywords or not any(isinstance(x, Number) and steps.reads_data(x.step) for x in parts):
        return complex(*arguments, **keywords)
    if len(parts) == 1 or complex in map(python_type_of, parts):
        return parts[0] + (parts[1] * 1j if parts[1:] else 0j)
    return Number(pairs.pair(*(numbers.step_as(_float(part), FLOAT64) for part in parts)))


def _bool(value: Any = False) -> Any:
    if tracing().only_elementwise:
        return bool(value)
    return CONTROL_FLOW.settled(CONTROL_FLOW.truth(value))


def _len(value: Any) -> Any:
    if isinstance(value, GrowingList):
        return value.length
    if isinstance(value, iteration.OpenRange):
        return numbers.number_for(iter(value).length)
    return value.shape[0] if isinstance(value, Array) and value.sizes else len(value)


def _folded(items: Any, start: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """``functools.reduce``, as a loop where the items' count is open or large."""
    if not isinstance(items, Recorded) or tracing().only_elementwise:
        return functools.reduce(combine, items, start)
    total = Variable("the total", CellType(start), EVERY_EXIT)

    def turn(item: Any) -> None:
        total.value = combine(total.value, item)

    CONTROL_FLOW.iterate(items, turn, None, [total])
    return total.value


def _sum(items: Any, /, start: Any = 0) -> Any:
    return _folded(items, start, operator.add) if isinstance(items, Recorded) else sum(items, start)


def _extreme(choose: Any, *arguments: Any, **keywords: Any) -> Any:
    items, is_staged = arguments[0] if len(arguments) == 1 else arguments, not tracing().only_elementwise
    if is_staged and keywords.keys() == {"key"} and keywords["key"] is not None:
        best = _folded(items, None, functools.partial(_better_by_key, choose, keywords["key"]))
        return without(best, lambda pair: pair is None, ValueError, f"{choose.__name__}() of no items")[1]
    if is_staged and isinstance(items, Array | GrowingList) and not keywords:
        tracing().require(numbers.claim_of(_len(items) > 0), ValueError, f"{choose.__name__}() of no items")
        return _folded(items[1:], items[0], functools.partial(_better, choose))
    items = list(items)
    if keywords or not any(isinstance(item, Recorded) for item in items):
        return choose(items, **keywords)
    return functools.reduce(functools.partial(_better, choose), items)


def _better_by_key(choose: Any, key: Callable[[Any], Any], best: Any, item: Any) -> Any:
    """``best`` is None, or a key and its item."""
    other = key(item), item

    def better(one: Any) -> Any:
        if one is None:
            return other
        prefers_other = other[0] > one[0] if choose is max else other[0] < one[0]
        return CONTROL_FLOW.choose(CONTROL_FLOW.truth(prefers_other), lambda: other, lambda: one)

    return distributed(best, better)


def _better(choose: Any, one: Any, other: Any) -> Any:
    """Python keeps the first, with its type, unless the second is strictly better."""
    kinds = python_type_of(one), python_type_of(other)
    if not isinstance(one, Recorded) and not isinstance(other, Recorded):
        return choose(one, other)
    are_sizes = all(kinds) and None not in (numbers.size_of(one), numbers.size_of(other))
    if are_sizes or (all(kinds) and (kinds[0] is kinds[1] or tracing().only_elementwise)):
        return numbers.extreme(choose, one, other)
    if tracing().only_elementwise:
        return choose(one, other)
    prefers_other = other > one if choose is max else other < one
    if not any(kinds) and scalar_kind(one) and scalar_kind(other) and one.dtype == other.dtype:
        return np.where(prefers_other, other, one)[()]
    return CONTROL_FLOW.choose(CONTROL_FLOW.truth(prefers_other), lambda: other, lambda: one)


def _in_math(function: Any, ufunc: Any, *arguments: Any, **keywords: Any) -> Any:
    arguments = tuple(map(_as_number, arguments))
    are_real = all(python_type_of(argument) in (bool, int, float) for argument in arguments)
    if keywords or not are_real or not any(isinstance(argument, Number) for argument in arguments):
        return function(*arguments, **keywords)
    if function is math.log and len(arguments) == 2:
        return operator.truediv(*(_in_math(function, ufunc, argument) for argument in arguments))
    if len(arguments) != getattr(ufunc, "nin", 1):
        return function(*arguments)
    if ufunc in (np.isnan, np.isinf, np.isfinite, np.hypot):  # these never raise
        operands = (numbers.step_as(argument, FLOAT64) for argument in arguments)
        return Number(numbers.apply(ufunc, FLOAT64 if ufunc is np.hypot else BOOL, *operands))
    return numbers.in_math(ufunc, *arguments)


def _for_each_option(behaviour: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    for at, argument in enumerate(arguments):
        if isinstance(argument, Either):
            again = functools.partial(_for_each_option, behaviour, *arguments[:at])
            return distributed(argument, lambda x: again(x, *arguments[at + 1 :], **keywords), arguments)  # noqa: B023
    return behaviour(*arguments, **keywords)


def for_each_option(behaviour: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(_for_each_option, behaviour)


@implements(iteration.OpenRange)
def _with_range(function: Any, arguments: Any, keywords: Any) -> Any:
    def as_array(x: Any) -> Any:
        return record_call(np.arange, (x.start, x.stop, x.step), {}) if isinstance(x, iteration.OpenRange) else x

    given, named = mapped((tuple(arguments), dict(keywords)), as_array)
    return record_call(function, given, named)


def _ndindex(*shape: Any) -> Any:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    np.ndindex(*(0 if isinstance(size, Recorded) else min(size, 0) for size in sizes))  # for its errors
    return iteration.product(*map(iteration.any_range, sizes))


_MATH: dict[Any, Any] = {
    math.sqrt: np.sqrt, math.exp: np.exp, math.log: np.log, math.log2: np.log2, math.log10: np.log10,
    math.sin: np.sin, math.cos: np.cos, math.tan: np.tan, math.tanh: np.tanh, math.pow: np.power, math.erf: erf,
}  # fmt: skip
# Of sizes, Python itself computes these, to the bit.
_MATH_OF_DATA: dict[Any, Any] = {
    math.asin: np.arcsin, math.acos: np.arccos, math.atan: np.arctan, math.atan2: np.arctan2, math.sinh: np.sinh,
    math.cosh: np.cosh, math.asinh: np.arcsinh, math.acosh: np.arccosh, math.atanh: np.arctanh, math.expm1: np.expm1,
    math.log1p: np.log1p, math.exp2: np.exp2, math.cbrt: np.cbrt, math.hypot: np.hypot, math.fabs: np.absolute,
    math.copysign: np.copysign, math.fmod: np.fmod, math.erfc: erfc,
    math.isnan: np.isnan, math.isinf: np.isinf, math.isfinite: np.isfinite,
}  # fmt: skip


def _in_math_of_data(function: Any, ufunc: Any, *arguments: Any) -> Any:
    if any(isinstance(x, Array | Number) and steps.reads_data(x.step) for x in arguments):
        return _in_math(function, ufunc, *arguments)
    return function(*arguments)


_OF_ONE_TYPE: dict[Any, Callable[..., Any]] = {
    int: _int,
    float: _float,
    complex: _complex,
    bool: _bool,
    len: _len,
    **{function: for_each_option(function) for function in (math.floor, math.ceil, math.trunc)},
    math.radians: lambda x: _float(x) * (math.pi / 180),
    math.degrees: lambda x: _float(x) * (180 / math.pi),
    **{function: functools.partial(_in_math, function, ufunc) for function, ufunc in _MATH.items()},
    **{function: functools.partial(_in_math_of_data, function, ufunc) for function, ufunc in _MATH_OF_DATA.items()},
}
BEHAVIOURS: dict[Any, Callable[..., Any]] = {
    **{function: for_each_option(behaviour) for function, behaviour in _OF_ONE_TYPE.items()},
    min: functools.partial(_extreme, min),
    max: functools.partial(_extreme, max),
    sum: _sum,
    range: lambda *arguments: iteration.any_range(*map(as_integer, arguments)),
    itertools.product: iteration.product,
    itertools.count: iteration.counter,
    np.ndindex: _ndindex,
    issubclass: issubclass,
}
