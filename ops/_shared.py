"""What several operators have in common."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

from ort_lite import kernels, require, simd
from ort_lite.kernels import Tensor

Float = TypeVar("Float", np.float16, np.float32, np.float64)
Element = TypeVar("Element", bound=np.generic)

# A long copy is cut into pieces of this many bytes, so that threads can share it.
PIECE = 1 << 16
LINE = 64  # bytes in a line of the cache

Word = type[np.unsignedinteger[Any]]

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


def is_word(size: int) -> bool:
    return size == 1 or size == 2 or size == 4 or size == 8


def parallel_on_words(run: Callable[..., None], items: int, cost: int, size: int, arguments: tuple[Any, ...]) -> None:
    """Give the run step the unsigned type of ``size`` bytes, so that it moves slices without a call."""
    if size == 1:
        kernels.parallel(run, items, cost, np.uint8, *arguments)
    elif size == 2:
        kernels.parallel(run, items, cost, np.uint16, *arguments)
    elif size == 4:
        kernels.parallel(run, items, cost, np.uint32, *arguments)
    else:
        kernels.parallel(run, items, cost, np.uint64, *arguments)


def copy_slice(
    target: Tensor, start: int, source: Tensor, source_start: int, count: int, upcoming: int | None = None
) -> None:
    """Copy bytes, while fetching the slice at ``upcoming``, which the processor cannot foresee."""
    step = 2 * LINE
    if count < step:
        target.copy_from(start, source, source_start, count)
        return
    is_whole_lines = start % LINE == 0 and count % LINE == 0
    for offset in range(0, count - step + 1, step):
        if upcoming is not None:
            source.prefetch(upcoming + offset)
        if is_whole_lines:
            target.stream(start + offset, source.load(source_start + offset, step))
        else:
            target.store(start + offset, source.load(source_start + offset, step))
    if count % step == LINE and is_whole_lines:
        target.stream(start + count - LINE, source.load(source_start + count - LINE, LINE))
    elif count % step:  # the last step overlaps the one before it
        target.store(start + count - step, source.load(source_start + count - step, step))


@kernels.inline
def computed_type(x: Tensor) -> np.dtype[Any]:
    return np.promote_types(x.dtype, np.float32)


@kernels.inline
def lowest_finite(dtype: np.dtype[Any]) -> float:
    return float(np.finfo(dtype).min)


def ceiling(count: int, group: int) -> int:
    return (count + group - 1) // group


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
    if rows < side or columns < side:
        for row in range(rows):
            for column in range(columns):
                target[start + column * step + row] = source[source_start + row * source_step + column]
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
