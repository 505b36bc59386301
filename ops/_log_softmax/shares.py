"""Lines that are too few for the threads, and so are cut into shares."""

import math
from typing import NamedTuple

import numpy as np

from ort_lite import kernels
from ort_lite.kernels import Tensor
from ort_lite.ops._log_softmax.columns import column_summaries, tile_lanes, tile_start, write_columns
from ort_lite.ops._log_softmax.rows import row_summary, write_row
from ort_lite.ops._log_softmax.summaries import COST, merge
from ort_lite.ops._shared import ceiling, computed_type

_SHARE = 1 << 14  # the least elements in one


def are_few_long_lines(x: Tensor, outer: int, length: int, inner: int) -> bool:
    return outer * ceiling(inner, tile_lanes(x)) < 16 and length * inner >= 2 * _SHARE * outer


class _Shares(NamedTuple):
    """One slab, cut along its lines into shares of ``step`` elements."""

    start: int
    stop: int
    step: int
    inner: int


def share_lines(x: Tensor, y: Tensor, start: int, length: int, inner: int) -> None:
    """Of one slab. The shares depend on the shape alone."""
    wanted = 2
    while wanted < 64 and 2 * wanted * _SHARE <= length * inner:
        wanted *= 2
    shares = _Shares(start, start + length * inner, ceiling(length, wanted) * inner, inner)
    count, cost = ceiling(length * inner, shares.step), COST * shares.step
    peaks, rests = kernels.scratch(count * inner, np.float64), kernels.scratch(count * inner, np.float64)
    kernels.parallel(_summarise_shares, count, cost, x, y, shares, peaks, rests)
    log_sums = rests  # each line's result replaces the summary of its first share
    for line in range(inner):
        peak, rest = peaks[line], rests[line]
        for other in range(line + inner, count * inner, inner):
            peak, rest = merge(peak, rest, peaks[other], rests[other])
        peaks[line], log_sums[line] = peak, math.log1p(rest)
    kernels.parallel(_write_shares, count, cost, x, y, shares, peaks, log_sums)


def _summarise_shares(
    first: int, end: int, x: Tensor, y: Tensor, shares: _Shares, peaks: Tensor, rests: Tensor
) -> None:
    lanes, inner = tile_lanes(x), shares.inner
    for share in range(first, end):
        start = shares.start + share * shares.step
        stop = min(start + shares.step, shares.stop)
        if inner == 1:
            peaks[share], rests[share] = row_summary(x, y, start, stop)
            continue
        for next_column in range(0, inner, lanes):
            column = tile_start(next_column, lanes, inner)
            tile_peaks, tile_rests = column_summaries(x, y, start + column, stop, inner, lanes)
            peaks.store(share * inner + column, tile_peaks, inner)
            rests.store(share * inner + column, tile_rests, inner)


def _write_shares(first: int, end: int, x: Tensor, y: Tensor, shares: _Shares, peaks: Tensor, log_sums: Tensor) -> None:
    lanes, inner = tile_lanes(x), shares.inner
    start, stop = shares.start + first * shares.step, min(shares.start + end * shares.step, shares.stop)
    if inner == 1:
        write_row(x, y, start, stop, stop, peaks[0], log_sums[0])
        return
    for next_column in range(0, inner, lanes):
        column = tile_start(next_column, lanes, inner)
        tile_peaks = peaks.load(column, lanes, inner).astype(computed_type(x))
        tile_logs = log_sums.load(column, lanes, inner).astype(computed_type(x))
        write_columns(x, y, start + column, stop, inner, tile_peaks, tile_logs)
