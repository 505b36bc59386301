"""Slices of one axis: where they lie, reading them, and assigning to them."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.expressions import Size
from ort_lite._compiler.program.sizes import ceiling, quotient, remainder
from ort_lite._compiler.program.steps import Step, with_size
from ort_lite._compiler.tracing.array import as_array
from ort_lite._compiler.tracing.assumptions import assumptions
from ort_lite._compiler.tracing.claims import at_least, divisible
from ort_lite._compiler.tracing.handlers import tracing
from ort_lite._compiler.tracing.numbers import as_size, needs_computing, number_for
from ort_lite._compiler.tracing.storage import View

_FARTHEST = 2**62  # a bound beyond this means the same, and int64 might not hold it


@dataclass(frozen=True)
class Span:
    """The positions ``start + i * stride`` along an axis, for each ``i`` below ``count``."""

    axis: int
    start: Size
    count: Size
    stride: int = 1

    @staticmethod
    def of_slice(axis: int, part: slice, size: Size) -> "Span":
        known, stride = assumptions(), 1 if part.step is None else operator.index(part.step)
        if stride == 0:
            raise ValueError("slice step cannot be zero")
        low, high = (0, size) if stride > 0 else (-1, size - 1)

        def bound(given: Any, otherwise: Size) -> Size:
            if given is None:
                return otherwise
            if needs_computing(given):
                return _computed_bound(given, size, low)
            position = as_size(given)
            if isinstance(position, int):
                position = min(max(position, -_FARTHEST), _FARTHEST)
            return known.smaller(known.larger(_from_start(position, size), low), high)

        start = bound(part.start, low if stride > 0 else high)
        stop = bound(part.stop, high if stride > 0 else low)
        distance = known.larger(stop - start if stride > 0 else start - stop, 0)
        return Span(axis, start, ceiling(distance, abs(stride)), stride)

    @staticmethod
    def of_position(axis: int, position: Size, size: Size) -> "Span":
        message = f"index {{}} is out of bounds for axis {axis} with size {{}}"
        for inside in (at_least(position, -size), at_least(size - 1, position)):
            assumptions().require(inside, IndexError, message, position, size, bounds_an_index=True)
        return Span(axis, _from_start(position, size), 1)

    @property
    def view(self) -> View:
        return View(self.read, self.write, may_reorder=False)

    def read(self, whole: Step) -> Step:
        return steps.slice_of(whole, self.axis, self.start, self.count, self.stride)

    def write(self, whole: Step, part: Step) -> Step:
        if self.count == 0:
            return whole
        if self.count == 1 or self.stride == 1:
            return self._write_run(whole, part)
        if self.stride > 0:
            return self._write_column(whole, part)
        size = whole.shape[self.axis]
        mirrored = Span(self.axis, size - 1 - self.start, self.count, -self.stride)
        flip = Span(self.axis, size - 1, size, -1)
        return flip.read(mirrored.write(flip.read(whole), part))

    def _write_run(self, whole: Step, part: Step) -> Step:
        end = self.start + self.count
        before, after = Span(self.axis, 0, self.start), Span(self.axis, end, whole.shape[self.axis] - end)
        return steps.concatenate([before.read(whole), part, after.read(whole)], self.axis)

    def _write_column(self, whole: Step, part: Step) -> Step:
        """Cut the axis into rows of ``stride``. The positions are then a run of one column."""
        axis, size = self.axis, whole.shape[self.axis]
        rows = ceiling(size, self.stride)
        if assumptions().assumes(divisible(size, self.stride)):
            rows = quotient(size, self.stride)
        filler = steps.broadcast(
            steps.constant(0, whole.dtype), with_size(whole.shape, axis, rows * self.stride - size)
        )
        padded = steps.concatenate([whole, filler], axis)
        table = steps.reshape(padded, (*whole.shape[:axis], rows, self.stride, *whole.shape[axis + 1 :]))
        column = Span(axis + 1, remainder(self.start, self.stride), 1)
        run = Span(axis, quotient(self.start, self.stride), self.count)
        upright = steps.reshape(part, (*part.shape[: axis + 1], 1, *part.shape[axis + 1 :]))
        table = column.write(table, run.write(column.read(table), upright))
        return Span(axis, 0, size).read(steps.reshape(table, padded.shape))


def _computed_bound(given: Any, size: Size, low: int) -> Size:
    """It is clamped before it becomes a size, so that the prover knows it to lie on the axis."""
    position: Any = as_array(given)
    length = number_for(size)
    position = (np.minimum(position, _FARTHEST) if position.dtype == np.uint64 else position).astype(np.int64)
    position = np.where(position < 0, position + length, position).clip(low, length + low)
    return tracing().computed((position - low).step, most=size) + low


def _from_start(position: Size, size: Size) -> Size:
    return position + size * assumptions().flag(~at_least(position, 0))
