"""PowFusion."""

import functools
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ort_lite import Builder, TensorSpec, broadcast_shapes, kernels, onnx_op, require, simd
from ort_lite.kernels import Output, Tensor
from ort_lite.ops._shared import cast_node, where
from ort_lite.simd import Vector

Base = TypeVar("Base", np.float16, np.float32, np.float64, np.int32, np.int64)
Numbers = TypeVar("Numbers", NDArray[Any], Vector)  # for what the numpy body and the kernel share

_ZERO_BASE = "0 has no negative integer power, but the exponent is {}"
_UNFIT = "{} ** {} is {}, but must fit in {}"


@onnx_op("ai.ortlite::PowFusion")
def pow_fusion(
    x: NDArray[Base],
    exponent: NDArray[np.floating[Any] | np.integer[Any]],
    *,
    scale: float = 1.0,
    shift: float = 0.0,
) -> NDArray[Base]:
    """``(scale * x + shift) ** exponent``, broadcast, in the type of ``x``."""
    exponent = np.asarray(exponent)
    broadcast_shapes(x.shape, exponent.shape)
    with np.errstate(all="ignore"):
        if x.dtype.kind != "f":
            _check_integer_base(scale, shift)
            integer_power = _truncated_power if exponent.dtype.kind == "f" else _wrapping_power
            return np.asarray(integer_power(*np.broadcast_arrays(x, exponent))).astype(x.dtype)
        wide = np.promote_types(x.dtype, np.float32).type
        base = x.astype(wide) * wide(scale) + wide(shift or -0.0)
        power = np.float_power(base, exponent)  # unlike np.power, it never swaps in a square root
        if exponent.dtype.kind != "f":
            power = _for_exact_exponent(power, base, exponent.astype(np.float64), exponent.astype(np.int64))
        return np.asarray(power).astype(wide).astype(x.dtype, copy=False)


def _check_integer_base(scale: float, shift: float) -> None:
    require(scale == 1 and shift == 0, "scale is {} and shift is {}, but an integer x needs 1 and 0", scale, shift)


def _for_exact_exponent(power: Numbers, base: Numbers, rounded: Numbers, exact: Numbers) -> Numbers:
    """Past 2**53 a float64 exponent loses its parity, and a little that matters to a base next to 1."""
    excess, lost = abs(base) - 1, (exact - rounded.astype(np.int64)).astype(base.dtype)
    power = where(abs(excess) < 1e-9, power * (1 + lost * excess), power)
    return where((exact & 1) == 1, np.copysign(power, base), power)


def _wrapping_power(x: NDArray[Any], exponent: NDArray[Any]) -> NDArray[Any]:
    negative = exponent < 0
    if (undefined := negative & (x == 0)).any():
        require(False, _ZERO_BASE, exponent.flat[undefined.argmax()])
    power = np.power(x.astype(np.uint64), np.where(negative, exponent & 1, exponent).astype(np.uint64))
    return np.where(negative & (abs(x) != 1), 0, power)


def _truncated_power(x: NDArray[Any], exponent: NDArray[Any]) -> NDArray[Any]:
    power = np.asarray(np.float_power(x, exponent))
    if (unfit := ~_fits(power, x.dtype)).any():
        require(False, _UNFIT, *(array.flat[unfit.argmax()] for array in (x, exponent, power)), x.dtype)
    return power


def _fits(power: Numbers, dtype: np.dtype[Any]) -> Numbers:
    limit = 2.0 ** (8 * dtype.itemsize - 1)
    return (np.trunc(power) >= -limit) & (power < limit)


@pow_fusion.shape
def _shape(x: TensorSpec, exponent: TensorSpec, *, scale: float, shift: float) -> Any:
    if x.dtype.kind != "f":
        _check_integer_base(scale, shift)
    return broadcast_shapes(x.shape, exponent.shape)


@pow_fusion.standard
def _standard(graph: Builder, x: Any, exponent: Any, *, scale: float, shift: float) -> Any:
    """In standard ONNX an integer power that does not fit its type is not reported, and need not wrap around."""
    cast = functools.partial(cast_node, graph)
    dtype, exponent_type = graph.spec(x).dtype, graph.spec(exponent).dtype
    if dtype == np.int64 and exponent_type.kind != "f":
        _check_integer_base(scale, shift)
        # The runtime's Pow rounds past 2**53. The square root of a power that fits is far below that.
        exponent = cast(exponent, np.int64)
        odd = graph.call("Mod", exponent, 2)
        half = cast(graph.call("Div", graph.call("Sub", exponent, odd), 2), np.float64)
        half = graph.call("Abs", half) if exponent_type == np.uint64 else half  # the Cast may have made it negative
        root = cast(graph.call("Pow", cast(x, np.float64), half), dtype)
        return graph.call("Mul", graph.call("Mul", root, root), graph.call("Where", cast(odd, bool), x, 1))
    mixes_types = graph.opset >= 12
    base = cast(x, dtype if dtype.kind != "f" and mixes_types else np.promote_types(dtype, np.float32))
    base = base if scale == 1 else graph.call("Mul", base, scale)
    base = base if shift == 0 else graph.call("Add", base, shift)
    # The runtime's Pow takes exponents of 32 and 64 bits only.
    wide = np.promote_types(exponent_type, np.float32 if exponent_type.kind == "f" else np.int32)
    return cast(graph.call("Pow", base, cast(exponent, wide if mixes_types else graph.spec(base).dtype)), dtype)


