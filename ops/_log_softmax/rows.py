"""Lines that lie along the last axis."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ort_lite import kernels, simd
from ort_lite.kernels import Tensor
from ort_lite.ops._log_softmax.summaries import COST, LEVEL, SUMMANDS, UNSCALE, add_terms, logs_of, merge
from ort_lite.ops._shared import computed_type, fetch, lowest_finite, where
from ort_lite.simd import Vector

_BLOCK = 2048  # elements of a row that stay in the first cache between passes
_MODERATE = 10_000  # the size of a peak whose own level add_exp can take
_GROUP = 8  # rows that share one vector logarithm
_GROUP_SIZE = 3072  # the most elements in those rows
_ABREAST = 4  # rows that share one wide vector
_MOST_ABREAST = 24  # registers in such a row; a longer sum in float32 could lose too much


def normalize_rows(x: Tensor, y: Tensor, length: int) -> None:
    count = x.size // length
    if length > _BLOCK:
        kernels.parallel(_long_rows, count, COST * length, x, y, length)
    elif length > _MOST_ABREAST * simd.width(x) or count < _ABREAST:
        kernels.parallel(_medium_rows, count, COST // 2 * length, x, y, length)
    else:
        kernels.parallel(_rows_abreast, count, COST * length, x, y, length)


def _find_peak(x: Tensor, start: int, stop: int) -> tuple[float, int]:
    """The peak of a block, and the offset of a whole chunk that holds it, or else of the ragged end."""
    width = simd.width(x)
    chunk = 4 * width
    whole = (stop - start) // chunk * chunk
    peaks, places = simd.full(width, lowest_finite(computed_type(x)), x.dtype), simd.full(width, 0, np.int32)
    offsets = places
    for at in range(start, start + whole, chunk):
        own = simd.fold(x.load(at, chunk), simd.larger, width)
        places = simd.larger(where(own > peaks, offsets, 0), places)  # offsets only grow, so the latest wins
        peaks = simd.larger(own, peaks)
        offsets = offsets + chunk
    for at in range(start + whole, stop, width):
        own = x.load(at, width, stop - at, -np.inf)
        peaks, places = simd.larger(own, peaks), where(own > peaks, whole, places)
    peak = simd.highest(peaks)
    return peak, int(simd.highest(where(peaks == peak, places, 0)))


def _find_rest(x: Tensor, y: Tensor, start: int, stop: int, peak: float, place: int) -> float:
    """The rest of a block, from what ``_find_peak`` gave.

    Only the chunk that holds the peak, and the ragged end, pay for subtracting the peak and leaving it out.
    The other chunks are taken against a power of two near the peak, which costs nothing.
    """
    width = simd.width(x)
    chunk, peak_chunk = 4 * width, start + place
    is_moderate = abs(peak) < _MODERATE
    # No power of two is near a huge peak, so its whole block is taken as the ragged end.
    ragged = start + (stop - start) // chunk * chunk if is_moderate else start
    rests, ties = simd.full(width, 0, np.float64), simd.full(width, 0, np.int32)
    if peak_chunk < ragged:
        wide_terms, wide_ties = add_terms(0, 0, x.load(peak_chunk, chunk) - peak)
        rests, ties = rests + simd.fold(wide_terms, np.add, width), simd.fold(wide_ties, np.add, width)
    for at in range(ragged, stop, width):
        terms, ties = add_terms(0, ties, x.load(at, width, stop - at, -np.inf) - peak)
        rests += terms
    level, peak_term = _level_and_term(simd.full(1, peak if is_moderate else 0, x.dtype))
    rests = rests * (peak_term * UNSCALE)
    rests = _add_chunks(rests, x, y, start, min(peak_chunk, ragged), level)
    rests = _add_chunks(rests, x, y, peak_chunk + chunk, ragged, level)
    return simd.total(rests) / peak_term + (simd.total(ties) - 1)


def _add_chunks(totals: Vector, x: Tensor, y: Tensor, start: int, stop: int, level: float) -> Vector:
    """Add ``exp(x) / 2**level`` over whole chunks to the float64 ``totals``."""
    chunk = 4 * totals.lanes
    while start < stop:
        sums = simd.full(chunk // 2, 0, x.dtype)  # a whole chunk of sums would spill from the registers
        end = min(start + SUMMANDS * sums.lanes, stop)
        while start < end:
            sums = simd.add_exp(sums, x.load(start, chunk), level)
            fetch(x, start + _GROUP_SIZE, chunk)  # the other two passes would wait on memory, and this one does not
            fetch(y, start, chunk)
            start += chunk
        totals += simd.fold(sums, np.add, totals.lanes)
    return totals


@kernels.inline
def _level_and_term(peak: Vector) -> tuple[float, float]:
    """The power of two to take terms against, and the peak's own term at that level."""
    level = simd.lane(np.rint(peak * math.log2(math.e)) + LEVEL, 0)
    return level, simd.lane(simd.add_exp(0, peak, level), 0)


