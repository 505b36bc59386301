"""The ATen nodes that torch's older exporter writes, in their three forms."""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from ort_lite import TensorSpec, onnx_op
from ort_lite._base.element_types import DType
from ort_lite.pytorch._invocation import Invocation
from ort_lite.pytorch._overloads import gives_a_list, invocation_for
from ort_lite.pytorch._trials import output_dtypes

_invocations: dict[Any, tuple[Invocation, int | None]] = {}


def _types(
    specs: Sequence[TensorSpec | None], name: str, overload_name: str, count: int | None, attributes: Mapping[str, Any]
) -> list[DType]:
    kinds = [(spec.dtype, None if spec.dims is None else len(spec.dims)) if spec else None for spec in specs]
    invocation = invocation_for(name, overload_name, kinds, attributes, count)
    dtypes = output_dtypes(invocation, specs, count)
    if gives_a_list(invocation.overload) and count:  # whose length may depend on sizes that were made up
        dtypes += dtypes[-1:] * count
    return dtypes[:count]


def _run(
    inputs: Sequence[NDArray[Any] | None], name: str, overload_name: str, count: int, attributes: Mapping[str, Any]
) -> list[NDArray[Any]]:
    kinds = tuple([None if x is None else (x.dtype, x.ndim) for x in inputs])
    key = name, overload_name, kinds, count, pickle.dumps(attributes) if attributes else b""
    if key not in _invocations:
        invocation = invocation_for(name, overload_name, kinds, attributes, count)
        # Some operators have gained outputs since a model was written. A list must have the node's length.
        _invocations[key] = invocation, None if gives_a_list(invocation.overload) else count
    invocation, kept = _invocations[key]
    return invocation(inputs)[:kept]


def _types_by_attribute(
    *specs: TensorSpec | None, operator: str, overload_name: str, output_count: int | None, **attributes: Any
) -> list[DType]:
    return _types(specs, operator, overload_name, output_count, attributes)


def _types_by_name(*specs: TensorSpec | None, op_type: str, output_count: int | None, **attributes: Any) -> list[DType]:
    return _types(specs, op_type, "", output_count, attributes)


def aten(
    *inputs: NDArray[Any] | None, operator: str, overload_name: str = "", output_count: int, **attributes: Any
) -> list[NDArray[Any]]:
    """``torch.ops.aten.<operator>``. Its arguments are the attributes, by name, and the inputs, in order."""
    return _run(inputs, operator, overload_name, output_count, attributes)


def aten_by_name(
    *inputs: NDArray[Any] | None, op_type: str, output_count: int, **attributes: Any
) -> list[NDArray[Any]]:
    """The function in ``torch.ops.aten`` that has the node's name."""
    return _run(inputs, op_type, "", output_count, attributes)


onnx_op("::ATen", output_types=_types_by_attribute)(aten)
onnx_op("org.pytorch.aten::ATen", output_types=_types_by_attribute)(aten)
onnx_op("org.pytorch.aten::*", output_types=_types_by_name)(aten_by_name)
