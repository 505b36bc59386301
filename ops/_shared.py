"""What several operators have in common."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from ort_lite import Builder, kernels, require, simd
from ort_lite.kernels import Tensor
from ort_lite.simd import Vector

Float = TypeVar("Float", np.float16, np.float32, np.float64)
Real = TypeVar("Real", np.float32, np.float16)
Element = TypeVar("Element", bound=np.generic)

# A long copy is cut into pieces of this many bytes, so that threads can share it.
PIECE = 1 << 16
LINE = 64  # bytes in a line of the cache
AHEAD = 1024  # bytes by which a copy's fetches lead it
_LARGEST_CACHED = 1 << 24  # bytes in a tensor that ``stream`` still writes through the cache

# numpy's annotations say that np.where gives an array, but of vectors it gives a vector.
where: Callable[..., Any] = np.where


class Shaped(Protocol):
    """What a check may ask of an array, a ``TensorSpec`` and a kernel's ``Tensor`` alike."""

    @property
    def ndim(self) -> int: ...
    @property
    def shape(self) -> Any: ...


def checked_axis(axis: int, rank: int) -> int:
    require(rank >= 1, "the input is a scalar, but must have rank 1 or more")
    require(
        -rank <= axis < rank,
        "axis {} is out of range for rank {}; it must be in [{}, {}]",
        axis,
        rank,
        -rank,
        rank - 1,
    )
    return axis + rank if axis < 0 else axis


def check_per_channel(name: str, values: Shaped, channels: int) -> None:
    fits = values.ndim == 1 and values.shape[0] == channels
    require(fits, "{} has the shape {}, but must be [{}]", name, values.shape, channels)


def cast_node(graph: Builder, value: Any, dtype: DTypeLike) -> Any:
    """For a standard form. A value that has the type already gets no node."""
    return value if graph.spec(value).dtype == dtype else graph.call("Cast", value, to=dtype)


def is_word(size: int) -> bool:
    return size == 1 or size == 2 or size == 4 or size == 8


def is_streamed(y: Tensor, run: int) -> bool:
    """Whether ``y`` is written past the cache, given that it is written in aligned runs of so many elements.

    Fetching its lines would then slow the writes down, and otherwise speeds them up.
    """
    return bool(y.size * y.itemsize > _LARGEST_CACHED and run * y.itemsize % LINE == 0)


def copy_slice(target: Tensor, start: int, source: Tensor, source_start: int, count: int, upcoming: int) -> None:
    """Copy bytes. Near their end it fetches the slice at ``upcoming``, which the processor cannot foresee."""
    if count < LINE:
        _copy_few(target, start, source, source_start, count)
        return
    streams = is_streamed(target, start | count)
    turn = max(count - AHEAD, 0)  # from here on, it fetches the upcoming slice
    for offset in range(0, count - LINE + 1, LINE):
        source.prefetch(source_start + offset + AHEAD if offset < turn else upcoming + offset - turn)
        if streams:
            target.stream(start + offset, source.load(source_start + offset, LINE))
        else:
            target.prefetch(start + offset + AHEAD)
            target.store(start + offset, source.load(source_start + offset, LINE))
    if count % LINE:  # the last step overlaps the one before it
        target.store(start + count - LINE, source.load(source_start + count - LINE, LINE))


def _copy_few(target: Tensor, start: int, source: Tensor, source_start: int, count: int) -> None:
    """Under a line, which is too little to repay a call of the C library."""
    if count >= 32:
        _copy_both_ends(target, start, source, source_start, count, 32)
    elif count >= 16:
        _copy_both_ends(target, start, source, source_start, count, 16)
    elif count >= 8:
        _copy_both_ends(target, start, source, source_start, count, 8)
    elif count >= 4:
        _copy_both_ends(target, start, source, source_start, count, 4)
    elif count >= 2:
        _copy_both_ends(target, start, source, source_start, count, 2)
    else:
        target[start] = source[source_start]


@kernels.inline
def _copy_both_ends(target: Tensor, start: int, source: Tensor, source_start: int, count: int, step: int) -> None:
    for offset in (0, count - step):
        target.store(start + offset, source.load(source_start + offset, step))


@kernels.inline
def fetch(x: Tensor, start: int, count: int) -> None:
    """Start to bring a constant count of elements into the cache."""
    for offset in range(0, count, LINE // x.itemsize):
        x.prefetch(start + offset)


@kernels.inline
def computed_type(x: Tensor) -> np.dtype[Any]:
    return np.promote_types(x.dtype, np.float32)


@kernels.inline
def lowest_finite(dtype: np.dtype[Any]) -> float:
    return float(np.finfo(dtype).min)


def ceiling(count: int, group: int) -> int:
    return (count + group - 1) // group


def combine_rows(rows: Vector, combine: Callable[..., Any], length: int, used: int) -> Vector:
    """The first ``used`` lanes are rows of ``length``, end to end. The result is in the first ``length`` lanes."""
    spread = kernels.local(2 * rows.lanes, rows.dtype)
    spread.store(0, simd.join((rows, rows)))
    for at in range(length, used, length):
        rows = combine(spread.load(at, rows.lanes), rows)
    return rows


def transpose(
    target: Tensor,
    start: int,
    step: int,
    source: Tensor,
    source_start: int,
    source_step: int,
    rows: int,
    columns: int,
) -> None:
    """Copy a matrix, transposed. Each ``step`` is from one row of its tensor to the next."""
    side = min(simd.width(source), 8)
    if rows < side:
        for row in range(rows):
            _copy_strided(target, start + row, step, source, source_start + row * source_step, 1, columns)
        return
    if columns < side:
        for column in range(columns):
            _copy_strided(target, start + column * step, 1, source, source_start + column, source_step, rows)
        return
    for next_column in range(0, columns, side):
        for next_row in range(0, rows, side):
            # The last squares overlap their neighbours.
            row, column = min(next_row, rows - side), min(next_column, columns - side)
            _transpose_square(
                target,
                start + column * step + row,
                step,
                source,
                source_start + row * source_step + column,
                source_step,
                side,
            )


@kernels.inline
def _transpose_square(
    target: Tensor, start: int, step: int, source: Tensor, source_start: int, source_step: int, side: int
) -> None:
    rows = [source.load(source_start + row * source_step, side) for row in range(side)]
    for column, values in enumerate(simd.transpose(rows)):
        target.store(start + column * step, values)


def _copy_strided(
    target: Tensor, start: int, step: int, source: Tensor, source_start: int, source_step: int, count: int
) -> None:
    for position in range(count):
        target[start + position * step] = source[source_start + position * source_step]
