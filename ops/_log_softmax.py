"""LogSoftmax."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ort_lite import Builder, TensorSpec, kernels, onnx_op, simd
from ort_lite.ops._shared import LINE, Float, ceiling, checked_axis, lowest_finite, transpose


@onnx_op("ai.ortlite::LogSoftmax")
def log_softmax(x: NDArray[Float], *, axis: int = -1) -> NDArray[Float]:
    """``x - log(sum(exp(x)))`` along one axis, accurate for the top class of a confident row too."""
    along = checked_axis(axis, x.ndim)
    if x.size == 0:
        return x.copy()
    with np.errstate(all="ignore"):
        below = x - x.max(along, keepdims=True).astype(np.promote_types(x.dtype, np.float32))
        # One maximum stays out of the sum, where it would swamp the others.
        is_top = below == 0
        rest = np.where(is_top, 0, np.exp(below)).sum(along, np.float64, keepdims=True)
        rest += is_top.sum(along, keepdims=True) - 1
        return (below - np.log1p(rest).astype(below.dtype)).astype(x.dtype, copy=False)


@log_softmax.shape
def _shape(x: TensorSpec, *, axis: int) -> Any:
    checked_axis(axis, x.ndim)
    return x.shape


@log_softmax.standard
def _standard(graph: Builder, x: Any, *, axis: int) -> Any:
    """Standard ONNX loses the accuracy of results near 0, and may not give NaN for a row with an infinity."""
    if graph.opset >= 13 or axis == -1:
        return graph.call("LogSoftmax", x, axis=axis)
    # Before opset 13 the standard operator flattens every axis from ``axis`` on.
    reduced = {"axes": [axis], "keepdims": 1}
    below = graph.call("Sub", x, graph.call("ReduceMax", x, **reduced))
    return graph.call("Sub", below, graph.call("Log", graph.call("ReduceSum", graph.call("Exp", below), **reduced)))


# A line is the elements along the axis. Its summary is its peak, and its rest: the sum of
# exp(x - peak), less 1. A peak is never under the lowest finite number, so a stretch of -inf has
# the rest -1 and adds nothing when it is merged, while a whole line of them ends as NaN.

_COST = 4
_BLOCK = 2048  # elements of a row that stay in the first cache between passes
_SHARE = 1 << 14  # the least elements in one thread's share of a line
_SUMMANDS = 16  # added in a lane before its sum moves to float64
_LEVEL = -32  # terms are scaled up by this power of two, so that a million tiny ones still count
_UNSCALE = 2.0**_LEVEL
_MODERATE = 10_000  # the size of a peak whose own level add_exp can take
_GROUP = 8  # rows that share one vector logarithm
_ABREAST = 4  # rows that share one wide vector
_MOST_ABREAST = 24  # registers in such a row; a longer sum in float32 could lose too much
_SHORT = 30  # rows up to this long are turned into columns, which need no sum across lanes
_SMALL_SLAB = 128  # elements in a set of neighbouring lines that is turned likewise


@log_softmax.kernel
def _resize(x: Any, out: Any, *, axis: int) -> None:
    along = checked_axis(axis, x.ndim)
    y = out.allocate(x.shape)
    if y.size == 0:
        return
    outer, length, inner = math.prod(x.shape[:along]), x.shape[along], math.prod(x.shape[along + 1 :])
    lanes = 2 * simd.width(x)
    tiles = ceiling(inner, lanes)
    if outer * tiles < 16 and length * inner >= 2 * _SHARE * outer:
        for slab in range(outer):
            _share_lines(x, y, slab * length * inner, length, inner)
    elif 1 < inner <= lanes // 2 <= outer and length * inner <= _SMALL_SLAB:
        kernels.parallel(_small_slabs, ceiling(outer, lanes), _COST * (length + 4) * inner * lanes, x, y, length, inner)
    elif inner > 1:
        group = tiles if tiles <= 4 else 1  # threads on neighbouring tiles would fight over lines of the cache
        kernels.parallel(_columns, outer * tiles // group, _COST * length * lanes * group, x, y, length, inner, group)
    elif length > _BLOCK:
        kernels.parallel(_long_rows, outer, _COST * length, x, y, length)
    elif length > _MOST_ABREAST * simd.width(x) or outer < _ABREAST:
        kernels.parallel(_medium_rows, outer, _COST * length, x, y, length)
    elif length > _SHORT:
        kernels.parallel(_rows_abreast, outer, _COST * length, x, y, length)
    else:
        kernels.parallel(_short_rows, ceiling(outer, lanes), _COST * (length + 4) * lanes, x, y, length)


@kernels.inline
def _computed_type(x: Any) -> Any:
    return np.promote_types(x.dtype, np.float32)


@kernels.inline
def _add_terms(terms: Any, tops: Any, below: Any) -> Any:
    is_top = below == 0
    return simd.add_exp(terms, np.where(is_top, -np.inf, below), _LEVEL), tops + is_top.astype(np.int32)


def _merge(peak: float, rest: float, other_peak: float, other_rest: float) -> tuple[float, float]:
    if other_peak > peak:
        return other_peak, other_rest + (rest + 1) * math.exp(peak - other_peak)
    return peak, rest + (other_rest + 1) * math.exp(other_peak - peak)


def _find_peak(x: Any, start: int, stop: int) -> tuple[Any, int]:
    """The peak of a block, and the offset of a whole chunk that holds it, or else of the ragged end."""
    width = simd.width(x)
    chunk = 4 * width
    whole = (stop - start) // chunk * chunk
    peaks, places = simd.full(width, lowest_finite(_computed_type(x)), x.dtype), simd.full(width, 0, np.int32)
    offsets = places
    for at in range(start, start + whole, chunk):
        own = simd.fold(x.load(at, chunk), simd.larger, width)
        peaks, places = simd.larger(own, peaks), simd.larger(np.where(own > peaks, offsets, 0), places)
        offsets = offsets + chunk
    for at in range(start + whole, stop, width):
        own = x.load(at, width, stop - at, -np.inf)
        peaks, places = simd.larger(own, peaks), np.where(own > peaks, whole, places)
    peak = simd.highest(peaks)
    return peak, int(simd.highest(np.where(peaks == peak, places, 0)))


def _find_rest(x: Any, y: Any, start: int, stop: int, peak: Any, place: int) -> float:
    """Only the chunk at ``place``, and the ragged end, pay for subtracting the peak and leaving it out.

    The other terms are taken against a power of two that follows the peak, which costs nothing.
    """
    width = simd.width(x)
    chunk, top = 4 * width, start + place
    is_moderate = abs(peak) < _MODERATE
    last = start + (stop - start) // chunk * chunk if is_moderate else start
    rests, tops = simd.full(width, 0, np.float64), simd.full(width, 0, np.int32)
    if top < last:
        wide_terms, wide_tops = _add_terms(0, 0, x.load(top, chunk) - peak)
        rests, tops = rests + simd.fold(wide_terms, np.add, width), simd.fold(wide_tops, np.add, width)
    for at in range(last, stop, width):
        terms, tops = _add_terms(0, tops, x.load(at, width, stop - at, -np.inf) - peak)
        rests += terms
    level, unit = _level_and_term(simd.full(1, peak if is_moderate else 0, x.dtype))
    at, rests = start, rests * (unit * _UNSCALE)
    while at < last:
        sums = simd.full(chunk // 2, 0, x.dtype)  # a whole chunk of sums would spill from the registers
        end = min(at + _SUMMANDS * sums.lanes, last if at > top else top)
        while at < end:
            sums = simd.add_exp(sums, x.load(at, chunk), level)
            _fetch_ahead(x, y, at, chunk)
            at += chunk
        at += chunk if at == top else 0
        rests += simd.fold(sums, np.add, width)
    return simd.total(rests) / unit + (simd.total(tops) - 1)


@kernels.inline
def _level_and_term(peak: Any) -> Any:
    level = simd.lane(np.rint(peak * math.log2(math.e)) + _LEVEL, 0)
    return level, simd.lane(simd.add_exp(0, peak, level), 0)


@kernels.inline
def _fetch_ahead(x: Any, y: Any, start: Any, lanes: int) -> None:
    """The other two passes wait on memory, and the exponentials do not, so they fetch for them."""
    for offset in range(0, lanes, LINE // x.itemsize):
        x.prefetch(start + offset + _BLOCK)
        y.prefetch(start + offset)


def _write_row(x: Any, y: Any, start: int, stop: int, end: int, peak: Any, log_sum: Any) -> None:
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


def _short_rows(start: int, stop: int, x: Any, y: Any, length: int) -> None:
    lanes = 2 * simd.width(x)
    turned, summaries = kernels.local(_SHORT * lanes, _computed_type(x)), kernels.local(2 * lanes, _computed_type(x))
    end = min(stop * lanes * length, x.size)
    for first in range(start * lanes * length, end, lanes * length):
        rows = min(lanes, (end - first) // length)
        transpose(turned, 0, lanes, x, first, length, rows, length)
        peaks, rests = _column_summaries(turned, turned, 0, length * lanes, lanes)
        summaries.store(0, peaks)
        summaries.store(lanes, np.log1p(rests.astype(_computed_type(x))))
        for row in range(rows):
            at = first + row * length
            _write_row(x, y, at, at + length, end, summaries[row], summaries[lanes + row])


def _small_slabs(start: int, stop: int, x: Any, y: Any, length: int, inner: int) -> None:
    """A slab's few lines would not fill a vector, so each lane takes a slab."""
    lanes, size = 2 * simd.width(x), length * inner
    turned = kernels.local(_SMALL_SLAB * lanes, _computed_type(x))
    for first in range(start * lanes * size, min(stop * lanes * size, x.size), lanes * size):
        slabs = min(lanes, (x.size - first) // size)
        transpose(turned, 0, lanes, x, first, size, slabs, size)
        for at in range(0, inner * lanes, lanes):
            peaks, rests = _column_summaries(turned, turned, at, size * lanes, inner * lanes)
            log_sums = np.log1p(rests.astype(_computed_type(x)))
            _write_columns(turned, turned, at, size * lanes, inner * lanes, peaks, log_sums)
        transpose(y, first, size, turned, 0, lanes, size, slabs)


def _rows_abreast(start: int, stop: int, x: Any, y: Any, length: int) -> None:
    """Several rows share one wide vector, so that none waits for its own sums across lanes."""
    width, group = simd.width(x), 4 * _ABREAST
    peaks, rests = kernels.local(group, _computed_type(x)), kernels.local(group, _computed_type(x))
    for top in range(start, stop, group):
        rows = min(group, stop - top)
        for row in range(0, rows, _ABREAST):
            best = simd.full(_ABREAST * width, lowest_finite(_computed_type(x)), x.dtype)
            for at in range(0, length, width):
                best = simd.larger(_load_abreast(x, top + row, stop, length, at), best)
            peaks.store(row, _fold_rows(best, simd.larger))
        for row in range(0, rows, _ABREAST):
            terms, tops = simd.full(_ABREAST * width, 0, x.dtype), simd.full(_ABREAST * width, 0, np.int32)
            own = _spread(peaks, row, width)
            for at in range(0, length, width):
                terms, tops = _add_terms(terms, tops, _load_abreast(x, top + row, stop, length, at) - own)
                x.prefetch((top + row + group) * length + _ABREAST * at)
            ties = (_fold_rows(tops, np.add) - 1).astype(terms.dtype)
            rests.store(row, _fold_rows(terms, np.add) * _UNSCALE + ties)
        rests.store(0, np.log1p(rests.load(0, group, rows)))
        for row in range(rows):
            at = (top + row) * length
            _write_row(x, y, at, at + length, stop * length, peaks[row], rests[row])


@kernels.inline
def _load_abreast(x: Any, top: Any, stop: Any, length: Any, at: Any) -> Any:
    starts = [np.minimum(top + row, stop - 1) * length for row in range(_ABREAST)]
    return simd.join([x.load(start + at, simd.width(x), length - at, -np.inf) for start in starts])


@kernels.inline
def _spread(peaks: Any, top: Any, width: int) -> Any:
    return simd.join([simd.full(width, peaks[top + row], peaks.dtype) for row in range(_ABREAST)])


@kernels.inline
def _fold_rows(joined: Any, combine: Any) -> Any:
    while joined.lanes > _ABREAST:
        joined = combine(simd.take(joined, 0, step=2), simd.take(joined, 1, step=2))
    return joined


def _medium_rows(start: int, stop: int, x: Any, y: Any, length: int) -> None:
    """Each pass takes a group of rows, so that the end of one row overlaps the start of the next."""
    peaks, rests = kernels.local(_GROUP, _computed_type(x)), kernels.local(_GROUP, _computed_type(x))
    places, group = kernels.local(_GROUP, np.int64), min(_GROUP, _BLOCK // length)
    for top in range(start, stop, group):
        first, rows = top * length, min(group, stop - top)
        for row in range(rows):
            peaks[row], places[row] = _find_peak(x, first + row * length, first + (row + 1) * length)
        for row in range(rows):
            rests[row] = _find_rest(x, y, first + row * length, first + (row + 1) * length, peaks[row], places[row])
        rests.store(0, np.log1p(rests.load(0, _GROUP, rows)))
        for row in range(rows):
            at = first + row * length
            _write_row(x, y, at, at + length, stop * length, peaks[row], rests[row])


def _row_summary(x: Any, y: Any, start: int, stop: int) -> tuple[float, float]:
    peak, rest = lowest_finite(_computed_type(x)), -1.0
    for at in range(start, stop, _BLOCK):
        end = min(at + _BLOCK, stop)
        own, place = _find_peak(x, at, end)
        peak, rest = _merge(peak, rest, np.float64(own), _find_rest(x, y, at, end, own, place))
    return peak, rest


def _long_rows(start: int, stop: int, x: Any, y: Any, length: int) -> None:
    for at in range(start * length, stop * length, length):
        peak, rest = _row_summary(x, y, at, at + length)
        _write_row(x, y, at, at + length, stop * length, peak, math.log1p(rest))


def _column_summaries(x: Any, y: Any, start: int, stop: int, inner: int) -> Any:
    """Of the neighbouring lines that begin at ``start``. Spare lanes read on into the next row, unused."""
    lanes, step = 2 * simd.width(x), _step(x, stop - start, inner)
    peaks = simd.full(lanes, lowest_finite(_computed_type(x)), x.dtype)
    for at in range(start, stop, step):
        peaks = simd.larger(x.load(at, lanes, stop - at, -np.inf), peaks)
    if step > inner:
        peaks = _repeat_row(_combine_rows(peaks, simd.larger, inner, step), inner, step)
    rests, tops = simd.full(lanes, 0, np.float64), simd.full(lanes, 0, np.float64)
    for first in range(start, stop, _SUMMANDS * step):
        terms, counts = simd.full(lanes, 0, x.dtype), simd.full(lanes, 0, np.int32)
        for at in range(first, min(first + _SUMMANDS * step, stop), step):
            x.prefetch(at + 2 * lanes)
            y.prefetch(at + lanes)
            terms, counts = _add_terms(terms, counts, x.load(at, lanes, stop - at, -np.inf) - peaks)
        rests, tops = rests + terms, tops + counts
    if step > inner:
        rests, tops = _combine_rows(rests, np.add, inner, step), _combine_rows(tops, np.add, inner, step)
    return peaks, rests * _UNSCALE + (tops - 1)


def _step(x: Any, size: int, inner: int) -> int:
    """The elements that one vector takes: several rows, where they are narrow and many."""
    lanes = 2 * simd.width(x)
    return lanes // inner * inner if 2 * inner <= lanes and size >= _SUMMANDS * inner else inner


def _combine_rows(rows: Any, combine: Any, inner: int, step: int) -> Any:
    """The result is in the first ``inner`` lanes."""
    spread = kernels.local(2 * rows.lanes, rows.dtype)
    spread.store(0, simd.join((rows, rows)))
    for at in range(inner, step, inner):
        rows = combine(spread.load(at, rows.lanes), rows)
    return rows


def _repeat_row(row: Any, inner: int, step: int) -> Any:
    repeated = kernels.local(2 * row.lanes, row.dtype)
    for at in range(0, step, inner):
        repeated.store(at, row)
    return repeated.load(0, row.lanes)


def _write_columns(x: Any, y: Any, start: int, stop: int, inner: int, peaks: Any, log_sums: Any) -> None:
    """Spare lanes spill into the next row, which is written after them, but never past ``stop``."""
    step = _step(x, stop - start, inner)
    if step > inner:
        peaks, log_sums = _repeat_row(peaks, inner, step), _repeat_row(log_sums, inner, step)
    for at in range(start, stop, step):
        y.store(at, x.load(at, peaks.lanes, stop - at) - peaks - log_sums, stop - at)


def _columns(start: int, stop: int, x: Any, y: Any, length: int, inner: int, group: int) -> None:
    lanes = 2 * simd.width(x)
    tiles = ceiling(inner, lanes)
    slab, tile = divmod(start * group, tiles)
    for _ in range(start * group, stop * group):
        at, end = slab * length * inner + _tile_start(tile, lanes, inner), (slab + 1) * length * inner
        peaks, rests = _column_summaries(x, y, at, end, inner)
        _write_columns(x, y, at, end, inner, peaks, np.log1p(rests.astype(_computed_type(x))))
        slab, tile = (slab, tile + 1) if tile + 1 < tiles else (slab + 1, 0)


def _tile_start(tile: int, lanes: int, inner: int) -> int:
    """The last tile overlaps its neighbour, and writes the same numbers there."""
    return max(0, min(tile * lanes, inner - lanes))


def _share_lines(x: Any, y: Any, start: int, length: int, inner: int) -> None:
    """Too few lines for the threads: cut them into shares that depend on the shape alone."""
    shares = 2
    while shares < 64 and 2 * shares * _SHARE <= length * inner:
        shares *= 2
    step = ceiling(length, shares) * inner
    shares, stop = ceiling(length * inner, step), start + length * inner
    peaks, rests = kernels.scratch(shares * inner, np.float64), kernels.scratch(shares * inner, np.float64)
    kernels.parallel(_summarise_shares, shares, _COST * step, x, y, start, stop, step, inner, peaks, rests)
    for line in range(inner):
        peak, rest = peaks[line], rests[line]
        for other in range(line + inner, shares * inner, inner):
            peak, rest = _merge(peak, rest, peaks[other], rests[other])
        peaks[line], rests[line] = peak, math.log1p(rest)
    kernels.parallel(_write_shares, shares, _COST * step, x, y, start, stop, step, inner, peaks, rests)


def _summarise_shares(
    first: int, end: int, x: Any, y: Any, start: int, stop: int, step: int, inner: int, peaks: Any, rests: Any
) -> None:
    lanes = 2 * simd.width(x)
    for share in range(first, end):
        top, bottom = start + share * step, min(start + (share + 1) * step, stop)
        if inner == 1:
            peaks[share], rests[share] = _row_summary(x, y, top, bottom)
            continue
        for tile in range(ceiling(inner, lanes)):
            column = _tile_start(tile, lanes, inner)
            tile_peaks, tile_rests = _column_summaries(x, y, top + column, bottom, inner)
            peaks.store(share * inner + column, tile_peaks, inner)
            rests.store(share * inner + column, tile_rests, inner)


def _write_shares(
    first: int,
    end: int,
    x: Any,
    y: Any,
    start: int,
    stop: int,
    step: int,
    inner: int,
    peaks: Any,
    log_sums: Any,
) -> None:
    lanes = 2 * simd.width(x)
    top, bottom = start + first * step, min(start + end * step, stop)
    if inner == 1:
        _write_row(x, y, top, bottom, bottom, peaks[0], log_sums[0])
        return
    for tile in range(ceiling(inner, lanes)):
        column = _tile_start(tile, lanes, inner)
        tile_peaks, tile_logs = peaks.load(column, lanes, inner), log_sums.load(column, lanes, inner)
        _write_columns(
            x, y, top + column, bottom, inner, tile_peaks.astype(_computed_type(x)), tile_logs.astype(_computed_type(x))
        )
