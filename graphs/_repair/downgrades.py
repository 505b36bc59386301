"""Whether a node means the same at an older version of its operator.

Since opset 21, most new versions only add types, and attributes whose defaults change nothing. Here are the others.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ort_lite.graphs._definitions.calls import Call, dtype_of, rank_of

OLDEST_TARGET = 21

_WITHOUT_INFINITY = (ir.DataType.FLOAT8E4M3FNUZ, ir.DataType.FLOAT8E5M2FNUZ)


def _may_start_in_padding(call: Call) -> bool:
    """Such a window is dropped from opset 22, but counts in the shape that is inferred before that."""
    kernel = np.array(call.get("kernel_shape"))
    extent = (kernel - 1) * call.get("dilations", 1) + 1
    end_pads = call.get("pads", [0] * 2 * len(kernel))[len(kernel) :]
    return bool(call.get("ceil_mode") and np.any(np.add(end_pads, call.get("strides", 1)) > extent))


def _is_floored_on_floats(call: Call) -> bool:
    dtype = dtype_of(call.inputs[0])
    return not call.get("fmod") and (dtype is None or dtype.kind not in "iu")


# For an operator and a version, whether a call needs what that version brought.
NEEDS: dict[tuple[str, int], Callable[[Call], bool]] = {
    ("AveragePool", 22): _may_start_in_padding,
    ("LpPool", 22): _may_start_in_padding,
    ("MaxPool", 22): _may_start_in_padding,
    ("Bernoulli", 22): lambda call: True,  # the runtime would take it, and invert its chances
    ("Attention", 24): lambda call: any(call.inputs[3:4]),  # a mask may be shorter than the keys
    ("Cast", 24): lambda call: call.get("to") in _WITHOUT_INFINITY,
    ("CastLike", 24): lambda call: dtype_of(call.inputs[1]) in [found.numpy() for found in _WITHOUT_INFINITY],
    ("BitShift", 28): lambda call: True,  # a shift by the whole width had no meaning
    ("Mod", 28): _is_floored_on_floats,
    ("Gemm", 29): lambda call: rank_of(call.inputs[0]) != 2,
    ("HammingWindow", 29): lambda call: True,  # its coefficients changed
    ("MeanVarianceNormalization", 29): lambda call: True,  # the runtime's kernel has no epsilon
    ("ScatterElements", 29): lambda call: call.get("reduction") == "mean",
    ("ScatterND", 29): lambda call: call.get("reduction") == "mean",
}
