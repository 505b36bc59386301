"""Cuts a long reduction with few results into blocks, which threads can share.

The sum of a ``[2**20]`` becomes ``x.reshape(128, 8192).sum(1).sum()``. A last block that is short is padded with the
reduction's identity. The cut depends on sizes alone, so the result is the same on any number of threads.
"""

import math

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.expressions import Size, Symbol
from ort_lite._compiler.program.program import Program
from ort_lite._compiler.program.sizes import ceiling, maximum, minimum
from ort_lite._compiler.program.steps import Step, with_size
from ort_lite._compiler.program.substitution import Substitution

_BLOCK = 1 << 13  # elements
_ENOUGH_RESULTS = 8  # rows, or vectors of columns, for the threads to share
_COLUMNS_IN_A_VECTOR = 64


def split_reductions(program: Program) -> tuple[Program, set[Step]]:
    """A program with the same results, and the new steps that hold each block's partial result."""
    partial: set[Step] = set()
    return Substitution({}, lambda step: _in_blocks(step, partial)).program(program), partial


def _in_blocks(step: Step, partial: set[Step]) -> Step:
    if not isinstance(step, steps.Reduce) or not _lacks_threads(step):
        return step
    source, function = step.source, step.function
    axis, *later = [axis for axis in step.axes if source.shape[axis] != 1]
    if later:
        partial.add(first := _in_blocks(steps.reduce(function, source, later), partial))
        return _in_blocks(steps.reduce(function, first, [axis]), partial)
    before, length, after = source.shape[:axis], source.shape[axis], source.shape[axis + 1 :]
    rows: Size = max(_BLOCK // math.prod(after), 64)  # type: ignore[operator]
    if not isinstance(length, int):  # it may be short, and should not then be padded to a whole block
        rows = Symbol(f"min({length}, {rows})", 1, minimum(maximum(length, 1), rows)).size
    blocks = ceiling(length, rows)
    identity = steps.constant(steps.identity_of(function, step.dtype))
    filler = steps.broadcast(identity, with_size(source.shape, axis, blocks * rows - length))
    table = steps.reshape(steps.concatenate([source, filler], axis), (*before, blocks, rows, *after))
    partial.add(first := steps.reduce(function, table, [axis + 1]))
    return steps.reshape(steps.reduce(function, first, [axis]), step.shape)


def _is_over_pixels(step: steps.Reduce) -> bool:
    """Of ``[batch, *sizes, channels]``."""
    return 1 < len(step.axes) < len(step.shape) - 1 and step.axes == tuple(range(1, len(step.axes) + 1))


def _lacks_threads(step: steps.Reduce) -> bool:
    results, elements = step.count, step.source.count
    if elements != results and not isinstance(results, int) and _is_over_pixels(step):
        results = math.prod(step.shape[1:])  # there is often just one image
    if not isinstance(results, int) or results == 0 or (isinstance(elements, int) and elements < 8 * _BLOCK):
        return False
    is_down_columns = math.prod(step.shape[step.axes[-1] :]) != 1
    return elements != results and results < _ENOUGH_RESULTS * (_COLUMNS_IN_A_VECTOR if is_down_columns else 1)
