"""Lets the interpreter exit while daemon threads are inside the runtime.

Python ends such a thread when it next asks for the GIL, by unwinding through the runtime's C++
frames, which aborts the process. So no new call begins, those in flight get time to finish, and any
that do not then fail at their next custom node.
"""

import atexit
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any, TypeVar

from ort_lite import _bridge

Function = TypeVar("Function", bound=Callable[..., Any])

_SECONDS_TO_FINISH, _SECONDS_TO_FAIL = 5.0, 2.0

_entrances: set[CodeType] = set()


class Gate:
    """Every call into one host's sessions passes it, until the interpreter exits.

    Args:
        fail_runs: Makes that host's runs fail at their next custom node.
        refusal: The error for the main thread once it is closed. Without one, that thread may still pass.
    """

    def __init__(self, fail_runs: Callable[[], None], refusal: str = "") -> None:
        self.is_closed = False
        self.fail_runs, self._refusal = fail_runs, refusal
        _gates.append(self)

    def refuse_if_closed(self) -> None:
        if self.is_closed and threading.current_thread() is not threading.main_thread():
            raise SystemExit
        if self.is_closed and self._refusal:
            raise RuntimeError(self._refusal)


_gates: list[Gate] = []
last_gate = Gate(_bridge.fail_runs)  # closes after every exit handler has run, and all other gates with it


def entrance(function: Function) -> Function:
    """Mark a function that enters the runtime. It must hold its gate in a local variable, and check it first."""
    _entrances.add(function.__code__)
    return function


def _has_passed(frame: FrameType, gates: Sequence[Gate]) -> bool:
    if frame.f_code not in _entrances:
        return False
    return any(value is gate for value in list(frame.f_locals.values()) for gate in gates)


def _has_calls_in_flight(gates: Sequence[Gate]) -> bool:
    """Reading the stacks here spares every run the cost of counting itself."""
    tops = [top for thread, top in sys._current_frames().items() if thread != threading.get_ident()]
    return any(_has_passed(frame, gates) for top in tops for frame, _ in traceback.walk_stack(top))


def _calls_end_within(seconds: float, gates: Sequence[Gate]) -> bool:
    deadline = time.monotonic() + seconds
    while (is_busy := _has_calls_in_flight(gates)) and time.monotonic() < deadline:
        time.sleep(0.002)
    return not is_busy


def close(*gates: Gate) -> None:
    for gate in gates:
        gate.is_closed = True
    if not _calls_end_within(_SECONDS_TO_FINISH, gates):
        for gate in gates:
            gate.fail_runs()
        _calls_end_within(_SECONDS_TO_FAIL, gates)


class _CloseLast:
    """``atexit`` drops its handlers after the last has run, so all of them can still run sessions."""

    is_due = False

    def make_due(self) -> None:
        self.is_due = True

    def __del__(self) -> None:
        if self.is_due:  # multiprocessing also clears the handlers, in a child that has only just begun
            close(*_gates)


atexit.register(_CloseLast().make_due)
