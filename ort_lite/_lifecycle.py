"""Lets the interpreter exit while daemon threads are inside the runtime.

Python ends such a thread when it next asks for the GIL, by unwinding through the runtime's C++
frames, which aborts the process. So calls in flight get time to finish, and no new ones begin.
"""

import atexit
import functools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

_PATIENCE_SECONDS = 5.0

in_flight: list[None] = []  # a counter whose append and pop are atomic and cheap
exiting = False


def stop_other_threads() -> None:
    if threading.current_thread() is not threading.main_thread():
        raise SystemExit


@atexit.register
def _drain() -> None:
    global exiting
    exiting = True
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while in_flight and time.monotonic() < deadline:
        time.sleep(0.002)


@functools.cache
def background_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="ort-lite")


def _forget_other_threads() -> None:
    global in_flight
    in_flight = []
    background_pool.cache_clear()


os.register_at_fork(after_in_child=_forget_other_threads)
