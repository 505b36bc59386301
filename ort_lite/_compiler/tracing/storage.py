"""Mutation and views. Steps never change, so writing to an array replaces the step that its storage holds.

    y = x.copy()        the storage holds x
    tail = y[1:]        the same storage, and a view that reads a slice of it
    tail += 1           the storage holds concatenate(x[:1], x[1:] + 1)

A ``Journal`` undoes a block's writes, so that the other side of a branch starts from the same state.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from ort_lite._compiler.program import constant_folding, steps
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.tracing import pairs
from ort_lite._compiler.tracing.assumptions import NO_STATE, assumptions, refuse
from ort_lite._compiler.tracing.handlers import tracing

_COPY = "write to a .copy()"


@dataclass(frozen=True)
class View:
    """``write`` takes the whole and a new part, and gives the new whole. A view without it is read-only."""

    read: Callable[[Step], Step]
    write: Callable[[Step, Step], Step] | None
    may_reorder: bool = True  # whether the axes' strides may no longer fall from first to last


class State(NamedTuple):
    held: Step
    doubt: tuple[str, str] | None  # the refusal that a read gets
    aliases: frozenset["Storage"]


class Storage:
    """The memory that an array shares with its views.

    Whether ``reshape`` and its like make a view or a copy depends on numpy's strides. Where that is not known,
    the result gets a storage of the same ``family``. Likewise what a loop or a branch hands on has ``aliases``:
    the arrays that it may be. Writing to one of these leaves the others in doubt.
    """

    def __init__(self, step: Step, is_writable: bool = True, family: list["Storage"] | None = None) -> None:
        self.held, self.is_writable = step, is_writable
        self.family = family or []
        self.may_be_read_only: bool = any(member.may_be_read_only for member in self.family[:1])
        self.family.append(self)
        self.aliases: frozenset[Storage] = frozenset()
        self.doubt: tuple[str, str] | None = None
        known = tracing()
        self._call, self._staging = known.call, known.staging
        known.staging.clock += 1
        self.birth, self.last_read = known.staging.clock, 0
        self.mirrored: Any = None  # a real array that code in a method may also read and write
        self.lent: list[weakref.ref[Any]] = []  # real copies that such code got, where numpy would give no copy
        known.step_count.add(self)

    @property
    def state(self) -> State:
        return State(self.held, self.doubt, self.aliases)

    def join(self, other: "Storage") -> None:
        """From now on the two may share memory."""
        family = list(dict.fromkeys([*self.family, *other.family]))
        for member in family:
            member.family = family

    def alias(self, other: "Storage") -> None:
        for one, relative in ((self, other), (other, self)):
            one._note_change()
            one.aliases |= {relative}

    def relatives(self) -> set["Storage"]:
        """All with which it may share memory, and itself."""
        return {*self.family, *(x for member in self.family for alias in member.aliases for x in alias.family)}

    def read(self, views: tuple[View, ...]) -> Step:
        if self.doubt is not None:
            refuse(*self.doubt)
        known = tracing()
        if self._call is not known.call and not self.held.is_known:
            refuse("an array that the body kept from an earlier call", NO_STATE)
        if self.mirrored is not None:
            self.held = steps.constant(self.mirrored)
        self.last_read = known.staging.clock
        return _through(views, self.held)

    def write(self, views: tuple[View, ...], new: Step) -> None:
        if not self.is_writable or not all(view.write for view in views):
            raise ValueError("assignment destination is read-only")
        if self.may_be_read_only:
            refuse("a write to an array that may be an input or a constant, or an item of a list that grows,", _COPY)
        new = self._with_part(views, new) if views else new
        self._update_real_arrays(new)
        self.become(new, None)
        for relative in self.relatives() - {self}:
            if relative.is_writable:
                what = "a view or a copy" if relative in self.family else "another array too, after a loop or a branch,"
                relative.become(relative.held, (f"a write{assumptions().place()} to what may be {what}", _COPY))

    def _with_part(self, views: tuple[View, ...], new: Step) -> Step:
        """Straight code gets a formula, which fuses. In a loop that would rebuild the whole array in each turn."""
        whole = self.read(())
        if tracing().is_nested or self.read(views).late - whole.late:
            places = _through(views, steps.places_of(whole))
            if places.count != whole.count:
                return updated(whole, places, new)
        for depth in reversed(range(len(views))):
            new = views[depth].write(self.read(views[:depth]), new)  # type: ignore[misc]
        return new

    def become(self, held: Step, doubt: tuple[str, str] | None) -> None:
        self._note_change()
        is_new, self.held, self.doubt = held is not self.held, held, doubt
        if is_new:
            tracing().step_count.add(self)

    def _note_change(self) -> None:
        if (journals := tracing().staging.journals) and journals[-1].is_outer(self):
            journals[-1].before.setdefault(self, self.state)

    def _update_real_arrays(self, new: Step) -> None:
        is_lent = any(copy() is not None for member in self.family for copy in member.lent)
        if is_lent or (self.mirrored is not None and (not new.is_known or tracing().is_nested)):
            refuse("a write to an array that a method or another library also holds", _COPY)
        if self.mirrored is not None:
            self.mirrored[...] = constant_folding.array_of(new)


def updated(whole: Step, places: Step, part: Step) -> Step:
    if not pairs.is_complex(whole):
        return steps.update(whole, places, part)
    halves = zip(pairs.parts(whole), pairs.parts(part), strict=True)
    return pairs.pair(*(Storage(steps.update(half, places, values)).held for half, values in halves))


def _through(views: tuple[View, ...], step: Step) -> Step:
    for view in views:
        step = view.read(step)
    return step


class Journal:
    """Notes what a block does to the arrays from outside it, and undoes that at its end."""

    def __enter__(self) -> Self:
        self._staging = tracing().staging
        self._start, self.before = self._staging.clock, dict[Storage, State]()
        self._staging.journals.append(self)
        return self

    def is_outer(self, storage: Storage) -> bool:
        return storage.birth <= self._start or storage._staging is not self._staging

    def changes(self) -> dict[Storage, State]:
        return {x: x.state for x, old in self.before.items() if x.held is not old.held or x.doubt != old.doubt}

    def __exit__(self, *error: object) -> None:
        self._staging.journals.pop()
        for storage, state in self.before.items():
            storage.held, storage.doubt, storage.aliases = state
