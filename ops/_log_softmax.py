"""LogSoftmax."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from ort_lite import Builder, TensorSpec, kernels, onnx_op, simd
from ort_lite.kernels import Output, Tensor
from ort_lite.ops._shared import LINE, Float, ceiling, checked_axis, computed_type, lowest_finite, transpose, where
from ort_lite.simd import Vector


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


# The kernel sees x as [outer, length, inner]. A line is the elements along the axis: a row if inner is 1, and
# otherwise a column of a slab, which is one [length, inner] matrix. A tile is a vector of neighbouring columns.
#
# A line's summary is its peak (its maximum), and its rest: the sum of exp(x - peak), less 1. Elements that tie with
# the peak are counted and not summed. A peak is never under the lowest finite number, so a stretch of -inf has
# the rest -1 and adds nothing when it is merged, while a whole line of them ends as NaN.

_COST = 4  # of one element
_BLOCK = 2048  # elements of a row that stay in the first cache between passes
_SHARE = 1 << 14  # the least elements in one thread's share of a line
_SUMMANDS = 16  # added in a lane before its sum moves to float64
_LEVEL = -32  # terms are scaled up by this power of two, so that a million tiny ones still count
_UNSCALE = 2.0**_LEVEL
_MODERATE = 10_000  # the size of a peak whose own level add_exp can take
_GROUP = 8  # rows that share one vector logarithm
_ABREAST = 4  # rows that share one wide vector
_MOST_ABREAST = 24  # registers in such a row; a longer sum in float32 could lose too much
_SHORT = 30  # rows up to this long are transposed into columns, which need no sum across lanes
_SMALL_SLAB = 128  # elements in a slab that is transposed likewise


@log_softmax.kernel
def _resize(x: Tensor, out: Output, *, axis: int) -> None:
    along = checked_axis(axis, x.ndim)
    y = out.allocate(x.shape)
    if y.size == 0:
        return
    outer, length, inner = math.prod(x.shape[:along]), x.shape[along], math.prod(x.shape[along + 1 :])
    lanes = 2 * simd.width(x)
    tiles = ceiling(inner, lanes)
    has_few_long_lines = outer * tiles < 16 and length * inner >= 2 * _SHARE * outer
    has_many_small_slabs = 1 < inner <= lanes // 2 and outer >= lanes // 2 and length * inner <= _SMALL_SLAB
    if has_few_long_lines:
        for slab in range(outer):
            _share_lines(x, y, slab * length * inner, length, inner)
    elif has_many_small_slabs:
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
def _add_terms(terms: Vector | int, ties: Vector | int, below: Vector) -> tuple[Vector, Vector]:
    is_tie = below == 0
    return simd.add_exp(terms, where(is_tie, -np.inf, below), _LEVEL), ties + is_tie.astype(np.int32)


@kernels.inline
def _log_sums(rests: Vector, x: Tensor) -> Vector:
    return cast(Vector, np.log1p(rests.astype(computed_type(x))))


def _merge(peak: float, rest: float, other_peak: float, other_rest: float) -> tuple[float, float]:
    if other_peak > peak:
        return other_peak, other_rest + (rest + 1) * math.exp(peak - other_peak)
    return peak, rest + (other_rest + 1) * math.exp(other_peak - peak)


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
        wide_terms, wide_ties = _add_terms(0, 0, x.load(peak_chunk, chunk) - peak)
        rests, ties = rests + simd.fold(wide_terms, np.add, width), simd.fold(wide_ties, np.add, width)
    for at in range(ragged, stop, width):
        terms, ties = _add_terms(0, ties, x.load(at, width, stop - at, -np.inf) - peak)
        rests += terms
    level, peak_term = _level_and_term(simd.full(1, peak if is_moderate else 0, x.dtype))
    rests = rests * (peak_term * _UNSCALE)
    rests = _add_chunks(rests, x, y, start, min(peak_chunk, ragged), level)
    rests = _add_chunks(rests, x, y, peak_chunk + chunk, ragged, level)
    return simd.total(rests) / peak_term + (simd.total(ties) - 1)


def _add_chunks(totals: Vector, x: Tensor, y: Tensor, start: int, stop: int, level: float) -> Vector:
    """Add ``exp(x) / 2**level`` over whole chunks to the float64 ``totals``."""
    chunk = 4 * totals.lanes
    while start < stop:
        sums = simd.full(chunk // 2, 0, x.dtype)  # a whole chunk of sums would spill from the registers
        end = min(start + _SUMMANDS * sums.lanes, stop)
        while start < end:
            sums = simd.add_exp(sums, x.load(start, chunk), level)
            _fetch_ahead(x, y, start, chunk)
            start += chunk
        totals += simd.fold(sums, np.add, totals.lanes)
    return totals


@kernels.inline
def _level_and_term(peak: Vector) -> tuple[float, float]:
    """The power of two to take terms against, and the peak's own term at that level."""
    level = simd.lane(np.rint(peak * math.log2(math.e)) + _LEVEL, 0)
    return level, simd.lane(simd.add_exp(0, peak, level), 0)


