"""Elementwise operators, reductions, products, normalizations and attention."""

import math

import numpy as np

from ort_lite import erf
from ort_lite.graphs._fallback.corrections.table import corrects
from ort_lite.graphs._fallback.node import Array, Node


def _is_integer(x: Array) -> bool:
    return x.dtype.kind in "iu"


def from_axis(x: Array, axis: int, rank: int) -> Array:
    """Shaped so that its first axis lines up with that axis of a tensor of that rank."""
    return x.reshape(*x.shape, *[1] * (rank - axis % max(rank, 1) - x.ndim))


def _aligned(node: Node, left: Array, right: Array) -> Array:
    """Before opset 7, ``axis`` said where the right operand starts."""
    return from_axis(right, node["axis"], left.ndim) if node.get("broadcast") and "axis" in node.given else right


@corrects("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Sub", "Xor")
def _binary(node: Node, left: Array, right: Array) -> list[Array]:
    return node.on_reference(left, _aligned(node, left, right))


@corrects("Pow")
def _power(node: Node, base: Array, exponent: Array) -> Array:
    exponent = _aligned(node, base, exponent)
    if not (_is_integer(base) and _is_integer(exponent)):
        return np.power(base, exponent)
    exact = np.power(base.astype(np.uint64), exponent.astype(np.uint64))  # it wraps as the base's own type does
    return np.where((exponent < 0) & (abs(base) != 1), 0, exact).astype(base.dtype)


@corrects("PRelu")
def _parametric_relu(node: Node, x: Array, slope: Array) -> Array:
    if node.version < 7 and x.ndim > 1 and slope.shape == x.shape[1:2]:
        slope = from_axis(slope, 1, x.ndim)  # one for each channel
    return np.where(x < 0, x * slope, x)


@corrects("Clip")
def _clip(node: Node, x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    low, high = node.get("min", low), node.get("max", high)
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


@corrects("Erf")
def _erf(node: Node, x: Array) -> Array:
    """onnx's own is only as accurate as float32, as are the constants in the next two."""
    return erf(x.astype(np.float64))


@corrects("Gelu")
def _gelu(node: Node, x: Array) -> Array:
    if node["approximate"] == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + erf(x / math.sqrt(2)))


@corrects("HardSwish")
def _hard_swish(node: Node, x: Array) -> Array:
    return x * np.clip(x / 6 + 0.5, 0, 1)


@corrects("Softsign")
def _softsign(node: Node, x: Array) -> Array:
    return x / (1 + abs(x))


@corrects("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: Node, x: Array) -> Array:
    """Before opset 13 these flatten their input to two axes."""
    if node.version >= 13:
        return node.on_reference(x)[0]
    rows = x.reshape(math.prod(x.shape[: node["axis"]]), math.prod(x.shape[node["axis"] :]))
    return node.as_newer(13).on_reference(rows)[0].reshape(x.shape)


@corrects("ReduceMean")
def _mean(node: Node, x: Array, *axes: Array) -> Array:
    """onnx's own adds integers in their own type, and divides them as floats."""
    if not _is_integer(x):
        return node.on_reference(x, *axes)[0]
    chosen = node.get("axes", axes[0].tolist() if axes else [])
    if not chosen and node.get("noop_with_empty_axes"):
        return x
    totals = np.asarray(x.astype(object).sum(tuple(chosen) or None, keepdims=bool(node["keepdims"])), object)
    count = max(x.size // max(totals.size, 1), 1)
    return np.array([total // count if total >= 0 else -(-total // count) for total in totals.flat], x.dtype).reshape(
        totals.shape
    )


@corrects("ReduceL2")
def _norm(node: Node, x: Array, *axes: Array) -> list[Array]:
    """The squares of integers may overflow where their root does not."""
    return node.on_reference(x.astype(np.float64) if _is_integer(x) else x, *axes)


@corrects("ReduceLogSumExp")
def _log_sum_exp(node: Node, x: Array, *axes: Array) -> Array:
    return node.on_reference(x, *axes)[0] if x.ndim else x


@corrects("Gemm")
def _gemm(node: Node, left: Array, right: Array, addend: Array | None = None) -> Array:
    """onnx's own takes integers through floats."""
    alpha, beta = node["alpha"], node["beta"]
    if _is_integer(left):
        alpha, beta = (np.array(int(factor)).astype(left.dtype) for factor in (alpha, beta))
    left = left.mT if node["transA"] and left.ndim > 1 else left
    product = alpha * (left @ (right.mT if node["transB"] else right))
    return product if addend is None or beta == 0 else product + beta * np.broadcast_to(addend, product.shape)


@corrects("BatchNormalization")
def _batch_normalization(node: Node, x: Array, *parameters: Array) -> Array | list[Array]:
    """Before opset 14, onnx's own mixes the batch's statistics into the stored ones."""
    if node.get("training_mode"):
        return node.on_reference(x, *parameters)
    scale, bias, mean, variance = (from_axis(parameter, 1, x.ndim) for parameter in parameters)
    return (x - mean) / np.sqrt(variance + node["epsilon"]) * scale + bias


@corrects("MeanVarianceNormalization")
def _mean_variance_normalization(node: Node, x: Array) -> Array:
    """Before opset 29, onnx's own subtracts two squares, which loses the variance of data far from 0."""
    axes = tuple(node["axes"]) or None
    return (x - x.mean(axes, keepdims=True)) / (x.std(axes, keepdims=True) + node.get("epsilon", 1e-9))


@corrects("Attention")
def _attention(
    node: Node, query: Array, key: Array, value: Array, mask: Array | None = None, *cache: Array | None
) -> list[Array]:
    """onnx's own takes the causal mask's rows from ``mask``, and applies ``softcap`` to the raw products it gives."""
    if mask is not None:
        mask = np.broadcast_to(mask, (*mask.shape[:-2], query.shape[-2], mask.shape[-1]))
    results = node.on_reference(query, key, value, mask, *cache)
    if node.output_count == 4 and node["softcap"] and node["qk_matmul_output_mode"] == 0:
        uncapped = node.as_newer(node.version, node.op_type, **node.attributes | {"softcap": 0.0})
        results[3] = uncapped.on_reference(query, key, value, mask, *cache)[3]
    return results
