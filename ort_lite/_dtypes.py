"""The element types that an operator can have, and their codes in ONNX."""

from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

STRING: DType = np.dtype(object)

_SCALAR_TYPES: dict[int, Any] = {
    1: np.float32,
    2: np.uint8,
    3: np.int8,
    4: np.uint16,
    5: np.int16,
    6: np.int32,
    7: np.int64,
    8: np.object_,
    9: np.bool_,
    10: np.float16,
    11: np.float64,
    12: np.uint32,
    13: np.uint64,
    16: ml_dtypes.bfloat16,
    17: ml_dtypes.float8_e4m3fn,
    18: ml_dtypes.float8_e4m3fnuz,
    19: ml_dtypes.float8_e5m2,
    20: ml_dtypes.float8_e5m2fnuz,
}
DTYPES: dict[int, DType] = {code: np.dtype(scalar) for code, scalar in _SCALAR_TYPES.items()}
CODES: dict[DType, int] = {dtype: code for code, dtype in DTYPES.items()}


def canonical(dtype: DType) -> DType:
    """One dtype for each ONNX type: native byte order, and ``object`` for every kind of string."""
    return STRING if dtype.kind in "OSTU" else dtype if dtype.isnative else dtype.newbyteorder("=")


def name_of(dtype: DType) -> str:
    return "string" if dtype == STRING else dtype.name


def listed(dtypes: Iterable[DType]) -> str:
    *others, last = (name_of(dtype) for dtype in sorted(dtypes, key=CODES.__getitem__))
    return f"{', '.join(others)} or {last}" if others else last
