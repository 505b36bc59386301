"""Lines that lie side by side, one in each lane. A tile is a vector of such columns, and a band is a few tiles."""

import numpy as np

from ort_lite import kernels, simd
from ort_lite.kernels import Tensor
from ort_lite.ops._log_softmax.summaries import COST, SUMMANDS, UNSCALE, add_terms, logs_of
from ort_lite.ops._shared import ceiling, combine_rows, computed_type, fetch, lowest_finite, transpose
from ort_lite.simd import Vector

_BAND = 64  # the most columns in one
_BAND_SIZE = 1 << 15  # elements; a band of longer lines has fewer, so that it stays in the second cache
_SHORT_ROW = 30
_SMALL_SLAB = 128  # elements
_SLABS = 64  # that are transposed at once


@kernels.inline
def tile_lanes(x: Tensor) -> int:
    return 2 * simd.width(x)


def normalize_columns(x: Tensor, y: Tensor, length: int, inner: int) -> None:
    lanes = tile_lanes(x)
    band = min(_BAND, ceiling(_BAND_SIZE, length * lanes) * lanes)
    bands = x.size // (length * inner) * ceiling(inner, band)
    kernels.parallel(_bands, bands, COST * (length + 4) * min(band, max(inner, lanes)), x, y, length, inner, band)


def _bands(start: int, stop: int, x: Tensor, y: Tensor, length: int, inner: int, band: int) -> None:
    size = length * inner
    slab, column = start // ceiling(inner, band), start % ceiling(inner, band) * band
    for _ in range(start, stop):
        if inner <= tile_lanes(x):
            peaks, rests = column_summaries(x, y, slab * size, (slab + 1) * size, inner, size)
            write_columns(x, y, slab * size, (slab + 1) * size, inner, peaks, logs_of(rests, x))
        else:
            first = tile_start(column, tile_lanes(x), inner)
            _normalize_band(x, y, slab * size + first, (slab + 1) * size, inner, min(band, inner - first))
        column += band
        if column >= inner:
            slab, column = slab + 1, 0


def tile_start(column: int, lanes: int, columns: int) -> int:
    """The last tile overlaps its neighbour, and writes the same numbers there."""
    return max(0, min(column, columns - lanes))


def _summarise_band(x: Tensor, y: Tensor, start: int, stop: int, inner: int, columns: int, found: Tensor) -> None:
    """Puts each tile's peaks in ``found``, and its logarithms _BAND further on.

    Each pass takes all tiles, so that the end of one overlaps the start of the next.
    """
    lanes = tile_lanes(x)
    for column in range(0, columns, lanes):
        peaks, rests = column_summaries(x, y, start + tile_start(column, lanes, columns), stop, inner, columns)
        found.store(column, peaks)
        found.store(_BAND + column, rests)
    for at in range(_BAND, _BAND + columns, lanes):
        found.store(at, logs_of(found.load(at, lanes), x))


def _normalize_band(x: Tensor, y: Tensor, start: int, stop: int, inner: int, columns: int) -> None:
    lanes, found = tile_lanes(x), kernels.local(2 * _BAND, computed_type(x))
    _summarise_band(x, y, start, stop, inner, columns, found)
    for row in range(start, stop, inner):
        for column in range(0, columns, lanes):
            at = row + min(column, columns - lanes)
            y.store(at, x.load(at, lanes) - found.load(column, lanes) - found.load(_BAND + column, lanes))


