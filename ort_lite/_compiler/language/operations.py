"""What the operators, subscripts, attributes and calls of a kernel's function do, for each kind of value."""

import functools
import operator
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from ort_lite._compiler.language import complexes, library, scalars, sequences
from ort_lite._compiler.language.tables import Table, item_of_array, variable
from ort_lite._compiler.language.values import (
    NO_ARRAYS,
    Composite,
    Maybe,
    Member,
    described,
    dtype_of,
    is_number,
    leaves,
    operand,
    present,
    typed,
)
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.trace import Traced
from ort_lite._compiler.vectors.vector import BOOL, Vector

_UNARY = (operator.neg, operator.pos, operator.invert)
_BINARY = "add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor matmul lt le eq ne ge gt"
_OPERATORS = {
    **{function: function for function in (*_UNARY, *(getattr(operator, name) for name in _BINARY.split()), divmod)},
    pow: operator.pow,
}
_CASTS: dict[Any, Any] = {int: np.int64, float: np.float64}


def truth(value: Any) -> Any:
    """A bool, or a scalar of that type."""
    if isinstance(value, Maybe):
        return value.is_present & truth(value.item)
    if isinstance(value, Vector) and value.lanes:
        raise TypeError("a condition must be a scalar; reduce a vector with simd.any_of")
    if isinstance(value, Vector):
        return typed(value, BOOL)
    if complexes.is_complex(value):
        return operate(operator.ne, value, 0)
    if isinstance(value, Traced | Composite):
        raise TypeError(f"{described(value)} is neither true nor false")
    return bool(value)


def negation(condition: Any) -> Any:
    return ~condition if isinstance(condition, Vector) else not condition


def identical(left: Any, right: Any) -> Any:
    for one, other in ((left, right), (right, left)):
        if isinstance(one, Maybe):
            return negation(one.is_present) if other is None else one.is_present & identical(one.item, other)
    if is_number(left) and is_number(right):
        return dtype_of(left) == dtype_of(right) and operate(operator.eq, left, right)
    if isinstance(left, Member) or isinstance(right, Member):
        left, right = variable((left, right))
        return getattr(left, "kind", 0) is getattr(right, "kind", 0) and operate(operator.eq, left.value, right.value)
    if leaves(left) and leaves(right):
        raise TypeError(f"'is' compares with None, a number or a constant, not with {described(right)}")
    return left is right


def operate(function: Any, *operands: Any) -> Any:
    if function in (operator.eq, operator.ne) and any(isinstance(value, Member | None) for value in operands):
        return identical(*operands) if function is operator.eq else negation(identical(*operands))
    operands = tuple(map(present, operands))
    if all(map(is_number, operands)):
        return scalars.unary(function, *operands) if function in _UNARY else scalars.binary(function, *operands)
    if complexes.concerns(function, operands):
        return complexes.apply(function, *operands)
    if function in scalars.RELATIONS and all(isinstance(value, tuple) for value in operands):
        return _compare_tuples(function, *operands)
    if any(isinstance(value, np.ndarray | Composite) for value in operands):
        raise TypeError(NO_ARRAYS)
    return function(*map(operand, operands)) if any(isinstance(x, Traced) for x in operands) else function(*operands)


def _compare_tuples(relation: Any, left: tuple[Any, ...], right: tuple[Any, ...]) -> Any:
    """The first pair that differs decides, or else the lengths."""
    outcome = relation(len(left), len(right))
    for pair in reversed([*zip(left, right, strict=False)]):
        differ = operate(operator.ne, *pair)
        outcome = (differ & operate(relation, *pair)) | (negation(differ) & outcome)
    return outcome


def contains(container: Any, item: Any) -> Any:
    container = present(container)
    if isinstance(container, sequences.Range):
        return container.holds(present(item))
    if isinstance(container, np.ndarray | Table):
        return trace.call(_is_among, container, item)
    if not isinstance(container, tuple | frozenset):
        return operand(item) in container
    members = container if isinstance(container, tuple) else sorted(container, key=repr)
    return functools.reduce(operator.or_, (operate(operator.eq, item, member) for member in members), False)


def _is_among(table: Any, number: Any) -> bool:
    found = False
    for item in table:
        found |= item == number
    return found


