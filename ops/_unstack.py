"""Unstack."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ort_lite import Builder, TensorSpec, kernels, onnx_op, require, simd
from ort_lite.ops._shared import PIECE, Element, ceiling, checked_axis, copy_slice, is_word, parallel_on_words

_MOST_OUTPUTS = 65536


@onnx_op("ai.ortlite::Unstack")
def unstack(x: NDArray[Element], *, axis: int = 0, num: int | None = None) -> list[NDArray[Element]]:
    """One output for each position along ``axis``. ``num`` repeats their count, for shape inference."""
    slices = np.moveaxis(x, checked_axis(axis, x.ndim), 0)
    _check_count(len(slices), num, len(slices))
    return [slices[position, ...] for position in range(len(slices))]


def _check_count(length: Any, num: Any, outputs: Any) -> None:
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


@unstack.kernel(untyped=("x",))
def _resize(x: Any, outs: Any, *, axis: int, num: int | None) -> None:
    along = checked_axis(axis, x.ndim)
    before, planes, after = x.shape[:along], x.shape[along], x.shape[along + 1 :]
    _check_count(planes, num, len(outs))
    shape = before + after
    for plane in range(planes):
        outs.allocate(plane, shape)
    if x.size == 0:
        return
    rows, size = math.prod(before), math.prod(after) * x.itemsize
    if planes == 1:
        rows, size = 1, rows * size
    if is_word(size):
        parallel_on_words(_split_words, ceiling(rows, 64), 64 * planes, size, (x, outs, rows))
    else:
        pieces = ceiling(size, PIECE)
        kernels.parallel(_split_slices, rows * planes * pieces, min(size, PIECE) // 4 + 32, x, outs, size, pieces)


def _split_words(start: int, stop: int, word: Any, x: Any, outs: Any, rows: int) -> None:
    source, planes = x.view(word), len(outs)
    top, bottom = start * 64, min(stop * 64, rows)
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
def _pick_eight(target: Any, row: Any, source: Any, start: Any, step: Any) -> None:
    for offset, word in enumerate([source[start + offset * step] for offset in range(8)]):
        target[row + offset] = word


@kernels.inline
def _planes_of(outs: Any, count: int, word: Any) -> Any:
    return tuple(outs[plane].view(word) for plane in range(count))


def _shuffle_rows(top: int, bottom: int, source: Any, targets: Any) -> int:
    """Returns the first row that no whole vector covers."""
    while top + simd.width(source) <= bottom:
        _deal(source, targets, top)
        top += simd.width(source)
    return top


@kernels.inline
def _deal(source: Any, targets: Any, row: Any) -> None:
    mixed = source.load(row * len(targets), simd.width(source) * len(targets))
    for plane, target in enumerate(targets):
        target.store(row, simd.take(mixed, plane, step=len(targets)))


def _split_slices(start: int, stop: int, x: Any, outs: Any, size: int, pieces: int) -> None:
    source, planes = x.view(np.uint8), len(outs)
    row, plane, skipped = start // pieces // planes, start // pieces % planes, start % pieces * PIECE
    for _ in range(start, stop):
        read = (row * planes + plane) * size + skipped
        target, count = outs[plane].view(np.uint8), min(PIECE, size - skipped)
        copy_slice(target, row * size + skipped, source, read, count)
        skipped += PIECE
        if skipped >= size:
            row, plane, skipped = (row, plane + 1, 0) if plane + 1 < planes else (row + 1, 0, 0)
