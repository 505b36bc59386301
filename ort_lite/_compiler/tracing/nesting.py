"""Assumptions inside loops and branches, and about late sizes.

A guard at the start of a program cannot fail for a block that may never run, and cannot know a late size. Such a claim
is therefore tested where it stands, and is known from there to the end of its block. A program that may speculate
does better where a claim about the inputs alone implies it. In ``for t in range(n): y[t]`` that is ``len(y) >= n``.
"""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NoReturn

from ort_lite._base.errors import filled_in
from ort_lite._compiler.program import constant_folding, steps
from ort_lite._compiler.program.blocks import Binding, Check, Effect, Guard
from ort_lite._compiler.program.expressions import (
    Computed,
    Size,
    Turn,
    atoms_of,
    late_in,
    linear_in,
    nested_atoms,
)
from ort_lite._compiler.program.sizes import Quotient, is_nonnegative, usual_value
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.tracing.assumptions import Assumptions, refuse
from ort_lite._compiler.tracing.claims import Claim

LARGEST_COMPUTED = 2**48
_SIZE_AS_NUMBER = (
    "a use of a loop's index, or of a size from the data, as a Python number",
    "use it with numpy's functions, as an index or as a size",
)


@dataclass(eq=False)
class Level:
    """The body itself, or a block that is being traced."""

    effects: list[Effect] = field(default_factory=list)
    facts: list[Size] = field(default_factory=list)  # each is 0 or more
    made: set[Step] = field(default_factory=set)  # its arrays and barriers
    sizes: dict[Step, Size] = field(default_factory=dict)  # those that it has computed


@dataclass(frozen=True)
class Checkpoint:
    level: Level
    name_count: int
    guard_count: int


