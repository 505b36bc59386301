"""Runs an operator's numpy body for one node, and checks what it returns."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ort_lite._base.element_types import STRING, DType, canonical, name_of
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite._custom_ops.shapes import TensorSpec
from ort_lite._host.read_only import honours_read_only


class NumpyNode:
    def __init__(
        self,
        operator: AnyOperator,
        dtypes: Sequence[DType | None],
        attributes: dict[str, Any],
        output_count: int,
    ) -> None:
        schema = operator.schema
        output_dtypes = schema.output_dtypes(dtypes)
        self.output_dtypes = output_dtypes * output_count if schema.outputs[-1].variadic else output_dtypes
        self._returns_sequence = schema.returns_sequence
        self._body, self._has_copies = operator._body, operator._copy_inputs
        self._attributes = attributes
        self._lists = [name for name, value in attributes.items() if isinstance(value, list)]
        self._unicode_inputs = [
            position
            for position, dtype in enumerate(dtypes)
            if dtype is not None and dtype == STRING and schema.input_slot(position).wants_unicode
        ]

        @functools.lru_cache(maxsize=16)
        def declared_shapes(*shapes: tuple[int, ...] | None) -> list[Any] | None:
            specs = [
                None if dtype is None else TensorSpec(dtype, dims) for dtype, dims in zip(dtypes, shapes, strict=True)
            ]
            return operator._apply_rule(specs, attributes, output_count)

        self._declared_shapes = declared_shapes if operator._shape_rule else None

    @functools.cached_property
    def _needs_copies(self) -> bool:
        """Asked on the first run, when the program has set up whatever the body uses."""
        return not self._has_copies and not honours_read_only(self._body)

    def __call__(self, *inputs: Any) -> list[NDArray[Any]]:
        if self._needs_copies:
            inputs = tuple(map(_private_copy, inputs))
        shapes = self._declared_shapes and self._declared_shapes(*[x if x is None else x.shape for x in inputs])
        if self._unicode_inputs:
            inputs = tuple(x.astype(str) if at in self._unicode_inputs else x for at, x in enumerate(inputs))
        attributes = self._attributes
        if self._lists:  # a body that changes a list must not change the next run
            attributes = attributes | {name: attributes[name].copy() for name in self._lists}
        returned = self._body(*inputs, **attributes)
        results = self._as_list(returned) if self._returns_sequence else [returned]
        for position, dtype in enumerate(self.output_dtypes):
            result = results[position]
            if type(result) is not np.ndarray or result.dtype is not dtype or dtype is STRING:
                result = results[position] = _as_output(result, dtype, position)
            if shapes and shapes[position] != result.shape:
                _check_shape(result.shape, shapes[position], position)
        return results

    def _as_list(self, returned: Any) -> list[Any]:
        count = len(self.output_dtypes)
        if not isinstance(returned, list | tuple):
            raise TypeError(
                f"the body returned {type(returned).__name__}, but must return a tuple or list of {count} arrays"
            )
        if len(returned) != count:
            raise ValueError(f"the node has {count} outputs, but the body returned {len(returned)}")
        return list(returned)


def _private_copy(x: NDArray[Any] | None) -> NDArray[Any] | None:
    if x is None:
        return None
    copy = x.copy()
    copy.flags.writeable = False
    return copy


def _as_output(result: Any, dtype: DType, position: int) -> NDArray[Any]:
    is_text = dtype == STRING and isinstance(result, str)
    if not (is_text or isinstance(result, np.ndarray | np.generic)) or isinstance(result, np.ma.MaskedArray):
        raise TypeError(
            f"output {position} is {type(result).__name__}, but must be a plain numpy array of {name_of(dtype)}"
        )
    array = np.asarray(result)
    if canonical(array.dtype) != dtype:
        raise TypeError(
            f"output {position} is {name_of(canonical(array.dtype))}, but is declared {name_of(dtype)}; "
            "convert it with .astype(), or change the annotation"
        )
    if dtype != STRING:
        return array
    array = array.astype(STRING, order="C")
    for item in array.flat:
        if not isinstance(item, str | bytes):
            raise TypeError(f"output {position} holds {type(item).__name__}, but must hold strings")
    return array


def _check_shape(actual: tuple[int, ...], declared: tuple[Any, ...] | None, position: int) -> None:
    if declared is None:
        return
    if len(actual) != len(declared) or any(
        size not in (None, found) for found, size in zip(actual, declared, strict=True)
    ):
        raise ValueError(f"output {position} has the shape {list(actual)}, but the shape rule gives {list(declared)}")
