"""Quantized operators. onnx's own wrap where they should saturate, and misplace the scales of rows and channels."""

import ml_dtypes
import numpy as np
import onnx
from numpy.lib.array_utils import normalize_axis_index

from ort_lite._base.element_types import DType, from_code, name_of
from ort_lite.graphs._definitions.arrays import along, from_axis, require, require_rank, require_shape, tensor
from ort_lite.graphs._definitions.calls import DTypes
from ort_lite.graphs._definitions.node import Node
from ort_lite.graphs._definitions.table import MICROSOFT, Size, Tensor, any_of, defines, not_on, one_of

_CODES = onnx.TensorProto
_SMALLEST_BLOCK = 16


def _spread(node: Node, parameter: Tensor, x: Tensor) -> Tensor:
    """A scale or a zero point, for the whole tensor, for each index of an axis, or for each block of it."""
    if parameter is None:
        return tensor(0, np.int8)
    block, name = node.get("block_size"), "a scale or a zero point"
    if parameter.ndim == 0 or (parameter.ndim == 1 and parameter.size == 1):
        return parameter.reshape(())
    axis = normalize_axis_index(node.get("axis", 1), x.ndim)
    if not block:
        require_shape(parameter, x.shape[axis : axis + 1], name)
        return from_axis(parameter, axis, x.ndim)
    require(block > 0, "the block_size is negative")
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    count = _ceiling(length, block)
    require_shape(parameter, (*before, count, *after), name)
    repeated = np.broadcast_to(np.expand_dims(parameter, axis + 1), (*before, count, block, *after))
    return repeated.reshape(*before, count * block, *after)[along(axis, slice(length))]


def _ceiling(dividend: Size, divisor: int) -> Size:
    return (dividend + divisor - 1) // divisor


def _saturated(x: Tensor, zero: Tensor, dtype: DType) -> Tensor:
    """NaN becomes the lowest value, as in the runtime."""
    shifted, limits = np.rint(x) + zero.astype(np.float32), np.iinfo(dtype)
    return np.minimum(np.where(shifted > limits.min, shifted, limits.min), limits.max).astype(dtype)


def _divides_in_another_type(node: Node, dtypes: DTypes) -> str | None:
    scale = dtypes[1]
    return None if scale is None or scale == np.float32 else f"its scale is {name_of(scale)}"


_GIVES_INTEGERS = one_of("output_dtype", 0, _CODES.UINT8, _CODES.INT8, _CODES.UINT16, _CODES.INT16)


@defines(
    "QuantizeLinear",
    widens=False,
    compiles_unless=any_of(_divides_in_another_type, one_of("precision", 0, _CODES.FLOAT), _GIVES_INTEGERS),
)
def _quantize(x: Tensor, scale: Tensor, zero: Tensor = None, *, node: Node) -> Tensor:
    dtype = from_code(node.get("output_dtype") or _CODES.UINT8) if zero is None else zero.dtype
    precision = from_code(node["precision"]) if node.get("precision") else scale.dtype
    precision = np.dtype(np.float64) if precision.kind == "i" else precision
    steps = x.astype(precision) / _spread(node, scale, x).astype(precision)
    if dtype.kind in "iu":
        return _saturated(steps if precision.itemsize > 2 else steps.astype(np.float32), _spread(node, zero, x), dtype)
    steps = steps.astype(np.float64)
    steps = np.where(_spread(node, zero, x) == 0, steps, steps + _spread(node, zero, x).astype(np.float64))
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(steps, -largest, largest) if node["saturate"] else steps


@defines("DequantizeLinear", widens=False, compiles_unless=one_of("output_dtype", 0, _CODES.FLOAT, _CODES.FLOAT16))
def _dequantize(x: Tensor, scale: Tensor, zero: Tensor = None, *, node: Node) -> Tensor:
    steps = x.astype(np.float32) - _spread(node, zero, x).astype(np.float32)
    y = steps * _spread(node, scale, x).astype(np.float32)
    dtype = from_code(node["output_dtype"]) if node.get("output_dtype") else scale.dtype
    return y.astype(dtype) if dtype == np.float16 else y


