"""Python's and numpy's values as a node's tensors and attributes."""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike

from ort_lite import TensorSpec
from ort_lite._base.domains import ATTRIBUTE_KINDS

_KIND_NAMES = {form: kind for kind, form in ATTRIBUTE_KINDS.items()}


def as_tensor(value: Any, dtype: DTypeLike | None) -> ir.TensorProtocol:
    array = np.array(value, dtype)
    if array.dtype.kind == "O" and not all(isinstance(item, str | bytes) for item in array.flat):
        raise TypeError("a constant holds numbers or strings; for a size that is not known yet, use a Shape node")
    if dtype is None and array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
        array = array.astype(np.float32)
    array = array.astype(TensorSpec(array.dtype).dtype, copy=False)  # in native order, and strings as objects
    return ir.serde.deserialize_tensor(onnx.numpy_helper.from_array(array))


def as_attribute(name: str, kind: str, value: Any) -> ir.Attr:
    if kind == "TENSOR":
        return ir.AttrTensor(name, as_tensor(value, None))
    if kind == "INT" and isinstance(value, type | np.dtype):
        value = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(value))
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if kind in ("FLOAT", "FLOATS"):  # as the file will hold it
        value = np.array(value, np.float32).tolist()
    try:
        proto = onnx.helper.make_attribute(name, value, attr_type=getattr(onnx.AttributeProto, kind))
    except (TypeError, ValueError):
        raise TypeError(f"attribute '{name}' is {value!r}, but must be of kind {kind.lower()}") from None
    return ir.serde.deserialize_attribute(proto)


def operator_attribute(definition: Any, value: Any) -> ir.Attr:
    """``definition`` is one of the attributes in an operator's schema."""
    kind = _KIND_NAMES[int if definition.kind is bool else definition.kind, definition.is_list]
    return as_attribute(definition.stored_as, kind, definition.convert(value))


def other_attribute(name: str, value: Any) -> ir.Attr:
    """One that no schema describes, so its value decides its kind."""
    plain = onnx.numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
    return ir.serde.deserialize_attribute(onnx.helper.make_attribute(name, plain))
