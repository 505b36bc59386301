"""The ufuncs of complex numbers, as formulas of their parts. Infinities and NaN follow C99, as numpy's do."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ort_lite._compiler.program import constant_folding, steps
from ort_lite._compiler.program.steps import Special, Step
from ort_lite._compiler.tracing import pairs
from ort_lite._compiler.tracing.array import Array, new
from ort_lite._compiler.tracing.dispatch import Function
from ort_lite._compiler.tracing.elementwise import ON_PAIRS, paired

_LARGEST_MULTIPLIED_POWER = 99  # numpy's limit


class _Parts(NamedTuple):
    real: Any
    imag: Any


def _formula(ufunc: np.ufunc) -> Callable[[Function], Function]:
    """It takes the parts of each operand, and gives the result's, or a real array."""

    def record(formula: Function) -> Function:
        def on_steps(*operands: Step) -> Step:
            found = formula(*(_Parts(*map(new, pairs.parts(operand))) for operand in operands))
            return found.step if isinstance(found, Array) else paired(found[0].step, found[1].step)

        ON_PAIRS[ufunc] = on_steps
        return formula

    return record


_formula(np.add)(lambda z, w: (z.real + w.real, z.imag + w.imag))
_formula(np.subtract)(lambda z, w: (z.real - w.real, z.imag - w.imag))
_formula(np.positive)(lambda z: z)
_formula(np.negative)(lambda z: (-z.real, -z.imag))
_formula(np.conjugate)(lambda z: (z.real, -z.imag))
_formula(np.rint)(lambda z: (np.rint(z.real), np.rint(z.imag)))
_formula(np.absolute)(lambda z: np.hypot(*z))
_formula(np.equal)(lambda z, w: (z.real == w.real) & (z.imag == w.imag))
_formula(np.not_equal)(lambda z, w: (z.real != w.real) | (z.imag != w.imag))
_formula(np.isnan)(lambda z: np.isnan(z.real) | np.isnan(z.imag))
_formula(np.isinf)(lambda z: np.isinf(z.real) | np.isinf(z.imag))
_formula(np.isfinite)(lambda z: np.isfinite(z.real) & np.isfinite(z.imag))


def _where(condition: Any, chosen: Any, other: _Parts) -> _Parts:
    return _Parts(np.where(condition, chosen[0], other.real), np.where(condition, chosen[1], other.imag))


def _is_zero(z: _Parts) -> Any:
    return (z.real == 0) & (z.imag == 0)


def _one_like(z: _Parts) -> _Parts:
    return _Parts(np.ones_like(z.real), np.zeros_like(z.real))


@_formula(np.multiply)
def _multiply(z: _Parts, w: _Parts) -> _Parts:
    return _Parts(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real)


def _smiths_factors(w: _Parts) -> tuple[Any, Any, Any]:
    """The parts over the larger of them, and the squared length over it. Nothing is squared on the way."""
    is_flat = abs(w.real) >= abs(w.imag)
    large, small = _where(is_flat, w, _Parts(w.imag, w.real))
    ratio = small / large
    return np.where(is_flat, 1, ratio), np.where(is_flat, ratio, 1), large + small * ratio


@_formula(np.true_divide)
def _divide(z: _Parts, w: _Parts) -> _Parts:
    along, across, divisor = _smiths_factors(w)
    scale = 1 / divisor
    quotient = _Parts((z.real * along + z.imag * across) * scale, (z.imag * along - z.real * across) * scale)
    return _where(_is_zero(w), (z.real * np.inf, z.imag * np.inf), quotient)


@_formula(np.reciprocal)
def _reciprocal(z: _Parts) -> _Parts:
    along, across, divisor = _smiths_factors(z)
    return _Parts(along / divisor, -across / divisor)


