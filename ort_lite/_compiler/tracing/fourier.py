"""``np.fft``, and the windows that go with it. Every transform is a series of three routines along single axes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.expressions import Size
from ort_lite._compiler.program.sizes import quotient
from ort_lite._compiler.program.steps import Step, with_size
from ort_lite._compiler.routines import fourier
from ort_lite._compiler.tracing import barriers, pairs
from ort_lite._compiler.tracing.array import Array, as_array, new, with_numpy
from ort_lite._compiler.tracing.assumptions import assumptions
from ort_lite._compiler.tracing.claims import at_least
from ort_lite._compiler.tracing.dispatch import has_stand_in, implements, takes_complex
from ort_lite._compiler.tracing.elementwise import step_as
from ort_lite._compiler.tracing.numbers import FLOAT64, as_size, number_for, python_type_of
from ort_lite._compiler.tracing.shapes import one_axis

_OPPOSITE_NORMS = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


def _transform(function: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """numpy itself transforms a constant."""

    def record(form: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(form)
        def recorded(a: Any, *arguments: Any, **keywords: Any) -> Any:
            a = as_array(a)
            is_constant = a.step.is_known and not has_stand_in((arguments, keywords))
            return with_numpy(function, (a, *arguments), keywords) if is_constant else form(a, *arguments, **keywords)

        takes_complex(function)
        return implements(function)(recorded)

    return record


def _opposite(norm: Any) -> str:
    if norm not in _OPPOSITE_NORMS:
        raise ValueError(f'Invalid norm value {norm}; should be "backward", "ortho" or "forward".')
    return _OPPOSITE_NORMS[norm]


def _length(n: Any, otherwise: Size) -> Size:
    length = otherwise if n is None else as_size(n)
    assumptions().require(at_least(length, 1), ValueError, "Invalid number of FFT data points ({}) specified.", length)
    return length


def _fitted(step: Step, axis: int, length: Size) -> Step:
    """Cut to the length, or padded with zeros."""
    kept = assumptions().smaller(step.shape[axis], length)
    zeros = steps.broadcast(steps.constant(0, step.dtype), with_size(step.shape, axis, length - kept))
    return steps.concatenate([steps.slice_of(step, axis, 0, kept), zeros], axis)


def _parts(a: Array, axis: int, length: Size) -> list[Step]:
    return [_fitted(part, axis, length) for part in pairs.parts(step_as(a, np.result_type(a.dtype, 1j)))]


def _along(routine: Any, operands: list[Step], axis: int, length: Size, norm: Any) -> list[Step]:
    """``norm`` is that of a forward transform. Where numpy's does not scale, it computes in float64."""
    dtype, shape = operands[0].dtype, operands[0].shape
    is_scaled = _opposite(norm) != "forward"
    found = with_size(shape, axis, quotient(length, 2) + 1 if routine is fourier.rfft else length)
    results = [(dtype, found)] * (1 if routine is fourier.irfft else 2)
    sizes = math.prod(shape[:axis]), length, math.prod(shape[axis + 1 :])
    parts = barriers.routine(routine, operands, results, sizes, working_type=(dtype if is_scaled else FLOAT64).name)
    if not is_scaled:
        return parts
    count = as_array(number_for(length)).astype(dtype)
    factor = 1 / (np.sqrt(count) if norm == "ortho" else count)
    return [(new(part) * factor).step for part in parts]


@_transform(np.fft.fft)
def _fft(a: Array, n: Any = None, axis: int = -1, norm: Any = None) -> Array:
    axis = one_axis(axis, a.ndim)
    length = _length(n, a.sizes[axis])
    return new(pairs.pair(*_along(fourier.fft, _parts(a, axis, length), axis, length, norm)), a.is_row_major)


@_transform(np.fft.ifft)
def _ifft(a: Array, n: Any = None, axis: int = -1, norm: Any = None) -> Array:
    """With the parts exchanged before and after, a forward transform is the inverse."""
    axis = one_axis(axis, a.ndim)
    length = _length(n, a.sizes[axis])
    imaginary, real = _along(fourier.fft, _parts(a, axis, length)[::-1], axis, length, _opposite(norm))
    return new(pairs.pair(real, imaginary), a.is_row_major)


@_transform(np.fft.rfft)
def _rfft(a: Array, n: Any = None, axis: int = -1, norm: Any = None) -> Array:
    if a.dtype.kind == "c":
        raise TypeError(f"np.fft.rfft takes real numbers, but the array is {a.dtype}")
    axis = one_axis(axis, a.ndim)
    length = _length(n, a.sizes[axis])
    return new(pairs.pair(*_along(fourier.rfft, _parts(a, axis, length)[:1], axis, length, norm)), a.is_row_major)


