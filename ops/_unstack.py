"""Unstack."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ort_lite import Builder, TensorSpec, kernels, onnx_op, require, simd
from ort_lite.kernels import Tensor, Variadic
from ort_lite.ops._shared import PIECE, Element, ceiling, checked_axis, copy_slice, is_word

_MOST_OUTPUTS = 65536


@onnx_op("ai.ortlite::Unstack")
def unstack(x: NDArray[Element], *, axis: int = 0, num: int | None = None) -> list[NDArray[Element]]:
    """One output for each position along ``axis``. ``num`` repeats their count, for shape inference."""
    slices = np.moveaxis(x, checked_axis(axis, x.ndim), 0)
    _check_count(len(slices), num, len(slices))
    return [slices[position, ...] for position in range(len(slices))]


def _check_count(length: int, num: int | None, outputs: int) -> None:
    if num is not None:
        require(length == num, "num is {}, but must be the axis length, {}", num, length)
    require(length == outputs, "the node has {} outputs, but must have the axis length, {}", outputs, length)


@unstack.shape
def _shape(x: TensorSpec, *, axis: int, num: int | None, output_count: int | None) -> Any:
    if num is not None:
        require(1 <= num <= _MOST_OUTPUTS, "num is {}, but must be from 1 to {}", num, _MOST_OUTPUTS)
        if x.dims is None:
            return [None] * num
    along = checked_axis(axis, x.ndim)
    length = x.shape[along]
    _check_count(length, num, output_count or length)
    count = num or output_count or length
    require(count <= _MOST_OUTPUTS, "the axis length is {}, but must be at most {}", count, _MOST_OUTPUTS)
    return [x.shape[:along] + x.shape[along + 1 :]] * count


@unstack.standard
def _standard(graph: Builder, x: Any, *, axis: int, output_count: int) -> Any:
    sizing = {"num_outputs": output_count} if graph.opset >= 18 else {}
    parts = graph.call("Split", x, axis=axis, outputs=output_count, **sizing)
    if graph.opset < 13:
        return [graph.call("Squeeze", part, axes=[axis]) for part in parts]
    axes = graph.constant([axis], np.int64)
    return [graph.call("Squeeze", part, axes) for part in parts]


_ROWS_AN_ITEM = 64


@unstack.kernel(untyped=("x",))
def _resize(x: Tensor, outs: Variadic, *, axis: int, num: int | None) -> None:
    along = checked_axis(axis, x.ndim)
    before, planes, after = x.shape[:along], x.shape[along], x.shape[along + 1 :]
    _check_count(planes, num, len(outs))
    shape = before + after
    for plane in range(planes):
        outs.allocate(plane, shape)
    if x.size == 0:
        return
    rows, size = math.prod(before), math.prod(after) * x.itemsize
    if planes == 1:  # a plain copy
        rows, size = 1, rows * size
    if is_word(size):
        kernels.parallel(_split_rows, ceiling(rows, _ROWS_AN_ITEM), _ROWS_AN_ITEM * planes, x, outs, rows, size)
    else:
        pieces = ceiling(size, PIECE)
        kernels.parallel(_split_slices, rows * planes * pieces, min(size, PIECE) // 4 + 8, x, outs, size, pieces)


def _split_rows(start: int, stop: int, x: Tensor, outs: Variadic, rows: int, size: int) -> None:
    top, bottom = start * _ROWS_AN_ITEM, min(stop * _ROWS_AN_ITEM, rows)
    if size == 1:
        _split_words(top, bottom, x.view(np.uint8), outs)
    elif size == 2:
        _split_words(top, bottom, x.view(np.uint16), outs)
    elif size == 4:
        _split_words(top, bottom, x.view(np.uint32), outs)
    else:
        _split_words(top, bottom, x.view(np.uint64), outs)


def _split_words(top: int, bottom: int, source: Tensor, outs: Variadic) -> None:
    """Each row of the input holds one word for each output, or plane."""
    word, planes = source.dtype, len(outs)
    if planes == 2:
        top = _shuffle_rows(top, bottom, source, _planes_of(outs, 2, word))
    elif planes == 3:
        top = _shuffle_rows(top, bottom, source, _planes_of(outs, 3, word))
    elif planes == 4:
        top = _shuffle_rows(top, bottom, source, _planes_of(outs, 4, word))
    block = max(64, 4096 // planes)  # rows that stay in cache while each plane takes its share
    for first in range(top, bottom, block):
        for plane in range(planes):
            target, end = outs[plane].view(word), min(first + block, bottom)
            ragged = end - (end - first) % 8
            for row in range(first, ragged, 8):
                _pick_eight(target, row, source, row * planes + plane, planes)
            for row in range(ragged, end):
                target[row] = source[row * planes + plane]


@kernels.inline
def _pick_eight(target: Tensor, row: int, source: Tensor, start: int, step: int) -> None:
    for offset, word in enumerate([source[start + offset * step] for offset in range(8)]):
        target[row + offset] = word


@kernels.inline
def _planes_of(outs: Variadic, count: int, word: np.dtype[Any]) -> tuple[Tensor, ...]:
    return tuple(outs[plane].view(word) for plane in range(count))


def _shuffle_rows(top: int, bottom: int, source: Tensor, targets: tuple[Tensor, ...]) -> int:
    """Returns the first row that no whole vector covers."""
    while top + simd.width(source) <= bottom:
        _deinterleave(source, targets, top)
        top += simd.width(source)
    return top


@kernels.inline
def _deinterleave(source: Tensor, targets: tuple[Tensor, ...], row: int) -> None:
    mixed = source.load(row * len(targets), simd.width(source) * len(targets))
    for plane, target in enumerate(targets):
        target.store(row, simd.take(mixed, plane, step=len(targets)))


def _split_slices(start: int, stop: int, x: Tensor, outs: Variadic, size: int, pieces: int) -> None:
    """A slice is ``size`` bytes, cut into ``pieces``. An item is one piece, in the input's order."""
    source, planes = x.view(np.uint8), len(outs)
    row, plane, skipped = start // pieces // planes, start // pieces % planes, start % pieces * PIECE
    for _ in range(start, stop):
        read = (row * planes + plane) * size + skipped
        target, count = outs[plane].view(np.uint8), min(PIECE, size - skipped)
        copy_slice(target, row * size + skipped, source, read, count, read + count)
        skipped += PIECE
        if skipped >= size:
            plane, skipped = plane + 1, 0
            if plane == planes:
                row, plane = row + 1, 0
