"""Arithmetic, comparisons, logic and casts."""

import functools
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto

from ort_lite import erf
from ort_lite._base.element_types import NUMPY_CODES, DType
from ort_lite.graphs._definitions.arrays import constant_in, require, require_all, tensor
from ort_lite.graphs._definitions.calls import DTypes
from ort_lite.graphs._definitions.node import Node
from ort_lite.graphs._definitions.table import Tensor, any_of, defines, not_on, one_of, only_floats

_UNARY: dict[str, Any] = {
    "Abs": np.absolute, "Neg": np.negative, "Sign": np.sign, "Reciprocal": np.reciprocal, "Sqrt": np.sqrt,
    "Floor": np.floor, "Ceil": np.ceil, "Round": np.rint, "Exp": np.exp, "Log": np.log,
    "Expm1": np.expm1, "Log1p": np.log1p,
    "Sin": np.sin, "Cos": np.cos, "Tan": np.tan, "Asin": np.arcsin, "Acos": np.arccos, "Atan": np.arctan,
    "Sinh": np.sinh, "Cosh": np.cosh, "Tanh": np.tanh, "Asinh": np.arcsinh, "Acosh": np.arccosh, "Atanh": np.arctanh,
    "Not": np.logical_not, "BitwiseNot": np.invert, "IsNaN": np.isnan,
}  # fmt: skip
_BINARY: dict[str, Any] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply,
    "Equal": np.equal, "Less": np.less, "LessOrEqual": np.less_equal,
    "Greater": np.greater, "GreaterOrEqual": np.greater_equal,
    "And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor,
    "BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor,
}  # fmt: skip
_CAST_TYPES = {code: dtype for dtype, code in NUMPY_CODES.items() if dtype.kind in "biuf"}

for _name, _function in _UNARY.items():
    defines(_name)(functools.partial(lambda function, x: function(x), _function))
for _name, _function in _BINARY.items():
    defines(_name)(functools.partial(lambda function, a, b: function(a, b), _function))

defines("Sum")(lambda first, *others: functools.reduce(np.add, others, first))
defines("Min")(lambda first, *others: functools.reduce(np.minimum, others, first))
defines("Max")(lambda first, *others: functools.reduce(np.maximum, others, first))
defines("Mean")(lambda first, *others: functools.reduce(np.add, others, first) / (1 + len(others)))
defines("Where", widens=False)(lambda condition, x, y: np.where(condition, x, y))
defines("Erf", unless=only_floats)(lambda x: erf(x))


@defines("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind == "f":
        return a / b
    require_all(b != 0, "an integer is divided by zero")
    return a // b if a.dtype.kind == "u" else (a - np.fmod(a, b)) // b


def _floored_floats(node: Node, dtypes: DTypes) -> str | None:
    is_floored = np.dtype(dtypes[0]).kind == "f" and not node["fmod"] and node.version < 28
    return "floats need fmod=1" if is_floored else None


@defines("Mod", unless=any_of(_floored_floats, one_of("fmod", 0, 1)))
def _mod(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    if a.dtype.kind != "f":
        require_all(b != 0, "an integer is divided by zero")
    return np.fmod(a, b) if fmod else np.remainder(a, b)


def _inexact_power(node: Node, dtypes: DTypes) -> str | None:
    is_inexact = np.dtype(dtypes[0]).kind != "f" and dtypes[1] == np.float64
    return "rounding could change an integer to the power of a float64 by 1" if is_inexact else None


@defines("Pow", compiles_unless=_inexact_power)
def _pow(x: Tensor, y: Tensor) -> Tensor:
    exponent = constant_in(y)
    if exponent in (2, 3):
        x = x.reshape((1,) * (y.ndim - x.ndim) + x.shape)
        return x * x if exponent == 2 else x * x * x
    if x.dtype.kind != "f" and y.dtype.kind != "f":
        # To a negative power, only 1 and -1 give anything but 0.
        wide = np.uint64 if y.dtype == np.uint64 else np.int64  # either wraps as the base's own type does
        power = np.power(x.astype(wide), np.where(y < 0, y & 1, y).astype(wide))
        return np.where((y < 0) & (abs(x) != 1), 0, power).astype(x.dtype)
    is_whole = exponent is not None and abs(exponent) < 2**24 and exponent % 1 == 0
    if x.dtype == y.dtype or (x.dtype.kind == "f" and is_whole):
        return np.power(x, y.astype(x.dtype))
    power = np.power(x.astype(np.float64), y.astype(np.float64))
    if x.dtype.kind != "f":  # a whole result may have come out just too low
        power = np.where(abs(power - np.rint(power)) <= 1e-15 * abs(power), np.rint(power), power)
    return converted(power, x.dtype)


@defines("BitShift", unless=one_of("direction", "LEFT", "RIGHT"))
def _bit_shift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    return x << y if direction == "LEFT" else x >> y


@defines("IsInf")
def _is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return np.isinf(x) & np.where(x < 0, bool(detect_negative), bool(detect_positive))


@defines("Clip", widens=False)
def _clip(x: Tensor, low: Tensor = None, high: Tensor = None) -> Tensor:
    """A bound that is left out is the type's last finite value, and one that is NaN does not bind."""
    limits: Any = None if x.dtype.kind in "iu" else ml_dtypes.finfo(x.dtype)
    if low is not None or limits:
        low = tensor(limits.min) if low is None else scalar(low, "min")
        x = np.where(x < low, low, x)
    if high is not None or limits:
        high = tensor(limits.max) if high is None else scalar(high, "max")
        x = np.where(x > high, high, x)
    return x


def scalar(x: Tensor, name: str) -> Tensor:
    require(x.size == 1, f"{name} has the shape {{}}, but must be a scalar", x.shape)
    return x.reshape(())


def converted(x: Tensor, dtype: DType) -> Tensor:
    """ONNX leaves open what a float out of an integer's range becomes. This follows the runtime on x86."""
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    x = x.astype(np.float32) if x.dtype == np.float16 else x
    wide: Any = np.dtype(np.int32 if np.can_cast(dtype, np.int32) else np.int64)
    lowest = int(np.iinfo(wide).min)
    whole = np.where(x < -float(lowest), x.astype(wide), lowest).astype(dtype)
    return np.where(x >= 2.0**63, x.astype(dtype), whole) if dtype == np.uint64 else whole


def _writes_strings(node: Node, dtypes: DTypes) -> str | None:
    return "it writes strings, whose form ONNX leaves open" if node["to"] == TensorProto.STRING else None


@defines(
    "Cast", widens=False, unless=any_of(not_on("string"), _writes_strings), compiles_unless=one_of("to", *_CAST_TYPES)
)
@defines("CastLike", widens=False, unless=not_on("string"))
def _cast(x: Tensor, like: Tensor = None, *, node: Node) -> Tensor:
    """onnx's own saturates and rounds the types that numpy lacks."""
    dtype = _CAST_TYPES.get(node["to"]) if like is None else like.dtype
    if all(found is not None and found in _CAST_TYPES.values() for found in (x.dtype, dtype)):
        return converted(x, np.dtype(dtype))
    return node.on_reference(x) if like is None else node.on_reference(x, like)
