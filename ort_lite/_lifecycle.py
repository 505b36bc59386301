"""Lets the interpreter exit while daemon threads are inside the runtime.

Python ends such a thread when it next asks for the GIL, by unwinding through the runtime's C++
frames, which aborts the process. So calls in flight get time to finish, and no new ones begin.
"""

import atexit
import functools
import os
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

_PATIENCE_SECONDS = 5.0

exiting = False


def refuse_if_unsafe(on_extensions: bool) -> None:
    """Once the exit has begun, only the main thread's own exit handlers may run a session."""
    if threading.current_thread() is not threading.main_thread():
        raise SystemExit
    if on_extensions:
        raise RuntimeError("the interpreter is exiting, and onnxruntime-extensions can no longer call Python")


def _others_are_in_a_session() -> bool:
    """Reading the stacks here spares every run the cost of counting itself."""
    stacks = (
        traceback.walk_stack(top) for thread, top in sys._current_frames().items() if thread != threading.get_ident()
    )
    return any(frame.f_globals.get("__name__") == "ort_lite._session" for stack in stacks for frame, _ in stack)


@atexit.register
def _drain() -> None:
    global exiting
    if exiting:
        return
    exiting = True
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while _others_are_in_a_session() and time.monotonic() < deadline:
        time.sleep(0.002)


def drain_before_extensions() -> None:
    """Call after importing that library: its exit handler drops the hook that runs in flight still call."""
    atexit.register(_drain)  # the last one registered runs first


@functools.cache
def background_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="ort-lite")


os.register_at_fork(after_in_child=background_pool.cache_clear)
