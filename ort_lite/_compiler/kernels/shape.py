"""A shape inside a kernel: a tuple whose length is known only at run time."""

from typing import TYPE_CHECKING, Any, overload

from llvmlite import ir

from ort_lite._compiler.vectors import failure, trace
from ort_lite._compiler.vectors.lanes import Number
from ort_lite._compiler.vectors.trace import I1, I64, POINTER, Traced, builder
from ort_lite._compiler.vectors.vector import Vector, index, larger, scalar, smaller, where

_SHAPE = ir.LiteralStructType([POINTER, I64])


def scratch_bytes(count: Any, itemsize: int) -> Any:
    pointer = trace.external("ort_lite_scratch", POINTER, index(count).value, I64(itemsize))
    trace.return_if(builder().icmp_unsigned("==", pointer, POINTER(None)))
    return pointer


def copy_bytes(destination: Any, source: Any, count: Vector) -> None:
    trace.external("llvm.memmove.p0.p0.i64", ir.VoidType(), destination, source, count.value, I1(0))


def slice_bounds(part: slice, length: Vector) -> tuple[Vector, Vector]:
    """The start and the length of a slice, clipped as in Python."""
    if part.step is not None:
        failure.fail_unless(part.step == 1, "ValueError: a slice's step is {}, but must be 1", part.step)

    def bound(given: Any, otherwise: Any) -> Vector:
        position = index(otherwise if given is None else given)
        return smaller(larger(where(position < 0, position + length, position), 0), length)

    start = bound(part.start, 0)
    return start, larger(bound(part.stop, length) - start, 0)


class Shape(Traced):
    """Supports ``len``, ``math.prod``, indexing, slicing, ``+`` and ``==``."""

    llvm_type = _SHAPE
    __array_ufunc__ = None

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return "shape"

    @staticmethod
    def at(pointer: Any, rank: Any) -> "Shape":
        return Shape(trace.struct(_SHAPE, pointer, index(rank).value))

    @staticmethod
    def of(sizes: Any) -> "Shape":
        """A tuple's items stay on the stack, so that shape must not outlive the current function."""
        if isinstance(sizes, Shape):
            return sizes
        items = [index(size).value for size in (sizes if isinstance(sizes, tuple) else (sizes,))]
        return Shape.at(trace.array_on_stack(I64, items), len(items))

    @property
    def pointer(self) -> Any:
        return builder().extract_value(self.value, 0)

    def length(self) -> Vector:
        return scalar(builder().extract_value(self.value, 1))

    if TYPE_CHECKING:  # Python's len() must give an int, so compiled code calls length() for it

        def __len__(self) -> int: ...

    def _address(self, position: Any) -> Any:
        return builder().gep(self.pointer, [(index(position) * 8).value])

    def _item(self, position: Vector) -> Vector:
        return scalar(builder().load(builder().bitcast(self._address(position), I64.as_pointer())))

    @overload
    def __getitem__(self, position: slice) -> "Shape": ...
    @overload
    def __getitem__(self, position: int | Vector) -> Number: ...
    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            start, count = slice_bounds(position, self.length())
            return Shape.at(self._address(start), count)
        given = index(position)
        position = where(given < 0, given + self.length(), given)
        inside = (position >= 0) & (position < self.length())
        failure.fail_unless(inside, "IndexError: the shape {} has no dimension {}" + trace.current().place, self, given)
        return self._item(position)

    def __iter__(self) -> Any:
        raise TypeError("a shape's length is not known when the kernel compiles; index it, as in shape[0]")

    def __add__(self, other: Any) -> "Shape":
        other = Shape.of(other)
        rank = self.length() + other.length()
        joined = Shape.at(scratch_bytes(rank, 8), rank)
        copy_bytes(joined.pointer, self.pointer, self.length() * 8)
        copy_bytes(joined._address(self.length()), other.pointer, other.length() * 8)
        return joined

    def __radd__(self, other: Any) -> "Shape":
        return Shape.of(other) + self

    def __eq__(self, other: Any) -> Any:
        return trace.call(_are_equal, self, Shape.of(other))

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    def product(self) -> Vector:
        code, running = builder(), trace.stack_slot(I64)
        code.store(I64(1), running)
        with trace.loop(index(0), self.length(), 1) as position:
            code.store(code.mul(code.load(running), self._item(position).value), running)
        return scalar(code.load(running))

    def as_detail(self) -> Any:
        return failure.detail("h", self.pointer, self.length().value)


def _are_equal(left: Shape, right: Shape) -> bool:
    if len(left) != len(right):
        return False
    equal = True
    for axis in range(len(left)):
        equal &= left[axis] == right[axis]
    return equal
