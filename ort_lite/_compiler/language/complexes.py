"""Complex numbers in a kernel, as pairs of scalars. They are complex64 where both parts may be float32."""

import cmath
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ort_lite._compiler.language import scalars
from ort_lite._compiler.language.library import FUNCTIONS
from ort_lite._compiler.language.values import Complex, described, is_number, typed
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.vector import FLOAT32, FLOAT64, Vector, where


def is_complex(value: Any) -> bool:
    return isinstance(value, Complex | complex | np.complexfloating)


def _parts(*numbers: Any, dtype: Any = None) -> list[Vector]:
    """The real and the imaginary part of each, all in one type."""
    if not all(is_complex(number) or is_number(number) for number in numbers):
        raise TypeError(f"complex arithmetic takes numbers, not {described(numbers)}")
    parts = [part for z in numbers for part in ((z.real, z.imag) if is_complex(z) else (z, False))]
    dtype = dtype or (FLOAT32 if scalars.widened(*parts) == FLOAT32 else FLOAT64)
    return [typed(part, dtype) for part in parts]


def _of(real: Any = 0.0, imag: Any = False) -> Complex:
    a, b, c, d = _parts(real, imag)
    return Complex(a - d if is_complex(imag) else a, b + c if is_complex(real) else c)


def _quotient(a: Vector, b: Vector, c: Vector, d: Vector) -> Complex:
    """Smith's way, which divides by the greater part first, so that no square overflows."""
    is_flat = abs(c) >= abs(d)
    a, b, c, d = where(is_flat, a, b), where(is_flat, b, -a), where(is_flat, c, d), where(is_flat, d, -c)
    ratio = d / c
    return Complex((a + b * ratio) / (c + d * ratio), (b - a * ratio) / (c + d * ratio))


def _power(base: Any, exponent: Any) -> Any:
    if exponent == 2:
        return base * base
    if base == 0:
        return base + (exponent == 0)
    return cmath.exp(exponent * cmath.log(base))


def _polar(size: Any, angle: Any) -> Complex:
    return Complex(size * FUNCTIONS[math.cos](angle), size * FUNCTIONS[math.sin](angle))


def _root(z: Any) -> Any:
    if z == 0:
        return z
    greater = math.sqrt((abs(z) + abs(z.real)) / np.float32(2))
    lesser = abs(z.imag) / (greater + greater)
    real, imag = (greater, lesser) if z.real >= 0 else (lesser, greater)
    return complex(real, math.copysign(imag, z.imag))


def _size(a: Vector, b: Vector) -> Vector:
    return FUNCTIONS[math.hypot](a, b)


def _angle(a: Vector, b: Vector) -> Vector:
    return FUNCTIONS[math.atan2](b, a)


# They take the parts of their operands.
_OF_PARTS: dict[tuple[Any, ...], Callable[..., Any]] = {
    (operator.add, np.add): lambda a, b, c, d: Complex(a + c, b + d),
    (operator.sub, np.subtract): lambda a, b, c, d: Complex(a - c, b - d),
    (operator.mul, np.multiply): lambda a, b, c, d: Complex(a * c - b * d, a * d + b * c),
    (operator.truediv, np.true_divide): _quotient,
    (operator.pow, np.power): lambda a, b, c, d: trace.call(_power, Complex(a, b), Complex(c, d)),
    (operator.eq,): lambda a, b, c, d: (a == c) & (b == d),
    (operator.ne,): lambda a, b, c, d: (a != c) | (b != d),
    (operator.pos,): Complex,
    (operator.neg, np.negative): lambda a, b: Complex(-a, -b),
    (np.conjugate,): lambda a, b: Complex(a, -b),
    (np.real,): lambda a, b: a,
    (np.imag,): lambda a, b: b,
    (abs, np.absolute): _size,
    (cmath.phase, np.angle): _angle,
    (cmath.polar,): lambda a, b: (_size(a, b), _angle(a, b)),
    (cmath.exp, np.exp): lambda a, b: _polar(FUNCTIONS[math.exp](a), b),
    (cmath.log, np.log): lambda a, b: Complex(FUNCTIONS[math.log](_size(a, b)), _angle(a, b)),
    (cmath.sqrt, np.sqrt): lambda a, b: trace.call(_root, Complex(a, b)),
}
_MAKERS: dict[Any, Callable[..., Complex]] = {
    complex: _of,
    cmath.rect: lambda size, angle: _polar(*_parts(_of(size, angle))),
    np.complex64: lambda number: Complex(*_parts(number, dtype=FLOAT32)),
    np.complex128: lambda number: Complex(*_parts(number, dtype=FLOAT64)),
}


def concerns(function: Any, operands: tuple[Any, ...]) -> bool:
    return function in _MAKERS or getattr(function, "__module__", None) == "cmath" or any(map(is_complex, operands))


def apply(function: Any, *operands: Any) -> Any:
    if function in _MAKERS:
        return _MAKERS[function](*operands)
    for functions, implementation in _OF_PARTS.items():
        if function in functions:
            return implementation(*_parts(*operands))
    raise TypeError(f"{described(function)} of a complex number cannot be compiled; compute with .real and .imag")
