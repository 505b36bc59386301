"""Runs a module and its model, and gives their outputs alike."""

import ctypes
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray
from torch.utils import _pytree as pytree

from ort_lite import InferenceSession
from ort_lite._base.element_types import code_of, from_code
from ort_lite.pytorch._tensors import as_array

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # the positional ones and the keywords
Arrays = list[NDArray[Any]]
Nudge = Callable[[torch.Tensor], torch.Tensor]


def run_module(module: Any, arguments: Arguments, nudge: Nudge | None = None) -> Arrays:
    """A module may write to its arguments, buffers and attributes, and the caller's must stay as they are.

    ``nudge`` is applied to the arguments and the parameters.
    """
    args, kwargs = pytree.tree_map_only(torch.Tensor, nudge or torch.clone, arguments)
    state = {name: buffer.clone() for name, buffer in module.named_buffers()}
    if nudge:
        state |= {name: nudge(parameter.detach()) for name, parameter in module.named_parameters()}
    attributes = [(vars(part), vars(part).copy()) for part in module.modules()]
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)  # it is never exported, and gives other values for padding
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            returned = torch.func.functional_call(module, state, args, kwargs)
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
        for current, earlier in attributes:
            current.clear()
            current.update(earlier)
    return [as_passed(leaf) for leaf in pytree.tree_leaves(returned) if leaf is not None]


def run_model(session: InferenceSession, inputs: Sequence[Any]) -> Arrays:
    feeds = {declared.name: _for_runtime(x) for declared, x in zip(session.get_inputs(), inputs, strict=True)}
    options = onnxruntime.RunOptions()
    options.log_severity_level = 4
    return [_from_runtime(value) for value in session.run_with_ort_values(None, feeds, options)]


def as_passed(value: Any) -> NDArray[Any]:
    """A tensor or a number, as the exporter passes it."""
    tensor = torch.as_tensor(value).to_dense()
    return as_array(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor)


def _for_runtime(leaf: Any) -> onnxruntime.OrtValue:
    """``run`` itself takes and gives no bfloat16."""
    array = np.array(as_passed(leaf), order="C")
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(
        array.view(f"u{array.itemsize}"), code_of(array.dtype)
    )


def _from_runtime(value: onnxruntime.OrtValue) -> NDArray[Any]:
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, from_code(value.element_type())).reshape(value.shape())