def _misfit_of_blocks(node: Node, dtypes: DTypes) -> str | None:
    x, codes, scales, zeros, groups, bias = [*dtypes, None, None, None][:6]
    if groups is not None:
        return "it has g_idx"
    block = node.get("block_size", 0)
    if min(node.get("K", 0), node.get("N", 0)) < 1 or block < _SMALLEST_BLOCK or block.bit_count() != 1:
        return "its K, N or block_size is not valid"
    has_floats = x in (np.float16, np.float32) and scales == x and (bias is None or bias == x)
    has_codes = codes == np.uint8 and (zeros is None or zeros in (codes, x))
    return None if has_floats and has_codes else "its inputs are not of the usual types"


def _unpacked(rows: Tensor, bits: int) -> Tensor:
    return rows if bits == 8 else np.stack([rows & 15, rows >> 4], -1).reshape(rows.shape[0], -1)


@defines(
    "MatMulNBits",
    MICROSOFT,
    types=_misfit_of_blocks,
    unless=any_of(one_of("bits", 4, 8), one_of("weight_prepacked", 0)),
)
def _product_with_blocks(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor = None,
    groups: Tensor = None,
    bias: Tensor = None,
    *,
    K: int = 0,
    N: int = 0,
    bits: int = 4,
    block_size: int = 0,
    weight_prepacked: int = 0,
    accuracy_level: int = 0,  # it allows ``x`` to be rounded, which this never does
) -> Tensor:
    """Each column of the weights is a row of the codes. It has a scale and a zero point for each block."""
    blocks = _ceiling(K, block_size)

    def by_column(parameter: Tensor, count: int, name: str) -> Tensor:
        require_shape(parameter, (N * count,) if parameter.ndim == 1 else (N, count), name)
        return parameter.reshape(N, count)

    require_rank(x, 1)
    require_shape(x, (*x.shape[:-1], K), "the input")
    require_shape(codes, (N, blocks, block_size * bits // 8), "the tensor of weights")
    if zeros is None:
        zero = 2 ** (bits - 1)
    elif zeros.dtype == np.uint8:
        packed = by_column(zeros, _ceiling(blocks * bits, 8), "the tensor of zero points")
        zero = _unpacked(packed, bits)[:, :blocks, None].astype(np.float32)
    else:
        zero = by_column(zeros, blocks, "the tensor of zero points")[..., None]
    centred = _unpacked(codes.reshape(N, -1), bits).reshape(N, blocks, block_size).astype(np.float32) - zero
    weights = centred * by_column(scales, blocks, "the tensor of scales")[..., None]
    y = x @ weights.reshape(N, -1)[:, :K].T
    if bias is None:
        return y
    require_shape(bias, (N,), "the bias")
    return y + bias


def _centred(x: Tensor, zero: Tensor) -> Tensor:
    return x.astype(np.int32) if zero is None else x.astype(np.int32) - zero


def _for_rows(parameter: Tensor) -> Tensor:
    if parameter.ndim != 1:
        return parameter
    return parameter.reshape(()) if parameter.size == 1 else parameter[:, None]


@defines("MatMulInteger", compiles=False)
def _integer_product(left: Tensor, right: Tensor, left_zero: Tensor = None, right_zero: Tensor = None) -> Tensor:
    return _centred(left, None if left_zero is None else _for_rows(left_zero)) @ _centred(right, right_zero)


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
    weights = _centred(weights, None if weights_zero is None else from_axis(weights_zero, 0, weights.ndim))
    operands = (operand.astype(np.float64) for operand in (_centred(x, x_zero), weights))
    return node.as_another("Conv", 11, **node.attributes).on_reference(*operands)[0].astype(np.int64)


@defines("QLinearConv", compiles=False)
def _quantized_convolution(*inputs: Tensor, node: Node) -> Tensor:
    x, x_scale, x_zero, weights, weights_scale, weights_zero, scale, zero, *bias = inputs
    totals = _integer_convolution(x, weights, x_zero, weights_zero, node=node)
    if bias:
        totals += from_axis(bias[0], 1, x.ndim)
    return _saturated(totals * from_axis(x_scale * weights_scale / scale, 1, x.ndim), zero, zero.dtype)
