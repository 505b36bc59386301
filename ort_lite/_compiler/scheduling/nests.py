"""A nest of loops, and the lowering of steps into one. Views become arithmetic on indices, and so cost nothing.

With ``x`` of shape ``[8, 6]``, the steps of ``x.T[1:] * 2`` become

    for i < 5: for j < 8: out[i, j] = x[6 * j + i + 1] * 2
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.expressions import Size, Symbol, Variable, as_atom, exact_quotient
from ort_lite._compiler.program.sizes import Shape, flat_index, guess, is_nonnegative, maximum, minimum, unravelled
from ort_lite._compiler.program.steps import INT64, Step, with_size
from ort_lite._compiler.scheduling.loop_body import (
    Apply,
    Choice,
    IndirectIndex,
    Literal,
    Load,
    Position,
    Rewriter,
    Value,
    choice,
    cost_of,
    walk,
)
from ort_lite._compiler.scheduling.materialization import needs_a_loop

_WIDEST_BORDER = 16  # elements along an axis, in a part that is only the border of a concatenation


@dataclass(frozen=True)
class Nest:
    """For each value of ``variables``, outermost first, it writes each of ``values`` where its store says.

    With ``reduced``, what it writes is their reduction by ``function``; a scan writes each running result.
    """

    variables: tuple[Variable, ...]
    stores: tuple[Value, ...]
    values: tuple[Value, ...]
    reduced: tuple[Variable, ...] = ()
    function: Any = None
    is_scan: bool = False
    is_matmul: bool = False
    prefetches: tuple[Value, ...] = ()  # loads and stores of other nests, whose memory this one prefetches
    conditions: tuple[Size, ...] = ()  # it runs only where each of these is 0 or more
    vector: Variable | None = None  # the vectorized loop
    lanes: int = 0  # of the main loop
    tail_lanes: int = 0

    @functools.cached_property
    def all_values(self) -> list[Value]:
        return walk([*self.stores, *self.values])

    @functools.cached_property
    def loads(self) -> list[Load]:
        return [value for value in walk(self.values) if isinstance(value, Load)]

    @functools.cached_property
    def cost(self) -> int:
        """Of one turn of the innermost loop."""
        costs = (
            cost_of(value.detail) if isinstance(value, Apply) else isinstance(value, Load | Choice)
            for value in self.all_values
        )
        return sum(costs)

    @property
    def loops(self) -> tuple[Variable, ...]:
        return self.variables + self.reduced

    def rewritten(
        self,
        replacements: Mapping[Any, Size],
        loops: Mapping[Variable, Sequence[Variable]] | None = None,
        finish: Callable[[Value], Value] | None = None,
    ) -> "Nest":
        """``loops`` gives the variables that take the place of each replaced one."""
        rewrite, successors = Rewriter(replacements, finish), loops or {}
        variables, reduced = (
            tuple(new for old in own for new in successors.get(old, [old])) for own in (self.variables, self.reduced)
        )
        stores, values, prefetches = (tuple(map(rewrite, part)) for part in (self.stores, self.values, self.prefetches))
        return dataclasses.replace(
            self, variables=variables, stores=stores, values=values, reduced=reduced, prefetches=prefetches
        )


class NameSupply:
    """Fresh names for loop variables and symbols."""

    def __init__(self) -> None:
        self._numbers = itertools.count()

    def index(self, extent: Size) -> Size:
        """An axis of size 1 needs no loop."""
        return 0 if extent == 1 else Variable(self.name("i"), extent).size

    def name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"


def variables_in(*index: Size) -> tuple[Variable, ...]:
    """Those of the given indices that ``NameSupply.index`` made a loop for."""
    return tuple(atom for atom in map(as_atom, index) if isinstance(atom, Variable))


class Lowering:
    def __init__(self, materialized: Collection[Step], names: NameSupply) -> None:
        self._materialized, self._names = materialized, names
        self._values: dict[tuple[Step, Shape], Value] = {}

    def nest_for(self, siblings: Sequence[Step], index: Shape, variables: tuple[Variable, ...]) -> Nest:
        """One nest for materialized steps that need the same loops. ``index`` is made of ``variables``."""
        first, stores = siblings[0], tuple(Load(step.dtype, (), index, step) for step in siblings)
        if isinstance(first, steps.Scan):
            along = variables_in(index[first.axis])
            others = tuple(variable for variable in variables if variable not in along)
            return Nest(others, stores, (self.value(first.source, index),), along, first.function, is_scan=True)
        if not needs_a_loop(first):
            return Nest(variables, stores, tuple(self.computed(step, index) for step in siblings))
        inner = tuple(map(self._names.index, _reduced_shape(first)))
        terms, is_matmul = tuple(self._term(step, index, inner) for step in siblings), isinstance(first, steps.MatMul)
        return Nest(variables, stores, terms, variables_in(*inner), _combining(first), is_matmul=is_matmul)

    def value(self, step: Step, index: Shape) -> Value:
        if (step, index) not in self._values:
            is_materialized = step in self._materialized
            self._values[step, index] = (
                Load(step.dtype, (), index, step) if is_materialized else self.computed(step, index)
            )
        return self._values[step, index]

    def place(self, places: Step, index: Shape, extent: Size) -> Size:
        """The value of a step of positions, as an index."""
        return _as_index(self.value(places, index), extent)

    def computed(self, step: Step, index: Shape) -> Value:
        """From its operands, even if it is materialized."""
        match step:
            case steps.Constant() if step.count == 1:
                return _literal(step.array.reshape(()))
            case steps.Input() | steps.Constant():
                return Load(step.dtype, (), (flat_index(index, step.shape),), step)
            case steps.SizeValue():
                return Position(INT64, (), (step.size,), None)
            case steps.Range():
                return Position(INT64, (), index, None)
            case steps.Places():
                return Position(INT64, (), (flat_index(index, step.shape),), None)
            case steps.Unwritten():
                return _literal(step.dtype.type(0))
            case steps.Map():
                operands = tuple(self._broadcast(operand, index, step.shape) for operand in step.operands)
                return Apply(step.dtype, operands, (), step.function)
            case steps.Broadcast():
                return self._broadcast(step.source, index, step.shape)
            case steps.Windows():
                return self._in_window(step.source, index)
            case steps.Reshape():
                return self.value(step.source, _reshaped(index, step.shape, step.source.shape))
            case steps.Transpose():
                return self.value(step.source, tuple(index[step.order.index(axis)] for axis in range(len(index))))
            case steps.Slice():
                return self.value(step.source, with_size(index, step.axis, step.start + step.stride * index[step.axis]))
            case steps.Concatenate():
                return self._joined(step.operands, step.axis, index)
            case steps.Gather():
                position, extent = self._broadcast(step.operands[1], index, step.shape), step.source.shape[step.axis]
                along = _as_index(position, extent)
                shape = with_size(step.shape, step.axis, extent)
                return self._broadcast(step.source, with_size(index, step.axis, along), shape)
            case steps.Reduce() | steps.MatMul():
                return self._unrolled(step, index)
        raise NotImplementedError(type(step))

    def _in_window(self, picked: Any, index: Shape) -> Value:
        """Only a window's start is looked up, so that its elements are contiguous."""
        (source, lane), axis = picked.operands, picked.axis
        column, shifts = lane.source.operands
        start = IndirectIndex(self.value(column, (index[axis], 0)), source.shape[axis] - shifts.count + 1).size
        return self.value(source, (*index[:axis], start + index[axis + 1], *index[axis + 2 :]))

    def _broadcast(self, step: Step, index: Shape, shape: Shape) -> Value:
        skipped = len(shape) - len(step.shape)
        axes = zip(index[skipped:], step.shape, shape[skipped:], strict=True)
        return self.value(step, tuple(itertools.starmap(_broadcast_index, axes)))

    def _joined(self, parts: Sequence[Step], axis: int, index: Shape) -> Value:
        if len(parts) == 1:
            return self.value(parts[0], index)
        middle = len(parts) // 2
        first, second = (sum(part.shape[axis] for part in half) for half in (parts[:middle], parts[middle:]))
        at = index[axis]
        if is_nonnegative(first - 1 - at):
            return self._joined(parts[:middle], axis, index)
        later = self._joined(parts[middle:], axis, with_size(index, axis, at - first))
        if is_nonnegative(at - first):
            return later
        earlier = self._joined(parts[:middle], axis, index)
        if _is_border(earlier, first, second):
            return choice(at - first, later, earlier, True)
        return choice(first - 1 - at, earlier, later, _is_border(later, second, first))

    def _term(self, step: Step, index: Shape, inner: Shape) -> Value:
        if isinstance(step, steps.Reduce):
            along = dict(zip(step.axes, inner, strict=True))
            return self.value(step.source, tuple(along.get(axis, at) for axis, at in enumerate(index)))
        (*stacked, row, column), (summed,) = index, inner
        factors = tuple(
            self._broadcast(operand, (*stacked, *last), (*step.shape[:-2], *operand.shape[-2:]))
            for operand, last in zip(step.operands, [(row, summed), (summed, column)], strict=True)
        )
        return Apply(step.dtype, factors, (), np.multiply)

    def _unrolled(self, step: Step, index: Shape) -> Value:
        function, shape = _combining(step), _reduced_shape(step)
        if math.prod(shape) == 0:
            return _literal(steps.identity_of(function, step.dtype))
        terms = [self._term(step, index, inner) for inner in np.ndindex(shape)]  # type: ignore[arg-type]
        return functools.reduce(lambda total, term: Apply(step.dtype, (total, term), (), function), terms)


