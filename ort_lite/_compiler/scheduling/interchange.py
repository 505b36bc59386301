"""Moves the axes along which a loop's steps are independent outside the loop, in tiles.

    for t in range(n):                             for tile in tiles of d:      # for the threads
        h = a[t] * h + x[t]                ─▶          g = h[tile]              # which stays in the cache
        y[t] = h.sum(-1)                               for t in range(n):
                                                           g = a[t, tile] * g + x[t, tile]
                                                           y[t, tile] = g.sum(-1)

It pushes the tile's slice from the body's results down to what the body reads. That fails where a step mixes
positions along the axis. An array that the loop only updates stays whole, and each tile updates its own part.
"""

import itertools
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ort_lite._compiler.program import blocks, steps
from ort_lite._compiler.program.blocks import Binding, Block, Effect, Loop
from ort_lite._compiler.program.expressions import Computed, Size, Symbol, Turn, late_in, substituted
from ort_lite._compiler.program.sizes import ceiling, guess, maximum, minimum, quotient, unravelled
from ort_lite._compiler.program.steps import Step, with_size
from ort_lite._compiler.program.substitution import Substitution
from ort_lite._compiler.scheduling.materialization import is_tiled_matmul, needs_a_loop, work_of

_TILE_ELEMENTS = 1 << 10  # in one turn; several arrays of this size fit in the first cache
_SHORTEST_RUN = 64  # contiguous elements
_FEWEST_TILES = 4  # along an axis that is not contiguous, for the threads
_MOST_TRIALS = 16
_MOST_STEPS = 200  # which also bounds the recursion

Axes = tuple[int, ...]  # one for each carried array


class _Mixes(Exception):
    """Some step needs positions outside the tile."""


@dataclass(frozen=True)
class _Cut:
    axes: Axes
    origin: Size
    count: Size


def interchanged(loop: Loop, needed: Container[int]) -> Loop | None:
    """A loop over tiles, whose turns are independent. It has the same results at the ``needed`` positions."""
    body = loop.body.steps
    has_rivals = any(isinstance(x, steps.Barrier) or (isinstance(x, steps.MatMul) and is_tiled_matmul(x)) for x in body)
    if has_rivals or len(body) > _MOST_STEPS or not loop.parameters:
        return None
    if any(not x.shape or x.shape != initial.shape for x, initial in zip(loop.parameters, loop.initial, strict=True)):
        return None
    found, trial = list[Axes](), loop
    marks = [Computed(f"{loop.turn} trial {axis}", 2**48, False) for axis in range(len(loop.parameters[0].shape))]
    for axis, mark in enumerate(marks):
        for axes in _candidates(loop, axis, found):
            try:
                trial = _Restriction(trial, _Cut(axes, mark.size, mark.size)).loop()
            except _Mixes:
                continue
            found.append(axes)
            break
    if not found:
        return None
    works = (substituted(work_of(step), dict.fromkeys(marks, 1)) for step in trial.body.steps if _is_work(step))
    return _over_tiles(loop, found, max(works, key=guess, default=1), needed)


def _is_work(step: Step) -> bool:
    return isinstance(step, steps.Map | steps.Reduce | steps.MatMul | steps.Scan)


def _candidates(loop: Loop, axis: int, taken: Sequence[Axes]) -> Iterator[Axes]:
    extent = loop.parameters[0].shape[axis]
    others = (
        [at for at, size in enumerate(parameter.shape) if size == extent and all(x[position] != at for x in taken)]
        for position, parameter in enumerate(loop.parameters[1:], 1)
    )
    return itertools.islice(itertools.product([axis] if extent not in (0, 1) else [], *others), _MOST_TRIALS)


