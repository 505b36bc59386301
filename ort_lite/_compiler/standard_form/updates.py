"""An ``Update``, as a ScatterElements on the flattened array. The runtime applies the elements of one axis in order."""

from typing import Any

import numpy as np

from ort_lite._compiler.program import steps
from ort_lite._compiler.standard_form import layout
from ort_lite._compiler.standard_form.sizes import SizeNodes
from ort_lite._compiler.standard_form.values import BOOL, FLOAT32, INT32, Value, where

_REDUCTIONS: dict[Any, tuple[str, int]] = {  # with the first opset that has each
    np.add: ("add", 16),
    np.multiply: ("mul", 16),
    np.maximum: ("max", 18),
    np.minimum: ("min", 18),
}
_ON_TRUTHS: dict[Any, np.ufunc] = {
    **dict.fromkeys([np.add, np.logical_or, np.bitwise_or], np.maximum),
    **dict.fromkeys([np.multiply, np.logical_and, np.bitwise_and], np.minimum),
}


def updated(step: steps.Update, operands: list[Value], sizes: SizeNodes) -> Value:
    whole, places, values = (
        layout.reshaped(value, operand.shape, (operand.count,), sizes)
        for value, operand in zip(operands, step.operands, strict=True)
    )
    if step.function is None:
        changed = whole.call("ScatterElements", places, values)
    else:
        wide = INT32 if step.dtype == BOOL else FLOAT32 if step.dtype == np.float16 else step.dtype
        function = _ON_TRUTHS.get(step.function, step.function) if step.dtype == BOOL else step.function
        changed = _combined(function, whole.cast(wide), places, values.cast(wide)).cast(step.dtype)
    return layout.reshaped(changed, (step.count,), step.shape, sizes)


def _combined(function: np.ufunc, whole: Any, places: Value, values: Any) -> Value:
    if function is np.subtract:
        function, values = np.add, -values
    if function not in _REDUCTIONS:
        raise NotImplementedError(f"standard ONNX has nothing for {function.__name__}.at")
    reduction, opset = _REDUCTIONS[function]
    if whole.opset < opset:
        raise NotImplementedError(f"{function.__name__}.at needs opset {opset}, but the model has {whole.opset}")
    changed = whole.call("ScatterElements", places, values, reduction=reduction)
    if function.identity is not None or whole.dtype.kind != "f":
        return changed
    magnitudes = _combined(np.add, abs(whole), places, abs(values))  # the runtime's extremes can miss a NaN
    return where(np.isnan(magnitudes), magnitudes, changed)
