"""Making vectors, and operations across their lanes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.llvm_types import llvm_type_of
from ort_lite._compiler.vectors.trace import I1, I32, I64, builder, inline
from ort_lite._compiler.vectors.vector import (
    BOOL,
    FLOAT32,
    Vector,
    computed_as,
    convert,
    floating,
    index,
    larger,
    scalar,
    shuffle,
    where,
)

# One number of a kernel: an int, a float or a bool to the kernel's author, and a scalar Vector while it is traced.
Number = Any


def known_count(lanes: Any) -> int:
    if type(lanes) is not int or not 1 <= lanes <= 1024:
        raise TypeError("a count of lanes must be a constant from 1 to 1024, such as simd.width(x) * 2")
    return lanes


@inline
def width(of: Any) -> int:
    """How many elements of a tensor, or of a type, fill one of the processor's registers."""
    dtype = of.dtype if isinstance(of, trace.Traced) else of  # type: ignore[attr-defined]
    return trace.current().unit.target.vector_bytes // computed_as(dtype).itemsize


@inline
def full(lanes: int, value: Number, dtype: DTypeLike) -> Vector:
    """``value`` in every lane."""
    return convert(value, computed_as(dtype), known_count(lanes))


@inline
def arange(lanes: int, dtype: DTypeLike = np.int32) -> Vector:
    """0, 1, 2 and so on."""
    dtype = computed_as(dtype)
    items = np.arange(known_count(lanes), dtype=dtype).tolist()
    return Vector(dtype, lanes, llvm_type_of(dtype, lanes)([llvm_type_of(dtype)(item) for item in items]))


@inline
def take(x: Vector, start: int, stop: int | None = None, step: int = 1) -> Vector:
    """The lanes ``start:stop:step``, which are constants."""
    return shuffle(x, x, range(x.lanes)[start:stop:step])


@inline
def join(parts: Sequence[Vector]) -> Vector:
    """One vector from a power of two of like vectors, end to end."""
    if len(parts) == 1:
        return parts[0]
    if not parts or len(parts) % 2 or len({(part.dtype, part.lanes) for part in parts}) > 1:
        raise TypeError(f"join() takes a power of two of vectors of one type and width, not {parts}")
    low, high = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return shuffle(low, high, range(2 * low.lanes))


@inline
def transpose(rows: Sequence[Vector]) -> tuple[Vector, ...]:
    """The columns of a square of vectors whose side is a power of two."""
    rows, side = list(rows), len(rows)
    if side.bit_count() != 1 or {(row.dtype, row.lanes) for row in rows} != {(rows[0].dtype, side)}:
        raise TypeError(f"transpose() takes a square of one type whose side is a power of two, not {rows}")
    span = side // 2
    while span:  # in each block of 2 by 2 squares of this side, swap the two that lie off the diagonal
        upper = [side + lane - span if lane & span else lane for lane in range(side)]
        lower = [pick + span for pick in upper]
        for row in range(side):
            if not row & span:
                pair = rows[row], rows[row + span]
                rows[row], rows[row + span] = shuffle(*pair, upper), shuffle(*pair, lower)
        span //= 2
    return tuple(rows)


@inline
def fold(x: Vector, combine: Callable[[Any, Any], Any], lanes: int = 1) -> Vector:
    """Combine halves until ``lanes`` are left. The count of lanes is a power of two."""
    if x.lanes & (x.lanes - 1):
        raise TypeError(f"only a power of two of lanes can be reduced, not {x.lanes}")
    while x.lanes > lanes:
        x = combine(take(x, x.lanes // 2), take(x, 0, x.lanes // 2))
    return x


@inline
def lane(x: Vector, position: Number) -> Number:
    """One lane, as a scalar. The position wraps around."""
    wrapped = builder().urem(index(position).value, I64(x.lanes))
    return scalar(builder().extract_element(x.value, wrapped), x.dtype)


@inline
def total(x: Vector) -> Number:
    """The sum of the lanes."""
    return lane(fold(x, np.add), 0)


@inline
def highest(x: Vector) -> Number:
    """The greatest of lanes that hold no NaN."""
    return lane(fold(x, larger), 0)


@inline
def any_of(mask: Vector) -> Number:
    """Whether some lane is true."""
    mask = mask.astype(BOOL)
    if not mask.lanes:
        return mask
    return scalar(trace.external(f"llvm.vector.reduce.or.{mask.suffix}", I1, mask.value), BOOL)


@inline
def first_of(mask: Vector) -> Number:
    """The position of the first true lane, or the count of lanes if there is none."""
    positions = where(mask, arange(mask.lanes), mask.lanes)
    return index(lane(fold(positions, np.minimum), 0))


def scheduling_barrier(x: Vector) -> Vector:
    """``x`` itself, with all its registers tied to this point of the code.

    LLVM would finish one register's chain of dependent instructions before it starts the next, and a
    processor cannot look far enough ahead to overlap them. An empty assembly statement prevents that.
    """
    target = trace.current().unit.target
    per_register = target.vector_bytes // x.dtype.itemsize
    count = x.lanes // per_register
    if count not in (2, 4, 8) or x.lanes % per_register or not target.triple.startswith("x86_64"):
        return x
    parts = [take(x, start, start + per_register) for start in range(0, x.lanes, per_register)]
    kinds = [part.llvm_type for part in parts]
    constraints = ",".join(["=v" if target.has_avx512 else "=x"] * count + [str(position) for position in range(count)])
    signature = ir.FunctionType(ir.LiteralStructType(kinds), kinds)
    tied = builder().asm(signature, "", constraints, [part.value for part in parts], side_effect=False)
    return join([part.holding(builder().extract_value(tied, position)) for position, part in enumerate(parts)])


def rarely(condition: Vector, unusual: Callable[[], Vector], usual: Vector) -> Vector:
    """``usual``, unless some lane meets the condition. ``unusual`` must be right for every lane."""
    return trace.branch(any_of(condition), unusual, lambda: usual, likely=False)


@inline
def through_libm(name: str, *given: Any) -> Vector:
    """A function of the C library that takes and gives floats, such as ``"lgamma"``, a lane at a time."""
    operands = floating(*given)
    first, code = operands[0], builder()
    name += "f" if first.dtype == FLOAT32 else ""
    element = llvm_type_of(first.dtype)
    if not first.lanes:
        return first.holding(trace.external(name, element, *(operand.value for operand in operands)))
    slots = [trace.stack_slot(ir.ArrayType(element, first.lanes)) for _ in operands]
    wholes = [code.bitcast(slot, first.llvm_type.as_pointer()) for slot in slots]
    for operand, whole in zip(operands, wholes, strict=True):
        code.store(operand.value, whole, align=first.dtype.itemsize)
    with trace.loop(index(0), index(first.lanes), 1) as position:
        items = [code.gep(slot, [I32(0), position.value]) for slot in slots]
        code.store(trace.external(name, element, *map(code.load, items)), items[0])
    return first.holding(code.load(wholes[0], align=first.dtype.itemsize))
