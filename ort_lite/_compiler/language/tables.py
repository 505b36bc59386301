"""A global numpy array inside a kernel: a constant of the machine code, read as numpy would."""

import collections
import enum
import functools
import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from ort_lite._compiler.kernels.tensor import Tensor
from ort_lite._compiler.language.values import NO_ARRAYS, Complex, Composite, Member, is_number, mapped, typed
from ort_lite._compiler.syntax.backend import UNBOUND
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
    dtype: Any  # if it is complex, ``elements`` has the parts

    @staticmethod
    def of(array: np.ndarray[Any, Any]) -> "Table":
        if array.dtype.kind not in "biufc" or array.real.itemsize > 8:
            raise TypeError(f"a global array must hold numbers, not {array.dtype}")
        dtype = array.dtype.newbyteorder("=")
        content, part = array.astype(dtype).tobytes(), dtype.type(0).real.dtype
        elements = Tensor.over(_constant(content), len(content) // part.itemsize, part)
        steps = tuple(math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim))
        return Table(elements, 0, array.shape, steps, dtype)

    def __repr__(self) -> str:
        return f"global array of {self.dtype} with {self.ndim} axes"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def T(self) -> "Table":
        return Table(self.elements, self.start, self.shape[::-1], self.steps[::-1], self.dtype)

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
        found = Table(self.elements, start, (*shape, *self.shape[rest]), (*steps, *self.steps[rest]), self.dtype)
        if found.ndim:
            return found
        if self.dtype.kind == "c":
            return Complex(self.elements[2 * start], self.elements[2 * start + 1])
        return self.elements[start]


def item_of_array(array: np.ndarray[Any, Any], position: Any) -> Any:
    """Of a structured array, a field or a record."""
    if not (names := array.dtype.names):
        return Table.of(array)[position]
    if isinstance(position, str):
        return array[position]
    return _record_class(names)(*(item_of_array(array[name], position) for name in names))


@functools.cache
def _record_class(names: tuple[str, ...]) -> Any:
    return collections.namedtuple("Record", names)


def variable(value: Any) -> Any:
    """In the form that can meet another value, where a constant of its kind could not."""
    if isinstance(value, np.ndarray) and not value.dtype.names:
        return Table.of(value)
    if isinstance(value, complex | np.complexfloating):
        return Complex(typed(value.real), typed(value.imag))
    if isinstance(value, enum.Enum) and value is not UNBOUND and is_number(value.value) and not is_number(value):
        return Member(type(value), value.value)
    return mapped(variable, value) if isinstance(value, tuple) else value


def _constant(content: bytes) -> Any:
    module, name = trace.builder().module, f"table.{hashlib.sha256(content).hexdigest()[:32]}"
    if name not in module.globals:
        table = ir.GlobalVariable(module, ir.ArrayType(I8, len(content)), name)
        table.linkage, table.global_constant, table.unnamed_addr, table.align = "private", True, True, 16
        table.initializer = table.type.pointee(bytearray(content))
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
