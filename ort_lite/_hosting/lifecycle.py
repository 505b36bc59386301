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
from types import FrameType

from ort_lite import _bridge

_SECONDS_TO_FINISH, _SECONDS_TO_FAIL = 5.0, 2.0

closed_hosts: set[str] = set()
hosted_bodies_fail = False


def refuse_if_closed(host: str) -> None:
    if host not in closed_hosts and "bridge" not in closed_hosts:
        return
    if threading.current_thread() is not threading.main_thread():
        raise SystemExit
    if host == "extensions":
        raise RuntimeError("the interpreter is exiting, and onnxruntime-extensions can no longer call Python")


def _is_in_closed_session(frame: FrameType) -> bool:
    if frame.f_globals.get("__name__") != "ort_lite._hosting.session":
        return False
    return "bridge" in closed_hosts or getattr(frame.f_locals.get("self"), "_host", None) in closed_hosts


def _has_calls_in_flight() -> bool:
    """Reading the stacks here spares every run the cost of counting itself."""
    tops = [top for thread, top in sys._current_frames().items() if thread != threading.get_ident()]
    return any(_is_in_closed_session(frame) for top in tops for frame, _ in traceback.walk_stack(top))


def _calls_end_within(seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while (is_busy := _has_calls_in_flight()) and time.monotonic() < deadline:
        time.sleep(0.002)
    return not is_busy


def close_extensions() -> None:
    global hosted_bodies_fail
    closed_hosts.add("extensions")
    if not _calls_end_within(_SECONDS_TO_FINISH):
        hosted_bodies_fail = True
        _calls_end_within(_SECONDS_TO_FAIL)


class _CloseLast:
    """``atexit`` drops its handlers after the last has run, so all of them can still run sessions."""

    is_due = False

    def make_due(self) -> None:
        self.is_due = True

    def __del__(self) -> None:
        if not self.is_due:  # multiprocessing clears the handlers in a child that has only just begun
            return
        closed_hosts.add("bridge")
        if not _calls_end_within(_SECONDS_TO_FINISH):
            _bridge.fail_runs()
            _calls_end_within(_SECONDS_TO_FAIL)


atexit.register(_CloseLast().make_due)
