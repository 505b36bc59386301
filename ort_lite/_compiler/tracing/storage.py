"""Mutation and views. Steps never change, so writing to an array replaces the step that its storage holds."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ort_lite._compiler.program import constant_folding, steps
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.tracing.assumptions import NO_STATE, assumptions, refuse
from ort_lite._compiler.tracing.handlers import tracing


@dataclass(frozen=True)
class View:
    """``write`` takes the whole and a new part, and gives the new whole. A view without it is read-only."""

    read: Callable[[Step], Step]
    write: Callable[[Step, Step], Step] | None
    may_reorder: bool = True  # whether the axes' strides may no longer fall from first to last


class Storage:
    """The memory that an array shares with its views.

    Whether ``reshape`` and its like make a view or a copy depends on numpy's strides. Where that is not known,
    the result gets a storage of the same ``family``. Writing to one member leaves the others in doubt.
    """

    def __init__(self, step: Step, is_writable: bool = True, family: list["Storage"] | None = None) -> None:
        self.held, self.is_writable = step, is_writable
        self.family = family or []
        self.family.append(self)
        self._doubtful_write: str | None = None
        self._call = assumptions().call
        self.mirrored: Any = None  # a real array that code in a method may also read and write
        self.lent: list[weakref.ref[Any]] = []  # real copies that such code got, where numpy would give no copy
        tracing().step_count.add(self)

    def join(self, other: "Storage") -> None:
        """From now on the two may share memory."""
        family = list(dict.fromkeys([*self.family, *other.family]))
        for member in family:
            member.family = family

    def read(self, views: tuple[View, ...]) -> Step:
        if self._doubtful_write is not None:
            refuse(f"a write{self._doubtful_write} to what may be a view or a copy", "write to a .copy()")
        if self._call is not assumptions().call and not self.held.is_known:
            refuse("an array that the body kept from an earlier call", NO_STATE)
        if self.mirrored is not None:
            self.held = steps.constant(self.mirrored)
        step = self.held
        for view in views:
            step = view.read(step)
        return step

    def write(self, views: tuple[View, ...], new: Step) -> None:
        for depth in reversed(range(len(views))):
            write = views[depth].write
            if write is None:
                raise ValueError("assignment destination is read-only")
            new = write(self.read(views[:depth]), new)
        if not self.is_writable:
            raise ValueError("assignment destination is read-only")
        self._update_real_arrays(new)
        self.held, self._doubtful_write = new, None
        tracing().step_count.add(self)
        for relative in self.family:
            if relative is not self and relative.is_writable:
                relative._doubtful_write = assumptions().place()

    def _update_real_arrays(self, new: Step) -> None:
        is_lent = any(copy() is not None for member in self.family for copy in member.lent)
        if is_lent or (self.mirrored is not None and not new.is_known):
            refuse("a write to an array that a method or another library also holds", "write to a .copy()")
        if self.mirrored is not None:
            self.mirrored[...] = constant_folding.array_of(new)
