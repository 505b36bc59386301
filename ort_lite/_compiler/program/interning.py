"""Objects that are the same object whenever they are equal, so that common parts of a program merge by themselves."""

import threading
import weakref
from typing import Any, TypeVar

Instance = TypeVar("Instance")

_alive: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
_lock = threading.RLock()


class Interning(type):
    """A metaclass. Instances are made from positional, hashable arguments, and never change."""

    def __call__(cls: type[Instance], *arguments: Any) -> Instance:
        key = cls, *arguments
        with _lock:
            instance = _alive.get(key)
            if instance is None:
                instance = _alive[key] = type.__call__(cls, *arguments)
        return instance
