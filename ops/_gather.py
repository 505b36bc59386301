"""Gather."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ort_lite import Builder, TensorSpec, kernels, onnx_op, require
from ort_lite.kernels import Output, Tensor
from ort_lite.ops._shared import (
    LINE,
    PIECE,
    Element,
    Word,
    ceiling,
    checked_axis,
    copy_slice,
    is_word,
    parallel_on_words,
)


@onnx_op("ai.ortlite::Gather")
def gather(
    data: NDArray[Element],
    indices: NDArray[np.int32 | np.int64 | np.float32],
    axis: NDArray[np.int32 | np.int64] | None = None,
    *,
    out_of_range: Literal["error", "zero"] = "error",
) -> NDArray[Element]:
    """The slices of ``data`` at ``indices`` along ``axis``, which is an input and may change between runs."""
    along = _axis_value(axis, data.ndim)
    indices, length = np.asarray(indices), data.shape[along]
    valid = _checked_indices(indices, length, out_of_range)
    if valid.all():
        return np.asarray(np.take(data, indices.astype(np.int64, copy=False), along), data.dtype)
    shape = (*data.shape[:along], *indices.shape, *data.shape[along + 1 :])
    gathered = np.full(shape, _zero(data.dtype), data.dtype)
    gathered[(slice(None),) * along + (valid,)] = np.take(data, indices[valid].astype(np.int64), along)
    return gathered


def _zero(dtype: np.dtype[Any]) -> Any:
    return "" if dtype.kind in "OU" else 0


def _check_axis_size(size: int) -> None:
    require(size == 1, "axis has {} elements, but must have 1", size)


def _axis_value(axis: NDArray[Any] | None, rank: int) -> int:
    axis = np.asarray(0 if axis is None else axis)
    _check_axis_size(axis.size)
    return checked_axis(axis.item(), rank)


def _refuse_index(index: float, position: int, length: int) -> None:
    message = "index {} at position {} is out of range for an axis of length {}; it must be in [{}, {}]"
    require(False, message, index, position, length, -length, length - 1)


def _checked_indices(indices: NDArray[Any], length: int, out_of_range: str) -> NDArray[np.bool_]:
    whole = np.trunc(indices.astype(np.float64)) if indices.dtype.kind == "f" else indices
    valid = np.asarray((whole >= -length) & (whole < length))
    if out_of_range == "error" and not valid.all():
        position = int(valid.argmin())
        _refuse_index(indices.flat[position], position, length)
    return valid


@gather.shape
def _shape(data: TensorSpec, indices: TensorSpec, axis: TensorSpec | None, *, out_of_range: str) -> Any:
    if axis is not None and axis.value is None:
        checked_axis(0, data.ndim)
        _check_axis_size(axis.size)
        return (None,) * (data.ndim + indices.ndim - 1)
    along = _axis_value(None if axis is None else axis.value, data.ndim)
    if indices.value is not None and isinstance(data.shape[along], int):
        _checked_indices(indices.value, data.shape[along], out_of_range)
    return data.shape[:along] + indices.shape + data.shape[along + 1 :]


@gather.standard
def _standard(graph: Builder, data: Any, indices: Any, axis: Any, *, out_of_range: str) -> Any:
    """In standard ONNX a bad axis or a non-finite index may go unreported."""
    keep_zeros = {"allowzero": 1} if graph.opset >= 14 else {}
    if graph.spec(data).dtype.kind == "O":
        # The runtime's Gather drops all but the first string of a slice, so gather their positions.
        positions = graph.call("Range", 1, graph.call("Add", graph.call("Size", data), 1), 1)
        positions = graph.call("Reshape", positions, graph.call("Shape", data), **keep_zeros)
        strings = graph.call("Concat", np.array([""]), graph.call("Reshape", data, [-1]), axis=0)
        return graph.call("Gather", strings, _standard(graph, positions, indices, axis, out_of_range=out_of_range))
    known = np.array(0) if axis is None else graph.spec(axis).value
    if known is not None:
        return _standard_along(graph, data, indices, known.item(), out_of_range)
    # The standard operator's axis is fixed, so view the data as [before, length, after].
    shape, one = graph.call("Shape", data), np.array([1])
    along = graph.call(
        "Mod", graph.call("Reshape", graph.call("Cast", axis, to=np.int64), one), graph.call("Size", shape)
    )
    past = graph.call("Add", along, one)
    before, length, after = (
        graph.call("Slice", shape, *ends) for ends in (([0], along), (along, past), (past, [2**62]))
    )
    outer, inner = (graph.call("ReduceProd", graph.call("Concat", part, one, axis=0)) for part in (before, after))
    flat = graph.call("Reshape", data, graph.call("Concat", outer, length, inner, axis=0), **keep_zeros)
    result_shape = graph.call("Concat", before, graph.call("Shape", indices), after, axis=0)
    return graph.call("Reshape", _standard_along(graph, flat, indices, 1, out_of_range), result_shape, **keep_zeros)


def _standard_along(graph: Builder, data: Any, indices: Any, axis: int, out_of_range: str) -> Any:
    index_type = graph.spec(indices).dtype
    needs_cast = index_type.kind == "f" or (out_of_range == "zero" and index_type != np.int64)
    whole = graph.call("Cast", indices, to=np.int64) if needs_cast else indices
    if out_of_range == "zero":  # send the bad indices to one more slice, of zeros
        shape, dtype = graph.call("Shape", data), graph.spec(data).dtype
        length = graph.call("Gather", shape, np.array(axis))
        slice_shape = graph.call("ScatterElements", shape, np.array([axis]), np.array([1]))
        data = graph.call("Concat", data, graph.call("Expand", np.zeros((), dtype), slice_shape), axis=axis)
        real, limit = (graph.call("Cast", value, to=np.float64) for value in (indices, length))
        valid = graph.call(
            "And",
            graph.call("Less", real, limit),
            graph.call("Greater", real, graph.call("Sub", -1.0, limit)),
        )
        wrapped = graph.call("Where", graph.call("Less", whole, 0), graph.call("Add", whole, length), whole)
        whole = graph.call("Where", valid, wrapped, length)
    return graph.call("Gather", data, whole, axis=axis)


_BLOCK = 1024  # indices are resolved this many at a time, and then serve every row before the axis
_MISSING = -1


class _Lookup(NamedTuple):
    """The kernel sees the data as [rows, length, slice], and takes ``indices`` from each row."""

    indices: Tensor
    rows: int
    length: int
    strict: bool  # whether an index out of range is an error


@gather.kernel(untyped=("data", "indices", "axis"))
def _resize(data: Tensor, indices: Tensor, axis: Tensor | None, out: Output, *, out_of_range: str) -> None:
    along = 0
    if axis is not None:
        _check_axis_size(axis.size)
        along = axis.read(0, np.int64)
    along = checked_axis(along, data.ndim)
    before, length, after = data.shape[:along], data.shape[along], data.shape[along + 1 :]
    y = out.allocate(before + indices.shape + after)
    rows, size = math.prod(before), math.prod(after) * data.itemsize
    lookup = _Lookup(indices, rows, length, out_of_range == "error")
    if y.size == 0:  # the indices are still checked
        offsets = kernels.local(_BLOCK, np.int64)
        for first in range(0, indices.size, _BLOCK):
            _resolve(offsets, lookup, first, min(_BLOCK, indices.size - first))
    elif is_word(size):
        block = min(_BLOCK, indices.size)
        parallel_on_words(_gather_words, ceiling(indices.size, _BLOCK) * rows, 4 * block, size, (data, y, lookup))
    else:
        block, pieces = max(1, min(_BLOCK, indices.size, PIECE // 4 // size)), ceiling(size, PIECE)
        items, cost = ceiling(indices.size, block) * rows * pieces, block * (min(size, PIECE) // 4 + 32)
        kernels.parallel(_gather_slices, items, cost, data, y, lookup, size, block, pieces)


def _resolve(offsets: Tensor, lookup: _Lookup, first: int, count: int) -> bool:
    """Convert indices to offsets along the axis, and say whether all are valid."""
    indices, _, length, strict = lookup
    if indices.holds(np.int64):
        return _resolve_typed(offsets, indices.view(np.int64), first, count, length, strict)
    if indices.holds(np.int32):
        return _resolve_typed(offsets, indices.view(np.int32), first, count, length, strict)
    return _resolve_typed(offsets, indices.view(np.float32), first, count, length, strict)


def _resolve_typed(offsets: Tensor, indices: Tensor, first: int, count: int, length: int, strict: bool) -> bool:
    all_valid = True
    for position in range(count):
        index, whole = indices[first + position], indices.read(first + position, np.int64)
        valid = (whole >= -length) & (whole < length) & (index == index)  # the last is false of NaN
        from_start = whole + length if whole < 0 else whole
        offsets[position] = from_start if valid else _MISSING
        all_valid &= valid
    if strict and not all_valid:
        for position in range(count):
            if offsets[position] == _MISSING:
                _refuse_index(indices[first + position], first + position, length)
    return all_valid


def _gather_words(start: int, stop: int, word: Word, data: Tensor, y: Tensor, lookup: _Lookup) -> None:
    """A slice is one word. An item is a block of indices in one row, and the rows of a block are consecutive."""
    indices, rows, length, _ = lookup
    source, target, offsets = data.view(word), y.view(word), kernels.local(_BLOCK, np.int64)
    line = LINE // source.itemsize
    while start < stop:
        first, top = start // rows * _BLOCK, start % rows
        count, bottom = min(_BLOCK, indices.size - first), min(rows, top + stop - start)
        all_valid = _resolve(offsets, lookup, first, count)
        unchecked = count // 8 * 8 if all_valid else 0
        # Where most of a row is wanted, fetch the next one in order while this one is read out of order.
        is_dense = rows > 1 and length <= count * line
        stride = ceiling(8 * length, count) if is_dense else 0
        for row in range(top, bottom):
            row_start, written = row * length, row * indices.size + first
            ahead = row_start + length
            for position in range(0, unchecked, 8):
                for offset in range(0, stride, line):
                    source.prefetch(ahead + offset)
                ahead += stride
                _move_eight(target, written + position, source, row_start, offsets, position)
            for position in range(unchecked, count):
                offset = offsets[position]
                target[written + position] = source[row_start + offset] if offset != _MISSING else word(0)
        start += bottom - top


@kernels.inline
def _move_eight(target: Tensor, written: int, source: Tensor, row_start: int, offsets: Tensor, position: int) -> None:
    words = [source[row_start + offsets[position + step]] for step in range(8)]
    for step, word in enumerate(words):
        target[written + step] = word


def _gather_slices(
    start: int, stop: int, data: Tensor, y: Tensor, lookup: _Lookup, size: int, block: int, pieces: int
) -> None:
    """A slice is ``size`` bytes, cut into ``pieces``. An item is one piece, for a block of indices in one row."""
    indices, rows, length, _ = lookup
    source, target, offsets = data.view(np.uint8), y.view(np.uint8), kernels.local(_BLOCK, np.int64)
    while start < stop:
        first, top = start // (rows * pieces) * block, start % (rows * pieces)
        count, bottom = min(block, indices.size - first), min(rows * pieces, top + stop - start)
        _resolve(offsets, lookup, first, count)
        for item in range(top, bottom):
            if pieces == 1:  # the usual case is spared the division
                row, skipped = item, 0
            else:
                row, skipped = item // pieces, item % pieces * PIECE
            row_start, wanted = row * length * size + skipped, min(PIECE, size - skipped)
            block_start = (row * indices.size + first) * size + skipped
            for position in range(count):
                written = block_start + position * size
                if offsets[position] != _MISSING:
                    read, upcoming = offsets[position] * size, offsets[min(position + 1, count - 1)] * size
                    copy_slice(target, written, source, row_start + read, wanted, row_start + upcoming)
                else:
                    for offset in range(wanted):
                        target[written + offset] = 0
        start += bottom - top
