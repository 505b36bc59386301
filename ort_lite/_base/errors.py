"""``LoadError``, and the words for an exception in the user's code."""

import contextlib
import traceback
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

import numpy as np

_PACKAGE = __name__.partition(".")[0]
_PLUMBING = (_PACKAGE, "numpy", "importlib")


class LoadError(RuntimeError):
    """A model cannot be opened. The message names the cause."""


class InvalidNode(LoadError):
    """A node is at fault in a way that no remedy can fix, so a session tries none."""


def _is_users(frame: FrameType) -> bool:
    """The built-in operators count as the user's code, since they are written as a user would write them."""
    module = str(frame.f_globals.get("__name__")).split(".")
    return module[0] not in _PLUMBING or module[:2] == [_PACKAGE, "ops"]


def users_places(frames: Iterable[tuple[FrameType, int]]) -> list[str]:
    return [
        f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}" for frame, line in frames if _is_users(frame)
    ]


def places_of(error: BaseException) -> list[str]:
    """The lines of the user's code that it passed through, innermost first."""
    return users_places(reversed(list(traceback.walk_tb(error.__traceback__))))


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
    # The runtime cuts a message at 4,096 bytes, which must leave room for the place.
    message = message_of(error).encode(errors="backslashreplace")[:2000].decode(errors="ignore")
    return type(error).__name__ + (f": {message}" if message else "") + place_of(error)


def filled_in(message: str, details: Sequence[Any]) -> str:
    """With one detail for each ``{}``, as the bridge prints them, so that every path gives the same text."""
    pieces, shown = message.split("{}", len(details)), [*map(_shown, details), ""]
    return "".join(piece + detail for piece, detail in zip(pieces, shown, strict=False))


def _shown(detail: Any) -> str:
    if isinstance(detail, tuple | list):
        return f"[{', '.join(map(_shown, detail))}]"
    return f"{detail:.9g}" if isinstance(detail, float | np.floating) else str(detail)
