"""Runs one node: on its correction if it has one, and otherwise on ``onnx.reference``."""

from collections.abc import Sequence

import numpy as np

from ort_lite._base.element_types import STRING, DType
from ort_lite.graphs._fallback.corrections import CORRECTIONS
from ort_lite.graphs._fallback.coverage import IN_THEIR_OWN_TYPES
from ort_lite.graphs._fallback.node import Array, Node


def evaluate(node: Node, inputs: Sequence[Array | None]) -> Sequence[Array]:
    """The results may be of wider types than the node's outputs."""
    if node.op_type not in IN_THEIR_OWN_TYPES:
        inputs = [None if x is None else _widened(x) for x in inputs]
    results = CORRECTIONS.get(node.op_type, Node.on_reference)(node, *inputs)
    return results[: node.output_count] if isinstance(results, list | tuple) else [results]


def _widened(x: Array) -> Array:
    """A sum of ones stops at 256 in bfloat16, and at 2,048 in float16."""
    return x.astype(np.float32) if x.dtype.name in ("float16", "bfloat16") else x


def as_output(result: Array, dtype: DType) -> Array:
    result = np.asarray(result).astype(dtype, copy=False)
    if dtype == STRING:
        return np.where(result == 0, "", result)  # numpy pads strings with the number 0
    return result
