"""A body's error crosses ONNX Runtime as text. This module writes that text, and is the only one that reads it."""

import re
import traceback

from ort_lite._base.errors import InvalidNode, LoadError, describe_exception, message_of, places_of
from ort_lite._base.signals import is_interruption as is_interruption

_FROM_A_NODE = re.compile(r"node '.*?' \(.*?::.*?\): (\w+)", re.DOTALL)  # the bridge names a node as node_label does
_NUMPY_ON_READ_ONLY = re.compile("read-only|WRITEABLE")  # numpy has no type for this error
_MOST_CALLERS = 12

_interruptions: dict[str, BaseException] = {}  # the last one, by its text, until its run returns


def node_label(name: str, title: str) -> str:
    return f"node '{name}' ({title})"


def describe(error: BaseException) -> str:
    """Only text leaves a body: the exception itself may hold views of memory that is about to be freed."""
    summary = describe_exception(error)
    if _NUMPY_ON_READ_ONLY.search(message_of(error)):
        summary += "; inputs are read-only, so write to a .copy(), or pass copy_inputs=True to onnx_op"
    lines = [summary, *_callers(error)]
    if cause := error.__cause__:
        lines += [f"caused by {describe_exception(cause)}", *_callers(cause)]
    # A frame that names its own exception is a cycle, which would keep the inputs alive.
    traceback.clear_frames(error.__traceback__)
    if is_interruption(error) and not isinstance(error, KeyboardInterrupt):
        _interruptions.clear()
        _interruptions[summary] = error.with_traceback(None)
    return "\n  ".join(lines)


def _callers(error: BaseException) -> list[str]:
    lines = [f"called from {place}" for place in places_of(error)[1:]]
    if len(lines) > _MOST_CALLERS:
        half = _MOST_CALLERS // 2
        lines[half:-half] = [f"... {len(lines) - _MOST_CALLERS} more"]
    return lines


def reraise_interrupt(error: Exception) -> None:
    for text, interruption in list(_interruptions.items()):
        if text in str(error):
            _interruptions.clear()
            raise interruption from None
    if (found := _FROM_A_NODE.search(str(error))) and found[1] == "KeyboardInterrupt":
        raise KeyboardInterrupt from None


def reraise_if_stopped(error: Exception) -> None:
    """For code that goes on after any other error: raises what Ctrl-C or a signal's handler raised."""
    reraise_interrupt(error)
    if is_interruption(error):
        raise error


def is_from_a_node(error: Exception) -> bool:
    """Whether a node's own fault is the cause. Only for one that has crossed the runtime does the text count."""
    return isinstance(error, InvalidNode) if isinstance(error, LoadError) else bool(_FROM_A_NODE.search(str(error)))
