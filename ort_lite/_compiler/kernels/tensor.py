"""A tensor inside a kernel."""

import functools
from typing import TYPE_CHECKING, Any, cast, overload

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from ort_lite._base.element_types import ALL_CODES, NUMPY_CODES, DType, code_of, from_code
from ort_lite._compiler.kernels.shape import Shape, copy_bytes, slice_bounds
from ort_lite._compiler.vectors import float16, trace
from ort_lite._compiler.vectors.failure import fail_unless
from ort_lite._compiler.vectors.lanes import Number, arange, known_count
from ort_lite._compiler.vectors.llvm_types import llvm_type_of
from ort_lite._compiler.vectors.trace import I32, I64, POINTER, Traced, builder
from ort_lite._compiler.vectors.vector import (
    BOOL,
    FLOAT64,
    Vector,
    computed_as,
    convert,
    index,
    larger,
    scalar,
    smaller,
)

# The bridge's Tensor.
TENSOR = ir.LiteralStructType([POINTER, I64, I64, POINTER, I64, I64, POINTER])
_DATA, _SIZE, _RANK, _SHAPE, _TYPE, _ITEMSIZE = range(6)
_LINE, LARGEST_CACHED = 64, 1 << 24  # in bytes
_BYTE = np.dtype(np.uint8)
_NUMBERS = [dtype for dtype in NUMPY_CODES if dtype.kind in "biuf"]


def stored_type(dtype: DType) -> DType:
    """What an element is in memory."""
    return float16.BITS if dtype == np.float16 else _BYTE if dtype == BOOL else dtype


def to_stored(values: Vector, dtype: DType) -> Vector:
    return float16.narrow(values) if dtype == np.float16 else values.astype(dtype).astype(stored_type(dtype))


def from_stored(stored: Vector, dtype: DType) -> Vector:
    return float16.widen(stored) if dtype == np.float16 else stored.astype(dtype)


