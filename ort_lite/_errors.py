"""Turns an exception into the text that travels through ONNX Runtime."""

import contextlib
import re
import traceback
from pathlib import Path

import numpy as np

_PLUMBING = (str(Path(__file__).parent), str(Path(np.__file__).parent))
_BUILT_IN_OPERATORS = str(Path(__file__).parent / "ops")
_FROM_A_NODE = re.compile(r"node '.*?' \(.*?::.*?\): (\w+)", re.DOTALL)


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
    return text


def is_from_a_node(error: Exception) -> bool:
    return bool(_FROM_A_NODE.search(str(error)))


def reraise_interrupt(error: Exception) -> None:
    if (found := _FROM_A_NODE.search(str(error))) and found[1] == "KeyboardInterrupt":
        raise KeyboardInterrupt from None
