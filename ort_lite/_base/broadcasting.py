"""numpy's rule of broadcasting, for every kind of size: a number, one in a kernel, or one that is still open."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

MISMATCH = "the shapes {} and {} do not broadcast"


def sizes_fit(one: Any, other: Any) -> Any:
    return (one == other) | (one == 1) | (other == 1)


def common_size(one: Any, other: Any) -> Any:
    """Of two sizes that fit. It needs no ``if``, so it also serves sizes that only a run will show."""
    return one + (one == 1) * (other - 1)


def common_shape(left: Sequence[Any], right: Sequence[Any], merge: Callable[[Any, Any], Any]) -> tuple[Any, ...]:
    """Line two shapes up from their last axes, and merge each pair of sizes."""
    pairs = itertools.zip_longest(reversed(left), reversed(right), fillvalue=1)
    return tuple(reversed([merge(one, other) for one, other in pairs]))
