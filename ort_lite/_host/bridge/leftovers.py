"""Frees inputs that outlive their run through no fault of the body's, before the bridge refuses the run."""

import contextlib
import gc
import sys
import time
import traceback
from types import FrameType
from typing import Any

from ort_lite._host.numpy_node import NumpyNode


def let_go(attempt: int) -> None:
    """Called again while something still refers to an input. The cheapest remedies come first."""
    if attempt < 3:  # a cycle of garbage
        gc.collect(attempt)
    elif attempt == 3:  # a debugger, or a logged exception
        _drop_finished_variables()
    else:  # a sampling thread, for a moment
        time.sleep(0.02)


def _drop_finished_variables() -> None:
    debugger = getattr(sys.modules.get("pdb"), "Pdb", ())
    for found in gc.get_objects():
        if type(found) is FrameType and _is_under_a_node(found):
            _clear_if_finished(found)
        elif issubclass(type(found), debugger):
            _forget_last_stop(found)
    gc.collect()


def _is_under_a_node(frame: FrameType) -> bool:
    return any(caller.f_code is NumpyNode.__call__.__code__ for caller, _ in traceback.walk_stack(frame))


def _clear_if_finished(frame: FrameType) -> None:
    with contextlib.suppress(RuntimeError):  # it is still running
        frame.clear()
        if isinstance(frame.f_locals, dict):  # before Python 3.13, a copy that clear() leaves
            frame.f_locals.clear()


def _forget_last_stop(debugger: Any) -> None:
    """After ``continue``, pdb still holds the variables of the frame where it stopped."""
    state = vars(debugger)
    if state.get("curframe") is None and "curframe_locals" in state:
        state["curframe_locals"] = {}
