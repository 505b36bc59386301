"""Lowers an ``Update`` to a nest that writes into the old array.

A view has no place twice, so ``y[:, t] = v`` is a loop like any other, for the threads and the vectors. Places from
arrays of indices may repeat. Those are written in order, and only a row that one index picks is written as vectors.
The threads share rows that no index can leave.
"""

import dataclasses
from collections.abc import Container

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.expressions import linear_in, variables_of
from ort_lite._compiler.program.sizes import is_nonnegative, is_within
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.scheduling import loop_transforms
from ort_lite._compiler.scheduling.loop_body import Load
from ort_lite._compiler.scheduling.materialization import is_short
from ort_lite._compiler.scheduling.nests import Lowering, NameSupply, Nest, variables_in
from ort_lite._compiler.vectors.target import Target
from ort_lite._compiler.vectors.vector import computed_as


def hazards(whole: Step, part: Step | None, computed: Step, stored: Container[Step]) -> list[Step]:
    """What to store first, so that ``computed`` reads no element of ``whole`` after that has been overwritten.

    It may read the very element that it replaces in ``part``, and any that lies apart from all of those.
    """
    readers = {whole}
    for step in steps.in_order([computed], stored):
        if not readers.isdisjoint(step.operands) and not (part and _are_apart(step, part, whole)):
            readers.add(step)
    found, pending, seen = [], [computed], {part}
    while pending:
        if (step := pending.pop()) in seen or step not in readers:
            continue
        seen.add(step)
        if step is not whole and isinstance(step, steps.Broadcast if part is None else steps.Broadcast | steps.Map):
            pending += step.operands
        else:
            found.append(step)
    return found


def _are_apart(one: Step, other: Step, whole: Step) -> bool:
    ones, others = _slices(one, whole), _slices(other, whole)
    return any(
        is_nonnegative(high.start - low.start - low.shape[axis])
        for axis in ones.keys() & others.keys()
        for low, high in ((ones[axis], others[axis]), (others[axis], ones[axis]))
    )


def _slices(view: Step, whole: Step) -> dict[int, steps.Slice]:
    """By axis, the runs of ``whole`` that the view lies within."""
    found: dict[int, steps.Slice] = {}
    while view is not whole:
        if not isinstance(view, steps.VIEWS):
            return {}
        if not isinstance(view, steps.Slice):
            found = {}
        elif view.stride == 1:
            found[view.axis] = view
        else:
            found.pop(view.axis, None)
        view = view.source
    return found


def scatter_nest(array: Step, places: Step, values: Step, function: object, target: Target) -> Nest:
    """``places`` and ``values`` need no loops of their own."""
    names = NameSupply()
    lowering, index = Lowering((), names), tuple(map(names.index, places.shape))
    store = Load(array.dtype, (), (lowering.place(places, index, array.count),), array)
    nest = Nest(variables_in(*index), (store,), (lowering.value(values, index),), function=function)
    nest = loop_transforms.with_collapsed_loops(loop_transforms.split(nest, names), names)
    row = nest.variables[-1] if nest.variables else None
    if row is None or is_short(row.extent) or loop_transforms.stride_of(nest.stores[0].sizes[0], row) != 1:
        return nest
    lanes = target.vector_bytes // computed_as(array.dtype).itemsize
    return dataclasses.replace(nest, vector=row, lanes=lanes, tail_lanes=lanes)


def has_independent_rows(nest: Nest) -> bool:
    """Whether each turn of the outermost loop writes only its own run of memory, as ``put_along_axis`` on rows does."""
    line = linear_in(nest.stores[0].sizes[0], nest.variables[0]) if len(nest.variables) > 1 else None
    return line is not None and not variables_of(line[0]) and is_within(line[1], line[0])