class Tensor(Traced):
    """Contiguous elements. ``x[i]`` counts through all of them, and ``x[i, j]`` takes one index an axis.

    The count of indices is always checked, and their values only if the session has ``kernels="checked"``.
    They do not wrap around.
    float16 is read as float32, and rounded when it is written.
    """

    llvm_type = TENSOR
    __array_ufunc__ = None

    def __init__(self, dtype: DType | None, writable: bool, value: Any, is_flat: bool = False) -> None:
        self._dtype, self._writable, self._is_flat, self.value = dtype, writable, is_flat, value

    def __repr__(self) -> str:
        return f"{'untyped' if self._dtype is None else self._dtype} tensor"

    @staticmethod
    def over(pointer: Any, count: Any, dtype: DType) -> "Tensor":
        fields = pointer, index(count).value, I64(1), POINTER(None), I64(code_of(dtype)), I64(dtype.itemsize)
        return Tensor(dtype, True, trace.struct(TENSOR, *fields, POINTER(None)), is_flat=True)

    def with_shape(self, shape: Shape) -> "Tensor":
        value = builder().insert_value(self.value, shape.length().value, _RANK)
        return Tensor(self._dtype, False, builder().insert_value(value, shape.pointer, _SHAPE))

    @property
    def type_code(self) -> Vector:
        """ONNX's, or 0 for an absent input or attribute."""
        return scalar(self._field(_TYPE))

    def _field(self, position: int) -> Any:
        return builder().extract_value(self.value, position)

    @property
    def pointer(self) -> Any:
        return self._field(_DATA)

    @property
    def dtype(self) -> DType:
        if self._dtype is None:
            raise TypeError("an untyped tensor has no dtype; use .holds(dtype), .view(dtype) or .read(i, dtype)")
        return self._dtype

    @property
    def size(self) -> Number:
        return scalar(self._field(_SIZE))

    @property
    def ndim(self) -> Number:
        return scalar(self._field(_RANK))

    @property
    def shape(self) -> Shape:
        if self._is_flat:  # it has no shape in memory to point at, and a tuple does all that a Shape does
            return cast(Shape, (self.size,))
        return Shape.at(self._field(_SHAPE), self.ndim)

    @property
    def itemsize(self) -> Number:
        return scalar(self._field(_ITEMSIZE)) if self._dtype is None else self._dtype.itemsize

    def length(self) -> Vector:
        return self.shape[0]

    if TYPE_CHECKING:  # as in Shape

        def __len__(self) -> int: ...

    def holds(self, kind: Any) -> Number:
        """Whether its type is ``kind``, or one of a family such as ``np.floating``."""
        if self._dtype is not None:
            return bool(np.issubdtype(self._dtype, kind))
        family = sum(1 << code for code in ALL_CODES if np.issubdtype(from_code(code), kind))
        return ((index(family) >> self.type_code) & 1) != 0

    def view(self, dtype: DTypeLike) -> "Tensor":
        """The same bytes as another type. The shape holds only if the item size is the same."""
        dtype = np.dtype(dtype)
        size = self.size * self.itemsize // dtype.itemsize
        # The field _ITEMSIZE stays, to tell which items the shape counts.
        value = builder().insert_value(self.value, size.value, _SIZE)
        value = builder().insert_value(value, I64(code_of(dtype)), _TYPE)
        return Tensor(dtype, self._writable, value, self._is_flat)

    def window(self, start: Number, count: Number) -> "Tensor":
        """A read-only, flat view of some elements."""
        part = Tensor.over(self._address(start, count), count, self.dtype)
        return Tensor(self.dtype, False, part.value, is_flat=True)

    @overload
    def __getitem__(self, position: slice) -> "Tensor": ...
    @overload
    def __getitem__(self, position: int | Vector | tuple[Number, ...]) -> Number: ...
    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            part = self.window(*slice_bounds(position, self.size))
            return Tensor(self.dtype, self._writable, part.value, is_flat=True)
        return scalar(self._load(self._offset(position), 0).value, computed_as(self.dtype))

    def __setitem__(self, position: int | Vector | tuple[Number, ...], value: Number) -> None:
        self.store(self._offset(position), self._as_element(value))

    def __iter__(self) -> Any:
        raise TypeError("a tensor cannot be iterated in a kernel; loop over range(x.size)")

    def read(self, position: int | Vector | tuple[Number, ...], dtype: DTypeLike) -> Number:
        """One element converted to ``dtype``, of an untyped tensor too."""
        dtype = computed_as(dtype)

        def read_as(candidates: list[DType]) -> Vector:
            first, *others = candidates
            element = functools.partial(self.view(first).read, position, dtype)
            return trace.branch(self.holds(first), element, lambda: read_as(others)) if others else element()

        return read_as(_NUMBERS) if self._dtype is None else scalar(self[position].astype(dtype).value, dtype)

    def load(self, start: Number, lanes: int, count: Number | None = None, fill: Number = 0) -> Vector:
        """A vector from ``start`` on. With ``count``, only so many are read, and the rest are ``fill``."""
        whole = functools.partial(self._load, start, known_count(lanes))
        return (
            whole() if count is None else trace.branch(index(count) >= lanes, whole, lambda: whole(count, fill), True)
        )

    def _load(self, start: Any, lanes: int, count: Any = None, fill: Any = 0) -> Vector:
        code, stored = builder(), Vector(stored_type(self.dtype), lanes, None)
        pointer = self._typed_address(start, stored, count)
        if count is None:
            stored = stored.holding(code.load(pointer, align=1))
        else:
            padding = to_stored(self._as_element(fill, lanes), self.dtype).value
            name = f"llvm.masked.load.{stored.suffix}.p0"
            stored = stored.holding(
                trace.external(name, stored.llvm_type, pointer, I32(1), _first(count, lanes), padding)
            )
        return from_stored(stored, self.dtype)

    def store(self, start: Number, values: Vector, count: Number | None = None) -> None:
        """Write a vector from ``start`` on, or only its first ``count`` lanes."""
        self._require_writable()
        whole = functools.partial(self._store, start, to_stored(values, self.dtype))
        if count is None:
            whole()
        else:
            trace.branch(index(count) >= values.lanes, whole, lambda: whole(count), True)

    def _store(self, start: Any, stored: Vector, count: Any = None) -> None:
        pointer = self._typed_address(start, stored, count)
        if count is None:
            builder().store(stored.value, pointer, align=1)
        else:
            name = f"llvm.masked.store.{stored.suffix}.p0"
            trace.external(name, ir.VoidType(), stored.value, pointer, I32(1), _first(count, stored.lanes))

    def stream(self, start: Number, values: Vector, count: Number | None = None) -> None:
        """As ``store``, but in a tensor too large to stay in the cache, whole lines go past it."""
        self._require_writable()
        code, stored = builder(), to_stored(values, self.dtype)

        def past_the_cache() -> None:
            store = code.store(stored.value, self._typed_address(start, stored, None), align=_LINE)
            store.set_metadata("nontemporal", code.module.add_metadata([I32(1)]))

        def whole() -> None:
            address = scalar(code.ptrtoint(self.pointer, I64)) + index(start) * self.itemsize
            ragged = (address | max(stored.lanes, 1) * self.itemsize) & (_LINE - 1)
            is_cached = (self.size * self.itemsize <= LARGEST_CACHED) | (ragged != 0)
            trace.branch(is_cached, lambda: self._store(start, stored), past_the_cache)

        if count is None:
            whole()
        else:
            trace.branch(index(count) >= values.lanes, whole, lambda: self._store(start, stored, count), True)

    def copy_from(self, start: Number, source: "Tensor", source_start: Number, count: Number) -> None:
        """Copy ``count`` elements of a tensor of the same type."""
        self._require_writable()
        if source.dtype != self.dtype:
            raise TypeError(f"a {source} cannot be copied into a {self}")
        copy_bytes(self._address(start, count), source._address(source_start, count), index(count) * self.itemsize)

    def prefetch(self, position: Number) -> None:
        """Start to bring an element into the cache. It may lie outside the tensor."""
        pointer = builder().gep(self.pointer, [(index(position) * self.itemsize).value])
        trace.external("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))

    def _as_element(self, value: Any, lanes: int = 0) -> Vector:
        """What is bound for float16 does not pass through float32, which would round it twice."""
        if self.dtype != np.float16:
            return convert(value, self.dtype, lanes)
        return convert(value, value.dtype if isinstance(value, Vector) else FLOAT64, lanes)

    def _require_writable(self) -> None:
        if not self._writable:
            raise TypeError("a kernel cannot write to an input or an attribute")

    def _offset(self, position: Any) -> Vector:
        if not isinstance(position, tuple):
            return index(position)
        offset, shape, place = index(0), self.shape, trace.current().place
        self._require_one_index_an_axis(len(position))
        if self._is_flat:
            return index(position[0] if position else 0)
        for axis, step in enumerate(map(index, position)):
            if trace.current().unit.checked:
                inside = (step >= 0) & (step < shape[axis])
                fail_unless(inside, "IndexError: index {} is outside the shape {}" + place, position, shape)
            offset = offset * shape[axis] + step
        return offset

    def _require_one_index_an_axis(self, indices: int) -> None:
        """Unlike a check of their values, this costs a loop nothing: it is the same in every round."""
        place, counted = trace.current().place, scalar(self._field(_ITEMSIZE))
        message = "IndexError: {} indices for the shape {}; give one for each axis, or one that counts all elements"
        fail_unless(self.ndim == indices, message + place, indices, self.shape)
        if not self._is_flat:
            message = "IndexError: the shape {} counts items of {} bytes, so a view of it as {} takes a single index"
            fail_unless(counted == self.itemsize, message + place, self.shape, counted, self.dtype)

    def _address(self, start: Any, count: Any) -> Any:
        start, count = index(start), index(count)
        if trace.current().unit.checked:
            inside = (count == 0) | ((count > 0) & (start >= 0) & (start <= self.size - count))
            message = "IndexError: {} elements from index {} are outside a tensor of {}" + trace.current().place
            fail_unless(inside, message, count, start, self.size)
        elements = builder().bitcast(self.pointer, ir.IntType(8 * self.dtype.itemsize).as_pointer())
        return builder().bitcast(builder().gep(elements, [start.value]), POINTER)

    def _typed_address(self, start: Any, stored: Vector, count: Any) -> Any:
        touched = max(stored.lanes, 1) if count is None else _clipped(count, stored.lanes)
        return builder().bitcast(self._address(start, touched), llvm_type_of(stored.dtype, stored.lanes).as_pointer())


def _clipped(count: Any, lanes: int) -> Vector:
    return larger(smaller(index(count), lanes), 0)


def _first(count: Any, lanes: int) -> Any:
    return (arange(lanes) < _clipped(count, lanes).astype(np.int32)).value
