"""Fourier transforms. The last axis of a tensor holds a real number, or the two parts of a complex one."""

import operator

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.lib.stride_tricks import sliding_window_view

from ort_lite._compiler.tracing.array import Array
from ort_lite._compiler.tracing.fourier import rfft_as_pairs
from ort_lite.graphs._definitions.arrays import along, require, require_rank, require_shape
from ort_lite.graphs._definitions.sizes import only_number
from ort_lite.graphs._definitions.table import Size, Tensor, defines


def _as_numbers(x: Tensor) -> Tensor:
    parts = int(x.shape[-1])
    if parts not in (1, 2):
        raise ValueError(f"the last axis has the size {parts}, but must have 1 for real numbers or 2 for complex ones")
    return x[..., 0] if parts == 1 else x[..., 0] + 1j * x[..., 1]


def _spectrum(signal: Tensor, length: Size, axis: int, is_onesided: bool) -> Tensor:
    """numpy keeps to float32 only in a transform that it scales."""
    if isinstance(signal, Array) and signal.dtype.kind == "f" and is_onesided and axis == signal.ndim - 1:
        return rfft_as_pairs(signal, length)  # the usual case, which then needs no pass to scale and stack the parts
    half = length // 2 + 1
    if signal.dtype.kind == "c":
        spectrum = np.fft.fft(signal, length, axis, "forward")[along(axis, slice(half if is_onesided else None))]
    else:
        spectrum = np.fft.rfft(signal, length, axis, "forward")
        if not is_onesided:
            mirrored = np.flip(spectrum[along(axis, slice(1, length - half + 1))], axis)
            spectrum = np.concatenate([spectrum, mirrored.conj()], axis)
    return np.stack([spectrum.real * length, spectrum.imag * length], -1)


@defines("DFT", sizes=(1, 2))
def _dft(
    x: Tensor, lengths: list[Size] | None = None, axes: list[Size] | None = None, *, inverse: int, onesided: int
) -> Tensor:
    axis = normalize_axis_index(-2 if axes is None else operator.index(only_number(axes, "axis")), x.ndim)
    if axis == x.ndim - 1:
        raise ValueError("the last axis holds the parts of each number, and cannot be transformed")
    signal, size = _as_numbers(x), x.shape[axis]
    usual_length = 2 * (size - 1) if inverse and onesided else size
    length = usual_length if lengths is None else only_number(lengths, "dft_length")
    if not inverse:
        return _spectrum(signal, length, axis, bool(onesided))
    if onesided:
        return np.fft.irfft(signal, length, axis)[..., None]
    y = np.fft.ifft(signal, length, axis)
    return np.stack([y.real, y.imag], -1)


@defines("STFT", sizes=(1, 3))
def _stft(
    x: Tensor, strides: list[Size], window: Tensor = None, lengths: list[Size] | None = None, *, onesided: int
) -> Tensor:
    """As in the runtime, a real signal needs no last axis."""
    require_rank(x, 2, 3)
    signal = x if x.ndim == 2 else _as_numbers(x)
    stride = operator.index(only_number(strides, "frame_step"))
    usual_length = x.shape[1] if window is None else window.size
    length = usual_length if lengths is None else only_number(lengths, "frame_length")
    require(stride > 0, f"frame_step is {stride}, but must be positive")
    frames = sliding_window_view(signal, length, 1)[:, ::stride]
    if window is not None:
        require_shape(window, (length,), "the window")
        frames = frames * window
    return _spectrum(frames, length, 2, bool(onesided))
