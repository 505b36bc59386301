"""``x[mask]``, ``nonzero`` and their relatives, whose sizes come from the data.

The true elements are counted, their positions listed, and the array gathered at those. Neither of the last two is
needed where the selection is only reduced, or goes back under its mask:

    np.exp(x[mask]).sum()        ->   np.where(mask, np.exp(x), 0).sum()
    y[mask] = np.exp(x[mask])    ->   y[...] = np.where(mask, np.exp(x), y)
"""

from typing import Any, NamedTuple

import numpy as np

from ort_lite._compiler.program import constant_folding, steps
from ort_lite._compiler.program.expressions import late_in
from ort_lite._compiler.program.steps import INT64, Step, with_size
from ort_lite._compiler.routines import compaction
from ort_lite._compiler.tracing import barriers
from ort_lite._compiler.tracing.array import Array, as_array, call, new
from ort_lite._compiler.tracing.assumptions import refuse
from ort_lite._compiler.tracing.dispatch import implements
from ort_lite._compiler.tracing.handlers import tracing
from ort_lite._compiler.tracing.numbers import BOOL, number_for
from ort_lite._compiler.tracing.views import ravel, with_axis


def flattened(step: Step) -> Step:
    return steps.reshape(step, (step.count,))


def true_positions(mask: Step) -> Step:
    """Counted through all its elements."""
    flat = flattened(mask)
    if flat.is_known:
        return steps.constant(np.flatnonzero(constant_folding.array_of(flat)))
    count = tracing().computed(new(flat).sum().step, most=flat.count)
    (positions,) = barriers.routine(compaction.nonzero, [flat], [(INT64, (count,))], (flat.count,))
    return positions


def taken(source: Step, axis: int, positions: Step) -> Step:
    """The positions are a vector, and known to be in range."""
    lane = steps.reshape(positions, with_size((1,) * len(source.shape), axis, positions.count))
    return steps.Gather((source, lane), source.dtype, with_size(source.shape, axis, positions.count), axis)


def selected(source: Step, axis: int, mask: Step) -> Step:
    """The mask has the shape of some axes from ``axis`` on. One axis takes their place."""
    table = steps.reshape(source, (*source.shape[:axis], mask.count, *source.shape[axis + len(mask.shape) :]))
    return taken(table, axis, true_positions(mask))


class Unselected(NamedTuple):
    """``whole`` has a value at every position of an axis, and the vector ``mask`` says which of them count."""

    whole: Step
    mask: Step


def unselected(step: Step, axis: int) -> Unselected | None:
    """What a step was selected from along this axis, if only elementwise functions came after the selection."""
    count, from_end = step.shape[axis], axis - len(step.shape)
    if not late_in(count) or tracing().is_nested:  # in a loop, each turn would pass over the whole array
        return None
    parts = [part for part in steps.in_order([step]) if len(part.shape) >= -from_end and part.shape[from_end] == count]
    masks = {part: mask for part in parts if (mask := _mask_behind(part, from_end))}
    if len(set(masks.values())) != 1:
        return None
    (mask,), wholes = set(masks.values()), {part: part.source for part in masks}

    def is_ready(operand: Step) -> bool:
        return operand in wholes or len(operand.shape) < -from_end or operand.shape[from_end] == 1

    for part in parts:
        if isinstance(part, steps.Map | steps.Broadcast) and all(map(is_ready, part.operands)):
            operands = tuple(wholes.get(operand, operand) for operand in part.operands)
            shape = with_size(part.shape, len(part.shape) + from_end, mask.count)
            if isinstance(part, steps.Map):
                wholes[part] = steps.Map(operands, part.dtype, shape, part.function)
            else:
                wholes[part] = steps.broadcast(operands[0], shape)
    return Unselected(wholes[step], mask) if step in wholes else None


