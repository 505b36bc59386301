"""Holding signals back from work that cannot be taken up again halfway."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C, and any other signal that Python handles, takes effect when the block ends."""
    is_main = threading.current_thread() is threading.main_thread()  # handlers run on no other
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals() if is_main}
    held = {number: handler for number, handler in handlers.items() if callable(handler)}
    arrived: list[Any] = []
    for number in held:
        signal.signal(number, lambda number, frame: arrived.append(number))
    try:
        yield
    finally:
        for number, handler in held.items():
            signal.signal(number, handler)
        for number in arrived:
            held[number](number, None)
