"""How Winograd's algorithm cuts a layer into tiles, and the transforms of one tile.

A dilation of ``d`` makes ``d`` interleaved sequences. Along the last axis, a *cell* is one tile of each, so its outputs
are neighbours. With F(3, 3), a dilation of 2 and 10 outputs:

    output    0 1 2 3 4 5 6 7 8 9 . .
    tile      0 1 0 1 0 1 2 3 2 3 2 3
    cell      0 0 0 0 0 0 1 1 1 1 1 1

A *line* is all the cells at one place of the batch and of the other axes. Cells are counted through all the lines.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ort_lite._compiler.kernels.resources import local
from ort_lite._compiler.kernels.tensor import Tensor
from ort_lite._compiler.routines.contractions import toom_cook
from ort_lite._compiler.routines.contractions.blocking import ceiling, least, most
from ort_lite._compiler.routines.contractions.layer import Layer, WindowAxis
from ort_lite._compiler.routines.contractions.toom_cook import Scheme
from ort_lite._compiler.routines.control import Cell, for_loop, while_loop
from ort_lite._compiler.vectors import lanes
from ort_lite._compiler.vectors.lanes import Number
from ort_lite._compiler.vectors.trace import builder
from ort_lite._compiler.vectors.vector import FLOAT32, Vector, index, where


class Run(NamedTuple):
    """Some neighbouring cells of a line."""

    first: Vector
    count: Vector
    sample: Vector
    corner: tuple[Vector, ...]  # the place of its first output, on each axis


class Tiling(NamedTuple):
    layer: Layer
    schemes: tuple[Scheme, ...]  # for each axis. Only the last may have several parts.
    strip: int  # the columns that are computed together
    chunk: int  # the most terms that are summed in a register

    @property
    def points(self) -> int:
        return math.prod(scheme.points for scheme in self.schemes)

    @property
    def parts(self) -> int:
        return self.schemes[-1].parts

    @property
    def strips(self) -> Number:
        return ceiling(self.layer.outputs, self.strip)

    @property
    def tiles_of_cell(self) -> int:
        return self.layer.axes[-1].dilation

    @property
    def cell_length(self) -> int:
        return self.tiles_of_cell * self.schemes[-1].outputs

    @property
    def cells_of_line(self) -> Number:
        """The last ones only hold inputs, for the later parts of those before them."""
        return ceiling(self.layer.axes[-1].count, self.cell_length) + self.parts - 1

    @property
    def cells(self) -> Number:
        """Up to the last that has outputs."""
        lines = self.layer.batch * math.prod(map(_tiles_along, self.layer.axes[:-1], self.schemes))
        return lines * self.cells_of_line - (self.parts - 1)

    @contextmanager
    def runs(self, first: Number, last: Number, longest: Number) -> Iterator[Run]:
        """A loop over the cells ``first:last``."""
        cell, length = Cell(index(first)), self.cells_of_line
        with while_loop(lambda: cell.get() < last):
            line, along = _divmod(cell.get(), length)
            corner = [along * self.cell_length]
            for axis, scheme in zip(self.layer.axes[-2::-1], self.schemes[-2::-1], strict=True):
                line, tile = _divmod(line, _tiles_along(axis, scheme))
                step, phase = _divmod(tile, axis.dilation)
                corner.insert(0, step * (scheme.outputs * axis.dilation) + phase)
            count = least(least(last - cell.get(), length - along), longest)
            yield Run(cell.get(), count, line, tuple(corner))
            cell.add(count)


def _tiles_along(axis: WindowAxis, scheme: Scheme) -> Number:
    return ceiling(axis.count, scheme.outputs * axis.dilation) * axis.dilation


def _divmod(dividend: Vector, divisor: Number) -> tuple[Vector, Vector]:
    """Of positive numbers, which need none of the corrections of ``//``."""
    quotient = dividend.holding(builder().udiv(dividend.value, index(divisor).value))
    return quotient, dividend - quotient * divisor


class Grid(NamedTuple):
    """A run of channels for each place of a tile."""

    tensor: Tensor
    start: Number
    strides: tuple[Number, ...]

    @staticmethod
    def dense(tensor: Tensor, start: Number, shape: Sequence[int], pitch: Number) -> "Grid":
        return Grid(tensor, start, tuple(math.prod(shape[axis + 1 :]) * pitch for axis in range(len(shape))))

    def at(self, place: Sequence[Number], width: int) -> Tensor:
        start = self.start + sum(at * stride for at, stride in zip(place, self.strides, strict=True))
        return Tensor.over(self.tensor.window(start, width).pointer, width, FLOAT32)


class Patch(NamedTuple):
    """The inputs of a tile, whose first output is at ``corner``. ``zeros`` stands for those outside ``x``."""

    x: Tensor
    zeros: Tensor
    layer: Layer
    sample: Vector
    corner: tuple[Vector, ...]
    channel: Vector

    def at(self, place: Sequence[Number], width: int) -> Tensor:
        pixel, is_inside = self.sample, index(0) == 0
        for axis, corner, at in zip(self.layer.axes, self.corner, place, strict=True):
            position = corner * axis.stride - axis.before + at * axis.dilation
            is_inside = is_inside & (position.astype("u8") < index(_read_size(axis)).astype("u8"))
            pixel = pixel * axis.size + position
        inside = self.x.window(pixel * self.layer.pitch + self.channel, where(is_inside, width, 0))
        return Tensor.over(builder().select(is_inside.value, inside.pointer, self.zeros.pointer), width, FLOAT32)


def _read_size(axis: WindowAxis) -> Number:
    """What lies past the last window counts as 0, so that it cannot blur the outputs."""
    reach = (axis.count - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1 - axis.before
    return most(least(axis.size, reach), 0)


def transform(matrices: Sequence[toom_cook.Matrix], source: Grid | Patch, target: Grid, width: int) -> None:
    """Multiplies a tile by a matrix along each axis, for ``width`` channels."""
    shape = [matrix.shape[1] for matrix in matrices]
    *earlier, final = (axis for axis, size in enumerate(shape) if size > 1)
    for axis in earlier:
        shape[axis] = len(matrices[axis])
        between = Grid.dense(local(math.prod(shape) * width, FLOAT32), 0, shape, width)
        _transform_axis(matrices[axis], axis, shape, source.at, between.at, width)
        source = between
    _transform_axis(matrices[final], final, shape, source.at, target.at, width)


_Channels = Callable[[Sequence[Number], int], Tensor]


def _transform_axis(
    matrix: toom_cook.Matrix, axis: int, shape: Sequence[int], source: _Channels, target: _Channels, width: int
) -> None:
    vector, (made, taken) = lanes.width(FLOAT32), matrix.shape
    with loops([*shape[:axis], *shape[axis + 1 :]]) as others:
        sources = [source([*others[:axis], at, *others[axis:]], width) for at in range(taken)]
        targets = [target([*others[:axis], at, *others[axis:]], width) for at in range(made)]
        with for_loop(0, width, vector) as channel:
            results = toom_cook.transformed(matrix, [part.load(channel, vector) for part in sources])
            for part, result in zip(targets, results, strict=True):
                part.store(channel, result)


@contextmanager
def loops(counts: Sequence[Number]) -> Iterator[list[Vector]]:
    """One inside the other."""
    with ExitStack() as stack:
        yield [stack.enter_context(for_loop(0, count)) for count in counts]
