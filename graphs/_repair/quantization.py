"""QuantizeLinear that divides in a 16-bit type. In float32 a quotient near a half would round to another step."""

import numpy as np
import onnx_ir as ir

from ort_lite._base.element_types import DType
from ort_lite.graphs._definitions.calls import Call, Values, Writer, dtype_of, rank_of
from ort_lite.graphs._repair.casts import HALVES, cast

_FLOAT32 = np.dtype(np.float32)
_FIRST_OPSET_WITH_A_PRECISION = 23


def narrow_precision(call: Call) -> DType | None:
    """The type of the call's division, if it is a QuantizeLinear and that type has 16 bits."""
    if (call.domain, call.op_type) != ("", "QuantizeLinear"):
        return None
    if code := call.get("precision"):
        return next((dtype for dtype in HALVES if ir.DataType.from_numpy(dtype) == code), None)
    x, scale = map(dtype_of, call.inputs[:2])
    if call.opset < _FIRST_OPSET_WITH_A_PRECISION:  # ONNX does not say, and the runtime's float16 kernel has 32 bits
        return scale if x == scale == HALVES[1] else None
    return scale if scale in HALVES else None


def with_rounded_quotient(graph: Writer, call: Call, precision: DType) -> Values:
    """Divides first, and leaves the kernel a scale of 1."""

    def rounded(value: ir.Value) -> ir.Value:
        return cast(graph, value if dtype_of(value) == precision else cast(graph, value, precision), _FLOAT32)

    def ones_like(value: ir.Value, dtype: type) -> ir.Value:
        one = ir.tensor(np.ones(1, dtype))
        return graph.call("ConstantOfShape", graph.opset, graph.call("Shape", graph.opset, value), value=one)

    x, scale = map(rounded, call.inputs[:2])
    divisor = scale
    if rank_of(scale) != 0:  # spread along its axis, or over its blocks
        layout = {name: call.get(name) for name in ("axis", "block_size") if name in call.attributes}
        divisor = graph.call("DequantizeLinear", call.opset, ones_like(x, np.uint8), scale, **layout)
    quotient = rounded(graph.call("Div", graph.opset, x, divisor))
    return graph.write(call.at(call.opset, [quotient, ones_like(scale, np.float32), *call.inputs[2:]], precision=None))
