"""Errors cross ONNX Runtime as text. This module writes that text, and is the only one here that reads it."""

import re
import signal
import threading
import traceback

from ort_lite._base.errors import describe_exception, message_of, places_of

_FROM_A_NODE = re.compile(r"node '.*?' \(.*?::.*?\): (\w+)", re.DOTALL)
_UNREGISTERED = re.compile(r"Fatal error: (\S*):(\S+?)\(-?\d+\) is not a registered function/op")
_EXTERNAL_DATA = re.compile(r"external (data|initializer|tensor)|cannot get file size", re.IGNORECASE)
_FAILED_NODE = re.compile(r"while running (\S+) node")
_MOST_CALLERS = 12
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


def describe(error: BaseException) -> str:
    """Only text leaves a body: the exception itself may hold views of memory that is about to be freed."""
    summary = describe_exception(error)
    if "read-only" in message_of(error) or "WRITEABLE" in message_of(error):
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


def is_from_a_node(error: Exception) -> bool:
    return bool(_FROM_A_NODE.search(str(error)))


def unregistered_operator(error: Exception) -> tuple[str, str] | None:
    """The domain and the name of the operator that the runtime lacks, if that is the error."""
    found = _UNREGISTERED.search(str(error))
    return (found[1], found[2]) if found else None


def failed_op_type(error: Exception) -> str | None:
    """That of the node at which a run failed. In a subgraph it is the innermost."""
    return next(reversed(_FAILED_NODE.findall(str(error))), None)


def is_about_a_reused_buffer(error: Exception) -> bool:
    return "Shape mismatch attempting to re-use buffer" in str(error)


def is_about_shapes(error: Exception) -> bool:
    return bool(re.search("ShapeInferenceError|merge shape info|Inferred shape and existing", str(error)))


def is_library_conflict(error: Exception) -> bool:
    return "Conflicting with a registered kernel" in str(error)


def is_domain_conflict(error: Exception) -> bool:
    return "Domain already set in registry" in str(error)


def is_about_external_data(error: Exception) -> bool:
    return bool(_EXTERNAL_DATA.search(str(error)))


def is_inference_on_external_data(error: Exception) -> bool:
    return "Cannot parse data from external tensors" in str(error)


def numbers_in(error: Exception) -> list[int]:
    """Those that fit an int64, as the sizes in a shape do."""
    return [int(digits) for digits in re.findall(r"\b\d{1,18}\b", str(error))]
