"""What an operator's node must become when its version rises. A version that is not here only allows more.

Each upgrade takes a call from before its version, and writes it as calls of that version or later. A repair
puts those in the model, and fusion and the fallback run them, so a definition knows only the newest form of its node.
onnx's own version converter is not used, because it silently changes what some nodes compute.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir

from ort_lite._base.element_types import DType
from ort_lite.graphs._definitions.calls import Call, Unrepairable, Values, Writer, dtype_of, rank_of
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.values import constant_of, spec_of

Upgrade = Callable[[Writer, Call], Values]

UPGRADES: dict[str, dict[int, Upgrade]] = {}  # by operator and version
MEMORY_HINT = "consumed_inputs"  # an attribute before opset 6, which never affected a result

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")


def next_upgrade(call: Call, opset: int) -> Upgrade | None:
    """The first that lies between the call and ``opset``. A deprecated operator has one at its own version."""
    if call.domain:
        return None
    upgrades = UPGRADES.get(call.op_type, {})
    if pending := [version for version in upgrades if call.opset < version <= opset]:
        return upgrades[min(pending)]
    last = max(upgrades, default=opset + 1)
    return upgrades[last] if last <= opset and runtime.is_deprecated(call.op_type, opset) else None


def _upgrade(version: int, *op_types: str) -> Callable[[Upgrade], Upgrade]:
    def record(function: Upgrade) -> Upgrade:
        for op_type in op_types:
            UPGRADES.setdefault(op_type, {})[version] = function
        return function

    return record


def _known_rank(value: ir.Value) -> int:
    if (rank := rank_of(value)) is None:
        raise Unrepairable("the rank of an input is not known")
    return rank


def _known_dtype(value: ir.Value) -> DType:
    if (dtype := dtype_of(value)) is None:
        raise Unrepairable("the type of an input is not known")
    return dtype


def _like(graph: Writer, number: Any, x: ir.Value) -> ir.Value:
    with np.errstate(over="ignore"):
        return graph.constant(np.array(number).astype(_known_dtype(x)), _known_dtype(x))


def _aligned(graph: Writer, x: ir.Value, axis: int, rank: int) -> ir.Value:
    """``x`` with axes added at its end, so that its first meets ``axis`` of a tensor of that rank."""
    own = _known_rank(x)
    added = list(range(own, rank - axis))
    return graph.call("Unsqueeze", 1, x, axes=added) if own and added else x


def _attributes_to_inputs(version: int, *names: str) -> Upgrade:
    """For lists of integers. An empty one meant the same as none."""

    def upgrade(graph: Writer, call: Call) -> Values:
        added = [None if call.get(name) in (None, []) else graph.constant(np.ravel(call.get(name))) for name in names]
        return graph.write(call.at(version, [call.inputs[0], *added], **dict.fromkeys(names)))

    return upgrade


def _without(version: int, name: str) -> Upgrade:
    return lambda graph, call: graph.write(call.at(version, **{name: None}))


def _refusal(reason: str) -> Upgrade:
    def upgrade(graph: Writer, call: Call) -> Values:
        raise Unrepairable(reason)

    return upgrade


_upgrade(5, "Reshape")(_attributes_to_inputs(5, "shape"))
_upgrade(10, "Slice")(_attributes_to_inputs(10, "starts", "ends", "axes"))
_upgrade(10, "TopK")(_attributes_to_inputs(10, "k"))
_upgrade(13, "Squeeze", "Unsqueeze", "ReduceSum")(_attributes_to_inputs(13, "axes"))
_upgrade(13, "Split")(_attributes_to_inputs(13, "split"))
_upgrade(18, *(f"Reduce{name}" for name in _REDUCTIONS))(_attributes_to_inputs(18, "axes"))
_upgrade(7, "Gemm")(_without(7, "broadcast"))
_upgrade(7, "RNN", "GRU", "LSTM")(_without(7, "output_sequence"))
_upgrade(12, "Dropout")(_without(12, "ratio"))  # it has no effect outside training
_upgrade(6, "Tile")(_refusal("its first version does not say how it repeats"))
_upgrade(9, "Scan")(_refusal("its first version scans a batch, which later ones cannot"))
_upgrade(9, "MeanVarianceNormalization")(_refusal("the runtime's own operator of that name has other axes"))
_upgrade(29, "HammingWindow")(_refusal("its coefficients change at opset 29"))


@_upgrade(7, "Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less")
def _broadcast_from_the_end(graph: Writer, call: Call) -> Values:
    first, second = call.inputs
    if call.get("broadcast") and (axis := call.get("axis")) is not None:
        rank = _known_rank(first)
        second = _aligned(graph, second, axis + rank if axis < 0 else axis, rank)
    return graph.write(call.at(7, [first, second], broadcast=None, axis=None))


@_upgrade(7, "PRelu")
def _slope_for_each_channel(graph: Writer, call: Call) -> Values:
    x, slope = call.inputs
    spec = spec_of(slope)
    if _known_rank(slope) == 1 and spec and spec.dims != (1,):
        slope = _aligned(graph, slope, 1, _known_rank(x))
    return graph.write(call.at(7, [x, slope]))


@_upgrade(6, "Cast")
def _type_by_number(graph: Writer, call: Call) -> Values:
    name = call.get("to").upper()
    if name not in onnx.TensorProto.DataType.keys():  # noqa: SIM118  it is no dictionary
        raise Unrepairable(f"there is no type {name}")
    return graph.write(call.at(6, to=onnx.TensorProto.DataType.Value(name)))


@_upgrade(4, "Concat")
def _written_axis(graph: Writer, call: Call) -> Values:
    return graph.write(call.at(4, axis=call.get("axis", 1)))


@_upgrade(6, "Selu")
def _older_defaults(graph: Writer, call: Call) -> Values:
    return graph.write(call.at(6, alpha=call.get("alpha", 1.6732), gamma=call.get("gamma", 1.0507)))


@_upgrade(2, "LpPool", "GlobalLpPool")
def _whole_power(graph: Writer, call: Call) -> Values:
    if not (p := call.get("p", 2.0)).is_integer():
        raise Unrepairable(f"its p is {p:g}, and later versions take only whole numbers")
    return graph.write(call.at(2, p=int(p)))


@_upgrade(2, "Split")
def _sizes_as_attribute(graph: Writer, call: Call) -> Values:
    if any(call.inputs[1:]):
        raise Unrepairable("its sizes are floats")
    return graph.write(call.at(2, call.inputs[:1]))


@_upgrade(18, "Split")
def _counted_outputs(graph: Writer, call: Call) -> Values:
    return graph.write(call.at(18, num_outputs=None if any(call.inputs[1:]) else call.output_count))


@_upgrade(2, "Pad")
def _renamed_pads(graph: Writer, call: Call) -> Values:
    return graph.write(call.at(2, pads=call.get("paddings"), paddings=None))


@_upgrade(11, "Pad")
def _pads_as_inputs(graph: Writer, call: Call) -> Values:
    (x,) = call.inputs
    value = _like(graph, call.get("value"), x) if "value" in call.attributes else None
    return graph.write(call.at(11, [x, graph.constant(call.get("pads")), value], pads=None, value=None))


@_upgrade(11, "Clip")
def _limits_as_inputs(graph: Writer, call: Call) -> Values:
    (x,) = call.inputs
    is_float = _known_dtype(x).kind not in "iu"
    info = (ml_dtypes.finfo if is_float else ml_dtypes.iinfo)(_known_dtype(x))
    largest = float(np.finfo(np.float32).max)
    limits = [call.get("min", -largest), call.get("max", largest)]
    if not is_float:
        if not all(limit.is_integer() for limit in limits):
            raise Unrepairable("it clips integers to a limit that is no integer")
        limits = [min(max(int(limit), info.min), info.max) for limit in limits]
    return graph.write(call.at(11, [x, *(_like(graph, limit, x) for limit in limits)], min=None, max=None))


@_upgrade(7, "Dropout")
def _dropout_for_inference(graph: Writer, call: Call) -> Values:
    if not call.get("is_test") and call.get("ratio", 0.5):
        raise Unrepairable("it is in training mode; set its is_test to 1")
    return graph.write(call.at(7, is_test=None))


@_upgrade(10, "Dropout")
def _mask_of_booleans(graph: Writer, call: Call) -> Values:
    y, *masks = graph.write(call.at(10))
    return [y, *(graph.call("Cast", 9, mask, to=ir.DataType.from_numpy(_known_dtype(y))) for mask in masks)]


@_upgrade(7, "BatchNormalization")
def _mode_from_outputs(graph: Writer, call: Call) -> Values:
    if call.get("is_test") == 0 or call.output_count > 1:
        raise Unrepairable("it is in training mode")
    return graph.write(call.at(7, is_test=None))


@_upgrade(9, "BatchNormalization")
def _statistics_for_each_channel(graph: Writer, call: Call) -> Values:
    if not call.get("spatial", 1) and (_known_rank(call.inputs[1]) != 1 or call.output_count > 1):
        raise Unrepairable("it has statistics for each position, which later versions lack")
    return graph.write(call.at(9, spatial=None))


@_upgrade(14, "BatchNormalization")
def _only_for_inference(graph: Writer, call: Call) -> Values:
    if call.output_count > 1:
        raise Unrepairable("it is in training mode")
    return graph.write(call.at(14))


@_upgrade(21, "GroupNormalization")
def _scale_for_each_channel(graph: Writer, call: Call) -> Values:
    x, *parameters = call.inputs
    channels = graph.call("Shape", 18, x, start=1, end=2)

    def repeated(values: ir.Value) -> ir.Value:
        copies = graph.call("Div", 18, channels, graph.call("Shape", 18, values))
        columns = graph.call("Expand", 18, graph.call("Unsqueeze", 11, values, axes=[1]), copies)
        return graph.call("Reshape", 18, columns, channels)

    is_double = dtype_of(x) == np.float64
    stash_type = ir.DataType.DOUBLE if is_double else None
    return graph.write(call.at(21, [x, *map(repeated, parameters)], stash_type=stash_type))


def softmax_axis(call: Call) -> int:
    return call.get("axis", 1 if call.opset < 13 else -1)


def may_take_later_axes(call: Call) -> bool:
    """Before opset 13, Softmax and its kin act on all the axes from their own on, together."""
    return call.opset < 13 and softmax_axis(call) != -1 and softmax_axis(call) + 1 != rank_of(call.inputs[0])


@_upgrade(13, "Softmax", "LogSoftmax", "Hardmax")
def _along_one_axis(graph: Writer, call: Call) -> Values:
    (x,), axis = call.inputs, softmax_axis(call)
    if not may_take_later_axes(call):
        return graph.write(call.at(13, axis=axis))
    (rows,) = graph.write(call.at(13, [graph.call("Flatten", 11, x, axis=axis)], axis=1))
    shape = graph.call("Shape", 13, x)
    if graph.opset < 14:
        return [graph.call("Reshape", 13, rows, shape)]
    return [graph.call("Reshape", 14, rows, shape, allowzero=1)]


@_upgrade(7, "Upsample")
def _scales_for_every_axis(graph: Writer, call: Call) -> Values:
    scales = [1.0, 1.0, call.get("height_scale"), call.get("width_scale")]
    mode = call.get("mode", "nearest").replace("bilinear", "linear")
    return graph.write(call.at(7, scales=scales, mode=mode, height_scale=None, width_scale=None))


@_upgrade(9, "Upsample")
def _scales_as_input(graph: Writer, call: Call) -> Values:
    return graph.write(call.at(9, [*call.inputs, graph.constant(call.get("scales"), np.float32)], scales=None))


@_upgrade(10, "Upsample")
def _upsample_as_resize(graph: Writer, call: Call) -> Values:
    x, scales = call.inputs
    if graph.opset == 10:
        return [graph.call("Resize", 10, x, scales, mode=call.get("mode", "nearest"))]
    return [_resized(graph, x, scales, call.get("mode", "nearest"), "floor")]


@_upgrade(11, "Resize")
def _written_coordinates(graph: Writer, call: Call) -> Values:
    """The nearest element was the one before the position where an axis grows, and the one after where it shrinks."""
    (x, scales), mode = call.inputs, call.get("mode", "nearest")
    known = constant_of(scales)
    if mode != "nearest" or (known is not None and (known >= 1).all()):
        return [_resized(graph, x, scales, mode, "floor")]
    one = graph.constant(1, np.float32)
    shrunk = _resized(graph, x, graph.call("Min", 8, scales, one), mode, "ceil")
    if known is not None and (known <= 1).all():
        return [shrunk]
    # The runtime copies a tensor whose shape stays, although an axis may grow by less than one element.
    # So the axes that shrank are doubled while the others grow, and then halved.
    two, half = (graph.constant(factor, np.float32) for factor in (2, 0.5))
    shrinks = graph.call("Less", 9, scales, one)
    grown = _resized(graph, shrunk, graph.call("Where", 9, shrinks, two, scales), mode, "floor")
    return [_resized(graph, grown, graph.call("Where", 9, shrinks, half, one), mode, "floor")]


def _resized(graph: Writer, x: ir.Value, scales: ir.Value, mode: str, rounding: str) -> ir.Value:
    inputs = x, graph.constant([], np.float32), scales
    return graph.call(
        "Resize", 11, *inputs, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding
    )


@_upgrade(13, "Resize")
def _sizes_without_scales(graph: Writer, call: Call) -> Values:
    x, roi, scales, sizes = [*call.inputs, None][:4]
    return graph.write(call.at(13, [x, roi, None if sizes else scales, sizes]))


@_upgrade(11, "Scatter")
def _renamed_scatter(graph: Writer, call: Call) -> Values:
    return graph.write(dataclasses.replace(call, op_type="ScatterElements", opset=11))


@_upgrade(16, "RoiAlign")
def _unshifted_boxes(graph: Writer, call: Call) -> Values:
    return graph.write(call.at(16, coordinate_transformation_mode="output_half_pixel"))


@_upgrade(20, "GridSample")
def _renamed_modes(graph: Writer, call: Call) -> Values:
    return graph.write(call.at(20, mode=call.get("mode", "bilinear").removeprefix("bi")))


@_upgrade(20, "DFT")
def _axis_as_input(graph: Writer, call: Call) -> Values:
    x, length = [*call.inputs, None][:2]
    return graph.write(call.at(20, [x, length, graph.constant(call.get("axis", 1))], axis=None))


# ONNX's experimental operators, which the runtime has up to opset 9.


def _affine(graph: Writer, x: ir.Value, scale: Any, shift: Any) -> ir.Value:
    return graph.call("Add", 7, graph.call("Mul", 7, x, _like(graph, scale, x)), _like(graph, shift, x))


@_upgrade(10, "Affine")
def _affine_as_arithmetic(graph: Writer, call: Call) -> Values:
    return [_affine(graph, call.inputs[0], call.get("alpha", 1.0), call.get("beta", 0.0))]


@_upgrade(10, "ImageScaler")
def _image_scaler_as_arithmetic(graph: Writer, call: Call) -> Values:
    return [_affine(graph, call.inputs[0], call.get("scale", 1.0), np.reshape(call.get("bias", 0.0), (-1, 1, 1)))]


@_upgrade(10, "Scale")
def _scale_as_arithmetic(graph: Writer, call: Call) -> Values:
    (x,) = call.inputs
    return [graph.call("Mul", 7, x, _like(graph, call.get("scale", 1.0), x))]


@_upgrade(10, "ScaledTanh", "ParametricSoftplus")
def _scaled_activation(graph: Writer, call: Call) -> Values:
    (x,), function = call.inputs, "Tanh" if call.op_type == "ScaledTanh" else "Softplus"
    if not {"alpha", "beta"} <= call.attributes.keys():
        raise Unrepairable("it needs both alpha and beta")
    y = graph.call(function, 7, graph.call("Mul", 7, x, _like(graph, call.get("beta"), x)))
    return [graph.call("Mul", 7, y, _like(graph, call.get("alpha"), x))]


@_upgrade(10, "DynamicSlice")
def _renamed_slice(graph: Writer, call: Call) -> Values:
    return [graph.call("Slice", 10, *call.inputs)]


@_upgrade(10, "Crop")
def _crop_as_slice(graph: Writer, call: Call) -> Values:
    if len(call.get("border", ())) != 4:
        raise Unrepairable("its border is not four numbers")
    left, top, right, bottom = call.get("border")
    if size := call.get("scale"):
        ends = [top + size[0], left + size[1]]
    else:
        ends = [-margin or np.iinfo(np.int64).max for margin in (bottom, right)]
    return [graph.call("Slice", 1, *call.inputs, starts=[top, left], ends=ends, axes=[2, 3])]
