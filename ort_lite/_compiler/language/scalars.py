"""Python's operators on the numbers of a kernel. Their types are those that numba gives.

Integers widen to 64 bits, which are unsigned only if both operands are. A float32 stays one beside the types in
``_WITHIN_FLOAT32``, and any other mixture with a float is a float64. Integers wrap around, and no division traps.
"""

import operator
from typing import Any

import numpy as np

from ort_lite._compiler.language.values import UINT64, dtype_of, typed
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.vector import BOOL, FLOAT32, FLOAT64, INT64, OVERLOADS, Vector, intrinsic

_WITHIN_FLOAT32 = {np.dtype(scalar) for scalar in (np.bool_, np.int8, np.uint8, np.int16, np.float32)}
_ARITHMETIC = {
    operator.add: np.add,
    operator.sub: np.subtract,
    operator.mul: np.multiply,
    operator.truediv: np.true_divide,
    operator.floordiv: np.floor_divide,
    operator.mod: np.remainder,
    divmod: np.divmod,
}
_BITWISE = {operator.and_: np.bitwise_and, operator.or_: np.bitwise_or, operator.xor: np.bitwise_xor}
_SHIFTS = {operator.lshift: np.left_shift, operator.rshift: np.right_shift}
RELATIONS = {
    operator.lt: np.less,
    operator.le: np.less_equal,
    operator.eq: np.equal,
    operator.ne: np.not_equal,
    operator.ge: np.greater_equal,
    operator.gt: np.greater,
}
# These keep a count of lanes a constant.
_FOLDED = (operator.add, operator.sub, operator.mul, operator.floordiv)
_LARGEST_MULTIPLIED = 1 << 16  # a float's power beyond this is left to the C library


def widened(*numbers: Any) -> Any:
    """The type in which arithmetic on these is done."""
    dtypes = {dtype_of(number) for number in numbers}
    if any(dtype.kind == "f" for dtype in dtypes):
        return FLOAT32 if dtypes <= _WITHIN_FLOAT32 else FLOAT64
    return UINT64 if all(dtype.kind == "u" for dtype in dtypes) else INT64


def unary(function: Any, number: Any) -> Any:
    keeps_bool = function is operator.invert and dtype_of(number) == BOOL
    if function is operator.invert and dtype_of(number).kind == "f":
        raise TypeError(f"~ is not defined for {dtype_of(number)}")
    # An unsigned number is negated or inverted in its own width.
    narrow = keeps_bool or dtype_of(number).kind == "u"
    result = function(typed(number, None if narrow else widened(number)))
    return result if keeps_bool else typed(result, widened(number))


def binary(function: Any, left: Any, right: Any) -> Any:
    if function in RELATIONS:
        return _compare(function, left, right)
    if function is operator.pow:
        return _power(left, right)
    if function in _FOLDED and type(left) is type(right) is int and (right or function is not operator.floordiv):
        return (function(left, right) + 2**63) % 2**64 - 2**63
    dtype = widened(left, right)
    if function in _BITWISE and dtype_of(left) == dtype_of(right) == BOOL:
        dtype = BOOL
    elif function in _SHIFTS and dtype.kind != "f":
        dtype = widened(left)
    elif function is operator.truediv and dtype.kind != "f":
        dtype = FLOAT64
    ufunc = _ARITHMETIC.get(function) or _BITWISE.get(function) or _SHIFTS.get(function)
    if ufunc is None:
        raise TypeError(f"{function.__name__} is not defined for numbers")
    return OVERLOADS[ufunc](typed(left, dtype), typed(right, dtype))


def _compare(relation: Any, left: Any, right: Any) -> Any:
    if isinstance(left, int | float) and isinstance(right, int | float):
        return relation(left, right)
    dtypes = dtype_of(left), dtype_of(right)
    is_exact = {dtype.kind for dtype in dtypes} == {"i", "u"} and UINT64 in dtypes  # which no one type would be
    dtype = None if is_exact else np.promote_types(*dtypes)
    return OVERLOADS[RELATIONS[relation]](typed(left, dtype), typed(right, dtype))


def _power(base: Any, exponent: Any) -> Any:
    if dtype_of(exponent).kind == "f":
        return intrinsic("pow", *(typed(number, widened(base, exponent)) for number in (base, exponent)))
    is_float = dtype_of(base).kind == "f"
    base = typed(base, dtype_of(base) if is_float else widened(base, exponent))
    if type(exponent) is int and 0 <= exponent <= _LARGEST_MULTIPLIED:
        return _multiplied(typed(1, base.dtype), base, exponent)  # called from here, its loop unrolls
    return typed(trace.call(_float_power if is_float else _integer_power, base, typed(exponent, INT64)), base.dtype)


def _multiplied(product: Any, base: Any, count: Any) -> Any:
    while count > 0:
        if count & 1:
            product = product * base
        base, count = base * base, count >> 1
    return product


def _float_power(base: Vector, exponent: Any) -> Any:
    if not -_LARGEST_MULTIPLIED <= exponent <= _LARGEST_MULTIPLIED:
        return base ** float(exponent)
    product = _multiplied(base**0, base, abs(exponent))
    return 1.0 / product if exponent < 0 else product


def _integer_power(base: Any, exponent: Any) -> Any:
    """Of a negative exponent, the whole part. An infinite one is the lowest integer."""
    if exponent >= 0:
        return np.int64(_multiplied(base**0, base, exponent))
    if base == 1 or base == -1:
        return np.int64(base) if exponent & 1 else 1
    return 0 if base else -(2**63)
