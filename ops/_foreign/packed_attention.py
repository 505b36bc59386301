"""ONNX Runtime's MultiHeadAttention with packed inputs, which it has only for GPUs."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ort_lite import Builder, TensorSpec, onnx_op, require
from ort_lite.ops._shared import Real, Shaped


@onnx_op("ort_lite.foreign::PackedAttention")
def packed_attention(
    query: NDArray[Real],
    key: NDArray[Real] | None = None,
    value: NDArray[Real] | None = None,
    bias: NDArray[Real] | None = None,
    key_padding_mask: NDArray[np.int32] | None = None,
    attention_bias: NDArray[Real] | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: bool = False,
    mask_filter_value: float = -10000.0,
) -> NDArray[Real]:
    """``query [B, S, heads, 3, H]`` alone, or ``query [B, S, heads * H]`` with ``key [B, L, heads, 2, H]``."""
    _check(query, key, value, bias, key_padding_mask, num_heads, unidirectional)
    if key is None:
        offsets: Any = 0 if bias is None else bias.reshape(3, num_heads, -1).swapaxes(0, 1)
        queries, keys, values = np.moveaxis(query.astype(np.float32) + offsets, 3, 0)
    else:
        keys, values = np.moveaxis(key.astype(np.float32), 3, 0)
        queries = query.astype(np.float32).reshape(*query.shape[:2], *keys.shape[2:])
    logits = np.einsum("bsnh,blnh->bnsl", queries, keys, optimize=True) * (scale or 1 / math.sqrt(keys.shape[3]))
    if attention_bias is not None:
        logits += attention_bias
    if (mask := key_padding_mask) is not None:
        is_seen = np.arange(keys.shape[1]) < mask[:, None] if mask.ndim == 1 else mask > 0
        logits += np.where(is_seen, 0, mask_filter_value).reshape(len(mask), 1, -1, keys.shape[1])
    if unidirectional:
        logits = np.where(np.tri(keys.shape[1], dtype=bool), logits, -np.inf)
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    mixed = np.einsum("bnsl,blnh->bsnh", weights / weights.sum(-1, keepdims=True), values, optimize=True)
    return mixed.reshape(*query.shape[:2], num_heads * keys.shape[3]).astype(query.dtype)


def _check_form(key: object, value: object, bias: object, heads: int, unidirectional: bool) -> None:
    require(heads > 0, "num_heads is {}, but must be above 0", heads)
    require(value is None, "value is given, so the inputs are not packed")
    require(key is None or bias is None, "a packed key and value cannot have a bias")
    # Upstream's kernels disagree on which keys a query may see when the two differ in length.
    require(key is None or not unidirectional, "a packed key and value cannot be unidirectional")


def _check(
    query: Shaped,
    key: Shaped | None,
    value: Shaped | None,
    bias: Shaped | None,
    mask: Shaped | None,
    heads: int,
    unidirectional: bool,
) -> None:
    _check_form(key, value, bias, heads, unidirectional)
    name, packed, parts = ("query", query, 3) if key is None else ("key", key, 2)
    fits = packed.ndim == 5 and (packed.shape[2] == heads) & (packed.shape[3] == parts)
    require(fits, "{} has the shape {}, but must be [B, S, {}, {}, H]", name, packed.shape, heads, parts)
    if key is not None:
        fits = query.ndim == 3 and (query.shape[0] == key.shape[0]) & (query.shape[2] == heads * key.shape[4])
        require(fits, "query has the shape {}, but must be [B, S, heads * H] for key {}", query.shape, key.shape)
    if mask is not None:
        fits = 1 <= mask.ndim <= 3 and mask.shape[0] == query.shape[0]
        require(fits, "key_padding_mask has the shape {}, but must be [B], [B, L] or [B, S, L]", mask.shape)


@packed_attention.shape
def _shape(
    query: TensorSpec,
    key: TensorSpec | None,
    value: TensorSpec | None,
    bias: TensorSpec | None,
    key_padding_mask: TensorSpec | None,
    attention_bias: TensorSpec | None,
    *,
    num_heads: int,
    unidirectional: bool,
) -> Any:
    _check(query, key, value, bias, key_padding_mask, num_heads, unidirectional)
    return query.shape if key is not None else (*query.shape[:2], num_heads * query.shape[4])


@packed_attention.standard
def _standard(
    graph: Builder, query: Any, key: Any, value: Any, bias: Any, mask: Any, attention_bias: Any, **attributes: Any
) -> Any:
    """The result is the runtime's own MultiHeadAttention, on unpacked inputs."""
    call, heads = graph.call, attributes["num_heads"]
    _check_form(key, value, bias, heads, attributes["unidirectional"])
    whole, packed, count = ([], query, 3) if key is None else ([query], key, 2)
    packed = call("Reshape", packed, [0, 0, heads, count, 0])  # which fails on a wrong shape that the model left open
    parts = [call("Reshape", call("Gather", packed, np.int64(part), axis=3), [0, 0, -1]) for part in range(count)]
    attributes["unidirectional"] = int(attributes["unidirectional"])
    return call("com.microsoft::MultiHeadAttention", *whole, *parts, bias, mask, attention_bias, **attributes)
