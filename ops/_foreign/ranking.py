"""For kernels that go through scores best first.

A key is an int64 with a score above its position. Keys rise as scores fall, and equal scores keep their order.
"""

from typing import Any, NamedTuple

import numpy as np

from ort_lite import kernels, require, simd
from ort_lite.kernels import Tensor
from ort_lite.ops._shared import ceiling

_POSITIONS = 1 << 32
_PART = 1 << 18  # scores that one task searches
_STEP = 16  # scores that it tests at once
_COST_OF_ONE = 64


@kernels.inline
def key_of(score: Any, position: int) -> int:
    bits = (score + 0).view(np.int32).astype(np.int64)  # the sum makes -0 equal to 0
    rising = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return (~rising << 32) | position


def position_of(key: int) -> int:
    return key & (_POSITIONS - 1)


class Search(NamedTuple):
    """Which of an image's scores, ``[anchors, classes]``, are candidates."""

    anchors: int
    classes: int
    background: int
    threshold: np.float32
    inclusive: bool  # whether a score at the threshold is one
    most: int  # only the best so many are needed


class Candidates(NamedTuple):
    """Each part of each image has ``room`` for keys, and a count of those that it holds."""

    keys: Tensor
    counts: Tensor
    parts: int
    room: int


def find_candidates(scores: Tensor, images: int, search: Search) -> Candidates:
    """Call it in the resize step, since it shares the work among threads."""
    size = search.anchors * search.classes
    require(size < _POSITIONS // 2, "an image has {} scores, but must have under 2**31", size)
    parts, room = ceiling(size, _PART), min(size, _PART, 2 * search.most) + _STEP
    keys, counts = kernels.scratch(images * parts * room, np.int64), kernels.scratch(images * parts, np.int64)
    found = Candidates(keys, counts, parts, room)
    kernels.parallel(_search_parts, images * parts, min(size, _PART), scores, size, search, found)
    return found


def _search_parts(start: int, stop: int, scores: Tensor, size: int, search: Search, found: Candidates) -> None:
    for item in range(start, stop):
        image, first = item // found.parts, item % found.parts * _PART
        keys = found.keys[item * found.room : (item + 1) * found.room]
        found.counts[item] = _collect(scores.window(image * size, size), first, min(first + _PART, size), search, keys)


def _collect(scores: Tensor, start: int, stop: int, search: Search, keys: Tensor) -> int:
    count, threshold, inclusive = 0, search.threshold, search.inclusive
    has_background = 0 <= search.background < search.classes
    for first in range(start, stop, _STEP):
        if not simd.any_of(scores.load(first, _STEP, stop - first, np.nan) >= threshold):
            continue
        for at in range(first, min(first + _STEP, stop)):
            score = scores[at]
            keys[count], passes = key_of(score, at), (score > threshold) | (inclusive & (score == threshold))
            if has_background and passes:
                passes = at % search.classes != search.background
            count += int(passes)
        if count >= 2 * search.most:  # the worse half goes, and a later score must beat the rest
            kernels.partition(keys[:count], search.most - 1)
            count, threshold, inclusive = search.most, scores[position_of(keys[search.most - 1])], False
    return count


def cost_of(found: Candidates) -> int:
    """About how many operations it takes to sort and suppress those of one image."""
    total = 0
    for item in range(found.counts.size):
        total += found.counts[item]
    return _COST_OF_ONE * total * found.parts // max(found.counts.size, 1)


def keys_of(found: Candidates, image: int) -> Tensor:
    """Those of one image, in no order. Ask once, since it moves them together."""
    start = end = image * found.parts * found.room
    for item in range(image * found.parts, (image + 1) * found.parts):
        found.keys.copy_from(end, found.keys, item * found.room, found.counts[item])
        end += found.counts[item]
    return found.keys[start:end]


def sort_more(keys: Tensor, done: int) -> int:
    """Sort some beyond the first ``done``, and return how many now are. Most searches end long before the last."""
    stop = min(4 * done + 256, keys.size)
    kernels.partition(keys[done:], stop - done - 1)
    kernels.sort(keys[done:stop])
    return stop
