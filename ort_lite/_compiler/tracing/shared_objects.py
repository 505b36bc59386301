"""What a snapshot must not copy: the user's classes and objects that something without a copy refers to.

If an enum's member holds a ``Config``, then ``isinstance(member.value, Config)`` needs the one real ``Config``.
"""

import contextvars
import gc
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from types import FrameType, FunctionType, ModuleType
from typing import Any

from ort_lite._compiler.tracing import bytecode
from ort_lite._compiler.tracing.origins import is_installed

ANNOTATIONS = frozenset(
    {"__annotations__", "__dataclass_fields__", "__orig_bases__", "__type_params__", "__signature__"}
)
_MOST_SEEN = 5000  # objects


def held_by(shared: Iterable[Any], is_users_class: Callable[[type], bool]) -> dict[int, Any]:
    """By their ids."""
    pending, seen, held = deque(shared), dict[int, Any](), {}
    while pending and len(seen) < _MOST_SEEN:
        value = pending.popleft()
        if id(value) in seen or type(value) in (str, int, float, ModuleType, FrameType):
            continue
        seen[id(value)] = value
        is_class = issubclass(type(value), type)
        if is_users_class(value if is_class else type(value)):
            held[id(value)] = value
        elif is_class:
            continue
        pending += _referents(value)
    return held


def _referents(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, type):
        return [*value.__mro__, *(member for name, member in vars(value).items() if name not in ANNOTATIONS)]
    if kind is FunctionType:
        if is_installed(value.__globals__):
            return [getattr(value, "__wrapped__", None)]
        named = map(value.__globals__.get, sorted(bytecode.mentioned_names(value.__code__)))
        return [*named, value.__closure__, value.__defaults__, value.__kwdefaults__]
    if kind.__module__.partition(".")[0] == "ort_lite":
        return []
    if kind is contextvars.ContextVar:
        return [value.get(None), *gc.get_referents(value)]
    if issubclass(kind, threading.local):
        return [kind, vars(value)]
    return [value()] if issubclass(kind, weakref.ref) else [kind, *gc.get_referents(value)]