def _tile_sizes(loop: Loop, found: Sequence[Axes], work: Size) -> list[Size]:
    """``work`` is that of one turn, for one position on each axis. The inner axes get their sizes first."""

    def named(size: Size, role: str) -> Size:
        return max(size, 1) if isinstance(size, int) else Symbol(f"{loop.turn} {role}", 1, maximum(size, 1)).size

    points = quotient(_TILE_ELEMENTS, named(guess(work) if late_in(work) else work, "work"))
    tiles: list[Size] = []
    for axes in reversed(found):
        extent, wanted = loop.parameters[0].shape[axes[0]], named(points, f"points {axes[0]}")
        if any(axis == len(x.shape) - 1 for axis, x in zip(axes, loop.parameters, strict=True)):
            tile = minimum(ceiling(wanted, _SHORTEST_RUN) * _SHORTEST_RUN, extent)
        else:
            tile = minimum(wanted, ceiling(extent, _FEWEST_TILES))
        tiles.insert(0, named(tile, f"tile {axes[0]}"))
        points = quotient(wanted, tiles[0])
    return tiles


def _over_tiles(loop: Loop, found: Sequence[Axes], work: Size, needed: Container[int]) -> Loop | None:
    extents, tiles = [loop.parameters[0].shape[axes[0]] for axes in found], _tile_sizes(loop, found, work)
    # An empty axis has one tile too, since the body's guards must run.
    counts = [maximum(ceiling(extent, tile), 1) for extent, tile in zip(extents, tiles, strict=True)]
    if math.prod(counts) == 1:
        return None
    turn, effects, cuts = Turn(f"{loop.turn} tile", math.prod(counts)), list[Effect](), list[_Cut]()

    def bound(size: Size, most: Size, role: str) -> Size:
        effects.append(Binding(atom := Computed(f"{loop.turn} {role}", most + 1, False), steps.size_value(size)))
        return atom.size

    for axes, extent, tile, position in zip(found, extents, tiles, unravelled(turn.size, counts), strict=True):
        if tile != extent:
            origin = bound(position * tile, extent, f"origin {axes[0]}")
            is_even = isinstance(extent, int) and isinstance(tile, int) and extent % tile == 0
            count = tile if is_even else bound(minimum(tile, extent - origin), tile, f"count {axes[0]}")
            cuts.append(_Cut(axes, origin, count))
    shared = [_updated(result) is x for x, result in zip(loop.parameters, loop.body.results, strict=True)]
    wholes = [steps.Parameter((), x.dtype, x.shape, f"{loop.turn} whole {at}") for at, x in enumerate(loop.parameters)]
    initial = [x if is_shared else first for x, first, is_shared in zip(wholes, loop.initial, shared, strict=True)]
    inner = blocks.loop(loop.turns, loop.turn, None, loop.parameters, initial, loop.body)
    for cut in cuts:
        inner = _Restriction(inner, cut).loop()
    relaid = _with_tile_last(inner, shared, cuts)
    inner = relaid or _with_packed_tables(inner, cuts)
    results, before, captured = [], [], list(loop.body.captured)
    for position, (whole, own) in enumerate(zip(wholes, inner.parameters, strict=True)):
        result: Step = steps.Result((inner,), own.dtype, own.shape, position)
        places = steps.places_of(whole)
        for cut in cuts:
            places = steps.slice_of(places, cut.axes[position], cut.origin, cut.count)
        if relaid and not shared[position]:
            result = _moved(result, -1, cuts[-1].axes[position])
        if not shared[position]:
            result = steps.update(whole, places, result) if position in needed else whole
        results.append(result)
        before.append(loop.initial[position] if shared[position] else steps.unwritten(whole.shape, whole.dtype))
        captured += [] if shared[position] else [loop.initial[position]]
    body = Block((*effects, inner), tuple(results), tuple(dict.fromkeys(captured)))
    return blocks.loop(turn.extent, turn, None, wholes, before, body)


def _updated(step: Step) -> Step:
    """The array at the start of a chain of updates."""
    while isinstance(step, steps.Update):
        step = step.source
    return step