@pow_fusion.kernel(types=(np.float16, np.float32, np.float64), untyped=("exponent",))
def _resize_floats(x: Tensor, exponent: Tensor, out: Output, *, scale: float, shift: float) -> None:
    y = out.allocate(broadcast_shapes(x.shape, exponent.shape))
    shift = shift if shift != 0 else -0.0  # the one addend that keeps every number, -0 included
    single = _single_value(exponent, y.size)
    if single == 2:
        kernels.elementwise(_square, y, x, scale, shift)
    elif single == 3:
        kernels.elementwise(_cube, y, x, scale, shift)
    elif single == 0.5:
        kernels.elementwise(_root, y, x, scale, shift)
    elif abs(single) < 2.0**53:
        kernels.elementwise(_power, y, x, scale, shift, single)
    elif exponent.holds(x.dtype):
        kernels.elementwise(_power, y, x, scale, shift, exponent.view(x.dtype))
    else:
        rounded, exact = kernels.converted(exponent, np.float64), kernels.converted(exponent, np.int64)
        kernels.elementwise(_mixed_power, y, x, scale, shift, rounded, exact, exponent.holds(np.integer))


def _single_value(exponent: Tensor, outputs: int) -> float:
    """What every element holds, or else infinity. A large tensor is not worth searching."""
    if not 1 <= exponent.size <= 1 + outputs // 8:
        return np.inf
    first = exponent.read(0, np.float64)
    for position in range(1, exponent.size):
        if exponent.read(position, np.float64) != first:
            return np.inf
    return first


@kernels.inline
def _square(x: Vector, scale: float, shift: float) -> Vector:
    return (x * scale + shift) ** 2


@kernels.inline
def _cube(x: Vector, scale: float, shift: float) -> Vector:
    return (x * scale + shift) ** 3


@kernels.inline
def _root(x: Vector, scale: float, shift: float) -> Vector:
    base = x * scale + shift
    return where(base == -np.inf, np.inf, np.sqrt(base + 0.0))  # pow differs from sqrt at -inf and -0


@kernels.inline
def _power(x: Vector, scale: float, shift: float, exponent: Vector | float) -> Vector:
    return simd.power(x * scale + shift, exponent)


@kernels.inline
def _mixed_power(x: Vector, scale: float, shift: float, rounded: Vector, exact: Vector, is_integer: bool) -> Vector:
    base = x * scale + shift
    power = simd.power(base, rounded)
    return where(is_integer, _for_exact_exponent(power, base, rounded, exact), power)


@pow_fusion.kernel(types=(np.int32, np.int64), untyped=("exponent",))
def _resize_integers(x: Tensor, exponent: Tensor, out: Output, *, scale: float, shift: float) -> None:
    _check_integer_base(scale, shift)
    y = out.allocate(broadcast_shapes(x.shape, exponent.shape))
    single = exponent.read(0, np.int64) if exponent.size == 1 else 0
    if exponent.holds(np.floating):
        kernels.elementwise(_truncated_lanes, y, x, kernels.converted(exponent, np.float64))
    elif single == 2:
        kernels.elementwise(_square, y, x, 1, 0)
    elif single == 3:
        kernels.elementwise(_cube, y, x, 1, 0)
    else:
        kernels.elementwise(
            _wrapping_lanes, y, x, kernels.converted(exponent, np.int64), exponent.holds(np.signedinteger)
        )


@kernels.inline
def _truncated_lanes(x: Vector, exponent: Vector) -> Vector:
    # Truncation shows the last bit, so this is the C library's pow and not the vector one.
    power = simd.through_libm("pow", x, exponent)
    unfit = ~_fits(power, x.dtype)
    require(
        ~simd.any_of(unfit),
        _UNFIT,
        *(simd.lane(lanes, simd.first_of(unfit)) for lanes in (x, exponent, power)),
        x.dtype,
    )
    return power


def _wrapping_lanes(x: Vector, exponent: Vector, is_signed: bool) -> Vector:
    negative = (exponent < 0) & is_signed
    undefined = negative & (x == 0)
    require(not simd.any_of(undefined), _ZERO_BASE, simd.lane(exponent, simd.first_of(undefined)))
    remaining = where(negative, exponent & 1, exponent).view(np.uint64)
    power, square = simd.full(x.lanes, 1, x.dtype), x
    while simd.any_of(remaining != 0):
        power = where((remaining & 1) == 1, power * square, power)
        square, remaining = square * square, remaining >> 1
    return where(negative & (abs(x) != 1), 0, power)
