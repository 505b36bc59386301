"""More bodies of the same kinds, so that the scheduler is not tuned to one set. ``CASES`` has their inputs."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def gelu_tanh_bias(x: Array, bias: Array) -> Any:
    y = x + bias
    return 0.5 * y * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)))


def channel_layer_norm(x: Array, weight: Array, bias: Array) -> Any:
    mean = x.mean(1, keepdims=True)
    variance = ((x - mean) ** 2).mean(1, keepdims=True)
    return (x - mean) / np.sqrt(variance + 1e-6) * weight[:, None, None] + bias[:, None, None]


def response_norm(x: Array, gamma: Array, beta: Array) -> Any:
    energy = np.sqrt((x * x).sum((1, 2), keepdims=True))
    return gamma * (x * (energy / (energy.mean(-1, keepdims=True) + 1e-6))) + beta + x


def causal_softmax(scores: Array) -> Any:
    length = scores.shape[-1]
    scores = np.where(np.tril(np.ones((length, length), bool)), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def cross_entropy(logits: Array, labels: Array) -> Any:
    shifted = logits - logits.max(-1, keepdims=True)
    picked = np.take_along_axis(shifted, labels[:, None], -1)[:, 0]
    return np.log(np.exp(shifted).sum(-1)) - picked


def quantize_rows(x: Array) -> Any:
    scale = np.abs(x).max(-1, keepdims=True) / 127
    return np.clip(np.round(x / scale), -127, 127).astype(np.int8), scale


def pixel_shuffle(x: Array, *, factor: int = 2) -> Any:
    batch, channels, height, width = x.shape
    cells = x.reshape(batch, channels // factor**2, factor, factor, height, width)
    return cells.transpose(0, 1, 4, 2, 5, 3).reshape(batch, -1, height * factor, width * factor)


def channels_last_relu(x: Array, scale: Array) -> Any:
    return np.maximum(x * scale[:, None, None], 0).transpose(0, 2, 3, 1)


def max_pool(x: Array) -> Any:
    batch, channels, height, width = x.shape
    return x.reshape(batch, channels, height // 2, 2, width // 2, 2).max((3, 5))


def sobel(image: Array) -> Any:
    p = np.pad(image, ((0, 0), (1, 1), (1, 1)), mode="edge")
    across = p[:, :-2, 2:] + 2 * p[:, 1:-1, 2:] + p[:, 2:, 2:] - p[:, :-2, :-2] - 2 * p[:, 1:-1, :-2] - p[:, 2:, :-2]
    down = p[:, 2:, :-2] + 2 * p[:, 2:, 1:-1] + p[:, 2:, 2:] - p[:, :-2, :-2] - 2 * p[:, :-2, 1:-1] - p[:, :-2, 2:]
    return np.sqrt(across**2 + down**2)


def best_class(predictions: Array) -> Any:
    scores = predictions[:, 5:] * predictions[:, 4:5]
    return scores.max(1), scores.argmax(1).astype(np.int32)


def normalize_quaternions(q: Array) -> Any:
    unit = q / np.linalg.norm(q, axis=-1, keepdims=True)
    return unit * np.where(unit[:, :1] < 0, -1, 1).astype(q.dtype)


def embed(table: Array, positions: Array, ids: Array) -> Any:
    return table[ids] * math.sqrt(table.shape[1]) + positions[: ids.shape[1]]


def standardize_columns(x: Array) -> Any:
    return (x - x.mean(0)) / (x.std(0) + 1e-6)


def nearest_code(x: Array, codes: Array) -> Any:
    distances = (x**2).sum(1, keepdims=True) - 2 * x @ codes.T + (codes**2).sum(1)
    return distances.min(1)


def running_mean(x: Array) -> Any:
    return np.cumsum(x, -1) / np.arange(1, x.shape[-1] + 1, dtype=x.dtype)


_random = np.random.default_rng(1)


def normal(*shape: int) -> Any:
    return _random.standard_normal(shape, dtype=np.float32)


CASES: dict[Any, tuple[Array, ...]] = {
    gelu_tanh_bias: (normal(4, 128, 1536), normal(1536)),
    channel_layer_norm: (normal(1, 96, 56, 56), normal(96), normal(96)),
    response_norm: (normal(1, 56, 56, 160), normal(160), normal(160)),
    causal_softmax: (normal(1, 9, 256, 256),),
    cross_entropy: (normal(256, 4000), _random.integers(0, 4000, 256)),
    quantize_rows: (normal(512, 1024),),
    pixel_shuffle: (normal(1, 64, 96, 96),),
    channels_last_relu: (normal(1, 128, 64, 64), normal(128)),
    max_pool: (normal(1, 64, 112, 112),),
    sobel: (normal(3, 360, 480),),
    best_class: (normal(8400, 85),),
    normalize_quaternions: (normal(150_000, 4),),
    embed: (normal(8000, 384), normal(512, 384), _random.integers(0, 8000, (8, 128))),
    standardize_columns: (normal(8000, 96),),
    nearest_code: (normal(2048, 64), normal(256, 64)),
    running_mean: (normal(512, 1024),),
}
