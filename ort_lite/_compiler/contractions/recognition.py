"""Describes a product of a view and weights as a layer.

The view's axes are the product's groups, rows and terms. An axis of the base along which both a row and a term move
is a window's: the row gives its stride, and the term its taps. One along which only terms and groups move has channels.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ort_lite._compiler.contractions.views import Factor, Factors, View
from ort_lite._compiler.program import steps
from ort_lite._compiler.program.expressions import Size
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.routines.contractions.layer import Layer, WindowAxis


@dataclass(frozen=True)
class Found:
    """``x`` is in the order ``[batch, *sizes, pitch]``, and ``weights`` is ``[groups, taps, channels, outputs]``."""

    x: Step
    weights: Step
    layer: Layer

    def computed_by(self, function: Callable[..., Any], *packed: Step, **settings: Any) -> steps.Contraction:
        return steps.contraction(function, (self.x, *packed), self.layer, **settings)


def recognized(view: View, groups: Factors, rows: Factors, terms: Factors, weights: Step) -> Found | None:
    """The factors are those of the view. ``weights`` is ``[groups, terms, outputs]``."""
    groups, rows, terms = map(_merged, (groups, rows, terms))
    group_count, _, outputs = weights.shape
    weights = steps.reshape(weights, (group_count, *(factor.extent for factor in terms), outputs))
    view, terms, weights = _with_forward_terms(view, terms, weights)
    moving = [factor.source for factor in rows]
    channel_axes = [
        axis
        for axis in range(len(view.origin))
        if axis not in moving and axis not in view.padded and _is_a_run(_along(axis, groups + terms))
    ]
    pixel_axes = moving + [axis for axis in range(len(view.origin)) if axis not in moving + channel_axes]
    pixel_axes = sorted(pixel_axes) if moving == sorted(moving) else pixel_axes
    axes = [axis for source in pixel_axes if (axis := _window_axis(view, source, rows, terms))]
    if len(axes) < len(pixel_axes) or any(factor.source in pixel_axes for factor in groups):
        return None
    taps = [factor for source in pixel_axes for factor in _along(source, terms)]
    channels = [factor for source in channel_axes for factor in _along(source, terms)]
    x, pitch, first = _channels_last(view, pixel_axes, channel_axes, [*groups, *channels])
    batch: Size = 1
    while axes and axes[0] == WindowAxis(axes[0].size, axes[0].size, 0, 1, 1, 1):
        batch *= axes.pop(0).size
    layer = Layer(batch, tuple(axes), group_count, _count(channels), outputs, pitch, first)
    ordered = steps.transpose(weights, (0, *(1 + terms.index(factor) for factor in taps + channels), 1 + len(terms)))
    return Found(x, steps.reshape(ordered, (group_count, layer.taps, layer.channels, outputs)), layer)


def _with_forward_terms(view: View, terms: Factors, weights: Step) -> tuple[View, Factors, Step]:
    """Where the view is reversed, reverse the weights instead. They have an axis for each term."""
    origin, forward = list(view.origin), list(terms)
    for position, (source, extent, step) in enumerate(terms):
        if isinstance(step, int) and step < 0:
            origin[source] += (extent - 1) * step
            forward[position] = Factor(source, extent, -step)
            weights = steps.slice_of(weights, 1 + position, extent - 1, extent, -1)
    return replace(view, origin=tuple(origin)), tuple(forward), weights


def _count(factors: Sequence[Factor]) -> Size:
    return math.prod(factor.extent for factor in factors)


def _merged(factors: Factors) -> Factors:
    """Undoes the splits of a reshape."""
    merged: list[Factor] = []
    for factor in (factor for factor in factors if factor.extent != 1):
        if merged and (merged[-1].source, merged[-1].step) == (factor.source, factor.step * factor.extent):
            factor = factor._replace(extent=merged.pop().extent * factor.extent)
        merged.append(factor)
    return tuple(merged)


def _along(source: int, factors: Sequence[Factor]) -> list[Factor]:
    return [factor for factor in factors if factor.source == source]


def _is_a_run(factors: Sequence[Factor]) -> bool:
    """Whether they count through neighbouring elements, the last one fastest."""
    return all(factor.step == _count(factors[position + 1 :]) for position, factor in enumerate(factors))


def _window_axis(view: View, source: int, rows: Factors, terms: Factors) -> WindowAxis | None:
    still = [Factor(source, 1, 1)]
    (row, *more_rows), (tap, *more_taps) = _along(source, rows) or still, _along(source, terms) or still
    fixed = [number for number in (tap.extent, row.step, tap.step) if isinstance(number, int) and number > 0]
    if more_rows or more_taps or len(fixed) < 3:
        return None
    return WindowAxis(view.base.shape[source], row.extent, -view.origin[source], *fixed)


def _channels_last(
    view: View, pixel_axes: list[int], channel_axes: list[int], wanted: list[Factor]
) -> tuple[Step, Size, Size]:
    """The base with these factors last, its pitch and its first channel. Part of an input's channels needs no copy."""
    stored = [factor for source in channel_axes for factor in _along(source, wanted)]
    x, rank = steps.transpose(view.base, pixel_axes + channel_axes), len(pixel_axes)
    for axis, source in enumerate(channel_axes, rank):
        x = steps.slice_of(x, axis, view.origin[source], _count(_along(source, stored)))
    is_one_run = stored == wanted and len(channel_axes) == 1
    is_cut = isinstance(x, steps.Slice) and (x.axis, x.stride) == (rank, 1)
    if is_one_run and is_cut and isinstance(steps.before_reshapes(x.source), steps.Input):
        return x.source, x.source.shape[rank], x.start  # type: ignore[attr-defined]
    x = steps.reshape(x, (*x.shape[:rank], *(factor.extent for factor in stored)))
    return steps.transpose(x, (*range(rank), *(rank + stored.index(factor) for factor in wanted))), _count(wanted), 0