@kernels.inline
def _fetch_ahead(x: Tensor, y: Tensor, start: int, lanes: int) -> None:
    """The other two passes wait on memory, and the exponentials do not, so they fetch for them."""
    for offset in range(0, lanes, LINE // x.itemsize):
        x.prefetch(start + offset + _BLOCK)
        y.prefetch(start + offset)


def _write_row(x: Tensor, y: Tensor, start: int, stop: int, end: int, peak: float, log_sum: float) -> None:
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


def _short_rows(start: int, stop: int, x: Tensor, y: Tensor, length: int) -> None:
    lanes = 2 * simd.width(x)
    transposed, summaries = kernels.local(_SHORT * lanes, computed_type(x)), kernels.local(2 * lanes, computed_type(x))
    end = min(stop * lanes * length, x.size)
    for first in range(start * lanes * length, end, lanes * length):
        rows = min(lanes, (end - first) // length)
        transpose(transposed, 0, lanes, x, first, length, rows, length)
        peaks, rests = _column_summaries(transposed, transposed, 0, length * lanes, lanes)
        summaries.store(0, peaks)
        summaries.store(lanes, _log_sums(rests, x))
        for row in range(rows):
            at = first + row * length
            _write_row(x, y, at, at + length, end, summaries[row], summaries[lanes + row])


def _small_slabs(start: int, stop: int, x: Tensor, y: Tensor, length: int, inner: int) -> None:
    """A slab's few lines would not fill a vector, so each lane takes a slab."""
    lanes, size = 2 * simd.width(x), length * inner
    transposed = kernels.local(_SMALL_SLAB * lanes, computed_type(x))
    for first in range(start * lanes * size, min(stop * lanes * size, x.size), lanes * size):
        slabs = min(lanes, (x.size - first) // size)
        transpose(transposed, 0, lanes, x, first, size, slabs, size)
        for at in range(0, inner * lanes, lanes):
            peaks, rests = _column_summaries(transposed, transposed, at, size * lanes, inner * lanes)
            log_sums = _log_sums(rests, x)
            _write_columns(transposed, transposed, at, size * lanes, inner * lanes, peaks, log_sums)
        transpose(y, first, size, transposed, 0, lanes, size, slabs)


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
                terms, ties = _add_terms(terms, ties, _load_abreast(x, top + row, stop, length, at) - own)
                x.prefetch((top + row + group) * length + _ABREAST * at)
            ties = (_fold_rows(ties, np.add) - 1).astype(terms.dtype)
            rests.store(row, _fold_rows(terms, np.add) * _UNSCALE + ties)
        rests.store(0, _log_sums(rests.load(0, group, rows), x))
        for row in range(rows):
            at = (top + row) * length
            _write_row(x, y, at, at + length, stop * length, peaks[row], rests[row])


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
    places, group = kernels.local(_GROUP, np.int64), min(_GROUP, _BLOCK // length)
    for top in range(start, stop, group):
        first, rows = top * length, min(group, stop - top)
        for row in range(rows):
            peaks[row], places[row] = _find_peak(x, first + row * length, first + (row + 1) * length)
        for row in range(rows):
            rests[row] = _find_rest(x, y, first + row * length, first + (row + 1) * length, peaks[row], places[row])
        rests.store(0, _log_sums(rests.load(0, _GROUP, rows), x))
        for row in range(rows):
            at = first + row * length
            _write_row(x, y, at, at + length, stop * length, peaks[row], rests[row])


def _row_summary(x: Tensor, y: Tensor, start: int, stop: int) -> tuple[float, float]:
    peak, rest = lowest_finite(computed_type(x)), -1.0
    for at in range(start, stop, _BLOCK):
        end = min(at + _BLOCK, stop)
        own, place = _find_peak(x, at, end)
        peak, rest = _merge(peak, rest, np.float64(own), _find_rest(x, y, at, end, own, place))
    return peak, rest


def _long_rows(start: int, stop: int, x: Tensor, y: Tensor, length: int) -> None:
    for at in range(start * length, stop * length, length):
        peak, rest = _row_summary(x, y, at, at + length)
        _write_row(x, y, at, at + length, stop * length, peak, math.log1p(rest))


def _column_summaries(x: Tensor, y: Tensor, start: int, stop: int, inner: int) -> tuple[Vector, Vector]:
    """Of the neighbouring lines that begin at ``start``. Spare lanes read on into the next row, unused."""
    lanes, step = 2 * simd.width(x), _step(x, stop - start, inner)
    peaks = simd.full(lanes, lowest_finite(computed_type(x)), x.dtype)
    for at in range(start, stop, step):
        peaks = simd.larger(x.load(at, lanes, stop - at, -np.inf), peaks)
    if step > inner:
        peaks = _repeat_row(_combine_rows(peaks, simd.larger, inner, step), inner, step)
    rests, ties = simd.full(lanes, 0, np.float64), simd.full(lanes, 0, np.float64)
    for first in range(start, stop, _SUMMANDS * step):
        terms, counts = simd.full(lanes, 0, x.dtype), simd.full(lanes, 0, np.int32)
        for at in range(first, min(first + _SUMMANDS * step, stop), step):
            x.prefetch(at + 2 * lanes)
            y.prefetch(at + lanes)
            terms, counts = _add_terms(terms, counts, x.load(at, lanes, stop - at, -np.inf) - peaks)
        rests, ties = rests + terms, ties + counts
    if step > inner:
        rests, ties = _combine_rows(rests, np.add, inner, step), _combine_rows(ties, np.add, inner, step)
    return peaks, rests * _UNSCALE + (ties - 1)


def _step(x: Tensor, size: int, inner: int) -> int:
    """The elements that one vector takes: several rows, where they are narrow and many."""
    lanes = 2 * simd.width(x)
    if 2 * inner <= lanes and size >= _SUMMANDS * inner:
        return lanes // inner * inner
    return inner


def _combine_rows(rows: Vector, combine: Callable[..., Any], inner: int, step: int) -> Vector:
    """The result is in the first ``inner`` lanes."""
    spread = kernels.local(2 * rows.lanes, rows.dtype)
    spread.store(0, simd.join((rows, rows)))
    for at in range(inner, step, inner):
        rows = combine(spread.load(at, rows.lanes), rows)
    return rows


def _repeat_row(row: Vector, inner: int, step: int) -> Vector:
    repeated = kernels.local(2 * row.lanes, row.dtype)
    for at in range(0, step, inner):
        repeated.store(at, row)
    return repeated.load(0, row.lanes)


def _write_columns(x: Tensor, y: Tensor, start: int, stop: int, inner: int, peaks: Vector, log_sums: Vector) -> None:
    """Spare lanes spill into the next row, which is written after them, but never past ``stop``."""
    step = _step(x, stop - start, inner)
    if step > inner:
        peaks, log_sums = _repeat_row(peaks, inner, step), _repeat_row(log_sums, inner, step)
    for at in range(start, stop, step):
        y.store(at, x.load(at, peaks.lanes, stop - at) - peaks - log_sums, stop - at)


def _columns(start: int, stop: int, x: Tensor, y: Tensor, length: int, inner: int, group: int) -> None:
    lanes = 2 * simd.width(x)
    tiles = ceiling(inner, lanes)
    slab, tile = divmod(start * group, tiles)
    for _ in range(start * group, stop * group):
        at, end = slab * length * inner + _tile_start(tile, lanes, inner), (slab + 1) * length * inner
        peaks, rests = _column_summaries(x, y, at, end, inner)
        _write_columns(x, y, at, end, inner, peaks, _log_sums(rests, x))
        tile += 1
        if tile == tiles:
            slab, tile = slab + 1, 0


def _tile_start(tile: int, lanes: int, inner: int) -> int:
    """The last tile overlaps its neighbour, and writes the same numbers there."""
    return max(0, min(tile * lanes, inner - lanes))


class _Shares(NamedTuple):
    """One slab, cut along its lines into shares of ``step`` elements."""

    start: int
    stop: int
    step: int
    inner: int


def _share_lines(x: Tensor, y: Tensor, start: int, length: int, inner: int) -> None:
    """Too few lines for the threads: cut them into shares that depend on the shape alone."""
    wanted = 2
    while wanted < 64 and 2 * wanted * _SHARE <= length * inner:
        wanted *= 2
    shares = _Shares(start, start + length * inner, ceiling(length, wanted) * inner, inner)
    count, cost = ceiling(length * inner, shares.step), _COST * shares.step
    peaks, rests = kernels.scratch(count * inner, np.float64), kernels.scratch(count * inner, np.float64)
    kernels.parallel(_summarise_shares, count, cost, x, y, shares, peaks, rests)
    log_sums = rests  # each line's result replaces the summary of its first share
    for line in range(inner):
        peak, rest = peaks[line], rests[line]
        for other in range(line + inner, count * inner, inner):
            peak, rest = _merge(peak, rest, peaks[other], rests[other])
        peaks[line], log_sums[line] = peak, math.log1p(rest)
    kernels.parallel(_write_shares, count, cost, x, y, shares, peaks, log_sums)


def _summarise_shares(
    first: int, end: int, x: Tensor, y: Tensor, shares: _Shares, peaks: Tensor, rests: Tensor
) -> None:
    lanes, inner = 2 * simd.width(x), shares.inner
    for share in range(first, end):
        start = shares.start + share * shares.step
        stop = min(start + shares.step, shares.stop)
        if inner == 1:
            peaks[share], rests[share] = _row_summary(x, y, start, stop)
            continue
        for tile in range(ceiling(inner, lanes)):
            column = _tile_start(tile, lanes, inner)
            tile_peaks, tile_rests = _column_summaries(x, y, start + column, stop, inner)
            peaks.store(share * inner + column, tile_peaks, inner)
            rests.store(share * inner + column, tile_rests, inner)


def _write_shares(first: int, end: int, x: Tensor, y: Tensor, shares: _Shares, peaks: Tensor, log_sums: Tensor) -> None:
    lanes, inner = 2 * simd.width(x), shares.inner
    start, stop = shares.start + first * shares.step, min(shares.start + end * shares.step, shares.stop)
    if inner == 1:
        _write_row(x, y, start, stop, stop, peaks[0], log_sums[0])
        return
    for tile in range(ceiling(inner, lanes)):
        column = _tile_start(tile, lanes, inner)
        tile_peaks = peaks.load(column, lanes, inner).astype(computed_type(x))
        tile_logs = log_sums.load(column, lanes, inner).astype(computed_type(x))
        _write_columns(x, y, start + column, stop, inner, tile_peaks, tile_logs)