class Nesting(Assumptions):
    def begin(self, outermost: FrameType) -> None:
        super().begin(outermost)
        self.levels = [Level(self.checks)]
        self._name_count = 0
        self._truths.clear()

    @property
    def is_nested(self) -> bool:
        return len(self.levels) > 1

    def name(self, stem: str) -> str:
        self._name_count += 1
        return f"{stem}{self._name_count}"

    def checkpoint(self) -> Checkpoint:
        level = Level(**{name: copy.copy(value) for name, value in vars(self.levels[-1]).items()})
        return Checkpoint(level, self._name_count, len(self.guards))

    @contextlib.contextmanager
    def rewound(self, start: Checkpoint) -> Iterator[None]:
        """The same code then makes the very same steps again. Its effects are thrown away."""
        level, name_count = self.levels[-1], self._name_count
        self.leave()
        self.enter(start.level)
        self._name_count = start.name_count
        try:
            yield
        finally:
            self.leave()
            self.enter(level)
            self._name_count = name_count

    def enter(self, level: Level) -> None:
        self.levels.append(level)
        self._truths.clear()

    def leave(self) -> None:
        self.levels.pop()
        self._truths.clear()

    def is_made(self, step: Step) -> bool:
        return any(step in level.made for level in self.levels)

    def note(self, step: Step, is_effect: bool = False) -> None:
        """The body has computed this step here."""
        if not isinstance(step, steps.Constant) and not self.is_made(step):
            self.levels[-1].made.add(step)
            if is_effect or isinstance(step, steps.Update):
                self.levels[-1].effects.append(step)

    def computed(self, step: Step, most: Size | None = None, is_signed: bool = False) -> Size:
        """An int64 of rank 0 as a size. The caller has made sure that it is no larger than ``most``, nor negative."""
        if isinstance(step, steps.SizeValue):
            return step.size
        if step.is_known:
            return int(constant_folding.array_of(step))
        for level in self.levels:
            if step in level.sizes:
                return level.sizes[step]
        size = Computed(self.name("size"), (LARGEST_COMPUTED if most is None else most) + 1, is_signed)
        self.levels[-1].effects.append(Binding(size, step))
        self.levels[-1].sizes[step] = size.size
        return size.size

    def _proved(self, margin: Size) -> bool | None:
        if (truth := super()._proved(margin)) is not None:
            return truth
        facts = (self.simplified(fact) for level in self.levels for fact in level.facts)
        for fact in (fact for fact in facts if atoms_of(fact) <= atoms_of(margin)):
            for truth, tried in ((True, margin), (False, -1 - margin)):
                if is_nonnegative(tried - fact):
                    return truth
        return None

    def _is_late(self, claim: Claim) -> bool:
        return bool(late_in(claim.margin))

    def decides(self, claim: Claim) -> bool:
        if self._is_late(claim) and self.known(claim) is None:
            refuse(*_SIZE_AS_NUMBER)
        return super().decides(claim)

    def forced(self, size: Size) -> int:
        if late_in(size):
            refuse(*_SIZE_AS_NUMBER)
        return super().forced(size)

    def assumes(self, claim: Claim, usually: bool = True) -> bool:
        if not self._is_late(claim):
            return super().assumes(claim, usually)
        truth = self.known(claim)
        return self._assumes_in_every_turn(claim, 0) if truth is None else truth

    def _likely(self, claim: Claim) -> bool | None:
        if not self._is_late(claim):
            return super()._likely(claim)
        if (truth := self.known(claim)) is not None:
            return truth
        if self._assumes_in_every_turn(claim, 0):
            return True
        return False if self._assumes_in_every_turn(~claim, 1) else None

    def _assumes_in_every_turn(self, claim: Claim, least_usual: int) -> bool:
        worst = _in_the_worst_turn(self.simplified(claim.margin))
        if worst is None or any(isinstance(atom, Quotient) for atom in nested_atoms(worst)):
            return False  # that would be a claim about a remainder, which is seldom true
        if (truth := self.known(Claim(worst))) is not None:
            return truth
        holds = usual_value(worst) >= least_usual if self.actual is None else self.number(worst) >= 0
        return holds and super().assumes(Claim(worst))

    def require(
        self, claim: Claim, error: type[Exception], message: str, *details: Any, bounds_an_index: bool = False
    ) -> None:
        if not self.is_nested and not late_in(claim.margin, *_sizes_in(details)):
            super().require(claim, error, message, *details, bounds_an_index=bounds_an_index)
        elif not self.assumes(claim):
            if self.known(claim) is False:
                self.fail(error, message, *details)
            guard = Guard(self.simplified(claim.margin), self._worded(error, message), details, error, bounds_an_index)
            self.levels[-1].effects.append(guard)
            self.levels[-1].facts.append(claim.margin)
            self._truths.clear()

    def _add_check(self, check: Check) -> None:
        if not any(check in level.effects for level in self.levels):
            self.levels[-1].effects.append(check)

    def fail(self, error: type[Exception], message: str, *details: Any) -> NoReturn:
        if not self.is_nested and late_in(*_sizes_in(details)):  # the program fails before it has those sizes
            message, details = filled_in(message, [self._shown(detail) for detail in details]), ()
        super().fail(error, message, *details)

    def _shown(self, detail: Any) -> Any:
        return detail if not isinstance(detail, tuple | str) and late_in(detail) else super()._shown(detail)


def _sizes_in(details: Iterable[Any]) -> list[Any]:
    return [size for detail in details for size in (detail if isinstance(detail, tuple) else [detail])]


def _in_the_worst_turn(margin: Size) -> Size | None:
    """Its least value over all turns, if that depends on the inputs' sizes alone."""
    while late := late_in(margin):
        turn = max(late, key=lambda atom: atom.order)
        line = linear_in(margin, turn)
        if not isinstance(turn, Turn) or not line or turn in late_in(*line):
            return None
        factor, margin = line
        if not is_nonnegative(factor):
            if not is_nonnegative(-factor):
                return None
            margin += factor * (turn.extent - 1)
    return margin
