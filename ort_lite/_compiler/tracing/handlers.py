"""A body's own handling of errors: ``except``, a ``with`` that swallows them, ``np.errstate`` and ``warnings``.

A kernel finds some errors only when it runs, long after the body's ``try`` has ended. To learn whether the body
would catch such an error, one pass raises it on the spot, and is then thrown away. If it is caught, a rule about
sizes becomes a branch, as an ``if`` is, and a rule about the data is refused.
"""

import contextlib
import copy
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from ort_lite._compiler import bytecode
from ort_lite._compiler.program import constant_folding, steps
from ort_lite._compiler.program.expressions import Size
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.reachability import is_compilers, is_installed
from ort_lite._compiler.refusals import SizeNeeded
from ort_lite._compiler.tracing.assumptions import assumptions, refuse
from ort_lite._compiler.tracing.claims import Claim
from ort_lite._compiler.tracing.limits import StepCount
from ort_lite._compiler.tracing.nesting import Nesting
from ort_lite._compiler.tracing.staging import Lessons, Staging

SETTING_WARNINGS = frozenset({"catch_warnings", "simplefilter", "filterwarnings"})
_TEST_FIRST = "a kernel cannot go back to a handler, so test the data with an if, np.where, np.isfinite or np.clip"


@dataclass(frozen=True)
class _Trial:
    handlers: tuple[Any, ...]
    error: Exception
    state: dict[str, Any]  # of the assumptions, when the error was raised


class Tracing(Nesting):
    """Assumptions that respect the handlers around the line that is running."""

    def __init__(self, actual: Mapping[str, int] | None, speculates: bool, choices: Sequence[bool] = ()) -> None:
        self._is_caught_by: dict[tuple[Any, ...], bool] = {}
        self.rebinds_methods = False
        self.lessons = Lessons()
        super().__init__(actual, speculates, choices)

    def rebind_methods(self) -> None:
        """Ask for another pass, in which methods too get stand-ins for numpy and for their tables."""
        self.has_learnt |= not self.rebinds_methods
        self.rebinds_methods = True

    def rewrite_methods(self) -> None:
        """The same, if the running line needs a real number or bool, and stands in a method that was not rewritten."""
        if self.rebinds_methods or self.only_elementwise or self.lessons.prefers_python:
            return
        frame = next((frame for frame in self.frames_of_body() if not is_installed(frame.f_globals)), None)
        if frame and type(frame.f_globals) is dict and bytecode.has_jumps(frame.f_code):
            self.rebinds_methods = self.lessons.has_chosen = True
            self.start_again()

    def start_again(self) -> NoReturn:
        """End this pass, which has taught a lesson."""
        self.has_learnt = True
        refuse("a pass that must be repeated")

    def begin(self, outermost: FrameType) -> None:
        super().begin(outermost)
        self.step_count = StepCount(self.note)
        self.staging = Staging()
        self.warning_hooks: Any = None  # as they were at the start, if the body may change them
        self._trial: _Trial | None = None
        self._need: SizeNeeded | None = None

    def end(self, error: BaseException | None) -> bool:
        """Whether the pass counts. It also raises a refusal that the body has caught."""
        if error is not None and not isinstance(error, Exception | SizeNeeded):
            return True
        if trial := self._trial:
            vars(self).update(trial.state, has_learnt=True)
            self._is_caught_by[trial.handlers] = error is not trial.error
        if self.refusal or self._need:
            raise self.refusal or self._need from None  # type: ignore[misc]
        return trial is None

    def require(
        self, claim: Claim, error: type[Exception], message: str, *details: Any, bounds_an_index: bool = False
    ) -> None:
        if self.known(claim) is None and self._is_caught(error, message):
            if self._is_late(claim):
                self.refuse_if_caught(error)
            self.decides(claim)
        super().require(claim, error, message, *details, bounds_an_index=bounds_an_index)

    def check(self, holds: Step, error: type[Exception], message: str, *details: Any) -> None:
        if holds.is_known and constant_folding.array_of(holds):
            return
        if not self._is_caught(error, message):
            super().check(holds, error, message, *details)
        elif steps.reads_data(holds) or self.is_nested:
            refuse(f"catching an error that depends on the data ({error.__name__})", _TEST_FIRST)
        elif not constant_folding.array_of(holds, self.forced):
            raise error(message)

    @property
    def is_trying_handlers(self) -> bool:
        return self._trial is not None

    def refuse_if_caught(self, error: type[Exception]) -> None:
        """For an error that a loop or a branch on the data raises."""
        if self._is_caught(error, ""):
            refuse(f"catching an error that depends on the data ({error.__name__})", _TEST_FIRST)

    def decides(self, claim: Claim) -> bool:
        with self._noting_need():
            return super().decides(claim)

    def forced(self, size: Size) -> int:
        if not isinstance(self.simplified(size), int):
            self.rewrite_methods()
        with self._noting_need():
            return super().forced(size)

    @contextlib.contextmanager
    def _noting_need(self) -> Iterator[None]:
        """A bare ``except`` catches even this."""
        try:
            yield
        except SizeNeeded as need:
            self._need = need if self._handlers() else self._need
            raise

    def _is_caught(self, error: type[Exception], message: str) -> bool:
        """Raises the error instead, the first time that these handlers might see one of its type."""
        if self._trial or not (around := self._handlers()):
            return False
        handlers = (error, *around)
        if handlers not in self._is_caught_by:
            state = {name: _saved(value) for name, value in vars(self).items()}
            self._trial = _Trial(handlers, error.__new__(error, message), state)
            raise self._trial.error
        return self._is_caught_by[handlers]

    def _handlers(self) -> list[Any]:
        frames = (frame for frame in self.frames_of_body() if frame.f_code.co_exceptiontable)
        found = ((frame.f_code, bytecode.handler_at(frame.f_code, frame.f_lasti)) for frame in frames)
        return [(code, handler) for code, handler in found if handler is not None]

    def needs_real_bool(self, comparing: FrameType) -> bool:
        if is_compilers(comparing.f_globals.get("__name__")):
            return False
        return any(bytecode.tests_for_bool(frame.f_code) for frame in self.frames_of_body())

    def frames_of_body(self) -> Iterator[FrameType]:
        frame: FrameType | None = sys._getframe()
        while frame and frame is not self._outermost:
            if not is_compilers(frame.f_globals.get("__name__")):
                yield frame
            frame = frame.f_back


def _saved(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, list | dict | set) else value


def tracing() -> Tracing:
    current = assumptions()
    assert isinstance(current, Tracing)
    return current


@contextlib.contextmanager
def watching_warnings() -> Iterator[None]:
    """For a body that sets filters of its own. Any that is not to ignore is then the body's."""
    with warnings.catch_warnings(action="ignore"):
        tracing().warning_hooks = _warning_hooks()
        yield


def _warning_hooks() -> Any:
    return warnings.showwarning, vars(warnings).get("_showwarnmsg_impl")  # catch_warnings(record=True) sets the second


def refuse_if_trapping() -> None:
    """A kernel does not notice a division by zero, an overflow or an invalid value."""
    for kind, action in np.geterr().items():
        if action in ("raise", "call", "log"):
            refuse(f"arithmetic under np.errstate({kind}={action!r})", _TEST_FIRST)
    if (hooks := tracing().warning_hooks) is None:
        return
    filters = (found for found in warnings.filters if issubclass(RuntimeWarning, found[2]))
    actions = (action for action, pattern, *_ in filters if action != "ignore" or pattern is None)
    if next(actions, "default") == "error" or hooks != _warning_hooks():
        refuse("arithmetic whose warnings are raised or recorded", _TEST_FIRST)
