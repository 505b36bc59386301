"""The functions of floats. Where ONNX or the runtime lacks one, it is made of those that they have."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ort_lite._compiler.maths import erf, erfc, expit
from ort_lite._compiler.maths.c_library import IN_C
from ort_lite._compiler.maths.floats import PI_TAILS
from ort_lite._compiler.standard_form import integers
from ort_lite._compiler.standard_form.values import (
    FLOAT32,
    FLOAT64,
    FORMS,
    Form,
    Value,
    applied,
    implements,
    larger,
    where,
)
from ort_lite._compiler.vectors.vector import fma

# A series gives erf below this, and a continued fraction gives erfc above. Each then reaches float64's precision.
_ERF_SPLIT, _ERF_TERMS, _ERFC_TERMS = 2.0, 30, 56
_SHORT_PI = math.floor(math.pi * 2**26) / 2**26  # so few bits that its multiples are exact
_PI_PARTS = (_SHORT_PI, math.pi - _SHORT_PI, PI_TAILS[0])


def _node(op_type: str, x: Value) -> Value:
    return x.call(op_type)


def _for_floats(function: Any, for_integers: Callable[..., Any]) -> Callable[[Form], Form]:
    def register(form: Form) -> Form:
        FORMS[function] = lambda x, *others: (form if x.dtype.kind == "f" else for_integers)(x, *others)
        return form

    return register


def _for_float64(function: Any, op_type: str) -> Callable[[Form], Form]:
    """The runtime has the operator for float32 alone."""

    def register(form: Form) -> Form:
        FORMS[function] = lambda x: form(x) if x.dtype == FLOAT64 else x.call(op_type)
        return form

    return register


for _ufunc, _op_type in {np.sqrt: "Sqrt", np.exp: "Exp", np.log: "Log", np.tanh: "Tanh", np.sin: "Sin"}.items():
    FORMS[_ufunc] = functools.partial(_node, _op_type)
for _ufunc, _op_type in {np.floor: "Floor", np.ceil: "Ceil", np.rint: "Round"}.items():
    _for_floats(_ufunc, lambda x: x)(functools.partial(_node, _op_type))

_for_floats(np.trunc, lambda x: x)(lambda x: np.floor(abs(x)) * _sign_of(x))
_for_floats(np.reciprocal, integers.reciprocal)(lambda x: x.call("Reciprocal"))
_for_floats(np.fmod, integers.fmod)(lambda left, right: left.call("Mod", right, fmod=1))
implements(np.signbit)(lambda x: x + 1 / x < 0)  # the reciprocal shows the sign of a zero
implements(np.copysign)(lambda size, sign: abs(size) * _sign_of(sign))
implements(np.heaviside)(lambda x, at_zero: where(x == 0, at_zero, np.maximum(np.sign(x), 0)))
implements(np.deg2rad, np.radians)(lambda x: x * (math.pi / 180))
implements(np.rad2deg, np.degrees)(lambda x: x * (180 / math.pi))
implements(np.exp2)(lambda x: x.like(2).call("Pow", x))
implements(np.float_power)(lambda x, exponent: x.call("Pow", exponent))
implements(expit)(lambda x: 1 / (1 + np.exp(-x)))  # the runtime's Sigmoid loses small results
implements(fma)(lambda x, y, z: (x.cast(FLOAT64) * y.cast(FLOAT64) + z.cast(FLOAT64)).cast(x.dtype))


def _sign_of(x: Value) -> Any:
    """1 or -1. Multiplying by it can give -0, which the runtime's Where cannot always pass on."""
    return where(np.signbit(x), x.like(-1), 1)


@_for_floats(np.power, integers.power)
def _power(x: Value, exponent: Value) -> Any:
    return np.sqrt(x) if exponent.number == 0.5 else x.call("Pow", exponent)  # as numpy does; they differ at -inf


def _overshoots(rest: Any, divisor: Value) -> Any:
    return (rest != 0) & ((rest < 0) ^ (divisor < 0))


@_for_floats(np.remainder, integers.remainder)
def _remainder(left: Any, right: Any) -> Any:
    rest = np.fmod(left, right)
    return np.copysign(where(_overshoots(rest, right), rest + right, rest), right)


@_for_floats(np.floor_divide, integers.floor_divide)
def _floor_divide(left: Any, right: Any) -> Any:
    rest, ratio = np.fmod(left, right), left / right
    nearly_whole = (left - rest) / right - _overshoots(rest, right).cast(left.dtype)
    below = np.floor(nearly_whole)
    return np.copysign(where(right == 0, ratio, below + (nearly_whole - below > 0.5).cast(left.dtype)), ratio)


@implements(np.expm1)
def _expm1(x: Value) -> Any:
    """Near 0, the logarithm of the rounded power cancels its rounding."""
    power = np.exp(x)
    near_zero = where(power != 1, (power - 1) * (x / np.log(power)), x)
    return where(abs(x) < 1, near_zero, power - 1)


@implements(np.log1p)
def _log1p(x: Value) -> Any:
    rounded = 1 + x
    return where((rounded == 1) | (x == math.inf), x, np.log(rounded) * (x / (rounded - 1)))


def _logarithm(base: int, x: Value) -> Any:
    """Exact at the powers of the base, since the result is often rounded down."""
    found = np.log(x.cast(FLOAT64)) / math.log(base)
    if x.dtype != FLOAT64:
        return found.cast(x.dtype)
    return where(base ** np.rint(found) == x, np.rint(found), found)


implements(np.log2)(functools.partial(_logarithm, 2))
implements(np.log10)(functools.partial(_logarithm, 10))