def _with_tile_last(loop: Loop, shared: Sequence[bool], cuts: Sequence[_Cut]) -> Loop | None:
    """Lays out the tile's own arrays along the axis that is contiguous in what the loop updates.

    That pays where the loop mixes along their last axis, as a sum does. Each lane then has a sum of its own.
    The same goes for the tables that every turn reads, which are copied once. Its results stay in the new layout.
    """
    cut, count = cuts[-1], cuts[-1].count
    ends = [axis == len(x.shape) - 1 for axis, x in zip(cut.axes, loop.parameters, strict=True)]
    if ends != list(shared) or all(shared) or not any(shared):
        return None
    states = [position for position, is_shared in enumerate(shared) if not is_shared]
    if any(other.axes[at] == len(loop.parameters[at].shape) - 1 for other in cuts for at in states):
        return None
    slices = (x for x in loop.body.steps if isinstance(x, steps.Slice) and x.start == cut.origin)
    tables = {x: x.axis for x in slices if x.axis != len(x.shape) - 1}
    largest = max(guess(loop.parameters[at].count) for at in states)
    if any(loop.turn in x.late or x.shape[axis] != count or guess(x.count) > largest for x, axis in tables.items()):
        return None
    parameters, initial, replacements = list(loop.parameters), list(loop.initial), dict[Step, Step]()
    for at in states:
        old, axis = parameters[at], cut.axes[at]
        initial[at] = _moved(initial[at], axis, -1)
        parameters[at] = steps.Parameter((), old.dtype, initial[at].shape, f"{loop.turn} state {at}")
        replacements[old] = _moved(parameters[at], -1, axis)
    relaid = tables | {loop.body.results[at]: cut.axes[at] for at in states}
    substitution = Substitution(replacements)
    for step in loop.body.steps:
        if step in relaid and step not in replacements:
            copy = _copied(_moved(substitution(step), relaid[step], -1))
            substitution.made[step] = _moved(copy, -1, relaid[step])
    body = substitution.block(loop.body)
    results = tuple(x if shared[at] else _moved(x, cut.axes[at], -1) for at, x in enumerate(body.results))
    return blocks.loop(loop.turns, loop.turn, None, parameters, initial, Block(body.effects, results, body.captured))


def _with_packed_tables(loop: Loop, cuts: Sequence[_Cut]) -> Loop:
    """Copies the tile of an array that each turn reads again. Rows that lie far apart may evict each other."""
    origins, captured = {cut.origin for cut in cuts}, set(loop.body.captured)
    has_gaps: dict[Step, bool] = {}  # for each tile of a captured array
    read_in_part: set[Step] = set()
    for step in loop.body.steps:
        if isinstance(step, steps.Slice) and step.start in origins and step.source in {*has_gaps, *captured}:
            has_gaps[step] = has_gaps.pop(step.source, False) or math.prod(step.shape[: step.axis]) != 1
        elif isinstance(step, steps.Slice | steps.Gather) and loop.turn not in late_in(step.shape[step.axis]):
            read_in_part.update(steps.in_order([step.source], captured))
    packed = {tile: _copied(tile) for tile in has_gaps if has_gaps[tile] and tile not in read_in_part}
    body = Substitution(packed).block(loop.body)
    return blocks.loop(loop.turns, loop.turn, None, loop.parameters, loop.initial, body)


def _copied(step: Step) -> Step:
    """Unlike a view, it is stored."""
    return steps.Map((step,), step.dtype, step.shape, steps.Special.CAST)


def _moved(step: Step, source: int, destination: int) -> Step:
    order = list(range(len(step.shape)))
    order.insert(destination % len(step.shape), order.pop(source))
    return steps.transpose(step, order)


