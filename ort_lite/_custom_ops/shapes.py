"""What a shape rule sees, and the rule of broadcasting."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ort_lite._base.broadcasting import MISMATCH, common_shape, common_size, sizes_fit
from ort_lite._base.element_types import DType, canonical
from ort_lite._base.schema import Schema
from ort_lite._compiler.kernels import broadcasting
from ort_lite._compiler.vectors import trace
from ort_lite._custom_ops.checks import require
from ort_lite._custom_ops.dimension import Dimension, NotKnownYet

DeclaredShape = tuple[int | str | None, ...]


class TensorSpec:
    """A tensor as far as it is known before a run.

    ``dims`` is None where the rank is unknown, and holds a name or None for an unknown dimension.
    ``value`` is the array where the model shows it as a small constant, and otherwise None.
    """

    __slots__ = ("dims", "dtype", "value")

    def __init__(
        self,
        dtype: DTypeLike,
        dims: Sequence[int | str | None] | None = None,
        value: NDArray[Any] | None = None,
    ) -> None:
        self.dtype: DType = canonical(np.dtype(dtype))
        self.dims: DeclaredShape | None = None if dims is None else tuple(dims)
        self.value = value

    @property
    def shape(self) -> tuple[Any, ...]:
        """The dimensions, to compute with. Asking for them where the rank is unknown ends the rule."""
        if self.dims is None:
            raise NotKnownYet
        return tuple(size if isinstance(size, int) else Dimension(size) for size in self.dims)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def _refuse_array_use(self, *unused: Any) -> NoReturn:
        raise TypeError("a shape rule gets a TensorSpec, not an array; use its .shape, or .value for a constant")

    __getitem__ = __len__ = _refuse_array_use

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"TensorSpec({self.dtype}, {self.dims})"


def dtypes_of(specs: Sequence[TensorSpec | None]) -> list[DType | None]:
    return [spec.dtype if spec else None for spec in specs]


def input_names(schema: Schema, count: int) -> list[str]:
    """As the body would spell them."""
    slots = enumerate(map(schema.input_slot, range(count)))
    return [f"{slot.name}[{at - schema.fixed_input_count}]" if slot.variadic else slot.name for at, slot in slots]


def declared(shape: Any) -> DeclaredShape | None:
    """A shape that a rule returned, with plain sizes, names and None."""
    if shape is None:
        return None
    if not isinstance(shape, tuple | list):
        raise TypeError(f"the shape rule gave {shape!r}, but a shape is a tuple of dimensions")
    for size in shape:
        if not (size is None or isinstance(size, Dimension) or (isinstance(size, int | np.integer) and size >= 0)):
            raise TypeError(f"the shape rule gave the dimension {size!r}; use a size, or None if it is unknown")
    return tuple(size.name if isinstance(size, Dimension) else size if size is None else int(size) for size in shape)


@trace.inline
def broadcast_shapes(*shapes: Any) -> Any:
    """The shape that numpy would broadcast these to, in a body, a shape rule or a kernel.

    >>> broadcast_shapes((4, 1), (3,))
    (4, 3)
    """
    return functools.reduce(broadcasting.broadcast_pair if trace.active() else _broadcast_pair, shapes)


def _broadcast_pair(left: Sequence[Any], right: Sequence[Any]) -> tuple[Any, ...]:
    def merge(one: Any, other: Any) -> Any:
        if isinstance(one, Dimension) or isinstance(other, Dimension):
            return _common_dimension(one, other)
        require(sizes_fit(one, other), MISMATCH, left, right)
        return common_size(one, other)

    return common_shape(left, right, merge)


def _common_dimension(one: Any, other: Any) -> Any:
    """As much as is known of the result, where a size is not."""
    unknown, partner = (one, other) if isinstance(one, Dimension) else (other, one)
    if isinstance(partner, Dimension):
        return unknown if unknown.is_same(partner) else Dimension()
    return unknown if partner == 1 else partner
