"""Operators as people write them in numpy, each standing for a kind of body. ``CASES`` has inputs of a usual size."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def rms_norm(x: Array, weight: Array, *, epsilon: float = 1e-6) -> Any:
    return x * weight / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon)


def add_layer_norm(x: Array, skip: Array, weight: Array, bias: Array, *, epsilon: float = 1e-5) -> Any:
    total = x + skip
    centred = total - total.mean(-1, keepdims=True)
    return centred / np.sqrt(total.var(-1, keepdims=True) + epsilon) * weight + bias, total


def masked_softmax(scores: Array, keep: Array, *, scale: float = 0.125) -> Any:
    scores = np.where(keep, scores * scale, -1e9)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def log_softmax(x: Array, *, axis: int = 1) -> Any:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def group_norm_silu(x: Array, weight: Array, bias: Array, *, groups: int = 32) -> Any:
    grouped = x.reshape(x.shape[0], groups, -1)
    normal = (grouped - grouped.mean(2, keepdims=True)) / np.sqrt(grouped.var(2, keepdims=True) + 1e-5)
    y = normal.reshape(x.shape) * weight[:, None, None] + bias[:, None, None]
    return y / (1 + np.exp(-y))


def mean_pool(tokens: Array, mask: Array) -> Any:
    weights = mask[..., None].astype(tokens.dtype)
    pooled = (tokens * weights).sum(1) / np.maximum(weights.sum(1), 1e-9)
    return pooled / np.linalg.norm(pooled, axis=-1, keepdims=True)


def rotate_half(x: Array, cos: Array, sin: Array) -> Any:
    half = x.shape[-1] // 2
    return x * cos + np.concatenate([-x[..., half:], x[..., :half]], axis=-1) * sin


def rotate_pairs(x: Array, cos: Array, sin: Array) -> Any:
    even, odd = x[..., 0::2], x[..., 1::2]
    return np.stack([even * cos - odd * sin, even * sin + odd * cos], axis=-1).reshape(x.shape)


def swiglu(x: Array) -> Any:
    gate, value = np.split(x, 2, axis=-1)
    return gate / (1 + np.exp(-gate)) * value


def image_to_planes(image: Array, mean: Array, std: Array) -> Any:
    return ((image[..., ::-1].astype(np.float32) / 255 - mean) / std).transpose(2, 0, 1)[None]


def decode_boxes(deltas: Array, anchors: Array) -> Any:
    size = anchors[:, 2:] - anchors[:, :2]
    centre = anchors[:, :2] + size * (0.5 + deltas[:, :2])
    half = 0.5 * size * np.exp(np.minimum(deltas[:, 2:], 4.135))
    return np.concatenate([centre - half, centre + half], axis=1)


def pairwise_iou(a: Array, b: Array) -> Any:
    sides = np.minimum(a[:, None, 2:], b[None, :, 2:]) - np.maximum(a[:, None, :2], b[None, :, :2])
    shared = np.clip(sides, 0, None).prod(-1)
    areas = [(boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]) for boxes in (a, b)]
    return shared / (areas[0][:, None] + areas[1] - shared)


def causal_conv_silu(x: Array, taps: Array) -> Any:
    length = x.shape[-1]
    padded = np.pad(x, ((0, 0), (0, 0), (3, 0)))
    y = sum(padded[..., k : k + length] * taps[:, k, None] for k in range(4))
    return y / (1 + np.exp(-y))


def dequantize_int4(packed: Array, scales: Array) -> Any:
    nibbles = np.stack([packed & 15, packed >> 4], axis=-1).reshape(*scales.shape, -1)
    return ((nibbles.astype(np.float32) - 8) * scales[..., None]).reshape(scales.shape[0], -1)


def sample_bilinear(image: Array, points: Array) -> Any:
    _, height, width = image.shape
    x, y = points[..., 0], points[..., 1]
    left, top = np.floor(x), np.floor(y)
    total = 0
    for row in (top, top + 1):
        for column in (left, left + 1):
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            weight = (1 - np.abs(y - row)) * (1 - np.abs(x - column)) * inside
            rows, columns = np.clip(row, 0, height - 1).astype(np.int64), np.clip(column, 0, width - 1).astype(np.int64)
            total = total + image[:, rows, columns] * weight
    return total


def attention(q: Array, k: Array, v: Array, bias: Array) -> Any:
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1]) + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


_random = np.random.default_rng(0)


def _normal(*shape: int) -> Any:
    return _random.standard_normal(shape, dtype=np.float32)


def _boxes(count: int) -> Any:
    corner = _random.uniform(0, 500, (count, 2))
    return np.hstack([corner, corner + _random.uniform(10, 200, (count, 2))]).astype(np.float32)


def _bytes(*shape: int) -> Any:
    return _random.integers(0, 256, shape, dtype=np.uint8)


CASES: dict[Any, tuple[Array, ...]] = {
    rms_norm: (_normal(1, 512, 1024), _normal(1024)),
    add_layer_norm: (_normal(4, 128, 768), _normal(4, 128, 768), _normal(768), _normal(768)),
    masked_softmax: (_normal(1, 12, 256, 256), _normal(1, 1, 256, 256) > -1),
    log_softmax: (_normal(1, 21, 128, 128),),
    group_norm_silu: (_normal(1, 320, 48, 48), _normal(320), _normal(320)),
    mean_pool: (_normal(16, 128, 384), (_normal(16, 128) > -1).astype(np.int64)),
    rotate_half: (_normal(1, 16, 512, 64), _normal(512, 64), _normal(512, 64)),
    rotate_pairs: (_normal(1, 16, 512, 64), _normal(512, 32), _normal(512, 32)),
    swiglu: (_normal(1, 256, 4096),),
    image_to_planes: (_bytes(480, 640, 3), _normal(3), 1 + np.abs(_normal(3))),
    decode_boxes: (_normal(100_000, 4), _boxes(100_000)),
    pairwise_iou: (_boxes(700), _boxes(1000)),
    causal_conv_silu: (_normal(1, 1024, 512), _normal(1024, 4)),
    dequantize_int4: (_bytes(1024, 512), _normal(1024, 32)),
    sample_bilinear: (_normal(64, 64, 64), 32 + 16 * _normal(80, 80, 2)),
    attention: (_normal(1, 6, 512, 64), _normal(1, 6, 512, 64), _normal(1, 6, 512, 64), _normal(512, 512)),
}
