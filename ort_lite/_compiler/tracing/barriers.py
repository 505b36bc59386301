"""Records routines, loops and branches.

    with Turns(n) as turns:                   # for i in range(n):
        total = turns.carry(zero)
        grown = ...                           #     total += x[i]
    (final,) = turns.finish([grown])

A block is traced once, on parameters for what it carries.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

from ort_lite._base.element_types import DType
from ort_lite._compiler.program import blocks, steps
from ort_lite._compiler.program.blocks import Binding, Block, Check, Effect, Guard
from ort_lite._compiler.program.expressions import Computed, Size, Turn, late_in
from ort_lite._compiler.program.steps import BOOL, INT64, Step
from ort_lite._compiler.program.substitution import Substitution
from ort_lite._compiler.tracing.claims import Claim
from ort_lite._compiler.tracing.handlers import tracing
from ort_lite._compiler.tracing.nesting import LARGEST_COMPUTED, Level

_MOST_TURNS = 2**59  # of a loop with no count; at one a nanosecond they take 18 years


def routine(
    function: Callable[..., Any],
    operands: Sequence[Step],
    results: Sequence[tuple[DType, Sequence[Size]]],
    sizes: Sequence[Size] = (),
    may_fail: bool = False,
    **settings: Any,
) -> list[Step]:
    """The results of ``function(*operands, *results, *sizes, **settings)``, which gets flat tensors."""
    types = tuple((dtype, tuple(shape)) for dtype, shape in results)
    step = steps.Routine(tuple(operands), BOOL, (), function, types, tuple(sizes), tuple(settings.items()), may_fail)
    tracing().note(step, is_effect=may_fail)
    return step.results


class Arm:
    """A block that runs once or not at all. Inside it, ``claim`` is known."""

    def __init__(self, claim: Claim | None = None) -> None:
        self._level = Level(facts=[claim.margin] if claim else [])

    def __enter__(self) -> Self:
        tracing().enter(self._level)
        return self

    def __exit__(self, *error: object) -> None:
        tracing().leave()

    @property
    def sizes(self) -> set[Computed]:
        """Those that it has computed."""
        return {effect.size for effect in self._level.effects if isinstance(effect, Binding)}

    @property
    def fails(self) -> bool:
        return any(map(_always_fails, self._level.effects))

    def has_made(self, result: Step) -> bool:
        return bool(result.late & self.sizes) or not self._level.made.isdisjoint(steps.in_order([result]))

    def closed(self, results: Sequence[Step]) -> Block:
        effects = blocks.live_effects(self._level.effects, results)
        roots, outside = [*blocks.steps_of(*effects), *results], _Outside(self._level)
        read = [*roots, *(operand for step in steps.in_order(roots, outside) for operand in step.operands)]
        return Block(effects, tuple(results), tuple(step for step in dict.fromkeys(read) if step in outside))


def _always_fails(effect: Effect) -> bool:
    if isinstance(effect, Check):
        return effect.holds is steps.constant(False)
    return isinstance(effect, Guard) and effect.margin == -1


class _Outside:
    """The steps that were made around a block."""

    def __init__(self, level: Level) -> None:
        self._level, self._known = level, tracing()

    def __contains__(self, step: object) -> bool:
        if isinstance(step, steps.Parameter):
            return step not in self._level.made
        if isinstance(step, steps.Result):
            return self._known.is_made(step.source)
        return isinstance(step, steps.Input) or (isinstance(step, Step) and self._known.is_made(step))


def branch(
    condition: Step, then: Arm, then_results: Sequence[Step], otherwise: Arm, otherwise_results: Sequence[Step]
) -> list[Step]:
    """The results of the arm that the condition picks. Where their sizes differ, those are results too."""
    bound = then.sizes | otherwise.sizes

    def stand_in(result: Step, arm: Arm, other: Arm) -> Step:
        """An arm that always fails need not compute its results."""
        if not arm.fails or not other.has_made(result):
            return result
        return steps.unwritten([0 if late_in(size) & bound else size for size in result.shape], result.dtype)

    pairs = [
        (stand_in(one, then, otherwise), stand_in(other, otherwise, then))
        for one, other in zip(then_results, otherwise_results, strict=True)
    ]
    differing = [pair for pair in dict.fromkeys(pairs) if pair[0] is not pair[1]]
    sizes = (pair for one, other in differing for pair in zip(one.shape, other.shape, strict=True))
    open_sizes = list(dict.fromkeys(pair for pair in sizes if pair[0] != pair[1]))
    arms = [
        arm.closed([*(pair[side] for pair in differing), *(steps.size_value(pair[side]) for pair in open_sizes)])
        for side, arm in enumerate((then, otherwise))
    ]
    step, known = blocks.branch(condition, *arms), tracing()
    if any(arm.effects or arm.results for arm in arms):
        known.note(step, is_effect=True)
    merged_sizes = {
        pair: known.computed(steps.Result((step,), INT64, (), position))
        for position, pair in enumerate(open_sizes, len(differing))
    }
    merged: dict[tuple[Step, Step], Step] = {}
    for position, (one, other) in enumerate(differing):
        shape = tuple(merged_sizes.get(pair, pair[0]) for pair in zip(one.shape, other.shape, strict=True))
        merged[one, other] = steps.Result((step,), one.dtype, shape, position)
    return [merged.get(pair, pair[0]) for pair in pairs]


class Turns(Arm):
    """A loop's body. It makes ``count`` turns, which may be negative for none, or with None as many as it likes."""

    def __init__(self, count: Size | None) -> None:
        super().__init__()
        self._count, self._turn = count, Turn(tracing().name("turn"), _MOST_TURNS if count is None else count)
        self._initial: dict[Step, Step] = {}  # by parameter
        self._sizes: dict[Size, tuple[Step, Size]] = {}  # each varying size, with its parameter and its first value

    @property
    def turn(self) -> Size:
        return self._turn.size

    def _parameter(self, dtype: DType, shape: Sequence[Size]) -> Step:
        self._level.made.add(parameter := steps.Parameter((), dtype, tuple(shape), tracing().name("carried")))
        return parameter

    def carry(self, initial: Step, shape: Sequence[Size] | None = None) -> Step:
        """``shape`` may have sizes from ``varying``."""
        parameter = self._parameter(initial.dtype, initial.shape if shape is None else shape)
        self._initial[parameter] = initial
        return parameter

    def varying(self, initial: Size) -> Size:
        """A size of carried arrays that changes from turn to turn."""
        size, parameter = Computed(tracing().name("size"), LARGEST_COMPUTED + 1, False), self._parameter(INT64, ())
        self._level.effects.insert(0, Binding(size, parameter))
        self._sizes[size.size] = parameter, initial
        return size.size

    def _next_sizes(self, nexts: Sequence[Step]) -> dict[Size, Size] | None:
        found: dict[Size, Size] = {}
        for parameter, step in zip(self._initial, nexts, strict=True):
            if parameter.dtype != step.dtype or len(parameter.shape) != len(step.shape):
                return None
            for own, size in zip(parameter.shape, step.shape, strict=True):
                if size != (found.setdefault(own, size) if own in self._sizes else own):
                    return None
        return found

    def fits(self, nexts: Sequence[Step]) -> bool:
        return self._next_sizes(nexts) is not None

    def finish(self, nexts: Sequence[Step], flag: int | None = None) -> list[Step]:
        """The last value of each that it carries. The one at ``flag`` is tested before each turn."""
        next_sizes, known = self._next_sizes(nexts), tracing()
        assert next_sizes is not None
        following = dict(zip(self._initial, nexts, strict=True))
        tested = None if flag is None else list(following)[flag]
        unchanged = {
            parameter: self._initial[parameter]
            for parameter, step in following.items()
            if step is parameter and parameter is not tested and parameter.shape == self._initial[parameter].shape
        }
        carried = {x: (self._initial[x], step) for x, step in following.items() if x not in unchanged}
        for size, (parameter, initial) in self._sizes.items():
            carried[parameter] = steps.size_value(initial), steps.size_value(next_sizes.get(size, size))
        body = self.closed([step for _, step in carried.values()])
        if unchanged:
            body = Substitution(unchanged).block(Block(body.effects, body.results, (*body.captured, *unchanged)))
        parameters, initial_values = list(carried), [initial for initial, _ in carried.values()]
        position = None if tested is None else parameters.index(tested)
        step = blocks.loop(self._count, self._turn, position, parameters, initial_values, body)
        known.note(step, is_effect=True)

        def final(parameter: Step) -> Step:
            shape = tuple(known.computed(final(self._sizes[x][0])) if x in self._sizes else x for x in parameter.shape)
            return steps.Result((step,), parameter.dtype, shape, parameters.index(parameter))

        return [unchanged.get(parameter) or final(parameter) for parameter in following]
