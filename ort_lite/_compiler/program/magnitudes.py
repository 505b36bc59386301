"""How large a size can get. Programs compute sizes in int64, so one that may not fit needs a guard.

``h * w`` of one input needs none, since that input is in memory. ``n * n - 1`` gets
``min(n * n + 1, 2**62) <= limit``, whose left side cannot itself wrap.
"""

import functools
from collections import Counter

from ort_lite._compiler.program.expressions import Atom, Change, Size, Symbol, computed, polynomial, terms_of
from ort_lite._compiler.program.sizes import Positive, is_nonnegative

SATURATION = 2**62
_MOST_ELEMENTS = 2**48  # of one input


class Saturated(Atom):
    """``min(part, SATURATION)`` of a part that is not negative. It is right also where int64 cannot hold the part."""

    def __init__(self, part: Size) -> None:
        super().__init__(f"min({part}, 2**62)", part)
        self.part = part

    def rebuilt(self, change: Change) -> Size:
        return _saturated(change(self.part))


def _saturated(size: Size) -> Size:
    return min(size, SATURATION) if isinstance(size, int) else Saturated(size).size


def _without_signs(size: Size) -> Size:
    return polynomial((monomial, abs(factor)) for monomial, factor in terms_of(size).items())


def magnitude(size: Size) -> Size:
    """The sum of its terms' absolute values, saturated."""

    def absolute(atom: Atom) -> Size:
        return atom.size if atom.is_nonnegative else Positive(atom.size).size + Positive(-atom.size).size

    return _saturated(computed(_without_signs(size), absolute))


@functools.lru_cache(maxsize=1 << 12)
def largest_magnitude(size: Size) -> int:
    """What that can reach, on any inputs that fit in memory."""
    terms = terms_of(_bound(size)).items()
    return sum(factor * _MOST_ELEMENTS ** _inputs_needed(monomial) for monomial, factor in terms)


def _bound(size: Size) -> Size:
    """A polynomial of the inputs' sizes alone that is at least its magnitude."""
    return computed(_without_signs(size), _bound_of_atom)


@functools.lru_cache(maxsize=1 << 12)
def _bound_of_atom(atom: Atom) -> Size:
    if not isinstance(atom, Symbol):
        return _bound(atom.parts[0])  # a quotient is no larger than its dividend
    if atom.definition is None:
        return atom.size
    return 1 if is_nonnegative(1 - atom.definition) else _bound(atom.definition)


def _inputs_needed(axes: tuple[Atom, ...]) -> int:
    """How many counts of elements bound the product of these axes, whose names are such as ``x.shape[0]``."""
    powers: dict[str, int] = {}
    for axis, power in Counter(axes).items():
        owner = axis.text.rpartition("[")[0]
        powers[owner] = max(powers.get(owner, 0), power)
    return sum(powers.values())
