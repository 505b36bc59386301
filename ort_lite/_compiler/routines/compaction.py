"""Finding the true elements of a mask. Its lanes become the bits of a word, and only the set bits are visited."""

from collections.abc import Callable

from llvmlite import ir

from ort_lite._compiler.kernels.tensor import Tensor
from ort_lite._compiler.routines.control import Cell, in_vectors, when, while_loop
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.lanes import Number
from ort_lite._compiler.vectors.trace import I1, I64, builder
from ort_lite._compiler.vectors.vector import INT64, Vector

_WORD = 64


def _bits(mask: Vector) -> Vector:
    code = builder()
    return Vector(INT64, 0, code.zext(code.bitcast(mask.value, ir.IntType(mask.lanes)), I64))


def _lowest(word: Vector) -> Vector:
    return word.holding(trace.external("llvm.cttz.i64", I64, word.value, I1(0)))


def first_true(mask: Vector) -> Vector:
    """The number of that lane, or 64."""
    return _lowest(_bits(mask))


def each_true(mask: Vector, visit: Callable[[Vector], None]) -> None:
    """Call ``visit`` with the number of each true lane, in order."""
    left = Cell(_bits(mask))
    with while_loop(lambda: left.get() != 0):
        word = left.get()
        visit(_lowest(word))
        left.set(word & (word - 1))


@trace.inline
def nonzero(mask: Tensor, positions: Tensor, length: Number) -> None:
    """``positions`` has room for each true element."""
    found = Cell(0)

    def scan(start: Vector, width: int) -> None:
        def append(lane: Vector) -> None:
            with when(found.get() < positions.size, likely=True):  # in case the caller is changing an input
                positions[found.get()] = start + lane
            found.add(1)

        each_true(mask.load(start, width), append)

    in_vectors(length, _WORD, scan)
