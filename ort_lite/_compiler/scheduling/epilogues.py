"""Joins a contraction and the maps after it, so that they run on each tile while it is in the cache.

For ``np.maximum(x @ w + bias, 0)`` the algorithm computes a tile of the product, and calls the epilogue

    for r < rows: for c < columns: y[first_row + r, first_column + c] = max(tile[r, c] + bias[first_column + c], 0)
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.expressions import Symbol, Variable
from ort_lite._compiler.program.program import Program
from ort_lite._compiler.program.sizes import Shape, flat_index, unravelled
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.routines.contractions.chain import only_epilogue
from ort_lite._compiler.routines.contractions.layer import Layer
from ort_lite._compiler.scheduling import loop_transforms
from ort_lite._compiler.scheduling.loop_body import Load, Value
from ort_lite._compiler.scheduling.materialization import work_of
from ort_lite._compiler.scheduling.nests import Lowering, NameSupply, Nest
from ort_lite._compiler.scheduling.tiling import Group, Stage
from ort_lite._compiler.scheduling.vectorization import is_dense, vectorized, with_vector
from ort_lite._compiler.vectors.target import Target

# Which part of the result a tile has, in the order in which an algorithm tells it.
TILE = tuple(Symbol(f"tile {name}") for name in ("pitch", "first row", "rows", "first column", "columns"))


class Tile(Step):
    """The memory in which an algorithm hands over a part of its result."""

    @staticmethod
    def of(contraction: Step) -> "Tile":
        return Tile((), contraction.dtype, ())


@dataclass(frozen=True)
class ContractionGroup(Group):
    """Its one stage is the epilogue. It has no axes, since the algorithm makes the tiles."""

    contraction: steps.Contraction


def ends_of_epilogues(program: Program) -> set[Step]:
    """For each contraction, the last map through which all that it gives passes, or else itself."""
    readers: defaultdict[Step, set[Step | None]] = defaultdict(set, {step: {None} for step in program.results})
    for step in program.steps:
        for operand in step.operands:
            readers[operand].add(step)

    def ends(contraction: Step) -> Iterator[Step]:
        waiting = set(readers[contraction])
        yield contraction
        for step in program.steps:
            if step in waiting and isinstance(step, steps.Map | steps.Reshape) and step.count == contraction.count:
                waiting.remove(step)
                if not waiting and isinstance(step, steps.Map) and _has_columns_last(step, contraction):
                    yield step
                waiting |= readers[step]

    return {[*ends(step)][-1] for step in program.steps if isinstance(step, steps.Contraction)}


def followers_of(ends: Collection[Step], program: Program) -> dict[Step, Step]:
    """Each result that is only a map of another one, which ends an epilogue, with that. The epilogue can store both."""
    results = [*map(steps.before_reshapes, program.results)]
    stored, found = {step for step in results if step in ends}, dict[Step, Step]()
    for result in (step for step in results if isinstance(step, steps.Map) and step not in ends):
        between = steps.in_order([result], stored)
        sources = {operand for step in between for operand in step.operands} & stored
        large = [step for step in between if step.count == result.count]
        is_a_map = all(isinstance(step, steps.Map) and step.shape == result.shape for step in large)
        if is_a_map and [source.shape for source in sources] == [result.shape]:
            found[result] = sources.pop()
    return found


def _has_columns_last(step: Step, contraction: Step) -> bool:
    return any(math.prod(step.shape[axis:]) == contraction.shape[1] for axis in range(len(step.shape) + 1))


def with_epilogue(
    contraction: steps.Contraction,
    end: Step,
    followers: Sequence[Step],
    lowering: Lowering,
    names: NameSupply,
    target: Target,
) -> ContractionGroup | None:
    """The group that stores ``end`` and its followers. None unless each element reads just its own of the others."""
    pitch, first_row, rows, first_column, columns = (symbol.size for symbol in TILE)
    row, column = (Variable(names.name("i"), size) for size in contraction.shape)
    place = flat_index([0 if x.extent == 1 else x.size for x in (row, column)], contraction.shape)
    index = unravelled(place, end.shape)
    value = lowering.value(end, index) if end is contraction else lowering.computed(end, index)
    stores: tuple[Value, ...] = tuple(Load(step.dtype, (), index, step) for step in (end, *followers))
    later = Nest((row, column), stores[1:], tuple(lowering.computed(step, index) for step in followers))
    if not all(x is stores[0] or isinstance(x.detail, steps.Input | steps.Constant) for x in later.loads):
        return None
    later = later.rewritten({}, finish=lambda x: value if x is stores[0] else x)
    nest = Nest((row, column), stores, (value, *later.values)).rewritten({}, finish=_with_offset)
    if {load.offset for load in nest.loads if load.detail is contraction} != {place}:
        return None
    down, across = (Variable(names.name("i"), extent) for extent in (rows, columns))
    in_tile = Load(contraction.dtype, (), (down.size * pitch + across.size,), Tile.of(contraction))
    stores = nest.stores
    nest = nest.rewritten({}, finish=lambda x: in_tile if isinstance(x, Load) and x.detail is contraction else x)
    moves = {row: first_row + down.size, column: first_column + across.size}
    nest = dataclasses.replace(nest, stores=stores).rewritten(moves, {row: [down], column: [across]})
    nests = [with_vector(x, x.variables[-1], target) for x in loop_transforms.split_at_boundaries(nest, names)]
    return ContractionGroup([], [Stage(None, nests, 0, None, None)], work_of(contraction), contraction)


def as_epilogue(
    step: Step, shape: Shape, lowering: Lowering, names: NameSupply, target: Target
) -> ContractionGroup | None:
    """The group that stores a map as a matrix of this shape, some rows at a time. None if it would have to gather."""
    pixels, columns = shape
    _, first_row, rows, _, _ = (symbol.size for symbol in TILE)
    row, column = (Variable(names.name("i"), size) for size in (pixels, columns))
    index = unravelled(row.size * columns + column.size, step.shape)
    nest = Nest((row, column), (Load(step.dtype, (), index, step),), (lowering.computed(step, index),))
    down = Variable(names.name("i"), rows)
    nest = nest.rewritten({}, finish=_with_offset).rewritten({row: first_row + down.size}, {row: [down]})
    nests = vectorized(nest, [down], names, target)
    strides = {loop_transforms.stride_of(load.offset, x.vector) for x in nests if x.vector for load in x.loads}
    if not strides or not all(stride == 0 or is_dense(stride) for stride in strides):
        return None
    layer = Layer(batch=pixels, axes=(), groups=1, channels=0, outputs=columns, pitch=0, first=0)
    empty = steps.Contraction((nest.loads[0].detail,), step.dtype, shape, only_epilogue, layer, ())
    return ContractionGroup([], [Stage(None, nests, 0, None, None)], step.count, empty)


def _with_offset(value: Value) -> Value:
    if not isinstance(value, Load) or isinstance(value.detail, steps.Input | steps.Constant):
        return value
    return Load(value.dtype, (), (flat_index(value.sizes, value.detail.shape),), value.detail)
