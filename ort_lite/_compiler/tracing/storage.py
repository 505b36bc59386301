"""Mutation and views. Steps never change, so writing to an array replaces the step that its storage holds."""

from collections.abc import Callable
from dataclasses import dataclass

from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.tracing.assumptions import refuse


@dataclass(frozen=True)
class View:
    """``write`` takes the whole and a new part, and gives the new whole. A view without it is read-only."""

    read: Callable[[Step], Step]
    write: Callable[[Step, Step], Step] | None


class Storage:
    """The memory that an array shares with its views.

    Whether ``reshape`` and its like make a view or a copy depends on numpy's strides. Where that is not known,
    the result gets a storage of the same ``family``. Writing to one member leaves the others in doubt.
    """

    def __init__(self, step: Step, is_writable: bool = True, family: list["Storage"] | None = None) -> None:
        self._step, self.is_writable = step, is_writable
        self.family = family or []
        self.family.append(self)
        self._is_in_doubt = False

    def read(self, views: tuple[View, ...]) -> Step:
        if self._is_in_doubt:
            refuse("reading an array that a write may or may not have changed", "write to a .copy()")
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
        self._step = new
        for relative in self.family:
            relative._is_in_doubt = relative is not self and relative.is_writable
