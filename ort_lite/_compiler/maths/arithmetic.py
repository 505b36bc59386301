"""numpy's exact functions, on vectors."""

from typing import Any

import numpy as np
from llvmlite import ir

from ort_lite._compiler.maths import floats
from ort_lite._compiler.vectors.trace import builder
from ort_lite._compiler.vectors.vector import (
    BOOL,
    Vector,
    convert,
    floating,
    implements,
    intrinsic,
    larger,
    saturated,
    smaller,
    unify,
    where,
)

implements(np.positive)(lambda x: x)
implements(np.square)(lambda x: x * x)
implements(np.isnan)(lambda x: x != x)
implements(np.isinf)(lambda x: abs(x) == np.inf)
implements(np.isfinite)(lambda x: abs(x) < np.inf)
implements(np.logical_not)(lambda x: x == 0)
implements(np.logical_and)(lambda left, right: (left != 0) & (right != 0))
implements(np.logical_or)(lambda left, right: (left != 0) | (right != 0))
implements(np.logical_xor)(lambda left, right: (left != 0) ^ (right != 0))
implements(np.fabs)(lambda x: intrinsic("fabs", *floating(x)))
implements(np.copysign)(floats.copysign)
implements(np.sqrt)(lambda x: intrinsic("sqrt", *floating(x)))
implements(np.zeros_like)(lambda x: convert(0, x.dtype, x.lanes))
implements(np.ones_like)(lambda x: convert(1, x.dtype, x.lanes))


@implements(np.negative)
def _negative(x: Vector) -> Vector:
    return x.holding(builder().fneg(x.value)) if x.dtype.kind == "f" else 0 - x


@implements(np.invert)
def _invert(x: Vector) -> Vector:
    return x ^ ~x.dtype.type(0)


@implements(np.left_shift)
def _left_shift(x: Any, count: Any) -> Vector:
    return _shift(builder().shl, x, count)


@implements(np.right_shift)
def _right_shift(x: Any, count: Any) -> Vector:
    x, count = unify(x, count)
    if x.dtype.kind == "u":
        return _shift(builder().lshr, x, count)
    count = where(_shifts_everything(count), 8 * x.dtype.itemsize - 1, count)
    return x.holding(builder().ashr(x.value, count.value))


def _shift(instruction: Any, x: Any, count: Any) -> Vector:
    x, count = unify(x, count)
    return where(_shifts_everything(count), 0, x.holding(instruction(x.value, count.value)))


def _shifts_everything(count: Vector) -> Vector:
    if count.dtype.kind not in "iu":
        raise TypeError(f"only integers can be shifted, not {count.dtype}")
    return (count < 0) | (count >= 8 * count.dtype.itemsize)


@implements(np.absolute)
def _absolute(x: Vector) -> Vector:
    if x.dtype.kind == "f":
        return intrinsic("fabs", x)
    return x if x.dtype == BOOL else x.holding(where(x < 0, -x, x).value)


@implements(np.signbit)
def _signbit(operand: Any) -> Vector:
    (x,) = floating(operand)
    return floats.bits_of(x) < 0


@implements(np.heaviside)
def _heaviside(operand: Any, at_zero: Any) -> Vector:
    x, at_zero = floating(operand, at_zero)
    return where(x == 0, at_zero, where(x > 0, 1, where(x < 0, 0, x)))


@implements(np.sign)
def _sign(x: Vector) -> Vector:
    return where(x != x, x, (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype))


@implements(np.maximum)
def _maximum(left: Any, right: Any) -> Vector:
    left, right = unify(left, right)
    if floats.has_extremes_that_keep_nan(left):
        return intrinsic("maximum", left, right)
    if isinstance(right.value, ir.Constant):  # the test for NaN then costs nothing
        return where((right != right) | (left <= right), right, left)
    return where(left != left, left, larger(left, right))


@implements(np.minimum)
def _minimum(left: Any, right: Any) -> Vector:
    left, right = unify(left, right)
    if floats.has_extremes_that_keep_nan(left):
        return intrinsic("minimum", left, right)
    if isinstance(right.value, ir.Constant):
        return where((right != right) | (left >= right), right, left)
    return where(left != left, left, smaller(left, right))


@implements(np.fmax)
def _fmax(left: Any, right: Any) -> Vector:
    left, right = unify(left, right)
    return where(right != right, left, larger(left, right))


@implements(np.fmin)
def _fmin(left: Any, right: Any) -> Vector:
    left, right = unify(left, right)
    return where(right != right, left, smaller(left, right))


@implements(np.clip)
def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Vector:
    for bound, limit in ((a_min, _maximum), (min, _maximum), (a_max, _minimum), (max, _minimum)):
        x = x if bound is None else limit(saturated(bound, x), x)
    return x


def _rounded(name: str, x: Vector) -> Vector:
    if x.dtype.kind != "f":
        return x
    if floats.has_fma():  # every such processor also has rounding instructions
        return intrinsic(name, x)
    whole = 1 / float(np.finfo(x.dtype).eps)
    nearest = floats.copysign(where(abs(x) < whole, abs(x) + whole - whole, abs(x)), x)
    down, up = nearest - (nearest > x), nearest + (nearest < x)
    by_name = {"rint": nearest, "floor": down, "ceil": up, "trunc": where(x < 0, up, down)}
    return floats.copysign(by_name[name], x)


implements(np.floor)(lambda x: _rounded("floor", x))
implements(np.ceil)(lambda x: _rounded("ceil", x))
implements(np.trunc)(lambda x: _rounded("trunc", x))
implements(np.rint)(lambda x: _rounded("rint", *floating(x)))


@implements(np.round, np.around)
def _round(a: Vector, decimals: int = 0) -> Vector:
    if decimals != 0:
        raise TypeError("np.round compiles only with decimals=0")
    return _rounded("rint", a)
