"""What a variable of a kernel holds, and how two paths' values become one.

A value is a tree. Its leaves are ``Traced`` objects, which exist at run time, and any other Python objects, which are
constants. A value also serves as a type, whose leaves need hold nothing: ``unified((1, x), (2.5, x))`` is
``(float64, x)``.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

import numpy as np

from ort_lite._compiler.syntax.backend import UNBOUND
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.failure import fail_unless
from ort_lite._compiler.vectors.trace import I1, Traced
from ort_lite._compiler.vectors.vector import BOOL, FLOAT64, INT64, Vector, computed_as, constant, convert, scalar

UINT64 = np.dtype(np.uint64)
NO_ARRAYS = "a kernel makes no arrays, lists or strings; it has numbers, vectors, tuples, tensors and kernels.scratch"


class Composite:
    """A dataclass whose fields are values."""


@dataclass(frozen=True, eq=False)
class Maybe(Composite):
    """``item`` on some paths, and on the others ``absent``, which is None or UNBOUND."""

    absent: Any
    is_present: Vector
    item: Any

    def __iter__(self) -> Iterator[Any]:
        return iter(present(self))


@dataclass(frozen=True, eq=False)
class Complex(Composite):
    real: Any
    imag: Any


@dataclass(frozen=True, eq=False)
class Member(Composite):
    """Of an Enum of numbers."""

    kind: type
    value: Any


def unwrapped(value: Maybe) -> Any:
    """The kernel fails if it is absent."""
    problem = "TypeError: a value is None" if value.absent is None else "UnboundLocalError: a variable has no value"
    fail_unless(value.is_present, problem + trace.current().place)
    return value.item


def present(value: Any) -> Any:
    return unwrapped(value) if isinstance(value, Maybe) else value


def is_number(value: Any) -> bool:
    if isinstance(value, Vector):
        return not value.lanes
    return isinstance(value, int | float | np.integer | np.floating | np.bool_)


def dtype_of(number: Any) -> Any:
    if isinstance(number, Vector | np.generic):
        return computed_as(number.dtype)
    if isinstance(number, bool | float):
        return BOOL if isinstance(number, bool) else FLOAT64
    if not -(2**63) <= number < 2**64:
        raise OverflowError(f"{number} does not fit in 64 bits")
    return INT64 if number < 2**63 else UINT64


def typed(number: Any, dtype: Any = None) -> Vector:
    """As a scalar of its own type or of another, which it keeps beside other numbers."""
    own = number if isinstance(number, Vector) else constant(number, dtype_of(number))
    return convert(own, own.dtype if dtype is None else dtype)


def operand(value: Any) -> Any:
    """As inline code takes it. Only Python's integers and bools stay constants, since they may count lanes."""
    value = present(value)
    if is_number(value):
        return value if type(value) in (int, bool) else scalar(typed(value).value, dtype_of(value))
    return mapped(operand, value) if isinstance(value, tuple | slice) else value


def loosened(value: Any) -> Any:
    """Its type, if the numbers in it may be others."""
    if is_number(value):
        return scalar(None, dtype_of(value))
    return mapped(loosened, value) if isinstance(value, tuple) else value


def _members(value: Any) -> Sequence[Any]:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, Composite):
        return list(vars(value).values())
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    return (value.__func__, value.__self__) if isinstance(value, MethodType) else ()


def _like(value: Any, members: Sequence[Any]) -> Any:
    return type(value)(members) if type(value) in (tuple, list) else type(value)(*members)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    return _like(value, [*map(function, members)]) if (members := _members(value)) else value


def leaves(value: Any) -> list[Traced]:
    """Those that exist at run time."""
    return [value] if isinstance(value, Traced) else [leaf for member in _members(value) for leaf in leaves(member)]


def filled(kind: Any, contents: Iterator[Any]) -> Any:
    """A value of this type, with these LLVM values in its leaves."""
    if isinstance(kind, Traced):
        return kind.holding(next(contents))
    return mapped(lambda member: filled(member, contents), kind)


def contents_as(value: Any, kind: Any) -> list[Any]:
    """The LLVM values for the leaves of ``kind``, which is its type or a wider one."""
    if isinstance(kind, Traced):
        return [typed(value, kind.dtype).value if isinstance(kind, Vector) and not kind.lanes else value.value]
    if isinstance(kind, Maybe) and not _may_be(value, kind.absent):
        return [I1(1), *contents_as(value, kind.item)]
    if isinstance(kind, Maybe) and value is kind.absent:
        return [leaf.llvm_type(None) for leaf in leaves(kind)]
    if isinstance(kind, Complex) and is_number(value):
        value = Complex(value, False)
    pairs = zip(_members(value), _members(kind), strict=True)
    return [content for pair in pairs for content in contents_as(*pair)]


def type_key(value: Any) -> Any:
    """Equal for values of one type, whose constants are equal too."""
    if isinstance(value, Vector):
        return value.dtype.str, value.lanes
    if isinstance(value, Traced):
        return repr(value.key)  # numpy says that float64 equals None
    if isinstance(value, tuple | list) or _members(value):
        return type(value), *map(type_key, _members(value))
    return (type(value), repr(value)) if is_number(value) or isinstance(value, str | complex | np.dtype) else id(value)


def _may_be(value: Any, absent: Any) -> bool:
    return value is absent or (isinstance(value, Maybe) and value.absent is absent)


def unified(first: Any, second: Any) -> Any:
    """The narrowest type that holds both."""
    if first is second or type_key(first) == type_key(second):
        return first
    for absent in (UNBOUND, None):
        if _may_be(first, absent) or _may_be(second, absent):
            items = (side.item if _may_be(side, absent) else side for side in (first, second) if side is not absent)
            return Maybe(absent, scalar(None, BOOL), functools.reduce(unified, items))
    if is_number(first) and is_number(second):
        return scalar(None, np.promote_types(dtype_of(first), dtype_of(second)))
    if isinstance(first, Complex) or isinstance(second, Complex):
        first, second = (Complex(side, side) if is_number(side) else side for side in (first, second))
    if type(first) is type(second) and len(_members(first)) == len(_members(second)) > 0:
        return _like(first, [*map(unified, _members(first), _members(second))])
    raise TypeError(f"{described(first)} on one path, and {described(second)} on another")


def described(value: Any) -> str:
    if is_number(value):
        return str(dtype_of(value))
    if isinstance(value, tuple):
        return f"({', '.join(map(described, value))})"
    return getattr(value, "__name__", None) or repr(value)
