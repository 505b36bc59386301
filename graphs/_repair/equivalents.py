"""Bodies for nodes that must reach neither the runtime's kernel nor ONNX's own function as they are."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_lite._base.element_types import DType
from ort_lite._base.kernel_faults import WINDOWED
from ort_lite.graphs._definitions.calls import Call, Unrepairable, Values, Writer, dtype_of, rank_of
from ort_lite.graphs._model.kernel_faults import fault_of
from ort_lite.graphs._model.values import constant_of, spec_of, type_of
from ort_lite.graphs._repair.casts import HALVES, cast

_FLOAT32 = np.dtype(np.float32)
_FIRST_OPSET_WITH_A_PRECISION = 23
_FIRST_STATE = 5  # among a recurrent node's inputs


def for_call(call: Call) -> Callable[[Writer, Call], Values] | None:
    if call.domain:
        return None
    if call.op_type in ("RNN", "GRU", "LSTM") and call.get("layout") == 1:
        return _with_time_first
    if call.op_type in WINDOWED and fault_of(call.to_proto(), [*map(type_of, call.inputs)]):
        return _with_pads_written
    return _bernoulli if call.op_type == "Bernoulli" else None


def with_safe_inputs(graph: Writer, call: Call) -> Call:
    """The runtime's ReverseSequence in 1.24 leaves a sequence of length 0 unwritten. Length 1 means the same."""
    if (call.domain, call.op_type) != ("", "ReverseSequence"):
        return call
    x, lengths = call.inputs
    if (known := constant_of(lengths)) is not None and known.all():
        return call
    steps = graph.call(
        "Gather", call.opset, graph.call("Shape", call.opset, x), graph.constant(call.get("time_axis", 0))
    )
    one_if_any_steps = cast(graph, cast(graph, steps, np.dtype(bool)), np.dtype(np.int64))
    is_zero = graph.call("Equal", call.opset, lengths, graph.constant(0))
    return call.at(call.opset, [x, graph.call("Where", call.opset, is_zero, one_if_any_steps, lengths)])


def _with_time_first(graph: Writer, call: Call) -> Values:
    """The runtime's kernels refuse the layout in which the batch comes first."""

    def transposed(value: ir.Value, *order: int) -> ir.Value:
        return graph.call("Transpose", call.opset, value, perm=list(order))

    inputs = [
        transposed(value, 1, 0, 2) if value and position in (0, _FIRST_STATE, _FIRST_STATE + 1) else value
        for position, value in enumerate(call.inputs)
    ]
    steps, *states = graph.write(call.at(call.opset, inputs, layout=None))
    return [transposed(steps, 2, 0, 1, 3), *(transposed(state, 1, 0, 2) for state in states)]


def _with_pads_written(graph: Writer, call: Call) -> Values:
    """In place of ``auto_pad=SAME_*``, which gives one output for each stride that starts inside the input."""
    image, *weights = (spec.dims[2:] if spec and spec.dims else () for spec in map(spec_of, call.inputs))
    kernel: Sequence[Any] = call.get("kernel_shape") or (weights[0] if weights else ())
    ones, before, after = [1] * len(kernel), [], []
    axes = image or [None] * len(kernel), kernel, call.get("strides", ones), call.get("dilations", ones)
    if not kernel or {*map(len, axes)} != {len(kernel)} or not all(isinstance(size, int) for size in kernel):
        raise Unrepairable("the size of its window is not known")
    for length, size, stride, dilation in zip(*axes, strict=True):
        extent = (size - 1) * dilation + 1
        if stride < 1 or not (isinstance(length, int) or 1 in (stride, extent)):
            raise Unrepairable("its padding depends on a size that is not known")
        last = (length - 1) % stride + 1 if isinstance(length, int) else 1  # the elements from the last start on
        total = max(extent - last, 0)
        before.append(total // 2 if call.get("auto_pad") == "SAME_UPPER" else total - total // 2)
        after.append(total - before[-1])
    return graph.write(call.at(call.opset, auto_pad=None, ceil_mode=None, pads=before + after))


def _bernoulli(graph: Writer, call: Call) -> Values:
    """ONNX's function, which the runtime uses, gives 1 with the chance 1 - p."""
    (chance,) = call.inputs
    if (dtype := dtype_of(chance)) is None:
        raise Unrepairable("the type of its input is not known")
    wide = chance if dtype not in HALVES else cast(graph, chance, _FLOAT32)
    seed = {"seed": call.get("seed")} if "seed" in call.attributes else {}
    is_drawn = graph.call("Less", call.opset, graph.call("RandomUniformLike", call.opset, wide, **seed), wide)
    return [cast(graph, is_drawn, ir.DataType(call.get("dtype")).numpy() if call.get("dtype") else dtype)]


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
    """Divides first, and leaves the kernel a scale of 1. In float32 a quotient near a half would round otherwise."""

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