def rfft_as_pairs(a: Array, n: Any) -> Array:
    """Along the last axis, in the array's own precision. A new last axis has the real and the imaginary part."""
    leading, length = a.sizes[:-1], _length(n, a.sizes[-1])
    signals, result = _fitted(a.step, a.ndim - 1, length), (a.dtype, (*leading, quotient(length, 2) + 1, 2))
    sizes = math.prod(leading), length, 1
    (spectrum,) = barriers.routine(fourier.rfft_to_pairs, [signals], [result], sizes, working_type=a.dtype.name)
    return new(spectrum)


@_transform(np.fft.irfft)
def _irfft(a: Array, n: Any = None, axis: int = -1, norm: Any = None) -> Array:
    axis = one_axis(axis, a.ndim)
    length = _length(n, 2 * (a.sizes[axis] - 1))
    (signal,) = _along(fourier.irfft, _parts(a, axis, quotient(length, 2) + 1), axis, length, _opposite(norm))
    return new(steps.cast(signal, a.dtype) if a.dtype == np.float16 else signal, a.is_row_major)


@_transform(np.fft.hfft)
def _hfft(a: Array, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
    return _irfft(a.conjugate(), n, axis, _opposite(norm))


@_transform(np.fft.ihfft)
def _ihfft(a: Array, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
    return _rfft(a, n, axis, _opposite(norm)).conjugate()


def _in_several(last: Any, others: Any, a: Array, s: Any = None, axes: Any = None, norm: Any = None) -> Any:
    """``last`` transforms the last of the axes."""
    axes = range(-(a.ndim if s is None else len(s)), 0) if axes is None else axes
    if s is not None and len(s) != len(axes):
        raise ValueError("Shape and axes have different lengths.")
    lengths = [a.shape[axis] for axis in axes] if s is None else [*s]
    if s is None and last is _irfft:
        lengths[-1] = 2 * (lengths[-1] - 1)
    lengths = [
        a.shape[axis] if n is not None and as_size(n) == -1 else n for n, axis in zip(lengths, axes, strict=True)
    ]
    if not lengths and last is others:
        return a
    forms = [*[others] * (len(lengths) - 1), last]
    for at in range(len(forms)) if last is _irfft else reversed(range(len(forms))):
        a = forms[at](a, lengths[at], axes[at], norm)
    return a


def _in_two(last: Any, others: Any, a: Array, s: Any = None, axes: Any = (-2, -1), norm: Any = None) -> Any:
    return _in_several(last, others, a, s, axes, norm)


for _of_two, _of_several, _last, _others in (
    (np.fft.fft2, np.fft.fftn, _fft, _fft),
    (np.fft.ifft2, np.fft.ifftn, _ifft, _ifft),
    (np.fft.rfft2, np.fft.rfftn, _rfft, _fft),
    (np.fft.irfft2, np.fft.irfftn, _irfft, _ifft),
):
    _transform(_of_two)(functools.partial(_in_two, _last, _others))
    _transform(_of_several)(functools.partial(_in_several, _last, _others))


def _shifted(direction: int, x: Any, axes: Any = None) -> Any:
    x = as_array(x)
    axes = range(x.ndim) if axes is None else axes if np.iterable(axes) else [axes]
    return np.roll(x, [direction * (x.shape[axis] // 2) for axis in axes], list(axes))


implements(np.fft.fftshift)(functools.partial(_shifted, 1))
implements(np.fft.ifftshift)(functools.partial(_shifted, -1))
takes_complex(np.fft.fftshift, np.fft.ifftshift)


def _count(n: Any) -> Size:
    if python_type_of(n) is not int and not (isinstance(n, Array) and n.is_scalar and n.dtype.kind in "iu"):
        raise ValueError("n should be an integer")
    assumptions().require(at_least(as_size(n), 0), ValueError, "n is {}, but cannot be negative", as_size(n))
    return as_size(n)


@implements(np.fft.fftfreq)
def _fftfreq(n: Any, d: Any = 1.0) -> Any:
    places = new(steps.counting(_count(n)))
    return np.where(places < (n + 1) // 2, places, places - n) * (1.0 / (n * d))


implements(np.fft.rfftfreq)(lambda n, d=1.0: new(steps.counting(quotient(_count(n), 2) + 1)) * (1.0 / (n * d)))


def _window(function: Any, shape: Callable[[Any], Any], M: Any) -> Any:
    """``shape`` takes places from -1 to 1."""
    if as_array(M).step.is_known or as_array(M).dtype.kind not in "iu":
        return with_numpy(function, (M,), {})
    count = assumptions().larger(as_size(M), 0)
    span = number_for(count - 1)
    return np.where(span == 0, 1.0, shape((2 * new(steps.counting(count)) - span) / span))


for _function, _shape in {
    np.hanning: lambda t: 0.5 + 0.5 * np.cos(np.pi * t),
    np.hamming: lambda t: 0.54 + 0.46 * np.cos(np.pi * t),
    np.blackman: lambda t: 0.42 + 0.5 * np.cos(np.pi * t) + 0.08 * np.cos(2 * np.pi * t),
    np.bartlett: lambda t: 1 - abs(t),
}.items():
    implements(_function)(functools.partial(_window, _function, _shape))
