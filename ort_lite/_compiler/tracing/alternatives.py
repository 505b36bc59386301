"""A value whose type depends on the data, as after ``best = 0`` and ``if x[i] > best: best = x[i]``.

A Python number and a numpy scalar follow different rules, so neither can stand for the other. An operation on an
``Either`` is therefore a branch that applies it to each option. Mostly the results have one type again.
"""

import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.reachability import is_compilers, package_of
from ort_lite._compiler.tracing.assumptions import assumptions, refuse
from ort_lite._compiler.tracing.dispatch import record_call
from ort_lite._compiler.tracing.numbers import BOOL, apply
from ort_lite._compiler.tracing.recorded import ARITHMETIC_METHODS, Intercepting, Recorded


@dataclass(frozen=True)
class Lost:
    """What a variable holds after a block that cannot hand its value on. Only reading it is refused."""

    what: str
    way_out: str

    def __bool__(self) -> NoReturn:
        refuse(self.what, self.way_out)


class Either(Intercepting):
    """Each option has a flag of rank 0, and exactly one flag is true."""

    def __init__(self, options: Iterable[tuple[Step, Any]]) -> None:
        self.options = tuple(options)

    @property
    def real_type(self) -> type:
        kind, *others = {_real_type(value) for _, value in self.options}
        return self.refuse_use() if others else kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        asker = sys._getframe(1).f_globals
        return Either if is_compilers(asker.get("__name__")) or package_of(asker) == "numpy" else self.real_type

    def refuse_use(self, *unused: Any) -> NoReturn:
        names = " or ".join(_title(value) for _, value in self.options)
        refuse(f"this use of a value whose type depends on the data ({names})", "give it one type on every path")

    def each(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """``function(option, *arguments)`` for the option that holds."""
        return record_call(lambda *given, **named: function(*given, **named), (self, *arguments), keywords)

    def sole(self) -> Any:
        """Its one option other than None, where None would be an error."""
        found = without(self, lambda value: value is None, TypeError, "'NoneType' object is not iterable")
        return self.refuse_use() if isinstance(found, Either) else found

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if any(callable(getattr(_real_type(value), name, None)) for _, value in self.options):
            return lambda *given, **named: self.each(lambda x, *a, **k: getattr(x, name)(*a, **k), *given, **named)
        return self.each(getattr, name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        return record_call(ufunc if method == "__call__" else getattr(ufunc, method), inputs, keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return record_call(function, arguments, keywords)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.each(operator.call, *arguments, **keywords)

    def __round__(self, digits: int | None = None) -> Any:
        return self.each(round, digits)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.sole())

    def __repr__(self) -> str:
        return "<a value from the data>" if self.is_only_shown(sys._getframe(1)) else self.refuse_use()

    __array__ = __bool__ = __len__ = __hash__ = __index__ = __int__ = __float__ = __contains__ = __copy__ = refuse_use


def _define(name: str, function: Callable[..., Any], is_reflected: bool = False) -> None:
    def applied(*operands: Any) -> Any:
        if name not in ("eq", "ne", "getitem", "setitem") and any(operand is None for operand in operands):
            raise TypeError(f"unsupported operand type for {name}: 'NoneType'")
        return function(*(reversed(operands) if is_reflected else operands))

    setattr(Either, f"__{name}__", lambda self, *others: self.each(applied, *others))


for _name in (*ARITHMETIC_METHODS, "matmul"):
    _define(f"r{_name}", getattr(operator, f"__{_name}__"), is_reflected=True)
    _define(f"i{_name}", getattr(operator, f"__i{_name}__"))
    _define(_name, getattr(operator, f"__{_name}__"))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "getitem", "setitem"):
    _define(_name, getattr(operator, _name))
_define("divmod", divmod)
_define("rdivmod", divmod, is_reflected=True)


def _real_type(value: Any) -> type:
    return value.real_type if isinstance(value, Recorded) else type(value)


def _title(value: Any) -> str:
    kind = _real_type(value)
    return f"{value.dtype} of rank {value.ndim}" if kind is np.ndarray else kind.__name__


def either(options: Iterable[tuple[Step, Any]]) -> Any:
    """The value itself, if there is only one."""
    merged: dict[int, tuple[Step, Any]] = {}
    for flag, value in options:
        merged[id(value)] = any_of([merged[id(value)][0], flag]) if id(value) in merged else flag, value
    return Either(merged.values()) if len(merged) > 1 else next(iter(merged.values()))[1]


def possible(value: Any) -> list[Any]:
    return [option for _, option in value.options] if isinstance(value, Either) else [value]


def any_of(flags: list[Step]) -> Step:
    first, *others = flags
    return apply(np.bitwise_or, BOOL, first, any_of(others)) if others else first


def without(value: Any, is_wrong: Callable[[Any], bool], error: type[Exception], message: str) -> Any:
    """A run in which it is one of the wrong options fails here."""
    if all(map(is_wrong, possible(value))):
        raise error(message)
    if not any(map(is_wrong, possible(value))):
        return value
    right = [(flag, option) for flag, option in value.options if not is_wrong(option)]
    assumptions().check(any_of([flag for flag, _ in right]), error, message)
    return either(right)
