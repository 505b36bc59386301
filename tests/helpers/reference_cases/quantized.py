"""Quantized operators. Their scales are powers of two, so that every precision gives the same result."""

import numpy as np
from onnx import helper

from reference_cases.drawing import case, recipe
from reference_cases.spatial import window


def _scales(d, shape, dtype=np.float32):
    return np.asarray(2.0 ** d.indices(shape, -3, 1)).astype(dtype)


def _granularity(d, shape):
    """The shape of the scales, and the attributes that go with it."""
    axis, kind = d.axis(len(shape)), d.int(0, d.has("axis") + d.has("block_size"))
    if kind == 2 and shape[axis] > 2:
        blocks = list(shape)
        blocks[axis] = -(-shape[axis] // 2)
        return blocks, {"axis": axis, "block_size": 2}
    return ([shape[axis]], {"axis": axis}) if kind else ([], {})


@recipe("QuantizeLinear")
def quantize(d):
    shape = d.shape(1, 3)
    each, attributes = _granularity(d, shape)
    codes = [2, 3, *([17, 19] if d.version >= 19 else []), *([4, 5] if d.version >= 21 else [])]
    dtype = helper.tensor_dtype_to_np_dtype(d.pick(*codes))
    zero = d.indices(each, 0, 9 if dtype.kind in "iu" else 0, dtype)
    x = d.x(*shape, low=-90, high=90)
    if d.is_float and d.dtype.name != "float16":
        x.flat[0] = d.pick(3e10, -3e10, 0.5)
    scale = _scales(d, each, x.dtype if d.version >= 19 and d.is_float else np.float32)
    return case(x, scale, d.maybe(zero), **attributes)


@recipe("DequantizeLinear")
def dequantize(d):
    shape = d.shape(1, 3)
    each, attributes = _granularity(d, shape)
    zero = None if d.is_float or d.dtype == np.int32 else d.maybe(d.x(*each))
    scale = _scales(d, each, d.pick(np.float32, np.float16 if d.version >= 19 else np.float32))
    return case(d.x(*shape, low=-100, high=100), scale, zero, **attributes)


def _bytes(d, shape, dtype):
    return d.indices(shape, -20 if dtype == np.int8 else 0, 60, dtype)


def _as_unsigned(x):
    """The same differences, in the type that the runtime has every kernel for."""
    return (x.astype(int) + 128).astype(np.uint8) if x.dtype == np.int8 else x


@recipe("ConvInteger QLinearConv")
def convolution(d):
    sizes, attributes = window(d, d.int(1, 3))
    kind, groups = d.pick(np.int8, np.uint8), d.int(1, 2)
    x, weights = _bytes(d, [2, 2, *sizes], d.dtype), _bytes(d, [4, 2 // groups, *attributes["kernel_shape"]], kind)
    x_zero, weights_zero = _bytes(d, [], d.dtype), _bytes(d, d.pick([], [1]), kind)
    if d.op_type == "ConvInteger":
        inputs = [x, weights, x_zero, weights_zero]
        return case(
            *inputs, group=groups, equivalent=case(*map(_as_unsigned, inputs), group=groups, **attributes), **attributes
        )
    inputs = [x, _scales(d, []), x_zero, weights, _scales(d, d.pick([], [4])), weights_zero, np.float32(16)]
    bias, zero = d.maybe(d.indices([4], -99, 99, np.int32)), _bytes(d, [], np.uint8)
    equivalent = case(*map(_as_unsigned, inputs), zero, bias, group=groups, **attributes)
    return case(*inputs, zero, bias, group=groups, equivalent=equivalent, **attributes)


@recipe("MatMulInteger QLinearMatMul")
def product(d):
    (rows, inner, columns), kind = d.ints(3, 1, 4), d.pick(np.int8, np.uint8)
    left, right = _bytes(d, [*d.shape(0, 1), rows, inner], d.dtype), _bytes(d, [inner, columns], kind)
    each = d.pick([], [1], [columns])
    left_zero, right_zero = _bytes(d, d.pick([], [1]), d.dtype), _bytes(d, each, kind)
    if d.op_type == "MatMulInteger":
        inputs = [left, right, left_zero, right_zero]
    else:
        inputs = [left, _scales(d, []), left_zero, right, _scales(d, each), right_zero, np.float32(4), np.uint8(100)]
    return case(*inputs, equivalent=case(*map(_as_unsigned, inputs)))