def _mask_behind(step: Step, from_end: int) -> Step | None:
    """The mask that selects this step from its source, along that axis."""
    if not isinstance(step, steps.Gather) or step.axis != len(step.shape) + from_end:
        return None
    lane = step.operands[1]
    positions = lane.source if isinstance(lane, steps.Reshape) else lane
    routine = positions.source if isinstance(positions, steps.Result) else None
    if not isinstance(routine, steps.Routine) or routine.function is not compaction.nonzero:
        return None
    is_whole = step.source.shape == with_size(step.shape, step.axis, routine.source.count)
    return routine.source if is_whole and step.shape[step.axis] == positions.count else None


def _truths(a: Any) -> Step:
    return as_array(a).astype(BOOL).step


implements(np.flatnonzero, on_data=True)(lambda a: new(true_positions(_truths(a))))


@implements(np.nonzero, on_data=True)
def nonzero(a: Any) -> tuple[Array, ...]:
    mask = _truths(a)
    if not mask.shape:
        raise ValueError("Calling nonzero on 0d arrays is not allowed. Use np.atleast_1d(scalar).nonzero() instead.")
    flat, coordinates = new(true_positions(mask)), list[Array]()
    for size in map(number_for, reversed(mask.shape[1:])):
        outer = flat // size
        coordinates.insert(0, flat - outer * size)
        flat = outer
    return flat, *coordinates


implements(np.tril_indices, on_data=True)(lambda n, k=0, m=None: nonzero(call(np.tri, (n, m, k, bool), {})))
implements(np.triu_indices, on_data=True)(lambda n, k=0, m=None: nonzero(~call(np.tri, (n, m, k - 1, bool), {})))


def _implement_from_matrix(function: Any, from_sizes: Any) -> None:
    @implements(function, on_data=True)
    def from_matrix(arr: Any, k: Any = 0) -> Any:
        rows, columns = as_array(arr).shape
        return call(from_sizes, (rows, k, columns), {})


_implement_from_matrix(np.tril_indices_from, np.tril_indices)
_implement_from_matrix(np.triu_indices_from, np.triu_indices)


@implements(np.trim_zeros, on_data=True)
def _trim_zeros(filt: Any, trim: str = "fb") -> Any:
    if not isinstance(filt, Array) or filt.ndim != 1 or trim.lower() not in ("fb", "bf", "f", "b"):
        refuse("this use of np.trim_zeros", 'it compiles for a vector, with trim "f", "b" or "fb"')
    counted, is_kept = new(steps.counting(filt.sizes[0])), filt.astype(BOOL)
    start = np.where(is_kept, counted, filt.size).min(initial=np.iinfo(INT64).max) if "f" in trim.lower() else None
    stop = np.where(is_kept, counted + 1, 0).max(initial=0) if "b" in trim.lower() else None
    return filt[start if start is None else np.minimum(start, filt.size) : stop]


@implements(np.argwhere, on_data=True)
def _argwhere(a: Any) -> Any:
    x = as_array(a)
    found: Any = np.stack(nonzero(np.atleast_1d(x)), -1)
    return new(found[:, : x.ndim].step)


@implements(np.compress, on_data=True)
def _compress(condition: Any, a: Any, axis: Any = None) -> Any:
    """The condition may be shorter than the axis, or longer and false from there on."""
    mask = _truths(condition)
    if len(mask.shape) != 1:
        raise ValueError("condition must be a 1-d array")
    return np.take(as_array(a), new(true_positions(mask)), axis)


implements(np.extract, on_data=True)(lambda condition, arr: _compress(ravel(condition), arr))


@implements(np.delete, on_data=True)
def _delete(arr: Any, obj: Any, axis: Any = None) -> Array:
    x, axis = with_axis(arr, axis)
    is_kept = new(steps.broadcast(steps.constant(True), (x.sizes[axis],)))
    is_kept[obj, ...] = False  # a tuple lists places on the one axis
    return new(selected(x.step, axis, is_kept.step))
