"""Estimates, in nanoseconds on one core, the scatters and routines of a program. ``costs`` adds its loop groups.

The prices are from an EPYC with AVX2. A program with a loop, a branch or another routine has no estimate.
"""

import math
from collections.abc import Callable

from ort_lite._compiler.program.expressions import Size
from ort_lite._compiler.program.program import Program
from ort_lite._compiler.program.steps import Routine
from ort_lite._compiler.routines import argmax, compaction, fourier, sorting
from ort_lite._compiler.scheduling.nests import Nest
from ort_lite._compiler.scheduling.sequencing import sequence
from ort_lite._compiler.scheduling.statements import Bind, Call, Choose, Compute, Repeat, Scatter
from ort_lite._compiler.vectors.target import session_target
from ort_lite.graphs._fusion.region_code import Unfit

Number = Callable[[Size], int]

_STORE, _OPERATION, _ROW = 0.6, 0.12, 2.0  # of a scatter: an element or a vector, each of its values, and a row
_BUTTERFLY = 0.3  # for each complex element of a transform, in each pass of radix 2
_MERGE, _SORTED_ROW = 0.7, 25.0  # for each element of a sort, in each pass
_SCANNED, _SAMPLED_ROW = 0.5, 550.0  # a selection reads each element once, after it has sorted a sample
_KEPT = 2  # elements that a selection sorts, for each that it gives
_SEARCHED = 0.3  # an element, by a routine that reads it once


class Statements:
    """A program that is not straight, as it is scheduled. Raises ``Unfit`` if it has no estimate."""

    def __init__(self, program: Program) -> None:
        self.program, statements = program, sequence(program, session_target())
        self.groups = [group for x in statements if isinstance(x, Compute) for group in x.schedule.groups]
        self.routines = [x.routine for x in statements if isinstance(x, Call)]
        self._scatters = [x.nest for x in statements if isinstance(x, Scatter)]
        self.has_a_size_from_the_data = any(isinstance(x, Bind) for x in statements)
        if any(isinstance(x, Choose | Repeat) for x in statements):
            raise Unfit("it has a loop or a branch")
        if any(routine.function not in _ROUTINES for routine in self.routines):
            raise Unfit("it calls a routine whose time is not known")

    def time_between_groups(self, number: Number) -> float:
        calls = sum(_ROUTINES[routine.function](routine, number) for routine in self.routines)
        return calls + sum(_scatter(nest, number) for nest in self._scatters)


def _scatter(nest: Nest, number: Number) -> float:
    turns = math.prod(number(variable.extent) for variable in nest.variables)
    if nest.vector is None:
        return turns * (_STORE + _OPERATION * nest.cost)
    length = max(number(nest.vector.extent), 1)
    return turns / length * (_ROW + math.ceil(length / nest.lanes) * (_STORE + _OPERATION * nest.cost))


def _transform(routine: Routine, number: Number) -> float:
    outer, length, inner = map(number, routine.arguments)
    share = 1 if routine.function is fourier.fft or length % 2 else 0.5  # two real numbers make a complex one
    return outer * inner * share * length * math.log2(length + 1) * _BUTTERFLY


def _sort(routine: Routine, number: Number) -> float:
    length, _, count = map(number, routine.arguments)

    def sorted_row(elements: int) -> float:
        return _SORTED_ROW + elements * math.log2(elements + 1) * _MERGE

    rows = number(routine.source.count) / max(length, 1)
    if not sorting.selects(length, count):
        return rows * sorted_row(length)
    return rows * (_SAMPLED_ROW + length * _SCANNED + sorted_row(_KEPT * count))


def _search(routine: Routine, number: Number) -> float:
    return number(routine.source.count) * _SEARCHED


_ROUTINES: dict[Callable[..., object], Callable[[Routine, Number], float]] = {
    **dict.fromkeys((fourier.fft, fourier.rfft, fourier.rfft_to_pairs, fourier.irfft), _transform),
    **dict.fromkeys((argmax.first_extremes, compaction.nonzero), _search),
    sorting.sort_rows: _sort,
}