def column_summaries(x: Tensor, y: Tensor, start: int, stop: int, inner: int, ahead: int) -> tuple[Vector, Vector]:
    """Of the neighbouring lines that begin at ``start``. Spare lanes read on into the next row, unused.

    It fetches their place in ``y``, and the lines that lie ``ahead`` elements on.
    """
    lanes, step = tile_lanes(x), _step(x, stop - start, inner)
    peaks = simd.full(lanes, lowest_finite(computed_type(x)), x.dtype)
    for at in range(start, stop, step):
        peaks = simd.larger(x.load(at, lanes, stop - at, -np.inf), peaks)
    if step > inner:
        peaks = _repeat_row(combine_rows(peaks, simd.larger, inner, step), inner, step)
    rests, ties = simd.full(lanes, 0, np.float64), simd.full(lanes, 0, np.float64)
    for first in range(start, stop, SUMMANDS * step):
        terms, counts = simd.full(lanes, 0, x.dtype), simd.full(lanes, 0, np.int32)
        for at in range(first, min(first + SUMMANDS * step, stop), step):
            fetch(x, at + lanes + ahead, lanes)  # a tile further, since a tile may end in the next one's first line
            fetch(y, at + lanes, lanes)
            terms, counts = add_terms(terms, counts, x.load(at, lanes, stop - at, -np.inf) - peaks)
        rests, ties = rests + terms, ties + counts
    if step > inner:
        rests, ties = combine_rows(rests, np.add, inner, step), combine_rows(ties, np.add, inner, step)
    return peaks, rests * UNSCALE + (ties - 1)


def _step(x: Tensor, size: int, inner: int) -> int:
    """The elements that one vector takes: several rows, where they are narrow and many."""
    lanes = tile_lanes(x)
    if 2 * inner <= lanes and size >= SUMMANDS * inner:
        return lanes // inner * inner
    return inner


def _repeat_row(row: Vector, inner: int, step: int) -> Vector:
    repeated = kernels.local(2 * row.lanes, row.dtype)
    for at in range(0, step, inner):
        repeated.store(at, row)
    return repeated.load(0, row.lanes)


def write_columns(x: Tensor, y: Tensor, start: int, stop: int, inner: int, peaks: Vector, log_sums: Vector) -> None:
    """Spare lanes spill into the next row, which is written after them, but never past ``stop``."""
    step = _step(x, stop - start, inner)
    if step > inner:
        peaks, log_sums = _repeat_row(peaks, inner, step), _repeat_row(log_sums, inner, step)
    for at in range(start, stop, step):
        y.store(at, x.load(at, peaks.lanes, stop - at) - peaks - log_sums, stop - at)


def are_small_slabs(x: Tensor, outer: int, length: int, inner: int) -> bool:
    """Whether lines are too short, and a slab has too few, to fill a vector."""
    largest = _SHORT_ROW if inner == 1 else _SMALL_SLAB
    return inner <= simd.width(x) <= outer and length * inner <= largest


def normalize_small_slabs(x: Tensor, y: Tensor, length: int, inner: int) -> None:
    groups = ceiling(x.size // (length * inner), _SLABS)
    kernels.parallel(_small_slabs, groups, COST * (length + 4) * inner * _SLABS, x, y, length, inner)


def _small_slabs(start: int, stop: int, x: Tensor, y: Tensor, length: int, inner: int) -> None:
    """They are transposed, so that each lane takes a slab."""
    size, transposed = length * inner, kernels.local(_SMALL_SLAB * _SLABS, computed_type(x))
    end, found = min(stop * _SLABS * size, x.size), kernels.local(2 * _BAND, computed_type(x))
    for first in range(start * _SLABS * size, end, _SLABS * size):
        slabs = min(_SLABS, (end - first) // size)
        columns = ceiling(slabs, tile_lanes(x)) * tile_lanes(x)
        transpose(transposed, 0, _SLABS, x, first, size, slabs, size)
        if inner == 1 and length > 2:  # it is quicker to write the rows from x than to transpose them back
            _summarise_band(transposed, transposed, 0, size * _SLABS, _SLABS, columns, found)
            for row in range(slabs):
                _write_short_row(x, y, first + row * length, length, end, found[row], found[_BAND + row])
        else:
            for line in range(0, inner * _SLABS, _SLABS):
                _normalize_band(transposed, transposed, line, size * _SLABS, inner * _SLABS, columns)
            transpose(y, first, size, transposed, 0, _SLABS, size, slabs)


def _write_short_row(x: Tensor, y: Tensor, at: int, length: int, end: int, peak: float, log_sum: float) -> None:
    """Spare lanes spill into the next row, which is written after them, but never past ``end``."""
    lanes, stop = simd.width(x), at + length
    while at < stop:
        y.store(at, x.load(at, lanes, end - at) - peak - log_sum, end - at)
        at += lanes
