"""Vector loads and stores at any stride, under a mask. No lane that is masked off touches memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from ort_lite._compiler.kernels.tensor import Tensor, from_stored, stored_type, to_stored
from ort_lite._compiler.vectors import lanes, trace
from ort_lite._compiler.vectors.failure import fail_unless
from ort_lite._compiler.vectors.llvm_types import llvm_type_of
from ort_lite._compiler.vectors.trace import I8, I32, POINTER, builder
from ort_lite._compiler.vectors.vector import BOOL, INT64, Vector, constant, convert, shuffle

_STRAYED = "IndexError: a fault in ort-lite made a loop leave its tensor"


@dataclass(frozen=True)
class Memory:
    """A tensor, seen through ``mask``: None for all lanes, or a bool for each, or one for them all."""

    tensor: Tensor
    mask: Vector | None

    def one(self, offset: Vector) -> Vector:
        """A single element, which is read if any lane is wanted."""
        mask = None if self.mask is None else lanes.any_of(self.mask)
        self._check(offset, mask)
        kind = stored_type(self.tensor.dtype)
        pointer = self._pointer(offset, llvm_type_of(kind))
        if mask is not None:
            spare = trace.stack_slot(llvm_type_of(kind))
            builder().store(constant(0, kind).value, spare)
            pointer = builder().select(mask.value, pointer, spare)
        return from_stored(Vector(kind, 0, builder().load(pointer, align=1)), self.tensor.dtype)

    def interleaved(self, start: Vector, count: int, stride: int, phases: Sequence[int]) -> list[Vector]:
        """For each phase, which is under the stride, the ``count`` elements ``start + phase + i * stride``."""
        step = abs(stride)
        length = step * (count - 1) + max(phases) + 1
        order = range(count) if stride > 0 else range(count - 1, -1, -1)
        mask = self._lane_mask(count)
        if mask is not None and (step, order[0]) != (1, 0):
            picks = [order[at // step] if at % step in phases else count for at in range(length)]
            mask = shuffle(mask, constant(False, BOOL, count), picks)
        run = self._run(start if stride > 0 else start + stride * (count - 1), length, mask)
        parts = (run if stride == 1 else shuffle(run, run, [phase + step * lane for lane in order]) for phase in phases)
        return [from_stored(part, self.tensor.dtype) for part in parts]

    def transposed(self, start: Vector, count: int, stride: Vector, side: int) -> list[Vector]:
        """The same for any stride, and for ``side`` neighbouring phases, a power of two. It takes no mask."""
        columns = [lanes.join([self._run(start + stride * lane, side, None) for lane in range(count)])]
        while len(columns) < side:
            columns = [lanes.take(column, phase, step=2) for phase in (0, 1) for column in columns]
        return [from_stored(column, self.tensor.dtype) for column in columns]

    def gathered(self, start: Vector, offsets: Vector) -> Vector:
        if self.mask is None:  # on many processors the instruction for this is slower than a load for each lane
            self._check(start + offsets, None)
            loaded = constant(0, stored_type(self.tensor.dtype), offsets.lanes)
            first = self._pointer(start, loaded.llvm_type.element)
            for lane in map(I32, range(offsets.lanes)):
                element = builder().load(
                    builder().gep(first, [builder().extract_element(offsets.value, lane)]), align=1
                )
                loaded = loaded.holding(builder().insert_element(loaded.value, element, lane))
            return from_stored(loaded, self.tensor.dtype)
        spare, mask = constant(0, stored_type(self.tensor.dtype), offsets.lanes), self._full_mask(offsets.lanes)
        name = f"llvm.masked.gather.{spare.suffix}.v{offsets.lanes}p0"
        loaded = trace.external(name, spare.llvm_type, self._pointers(start, offsets), I32(1), mask.value, spare.value)
        return from_stored(spare.holding(loaded), self.tensor.dtype)

    def scatter(self, start: Vector, offsets: Vector, values: Vector) -> None:
        stored, mask = to_stored(values, self.tensor.dtype), self._full_mask(offsets.lanes)
        name = f"llvm.masked.scatter.{stored.suffix}.v{offsets.lanes}p0"
        trace.external(name, ir.VoidType(), stored.value, self._pointers(start, offsets), I32(1), mask.value)

    def store(self, start: Vector, phases: Sequence[Vector]) -> None:
        """Write these vectors interleaved: the first lane of each, then the second, and so on."""
        count, step = phases[0].lanes, len(phases)
        stored, mask = to_stored(phases[0], self.tensor.dtype), self._lane_mask(count)
        if step > 1:
            parts = [stored, *(to_stored(phase, self.tensor.dtype) for phase in phases[1:])]
            joined = lanes.join(parts + parts[-1:] * (2 ** (step - 1).bit_length() - step))
            stored = shuffle(joined, joined, [phase * count + lane for lane in range(count) for phase in range(step)])
            mask = mask if mask is None else shuffle(mask, mask, [at // step for at in range(count * step)])
        self._check_run(start, stored.lanes, mask)
        pointer = self._pointer(start, stored.llvm_type)
        if mask is None:
            builder().store(stored.value, pointer, align=1)
        else:
            name = f"llvm.masked.store.{stored.suffix}.p0"
            trace.external(name, ir.VoidType(), stored.value, pointer, I32(1), mask.value)

    def fetch(self, offset: Vector) -> None:
        """Into the second cache. The element may lie outside the tensor."""
        trace.external("llvm.prefetch.p0", ir.VoidType(), self._pointer(offset, I8), I32(0), I32(2), I32(1))

    def _run(self, start: Vector, length: int, mask: Vector | None) -> Vector:
        self._check_run(start, length, mask)
        spare = constant(0, stored_type(self.tensor.dtype), length)
        pointer = self._pointer(start, spare.llvm_type)
        if mask is None:
            return spare.holding(builder().load(pointer, align=1))
        name = f"llvm.masked.load.{spare.suffix}.p0"
        return spare.holding(trace.external(name, spare.llvm_type, pointer, I32(1), mask.value, spare.value))

    def _lane_mask(self, count: int) -> Vector | None:
        return None if self.mask is None else convert(self.mask, BOOL, count)

    def _full_mask(self, count: int) -> Vector:
        return convert(True if self.mask is None else self.mask, BOOL, count)

    def _pointer(self, offset: Vector, pointee: Any) -> Any:
        element = ir.IntType(8 * self.tensor.dtype.itemsize).as_pointer()
        address = builder().gep(builder().bitcast(self.tensor.pointer, element), [offset.value])
        return builder().bitcast(builder().bitcast(address, POINTER), pointee.as_pointer())

    def _pointers(self, start: Vector, offsets: Vector) -> Any:
        if trace.current().unit.checked:
            self._check(start + offsets, self.mask)
        element = ir.IntType(8 * self.tensor.dtype.itemsize)
        addresses = builder().gep(self._pointer(start, element), [offsets.value], source_etype=element)
        addresses.type = ir.VectorType(POINTER, offsets.lanes)  # llvmlite knows no vector of addresses
        return addresses

    def _check_run(self, start: Vector, length: int, mask: Vector | None) -> None:
        if not trace.current().unit.checked:
            return
        if mask is not None:
            self._check(start + lanes.arange(length, INT64) if length else start, mask)
        else:  # its two ends settle it, and compile faster than a test of each lane
            fail_unless((start >= 0) & (start <= self.tensor.size - max(length, 1)), _STRAYED)

    def _check(self, offsets: Vector, mask: Vector | None) -> None:
        if trace.current().unit.checked:
            strays = (offsets < 0) | (offsets >= self.tensor.size)
            strays = strays if mask is None else strays & mask
            fail_unless(~lanes.any_of(strays), _STRAYED)
