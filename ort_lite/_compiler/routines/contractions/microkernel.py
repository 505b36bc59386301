"""Multiplies rows by packed weights, into a tile. It is serial, and takes no memory.

The weights ``[depth, columns]`` are packed as ``[panels, depth, 16]``. With blocks of 2 rows and 16 columns:

    for each chunk of the depth:            whose weights for a block stay in the L1 cache
        for each 16 columns:
            for each 2 rows:
                for k in the chunk:         sums[0] += left[0, k] * panel[k]; sums[1] += left[1, k] * panel[k]
                tile[rows, columns] += sums

Each chunk's sums start from 0, which keeps the error small. The chunks depend on the depth alone, so a result does not
depend on where in a tile it lies.
"""

from typing import NamedTuple

import numpy as np

from ort_lite._compiler.kernels.tensor import Tensor
from ort_lite._compiler.routines.contractions.blocking import (
    PANEL,
    RegisterBlock,
    ceiling,
    is_fixed,
    least,
    most,
    register_block,
    rounded_up,
)
from ort_lite._compiler.routines.control import Cell, for_loop, subroutine, when
from ort_lite._compiler.vectors import lanes, trace
from ort_lite._compiler.vectors.lanes import Number
from ort_lite._compiler.vectors.trace import POINTER, builder
from ort_lite._compiler.vectors.vector import Vector, constant, convert, fma, index, where

CHUNK = 256  # the most terms that are summed in a register


class Matrix(NamedTuple):
    """Element ``[r, c]`` is ``tensor[start + r * pitch + c]``."""

    tensor: Tensor
    start: Number
    pitch: Number

    @property
    def runs(self) -> int:
        return 1

    def run_of(self, row: Number, run: Number, length: Number, dtype: np.dtype) -> Tensor:
        return self.tensor.window(self.start + row * self.pitch, length)


class Indirect(NamedTuple):
    """Each row is ``runs`` pieces, end to end. One lies ``start`` elements past ``addresses[run * pitch + row]``."""

    addresses: Tensor
    start: Number
    pitch: Number
    runs: Number

    def run_of(self, row: Number, run: Number, length: Number, dtype: np.dtype) -> Tensor:
        pointer = builder().inttoptr(self.addresses[run * self.pitch + row].value, POINTER)
        return Tensor.over(pointer, self.start + length, dtype).window(self.start, length)


class Panels(NamedTuple):
    """Weights. Element ``[k, c]`` is ``tensor[start + c // 16 * pitch + k * 16 + c % 16]``."""

    tensor: Tensor
    start: Number
    pitch: Number

    @staticmethod
    def packed(tensor: Tensor, depth: Number, first: Number = 0) -> "Panels":
        """Of a tensor ``[panels, depth, 16]``, from its panel ``first`` on."""
        return Panels(tensor, index(first * depth * PANEL), depth * PANEL)

    def position(self, k: Number, column: Number) -> Number:
        return self.start + column // PANEL * self.pitch + k * PANEL + column % PANEL


def multiply(
    tile: Matrix,
    left: Matrix | Indirect,
    weights: Panels,
    rows: Number,
    length: Number,
    columns: Number,
    block: RegisterBlock | None = None,
    chunk: int = CHUNK,
) -> None:
    """``tile[:rows, :columns] = left[:rows] @ weights[:, :columns]``, where each run of ``left`` has this ``length``.

    It reads and writes no other rows, but may write the tile's columns up to the next multiple of 16. Calls share
    their machine code if their ``int``s agree, so pass ``index(number)`` for one that differs.
    """
    block = block or register_block(trace.current().unit.target, tile.tensor.dtype, columns)
    tile, left, weights = (part._replace(start=index(part.start)) for part in (tile, left, weights))
    _multiply(tile, left, weights, (length,), rows, columns, block=block, most_terms=chunk)


class _Chunk(NamedTuple):
    """The elements ``start:stop`` of the runs ``first_run:last_run``, each of which has ``length``."""

    first_run: Number
    last_run: Number
    start: Number
    stop: Number
    length: Number


