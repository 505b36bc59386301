"""Gather."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ort_lite import Builder, TensorSpec, kernels, onnx_op, require
from ort_lite.kernels import Output, Tensor
from ort_lite.ops._shared import AHEAD, LINE, PIECE, Element, ceiling, checked_axis, copy_slice, is_word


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
_FEWEST_MOVES = 128  # rows with fewer indices than this are served several at a time
_MISSING = -1


class _Lookup(NamedTuple):
    """The kernel sees the data as [rows, length, slice], and takes ``indices`` from each row."""

    indices: Tensor
    rows: int
    length: int
    size: int  # of a slice, in bytes
    strict: bool  # whether an index out of range is an error


class _Moves(NamedTuple):
    """Slices that are neighbours in the output. Every position here counts slices."""

    offsets: Tensor  # of each from ``read``, or _MISSING
    all_valid: bool
    read: int
    written: int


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
    lookup = _Lookup(indices, rows, length, size, out_of_range == "error")
    if y.size == 0:  # the indices are still checked
        offsets = kernels.local(_BLOCK, np.int64)
        for first in range(0, indices.size, _BLOCK):
            _resolve(offsets, lookup, first, min(_BLOCK, indices.size - first))
    elif size > PIECE:
        kernels.parallel(_gather_pieces, rows * indices.size * ceiling(size, PIECE), PIECE // 4, data, y, lookup)
    else:
        block = min(_BLOCK, indices.size, PIECE // size)
        cost = block * (4 if is_word(size) else size // 4 + 8)
        kernels.parallel(_gather_blocks, ceiling(indices.size, block) * rows, cost, data, y, lookup, block)


def _resolve(offsets: Tensor, lookup: _Lookup, first: int, count: int) -> bool:
    """Convert indices to offsets along the axis, and say whether all are valid."""
    indices, _, length, _, strict = lookup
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


def _gather_blocks(start: int, stop: int, data: Tensor, y: Tensor, lookup: _Lookup, block: int) -> None:
    """An item is a block of indices in one row, and the rows of a block are consecutive."""
    indices, rows, length, size, _ = lookup
    offsets = kernels.local(_BLOCK, np.int64)
    while start < stop:
        first, top = start // rows * block, start % rows
        count, bottom = min(block, indices.size - first), min(rows, top + stop - start)
        all_valid = _resolve(offsets, lookup, first, count)
        together = min(ceiling(_FEWEST_MOVES, count), bottom - top) if count == indices.size else 1
        for position in range(count, together * count):
            above = offsets[position - count]
            offsets[position] = above + length if above != _MISSING else _MISSING
        next_rows = together * length if rows > 1 else 0
        for row in range(top, bottom, together):
            used = offsets.window(0, min(together, bottom - row) * count)
            moves = _Moves(used, all_valid, row * length, row * indices.size + first)
            if size == 1:
                _move_words(y.view(np.uint8), data.view(np.uint8), moves, next_rows)
            elif size == 2:
                _move_words(y.view(np.uint16), data.view(np.uint16), moves, next_rows)
            elif size == 4:
                _move_words(y.view(np.uint32), data.view(np.uint32), moves, next_rows)
            elif size == 8:
                _move_words(y.view(np.uint64), data.view(np.uint64), moves, next_rows)
            else:
                _move_slices(y.view(np.uint8), data.view(np.uint8), moves, size, 0, size)
        start += bottom - top


def _move_words(target: Tensor, source: Tensor, moves: _Moves, next_rows: int) -> None:
    """A slice is one word. The next call will read from the ``next_rows`` words that lie as many further on."""
    offsets, all_valid, read, written = moves
    line, unchecked = LINE // source.itemsize, offsets.size // 8 * 8 if all_valid else 0
    # Where most of their lines are wanted, fetch those rows in order while these are read out of order.
    stride = ceiling(8 * next_rows, offsets.size) if next_rows <= offsets.size * line else 0
    ahead = read + next_rows
    for position in range(0, unchecked, 8):
        for offset in range(0, stride, line):
            source.prefetch(ahead + offset)
        ahead += stride
        _move_eight(target, written + position, source, read, offsets, position)
    for position in range(unchecked, offsets.size):
        if offsets[position] == _MISSING:
            target[written + position] = 0
        else:
            target[written + position] = source[read + offsets[position]]


@kernels.inline
def _move_eight(target: Tensor, written: int, source: Tensor, read: int, offsets: Tensor, position: int) -> None:
    words = [source[read + offsets[position + step]] for step in range(8)]
    for step, word in enumerate(words):
        target[written + step] = word


def _move_slices(target: Tensor, source: Tensor, moves: _Moves, size: int, skipped: int, count: int) -> None:
    """Of each slice of ``size`` bytes, the ``count`` that follow the first ``skipped``."""
    offsets, _, read, written = moves
    lead = ceiling(AHEAD, max(size, LINE))  # slices between the one that is copied and the one that is fetched
    for position in range(offsets.size):
        start = (written + position) * size + skipped
        if offsets[position] == _MISSING:
            for offset in range(count):
                target[start + offset] = 0
        else:
            upcoming = (read + offsets[min(position + lead, offsets.size - 1)]) * size + skipped
            copy_slice(target, start, source, (read + offsets[position]) * size + skipped, count, upcoming)


def _gather_pieces(start: int, stop: int, data: Tensor, y: Tensor, lookup: _Lookup) -> None:
    """An item is one piece of a long slice."""
    indices, _, length, size, _ = lookup
    offsets, pieces = kernels.local(1, np.int64), ceiling(size, PIECE)
    for item in range(start, stop):
        written, skipped = item // pieces, item % pieces * PIECE
        is_valid = _resolve(offsets, lookup, written % indices.size, 1)
        moves = _Moves(offsets.window(0, 1), is_valid, written // indices.size * length, written)
        _move_slices(y.view(np.uint8), data.view(np.uint8), moves, size, skipped, min(PIECE, size - skipped))
