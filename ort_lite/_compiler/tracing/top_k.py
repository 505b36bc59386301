"""Selection, in a finished program. A sort whose result is only sliced computes only the window that the slices read:

    np.argsort(x)[:, 2:5]   ->   the positions of ranks 2, 3 and 4, of which it takes [:, 0:3]

``argmax`` is two reductions, which fuse with their neighbours. Where the program has barriers anyway, that of a stored
array becomes a routine, which reads it once.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from ort_lite._compiler.program import blocks, steps
from ort_lite._compiler.program.expressions import Size, late_in
from ort_lite._compiler.program.program import Program
from ort_lite._compiler.program.sizes import guess, maximum, minimum
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.program.substitution import Substitution
from ort_lite._compiler.routines.argmax import first_extremes
from ort_lite._compiler.routines.sorting import sort_rows

Readers = Mapping[Step, list[Step | None]]  # None stands for a use of the whole, such as an output
_SHORTEST_SEARCHED = 128  # elements in a row, if that is fixed
_extremes: weakref.WeakKeyDictionary[Step, Step] = weakref.WeakKeyDictionary()


def note_extreme(formula: Step, rows: Step, ufunc: np.ufunc) -> None:
    """``formula`` is the first position of each row's maximum or minimum, with the axis kept."""
    whole = rows.source if isinstance(rows, steps.Reshape) else rows
    # Several rows that a loop carries keep the formula, with which the loop can be cut into tiles.
    is_stored = isinstance(whole, steps.Input) or (isinstance(whole, steps.Parameter) and formula.count == 1)
    if is_stored and rows.dtype.char in "fd" and guess(rows.shape[-1]) >= _SHORTEST_SEARCHED:
        types, settings = ((steps.INT64, formula.shape),), (("ufunc", ufunc),)
        routine = steps.Routine((rows,), steps.BOOL, (), first_extremes, types, rows.shape[-1:], settings, False)
        _extremes[formula] = steps.cast(routine.results[0], formula.dtype)


def with_selections(program: Program) -> Program:
    if program.is_straight:
        return program
    found = {step: _extremes[step] for step in blocks.with_nested(program.steps) if step in _extremes}
    return _with_windows(Substitution(found).program(program) if found else program)


def _with_windows(program: Program) -> Program:
    every = blocks.with_nested(program.steps)
    sorts = [step for step in every if isinstance(step, steps.Routine) and step.function is sort_rows]
    readers = _readers(program, every) if sorts else {}
    for sort in sorts:
        if dict(sort.settings)["is_whole"] and (replacements := _narrowed(sort, readers)):
            return _with_windows(Substitution(replacements).program(program))
    return program


def _readers(program: Program, every: list[Step]) -> Readers:
    readers = defaultdict[Step, list[Step | None]](list)
    ends = [*program.outputs, *blocks.steps_of(*program.effects)]
    for step in every:
        for operand in step.operands:
            readers[operand].append(step)
        for block in blocks.blocks_of(step):
            ends += [*block.results, *blocks.steps_of(*block.effects)]
    for step in ends:
        readers[step].append(None)
    return readers


def _narrowed(sort: steps.Routine, readers: Readers) -> dict[Step, Step]:
    (whole,), length = sort.results, sort.source.shape[-1]
    reads = [*_slices_along(whole, len(whole.shape) - 1, readers)]
    slices = [read for read in reads if read is not None]
    if not slices or None in reads:
        return {}
    starts, stops = zip(*map(_extent, slices), strict=True)
    # The sort may run before the guard of a slice that is out of bounds.
    stop = maximum(minimum(functools.reduce(maximum, stops), length), 0)
    start = minimum(maximum(functools.reduce(minimum, starts), 0), stop)
    if stop - start == length or not late_in(start, stop) <= late_in(length):  # a later size may not be known yet
        return {}
    types = ((whole.dtype, (*whole.shape[:-1], stop - start)),)
    settings = tuple((dict(sort.settings) | {"is_whole": False}).items())
    fields = sort.operands, sort.dtype, sort.shape, sort_rows, types, (length, start, stop - start), settings, False
    (window,) = steps.Routine(*fields).results

    def viewed(view: Step) -> Step:
        if isinstance(view, steps.Slice):
            return steps.slice_of(viewed(view.source), view.axis, view.start, view.shape[view.axis], view.stride)
        return steps.transpose(viewed(view.source), view.order) if isinstance(view, steps.Transpose) else window

    return {
        read: steps.slice_of(viewed(read.source), read.axis, read.start - start, read.shape[read.axis], read.stride)
        for read in slices
    }


def _slices_along(view: Step, axis: int, readers: Readers) -> Iterator[steps.Slice | None]:
    """Each slice of the sorted axis, after transposes and slices of others, and None for each other use."""
    for reader in readers[view]:
        if isinstance(reader, steps.Transpose):
            yield from _slices_along(reader, reader.order.index(axis), readers)
        elif isinstance(reader, steps.Slice) and reader.axis != axis:
            yield from _slices_along(reader, axis, readers)
        else:
            yield reader if isinstance(reader, steps.Slice) and abs(reader.stride) == 1 else None


def _extent(read: steps.Slice) -> tuple[Size, Size]:
    count = read.shape[read.axis]
    return (read.start, read.start + count) if read.stride > 0 else (read.start + 1 - count, read.start + 1)
