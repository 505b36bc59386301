"""Cuts a group's shared loops into tiles that stay in the cache. A tile is also what a thread takes."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ort_lite._compiler.program.expressions import Size, Symbol, Variable, exact_quotient, variables_of
from ort_lite._compiler.program.sizes import ceiling, flat_index, guess, maximum, minimum, quotient
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.scheduling import loop_transforms, vectorization
from ort_lite._compiler.scheduling.loop_body import Load, Value
from ort_lite._compiler.scheduling.loop_fusion import Fusion, Member
from ort_lite._compiler.scheduling.nests import Names, Nest, variables_in
from ort_lite._compiler.scheduling.prefetch import with_fetches
from ort_lite._compiler.vectors.target import Target

_TILE = 1 << 12  # elements in each pass over a tile
_STRIP = 256  # the least elements of a run along memory, which the processor needs in order to fetch ahead
_LARGEST_FETCHED = 1 << 16  # elements in a row; a longer one would push the current one out of the cache
_ROWS_IN_A_TILE = 24  # of a product, which all read each strip of its right operand
_MOST_ROWS_IN_A_TILE = 96  # where they also fill vectors; a whole strip of them would leave too few tiles
_COST_OF_A_SHARE = 1 << 12  # claimed for a tile where a thread's first one costs extra, so that each takes several


@dataclass(frozen=True)
class Axis:
    """A shared loop. ``origin`` is where the current tile starts."""

    origin: Symbol
    extent: Size
    tile: Size


@dataclass(frozen=True)
class Stage:
    """``depth`` counts the shared loops that it depends on. ``room`` is the shape of its tile, if it keeps one."""

    step: Step | None
    nests: list[Nest]
    depth: int
    room: tuple[Size, ...] | None
    overwrites: Step | None  # whose tile it takes, which nothing reads any more


@dataclass(frozen=True)
class Group:
    axes: list[Axis]
    stages: list[Stage]
    cost: Size  # of one tile, in the bridge's simple operations


def tiled(fusion: Fusion, names: Names, target: Target) -> Group:
    members = {member.step: member for member in fusion.members}
    whole = {variable: (variable.size, variable.extent) for variable in fusion.shared}
    multiples, unrolled = _wanted_multiples(
        [loop_transforms.split(_laid_out(nest, members, whole), names) for nest in fusion.nests], fusion.shared, target
    )
    main = [nest for nest in fusion.nests if set(fusion.shared) <= set(nest.variables)]
    row = functools.reduce(maximum, [_own_elements(nest, fusion.shared) for nest in main])
    axes = _axes(fusion.shared, multiples, maximum(quotient(_TILE, _named(row, names)), 1), names)
    inside = {variable: names.index(_count(axis, names)) for variable, axis in axes.items()}
    layout = {variable: (Variable(f"{variable} inside", 0).size, axis.tile) for variable, axis in axes.items()}
    replacements = {variable: _origin(axis) + inside[variable] for variable, axis in axes.items()}
    replacements |= {variables_in(layout[variable][0])[0]: inside[variable] for variable in axes}
    loops = {variable: variables_in(index) for variable, index in inside.items()}
    spared = [new for variable in axes if variable not in unrolled for new in loops[variable]]
    stages = []
    moving = next((variable for variable, axis in reversed(axes.items()) if axis.tile != axis.extent), None)
    next_tile = {variable: variable.size + (axis.tile if variable is moving else 0) for variable, axis in axes.items()}
    fetching = (
        with_fetches(fusion.nests, members, next_tile) if moving and guess(row) <= _LARGEST_FETCHED else fusion.nests
    )
    for nest, member in zip(fetching, [*fusion.members, None], strict=True):
        used = [variable for variable in fusion.shared if variable in nest.variables]
        room = (*(axes[variable].tile for variable in used), *member.own_shape) if member else None
        local = _laid_out(nest, members, layout).rewritten(replacements, loops)
        nests = (
            []
            if 0 in (found.extent for found in local.variables)
            else vectorization.arranged(local, spared, names, target)
        )
        stages.append(Stage(member.step if member else None, nests, len(used), room, _dead_tile(fusion, member)))
    points = math.prod(axis.tile for axis in axes.values())
    cost = points * sum(_cost(nest, fusion.shared) for nest in main)
    return Group(list(axes.values()), stages, cost if len(main) == len(stages) else minimum(cost, _COST_OF_A_SHARE))


def _dead_tile(fusion: Fusion, member: Member | None) -> Step | None:
    """A member that this one is the last to read, and reads only at the place that it writes."""
    if member is None or member.nest.reduced:
        return None
    position = fusion.members.index(member)
    nest, later = fusion.nests[position], {load.detail for nest in fusion.nests[position + 1 :] for load in nest.loads}
    for other in fusion.members[:position]:
        layouts = {(x.step.dtype, x.own_shape, _ends_in_shared_axis(x)) for x in (member, other)}
        reads = {load.sizes for load in nest.loads if load.detail is other.step}
        if other.step not in later and len(layouts) == 1 and reads == {nest.places[0].sizes}:
            return other.step
    return None


def _laid_out(nest: Nest, members: Mapping[Step, Member], layout: Mapping[Variable, tuple[Size, Size]]) -> Nest:
    """Gives each load of a member one offset. ``layout`` has each shared loop's index in the tile, and its size."""

    def placed(value: Value) -> Value:
        if not isinstance(value, Load) or value.detail not in members:
            return value
        member, (among_shared, among_own) = members[value.detail], value.sizes
        axes = [layout[variable] for variable in layout if variable in variables_of(among_shared)]
        axes.insert(len(axes) - _ends_in_shared_axis(member), (among_own, math.prod(member.own_shape)))
        return Load(value.dtype, (), (flat_index(*zip(*axes, strict=True)),), value.detail)

    return nest.rewritten({}, finish=placed)


