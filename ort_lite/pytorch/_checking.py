"""Runs an exported model once, against its module."""

import ctypes
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.utils import _pytree as pytree

from ort_lite import InferenceSession
from ort_lite._base.element_types import code_of, from_code
from ort_lite.pytorch._tensors import as_array

_ADVICE = "a translation is wrong; replace={operator: None} has torch compute that operator"
_SUSPECT = 1e-3  # of an output's largest value


def largest_difference(
    path: Path, program: torch.onnx.ONNXProgram, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> float:
    """Raises if an output has another shape, and warns if its values are far off."""
    session = InferenceSession(path)
    feeds = _feeds(session, program, pytree.tree_leaves((tuple(args), dict(kwargs))))
    found = [_from_runtime(value) for value in session.run_with_ort_values(None, feeds)]
    expected = _eager(module, args, kwargs)
    if len(found) != len(expected):
        raise ValueError(f"the exported model has {len(found)} outputs, and the module {len(expected)}")
    largest = 0.0
    for declared, ours, theirs in zip(session.get_outputs(), found, expected, strict=True):
        if np.shape(ours) != theirs.shape:
            raise ValueError(
                f"output {declared.name!r} has the shape {list(np.shape(ours))} in the exported model, "
                f"and {list(theirs.shape)} in the module"
            )
        difference = _difference(ours, theirs)
        if difference > _tolerance(theirs):
            message = f"output {declared.name!r} differs from the module's by up to {difference:.3g}"
            warnings.warn(f"{message}, so unless the module is random, {_ADVICE}", stacklevel=3)
        largest = max(largest, difference)
    return largest


def _feeds(session: InferenceSession, program: torch.onnx.ONNXProgram, leaves: list[Any]) -> dict[str, Any]:
    """The exporter drops arguments that are constants."""
    specs = [spec for spec in program.exported_program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    given = [leaf for leaf, spec in zip(leaves, specs, strict=True) if not isinstance(spec.arg, ConstantArgument)]
    return {declared.name: _for_runtime(leaf) for declared, leaf in zip(session.get_inputs(), given, strict=True)}


def _for_runtime(leaf: Any) -> onnxruntime.OrtValue:
    """``run`` itself takes and gives no bfloat16."""
    array = np.array(_as_array(leaf), order="C")
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(
        array.view(f"u{array.itemsize}"), code_of(array.dtype)
    )


def _from_runtime(value: onnxruntime.OrtValue) -> NDArray[Any]:
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, from_code(value.element_type())).reshape(value.shape())


def _eager(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[NDArray[Any]]:
    """A module may write to its arguments and its buffers, and the caller's must stay as they are."""
    module = module.module() if isinstance(module, torch.export.ExportedProgram) else module
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (tuple(args), dict(kwargs)))
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    with torch.no_grad():
        returned = torch.func.functional_call(module, buffers, args, kwargs)
    return [_as_array(leaf) for leaf in pytree.tree_leaves(returned) if leaf is not None]


def _as_array(value: Any) -> NDArray[Any]:
    """As the exporter passes it."""
    tensor = torch.as_tensor(value)
    return as_array(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor)


def _difference(ours: NDArray[Any], theirs: NDArray[Any]) -> float:
    """Infinite where only one of them is NaN."""
    wide = np.longdouble if theirs.dtype.kind in "iu" else np.float64  # which holds every int64
    differ = (ours != theirs) & ((ours == ours) | (theirs == theirs))
    gaps = np.abs(np.asarray(ours)[differ].astype(wide) - theirs[differ].astype(wide))
    return float(np.where(np.isnan(gaps), np.inf, gaps).max(initial=0))


def _tolerance(expected: NDArray[Any]) -> float:
    if expected.dtype.kind in "biu":
        return 0
    values = np.abs(expected.astype(np.float64))
    return float(values[np.isfinite(values)].max(initial=1e-2)) * _SUSPECT * (1 if expected.itemsize > 2 else 30)
