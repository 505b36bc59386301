"""The functions that serve every type: sums and products, comparisons, logic, choices and casts."""

import functools
import math
from typing import Any

import numpy as np

from ort_lite._base.element_types import DType
from ort_lite._compiler.program.steps import Special
from ort_lite._compiler.standard_form.values import BOOL, FORMS, INT32, INT64, Value, implements, larger, where

_OPSET_WITH_SMALL_ARITHMETIC = 14
_OPSET_WITH_OR_EQUAL = _OPSET_WITH_INTEGER_EXTREMES = 12
_OPSET_WITH_BIT_CAST = 26


def widened(x: Value) -> Value:
    """In a type that nearly every operator has. A uint64 keeps its bits, but not its order."""
    if x.dtype.kind == "f" or x.dtype in (INT32, INT64):
        return x
    return x.cast(INT32 if x.dtype.itemsize < 4 else INT64)


def arithmetic(op_type: str, left: Value, right: Value) -> Value:
    if left.dtype == BOOL:
        return left.call({"Add": "Or", "Mul": "And"}[op_type], right)
    if left.dtype.itemsize < 4 and left.opset < _OPSET_WITH_SMALL_ARITHMETIC:
        return widened(left).call(op_type, widened(right)).cast(left.dtype)
    return left.call(op_type, right)


for _ufunc, _op_type in {np.add: "Add", np.subtract: "Sub", np.multiply: "Mul", np.divide: "Div"}.items():
    FORMS[_ufunc] = functools.partial(arithmetic, _op_type)

implements(np.positive)(lambda x: x)
implements(np.square)(lambda x: x * x)
implements(np.negative)(lambda x: x.call("Neg") if x.dtype.kind == "f" else 0 - x)
implements(np.absolute, np.fabs)(lambda x: x if x.dtype.kind in "ub" or x.op_type == "Abs" else x.call("Abs"))
implements(np.logical_not)(lambda x: x.cast(BOOL).call("Not"))
implements(np.logical_and)(lambda left, right: left.cast(BOOL).call("And", right.cast(BOOL)))
implements(np.logical_or)(lambda left, right: left.cast(BOOL).call("Or", right.cast(BOOL)))
implements(np.logical_xor)(lambda left, right: left.cast(BOOL).call("Xor", right.cast(BOOL)))


@implements(np.sign)
def _sign(x: Value) -> Any:
    signs = (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)
    return where(np.isnan(x), x, signs) if x.dtype.kind == "f" else signs


def _compared(op_type: str, left: Value, right: Value) -> Any:
    if left.dtype != right.dtype:  # int64 and uint64, which no type holds both of
        signed = left if left.dtype.kind == "i" else right
        if_negative = op_type.startswith("Less" if signed is left else "Greater")
        otherwise = _compared(op_type, left.cast(np.uint64), right.cast(np.uint64))
        return otherwise | (signed < 0) if if_negative else otherwise & (signed >= 0)
    if op_type.endswith("OrEqual") and left.opset < _OPSET_WITH_OR_EQUAL:
        return _compared(op_type.removesuffix("OrEqual"), left, right) | (left == right)
    if left.dtype == BOOL and op_type != "Equal":
        left, right = widened(left), widened(right)
    return left.call(op_type, right, dtype=BOOL)


for _ufunc, _op_type in {
    np.equal: "Equal",
    np.less: "Less",
    np.less_equal: "LessOrEqual",
    np.greater: "Greater",
    np.greater_equal: "GreaterOrEqual",
}.items():
    FORMS[_ufunc] = functools.partial(_compared, _op_type)

implements(np.not_equal)(lambda left, right: np.isnan(left) if left is right else ~(left == right))
implements(np.isnan)(lambda x: x.call("IsNaN", dtype=BOOL) if x.dtype.kind == "f" else x < x)
implements(np.isinf)(lambda x: x.call("IsInf", dtype=BOOL) if x.dtype.kind == "f" else x < x)
implements(np.isfinite)(lambda x: abs(x) < math.inf if x.dtype.kind == "f" else x == x)


@implements(np.where)
def _where(condition: Value, chosen: Value, other: Value) -> Any:
    if chosen.dtype == BOOL:
        return (condition & chosen) | (~condition & other)
    wide = (chosen, other) if chosen.dtype == np.uint8 else (widened(chosen), widened(other))
    return condition.call("Where", *wide, dtype=wide[0].dtype).cast(chosen.dtype)


def _extreme(op_type: str, left: Value, right: Value) -> Any:
    if left.dtype == BOOL:
        return left | right if op_type == "Max" else left & right
    # The runtime's Max and Min misjudge some int64 numbers that need over 32 bits.
    has_kernel = left.dtype in (np.int8, np.uint8, INT32) and left.opset >= _OPSET_WITH_INTEGER_EXTREMES
    if left.dtype.kind == "f" or has_kernel:
        return left.call(op_type, right)
    return where(left > right if op_type == "Max" else left < right, left, right)


implements(np.maximum)(functools.partial(_extreme, "Max"))
implements(np.minimum)(functools.partial(_extreme, "Min"))
implements(np.fmax)(lambda left, right: where((left > right) | np.isnan(right), left, right))
implements(np.fmin)(lambda left, right: where((left < right) | np.isnan(right), left, right))


@implements(Special.CAST)
def _astype(x: Value, dtype: DType) -> Any:
    """A float saturates at the ends of an integer type, and NaN gives 0. ONNX leaves both undefined."""
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.cast(dtype)
    x, limits = x.cast(np.promote_types(x.dtype, np.float32)), np.iinfo(dtype)
    beyond = x.dtype.type(limits.max + 1)
    highest = np.floor(np.nextafter(beyond, x.dtype.type(0)))
    held = where(np.isnan(x), 0, np.minimum(larger(x, float(limits.min)), highest)).cast(dtype)
    return held if int(highest) == limits.max else where(x >= beyond, limits.max, held)


@implements(Special.BITS)
def _view(x: Value, dtype: DType) -> Value:
    if "f" not in (x.dtype.kind, dtype.kind):
        return x.cast(dtype)
    if x.opset < _OPSET_WITH_BIT_CAST:
        raise NotImplementedError(f"a view of {x.dtype} as {dtype} needs opset {_OPSET_WITH_BIT_CAST}")
    return x.call("BitCast", dtype=dtype, to=dtype)
