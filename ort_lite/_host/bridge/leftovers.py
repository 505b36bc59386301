"""Frees inputs that outlive their run through no fault of the body's, before the bridge refuses the run."""

import contextlib
import gc
import sys
import time
import traceback
from types import FrameType

from ort_lite._host.numpy_node import NumpyNode


def let_go(attempt: int) -> None:
    """Called again while something still refers to an input. The cheapest remedies come first."""
    if attempt < 3:  # a cycle of garbage
        gc.collect(attempt)
    elif attempt == 3:
        _drop_finished_variables()
        gc.collect()
    else:  # a sampling thread, for a moment
        time.sleep(0.02)


def _drop_finished_variables() -> None:
    """A logged exception holds the body's frames, and pdb those variables that it last showed. Only gc lists them."""
    debugger = getattr(sys.modules.get("pdb"), "Pdb", ())
    for found in gc.get_objects():
        if type(found) is FrameType and _is_under_a_node(found):
            with contextlib.suppress(RuntimeError):  # it is still running
                found.clear()
                if isinstance(found.f_locals, dict):  # before Python 3.13, a copy that clear() leaves
                    found.f_locals.clear()
        elif issubclass(type(found), debugger) and vars(found).get("curframe") is None:  # it has continued
            vars(found).pop("curframe_locals", None)


def _is_under_a_node(frame: FrameType) -> bool:
    return any(caller.f_code is NumpyNode.__call__.__code__ for caller, _ in traceback.walk_stack(frame))