class _Restriction:
    """Makes the same loop for one tile of one axis."""

    def __init__(self, loop: Loop, cut: _Cut) -> None:
        self._loop, self._cut = loop, cut
        self._axes: Mapping[Step, int] = dict(zip(loop.parameters, cut.axes, strict=True))
        self._shared = {
            x for x, result in zip(loop.parameters, loop.body.results, strict=True) if _updated(result) is x
        }
        self._captured = set(loop.body.captured)
        self._parts: dict[tuple[Step, int], Step] = {}
        self._must_be_cut = set(loop.parameters)  # since it is carried, or costly for each tile to compute in full
        for step in loop.body.steps:
            if needs_a_loop(step) or isinstance(step, steps.Update) or self._must_be_cut & set(step.operands):
                self._must_be_cut.add(step)

    def loop(self) -> Loop:
        loop, parameters, initial, results = self._loop, [], [], []
        for parameter, first, result in zip(loop.parameters, loop.initial, loop.body.results, strict=True):
            axis, is_shared = self._axes[parameter], parameter in self._shared
            parameters.append(parameter if is_shared else self._part(parameter, axis))
            initial.append(first if is_shared else self._sliced(first, axis))
            results.append(self._version(result) if is_shared else self._part(result, axis))
        body = Block(tuple(map(self._effect, loop.body.effects)), tuple(results), loop.body.captured)
        return blocks.loop(loop.turns, loop.turn, None, parameters, initial, body)

    def _effect(self, effect: Effect) -> Effect:
        if isinstance(effect, Step):
            return self._version(effect)
        for step in blocks.steps_of(effect):
            self._whole(step)
        return effect

    def _sliced(self, step: Step, axis: int) -> Step:
        return steps.slice_of(step, axis, self._cut.origin, self._cut.count)

    def _whole(self, step: Step) -> Step:
        if step in self._must_be_cut:
            raise _Mixes
        return step

    def _version(self, step: Step) -> Step:
        """A whole array, with only the tile's updates."""
        if _updated(step) not in self._shared:
            raise _Mixes
        if not isinstance(step, steps.Update):
            return step
        if (step, -1) not in self._parts:
            whole, places, values = step.operands
            axis = _axis_in_view(places, self._axes[_updated(step)])
            operands = self._version(whole), self._part(places, axis), self._part(values, axis)
            self._parts[step, -1] = steps.with_operands(step, operands)
        return self._parts[step, -1]

    def _part(self, step: Step, axis: int) -> Step:
        if (step, axis) not in self._parts:
            try:
                self._parts[step, axis] = self._pushed(step, axis)
            except _Mixes:
                self._parts[step, axis] = self._sliced(self._whole(step), axis)
        return self._parts[step, axis]

    def _pushed(self, step: Step, axis: int) -> Step:
        shape = with_size(step.shape, axis, self._cut.count)
        if step in self._captured:
            raise _Mixes
        if isinstance(step, steps.Parameter | steps.Update):
            if self._axes.get(_updated(step)) != axis:
                raise _Mixes
            if isinstance(step, steps.Parameter) and step not in self._shared:
                return steps.Parameter((), step.dtype, shape, step.name)
            return self._sliced(self._version(step), axis)
        if isinstance(step, steps.Reshape):
            return steps.reshape(self._part(step.source, _same_axis(step, step.source, axis)), shape)
        if isinstance(step, steps.Transpose):
            return steps.transpose(self._part(step.source, step.order[axis]), step.order)
        if not step.operands or axis in getattr(step, "axes", [getattr(step, "axis", None)]):
            raise _Mixes
        operands = [self._operand(step, position, axis) for position in range(len(step.operands))]
        return steps.with_operands(step, operands, shape=shape)

    def _operand(self, step: Step, position: int, axis: int) -> Step:
        operand, from_end = step.operands[position], len(step.shape) - axis
        own = len(operand.shape) - from_end
        if own < 0 or operand.shape[own] == 1 or (isinstance(step, steps.MatMul) and from_end == position + 1):
            return self._whole(operand)
        if operand.shape[own] != step.shape[axis]:
            raise _Mixes
        return self._part(operand, own)


def _same_axis(step: Step, reshaped: Step, axis: int) -> int:
    before = math.prod(step.shape[:axis])
    for other, size in enumerate(reshaped.shape):
        if size == step.shape[axis] and math.prod(reshaped.shape[:other]) == before:
            return other
    raise _Mixes


def _axis_in_view(view: Step, axis: int) -> int:
    """Where a view of ``Places`` has that axis, whole and unmoved."""
    if isinstance(view, steps.Places):
        return axis
    if not isinstance(view, steps.Reshape | steps.Transpose | steps.Slice | steps.Gather):
        raise _Mixes
    axis = _axis_in_view(view.source, axis)
    if isinstance(view, steps.Reshape):
        return _same_axis(view.source, view, axis)
    if isinstance(view, steps.Transpose):
        return view.order.index(axis)
    if view.axis == axis or view.shape[axis] != view.source.shape[axis]:
        raise _Mixes
    return axis