def attribute(owner: Any, name: str) -> Any:
    owner = present(owner)
    if is_number(owner):
        parts = {"real": owner, "imag": typed(0, dtype_of(owner)), "item": trace.inline(lambda: owner)}
        return parts[name] if name in parts else getattr(typed(owner), name)
    if complexes.is_complex(owner) and name == "conjugate":
        return functools.partial(np.conjugate, owner)
    if isinstance(owner, tuple) and name == "index":
        return functools.partial(_position_of, owner)
    return owner.ravel() if isinstance(owner, np.ndarray) and name == "flat" else getattr(owner, name)


def _position_of(items: tuple[Any, ...], wanted: Any) -> int:
    for position, item in enumerate(items):
        if item == wanted:
            return position
    raise ValueError("tuple.index(x): x not in tuple")


def item_of(owner: Any, position: Any) -> Any:
    owner, position = present(owner), present(position)
    if isinstance(owner, bytes):
        owner = np.frombuffer(owner, np.uint8)
    if isinstance(owner, np.ndarray):
        return item_of_array(owner, operand(position))
    if isinstance(owner, tuple) and isinstance(position, str):  # a record of a structured array
        return getattr(owner, position)
    if isinstance(owner, Traced | Table):
        return owner[operand(position)]  # type: ignore[index]
    if isinstance(owner, tuple) and isinstance(position, Vector):
        return sequences.picked(owner, position)
    if leaves(position):
        raise TypeError(f"{described(owner)} takes only a constant here")
    return owner[position]


def set_item(owner: Any, position: Any, value: Any) -> None:
    if not isinstance(owner := present(owner), Traced):
        raise TypeError(f"a kernel can write only to a tensor, not to {type(owner).__name__}; see kernels.scratch")
    operator.setitem(owner, operand(position), operand(value))  # type: ignore[call-overload]


def invoke(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    function = getattr(function, "py_func", function)  # one that a just-in-time compiler has decorated
    if isinstance(function, functools.partial):
        return invoke(function.func, *function.args, *arguments, **function.keywords | keywords)
    is_numpys = (getattr(function, "__module__", None) or "").startswith("numpy")
    if isinstance(function, MethodType) and not isinstance(function.__self__, Traced):
        return invoke(function.__func__, function.__self__, *arguments, **keywords)
    if isinstance(function, FunctionType | MethodType) and not is_numpys:
        if isinstance(function, MethodType) or trace.is_inline(function):
            return function(*map(operand, arguments), **{name: operand(value) for name, value in keywords.items()})
        return trace.call(function, *arguments, **keywords)
    if isinstance(function, type) and issubclass(function, tuple | BaseException):
        return function(*arguments, **keywords)
    if function is bool:
        return truth(*arguments)
    arguments = tuple(map(present, arguments))
    if function in _OPERATORS:
        return operate(_OPERATORS[function], *arguments)
    if complexes.concerns(function, arguments) and not keywords:
        return complexes.apply(function, *arguments)
    if function in _CASTS or (isinstance(function, type) and issubclass(function, np.number | np.bool_)):
        return library.cast(_CASTS.get(function, function), *arguments)
    if isinstance(function, np.ufunc) and not keywords and all(map(is_number, arguments)):
        return library.ufunc_of_numbers(function, *arguments)
    if function in library.FUNCTIONS:
        return library.FUNCTIONS[function](*arguments, **keywords)
    if is_numpys or isinstance(getattr(function, "__self__", None), np.ndarray):
        return _invoke_numpy(function, arguments, keywords)
    title = getattr(function, "__name__", None) or described(function)
    raise TypeError(f"{title} cannot be called: a kernel cannot print or use Python's objects, and {NO_ARRAYS}")


def _invoke_numpy(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """On vectors, or on constants, as in ``np.finfo(x.dtype)`` and ``TABLE.max()``."""
    if leaves((arguments, *keywords.values())):
        return function(*map(operand, arguments), **{name: operand(value) for name, value in keywords.items()})
    owner = getattr(function, "__self__", None)
    if "random" in (getattr(function, "__module__", None) or type(owner).__module__):
        raise TypeError("a kernel has no random numbers; pass them as an input, or compute them from a seed")
    if isinstance(owner, np.ndarray):  # a method must not change the user's array
        function = getattr(_read_only(owner), function.__name__)
    result = function(*map(_read_only, arguments), **{name: _read_only(value) for name, value in keywords.items()})
    if isinstance(result, np.ndarray) and not any(isinstance(value, np.ndarray) for value in (owner, *arguments)):
        raise TypeError(NO_ARRAYS)
    return result


def _read_only(value: Any) -> Any:
    return np.broadcast_to(value, value.shape) if isinstance(value, np.ndarray) else value
