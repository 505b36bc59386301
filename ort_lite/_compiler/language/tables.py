"""A global numpy array inside a kernel: a constant of the machine code, read as numpy would."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from ort_lite._compiler.kernels.tensor import Tensor
from ort_lite._compiler.language.values import NO_ARRAYS, Composite
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.failure import fail_unless
from ort_lite._compiler.vectors.trace import I8, POINTER
from ort_lite._compiler.vectors.vector import index, larger, smaller, where


@dataclass(frozen=True, eq=False, repr=False)
class Table(Composite):
    """``start`` and ``steps`` count in ``elements``. A size stays a Python integer while it is known."""

    elements: Tensor
    start: Any
    shape: tuple[Any, ...]
    steps: tuple[Any, ...]

    @staticmethod
    def of(array: np.ndarray[Any, Any]) -> "Table":
        if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
            raise TypeError(f"a global array must hold real numbers, not {array.dtype}")
        dtype = array.dtype.newbyteorder("=")
        elements = Tensor.over(_constant(array.astype(dtype).tobytes()), array.size, dtype)
        steps = tuple(math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim))
        return Table(elements, 0, array.shape, steps)

    def __repr__(self) -> str:
        return f"global array of {self.dtype} with {self.ndim} axes"

    @property
    def dtype(self) -> Any:
        return self.elements.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def T(self) -> "Table":
        return Table(self.elements, self.start, self.shape[::-1], self.steps[::-1])

    def length(self) -> Any:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self.length(), int):
            raise TypeError("this part of a global array cannot be unpacked, since its length is not a constant")
        return (self[at] for at in range(self.length()))

    def __getitem__(self, position: Any) -> Any:
        parts = position if isinstance(position, tuple) else (position,)
        if len(parts) > self.ndim:
            raise IndexError(f"{len(parts)} indices for a {self}")
        if any(isinstance(part, Table | np.ndarray | tuple) for part in parts):
            raise TypeError(NO_ARRAYS)
        start, shape, steps = self.start, [], []
        for part, size, step in zip(parts, self.shape, self.steps, strict=False):
            if isinstance(part, slice):
                first, count, stride = _sliced(part, size)
                shape.append(count)
                steps.append(step * stride)
            else:
                first = _wrapped(part, size)
                if trace.current().unit.checked:
                    message = "IndexError: index {} is outside a global array of shape {}" + trace.current().place
                    fail_unless((first >= 0) & (first < size), message, part, self.shape)
            start = start + first * step
        rest = slice(len(parts), None)
        found = Table(self.elements, start, (*shape, *self.shape[rest]), (*steps, *self.steps[rest]))
        return found if found.ndim else self.elements[start]


def _constant(content: bytes) -> Any:
    module, name = trace.builder().module, f"table.{hashlib.sha256(content).hexdigest()[:32]}"
    if name not in module.globals:
        variable = ir.GlobalVariable(module, ir.ArrayType(I8, len(content)), name)
        variable.linkage, variable.global_constant, variable.unnamed_addr, variable.align = "private", True, True, 16
        variable.initializer = variable.type.pointee(bytearray(content))
    return module.globals[name].bitcast(POINTER)


def _wrapped(position: Any, size: Any) -> Any:
    position = index(position)
    return where(position < 0, position + size, position)


def _sliced(part: slice, size: Any) -> tuple[Any, Any, Any]:
    """Its first position, its length and its step."""
    if all(isinstance(number, int | None) for number in (part.start, part.stop, part.step, size)):
        positions = range(size)[part]
        return positions.start, len(positions), positions.step
    step = index(1 if part.step is None else part.step)
    fail_unless(step != 0, "ValueError: slice step cannot be zero" + trace.current().place)
    low = where(step < 0, -1, 0)

    def bound(given: Any, is_low: Any) -> Any:
        return (
            where(is_low, low, low + size) if given is None else smaller(larger(_wrapped(given, size), low), low + size)
        )

    first, stop = bound(part.start, step > 0), bound(part.stop, step < 0)
    return first, larger(-((first - stop) // step), 0), step
