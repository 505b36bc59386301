"""Emits one nest.

A vector loop has two bodies. The main one is unmasked, and assumes that it reads the inside of any padded array.
The masked one takes one register at a time, and serves both the borders and the tail. Over ``np.pad(x, 1)`` of 100
elements with 16 lanes, the main body runs from 16 to 96, and the masked one before and after it.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np

from ort_lite._compiler.codegen.accumulators import Accumulator, identity, prefix_scan
from ort_lite._compiler.codegen.functions import applied
from ort_lite._compiler.codegen.scope import Scope
from ort_lite._compiler.program.expressions import (
    Size,
    Variable,
    constant_part,
    exact_quotient,
    nested_atoms,
    variables_of,
)
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.routines.control import Cell, when, while_loop
from ort_lite._compiler.scheduling.loop_body import Apply, Choice, IndirectIndex, Load, Value
from ort_lite._compiler.scheduling.loop_transforms import stride_of
from ort_lite._compiler.scheduling.nests import Nest
from ort_lite._compiler.vectors import lanes, trace
from ort_lite._compiler.vectors.vector import Vector, computed_as, larger, shuffle, smaller, where

Body = Callable[[Scope, Nest], None]

# Terms that one lane adds in a row, before they go to the compensated total. numpy's pairwise sum also takes 16.
_SUM_BLOCK, _MATMUL_BLOCK = 16, 256


def emit_nest(nest: Nest, scope: Scope) -> None:
    body = _map if not nest.reduced else _scan if nest.is_scan else _reduce
    margins = [*nest.conditions, *(variable.extent - 1 for variable in nest.variables)]
    with when(functools.reduce(operator.and_, (scope.size(margin) >= 0 for margin in (0, *margins)))):
        if _is_long_matmul(nest):
            _matmul_in_blocks(nest, scope)
        else:
            _loops(nest.variables, scope.inner(), nest, body)


def emit_rows(nest: Nest, start: Vector, stop: Vector, scope: Scope) -> None:
    """Some turns of a map's outermost loop."""
    outermost, *others = nest.variables
    with when(functools.reduce(operator.and_, (scope.size(variable.extent) > 0 for variable in others))):
        _loop(outermost, start, stop, scope, nest, functools.partial(_loops, others, body=_map))


def _loops(variables: Sequence[Variable], scope: Scope, nest: Nest, body: Body) -> None:
    if variables:
        inside = functools.partial(_loops, variables[1:], body=body)
        _loop(variables[0], scope.size(0), scope.size(variables[0].extent), scope, nest, inside)
    else:
        body(scope, nest)


def _loop(variable: Variable, start: Vector, stop: Vector, scope: Scope, nest: Nest, body: Body) -> None:
    scope = scope.inner()
    scope.hoist(nest.values)
    if variable is not nest.vector:
        with trace.loop(start, stop, 1) as index:
            body(scope.at(variable, index), nest)
        return
    margins, at = _usual_margins(nest, scope.bound | {variable}), Cell(start)

    def is_inside() -> Vector:
        first = at.get()
        inside = first + nest.lanes <= stop
        for margin, stride in margins.items():
            worst = first if stride >= 0 else first + (nest.lanes - 1)
            inside = inside & (scope.at(variable, worst).size(margin) >= 0)
        return inside

    def main_loop() -> None:
        plain = nest.rewritten({}, finish=lambda value: _usual_side(value, margins)) if margins else nest
        with while_loop(is_inside):
            body(_with_neighbours(scope.at(variable, at.get(), nest.lanes), plain), plain)
            at.set(at.get() + nest.lanes)

    def masked_iteration() -> None:
        tail = None
        if exact_quotient(variable.extent, nest.tail_lanes) is None:
            tail = lanes.arange(nest.tail_lanes) < smaller(stop - at.get(), nest.tail_lanes).astype(np.int32)
        body(_with_neighbours(scope.at(variable, at.get(), nest.tail_lanes, tail), nest), nest)
        at.set(at.get() + nest.tail_lanes)

    if _needs_no_main_loop(nest, variable):
        with while_loop(lambda: at.get() < stop):
            masked_iteration()
    elif margins:
        with while_loop(lambda: at.get() < stop):
            main_loop()
            with when(at.get() < stop):
                masked_iteration()
    else:
        main_loop()
        if exact_quotient(variable.extent, nest.lanes) is None:
            with while_loop(lambda: at.get() < stop):
                masked_iteration()


