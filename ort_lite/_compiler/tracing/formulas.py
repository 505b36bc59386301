"""The elementwise functions that are short formulas of ufuncs and ``np.where``, and those of ``ort_lite.simd``."""

import functools
from typing import Any

import numpy as np

from ort_lite._compiler.maths import erfc, expit
from ort_lite._compiler.maths.power import power
from ort_lite._compiler.tracing import numbers
from ort_lite._compiler.tracing.array import Array, as_array, new, result
from ort_lite._compiler.tracing.assumptions import assumptions
from ort_lite._compiler.tracing.dispatch import implements
from ort_lite._compiler.tracing.elementwise import apply_in_floats, choose, common_type, step_as, write_out
from ort_lite._compiler.tracing.numbers import BOOL, Number, python_type_of
from ort_lite._compiler.vectors.lanes import through_libm
from ort_lite._compiler.vectors.vector import fma, larger


@implements(np.clip, elementwise=True)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    a = as_array(a)
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    if a.dtype.kind in "iu":  # a Python integer past the type's end does not bind
        info = np.iinfo(a.dtype)
        low = _nearer(low, int(info.min), is_lower=True)
        high = _nearer(high, int(info.max), is_lower=False)
    clipped = a.astype(common_type(a, *(bound for bound in (low, high) if bound is not None)))
    clipped = clipped if low is None else np.maximum(clipped, low)
    clipped = clipped if high is None else np.minimum(clipped, high)
    return clipped if out is None else write_out(out, clipped.step)


def _nearer(bound: Any, limit: int, is_lower: bool) -> Any:
    nearer = max if is_lower else min
    if python_type_of(bound) is not int:
        return bound
    if isinstance(bound, Number):
        return numbers.extreme(nearer, bound, limit) if abs(limit) < 2**63 - 1 else bound
    return nearer(bound, limit)


_ROUND_KEEPS_INTEGERS = np.round(_integers := np.zeros(1, int)) is _integers  # older versions of numpy make no copy


@implements(np.round, np.around, elementwise=True)
def _round(a: Any, decimals: int = 0) -> Any:
    a, factor = as_array(a), 10.0 ** abs(decimals)
    if a.dtype.kind in "iu" and decimals >= 0:
        return a if _ROUND_KEEPS_INTEGERS else a.copy("K")
    if decimals == 0:
        return np.rint(a)
    rounded = np.rint(a * factor) / factor if decimals > 0 else np.rint(a / factor) * factor
    return rounded.astype(a.dtype)


@implements(np.nan_to_num, elementwise=True)
def _nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    x = replaced = as_array(x)
    if x.dtype.kind == "f":
        limit = np.finfo(x.dtype).max
        ends = (limit if posinf is None else posinf), (-limit if neginf is None else neginf)
        for is_special, value in zip((x != x, x == np.inf, x == -np.inf), (nan, *ends), strict=True):
            replaced = choose(is_special, new(step_as(value, x.dtype)), replaced)
    return result(replaced.step, x) if copy else write_out(x, replaced.step)


@implements(np.select, elementwise=True)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    if any(as_array(condition).dtype != BOOL for condition in condlist):
        raise TypeError("the conditions of np.select must be arrays of bool")
    chosen = new(step_as(default, common_type(*choicelist, default)))
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        chosen = choose(condition, choice, chosen)
    return chosen


@implements(np.isclose, elementwise=True)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a = a if python_type_of(a) and not python_type_of(b) else as_array(a)
    b = b if python_type_of(b) else as_array(b)
    if common_type(b).kind in "biu":  # the difference of two integers could wrap
        b = b * 1.0
    is_close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return is_close | (np.isnan(a) & np.isnan(b)) if equal_nan else is_close


@implements(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return _as_bool(_isclose(a, b, rtol, atol, equal_nan).all())


@implements(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    """It compares the part that both have, so that unequal sizes need no program of their own."""
    a, b = as_array(a1), as_array(a2)
    if a.ndim != b.ndim:
        return False
    common = tuple(slice(numbers.number_for(n)) for n in map(assumptions().smaller, a.sizes, b.sizes))
    left, right = a[*common, ...], b[*common, ...]
    is_equal = ((left == right) | (np.isnan(left) & np.isnan(right)) if equal_nan else left == right).all()
    for one, other in zip(a.shape, b.shape, strict=True):
        is_equal = is_equal & (one == other)
    return _as_bool(is_equal)


def _as_bool(truth: Array) -> Any:
    return bool(truth) if truth.step.is_known else Number(truth.step)


@implements(np.modf)
def _modf(x: Any) -> tuple[Any, Any]:
    x = as_array(x)
    x = x.astype(np.modf.resolve_dtypes((x.dtype, None, None))[0])
    return np.copysign(np.where(np.isinf(x), 0, x - np.trunc(x)), x), np.trunc(x)


@implements(np.sinc, elementwise=True)
def _sinc(x: Any) -> Any:
    angle = np.pi * as_array(x)
    return result(choose(angle == 0, 1, np.sin(angle) / angle).step, angle)


implements(np.divmod)(lambda left, right: (np.floor_divide(left, right), np.remainder(left, right)))
implements(np.fix, elementwise=True)(lambda x: np.trunc(x))
implements(np.isposinf, elementwise=True)(lambda x: np.equal(x, np.inf))
implements(np.isneginf, elementwise=True)(lambda x: np.equal(x, -np.inf))
implements(np.polyval, elementwise=True)(
    lambda p, x: functools.reduce(lambda y, c: y * x + c, as_array(p), np.zeros_like(x))
)


def _through_libm(name: str, *operands: Any) -> Array:
    return apply_in_floats(_in_libm(name), *operands)


@functools.cache
def _in_libm(name: str) -> Any:
    function: Any = functools.partial(through_libm, name)
    function.__name__ = f"libm_{name}"
    return function


# These belong to hand-written kernels, and have no numpy form. A compiled body may use them all the same.
implements(through_libm, elementwise=True)(_through_libm)
implements(larger, elementwise=True)(lambda candidate, best: choose(candidate > best, candidate, best))
for _function in (fma, erfc, expit):
    implements(_function, elementwise=True)(functools.partial(apply_in_floats, _function))
implements(power, elementwise=True)(functools.partial(apply_in_floats, np.power))
