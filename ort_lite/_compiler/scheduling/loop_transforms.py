"""Loop transformations, which change a nest's loops and leave its results alone.

split                  for i < 12: x[i // 4]          ─▶  for a < 3: for b < 4: x[a]
collapsed              for a < 3: for b < 4: x[4a+b]  ─▶  for i < 12: x[i]
unrolled               for c < 3: x[c]                ─▶  x[0], x[1], x[2]
unroll_and_jam         for i < 8: for j: x[i, j]      ─▶  for g < 4: for j: x[2g, j], x[2g+1, j]
split_at_boundaries    for i < 8: concat(p, q)[i]     ─▶  for i < 5: p[i]; for i < 3: q[i]
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence

from ort_lite._compiler.program.expressions import (
    Size,
    Variable,
    atoms_of,
    exact_quotient,
    linear_in,
    nested_atoms,
    variables_of,
)
from ort_lite._compiler.program.sizes import Quotient, guess, is_nonnegative, maximum, minimum, quotient, remainder
from ort_lite._compiler.scheduling.loop_body import Choice, IndirectIndex, Load, Value
from ort_lite._compiler.scheduling.materialization import is_short
from ort_lite._compiler.scheduling.nests import NameSupply, Nest, variables_in

_MOST_COPIES = 16  # of a body, by unrolling
_MOST_CODE = 2000  # values in all the copies or pieces of one nest, which bounds the time to compile

Transform = Callable[[Nest], Nest]


def stride_of(offset: Size, variable: Variable) -> Size | None:
    """How far the offset moves in each iteration of the loop, or None if that varies."""
    if any(variable in atom.variables for atom in atoms_of(offset) if atom is not variable):
        return None
    line = linear_in(offset, variable)
    return line[0] if line and not variables_of(line[0]) else None


def _quotients(nests: Sequence[Nest]) -> list[Quotient]:
    sizes = dict.fromkeys(size for nest in nests for value in nest.all_values for size in value.sizes)
    return [atom for atom in nested_atoms(*sizes) if isinstance(atom, Quotient) and atom.variables]


def _movable(nest: Nest) -> tuple[Variable, ...]:
    return nest.variables if nest.is_scan else nest.loops


def _replacing(old: Variable, index: Size, *new: Size) -> Transform:
    return lambda nest: nest.rewritten({old: index}, {old: variables_in(*new)})


def next_split(nests: Sequence[Nest], variables: Collection[Variable], names: NameSupply) -> Transform | None:
    """A split of one of these loops in two, which takes a division out of an index."""
    for atom in _quotients(nests):
        for variable in (variable for variable in variables if variable in atom.variables):
            stride = stride_of(atom.dividend, variable) or 0
            inner = exact_quotient(atom.divisor, stride if is_nonnegative(stride) else -stride)
            outer = None if inner in (None, 1) else exact_quotient(variable.extent, inner)
            if inner is not None and outer not in (None, 1):
                high, low = names.index(outer), names.index(inner)
                return _replacing(variable, high * inner + low, high, low)
    return None


def split(nest: Nest, names: NameSupply) -> Nest:
    while transform := next_split([nest], _movable(nest), names):
        nest = transform(nest)
    return nest


def collapsed(
    nests: Sequence[Nest], variables: Sequence[Variable], names: NameSupply
) -> tuple[list[Nest], list[Variable]]:
    """Collapses two neighbouring loops into one wherever every index is contiguous across them."""
    nests, variables = list(nests), list(variables)
    for position in reversed(range(1, len(variables))):
        outer, inner = variables[position - 1 : position + 1]
        sizes = {size for nest in nests for value in (*nest.all_values, *nest.prefetches) for size in value.sizes}
        if all(_is_contiguous_across(size, outer, inner) for size in sizes):
            both = Variable(names.name("i"), outer.extent * inner.extent)
            nests = [nest.rewritten({outer: 0, inner: both.size}, {outer: [], inner: [both]}) for nest in nests]
            variables[position - 1 : position + 1] = [both]
    return nests, variables


def _is_contiguous_across(size: Size, outer: Variable, inner: Variable) -> bool:
    """An indirect index counts as fixed here: the load behind it has its own offset, which is tested too."""
    lines = [linear_in(size, variable) for variable in (outer, inner)]
    if not lines[0] or not lines[1] or variables_of(lines[1][0]) or lines[0][0] != lines[1][0] * inner.extent:
        return False
    inside = (part for atom in atoms_of(size) if not isinstance(atom, Variable) for part in atom.parts)
    return all(_is_contiguous_across(part, outer, inner) for part in inside)


def with_collapsed_loops(nest: Nest, names: NameSupply) -> Nest:
    (nest,), _ = collapsed([nest], nest.variables, names)
    (nest,), _ = collapsed([nest], nest.reduced, names)
    return nest


def worth_unrolling(nest: Nest, not_unrolled: Collection[Variable] = ()) -> list[Variable]:
    """Short loops that are contiguous, choose among the parts of a concatenation, or share an indirect index.

    Unrolled, they leave a longer one to fill vectors.
    """
    chosen: list[Variable] = []
    short = [variable for variable in nest.variables if is_short(variable.extent) and variable not in not_unrolled]
    for variable in sorted(short, key=lambda variable: guess(variable.extent)):
        copies = math.prod(found.extent for found in (*chosen, variable))
        fits = copies <= _MOST_COPIES and copies * len(nest.all_values) <= _MOST_CODE  # type: ignore[operator]
        if fits and (
            _shares_indirect_index(nest, variable) or any(_gains_by_unrolling(x, variable) for x in nest.all_values)
        ):
            chosen.append(variable)
    return chosen if len(chosen) < len(nest.loops) else chosen[: len(chosen) - 1]


def _shares_indirect_index(nest: Nest, variable: Variable) -> bool:
    """Whether all its iterations read through the same computed index, as the channels of a sampled image do."""
    sizes = (size for load in nest.loads if variable in load.variables for size in load.sizes)
    return any(isinstance(atom, IndirectIndex) and variable not in atom.variables for atom in nested_atoms(*sizes))


def _gains_by_unrolling(value: Value, variable: Variable) -> bool:
    if not any(variable in variables_of(size) for size in value.sizes):
        return False
    return isinstance(value, Choice) or (isinstance(value, Load) and stride_of(value.sizes[-1], variable) in (1, -1))


def unrolled(nest: Nest, variable: Variable, indices: Sequence[Size], loop: Size = 0) -> Nest:
    """One copy of the body for each index. ``loop`` is the variable, if any, that the indices are made of."""
    copies = [_replacing(variable, index, loop)(nest) for index in indices]
    stores, values = (
        tuple(itertools.chain(*(getattr(copy, name) for copy in copies))) for name in ("stores", "values")
    )
    return dataclasses.replace(copies[0], stores=stores, values=values)


def unroll_and_jam(nest: Nest, variable: Variable, count: int, names: NameSupply) -> Iterator[Nest]:
    """Puts ``count`` iterations of a loop into one body, where they share loads. A second nest takes the remainder."""
    groups, rest = quotient(variable.extent, count), remainder(variable.extent, count)
    if groups != 0:
        group = names.index(groups)
        yield unrolled(nest, variable, [group * count + offset for offset in range(count)], group)
    if rest != 0:
        offset = names.index(rest)
        yield _replacing(variable, groups * count + offset, offset)(nest)


def split_at_boundaries(nest: Nest, names: NameSupply) -> list[Nest]:
    """Index-set splitting: cuts the loops where a concatenation passes from one part to the next."""
    done, pending, code = [], [nest], len(nest.all_values)
    while pending:
        current = pending.pop()
        halves = next(filter(None, (_split_at(current, value, names) for value in current.all_values)), [])
        grown = code + sum(len(half.all_values) for half in halves) - len(current.all_values)
        if halves and grown <= max(_MOST_CODE, 2 * len(nest.all_values)):
            pending, code = pending + halves[::-1], grown
        else:
            done.append(current)
    return done


def _split_at(nest: Nest, value: Value, names: NameSupply) -> list[Nest]:
    if not isinstance(value, Choice) or value.detail:
        return []
    (margin,) = value.sizes
    first, second = (
        functools.partial(nest.rewritten, {}, finish=functools.partial(_resolved, margin, side)) for side in (0, 1)
    )
    if any(isinstance(atom, IndirectIndex) for atom in nested_atoms(margin)) or len(variables_of(margin)) > 1:
        return []
    if not variables_of(margin):  # the tile as a whole lies on one side
        sides = (first(), margin), (second(), -1 - margin)
        return [dataclasses.replace(half, conditions=(*nest.conditions, holds)) for half, holds in sides]
    (variable,) = variables_of(margin)
    stride = stride_of(margin, variable)
    if variable not in nest.variables or not isinstance(stride, int) or stride == 0:
        return []
    at_zero = margin - stride * variable.size
    turning_point = quotient(at_zero, -stride) + 1 if stride < 0 else -quotient(at_zero, stride)
    middle = minimum(maximum(turning_point, 0), variable.extent)
    earlier, later = (first, second) if stride < 0 else (second, first)
    halves = []
    for half, start, extent in ((earlier, 0, middle), (later, middle, variable.extent - middle)):
        if extent != 0:
            index = names.index(extent)
            halves.append(_replacing(variable, start + index, index)(half()))
    return halves


def _resolved(margin: Size, side: int, value: Value) -> Value:
    return value.operands[side] if isinstance(value, Choice) and value.sizes == (margin,) else value