def _needs_no_main_loop(nest: Nest, vector: Variable) -> bool:
    """A fallback keeps it where its width decides the order of a sum, and for a matrix product's register block."""
    if isinstance(vector.extent, int) and vector.extent < nest.lanes:
        return True
    return trace.current().unit.is_fallback and vector not in nest.reduced and not nest.is_matmul


def _outside_choices(nest: Nest, through_usual: bool) -> list[Value]:
    """The values that are always computed, and with ``through_usual`` those that nearly always are."""
    found = dict.fromkeys(nest.values)
    pending = list(found)
    for value in pending:
        is_open = not isinstance(value, Choice)
        for part in value.parts if is_open else value.operands[: through_usual and value.detail]:
            if part not in found:
                found[part] = None
                pending.append(part)
    return pending


def _usual_margins(nest: Nest, bound: frozenset[Variable]) -> dict[Size, int]:
    """The conditions of being inside a padded array that one test settles for a whole vector, with their strides."""
    assert nest.vector is not None
    margins = [value.sizes[0] for value in _outside_choices(nest, True) if isinstance(value, Choice) and value.detail]
    plain = (
        x
        for x in margins
        if variables_of(x) <= bound and not any(isinstance(y, IndirectIndex) for y in nested_atoms(x))
    )
    return {margin: stride for margin in plain if isinstance(stride := stride_of(margin, nest.vector), int)}


def _usual_side(value: Value, margins: dict[Size, int]) -> Value:
    return value.operands[0] if isinstance(value, Choice) and value.sizes[0] in margins else value


def _with_neighbours(scope: Scope, nest: Nest) -> Scope:
    """Groups the loads whose offsets differ by a constant, so that one wide load can serve several."""
    families: defaultdict[tuple[Step, Size], dict[int, Load]] = defaultdict(dict)
    for load in (value for value in _outside_choices(nest, False) if isinstance(value, Load)):
        families[load.detail, load.offset - constant_part(load.offset)][constant_part(load.offset)] = load
    scope.neighbours = families
    return scope


def _map(scope: Scope, nest: Nest) -> None:
    scope.prefetch(nest.prefetches)
    values = [*map(scope.splat_value, nest.values)]
    if nest.function and not nest.is_scan:  # a scatter, which combines its value with the one in memory
        (store,), (value,) = nest.stores, values
        values = [applied(nest.function, [scope.inner().splat_value(store), value], [store.dtype] * 2, store.dtype)]
    scope.store(nest.stores, values)


def _is_long_matmul(nest: Nest) -> bool:
    if not nest.is_matmul or nest.vector not in nest.variables or len(nest.reduced) != 1:
        return False
    terms = nest.reduced[0].extent
    return not isinstance(terms, int) or terms > _MATMUL_BLOCK


def _matmul_in_blocks(nest: Nest, scope: Scope) -> None:
    """Every row takes one block of terms before any takes the next, so that block of the right operand stays cached."""
    (summed,), scope = nest.reduced, scope.inner()
    terms, scope.streamed = scope.size(summed.extent), frozenset()

    def add_block(scope: Scope, nest: Nest) -> None:
        totals = [Accumulator(np.add, computed_as(value.dtype), scope.lanes) for value in nest.values]
        stop = smaller(start + _MATMUL_BLOCK, terms)
        _loop(summed, start, stop, scope, nest, functools.partial(_add_terms, totals=totals))
        with when(start > 0):
            earlier = scope.inner()
            for total, access in zip(totals, nest.stores, strict=True):
                total.add(earlier.splat_value(access))
        scope.store(nest.stores, [total.get() for total in totals])

    with trace.loop(scope.size(0), larger(terms, 1), _MATMUL_BLOCK) as start:
        _loops(nest.variables, scope, nest, add_block)


