"""Bodies whose time is in convolutions and matrix products. ``CASES`` has their inputs, weights included."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.more_bodies import Array, normal

_BLOCK = 32  # weights that share a scale


def conv3x3_relu(images: Array, filters: Array, bias: Array) -> Any:
    patches = sliding_window_view(np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    return np.maximum(np.einsum("bcyxuv,fcuv->bfyx", patches, filters, optimize=True) + bias.reshape(-1, 1, 1), 0)


def mlp_gelu(tokens: Array, up: Array, up_bias: Array, down: Array, down_bias: Array) -> Any:
    wide = tokens @ up + up_bias
    gate = 1 + np.tanh(0.7978845608 * (wide + 0.044715 * wide**3))
    return (wide / 2 * gate) @ down + down_bias


def int4_matmul(tokens: Array, pairs: Array, scales: Array) -> Any:
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(len(pairs), -1, _BLOCK)
    weights = (codes.astype(np.float32) - 8) * scales[..., None]
    return tokens @ weights.reshape(len(pairs), -1).T


_PAIRS = np.random.default_rng(2).integers(0, 256, (2048, 1024), np.uint8)

CASES: dict[Any, tuple[Array, ...]] = {
    conv3x3_relu: (normal(1, 32, 56, 56), normal(64, 32, 3, 3) / 16, normal(64)),
    mlp_gelu: (normal(256, 256), normal(256, 1024) / 16, normal(1024), normal(1024, 256) / 32, normal(256)),
    int4_matmul: (normal(1, 2048), _PAIRS, normal(2048, 64) / 64),
}