def write_row(x: Tensor, y: Tensor, start: int, stop: int, end: int, peak: float, log_sum: float) -> None:
    """Spare lanes spill into the next row, which is written after them, but never past ``end``."""
    width = simd.width(x)
    if start + 16 * width <= stop:  # from here on, no store straddles two cache lines
        y.store(start, x.load(start, width) - peak - log_sum)
        start += width - start % width
    while start + 4 * width <= stop:
        y.store(start, x.load(start, 4 * width) - peak - log_sum)
        start += 4 * width
    for at in range(start, stop, width):
        y.store(at, x.load(at, width, end - at) - peak - log_sum, end - at)


def _rows_abreast(start: int, stop: int, x: Tensor, y: Tensor, length: int) -> None:
    """Several rows share one wide vector, so that none waits for its own sums across lanes."""
    width, group = simd.width(x), 4 * _ABREAST
    peaks, rests = kernels.local(group, computed_type(x)), kernels.local(group, computed_type(x))
    for top in range(start, stop, group):
        rows = min(group, stop - top)
        for row in range(0, rows, _ABREAST):
            best = simd.full(_ABREAST * width, lowest_finite(computed_type(x)), x.dtype)
            for at in range(0, length, width):
                best = simd.larger(_load_abreast(x, top + row, stop, length, at), best)
            peaks.store(row, _fold_rows(best, simd.larger))
        for row in range(0, rows, _ABREAST):
            terms, ties = simd.full(_ABREAST * width, 0, x.dtype), simd.full(_ABREAST * width, 0, np.int32)
            own = _spread(peaks, row, width)
            for at in range(0, length, width):
                terms, ties = add_terms(terms, ties, _load_abreast(x, top + row, stop, length, at) - own)
                fetch(x, (top + row + group) * length + _ABREAST * at, _ABREAST * width)
                fetch(y, (top + row) * length + _ABREAST * at, _ABREAST * width)
            ties = (_fold_rows(ties, np.add) - 1).astype(terms.dtype)
            rests.store(row, _fold_rows(terms, np.add) * UNSCALE + ties)
        rests.store(0, logs_of(rests.load(0, group, rows), x))
        for row in range(rows):
            at = (top + row) * length
            write_row(x, y, at, at + length, stop * length, peaks[row], rests[row])


@kernels.inline
def _load_abreast(x: Tensor, top: int, stop: int, length: int, at: int) -> Vector:
    """One register from each of the rows from ``top`` on, end to end. The last row stands in for any past ``stop``."""
    starts = [np.minimum(top + row, stop - 1) * length for row in range(_ABREAST)]
    return simd.join([x.load(start + at, simd.width(x), length - at, -np.inf) for start in starts])


@kernels.inline
def _spread(peaks: Tensor, top: int, width: int) -> Vector:
    """Each row's peak, in all of that row's lanes."""
    return simd.join([simd.full(width, peaks[top + row], peaks.dtype) for row in range(_ABREAST)])


@kernels.inline
def _fold_rows(joined: Vector, combine: Callable[..., Any]) -> Vector:
    """One lane for each row."""
    while joined.lanes > _ABREAST:
        joined = combine(simd.take(joined, 0, step=2), simd.take(joined, 1, step=2))
    return joined


def _medium_rows(start: int, stop: int, x: Tensor, y: Tensor, length: int) -> None:
    """Each pass takes a group of rows, so that the end of one row overlaps the start of the next."""
    peaks, rests = kernels.local(_GROUP, computed_type(x)), kernels.local(_GROUP, computed_type(x))
    places, group = kernels.local(_GROUP, np.int64), min(_GROUP, _GROUP_SIZE // length)
    for top in range(start, stop, group):
        first, rows = top * length, min(group, stop - top)
        for row in range(rows):
            peaks[row], places[row] = _find_peak(x, first + row * length, first + (row + 1) * length)
        for row in range(rows):
            rests[row] = _find_rest(x, y, first + row * length, first + (row + 1) * length, peaks[row], places[row])
        rests.store(0, logs_of(rests.load(0, _GROUP, rows), x))
        for row in range(rows):
            at = first + row * length
            write_row(x, y, at, at + length, stop * length, peaks[row], rests[row])


def row_summary(x: Tensor, y: Tensor, start: int, stop: int) -> tuple[float, float]:
    peak, rest = lowest_finite(computed_type(x)), -1.0
    for at in range(start, stop, _BLOCK):
        end = min(at + _BLOCK, stop)
        own, place = _find_peak(x, at, end)
        peak, rest = merge(peak, rest, np.float64(own), _find_rest(x, y, at, end, own, place))
    return peak, rest


def _long_rows(start: int, stop: int, x: Tensor, y: Tensor, length: int) -> None:
    for at in range(start * length, stop * length, length):
        peak, rest = row_summary(x, y, at, at + length)
        write_row(x, y, at, at + length, stop * length, peak, math.log1p(rest))
