"""A compiled kernel, and its entry point for one combination of types."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from ort_lite._base.element_types import ALL_CODES, STRING, DType, code_of, from_code
from ort_lite._base.schema import Attribute, Schema
from ort_lite._compiler.kernels.arguments import Output, Text, Variadic, tensor_at
from ort_lite._compiler.kernels.tensor import Tensor
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.trace import I64, POINTER, Unit, builder
from ort_lite._compiler.vectors.vector import BOOL, FLOAT64, INT64, scalar

# The bridge's Frame.
_FRAME = ir.LiteralStructType([POINTER, I64, POINTER, I64, POINTER])
ABSENT, UNTYPED = 0, -1


@dataclass(frozen=True, eq=False)
class Kernel:
    resize: Callable[..., Any]
    schema: Schema
    attributes: tuple[str, ...]  # those that it takes
    accepts: Callable[[Sequence[DType | None]], bool]
    untyped: frozenset[str] = frozenset()

    @staticmethod
    def hand_written(
        resize: Callable[..., Any],
        schema: Schema,
        types: Collection[DTypeLike] | None,
        untyped: Collection[str],
    ) -> "Kernel":
        parameters = inspect.signature(resize).parameters.values()
        positional = [found.name for found in parameters if found.kind is not found.KEYWORD_ONLY]
        named = tuple(found.name for found in parameters if found.kind is found.KEYWORD_ONLY)
        inputs = [slot.name for slot in schema.inputs]
        offered = [found.name for found in schema.attributes if not (found.kind is str and found.is_list)]
        starred = any(found.kind in (found.VAR_POSITIONAL, found.VAR_KEYWORD) for found in parameters)
        if starred or len(positional) != len(inputs) + len(schema.outputs) or not set(named) <= set(offered):
            raise TypeError(
                f"the kernel of {schema.title} must take ({', '.join(inputs + ['out'] * len(schema.outputs))}), "
                f"and after a * any of the attributes ({', '.join(offered)})"
            )
        if unknown := set(untyped) - set(inputs):
            raise TypeError(f"untyped names {unknown.pop()!r}, but the inputs are {', '.join(inputs)}")
        if types is not None and (not inputs or inputs[0] in untyped):
            raise TypeError("types limits the type of the first input, so that one must exist and cannot be untyped")
        dtypes = None if types is None else [np.dtype(dtype) for dtype in types]
        mixed = {slot.name for slot in schema.inputs if slot.variadic and not slot.variable and len(slot.codes) > 1}
        return Kernel(
            resize,
            schema,
            named,
            lambda given: not dtypes or given[0] in dtypes,
            frozenset({*untyped, *mixed}),
        )

    def serves(self, dtypes: Sequence[DType | None]) -> bool:
        every_type = [dtype for dtype in (*dtypes, *self.schema.output_dtypes(dtypes)) if dtype is not None]
        return STRING not in every_type and self.accepts(dtypes)

    def specialize(self, dtypes: Sequence[DType | None], attributes: Mapping[str, Any]) -> "Specialization":
        pattern = []
        for position, slot in enumerate(self.schema.inputs):
            dtype = dtypes[position] if position < len(dtypes) else self._type_of_no_inputs(dtypes)
            pattern.append(ABSENT if dtype is None else UNTYPED if slot.name in self.untyped else code_of(dtype))
        pattern += [ABSENT if attributes.get(found.name) is None else UNTYPED for found in self.schema.attributes]
        return Specialization(self, tuple(pattern))

    def _type_of_no_inputs(self, dtypes: Sequence[DType | None]) -> DType:
        rest = self.schema.inputs[-1]
        sharing = (
            dtype for slot, dtype in zip(self.schema.inputs, dtypes, strict=False) if slot.variable == rest.variable
        )
        return next((dtype for dtype in sharing if rest.variable and dtype is not None), rest.first_dtype)


@dataclass(frozen=True)
class Specialization:
    """``pattern`` has a type's code, ABSENT or UNTYPED for each input slot, and then for each attribute."""

    kernel: Kernel
    pattern: tuple[int, ...]

    def emit(self, unit: Unit, symbol: str) -> None:
        """Add ``int32_t symbol(const Frame*)`` to the unit."""
        unit.modules.append(module := ir.Module())
        with trace.new_function(unit, module, symbol, [POINTER]) as entry:
            frame = builder().load(builder().bitcast(entry.args[0], _FRAME.as_pointer()))
            inputs, input_count, outputs, output_count, attributes = (
                builder().extract_value(frame, at) for at in range(5)
            )
            schema = self.kernel.schema
            named = {
                attribute.name: _attribute(attribute, tensor_at(attributes, at)) if code else None
                for at, (attribute, code) in enumerate(
                    zip(schema.attributes, self.pattern[len(schema.inputs) :], strict=True)
                )
                if attribute.name in self.kernel.attributes
            }
            trace.call(
                self.kernel.resize,
                *self._inputs(inputs, input_count),
                *self._outputs(outputs, output_count),
                **named,
            )

    def _input_dtypes(self) -> list[DType | None]:
        return [
            from_code(code) if code in ALL_CODES else None for code in self.pattern[: len(self.kernel.schema.inputs)]
        ]

    def _inputs(self, array: Any, count: Any) -> list[Any]:
        def argument(at: int, dtype: DType | None) -> Any:
            if self.kernel.schema.inputs[at].variadic:
                return Variadic.of(array, at, count, dtype, is_output=False)
            return None if self.pattern[at] == ABSENT else Tensor(dtype, False, tensor_at(array, at))

        return [argument(at, dtype) for at, dtype in enumerate(self._input_dtypes())]

    def _outputs(self, array: Any, count: Any) -> list[Any]:
        schema = self.kernel.schema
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
