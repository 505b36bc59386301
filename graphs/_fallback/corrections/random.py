"""Random operators. With a seed, onnx's own give the same numbers in every run."""

import numpy as np

from ort_lite.graphs._fallback.corrections.table import corrects
from ort_lite.graphs._fallback.node import Array, Node


@corrects("RandomNormal", "RandomNormalLike")
def _normal(node: Node, like: Array | None = None) -> Array:
    return node.random.standard_normal(node["shape"] if like is None else like.shape) * node["scale"] + node["mean"]


@corrects("RandomUniform", "RandomUniformLike")
def _uniform(node: Node, like: Array | None = None) -> Array:
    return node.random.uniform(node["low"], node["high"], node["shape"] if like is None else like.shape)


@corrects("Bernoulli")
def _bernoulli(node: Node, chances: Array) -> Array:
    return node.random.binomial(1, chances)


@corrects("Dropout")
def _dropout(node: Node, x: Array, ratio: Array | None = None, training: Array | None = None) -> tuple[Array, Array]:
    if not training:
        return x, np.ones(x.shape, bool)
    dropped = 0.5 if ratio is None else ratio.item()
    kept = node.random.uniform(0, 1, x.shape) >= dropped
    return x * kept / (1 - dropped), kept
