"""torch's tensors and types as numpy's, and back."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ort_lite._base.element_types import ALL_CODES, STRING, DType, from_code

_AS_TORCH = {dtype: getattr(torch, dtype.name) for dtype in map(from_code, ALL_CODES) if dtype != STRING}
_AS_NUMPY = {theirs: ours for ours, theirs in _AS_TORCH.items()}
# torch converts no array of bfloat16 or float8, so those cross as integers of their size.
_CARRIERS = {dtype: np.dtype(f"i{dtype.itemsize}") for dtype in _AS_TORCH if dtype.type.__module__ != "numpy"}


def torch_dtype(dtype: DType) -> torch.dtype:
    if dtype not in _AS_TORCH:
        raise TypeError("torch has no tensors of strings")
    return _AS_TORCH[dtype]


def numpy_dtype(dtype: torch.dtype) -> DType:
    if dtype not in _AS_NUMPY:
        raise TypeError(f"ONNX Runtime cannot pass a tensor of {str(dtype).removeprefix('torch.')} to an operator")
    return _AS_NUMPY[dtype]


def as_tensor(array: NDArray[Any]) -> torch.Tensor:
    """It shares the array's memory."""
    if array.dtype in _CARRIERS:
        return torch.from_numpy(array.view(_CARRIERS[array.dtype])).view(_AS_TORCH[array.dtype])
    return torch.from_numpy(array)


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """It may share the tensor's memory."""
    dtype = _AS_NUMPY.get(tensor.dtype)
    if dtype in _CARRIERS:
        return tensor.detach().view(_AS_TORCH[_CARRIERS[dtype]]).numpy(force=True).view(dtype)
    return tensor.numpy(force=True)


def as_list(returned: Any) -> list[Any]:
    """The results of a call, which gives one alone or several."""
    return list(returned) if isinstance(returned, list | tuple) else [returned]
