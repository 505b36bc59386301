"""Whether the threads may share a loop's turns.

They may if it carries only arrays, and each turn reads and updates its own slab of each, as in

    for c in range(channels):
        for n in range(1, length):
            y[c, n] += y[c, n - 1]
"""

from ort_lite._compiler.program import blocks, steps
from ort_lite._compiler.program.blocks import Binding, Block, Loop
from ort_lite._compiler.program.expressions import Late, Size, late_in, linear_in
from ort_lite._compiler.program.sizes import is_nonnegative
from ort_lite._compiler.program.steps import Step


def has_independent_turns(loop: Loop) -> bool:
    return loop.turns is not None and all(
        any(_Slabs(loop, parameter, axis).are_apart(result) for axis in range(len(parameter.shape)))
        for parameter, result in zip(loop.parameters, loop.body.results, strict=True)
    )


class _Slabs:
    """Follows one carried array through the body."""

    def __init__(self, loop: Loop, parameter: Step, axis: int) -> None:
        self._loop, self._axis = loop, axis
        self._versions = {parameter}
        self._wide = {parameter}  # those, and their views that still span the axis
        self._runs: set[tuple[Size, Size]] = set()  # the start and the length of each slice of the axis

    def are_apart(self, result: Step) -> bool:
        if not self._follow(self._loop.body) or result not in self._versions or len(self._runs) != 1:
            return False
        ((start, length),), turn = self._runs, self._loop.turn
        nested = blocks.with_nested(self._loop.body.steps)
        bodies = [self._loop.body, *(block for step in nested for block in blocks.blocks_of(step))]
        own: set[Late] = {turn, *(step.turn for step in nested if isinstance(step, Loop))}
        own |= {effect.size for body in bodies for effect in body.effects if isinstance(effect, Binding)}
        if not (line := linear_in(start, turn)) or late_in(*line) & own:
            return False
        return is_nonnegative(line[0] - length) or is_nonnegative(-line[0] - length)

    def _follow(self, block: Block) -> bool:
        return all(self._follow_step(step) for step in block.steps if not self._wide.isdisjoint(step.operands))

    def _follow_step(self, step: Step) -> bool:
        if isinstance(step, Loop | blocks.Branch):
            self._wide.add(step)
            return self._follow_nested(step)
        if isinstance(step, steps.Result):
            if blocks.blocks_of(step.source)[0].results[step.position] in self._versions:
                self._add_version(step)
            return True
        if not self._wide.isdisjoint(step.operands[1:]):
            return False
        if isinstance(step, steps.Update):
            self._add_version(step)
            return step.source in self._versions and self._is_confined(step.operands[1])
        if isinstance(step, steps.Slice | steps.Gather) and step.axis != self._axis:
            self._wide.add(step)
            return True
        return self._takes_run(step)

    def _follow_nested(self, barrier: Loop | blocks.Branch) -> bool:
        """At each position, all that it is given and yields must be versions of the array, or none be wide."""
        sides = [block.results for block in blocks.blocks_of(barrier)]
        if isinstance(barrier, Loop):
            sides.append(barrier.initial)
            for parameter, initial in zip(barrier.parameters, barrier.initial, strict=True):
                if initial in self._versions:
                    self._add_version(parameter)
        return all(map(self._follow, blocks.blocks_of(barrier))) and all(
            self._versions.issuperset(pair) or self._wide.isdisjoint(pair) for pair in zip(*sides, strict=True)
        )

    def _add_version(self, step: Step) -> None:
        self._versions.add(step)
        self._wide.add(step)

    def _takes_run(self, step: Step) -> bool:
        if not isinstance(step, steps.Slice) or step.stride != 1:
            return False
        self._runs.add((step.start, step.shape[self._axis]))
        return True

    def _is_confined(self, places: Step) -> bool:
        chain = []
        while isinstance(places, (*steps.VIEWS, steps.Gather)):
            chain.append(places)
            places = places.source
        for view in reversed(chain) if isinstance(places, steps.Places) else ():
            if not isinstance(view, steps.Slice | steps.Gather) or view.axis == self._axis:
                return self._takes_run(view)
        return False
