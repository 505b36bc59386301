"""A kernel that is attached to an operator: its signature, and the types that it serves."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ort_lite._base.element_types import STRING, DType, code_of
from ort_lite._base.schema import Schema
from ort_lite._compiler.kernels.entry import ABSENT, UNTYPED, Specialization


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
        return Specialization(self.resize, self.schema, self.attributes, tuple(pattern))

    def _type_of_no_inputs(self, dtypes: Sequence[DType | None]) -> DType:
        rest = self.schema.inputs[-1]
        sharing = (
            dtype for slot, dtype in zip(self.schema.inputs, dtypes, strict=False) if slot.variable == rest.variable
        )
        return next((dtype for dtype in sharing if rest.variable and dtype is not None), rest.first_dtype)
