"""Operators that move elements."""

import math

import numpy as np

from ort_lite.graphs._fallback.corrections.table import corrects
from ort_lite.graphs._fallback.node import Array, Node


@corrects("Squeeze")
def _squeeze(node: Node, x: Array, axes: Array | None = None) -> Array:
    """Before opset 13, onnx's own takes the axes one at a time, so that each moves the next. So does Unsqueeze."""
    return np.squeeze(x, tuple(node.get("axes", ())) or None if axes is None else tuple(axes.flat))


@corrects("Unsqueeze")
def _unsqueeze(node: Node, x: Array, axes: Array | None = None) -> Array:
    return np.expand_dims(x, tuple(node["axes"] if axes is None else axes.flat))


@corrects("Flatten")
def _flatten(node: Node, x: Array) -> Array:
    return x.reshape(math.prod(x.shape[: node["axis"]]), math.prod(x.shape[node["axis"] :]))


@corrects("Concat")
def _concatenate(node: Node, *parts: Array) -> Array:
    return np.concatenate(parts, node.get("axis", 1))  # the default of version 1


@corrects("Slice")
def _slice(node: Node, x: Array, *bounds: Array | None) -> Array:
    """A backward slice that starts before the first element starts at it, where Python's is empty."""
    given = dict(zip(("starts", "ends", "axes", "steps"), bounds, strict=False))
    lists = node.attributes | {name: values.ravel().tolist() for name, values in given.items() if values is not None}
    count, slices = len(lists["starts"]), [slice(None)] * x.ndim
    axes, steps = lists.get("axes") or range(count), lists.get("steps") or [1] * count
    for start, end, axis, step in zip(lists["starts"], lists["ends"], axes, steps, strict=True):
        slices[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(slices)]


@corrects("OneHot")
def _one_hot(node: Node, indices: Array, depth: Array, values: Array) -> list[Array]:
    """onnx's own does not convert the indices and the depth to int64 first."""
    return node.on_reference(indices.astype(np.int64), depth.astype(np.int64).reshape(()), values)


@corrects("Unique")
def _unique(node: Node, x: Array) -> list[Array]:
    """numpy takes no axis for an array of objects."""
    return node.on_reference(x.astype(str) if x.dtype == object else x)
