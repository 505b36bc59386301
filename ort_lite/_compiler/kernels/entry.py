"""The entry point of a kernel, for one combination of types."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from ort_lite._base.element_types import ALL_CODES, DType, from_code
from ort_lite._base.schema import Attribute, Schema
from ort_lite._compiler.kernels.arguments import Output, Text, Variadic, tensor_at
from ort_lite._compiler.kernels.tensor import Tensor
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.trace import I64, POINTER, Unit, builder
from ort_lite._compiler.vectors.vector import BOOL, FLOAT64, INT64, scalar

# The bridge's Frame.
_FRAME = ir.LiteralStructType([POINTER, I64, POINTER, I64, POINTER])
ABSENT, UNTYPED = 0, -1


@dataclass(frozen=True)
class Frame:
    """The arrays of tensors that the bridge hands to an entry point."""

    inputs: Any
    input_count: Any
    outputs: Any
    output_count: Any
    attributes: Any


@contextmanager
def entry_point(unit: Unit, symbol: str) -> Iterator[Frame]:
    """Add ``int32_t symbol(const Frame*)`` to the unit."""
    unit.modules.append(module := ir.Module())
    with trace.new_function(unit, module, symbol, [POINTER]) as entry:
        frame = builder().load(builder().bitcast(entry.args[0], _FRAME.as_pointer()))
        yield Frame(*(builder().extract_value(frame, at) for at in range(len(_FRAME))))


@dataclass(frozen=True)
class Specialization:
    """``pattern`` has a type's code, ABSENT or UNTYPED for each input slot, and then for each attribute."""

    resize: Callable[..., Any]
    schema: Schema
    attributes: tuple[str, ...]  # those that the resize step takes
    pattern: tuple[int, ...]

    @property
    def title(self) -> str:
        return self.schema.title

    @property
    def identity(self) -> tuple[Any, ...]:
        return self.resize, self.schema, self.attributes, self.pattern

    def emit(self, unit: Unit, symbol: str) -> None:
        codes = self.pattern[len(self.schema.inputs) :]
        with entry_point(unit, symbol) as frame:
            named = {
                attribute.name: _attribute(attribute, tensor_at(frame.attributes, at)) if codes[at] else None
                for at, attribute in enumerate(self.schema.attributes)
                if attribute.name in self.attributes
            }
            inputs = self._inputs(frame.inputs, frame.input_count)
            trace.call(self.resize, *inputs, *self._outputs(frame.outputs, frame.output_count), **named)

    def _input_dtypes(self) -> list[DType | None]:
        return [from_code(code) if code in ALL_CODES else None for code in self.pattern[: len(self.schema.inputs)]]

    def _inputs(self, array: Any, count: Any) -> list[Any]:
        def argument(at: int, dtype: DType | None) -> Any:
            if self.schema.inputs[at].variadic:
                return Variadic.of(array, at, count, dtype, is_output=False)
            return None if self.pattern[at] == ABSENT else Tensor(dtype, False, tensor_at(array, at))

        return [argument(at, dtype) for at, dtype in enumerate(self._input_dtypes())]

    def _outputs(self, array: Any, count: Any) -> list[Any]:
        schema = self.schema
        bound = {
            slot.variable: dtype
            for slot, dtype in zip(schema.inputs, self._input_dtypes(), strict=True)
            if dtype is not None
        }
        dtypes = [bound.get(slot.variable) if slot.variable else slot.first_dtype for slot in schema.outputs]
        if schema.outputs[-1].variadic:
            return [Variadic.of(array, 0, count, dtypes[0], is_output=True)]
        return [Output(dtype, I64(at)) for at, dtype in enumerate(dtypes)]


def _attribute(attribute: Attribute, value: Any) -> Any:
    if attribute.kind is np.ndarray:
        return Tensor(attribute.choices[0] if len(attribute.choices) == 1 else None, False, value)
    if attribute.kind is str:
        return Text(builder().extract_value(value, 0))
    numbers = Tensor(FLOAT64 if attribute.kind is float else INT64, False, value)
    if attribute.is_list:
        return numbers
    return scalar((numbers[0] != 0).value, BOOL) if attribute.kind is bool else numbers[0]
