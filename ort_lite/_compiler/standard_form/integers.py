"""Bits, shifts, and exact quotients and powers. No divisor is ever 0 or -1, on which a processor can trap."""

import functools
from typing import Any

import numpy as np

from ort_lite._compiler.standard_form.arithmetic import arithmetic
from ort_lite._compiler.standard_form.values import BOOL, Value, implements, where

_OPSET_WITH_BITWISE = 18


def _bitwise(logic: str, left: Value, right: Value) -> Any:
    if left.dtype == BOOL:
        return left.call(logic, right)
    if left.opset >= _OPSET_WITH_BITWISE:
        return left.call(f"Bitwise{logic}", right)
    for x, mask in ((left, right.number), (right, left.number)):
        if logic == "And" and mask is not None and 0 <= mask < np.iinfo(x.dtype).max and mask & (mask + 1) == 0:
            return x % (mask + 1)
    raise NotImplementedError(f"np.bitwise_{logic.lower()} of integers needs opset {_OPSET_WITH_BITWISE}")


implements(np.bitwise_and)(functools.partial(_bitwise, "And"))
implements(np.bitwise_or)(functools.partial(_bitwise, "Or"))
implements(np.bitwise_xor)(functools.partial(_bitwise, "Xor"))
implements(np.invert)(lambda x: x.call("Not") if x.dtype == BOOL else ~x.dtype.type(0) - x)


def _shifted(direction: str, x: Value, count: Value) -> Any:
    """With zeros shifted in. BitShift takes only unsigned types, and counts below their width."""
    width = 8 * x.dtype.itemsize
    unsigned = np.dtype(np.uint32 if width == 16 else f"u{x.dtype.itemsize}")
    count = count.cast(unsigned)
    if count.array is not None and (count.array < width).all():
        return x.cast(unsigned).call("BitShift", count, direction=direction).cast(x.dtype)
    moved = x.cast(unsigned).call("BitShift", count % width, direction=direction)
    return (moved * (count < width).cast(unsigned)).cast(x.dtype)


implements(np.left_shift)(functools.partial(_shifted, "LEFT"))


@implements(np.right_shift)
def _right_shift(x: Value, count: Value) -> Any:
    if x.dtype.kind == "u":
        return _shifted("RIGHT", x, count)
    is_negative = x < 0
    moved = _shifted("RIGHT", where(is_negative, ~x, x), count)
    return where(is_negative, ~moved, moved)


def _traps(divisor: Value) -> Any:
    return (divisor == 0) | (divisor == -1) if divisor.dtype.kind == "i" else divisor == 0


def _is_safe(divisor: Value) -> bool:
    return divisor.array is not None and not _traps(divisor).array.any()


def _safe(divisor: Value) -> Any:
    return divisor if _is_safe(divisor) else where(_traps(divisor), 1, divisor)


def remainder(left: Value, right: Value) -> Value:
    return left.call("Mod", _safe(right))


def fmod(left: Value, right: Value) -> Any:
    """The runtime's own goes through float64. It would also rewrite ``1 / x * x``, so a negation parts the two."""
    return left + -arithmetic("Div", left, _safe(right)) * _safe(right)


def floor_divide(left: Value, right: Value) -> Any:
    quotient: Any = arithmetic("Div", left, _safe(right))
    if left.dtype.kind == "i":
        was_rounded_up = remainder(left, right) != fmod(left, right)
        quotient = quotient - was_rounded_up.cast(left.dtype)
    return quotient if _is_safe(right) else where(_traps(right), left * right, quotient)


def reciprocal(x: Value) -> Any:
    of_zero = np.reciprocal(x.dtype.type(0))  # numpy casts an infinity here, so it depends on the type
    return where(x == 0, of_zero, where(abs(x) == 1, x, 0))


def power(x: Value, exponent: Value) -> Any:
    """By squaring, since the runtime's Pow goes through float64."""
    squares: list[Any] = [x]
    for _ in range(np.iinfo(x.dtype).max.bit_length() - 1):
        squares.append(squares[-1] * squares[-1])
    if (known := exponent.number) is not None:
        factors = [square for bit, square in enumerate(squares) if known >> bit & 1] or [x * 0 + 1]
    else:
        unsigned = exponent.cast(f"u{x.dtype.itemsize}")
        count = len(squares) if unsigned.array is None else int(unsigned.array.max(initial=1)).bit_length()
        factors = [where((unsigned >> bit) % 2 == 1, square, 1) for bit, square in enumerate(squares[:count])]
    return functools.reduce(np.multiply, factors)
