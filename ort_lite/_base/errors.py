"""Turns an exception into the text that travels through ONNX Runtime."""

import contextlib
import re
import signal
import threading
import traceback
from pathlib import Path

import numpy as np

_PLUMBING = (str(Path(__file__).parents[1]), str(Path(np.__file__).parent))
_BUILT_IN_OPERATORS = str(Path(__file__).parents[1] / "ops")
_FROM_A_NODE = re.compile(r"node '.*?' \(.*?::.*?\): (\w+)", re.DOTALL)
_SIGNALS = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGALRM,
    signal.SIGUSR1,
    signal.SIGUSR2,
)

_interruptions: dict[str, BaseException] = {}  # the last one, by its text, until its run returns


class LoadError(RuntimeError):
    """A model cannot be opened. The message names the cause."""


def place_of(error: BaseException) -> str:
    """The innermost line of the operator's own code, as a suffix for a message."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = frame.f_code.co_filename
        if not file.startswith(_PLUMBING) or file.startswith(_BUILT_IN_OPERATORS):
            return f" ({file}:{line} in {frame.f_code.co_name})"
    return ""


def describe_exception(error: BaseException) -> str:
    """Only text leaves a body: the exception itself may hold views of memory that is about to be freed."""
    message = ""
    with contextlib.suppress(Exception):  # __str__ is the body's code too
        message = str(error).replace("\0", "\\0")
    text = type(error).__name__ + (f": {message[:2000]}" if message else "") + place_of(error)
    if "read-only" in message or "WRITEABLE" in message:
        text += "; inputs are read-only, so write to a .copy(), or pass copy_inputs=True to onnx_op"
    # A frame that names its own exception is a cycle, which would keep the inputs alive.
    traceback.clear_frames(error.__traceback__)
    if is_interruption(error) and not isinstance(error, KeyboardInterrupt):
        _interruptions.clear()
        _interruptions[text] = error.with_traceback(None)
    return text


def is_from_a_node(error: Exception) -> bool:
    return bool(_FROM_A_NODE.search(str(error)))


def is_interruption(error: BaseException) -> bool:
    """Whether Ctrl-C or a signal's handler raised it, so that it is no fault of the code that it stopped."""
    if isinstance(error, KeyboardInterrupt):
        return True
    if threading.current_thread() is not threading.main_thread():
        return False
    handlers = {getattr(handler, "__code__", None) for handler in map(signal.getsignal, _SIGNALS)}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def reraise_interrupt(error: Exception) -> None:
    for text, interruption in list(_interruptions.items()):
        if text in str(error):
            _interruptions.clear()
            raise interruption from None
    if (found := _FROM_A_NODE.search(str(error))) and found[1] == "KeyboardInterrupt":
        raise KeyboardInterrupt from None
