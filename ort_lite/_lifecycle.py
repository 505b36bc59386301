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


def stop_other_threads() -> None:
    if threading.current_thread() is not threading.main_thread():
        raise SystemExit


def _others_are_in_a_session() -> bool:
    """Reading the stacks here spares every run the cost of counting itself."""
    stacks = (
        traceback.walk_stack(top) for thread, top in sys._current_frames().items() if thread != threading.get_ident()
    )
    return any(frame.f_globals.get("__name__") == "ort_lite._session" for stack in stacks for frame, _ in stack)


@atexit.register
def _drain() -> None:
    global exiting
    exiting = True
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while _others_are_in_a_session() and time.monotonic() < deadline:
        time.sleep(0.002)


@functools.cache
def background_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="ort-lite")


os.register_at_fork(after_in_child=background_pool.cache_clear)
