"""``LoadError``, and the words for an exception in the user's code."""

import contextlib
import traceback
from types import FrameType

_PACKAGE = __name__.partition(".")[0]
_PLUMBING = (_PACKAGE, "numpy", "importlib")


class LoadError(RuntimeError):
    """A model cannot be opened. The message names the cause."""


def _is_users(frame: FrameType) -> bool:
    """The built-in operators count as the user's code, since they are written as a user would write them."""
    module = str(frame.f_globals.get("__name__")).split(".")
    return module[0] not in _PLUMBING or module[:2] == [_PACKAGE, "ops"]


def places_of(error: BaseException) -> list[str]:
    """The lines of the user's code that it passed through, innermost first."""
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    return [
        f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}" for frame, line in frames if _is_users(frame)
    ]


def place_of(error: BaseException) -> str:
    """The innermost line of the user's code, as a suffix for a message."""
    places = places_of(error)
    return f" ({places[0]})" if places else ""


def message_of(error: BaseException) -> str:
    with contextlib.suppress(Exception):  # __str__ is the user's code too
        return str(error).replace("\0", "\\0")
    return ""


def describe_exception(error: BaseException) -> str:
    """Its type, its message and its place."""
    message = message_of(error)
    return type(error).__name__ + (f": {message[:2000]}" if message else "") + place_of(error)
