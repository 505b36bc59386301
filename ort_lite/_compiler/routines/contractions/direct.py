"""Any layer, as a product of its windows and its packed weights ``[groups, panels, taps * channels, 16]``.

The result is cut into parts for the threads, and a part into tiles for the cache. With 784 rows and 512 columns:

    for each of 8 by 4 parts, on the threads:           98 rows and 128 columns, in whole blocks of registers
        for each of its tiles:
            list the addresses of the rows' windows     ``indirection``
            for each group: tile = windows @ weights    ``microkernel``
            epilogue(tile)

Rows run on from one image to the next, so small images leave no registers idle.
"""

import math
from typing import NamedTuple

from ort_lite._base.element_types import DType
from ort_lite._compiler.kernels.resources import parallel, scratch
from ort_lite._compiler.kernels.tensor import Tensor
from ort_lite._compiler.routines.contractions.blocking import (
    PANEL,
    Blocks,
    RegisterBlock,
    ceiling,
    columns_for_one_row,
    is_fixed,
    least,
    most,
    register_block,
    rounded_up,
)
from ort_lite._compiler.routines.contractions.indirection import Reading, Windows
from ort_lite._compiler.routines.contractions.layer import Epilogue, Layer
from ort_lite._compiler.routines.contractions.microkernel import Indirect, Matrix, Panels, Prefetches, multiply
from ort_lite._compiler.routines.control import Cell, for_loop, while_loop
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.lanes import Number
from ort_lite._compiler.vectors.vector import FLOAT64, Vector, index, where

_LEAST_PART = 1 << 18  # multiplications, which take a few microseconds
_COST_OF_A_PART = 1 << 16  # so high that each becomes a task
_WEIGHT_IN_ROWS = 8  # to fetch a weight takes about as long as to multiply so many rows by it


