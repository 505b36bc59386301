"""Mutation and views. Steps never change, so writing to an array replaces the step that its storage holds."""

from collections.abc import Callable
from dataclasses import dataclass

from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.tracing.assumptions import NO_STATE, assumptions, refuse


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
        self._step, self.is_writable = step, is_writable
        self.family = family or []
        self.family.append(self)
        self._doubtful_write: str | None = None
        self._call = assumptions().call

    def read(self, views: tuple[View, ...]) -> Step:
        if self._doubtful_write is not None:
            refuse(f"a write{self._doubtful_write} to what may be a view or a copy", "write to a .copy()")
        if self._call is not assumptions().call and not self._step.is_known:
            refuse("an array that the body kept from an earlier call", NO_STATE)
        step = self._step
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
        self._step, self._doubtful_write = new, None
        for relative in self.family:
            if relative is not self and relative.is_writable:
                relative._doubtful_write = assumptions().place()
