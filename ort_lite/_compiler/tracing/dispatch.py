"""The numpy functions that compile, and how a call finds each one's recording form."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ort_lite._compiler.tracing.assumptions import refuse
from ort_lite._compiler.tracing.handlers import refuse_if_trapping
from ort_lite._compiler.tracing.pairs import ON_PARTS
from ort_lite._compiler.tracing.recorded import Intercepting, Recorded

Function = TypeVar("Function", bound=Callable[..., Any])

FUNCTIONS: dict[Any, Callable[..., Any]] = {}
ELEMENTWISE: set[Any] = set()  # those that a body with elementwise=True may apply to its inputs
ALWAYS_RECORDED: set[Any] = set()  # numpy runs any other itself, if no argument is a stand-in
ONLY_ON_DATA: set[Any] = set()  # numpy runs these on constants too, since a routine's result would be no constant
OF_COMPLEX: dict[Any, Callable[..., Any] | None] = {}  # those that take complex arrays, with their form if it differs
TAKING_OUT = {
    *(np.sum, np.prod, np.mean, np.var, np.std, np.max, np.min, np.amax, np.amin, np.argmax, np.argmin, np.any, np.all),
    *(np.cumsum, np.cumprod, np.ufunc.reduce, np.ufunc.accumulate, np.dot, np.einsum, np.concatenate, np.stack),
    *(np.take, np.round, np.around),
}  # numpy's take ``out=``, and their recording forms leave that to the caller


def implements(
    *functions: Any, elementwise: bool = False, always: bool = False, on_data: bool = False
) -> Callable[[Function], Function]:
    def record(implementation: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(functions, implementation))
        ELEMENTWISE.update(functions if elementwise else ())
        ALWAYS_RECORDED.update(functions if always else ())
        ONLY_ON_DATA.update(functions if on_data else ())
        return implementation

    return record


def takes_complex(*functions: Any) -> None:
    OF_COMPLEX.update(dict.fromkeys(functions))


def _holds_complex(value: Any) -> bool:
    if type(value) in (list, tuple):
        return any(map(_holds_complex, value))
    if isinstance(value, Recorded) and value.real_type is not np.ndarray:
        return issubclass(value.real_type, complex | np.complexfloating)
    return isinstance(value, complex) or getattr(getattr(value, "dtype", None), "kind", "") == "c"


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict | slice):
        members = (value.start, value.stop, value.step) if isinstance(value, slice) else value
        for member in members.values() if isinstance(members, dict) else members:
            yield from leaves(member)
    else:
        yield value


def has_stand_in(value: Any) -> bool:
    return any(isinstance(leaf, Recorded) for leaf in leaves(value))


def title_of(function: Any) -> str:
    module = getattr(function, "__module__", None) or ""
    name = getattr(function, "__name__", repr(function))
    if module == "_operator":
        return "indexing"
    if getattr(function, "__objclass__", None) is np.ufunc:
        return f"np.ufunc.{name}"
    return f"np{module.removeprefix('numpy')}.{name}" if module.startswith("numpy") else name


_signature = functools.cache(inspect.signature)


def record_call(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    refuse_if_trapping()
    for leaf in leaves((arguments, keywords)):
        if isinstance(leaf, Intercepting):
            return FUNCTIONS[type(leaf)](function, arguments, keywords)
    if isinstance(function, np.ufunc) and function not in FUNCTIONS:
        return FUNCTIONS[np.ufunc](function, *arguments, **keywords)
    if function not in FUNCTIONS:
        refuse(title_of(function))
    implementation = FUNCTIONS[function]
    if _holds_complex([*arguments, *keywords.values()]):
        if function not in OF_COMPLEX:
            refuse(f"{title_of(function)} of a complex array", ON_PARTS)
        implementation = OF_COMPLEX[function] or implementation
    try:
        _signature(implementation).bind(*arguments, **keywords)
    except TypeError as error:
        refuse(f"this call of {title_of(function)} ({error})", "leave that argument out, or leave the body to numpy")
    return implementation(*arguments, **keywords)