@subroutine
def _multiply(
    tile: Matrix,
    left: Matrix | Indirect,
    weights: Panels,
    run: tuple[Number],
    rows: Vector,
    columns: Vector,
    *,
    block: RegisterBlock,
    most_terms: int,
) -> None:
    builder().function.attributes.add("noinline")  # its loops need every register
    (length,) = run
    parts = most(ceiling(length, most_terms), 1)
    part = most(rounded_up(ceiling(length, parts), _unrolling(length)), 1)
    together = most(most_terms // part, 1)
    with for_loop(0, left.runs, together) as first_run, for_loop(0, most(length, 1), part) as start:
        last_run = first_run + 1 if is_fixed(together) and together == 1 else least(first_run + together, left.runs)
        span = (0, length) if is_fixed(parts) and parts == 1 else (start, least(start + part, length))
        chunk = _Chunk(first_run, last_run, *span, length)
        next_k = (last_run - 1) * length + chunk.stop
        wide = columns if block.tail == block.columns else _in_wide_blocks(columns, block, tile)
        for first, last, width in [(0, wide, block.columns), (wide, columns, block.tail)][: len({*block[1:]})]:
            with for_loop(first, last, width) as column:
                following = weights.position(first_run * length + chunk.start, column + width)
                ahead = where(column + width < columns, following, weights.position(next_k, 0))
                strip = tile._replace(start=tile.start + column)
                panels = weights._replace(start=weights.position(0, column))
                _multiply_strip(strip, left, panels, chunk, rows, ahead, block.rows, width)


def _in_wide_blocks(columns: Vector, block: RegisterBlock, tile: Matrix) -> Vector:
    """The columns that fill all the registers of their blocks."""
    return (columns + lanes.width(tile.tensor) - 1) // block.columns * block.columns


def _unrolling(length: Number) -> int:
    return next((count for count in (4, 3, 2) if is_fixed(length) and length % count == 0), 2)


def _multiply_strip(
    tile: Matrix,
    left: Matrix | Indirect,
    weights: Panels,
    chunk: _Chunk,
    rows: Vector,
    ahead: Vector,
    height: int,
    width: int,
) -> None:
    """All the rows, by one block of columns. Meanwhile it fetches the next block's weights, from ``ahead`` on."""
    dtype, unrolling = tile.tensor.dtype, _unrolling(chunk.length)
    vector = lanes.width(dtype)
    columns = range(0, width, vector)
    fetched, pace = Cell(ahead), least(ceiling(unrolling * PANEL * height, most(rows, 1)), unrolling * PANEL)
    with for_loop(0, rows, height) as top:
        sums = [[Cell(constant(0, dtype, vector)) for _ in columns] for _ in range(height)]
        # A block that reaches past the last row repeats it.
        numbers = [top, *(least(top + row, rows - 1) for row in range(1, height))]
        with for_loop(chunk.first_run, chunk.last_run) as run:
            sources = [left.run_of(number, run, chunk.length, dtype) for number in numbers]
            origin = weights.position(run * chunk.length, 0)

            def add_term(k: Vector) -> None:
                at = origin + k * PANEL
                factors = [weights.tensor.load(at + c // PANEL * weights.pitch + c % PANEL, vector) for c in columns]
                for source, row in zip(sources, sums, strict=True):
                    element = convert(source[k], dtype, vector)
                    for factor, total in zip(factors, row, strict=True):
                        total.set(fma(element, factor, total.get()))

            with for_loop(chunk.start, chunk.stop - (unrolling - 1), unrolling) as k:
                for panel in range(ceiling(width, PANEL)):
                    weights.tensor.prefetch(fetched.get() + panel * weights.pitch)
                fetched.add(pace)
                for step in range(unrolling):
                    add_term(k + step)
            if not is_fixed(chunk.length) or chunk.length % unrolling:
                with when((index(chunk.stop - chunk.start) & 1) != 0):
                    add_term(index(chunk.stop - 1))
        _store(tile, top, rows, sums, (chunk.first_run | chunk.start) != 0)


def _store(tile: Matrix, top: Vector, rows: Vector, sums: list[list[Cell]], is_added: Vector) -> None:
    for number, row in enumerate(sums):
        with when(top + number < rows, likely=True):
            vector = row[0].get().lanes
            origin = tile.start + (top + number) * tile.pitch
            with when(is_added):
                for at, total in enumerate(row):
                    total.add(tile.tensor.load(origin + at * vector, vector))
            for at, total in enumerate(row):
                tile.tensor.store(origin + at * vector, total.get())