def _as_index(position: Value, extent: Size) -> Size:
    return position.sizes[0] if isinstance(position, Position) else IndirectIndex(position, extent).size


def _literal(number: Any) -> Value:
    return Literal(number.dtype, (), (), steps.constant(number))


def _combining(step: Step) -> np.ufunc:
    return step.function if isinstance(step, steps.Reduce) else np.add


def _reduced_shape(step: Step) -> Shape:
    return tuple(step.source.shape[axis] for axis in (step.axes if isinstance(step, steps.Reduce) else [-1]))


def _broadcast_index(at: Size, size: Size, common: Size) -> Size:
    """Into an axis of ``size`` that is broadcast to ``common``. If it advances then so does that: one flag will do."""
    if size == common:
        return at
    return (exact_quotient(at, _advances(common)) or at) * _advances(size)


def _advances(size: Size) -> Size:
    """0 for an axis that is broadcast and 1 for one that is not, where only a run may show which."""
    if isinstance(size, int):
        return int(size > 1)
    return Symbol(f"({size} > 1)", 0, minimum(maximum(size - 1, 0), 1)).size


def _reshaped(index: Shape, shape: Shape, source: Shape) -> Shape:
    """Axes that both shapes begin or end with keep their index, which proofs could not always recover."""
    if shape and source and shape[0] == source[0] != 0:
        return index[0], *_reshaped(index[1:], shape[1:], source[1:])
    if shape and source and shape[-1] == source[-1] != 0:
        return *_reshaped(index[:-1], shape[:-1], source[:-1]), index[-1]
    for new, old in itertools.product(range(1, len(shape)), range(1, len(source))):
        if math.prod(shape[new:]) == math.prod(source[old:]) != 0:  # the axes on each side are reshaped by themselves
            leading = _reshaped(index[:new], shape[:new], source[:old])
            return *leading, *_reshaped(index[new:], shape[new:], source[old:])
    return tuple(
        0 if size == 1 else at for at, size in zip(unravelled(flat_index(index, shape), source), source, strict=True)
    )


def _is_border(value: Value, size: Size, other: Size) -> bool:
    return isinstance(value, Literal) or (isinstance(size, int) and size <= min(_WIDEST_BORDER, guess(other) // 4))
