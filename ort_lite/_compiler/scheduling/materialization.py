"""Which steps are materialized: stored, as a whole array or a tile. Any other is inlined into its consumers.

e = np.exp(x - m)            # materialized: it is costly, and both lines below read it
total = e.sum(-1)            # materialized: a long reduction needs a loop of its own
y = e / total[..., None]     # x - m, the division and the view are inlined
"""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.expressions import Size
from ort_lite._compiler.program.sizes import guess
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.scheduling.loop_body import cost_of

LONGEST_UNROLLED = 8
_LONGEST_FILLED_ROW = 64
_STORE_AND_LOAD_COST = 6  # additions; a cheaper value is no quicker to store and load than to compute again
_PADDING_COST = 2  # the cost of padding two axes, which the main loop of a stencil does not pay
_DEEPEST_EXPRESSION = 40  # steps in one expression, which bounds the recursion of every later stage


def is_short(size: Size) -> bool:
    return isinstance(size, int) and size <= LONGEST_UNROLLED


def terms_of_reduction(step: Step) -> Size | None:
    """How many terms go into each result, if it is a reduction or a matrix product."""
    if isinstance(step, steps.Reduce):
        return math.prod(step.source.shape[axis] for axis in step.axes)
    if isinstance(step, steps.Contraction):
        return step.layer.taps * step.layer.channels
    return step.source.shape[-1] if isinstance(step, steps.MatMul) else None


def work_of(step: Step) -> Size:
    """How many elements it computes, or terms it reduces."""
    return step.count * (terms_of_reduction(step) or 1)


def needs_a_loop(step: Step) -> bool:
    terms = terms_of_reduction(step)
    return isinstance(step, steps.Scan | steps.Contraction) or (terms is not None and not is_short(terms))


@dataclass
class _Uses:
    """A path is a reader, and the views on the way to it. Reads along one path share their index."""

    readers: set[Hashable] = field(default_factory=set)
    paths: set[Hashable] = field(default_factory=set)
    is_repeated: bool = False  # one path reads each element several times
    needs_memory: bool = False  # a matrix product, a gather of rows or a transpose is fast only on a stored operand
    depth: int = 0


def materialized_steps(roots: Mapping[Hashable, Sequence[Step]], wanted: set[Step]) -> dict[Step, set[Hashable]]:
    """Each step to store, operands first, with its consumers: other such steps, and keys of ``roots``."""
    order = steps.in_order(step for results in roots.values() for step in results)
    costs, uses = _costs(order), defaultdict[Step, _Uses](_Uses)
    for key, results in roots.items():
        for step in results:
            uses[step].readers.add(key)
            uses[step].paths.add(key)
    materialized, tables = {}, _tables_of_rows(order)
    gathered = _computed_from_gathered_rows(order, tables)
    for step in reversed(order):
        use = uses[step]
        if step.operands and (step in wanted or needs_a_loop(step) or _is_worth_materializing(step, use, costs[step])):
            materialized[step], use = use.readers, _Uses({step}, {step})
        for position, operand in enumerate(step.operands):
            _propagate_use(use, step, position, uses[operand])
            uses[operand].needs_memory |= isinstance(step, steps.Contraction)
            if isinstance(step, steps.MatMul) and needs_a_loop(step) and _repeats(step, position):
                is_transposed = position == 1 and is_tiled_matmul(step) and not _is_row_major(operand)
                uses[operand].needs_memory |= costs[operand] > 0 or is_transposed
            if isinstance(step, steps.Gather) and position == 0:
                uses[operand].needs_memory |= operand in tables and not _is_row_major(operand)
            if isinstance(step, steps.Transpose) and step.order[-1] != len(step.order) - 1:
                uses[operand].needs_memory |= operand in gathered  # rows are read whole, and then transposed
                uses[operand].needs_memory |= uses[step].needs_memory and costs[operand] >= _STORE_AND_LOAD_COST
            if isinstance(step, steps.Windows):  # no loop can be split at the borders of what they overlap on
                uses[operand.source].needs_memory |= costs[operand.source] > 0
    return dict(reversed(materialized.items()))


def is_costly(step: Step, stored: Container[Step]) -> bool:
    """Whether it is quicker to store and load than to compute again from what is stored."""
    needed = [found for found in steps.in_order([step], stored) if found.shape]
    cost = sum(cost_of(found.function) for found in needed if isinstance(found, steps.Map))
    has_terms = any(isinstance(found, steps.Scan) or terms_of_reduction(found) is not None for found in needed)
    return not isinstance(step, steps.VIEWS) and (has_terms or cost >= _STORE_AND_LOAD_COST)


