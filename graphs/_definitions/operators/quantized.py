"""Quantized operators. onnx's own wrap where they should saturate, and misplace the scales of rows and channels."""

import ml_dtypes
import numpy as np
import onnx

from ort_lite._base.element_types import DType, from_code
from ort_lite.graphs._definitions.arrays import from_axis
from ort_lite.graphs._definitions.node import Node
from ort_lite.graphs._definitions.table import Tensor, defines, not_on


def _spread(node: Node, parameter: Tensor, x: Tensor) -> Tensor:
    """A scale or a zero point, for the whole tensor, for each index of an axis, or for each block of it."""
    if parameter is None:
        return np.zeros((), np.int8)
    if parameter.size == 1:
        return parameter.reshape(())
    axis = node.get("axis", 1)
    if block := node.get("block_size"):
        return parameter.take(np.arange(x.shape[axis]) // block, axis)
    return from_axis(parameter, axis, x.ndim)


def _saturated(x: Tensor, zero: Tensor, dtype: DType) -> Tensor:
    return np.clip(np.rint(x) + zero.astype(np.float32), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


@defines("QuantizeLinear", compiles=False, widens=False)
def _quantize(x: Tensor, scale: Tensor, zero: Tensor = None, *, node: Node) -> Tensor:
    dtype = from_code(node.get("output_dtype") or onnx.TensorProto.UINT8) if zero is None else zero.dtype
    precision = from_code(node["precision"]) if node.get("precision") else scale.dtype
    precision = np.dtype(np.float64) if precision.kind == "i" else precision
    steps = (x.astype(precision) / _spread(node, scale, x).astype(precision)).astype(np.float64)
    if dtype.kind in "iu":
        return _saturated(steps, _spread(node, zero, x), dtype)
    steps = np.where(_spread(node, zero, x) == 0, steps, steps + _spread(node, zero, x).astype(np.float64))
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(steps, -largest, largest) if node["saturate"] else steps


@defines("DequantizeLinear", compiles=False)
def _dequantize(x: Tensor, scale: Tensor, zero: Tensor = None, *, node: Node) -> Tensor:
    steps = x.astype(np.float32) - _spread(node, zero, x).astype(np.float32)
    return steps * _spread(node, scale, x).astype(np.float32)


def _centered(x: Tensor, zero: Tensor) -> Tensor:
    return x.astype(np.int32) if zero is None else x.astype(np.int32) - zero


def _for_rows(parameter: Tensor) -> Tensor:
    if parameter.ndim != 1:
        return parameter
    return parameter.reshape(()) if parameter.size == 1 else parameter[:, None]


@defines("MatMulInteger", compiles=False)
def _integer_product(left: Tensor, right: Tensor, left_zero: Tensor = None, right_zero: Tensor = None) -> Tensor:
    return _centered(left, None if left_zero is None else _for_rows(left_zero)) @ _centered(right, right_zero)


@defines("QLinearMatMul", compiles=False, unless=not_on("float8"))
def _quantized_product(*inputs: Tensor) -> Tensor:
    left, left_scale, left_zero, right, right_scale, right_zero, scale, zero = inputs
    product = _integer_product(left, right, left_zero, right_zero)
    factor = _for_rows(left_scale) * right_scale / _for_rows(scale)
    return _saturated(product * factor, _for_rows(zero), zero.dtype).reshape(product.shape)


@defines("ConvInteger", compiles=False)
def _integer_convolution(
    x: Tensor, weights: Tensor, x_zero: Tensor = None, weights_zero: Tensor = None, *, node: Node
) -> Tensor:
    """float64 holds these sums exactly, and multiplies matrices far faster than integers do."""
    weights = _centered(weights, None if weights_zero is None else from_axis(weights_zero, 0, weights.ndim))
    operands = (operand.astype(np.float64) for operand in (_centered(x, x_zero), weights))
    return node.as_another("Conv", 11, **node.attributes).on_reference(*operands)[0].astype(np.int64)


@defines("QLinearConv", compiles=False)
def _quantized_convolution(*inputs: Tensor, node: Node) -> Tensor:
    x, x_scale, x_zero, weights, weights_scale, weights_zero, scale, zero, *bias = inputs
    totals = _integer_convolution(x, weights, x_zero, weights_zero, node=node)
    if bias:
        totals += from_axis(bias[0], 1, x.ndim)
    return _saturated(totals * from_axis(x_scale * weights_scale / scale, 1, x.ndim), zero, zero.dtype)
