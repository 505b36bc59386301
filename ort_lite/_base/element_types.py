"""The element types that an operator can have, and their codes in ONNX."""

import functools
import importlib
from collections.abc import Iterable
from typing import Any

import numpy as np

DType = np.dtype[Any]

STRING: DType = np.dtype(object)

_NUMPY_TYPES: dict[int, Any] = {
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
}
# Named, since importing ml_dtypes can take longer than all the rest of a warm start.
_ML_TYPES = {16: "bfloat16", 17: "float8_e4m3fn", 18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz"}
ML_CODES = {name: code for code, name in _ML_TYPES.items()}

NUMPY_CODES: dict[DType, int] = {np.dtype(scalar): code for code, scalar in _NUMPY_TYPES.items()}
ALL_CODES = (*_NUMPY_TYPES, *_ML_TYPES)
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")  # each holds the code of its node's result


@functools.cache
def from_code(code: int) -> DType:
    scalar: type[np.generic] = _NUMPY_TYPES.get(code) or getattr(importlib.import_module("ml_dtypes"), _ML_TYPES[code])
    return np.dtype(scalar)


def code_of(dtype: DType) -> int:
    """0 for a type that no operator can have."""
    return NUMPY_CODES.get(dtype) or ML_CODES.get(dtype.name, 0)


def is_bfloat16(dtype: DType) -> bool:
    return dtype.name == "bfloat16"


def held_as(dtype: DType) -> DType:
    """The type in which a compiled program reads and writes it."""
    return np.dtype(np.uint16) if is_bfloat16(dtype) else dtype


def canonical(dtype: DType) -> DType:
    """One dtype for each ONNX type: native byte order, and ``object`` for every kind of string."""
    return STRING if dtype.kind in "OSTU" else dtype if dtype.isnative else dtype.newbyteorder("=")


def name_of(dtype: DType) -> str:
    return "string" if dtype == STRING else dtype.name


def listed(dtypes: Iterable[DType]) -> str:
    *others, last = (name_of(dtype) for dtype in sorted(dtypes, key=code_of))
    return f"{', '.join(others)} or {last}" if others else last