def _blocks_of(nest: Nest) -> tuple[int, int]:
    """Which reduced loop is cut into blocks, and their length. Very short loops go whole inside a block."""
    terms = _MATMUL_BLOCK if nest.is_matmul and nest.vector not in nest.reduced else _SUM_BLOCK
    for depth, variable in reversed(list(enumerate(nest.reduced))):
        width = nest.lanes if variable is nest.vector else 1
        if not depth or not isinstance(variable.extent, int) or not 0 < 4 * variable.extent <= terms * width:
            break
        terms //= math.ceil(variable.extent / width)
    return depth, terms * width


def _reduce(scope: Scope, nest: Nest) -> None:
    function, is_across_lanes = nest.function, nest.vector in nest.reduced
    depth, block = _blocks_of(nest)
    outer, last, inner = nest.reduced[:depth], nest.reduced[depth], nest.reduced[depth + 1 :]
    dtype, count = computed_as(nest.values[0].dtype), nest.tail_lanes if is_across_lanes else scope.lanes
    is_rounded = function is np.add and dtype.kind == "f"
    is_one_block = not is_rounded or (isinstance(last.extent, int) and last.extent <= block)

    def reduce_block(scope: Scope, nest: Nest, start: Vector, stop: Vector) -> list[Vector]:
        widths = {count, nest.lanes} if is_across_lanes else {count}
        partial = {width: [Accumulator(function, dtype, width) for _ in nest.values] for width in sorted(widths)}
        add = functools.partial(_loops, inner, body=lambda scope, nest: _add_terms(scope, nest, partial[scope.lanes]))
        _loop(last, start, stop, scope, nest, add)
        folded = [[lanes.fold(part.get(), function, count) for part in parts] for parts in partial.values()]
        return [functools.reduce(function, parts) for parts in zip(*folded, strict=True)]

    def add_blocks(scope: Scope, nest: Nest) -> None:
        zero, extent = scope.size(0), scope.size(last.extent)
        with nullcontext(zero) if is_one_block else trace.loop(zero, extent, block) as start:
            stop = extent if is_one_block else smaller(start + block, extent)
            for total, part in zip(totals, reduce_block(scope, nest, start, stop), strict=True):
                total.add(part)

    if is_one_block and not outer:
        results = reduce_block(scope, nest, scope.size(0), scope.size(last.extent))
    else:
        totals = [Accumulator(function, dtype, count, is_rounded and not nest.is_matmul) for _ in nest.values]
        _loops(outer, scope, nest, add_blocks)
        results = [total.get() for total in totals]
    if is_across_lanes:
        results = [lanes.lane(lanes.fold(result, function), 0) for result in results]
    scope.store(nest.stores, results, is_scalar=is_across_lanes)


def _add_terms(scope: Scope, nest: Nest, totals: list[Accumulator]) -> None:
    scope.prefetch(nest.prefetches)
    has_masked_lanes = scope.tail is not None and nest.vector in nest.reduced
    for value, total in zip(nest.values, totals, strict=True):
        is_multiply = isinstance(value, Apply) and value.detail is np.multiply and value.dtype.kind == "f"
        if has_masked_lanes:
            term = scope.splat_value(value)
            total.add(where(scope.tail, term, identity(nest.function, term.dtype, term.lanes)))
        elif is_multiply and nest.function is np.add:
            total.add_product(*map(scope.splat_value, value.operands))
        else:
            total.add(scope.splat_value(value))


def _scan(scope: Scope, nest: Nest) -> None:
    is_across_lanes, dtype = nest.vector in nest.reduced, computed_as(nest.values[0].dtype)
    carried = [
        Cell(identity(nest.function, dtype, nest.lanes if is_across_lanes else scope.lanes)) for _ in nest.values
    ]

    def iteration(scope: Scope, nest: Nest) -> None:
        terms = [*map(scope.splat_value, nest.values)]
        terms = [prefix_scan(nest.function, term) for term in terms] if is_across_lanes else terms
        results = [nest.function(before.get(), term) for before, term in zip(carried, terms, strict=True)]
        for before, result in zip(carried, results, strict=True):
            before.set(shuffle(result, result, [result.lanes - 1] * result.lanes) if is_across_lanes else result)
        scope.store(nest.stores, results)

    _loops(nest.reduced, scope, nest, iteration)
