"""Dimensions that are not known until a model runs."""

from typing import Any, NoReturn


class NotKnownYet(Exception):
    """A shape rule needed something that only a run will show, so it declares no shape."""


class Undecided:
    """A comparison with an unknown dimension."""

    def __bool__(self) -> NoReturn:
        raise NotKnownYet

    def _combine(self, other: object = None) -> "Undecided":
        return self

    __and__ = __rand__ = __or__ = __ror__ = __invert__ = _combine


class Dimension:
    """Arithmetic on it gives another unknown, so a rule written for numbers cannot declare a wrong size."""

    __array_ufunc__ = None

    def __init__(self, name: str | None = None) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name or "?"

    def is_same(self, other: object) -> bool:
        return self is other or (isinstance(other, Dimension) and bool(self.name) and self.name == other.name)

    def __eq__(self, other: object) -> Any:
        return self.is_same(other) or Undecided()

    def __ne__(self, other: object) -> Any:
        return False if self.is_same(other) else Undecided()

    def _compare(self, other: object) -> Undecided:
        return Undecided()

    def _compute(self, other: object = None) -> "Dimension":
        if isinstance(other, list | tuple):  # a repeat, of unknown length
            raise NotKnownYet
        return Dimension()

    def _resolve(self, *unused: object) -> NoReturn:
        raise NotKnownYet

    __lt__ = __le__ = __gt__ = __ge__ = _compare
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __abs__ = __pow__ = _compute
    __floordiv__ = __rfloordiv__ = __truediv__ = __rtruediv__ = __mod__ = __rmod__ = _compute
    __ceil__ = __floor__ = __round__ = _compute
    __bool__ = __index__ = __float__ = __hash__ = _resolve