def _costs(order: list[Step]) -> dict[Step, int]:
    costs: dict[Step, int] = {}
    for step in order:
        inline = {x for at, x in enumerate(step.operands) if costs[x] < _STORE_AND_LOAD_COST or not _repeats(step, at)}
        cost = sum(costs[operand] for operand in inline)
        if isinstance(step, steps.Map):
            cost += cost_of(step.function)
        elif isinstance(step, steps.Concatenate | steps.Gather):
            cost += 1 if isinstance(step, steps.Concatenate) else 4
        elif isinstance(terms := terms_of_reduction(step), int):
            cost = (cost + 1) * terms
        costs[step] = 0 if needs_a_loop(step) or step.count == 1 else min(cost, 1000)  # one element leaves the loop
    return costs


def _is_worth_materializing(step: Step, use: _Uses, cost: int) -> bool:
    if use.needs_memory or use.depth > _DEEPEST_EXPRESSION:
        return True
    if isinstance(step, steps.Broadcast) and use.is_repeated and _fills_out_short_rows(step):
        return True
    is_read_again = use.is_repeated or len(use.paths) > 1
    adds_up = cost > _PADDING_COST and cost * len(use.paths) > 4 * _STORE_AND_LOAD_COST
    return not isinstance(step, steps.VIEWS) and is_read_again and (cost >= _STORE_AND_LOAD_COST or adds_up)


def _fills_out_short_rows(step: steps.Broadcast) -> bool:
    """Stored, it is contiguous along its last two axes, so that its readers' loops over those can merge."""
    is_by_row = step.source.shape == (*step.shape[:-1], 1) and step.shape[-2:-1] not in ((), (1,))
    return is_by_row and isinstance(step.shape[-1], int) and step.shape[-1] <= _LONGEST_FILLED_ROW


def _propagate_use(use: _Uses, step: Step, position: int, inner: _Uses) -> None:
    inner.readers |= use.readers
    inner.depth = max(inner.depth, use.depth + 1)
    inner.is_repeated |= use.is_repeated or _repeats(step, position)
    paths = use.paths if _shares_index(step) else {(path, step, position) for path in use.paths}
    inner.paths.update(list(paths)[: 8 * _STORE_AND_LOAD_COST])  # more would change no decision


def _shares_index(step: Step) -> bool:
    """Short axes are unrolled, so reads along them merge too."""
    if isinstance(step, steps.Concatenate):
        return is_short(step.shape[step.axis])
    if isinstance(step, steps.Reshape):
        return [size for size in step.shape if size != 1] == [size for size in step.source.shape if size != 1]
    if isinstance(step, steps.Reduce):
        return step.axes == (len(step.shape) - 1,) and not needs_a_loop(step)
    return isinstance(step, steps.Map | steps.Broadcast)


def _repeats(step: Step, position: int) -> bool:
    operand = step.operands[position]
    if isinstance(step, steps.MatMul):
        return step.shape[-1 - position] != 1
    if isinstance(step, steps.Gather) and position == 0:
        return True
    if not isinstance(step, steps.Map | steps.Broadcast | steps.Gather) or operand.count == step.count:
        return False
    return not (is_short(step.shape[-1]) and math.prod(operand.shape[:-1]) == math.prod(step.shape[:-1]))


def is_tiled_matmul(step: steps.MatMul) -> bool:
    return needs_a_loop(step) and 1 not in step.shape[-2:]


def _tables_of_rows(order: list[Step]) -> set[Step]:
    """The steps that gathers take whole rows from, and each row twice or more on average."""
    taken: Counter[tuple[Step, int]] = Counter()
    for step in (step for step in order if isinstance(step, steps.Gather)):
        row, positions = (math.prod(x.shape[step.axis + 1 :]) for x in (step, step.operands[1]))
        if positions == 1 and not is_short(row):
            taken[step.source, step.axis] += guess(step.shape[step.axis])
    return {table for (table, axis), count in taken.items() if count >= 2 * guess(table.shape[axis])}


def _computed_from_gathered_rows(order: list[Step], tables: set[Step]) -> set[Step]:
    found: set[Step] = set()
    for step in order:
        passes_on = isinstance(step, steps.Map | steps.Reshape) and not found.isdisjoint(step.operands)
        if passes_on or (isinstance(step, steps.Gather) and step.source in tables):
            found.add(step)
    return found


def _is_row_major(step: Step) -> bool:
    """Whether no view transposes its last two axes, or strides along the last."""
    while isinstance(step, steps.VIEWS):
        last = len(step.shape) - 1
        if isinstance(step, steps.Transpose) and step.order[-2:] != (last - 1, last):
            return False
        if isinstance(step, steps.Slice) and step.axis == last and step.stride != 1:
            return False
        step = step.source
    return True
