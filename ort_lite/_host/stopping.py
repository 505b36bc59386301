"""Tells a long compiled loop that its run is to stop.

The runtime does not show a kernel its ``RunOptions``. They are read from the stack, so that no other run pays for it.
"""

import sys
from types import FrameType

import onnxruntime


def raise_if_terminated() -> None:
    """The bridge calls it, so the frame below is the one that entered the runtime.

    In the parallel mode of execution there is none. The run is then one of those that other threads wait for.
    """
    if caller := sys._getframe().f_back:
        runs = [caller]
    else:
        runs = [frame for frame in sys._current_frames().values() if "run_options" in _names(frame)]
    if runs and all(map(_is_terminated, runs)):
        raise RuntimeError("Exiting due to terminate flag being set to true.")  # the runtime's own words


def _names(frame: FrameType) -> tuple[str, ...]:
    return frame.f_code.co_varnames + frame.f_code.co_freevars


def _is_terminated(frame: FrameType) -> bool:
    return any(isinstance(x, onnxruntime.RunOptions) and x.terminate for x in list(frame.f_locals.values()))
