"""Plans the direct algorithm, which takes every layer."""

from ort_lite._compiler.contractions.hints import Hints
from ort_lite._compiler.contractions.packing import in_panels
from ort_lite._compiler.contractions.recognition import Found
from ort_lite._compiler.program import steps
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.routines.contractions.blocking import blocks_for
from ort_lite._compiler.routines.contractions.direct import direct, packing_first
from ort_lite._compiler.routines.contractions.indirection import Reading
from ort_lite._compiler.routines.contractions.layer import Layer, WindowAxis

_SHORT_RUN = 16  # channels


def plan(found: Found, hints: Hints) -> steps.Contraction:
    layer = found.layer
    depth, columns = hints.typical(layer.taps * layer.channels), hints.typical(layer.columns)
    blocks = blocks_for(depth, columns, found.x.dtype.itemsize)
    settings = {"reading": reading_of(layer, hints), "blocks": blocks}
    is_input = isinstance(steps.before_reshapes(found.weights), steps.Input)
    if layer.groups == layer.taps == 1 and is_input and not hints.is_weight(found.weights):
        return found.computed_by(packing_first, found.weights, **settings)
    return found.computed_by(direct, packed(found), **settings)


def packed(found: Found) -> Step:
    groups, taps, channels, outputs = found.weights.shape
    return in_panels(steps.reshape(found.weights, (groups, taps * channels, outputs)))


def reading_of(layer: Layer, hints: Hints) -> Reading:
    if all(axis == WindowAxis(axis.size, axis.size, 0, 1, 1, axis.dilation) for axis in layer.axes):
        return Reading.ROWS
    last = layer.axes[-1]
    can_join = layer.groups == 1 and layer.channels == layer.pitch and last.dilation == 1 and last.taps > 1
    return Reading.LINES if can_join and hints.typical(layer.channels) <= _SHORT_RUN else Reading.TAPS
