"""Memory for arrays. Scratch memory lasts until the kernel ends, so a loop must not ask for it in each turn."""

import math
from collections.abc import Sequence

import numpy as np

from ort_lite._base.element_types import DType
from ort_lite._compiler.codegen.scope import Scope
from ort_lite._compiler.kernels.resources import local, scratch
from ort_lite._compiler.kernels.tensor import Tensor
from ort_lite._compiler.program.expressions import Size
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.failure import fail_unless
from ort_lite._compiler.vectors.trace import I64, POINTER, builder
from ort_lite._compiler.vectors.vector import INT64, Vector, larger

_MOST_ELEMENTS = 2.0**48
_LARGEST_ON_THE_STACK = 256  # bytes; a program may have hundreds of arrays, and a thread a small stack


class Allocation:
    """A pointer and a capacity, in variables of the current function."""

    def __init__(self, dtype: DType) -> None:
        self._dtype, self._pointer, self._capacity = dtype, trace.stack_slot(POINTER), trace.stack_slot(I64)
        with builder().goto_entry_block():
            builder().store(POINTER(None), self._pointer)
            builder().store(I64(0), self._capacity)

    def get(self) -> Tensor:
        """All of it."""
        return self.first(Vector(INT64, 0, builder().load(self._capacity)))

    def set(self, tensor: Tensor) -> None:
        builder().store(tensor.pointer, self._pointer)
        builder().store(tensor.size.value, self._capacity)

    def first(self, count: Vector) -> Tensor:
        return Tensor.over(builder().load(self._pointer), count, self._dtype)

    def reserve(self, shape: Sequence[Size], scope: Scope, kept: Size = 0) -> Tensor:
        """It at least doubles when it grows, so that all that it ever had is in proportion to what it has."""
        count, old, kept_count = checked_count(shape, scope), self.get(), scope.size(kept)
        with builder().if_then((count > old.size).value, likely=False):
            self.set(grown := scratch(larger(count, 2 * old.size), self._dtype))
            if kept != 0:
                grown.copy_from(0, old, 0, kept_count)
        return self.first(count)


def working_memory(shape: Sequence[Size], dtype: DType, scope: Scope) -> Tensor:
    if not scope.is_repeated:
        return scratch(checked_count(shape, scope), dtype)
    if isinstance(count := math.prod(shape), int) and count * dtype.itemsize <= _LARGEST_ON_THE_STACK:
        return local(count, dtype)
    return Allocation(dtype).reserve(shape, scope)


def checked_count(shape: Sequence[Size], scope: Scope) -> Vector:
    if not isinstance(count := math.prod(shape), int) or count > _MOST_ELEMENTS:  # the product could wrap around
        elements = math.prod(scope.size(size).astype(np.float64) for size in shape)
        fail_unless(elements <= _MOST_ELEMENTS, "MemoryError: an intermediate array has {} elements", elements)
    return math.prod(map(scope.size, shape), start=scope.size(1))