def _ends_in_shared_axis(member: Member) -> bool:
    last = max((axis for axis, size in enumerate(member.step.shape) if size != 1), default=0)
    return last not in member.own_axes


def _wanted_multiples(
    nests: list[Nest], shared: Sequence[Variable], target: Target
) -> tuple[dict[Variable, int], set[Variable]]:
    """What each tile's size should be a multiple of, and the short loops that are to be unrolled."""
    multiples, unrolled, rows = dict.fromkeys(shared, 1), set[Variable](), set[Variable]()
    for nest in nests:
        short = loop_transforms.worth_unrolling(nest)
        vector = vectorization.vector_loop(nest, [found for found in nest.loops if found not in short], target)
        wishes = {variable: int(variable.extent) for variable in short}  # type: ignore[arg-type]
        has_own_loops = any(found not in shared and found not in short for found in nest.loops)
        if vector is not None and (has_own_loops or nest is nests[-1]):
            wishes[vector] = _STRIP
        if grouped := vectorization.grouped_loop(nest, vector, target):
            wishes[grouped[0]] = math.lcm(grouped[1], _ROWS_IN_A_TILE if nest.is_product else 4 * grouped[1])
            rows.update(grouped[:1] if nest.is_product else ())
        for variable in multiples.keys() & wishes.keys():
            multiples[variable] = max(multiples[variable], wishes[variable])
        unrolled.update(short if has_own_loops or nest is nests[-1] else ())
    return multiples | {x: min(multiples[x], _MOST_ROWS_IN_A_TILE) for x in rows if x in multiples}, unrolled


def _own_elements(nest: Nest, shared: Sequence[Variable]) -> Size:
    loops = nest.variables if nest.is_product else nest.loops
    return math.prod(variable.extent for variable in loops if variable not in shared)


def _cost(nest: Nest, shared: Sequence[Variable]) -> Size:
    turns = math.prod(variable.extent for variable in nest.loops if variable not in shared)
    return ceiling(turns, 4) if nest.is_product else turns * (1 + nest.cost // 12)


def _named(size: Size, names: Names) -> Size:
    """As one symbol that is at least 1, which keeps later expressions short."""
    return max(size, 1) if isinstance(size, int) else Symbol(names.name("n"), 1, maximum(size, 1)).size


def _axes(
    shared: Sequence[Variable], multiples: Mapping[Variable, int], points: Size, names: Names
) -> dict[Variable, Axis]:
    """Spend the tile's ``points`` from the innermost loop outward."""
    axes = {}
    for variable in reversed(shared):
        extent, multiple = variable.extent, multiples[variable]
        tile = maximum(quotient(points, multiple), 1) * multiple
        if isinstance(extent, int) and isinstance(tile, int) and extent > tile:  # even them out
            tile = ceiling(ceiling(extent, ceiling(extent, tile)), multiple) * multiple
        is_whole = isinstance(extent, int) and extent <= multiple
        tile = _named(extent if is_whole else minimum(tile, extent), names)
        axes[variable] = Axis(Symbol(names.name("origin"), 0, None), extent, tile)
        points = _named(quotient(points, tile), names)
    return dict(reversed(axes.items()))


def _origin(axis: Axis) -> Size:
    return 0 if axis.tile == axis.extent else axis.origin.size


def _count(axis: Axis, names: Names) -> Size:
    """The size of the current tile, which is smaller at the end."""
    if exact_quotient(axis.extent, axis.tile) is not None:
        return axis.tile
    return _named(minimum(axis.tile, axis.extent - axis.origin.size), names)