class _Span(NamedTuple):
    """Rows or columns, counted in strips. A strip has whole blocks of registers, and of columns whole panels too."""

    start: Number
    stop: Number

    @property
    def count(self) -> Number:
        return self.stop - self.start

    def share(self, number: Number, shares: Number) -> "_Span":
        return _Span(*(self.start + self.count * edge // shares for edge in (number, number + 1)))


class _Grid(NamedTuple):
    """The result, in strips. No strip has columns of two groups."""

    layer: Layer
    block: RegisterBlock

    @property
    def strip_columns(self) -> int:
        return math.lcm(self.block.columns, PANEL)

    @property
    def strips_in_a_group(self) -> Number:
        return ceiling(self.layer.outputs, self.strip_columns)

    @property
    def down(self) -> _Span:
        return _Span(0, ceiling(self.layer.rows, self.block.rows))

    @property
    def across(self) -> _Span:
        return _Span(0, self.layer.groups * self.strips_in_a_group)

    def row(self, strip: Number) -> Number:
        return least(strip * self.block.rows, self.layer.rows)

    def column(self, strip: Number) -> Number:
        group, inside = divmod(strip, self.strips_in_a_group)
        return group * self.layer.outputs + inside * self.strip_columns


@trace.inline
def direct(x: Tensor, weights: Tensor, layer: Layer, epilogue: Epilogue, *, reading: Reading, blocks: Blocks) -> None:
    grid = _Grid(layer, _register_block(layer, x.dtype))
    down, across = _parts(grid, blocks)
    arguments = x, weights, grid, epilogue, down, across
    parallel(_compute_parts, down * across, _COST_OF_A_PART, *arguments, reading=reading, blocks=blocks)


def _register_block(layer: Layer, dtype: DType) -> RegisterBlock:
    target = trace.current().unit.target
    block, wide = register_block(target, dtype, layer.outputs), columns_for_one_row(target, dtype)
    may_be_one_row = not layer.axes and (not is_fixed(layer.batch) or layer.batch == 1)
    is_narrow = is_fixed(layer.outputs) and layer.outputs < wide
    return block._replace(for_one_row=wide) if may_be_one_row and not is_narrow else block


def _parts(grid: _Grid, blocks: Blocks) -> tuple[Vector, Vector]:
    """How many there are down and across. Both are powers of two, which the usual counts of threads share evenly."""
    layer, down, across = grid.layer, Cell(1), Cell(1)
    depth = layer.taps * layer.channels
    work = math.prod(index(size).astype(FLOAT64) for size in (layer.rows + _WEIGHT_IN_ROWS, depth, layer.columns))

    def can_halve(span: _Span, parts: Cell) -> Vector:
        return span.count >= 2 * parts.get()

    def goes_on() -> Vector:
        parts = down.get() * across.get()
        can_be_cut = can_halve(grid.down, down) | can_halve(grid.across, across)
        return can_be_cut & (parts < blocks.parts) & (work >= 2 * _LEAST_PART * parts)

    with while_loop(goes_on):
        # A part reads its rows' inputs and its columns' weights. Halve the larger, unless tiles cut the rows anyway.
        rows, columns = layer.rows // down.get(), layer.columns // across.get()
        prefers_rows = (rows >= 2 * blocks.rows) | (rows >= layer.taps * columns)
        halves_rows = can_halve(grid.down, down) & (prefers_rows | ~can_halve(grid.across, across))
        down.add(where(halves_rows, down.get(), 0))
        across.add(where(halves_rows, 0, across.get()))
    return down.get(), across.get()


@trace.inline
def _compute_parts(
    first: Vector,
    last: Vector,
    x: Tensor,
    weights: Tensor,
    grid: _Grid,
    epilogue: Epilogue,
    down: Vector,
    across: Vector,
    *,
    reading: Reading,
    blocks: Blocks,
) -> None:
    layer = grid.layer
    height = least(ceiling(blocks.rows, grid.block.rows), ceiling(grid.down.count, down))
    strip = least(grid.strip_columns, layer.outputs)
    width = least(ceiling(blocks.columns, strip), grid.across.count)
    windows = Windows(x, layer, reading, height * grid.block.rows)
    pitch = rounded_up(width * strip, PANEL) + PANEL  # a group's last block may write past its columns
    tile = scratch(height * grid.block.rows * pitch, x.dtype)
    streams_rows = reading is Reading.ROWS and blocks.keeps_weights
    with for_loop(first, last) as part:
        part_down, part_across = grid.down.share(part // across, down), grid.across.share(part % across, across)
        tiles_down, tiles_across = ceiling(part_down.count, height), ceiling(part_across.count, width)
        with for_loop(0, tiles_down) as number:
            top, bottom = map(grid.row, part_down.share(number, tiles_down))
            left = windows.rows(top, bottom - top)
            results = tuple(Matrix(array, top * layer.columns, layer.columns) for array in epilogue.arrays)
            ahead = Prefetches(results, _next_rows(x, layer, top, bottom) if streams_rows else None)
            with for_loop(0, tiles_across) as number:
                start, stop = map(grid.column, part_across.share(number, tiles_across))
                fill(Matrix(tile, 0, pitch), left, windows.length, weights, layer, bottom - top, start, stop, ahead)
                epilogue(tile, pitch, top, bottom - top, start, stop - start)


def _next_rows(x: Tensor, layer: Layer, top: Vector, bottom: Vector) -> Tensor:
    return x[bottom * layer.pitch : (2 * bottom - top) * layer.pitch]


def fill(
    tile: Matrix,
    left: Matrix | Indirect,
    length: Number,
    weights: Tensor,
    layer: Layer,
    rows: Number,
    start: Number,
    stop: Number,
    prefetches: Prefetches | None = None,
) -> None:
    """With the result's columns ``start:stop``, of rows that ``Windows`` gave. It may write 15 columns more.

    In its group, ``start`` is a multiple of 16 and of the register block's columns. So is ``stop``, or it is the end.
    """
    block = _register_block(layer, weights.dtype)

    def multiply_group(group: Number, first: Number, last: Number) -> None:
        panel = group * ceiling(layer.outputs, PANEL) + (first - group * layer.outputs) // PANEL
        panels = Panels.packed(weights, layer.taps * layer.channels, panel)
        channels, ahead = left.moved(group * layer.channels), prefetches and prefetches.moved(first)
        multiply(tile.moved(first - start), channels, panels, rows, length, last - first, block, prefetches=ahead)

    if is_fixed(layer.groups) and layer.groups == 1:
        multiply_group(0, start, stop)
        return
    with for_loop(start // layer.outputs, ceiling(stop, layer.outputs)) as group:
        multiply_group(group, most(group * layer.outputs, start), least((group + 1) * layer.outputs, stop))
