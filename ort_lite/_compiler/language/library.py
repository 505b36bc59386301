"""Python's built-ins, ``math`` and numpy's ufuncs, on the numbers of a kernel.

Unlike those of vectors, the functions that are not exact are the C library's, as they are in Python.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ort_lite._compiler.language import scalars, sequences
from ort_lite._compiler.language.tables import Table
from ort_lite._compiler.language.values import described, dtype_of, is_number, operand, typed
from ort_lite._compiler.vectors import lanes, trace
from ort_lite._compiler.vectors.trace import I32
from ort_lite._compiler.vectors.vector import FLOAT64, INT64, Vector, computed_as, intrinsic, larger, smaller

# LLVM knows that these leave errno alone, so it moves them out of loops.
_INTRINSICS = ("sqrt", "exp", "exp2", "log", "log2", "log10", "sin", "cos", "pow", "fabs", "copysign")
_OF_LIBM = (
    *("expm1", "log1p", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("cbrt", "hypot", "erf", "erfc", "gamma", "lgamma", "nextafter", "fmod"),
)
_UFUNCS_OF_LIBM = {
    getattr(np, title): name
    for name in (*_INTRINSICS, *_OF_LIBM)
    if hasattr(np, title := name.replace("a", "arc", 1) if name.startswith("a") else name)
}


def _numbers(name: str, given: tuple[Any, ...]) -> tuple[Any, ...]:
    if not all(map(is_number, given)):
        raise TypeError(f"{name}() takes numbers, not {described(given)}; numpy's functions take vectors")
    return given


def _floats(name: str, *given: Any) -> list[Vector]:
    dtype = scalars.widened(*_numbers(name, given))
    return [typed(number, dtype if dtype.kind == "f" else FLOAT64) for number in given]


def _in_c(name: str, *given: Any) -> Vector:
    if len(given) != (count := 2 if name in ("pow", "copysign", "atan2", "hypot", "nextafter", "fmod") else 1):
        raise TypeError(f"{name}() takes {count} numbers, not {len(given)}")
    operands = _floats(name, *given)
    if name in _INTRINSICS:
        return intrinsic(name, *operands)
    return lanes.through_libm("tgamma" if name == "gamma" else name, *operands)


def _log(number: Any, base: Any = None) -> Any:
    return _in_c("log", number) if base is None else _in_c("log", number) / _in_c("log", base)


def _pow(base: Any, exponent: Any) -> Any:
    if dtype_of(_numbers("pow", (base, exponent))[1]).kind in "bf":
        return _in_c("pow", base, exponent)
    return scalars.binary(operator.pow, typed(base, FLOAT64), exponent)


def _whole(ufunc: Any, number: Any) -> Any:
    (number,) = _numbers(ufunc.__name__, (number,))
    return (
        typed(ufunc(typed(number)), INT64) if dtype_of(number).kind == "f" else typed(number, scalars.widened(number))
    )


def _round(number: Any, ndigits: Any = None) -> Any:
    if ndigits is None:
        return typed(_whole(np.rint, number), INT64)
    (number,) = _floats("round", number)
    return typed(trace.call(_rounded, typed(number, FLOAT64), ndigits), number.dtype)


def _np_round(a: Any, decimals: Any = 0) -> Any:
    if not is_number(a):
        return np.round(a, decimals)
    rounded = trace.call(_rounded, typed(a, FLOAT64), decimals)
    if dtype_of(a).kind == "f":
        return rounded
    return np.where(typed(decimals) < 0, typed(rounded, INT64), typed(a, INT64))


def _rounded(number: Any, digits: Any) -> Any:
    if digits < 0:
        return np.rint(number / 10.0**-digits) * 10.0**-digits
    exact, rest = 10.0 ** min(digits, 22), 10.0 ** max(digits - 22, 0)  # a float64 holds no higher power of ten
    scaled = number * rest * exact
    return np.rint(scaled) / exact / rest if math.isfinite(scaled) else number


def _gcd(first: Any, second: Any) -> Any:
    dtype = scalars.widened(*_numbers("gcd", (first, second)))
    if dtype.kind == "f":
        raise TypeError("gcd() takes integers")
    found = trace.call(_euclid, typed(first, dtype), typed(second, dtype))
    return typed(found, dtype_of(first) if dtype_of(first) == dtype_of(second) else dtype)


def _euclid(first: Any, second: Any) -> Any:
    while second != 0:
        first, second = second, first % second
    return abs(first)


def _ldexp(number: Any, exponent: Any) -> Vector:
    (number,) = _floats("ldexp", number)
    held = typed(larger(smaller(typed(exponent, INT64), 2**16), -(2**16)), np.dtype(np.int32))
    name = "ldexp" if number.dtype == FLOAT64 else "ldexpf"
    return number.holding(trace.external(name, number.llvm_type, number.value, held.value))


def _frexp(number: Any) -> tuple[Vector, Vector]:
    (number,), slot = _floats("frexp", number), trace.stack_slot(I32)
    fraction = trace.external("frexp" if number.dtype == FLOAT64 else "frexpf", number.llvm_type, number.value, slot)
    return number.holding(fraction), Vector(np.dtype(np.int32), 0, trace.builder().load(slot))


def _scaled(factor: float, number: Any) -> Any:
    return _floats("degrees", number)[0] * factor


def _extreme(prefers: Any, *items: Any) -> Any:
    def choose(best: Any, candidate: Any) -> Any:
        is_better = prefers(candidate, best)
        if isinstance(is_better, Vector):
            return operand(np.where(is_better, candidate, best))
        return candidate if is_better else best

    return functools.reduce(choose, map(operand, items[0] if len(items) == 1 else items))


def _length(item: Any) -> Any:
    return item.length() if hasattr(item, "length") else len(item)


def _product(items: Any) -> Any:
    return items.product() if hasattr(items, "product") else functools.reduce(operator.mul, operand(items), 1)


def _sum(items: Any, start: Any = 0) -> Any:
    for item in items:
        start += item
    return start


def _position_in(table: Any, number: Any, is_right: bool) -> Any:
    low, high = 0, len(table)
    while low < high:
        middle = (low + high) >> 1
        item = table[middle]
        if is_right:
            is_before = item <= number or number != number
        else:
            is_before = item < number or (number != number and item == item)
        low, high = (middle + 1, high) if is_before else (low, middle)
    return low


def _searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    if not isinstance(a, np.ndarray | Table) or a.ndim != 1 or side not in ("left", "right"):
        raise TypeError("np.searchsorted takes a global array of one axis, a number, and a side of 'left' or 'right'")
    return trace.call(_position_in, a, *_numbers("searchsorted", (v,)), is_right=side == "right")


def _is_instance(value: Any, kind: Any) -> bool:
    if not is_number(value):
        return isinstance(value, kind)
    example = dtype_of(value).type(0)
    return isinstance(example, kind) or (example.dtype.name in ("bool", "int64") and isinstance(example.item(), kind))


def cast(kind: Any, value: Any = 0) -> Vector:
    """``np.float32(value)`` and the like. Floats that an integer type cannot hold become its nearest value."""
    if not is_number(value) and not isinstance(value, Vector):
        raise TypeError(f"{kind.__name__}() takes a number or a vector, not {described(value)}")
    return (value if isinstance(value, Vector) else typed(value)).astype(kind)


def ufunc_of_numbers(ufunc: np.ufunc, *numbers: Any) -> Any:
    """In numpy's types, but that an integer beside a float takes the float's."""
    if len(numbers) != ufunc.nin:
        raise TypeError(f"np.{ufunc.__name__} takes {ufunc.nin} numbers, not {len(numbers)}")
    dtypes = [*map(dtype_of, numbers)]
    if (floats := [dtype for dtype in dtypes if dtype.kind == "f"]) and ufunc is not np.ldexp:
        dtypes = [dtype if dtype.kind == "f" else floats[0] for dtype in dtypes]
    dtypes = [*map(computed_as, ufunc.resolve_dtypes((*dtypes, *[None] * ufunc.nout)))]
    operands = [*map(typed, numbers, dtypes)]
    if ufunc in _UFUNCS_OF_LIBM and dtypes[0].kind == "f":
        return _in_c(_UFUNCS_OF_LIBM[ufunc], *operands)
    return FUNCTIONS.get(ufunc, ufunc)(*operands)


def _of_floats(ufunc: Any) -> Callable[[Any], Any]:
    return lambda number: ufunc(*_floats(ufunc.__name__, number))


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(math, name): functools.partial(_in_c, name) for name in (*_INTRINSICS, *_OF_LIBM)},
    **{getattr(math, name): functools.partial(_whole, getattr(np, name)) for name in ("floor", "ceil", "trunc")},
    **{getattr(math, name): _of_floats(getattr(np, name)) for name in ("isnan", "isinf", "isfinite")},
    **dict.fromkeys((math.degrees, np.degrees, np.rad2deg), functools.partial(_scaled, 180 / math.pi)),
    **dict.fromkeys((math.radians, np.radians, np.deg2rad), functools.partial(_scaled, math.pi / 180)),
    **dict.fromkeys((math.gcd, np.gcd), _gcd),
    **dict.fromkeys((np.round, np.around), _np_round),
    **dict.fromkeys((math.ldexp, np.ldexp), _ldexp),
    math.frexp: _frexp,
    math.log: _log,
    math.pow: _pow,
    math.prod: _product,
    np.ndenumerate: lambda array: sequences.Zip((sequences.Positions.of(array.shape), array.ravel())),
    np.ndindex: sequences.Positions.of,
    np.searchsorted: _searchsorted,
    abs: lambda value: abs(operand(value)),
    enumerate: sequences.enumerated,
    isinstance: _is_instance,
    len: _length,
    max: functools.partial(_extreme, operator.gt),
    min: functools.partial(_extreme, operator.lt),
    range: sequences.Range.of,
    round: _round,
    slice: slice,
    sum: lambda *arguments: trace.call(_sum, *arguments),
    type: lambda value: dtype_of(value).type if is_number(value) else type(value),
    zip: lambda *parts: sequences.Zip(parts),
}
