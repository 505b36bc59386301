"""Sorting inside a kernel. These are plain functions, which are compiled with the kernel that calls them."""

import numpy as np

from ort_lite._compiler.kernels.resources import local
from ort_lite._compiler.kernels.tensor import Tensor
from ort_lite._compiler.vectors.lanes import Number

_SHORT = 12  # a range of at most this many is sorted by insertion
_DEEPEST = 64  # the shorter side of each split comes first, so no more ranges than this ever wait


def sort(x: Tensor) -> None:
    """Put all the elements in rising order, with NaN last. Equal ones may change places."""
    _order(x, 0, x.size)


def partition(x: Tensor, position: int) -> None:
    """Put at ``position`` the element that sorting would, with none greater before it and none smaller after it."""
    _order(x, position, position + 1)


def _order(x: Tensor, first: int, last: int) -> None:
    """A quicksort that leaves alone each range with no position in ``first:last``."""
    waiting, depth, dice = local(2 * _DEEPEST, np.int64), 1, 1
    waiting[0], waiting[1] = 0, _move_nan_last(x)
    while depth > 0:
        depth -= 1
        start, stop = waiting[2 * depth], waiting[2 * depth + 1]
        while stop - start > _SHORT and start < last and first < stop:
            dice = dice * 6364136223846793005 + 1442695040888963407  # Knuth's generator: no usual order is slow
            pivot = _middle_of_three(x, start, stop, dice)
            below = above = _move_forward(x, start, stop, pivot, False)
            if below == start:  # the pivot is the least, so its equals go first, and are then in their places
                above = _move_forward(x, start, stop, pivot, True)
            if below - start < stop - above:
                waiting[2 * depth], waiting[2 * depth + 1], stop = above, stop, below
            else:
                waiting[2 * depth], waiting[2 * depth + 1], start = start, below, above
            depth += 1
        if start < last and first < stop:
            _insert_each(x, start, stop)


def _move_nan_last(x: Tensor) -> int:
    """Returns how many numbers there are."""
    count = x.size
    for at in range(x.size - 1, -1, -1):
        if x[at] != x[at]:
            count -= 1
            x[at], x[count] = x[count], x[at]
    return count


def _middle_of_three(x: Tensor, start: int, stop: int, dice: int) -> Number:
    third = (stop - start) // 3
    at = start + ((dice >> 16) & (2**47 - 1)) % third
    one, two, three = x[at], x[at + third], x[at + 2 * third]
    return max(min(one, two), min(max(one, two), three))


def _move_forward(x: Tensor, start: int, stop: int, pivot: Number, with_equals: bool) -> int:
    """Moves the elements under the pivot to the front, and returns where they end. It has no branch to mispredict."""
    end = start
    for at in range(start, stop):
        item = x[at]
        x[at], x[end] = x[end], item
        end += int(item <= pivot if with_equals else item < pivot)
    return end


def _insert_each(x: Tensor, start: int, stop: int) -> None:
    for following in range(start + 1, stop):
        item, at = x[following], following
        while at > start and item < x[at - 1]:
            x[at] = x[at - 1]
            at -= 1
        x[at] = item
