"""A merge sort on vectors. No branch depends on the keys, so no order of them is slow.

Blocks of eight registers are sorted by networks, and runs are then merged four registers at a time. Both rest on the
bitonic merge, where a rising run and a falling one are split by minima and maxima at ever shorter distances:

    1 4 6 7 | 8 5 3 2   ->   1 4 3 2 | 8 5 6 7   ->   1 2 | 3 4 | 6 5 | 8 7   ->   1 2 3 4 5 6 7 8
"""

from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from ort_lite._base.element_types import DType
from ort_lite._compiler.kernels.tensor import Tensor
from ort_lite._compiler.routines.control import Cell, for_loop, subroutine, when, while_loop
from ort_lite._compiler.vectors import lanes, trace
from ort_lite._compiler.vectors.lanes import Number
from ort_lite._compiler.vectors.trace import I1, I64, builder
from ort_lite._compiler.vectors.vector import Vector, constant, index, larger, shuffle, smaller, where

_BLOCK = 8  # registers
SLACK = _BLOCK * _BLOCK  # elements past the keys that the sort may overwrite

Registers = list[Vector]
Item = TypeVar("Item")


def comparators(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's merge exchange (Knuth's algorithm 5.2.2M): to order these pairs in turn sorts any items.

    >>> list(comparators(4))
    [(0, 2), (1, 3), (0, 1), (2, 3), (1, 2)]
    """
    powers = [1 << bit for bit in reversed(range(max(count - 1, 0).bit_length()))]
    for span in powers:
        for distance, side in [(span, 0), *((reach - span, span) for reach in powers if reach > span)]:
            yield from ((at, at + distance) for at in range(count - distance) if at & span == side)


def extremes(dtype: DType) -> tuple[Any, Any]:
    return (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def bit_length(number: Number) -> Vector:
    number = index(number)
    return 64 - number.holding(trace.external("llvm.ctlz.i64", I64, number.value, I1(0)))


@subroutine
def merge_sort(keys: Tensor, spare: Tensor, count: Number) -> None:
    """Sorts ``count`` keys, of which none is NaN. Both tensors have room for ``SLACK`` more."""
    width = min(lanes.width(keys), _BLOCK)
    block = _BLOCK * width
    padded = (count + block - 1) & -block
    with when(padded != count):
        keys.store(count, constant(extremes(keys.dtype)[1], keys.dtype, block))
    is_odd = bit_length(larger(padded - 1, 0) // block) & 1 != 0  # the count of passes, of which the last ends in keys
    source, target = Cell(_either(is_odd, spare, keys)), Cell(_either(is_odd, keys, spare))
    with for_loop(0, padded, block) as at:
        _store(source.get(), at, _sorted_block(_load(keys, at, _BLOCK, width)))
    run = Cell(block)
    with while_loop(lambda: run.get() < padded):
        read, written, length = source.get(), target.get(), run.get()
        with for_loop(0, padded, 2 * length) as at:
            _merge_runs(read, written, at, smaller(at + length, padded), smaller(at + 2 * length, padded), width)
        source.set(written)
        target.set(read)
        run.add(length)


def _merge_runs(source: Tensor, target: Tensor, start: Vector, middle: Vector, stop: Vector, width: int) -> None:
    """The greater half of each merge waits, to be merged with more of the run whose next key is the smaller."""
    registers = _BLOCK // 2
    stride = registers * width
    waiting = [*map(Cell, _load(source, start, registers, width))]
    left, right = Cell(start + stride), Cell(middle)
    with for_loop(start, stop - stride, stride) as at:
        one, other = left.get(), right.get()
        takes_left = (one < middle) & ((other == stop) | (source[one] <= source[other]))
        moved = takes_left.astype(np.int64) * stride  # in arithmetic, since a branch here could not be predicted
        left.set(one + moved)
        right.set(other + stride - moved)
        taken = _load(source, where(takes_left, one, other), registers, width)
        both = _merged([cell.get() for cell in waiting], taken)
        _store(target, at, both[:registers])
        for cell, register in zip(waiting, both[registers:], strict=True):
            cell.set(register)
    _store(target, stop - stride, [cell.get() for cell in waiting])


def _sorted_block(registers: Registers) -> Registers:
    """Each lane is sorted across the registers, and then becomes a run."""
    width = registers[0].lanes
    for low, high in comparators(_BLOCK):
        registers[low], registers[high] = _ordered(registers[low], registers[high])
    squares = [lanes.transpose(rows) for rows in _batched(registers, width)]
    runs = [list(run) for run in zip(*squares, strict=True)]
    while len(runs) > 1:
        runs = [_merged(*pair) for pair in _batched(runs, 2)]
    return runs[0]


def _merged(one: Registers, other: Registers) -> Registers:
    registers = one + [lanes.take(register, -1, None, -1) for register in reversed(other)]
    distance = len(one)
    while distance:
        for at in range(len(registers)):
            if not at & distance:
                registers[at], registers[at + distance] = _ordered(registers[at], registers[at + distance])
        distance //= 2
    return [register for pair in _batched(registers, 2) for register in _merged_within(*pair)]


def _merged_within(one: Vector, other: Vector) -> tuple[Vector, Vector]:
    """Sorts two bitonic registers. They trade lanes, so that the keys to compare always face each other."""
    width = one.lanes
    distance = width // 2
    while distance:
        near = [width + lane - distance if lane & distance else lane for lane in range(width)]
        one, other = _ordered(shuffle(one, other, near), shuffle(one, other, [pick + distance for pick in near]))
        distance //= 2
    interleaved = [lane // 2 + lane % 2 * width for lane in range(2 * width)]
    return shuffle(one, other, interleaved[:width]), shuffle(one, other, interleaved[width:])


def _ordered(one: Vector, other: Vector) -> tuple[Vector, Vector]:
    """A sort emits hundreds of these, so it skips numpy's slow dispatch."""
    code = builder()
    compare = {"f": code.fcmp_ordered, "i": code.icmp_signed, "u": code.icmp_unsigned}[one.dtype.kind]
    is_less = compare("<", one.value, other.value)
    low, high = code.select(is_less, one.value, other.value), code.select(is_less, other.value, one.value)
    return one.holding(low), one.holding(high)


def _either(condition: Vector, chosen: Tensor, otherwise: Tensor) -> Tensor:
    return chosen.holding(builder().select(condition.value, chosen.value, otherwise.value))


def _load(keys: Tensor, start: Vector, registers: int, width: int) -> Registers:
    return [keys.load(start + at * width, width) for at in range(registers)]


def _store(keys: Tensor, start: Vector, registers: Registers) -> None:
    for at, register in enumerate(registers):
        keys.store(start + at * register.lanes, register)


def _batched(items: list[Item], count: int) -> list[list[Item]]:
    return [items[at : at + count] for at in range(0, len(items), count)]
