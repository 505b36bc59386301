"""What a resize step gets besides tensors: outputs to allocate, variadic slots and text."""

from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from llvmlite import ir

from ort_lite._base.element_types import DType
from ort_lite._compiler.kernels.shape import Shape
from ort_lite._compiler.kernels.tensor import TENSOR, Tensor
from ort_lite._compiler.vectors import failure, trace
from ort_lite._compiler.vectors.lanes import Number
from ort_lite._compiler.vectors.trace import I1, I8, I32, I64, POINTER, Traced, builder
from ort_lite._compiler.vectors.vector import Vector, index, scalar

_SPAN = ir.LiteralStructType([POINTER, I64, I64])


def tensor_at(array: Any, position: Any) -> Any:
    code = builder()
    return code.load(code.gep(code.bitcast(array, TENSOR.as_pointer()), [index(position).value]))


def _allocate(position: Vector, shape: Any, dtype: DType | None) -> Tensor:
    sizes = Shape.of(shape)
    pointer = trace.external("ort_lite_allocate", POINTER, position.value, sizes.pointer, sizes.length().value)
    trace.return_if(builder().icmp_unsigned("==", pointer, POINTER(None)))
    tensor = Tensor(dtype, True, tensor_at(pointer, 0))
    if trace.current().unit.checked:  # an element that is never written then shows, as NaN or -1
        whole = tensor.view(np.uint8)
        trace.external("llvm.memset.p0.i64", ir.VoidType(), whole.pointer, I8(-1), whole.size.value, I1(0))
    return tensor


class Output(Traced):
    """An output that has no memory yet."""

    llvm_type = I64

    def __init__(self, dtype: DType | None, value: Any) -> None:
        self._dtype, self.value = dtype, value

    def __repr__(self) -> str:
        return "output (call .allocate(shape) for its tensor)"

    def allocate(self, shape: Shape | tuple[Number, ...] | int) -> Tensor:
        """The output's tensor, whose every element the kernel must write."""
        return _allocate(scalar(self.value), shape, self._dtype)


class Variadic(Traced):
    """The tensors of a variadic slot. Supports ``len`` and indexing."""

    llvm_type = _SPAN

    def __init__(self, dtype: DType | None, is_output: bool, value: Any) -> None:
        self._dtype, self._is_output, self.value = dtype, is_output, value

    def __repr__(self) -> str:
        return "list of tensors"

    @staticmethod
    def of(array: Any, first: int, end: Any, dtype: DType | None, is_output: bool) -> "Variadic":
        return Variadic(dtype, is_output, trace.struct(_SPAN, array, I64(first), builder().sub(end, I64(first))))

    def length(self) -> Vector:
        return scalar(builder().extract_value(self.value, 2))

    if TYPE_CHECKING:  # as in Shape

        def __len__(self) -> int: ...

    def _slot(self, position: Any) -> Vector:
        position = index(position)
        inside = (position >= 0) & (position < self.length())
        message = "IndexError: there is no tensor {} among {}" + trace.current().place
        failure.fail_unless(inside, message, position, self.length())
        return position + scalar(builder().extract_value(self.value, 1))

    def __getitem__(self, position: Number) -> Tensor:
        return Tensor(
            self._dtype,
            self._is_output,
            tensor_at(builder().extract_value(self.value, 0), self._slot(position)),
        )

    def __iter__(self) -> Any:
        raise TypeError("a list of tensors cannot be iterated in a kernel; loop over range(len(tensors))")

    def allocate(self, position: Number, shape: Shape | tuple[Number, ...] | int) -> Tensor:
        """Give one of the outputs its memory."""
        if not self._is_output:
            raise TypeError("only outputs are allocated")
        return _allocate(self._slot(position), shape, self._dtype)


class Text(Traced):
    """A string attribute. It can be compared with a constant, and shown in a message."""

    llvm_type = POINTER

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return "string"

    def __eq__(self, other: Any) -> Any:
        if not isinstance(other, str):
            raise TypeError("a string attribute can be compared only with a constant string")
        order = trace.external("strcmp", I32, self.value, trace.c_string(other))
        return scalar(builder().sext(order, I64)) == 0

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    def __bool__(self) -> NoReturn:
        raise TypeError("a str attribute is not known when the body compiles; annotate it with Literal[...]")

    __hash__ = __bool__

    def as_detail(self) -> Any:
        return failure.detail("s", self.value)