@_formula(np.exp)
def _exp(z: _Parts) -> _Parts:
    cosine, sine = np.cos(z.imag), np.sin(z.imag)
    if _is_zero_or_nan(z.real.step):  # as in np.exp(1j * angle)
        return _Parts(cosine + z.real, np.where(z.imag == 0, z.imag, sine + z.real))
    is_large = z.real > math.log(np.finfo(z.real.dtype).max) - 1  # the length may overflow where a part does not
    length = np.exp(np.where(is_large, z.real / 2, z.real))
    rest = np.where(is_large, length, 1)
    found = _Parts(length * cosine * rest, np.where(z.imag == 0, z.imag, length * sine * rest))
    has_no_angle = np.isinf(z.real) & ~np.isfinite(z.imag)
    return _where(has_no_angle, (length, length - length), found)


def _is_zero_or_nan(step: Step, depth: int = 8) -> bool:
    """Whether its last few steps prove that of each element."""
    if isinstance(step, steps.Constant):
        return not step.array.any()
    function = step.function if isinstance(step, steps.Map) else None
    proofs = (depth > 0 and _is_zero_or_nan(operand, depth - 1) for operand in step.operands)
    if function is np.multiply:
        return any(proofs)
    keeps_zeros = isinstance(step, steps.VIEWS) or function in (np.add, np.subtract, np.negative, Special.CAST)
    return keeps_zeros and all(proofs)


@_formula(np.log)
def _log(z: _Parts) -> _Parts:
    large, small = np.maximum(abs(z.real), abs(z.imag)), np.minimum(abs(z.real), abs(z.imag))
    is_near_one = (large > 0.5) & (large < 2)  # where the two logarithms would cancel
    ratio = np.where(large == 0, 0, small / large)
    excess = np.where(is_near_one, (large - 1) * (large + 1) + small * small, ratio * ratio)
    real = np.log(np.where(is_near_one, 1, large)) + np.log1p(excess) / 2
    return _Parts(np.where(np.isinf(z.real) | np.isinf(z.imag), np.inf, real), np.arctan2(z.imag, z.real))


@_formula(np.sqrt)
def _sqrt(z: _Parts) -> _Parts:
    is_large = (abs(z.real) > 1) | (abs(z.imag) > 1)
    down, up = (z.real.dtype.type(2.0**exponent) for exponent in (-1, 27))  # away from overflow, or from subnormals
    scale = np.where(is_large, down, up)
    x, y = (abs(part) * (scale * scale) for part in z)
    large = np.where(np.isinf(y), np.inf, np.sqrt((x + np.hypot(x, y)) / 2) / scale)
    small = np.where(np.isinf(y), np.inf, np.where(large == 0, 0, abs(z.imag) / (2 * large)))
    root = _where(z.real < 0, (small, large), _Parts(large, small))
    return _Parts(root.real, np.copysign(root.imag, z.imag))


@_formula(np.power)
def _power(z: _Parts, w: _Parts) -> _Parts:
    of_zero = np.where(w.real > 0, w.real.dtype.type(0), np.nan)
    exponent = _small_integer(w)
    found = _integer_power(z, exponent) if exponent else _exp(_multiply(w, _log(z)))
    return _where(_is_zero(w), (1, 0), _where(_is_zero(z), (of_zero, of_zero), found))


def _small_integer(w: _Parts) -> int | None:
    if w.real.sizes or not all(part.step.is_known for part in w):
        return None
    real, imaginary = (constant_folding.array_of(part.step).item() for part in w)
    return int(real) if not imaginary and real.is_integer() and abs(real) <= _LARGEST_MULTIPLIED_POWER else None


def _integer_power(z: _Parts, exponent: int) -> _Parts:
    squares = [z]
    while len(squares) < abs(exponent).bit_length():
        squares.append(_multiply(squares[-1], squares[-1]))
    product = functools.reduce(_multiply, (square for bit, square in enumerate(squares) if abs(exponent) >> bit & 1))
    return product if exponent > 0 else _divide(_one_like(z), product)


_formula(np.square)(lambda z: _multiply(z, z))
_formula(np.log2)(lambda z: [part * math.log2(math.e) for part in _log(z)])
_formula(np.log10)(lambda z: [part * math.log10(math.e) for part in _log(z)])
