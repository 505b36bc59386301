"""Weights in the order in which the microkernel reads them."""

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.expressions import Size
from ort_lite._compiler.program.sizes import ceiling
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.routines.contractions.blocking import PANEL


def in_panels(weights: Step) -> Step:
    """``[..., depth, columns]`` as ``[..., panels, depth, 16]``. Zeros fill the last panel."""
    *leading, depth, columns = weights.shape
    panels, rank = ceiling(columns, PANEL), len(leading)
    split = steps.reshape(padded(weights, rank + 1, panels * PANEL), (*leading, depth, panels, PANEL))
    return steps.transpose(split, (*range(rank), rank + 1, rank, rank + 2))


def padded(source: Step, axis: int, size: Size) -> Step:
    """With zeros at the end of an axis."""
    missing = steps.with_size(source.shape, axis, size - source.shape[axis])
    return steps.concatenate([source, steps.broadcast(steps.constant(0, source.dtype), missing)], axis)
