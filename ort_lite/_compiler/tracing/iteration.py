"""What a loop can run over without being unrolled: a count of turns, and the item of each."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ort_lite._compiler.program import sizes
from ort_lite._compiler.program.expressions import Size
from ort_lite._compiler.tracing.assumptions import assumptions, refuse
from ort_lite._compiler.tracing.claims import equal
from ort_lite._compiler.tracing.numbers import as_size, number_for
from ort_lite._compiler.tracing.recorded import Intercepting, Recorded

ENDLESS, _LARGEST_STEP = 2**48, 2**10  # so that every item is a size
RANGE_ITERATOR = type(iter(range(0)))


class Items(Iterator[Any]):
    """An iterator. ``count`` may be negative for none, ``item`` takes a size, and ``source`` is what it reads.

    ``verify`` refuses a change to the source that would have altered the count.
    """

    def __init__(
        self, count: Size, item: Callable[[Size], Any], source: Any = None, verify: Callable[[], Any] = tuple
    ) -> None:
        self.count, self.item, self.source, self.verify = count, item, source, verify
        self.position: int | None = 0  # None once a loop has taken it

    @property
    def length(self) -> Size:
        return assumptions().larger(self.count, 0)

    def __next__(self) -> Any:
        if self.position is None:
            refuse("an iterator that an earlier loop has used", "make a new one for each loop")
        self.verify()
        if self.position >= assumptions().forced(self.count):
            raise StopIteration
        self.position += 1
        return self.item(self.position - 1)

    def backwards(self) -> "Items":
        return Items(self.count, lambda turn: self.item(self.count - 1 - turn), self.source, self.verify)


class OpenRange(Intercepting):
    """A ``range`` whose bounds only a run will show."""

    def __init__(self, *arguments: Any) -> None:
        range(*[1] * len(arguments))  # for its error
        start, stop, step = map(as_size, (0, *arguments, 1) if len(arguments) == 1 else (*arguments, 1)[:3])
        self.start, self.stop, self.step = map(number_for, (start, stop, step))
        assumptions().require(~equal(step, 0), ValueError, "range() arg 3 must not be zero")
        if isinstance(step, int):
            count = sizes.ceiling((stop - start) * (1 if step > 0 else -1), abs(step))
        else:
            count = as_size(-((self.start - self.stop) // self.step))
        self._items = count, lambda turn: number_for(start + turn * step), (self.start, self.stop, self.step)

    @property
    def real_type(self) -> type:
        return range

    def _forced(self) -> range:
        return range(self.start, self.stop, self.step)

    def __iter__(self) -> Items:
        return Items(*self._items)

    def __reversed__(self) -> Items:
        return iter(self).backwards()

    def __len__(self) -> int:
        return len(self._forced())

    def __getitem__(self, key: Any) -> Any:
        return self._forced()[key]

    def __eq__(self, other: object) -> bool:
        return self._forced() == other

    def __hash__(self) -> int:
        return hash(self._forced())

    def __repr__(self) -> str:
        return repr(self._forced())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._forced() if name in ("count", "index") else object(), name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self._forced(), dtype)


def any_range(*arguments: Any) -> Any:
    is_open = any(isinstance(value, Recorded) and not value.step.is_known for value in arguments)  # type: ignore[attr-defined]
    return OpenRange(*arguments) if is_open else range(*arguments)


def product(*factors: Any, repeat: int = 1) -> Iterator[Any]:
    """``itertools.product``, which keeps ranges open."""
    parts = [items_of(factor) if isinstance(factor, range | OpenRange) else None for factor in factors] * repeat
    ranges = [part for part in parts if part]
    if not parts or len(ranges) < len(parts):
        return itertools.product(*factors, repeat=repeat)
    shape = [part.length for part in ranges]

    def item(turn: Size) -> Any:
        return tuple(part.item(at) for part, at in zip(ranges, sizes.unravelled(turn, shape), strict=True))

    return Items(math.prod(shape), item, factors)


def counter(start: Any = 0, step: Any = 1) -> Iterator[Any]:
    """``itertools.count``, for a loop that a break ends."""
    if type(start) is not int or type(step) is not int or max(abs(start), abs(step)) > _LARGEST_STEP:
        return itertools.count(start, step)
    return Items(ENDLESS, lambda turn: number_for(start + turn * step))


def items_of(iterable: Any, used: list[Iterator[Any]] | None = None) -> Items | None:
    """None if it must run as Python. It consumes nothing, and lists in ``used`` the iterators that it stands for."""
    used = [] if used is None else used
    if type(iterable) is range:
        count = sizes.ceiling((iterable.stop - iterable.start) * (1 if iterable.step > 0 else -1), abs(iterable.step))
        return Items(count, lambda turn: number_for(iterable.start + turn * iterable.step))
    if isinstance(iterable, Recorded):
        iterable = iter(iterable)  # type: ignore[call-overload]
    if any(iterable is other for other in used):
        return None
    used.append(iterable)
    if type(iterable) is Items and (start := iterable.position) is not None:
        return Items(iterable.count - start, lambda turn: iterable.item(turn + start), iterable.source, iterable.verify)
    if type(iterable) is RANGE_ITERATOR:
        _, (whole,), position = _state_of(iterable)
        return items_of(whole[position:])
    if type(iterable) is enumerate:
        _, (inner, first) = _state_of(iterable)
        if (items := items_of(inner, used)) is None:
            return None
        return Items(items.count, lambda turn: (number_for(first + turn), items.item(turn)), items.source, items.verify)
    if type(iterable) is zip:
        _, inner, *is_strict = _state_of(iterable)
        return _zipped([items_of(each, used) for each in inner], is_strict=any(is_strict))
    return None


def _state_of(iterator: Any) -> Any:
    """What Python's own iterators give ``pickle``: a function, its arguments, and a position or a flag."""
    return iterator.__reduce__()


def _zipped(found: Sequence[Items | None], is_strict: bool) -> Items | None:
    parts = [part for part in found if part]
    if not parts or len(parts) < len(found):
        return None
    known = assumptions()
    for part in parts[1:] if is_strict else ():
        message = "zip() arguments have {} and {} items"
        known.require(equal(part.length, parts[0].length), ValueError, message, parts[0].length, part.length)
    count = functools.reduce(known.smaller, (part.count for part in parts))
    sources, verify = [part.source for part in parts], lambda: [part.verify() for part in parts]
    return Items(count, lambda turn: tuple(part.item(turn) for part in parts), sources, verify)
