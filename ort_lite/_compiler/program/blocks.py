"""What must happen in order: effects, and the loops and branches whose blocks have effects of their own.

Steps are pure, and are computed when they are first needed. ``for i in range(n): total += x[2 * i]`` is

    %2 = loop(%1, count=n, turn=turn0)                    # %1 is the initial total
      %3: float32[] = parameter(name=carried1)
      unless x.shape[0] - 2 * turn0 >= 1: fail ...        # an effect, which protects the read below
      ...
      yield %6                                            # the next total
    %7: float32[] = result(%2, position=0)

A read is in bounds once the guards before it have passed. A check of the data protects only the barriers and the
bindings after it, since an index from the data is also clamped.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.expressions import (
    Computed,
    Late,
    Size,
    Turn,
    atoms_of,
    constant_part,
    late_in,
    sorted_terms,
)
from ort_lite._compiler.program.interning import Interning
from ort_lite._compiler.program.sizes import Positive, Shape
from ort_lite._compiler.program.steps import BOOL, Barrier, Step


@dataclass(frozen=True)
class Guard:
    """``margin >= 0`` must hold of the inputs' sizes.

    If it does not, ``message`` is the error, with one of ``details`` for each ``{}``. With no message, the
    program only declines those sizes, and another may serve them. Among a block's effects, a guard has a
    message, may have late sizes, and is tested where it stands.
    """

    margin: Size
    message: str | None = None
    details: tuple[Size | Shape | str, ...] = ()
    error: type[Exception] | None = None
    bounds_an_index: bool = False

    @property
    def condition(self) -> str:
        """As text. A margin of ``-abs(d)``, which is spelt ``d - max(2 * d, 0)``, reads as an equation."""
        size, relation = self.margin, ">="
        for atom in atoms_of(self.margin):
            if isinstance(atom, Positive) and 2 * self.margin == atom.part - 2 * atom.size:
                size, relation = self.margin + atom.size, "=="
                size = -size if sorted_terms(size)[0][1] < 0 else size
        return f"{size - constant_part(size)} {relation} {-constant_part(size)}"


@dataclass(frozen=True)
class Check:
    """The same for the data: ``holds`` and each step among the details have rank 0.

    One with no message is a formula of sizes alone, so that the program can decline before it does any work.
    """

    holds: Step
    message: str | None
    details: tuple[Step | Size | Shape | str, ...] = ()
    error: type[Exception] | None = None

    @property
    def steps(self) -> list[Step]:
        return [self.holds, *(detail for detail in self.details if isinstance(detail, Step))]


@dataclass(frozen=True)
class Binding:
    """From here on, the size has the value of this int64 of rank 0."""

    size: Computed
    step: Step


# A step among the effects is a barrier that may fail, or an update, which is done in place if it keeps its order.
Effect: TypeAlias = Guard | Check | Binding | Step


def steps_of(*effects: Effect) -> list[Step]:
    found: list[Step] = []
    for effect in effects:
        if isinstance(effect, Check):
            found += effect.steps
        elif not isinstance(effect, Guard):
            found.append(effect.step if isinstance(effect, Binding) else effect)
    return found


def sizes_of(effect: Effect) -> list[Size]:
    """Those that it holds outside its steps."""
    if not isinstance(effect, Guard | Check):
        return []
    sizes = [effect.margin] if isinstance(effect, Guard) else []
    for detail in effect.details:
        if not isinstance(detail, Step | str):
            sizes += detail if isinstance(detail, tuple) else [detail]
    return sizes


def late_of(effect: Effect) -> frozenset[Late]:
    return late_in(*sizes_of(effect)).union(*(step.late for step in steps_of(effect)))


def live_effects(effects: Sequence[Effect], results: Iterable[Step]) -> tuple[Effect, ...]:
    """Without the bindings and updates that nothing needs."""
    if not any(isinstance(effect, Binding | steps.Update) for effect in effects):
        return tuple(effects)
    needed = set(steps.in_order(results))
    late = {size for step in needed for size in step.late}
    live: list[Effect] = []
    for effect in reversed(effects):
        is_dead = effect.size not in late if isinstance(effect, Binding) else False
        if not is_dead and (not isinstance(effect, steps.Update) or effect in needed):
            live.append(effect)
            needed.update(steps.in_order(steps_of(effect), needed))
            late |= late_of(effect)
    return tuple(reversed(live))


@dataclass(frozen=True, eq=False)
class Block(metaclass=Interning):
    """``captured`` has the steps from outside that it reads. Only those can surely be computed if it never runs."""

    effects: tuple[Effect, ...]
    results: tuple[Step, ...]
    captured: tuple[Step, ...]

    @functools.cached_property
    def steps(self) -> list[Step]:
        """Its own, but for those inside its loops and branches."""
        return steps.in_order([*steps_of(*self.effects), *self.results], set(self.captured))

    @functools.cached_property
    def late(self) -> frozenset[Late]:
        """The late sizes that it needs from outside."""
        used = frozenset().union(*map(late_of, self.effects), *(step.late for step in self.results))
        return used - {effect.size for effect in self.effects if isinstance(effect, Binding)}


@dataclass(frozen=True, eq=False, repr=False)
class Loop(Barrier):
    """Makes up to ``turns`` turns, as long as the carried bool at ``flag`` is true. Either may be None.

    The body's results are the parameters of the next turn, and in the end the loop's results.
    """

    turns: Size | None
    turn: Turn
    flag: int | None
    parameters: tuple[Step, ...]
    body: Block

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "late", self.late | self.body.late - {self.turn})

    @property
    def sizes(self) -> Shape:
        return () if self.turns is None else (self.turns,)

    @property
    def initial(self) -> tuple[Step, ...]:
        return self.operands[: len(self.parameters)]


@dataclass(frozen=True, eq=False, repr=False)
class Branch(Barrier):
    """Its results are those of the one block that runs."""

    then: Block
    otherwise: Block

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "late", self.late | self.then.late | self.otherwise.late)

    @property
    def condition(self) -> Step:
        return self.source


def loop(
    turns: Size | None, turn: Turn, flag: int | None, parameters: Sequence[Step], initial: Sequence[Step], body: Block
) -> Loop:
    return Loop((*initial, *body.captured), BOOL, (), turns, turn, flag, tuple(parameters), body)


def branch(condition: Step, then: Block, otherwise: Block) -> Branch:
    return Branch((condition, *dict.fromkeys(then.captured + otherwise.captured)), BOOL, (), then, otherwise)


def blocks_of(step: Step) -> tuple[Block, ...]:
    if isinstance(step, Branch):
        return step.then, step.otherwise
    return (step.body,) if isinstance(step, Loop) else ()


def with_nested(outer: Iterable[Step]) -> list[Step]:
    """These steps, and those inside their blocks at any depth."""
    found = list(outer)
    for step in found:
        for block in blocks_of(step):
            found += block.steps
    return found
