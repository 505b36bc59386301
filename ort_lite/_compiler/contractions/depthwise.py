"""Plans the layers that have one channel a group."""

import dataclasses

from ort_lite._compiler.contractions.hints import Hints
from ort_lite._compiler.contractions.packing import padded
from ort_lite._compiler.contractions.recognition import Found
from ort_lite._compiler.program import steps
from ort_lite._compiler.program.sizes import ceiling
from ort_lite._compiler.routines.contractions.depthwise import depthwise, pitch_of_weights
from ort_lite._compiler.routines.contractions.layer import WindowAxis

_MOST_OUTPUTS = 8  # of a group. More fill a vector by themselves.
_MOST_TAPS = 1024  # a longer sum would lose accuracy in one register


def plan(found: Found, hints: Hints) -> steps.Contraction | None:
    layer = found.layer
    has_few_outputs = isinstance(layer.outputs, int) and layer.outputs <= _MOST_OUTPUTS
    if layer.channels != 1 or layer.groups == 1 or not has_few_outputs or layer.taps > _MOST_TAPS:
        return None
    if not layer.axes:
        line = WindowAxis(layer.batch, layer.batch, 0, 1, 1, 1)
        found = dataclasses.replace(found, layer=layer._replace(batch=1, axes=(line,)))
    by_tap = steps.reshape(steps.transpose(found.weights, (1, 0, 2, 3)), (layer.taps, layer.columns))
    return found.computed_by(depthwise, padded(by_tap, 1, pitch_of_weights(layer.columns, ceiling)))