@implements(np.logaddexp)
def _logaddexp(left: Value, right: Value) -> Any:
    gap = where(left == right, 0, abs(left - right))  # equal infinities have no difference
    return larger(left, right) + np.log1p(np.exp(-gap))


@implements(np.hypot)
def _hypot(left: Value, right: Value) -> Any:
    x, y = abs(left).cast(FLOAT64), abs(right).cast(FLOAT64)
    if left.dtype == FLOAT64:  # a power of two keeps the squares in range, and rounds nothing
        longer = larger(x, y)
        scale = where(longer > 2.0**500, 2.0**-600, where(longer < 2.0**-500, 2.0**600, x.like(1)))
        length = np.sqrt(np.square(x * scale) + np.square(y * scale)) / scale
    else:
        length = np.sqrt(x * x + y * y).cast(left.dtype)
    return where(np.isinf(left) | np.isinf(right), math.inf, length)


@implements(np.cbrt)
def _cbrt(x: Value) -> Any:
    size = abs(x).cast(FLOAT64)
    root = size ** (1 / 3)
    refined = root - (root - size / (root * root)) / 3  # the exponent was rounded
    return where(np.isnan(refined), root, refined).cast(x.dtype) * _sign_of(x)


@_for_float64(np.cos, "Cos")
def _cos(x: Value) -> Any:
    """The sine of the distance to the nearest zero, as long as that can be found without rounding."""
    turns = np.floor(x / math.pi)
    distance = x
    for part in _PI_PARTS:
        distance = distance - (turns + 0.5) * part
    near = np.sin(distance) * (2 * abs(np.fmod(turns, 2)) - 1)
    return where(abs(x) < 2.0**23, near, 1 - 2 * np.square(np.sin(x / 2)))


@_for_float64(np.arctan, "Atan")
def _arctan(x: Value) -> Any:
    """float32 gives an angle, and the rest is so small that it equals its tangent."""
    is_steep = abs(x) > 1
    slope = where(is_steep, 1 / abs(x), abs(x))
    rough = np.arctan(slope.cast(FLOAT32)).cast(FLOAT64)
    angle = where(slope == 1, math.pi / 4, rough + (slope - np.tan(rough)) / (1 + slope * np.tan(rough)))
    return where(is_steep, math.pi / 2 - angle, angle) * _sign_of(x)


@implements(np.arctan2)
def _arctan2(y: Value, x: Value) -> Any:
    is_diagonal = abs(y) == abs(x)  # two zeros or two infinities have no ratio
    angle = where(is_diagonal, (y != 0).cast(y.dtype) * (math.pi / 4), np.arctan(abs(y / x)))
    return where(np.signbit(x), math.pi - angle, angle) * _sign_of(y)


_for_float64(np.tan, "Tan")(lambda x: np.sin(x) / np.cos(x))
_for_float64(np.arcsin, "Asin")(lambda x: np.arctan(x / np.sqrt((1 - x) * (1 + x))))
_for_float64(np.arccos, "Acos")(lambda x: 2 * np.arctan(np.sqrt((1 - x) / (1 + x))))
_for_float64(np.arctanh, "Atanh")(lambda x: np.log1p(2 * abs(x) / (1 - abs(x))) / 2 * _sign_of(x))


def _half_exp(x: Any) -> Any:
    """``exp(x) / 2``, also where ``exp(x)`` would overflow."""
    root = np.exp(x / 2)
    return root / 2 * root


@implements(np.cosh)
def _cosh(x: Value) -> Any:
    return larger(_half_exp(x) + _half_exp(-x), 1)


@implements(np.sinh)
def _sinh(x: Value) -> Any:
    grown = np.expm1(abs(x))
    return where(abs(x) > 20, _half_exp(abs(x)), (grown + grown / (grown + 1)) / 2) * _sign_of(x)


@_for_float64(np.arcsinh, "Asinh")
def _arcsinh(x: Value) -> Any:
    usual = np.log1p(abs(x) + x * x / (1 + np.sqrt(1 + x * x)))
    return where(abs(x) > 1e9, np.log(abs(x)) + math.log(2), usual) * _sign_of(x)


@_for_float64(np.arccosh, "Acosh")
def _arccosh(x: Value) -> Any:
    return where(x > 1e9, np.log(x) + math.log(2), np.log1p(x - 1 + np.sqrt(x - 1) * np.sqrt(x + 1)))


def _erf_near_zero(x: Any) -> Any:
    series: Any = 1
    for term in range(_ERF_TERMS, 0, -1):
        series = 1 + x * x * (2 / (2 * term + 1)) * series
    return x * np.exp(-(x * x)) * series * (2 / math.sqrt(math.pi))


def _erfc_far_out(x: Any) -> Any:
    fraction = x
    for term in range(_ERFC_TERMS, 0, -1):
        fraction = x + (term / 2) / fraction
    return np.exp(-(x * x)) / (fraction * math.sqrt(math.pi))


@implements(erf)
def _erf(x: Value) -> Any:
    if x.dtype == FLOAT32:
        return where(np.isnan(x), x, x.call("Erf"))  # ONNX Runtime 1.24 gives a number for NaN
    return where(abs(x) >= _ERF_SPLIT, (1 - _erfc_far_out(abs(x))) * _sign_of(x), _erf_near_zero(x))


@implements(erfc)
def _erfc(x: Value) -> Any:
    wide = x.cast(FLOAT64)
    return where(wide >= _ERF_SPLIT, _erfc_far_out(abs(wide)), 1 - applied(erf, wide)).cast(x.dtype)


FORMS.update({in_c: FORMS[function] for function, in_c in IN_C.items()})
