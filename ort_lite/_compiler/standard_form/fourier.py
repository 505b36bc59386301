"""The Fourier routines, as DFT nodes on ``[outer, length, inner, parts]``.

They compute in float64, since the runtime's error grows with a length that is no power of two. In float32 it is 1e-3
at a length of 10,000.
"""

from typing import Any

import numpy as np

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.expressions import Size
from ort_lite._compiler.program.sizes import quotient
from ort_lite._compiler.routines import fourier
from ort_lite._compiler.standard_form import layout
from ort_lite._compiler.standard_form.sizes import SizeNodes
from ort_lite._compiler.standard_form.values import FLOAT64, Value, applied, implements, where

_OPSET_WITH_DFT, _OPSET_WITH_AXIS_AS_INPUT = 17, 20


@implements(fourier.fft, fourier.rfft)
def _forward(step: steps.Routine, operands: list[Value], sizes: SizeNodes) -> list[Value]:
    length = step.arguments[1]
    kept = quotient(length, 2) + 1 if step.function is fourier.rfft else length
    return _transformed(step, _as_signals(step, operands, length, sizes), kept, sizes)


@implements(fourier.irfft)
def _to_real(step: steps.Routine, operands: list[Value], sizes: SizeNodes) -> list[Value]:
    """Of the whole spectrum, reversed. Older runtimes have no inverse of half a spectrum."""
    length = step.arguments[1]
    places = sizes.counting(length)
    mirrored = sizes.scalar(length) - places
    halves = _as_signals(step, operands, quotient(length, 2) + 1, sizes)
    real, imaginary = (half.call("Gather", applied(np.minimum, places, mirrored), axis=1) for half in halves)
    is_end: Any = np.logical_or(places == 0, places == mirrored)
    is_end, is_mirrored = (x.call("Reshape", [-1, 1, 1]) for x in (is_end, places > mirrored))
    return _transformed(step, [real, where(is_end, 0, where(is_mirrored, imaginary, -imaginary))], length, sizes)


def _as_signals(step: steps.Routine, operands: list[Value], length: Size, sizes: SizeNodes) -> list[Value]:
    outer, _, inner = step.arguments
    return [layout.reshaped(x, step.source.shape, (outer, length, inner, 1), sizes).cast(FLOAT64) for x in operands]


def _transformed(step: steps.Routine, parts: list[Value], kept: Size, sizes: SizeNodes) -> list[Value]:
    (outer, length, inner), (first, *others) = step.arguments, parts
    if first.opset < _OPSET_WITH_DFT:
        raise NotImplementedError(f"np.fft needs opset {_OPSET_WITH_DFT}, but the model has {first.opset}")
    signals, onesided = first.call("Concat", *others, axis=3) if others else first, int(not others)
    if first.opset < _OPSET_WITH_AXIS_AS_INPUT:
        spectra = signals.call("DFT", axis=1, onesided=onesided)
    else:
        spectra = signals.call("DFT", sizes.scalar(length), 1, onesided=onesided)
    return [
        layout.reshaped(layout.part_of(spectra, 3, side, side + 1).cast(dtype), (outer, kept, inner, 1), shape, sizes)
        for side, (dtype, shape) in enumerate(step.types)
    ]
