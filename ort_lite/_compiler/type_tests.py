"""The few builtins that look past ``__class__``."""

import sys
from typing import Any

_REQUIRED: Any = object()


class StandIn:
    """What a traced body gets in place of a value."""

    @property
    def real_type(self) -> type:
        """The type of what it stands for."""
        return self.python_type  # type: ignore[attr-defined]


class _LikeType(type):
    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != 1:
            return type(*arguments, **keywords)
        (value,) = arguments
        found = value.real_type if isinstance(value, StandIn) else type(value)
        return cls if found is type else found

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)

    def __subclasscheck__(cls, other: Any) -> bool:
        return issubclass(other, type)


class _Type(type, metaclass=_LikeType):
    """Stands for ``type``."""

    __class_getitem__ = classmethod(lambda cls, item: type[item])


def _hasattr(value: Any, name: str) -> bool:
    return hasattr(value.real_type if isinstance(value, StandIn) else value, name)


def _getattr(value: Any, name: str, default: Any = _REQUIRED) -> Any:
    if default is _REQUIRED:
        return getattr(value, name)
    if isinstance(value, StandIn):
        return getattr(value, name) if hasattr(value.real_type, name) else default
    return getattr(value, name, default)


def _dir(*values: Any) -> list[str]:
    if not values:
        return sorted(sys._getframe(1).f_locals)
    return dir(*(value.real_type if isinstance(value, StandIn) else value for value in values))


BUILTINS: dict[str, Any] = {"type": _Type, "hasattr": _hasattr, "getattr": _getattr, "dir": _dir}
OF_BUILTINS: dict[int, Any] = {id(real): BUILTINS[real.__name__] for real in (type, hasattr, getattr, dir)}
