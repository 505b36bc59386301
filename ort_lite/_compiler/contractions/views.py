"""Sees through slices, padding, windows and reshapes, to the array that they read.

With ``x`` of shape ``[100]``, ``sliding_window_view(np.pad(x, 1), 3)[::2]`` has the origin -1, and the axes

    [Factor(source=0, extent=50, step=2)], [Factor(source=0, extent=3, step=1)]

So its element ``[p, t]`` is ``x[-1 + 2 * p + t]``, or the fill where that lies outside.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.expressions import Size, exact_quotient
from ort_lite._compiler.program.sizes import Shape, is_nonnegative
from ort_lite._compiler.program.steps import Step, with_size


class Factor(NamedTuple):
    """A digit of an axis's index. Each of its ``extent`` values moves by ``step`` along an axis of the base."""

    source: int
    extent: Size
    step: Size


Factors = tuple[Factor, ...]


@dataclass(frozen=True)
class View:
    base: Step
    origin: Shape  # on each axis of the base
    axes: tuple[Factors, ...]
    padded: frozenset[int] = frozenset()  # the axes of the base that it may reach beyond

    @staticmethod
    def whole(base: Step) -> "View":
        axes = tuple((Factor(axis, size, 1),) for axis, size in enumerate(base.shape))
        return View(base, (0,) * len(axes), axes)

    def changed(self, axis: int, shift: Size, *factors: Factor) -> "View":
        """The axis has one factor. It starts so many steps later, and gets these."""
        ((source, _, step),) = self.axes[axis]
        origin = with_size(self.origin, source, self.origin[source] + shift * step)
        axes = (*self.axes[:axis], factors, *self.axes[axis + 1 :])
        return dataclasses.replace(self, origin=origin, axes=axes)


class Views:
    """It sees through padding with ``fill``, a constant of rank 0, and no other."""

    def __init__(self, fill: Step) -> None:
        self._fill = fill
        self._found: dict[tuple[Step, Step | None], View] = {}  # all the slices of a window lead to the same steps

    def of(self, step: Step, base: Step | None = None) -> View:
        """It looks no further than ``base``. A step that it cannot see through is its own base."""
        if (step, base) not in self._found:
            self._found[step, base] = (None if step is base else self._through(step, base)) or View.whole(step)
        return self._found[step, base]

    def _through(self, step: Step, base: Step | None) -> View | None:
        match step:
            case steps.Gather():
                return self._gathered_windows(step, base)
            case steps.Slice():
                view, factor = self._with_one_factor(step.source, step.axis, base)
                kept = Factor(factor.source, step.shape[step.axis], factor.step * step.stride)
                return view.changed(step.axis, step.start, kept)
            case steps.Concatenate():
                return self._padding(step, base) or self._stacked_windows(step, base)
            case steps.Transpose() | steps.Reshape():
                view = self.of(step.source, base)
                if view.base is step.source:  # so far it only rearranges, which the caller can do as well
                    return None
                if isinstance(step, steps.Transpose):
                    return dataclasses.replace(view, axes=tuple(view.axes[axis] for axis in step.order))
                axes = _regrouped([factor for axis in view.axes for factor in axis], step.shape)
                return None if axes is None else dataclasses.replace(view, axes=axes)
        return None

    def _with_one_factor(self, step: Step, axis: int, base: Step | None) -> tuple[View, Factor]:
        view = self.of(step, base)
        view = view if len(view.axes[axis]) == 1 else View.whole(step)
        return view, view.axes[axis][0]

    def _padding(self, step: steps.Concatenate, base: Step | None) -> View | None:
        are_fill = [steps.uniform_value(part) is self._fill for part in step.operands]
        if are_fill.count(False) != 1:
            return None
        position, axis = are_fill.index(False), step.axis
        view, factor = self._with_one_factor(inner := step.operands[position], axis, base)
        start, size = view.origin[factor.source], view.base.shape[factor.source]
        sharing = [other for factors in view.axes for other in factors if other.source == factor.source]
        covers = factor.step == 1 and is_nonnegative(-start) and is_nonnegative(start + factor.extent - size)
        if not covers or len(sharing) > 1:
            view = View.whole(inner)
        source, before = view.axes[axis][0].source, sum(part.shape[axis] for part in step.operands[:position])
        view = view.changed(axis, -before, Factor(source, step.shape[axis], 1))
        return dataclasses.replace(view, padded=view.padded | {source})

    def _stacked_windows(self, step: steps.Concatenate, base: Step | None) -> View | None:
        """A stack of equal slices that start at equal distances."""
        if any(part.shape[step.axis] != 1 for part in step.operands):
            return None
        parts = [steps.reshape(part, with_size(part.shape, step.axis)) for part in step.operands]
        # A slice of a padded array may be just the array, which shows neither the padding nor the base.
        for end in (parts[0], parts[-1]):
            views = [self.of(part, self.of(end, base).base) for part in parts]
            if factor := _progression(views):
                axes = (*views[0].axes[: step.axis], (factor,), *views[0].axes[step.axis :])
                padded = frozenset().union(*(view.padded for view in views))
                return View(views[0].base, views[0].origin, axes, padded)
        return None

    def _gathered_windows(self, picked: steps.Gather, base: Step | None) -> View | None:
        """As ``steps.windows`` gathers them, if they start at equal distances."""
        grid = steps.before_reshapes(lane := picked.operands[1])
        if not isinstance(grid, steps.Map) or grid.function is not np.add or lane.count != lane.shape[picked.axis]:
            return None
        column, shifts = grid.operands
        starts = self.of(steps.before_reshapes(column))
        are_counted = isinstance(starts.base, steps.Range) and isinstance(shifts, steps.Range) and not starts.padded
        if not are_counted or [*map(len, starts.axes)] != [1] or column.shape != (column.count, 1):
            return None
        view, (source, _, step) = self._with_one_factor(picked.source, picked.axis, base)
        factors = Factor(source, column.count, step * starts.axes[0][0].step), Factor(source, shifts.count, step)
        return view.changed(picked.axis, starts.origin[0], *factors)


def _progression(views: Sequence[View]) -> Factor | None:
    """What leads from each view to the next, if that is always the same move along one axis."""
    if len({(view.base, view.axes) for view in views}) != 1:
        return None
    moves = {
        tuple(end - start for start, end in zip(one.origin, other.origin, strict=True))
        for one, other in itertools.pairwise(views)
    }
    moved = [Factor(source, len(views), step) for move in moves for source, step in enumerate(move) if step != 0]
    return moved[0] if len(moves) == len(moved) == 1 else None


def _regrouped(factors: Sequence[Factor], shape: Shape) -> tuple[Factors, ...] | None:
    """The same factors as the axes of another shape. One may be split, if it then fills an axis."""
    rest, axes = [factor for factor in factors if factor.extent != 1], []
    for size in shape:
        products = [math.prod(factor.extent for factor in rest[:count]) for count in range(len(rest) + 1)]
        if size in products:
            count = products.index(size)
            axes.append(tuple(rest[:count]))
            del rest[:count]
        elif rest and size != 0 and (inner := exact_quotient(rest[0].extent, size)) is not None:
            axes.append((Factor(rest[0].source, size, rest[0].step * inner),))
            rest[0] = rest[0]._replace(extent=inner)
        else:
            return None
    return None if rest else tuple(axes)
