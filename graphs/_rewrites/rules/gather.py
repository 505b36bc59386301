"""Gather."""

import math

import numpy as np
import onnx_ir as ir

from ort_lite import ops
from ort_lite.graphs._rewrites.rules.match import Match, NoMatch, dims_after

_LARGEST_SLOW_SLICE = 64  # bytes; the built-in pays a call for each slice, which matters only below this


def convert(node: ir.Node, opset: int) -> Match:
    axis = node.attributes.get_int("axis", 0)
    inputs = [*node.inputs, np.array(axis, np.int64)] if axis else list(node.inputs)
    return Match([node], ops.gather, inputs, list(node.outputs))


def where_faster(node: ir.Node, opset: int) -> Match:
    match = convert(node, opset)
    data, axis = match.specs[0], node.attributes.get_int("axis", 0)
    trailing = dims_after(data, axis)
    if trailing is None or not all(isinstance(size, int) for size in trailing):
        raise NoMatch("the size of its slices is not known, and the built-in copies large ones as fast")
    if math.prod(trailing) * data.dtype.itemsize > _LARGEST_SLOW_SLICE:
        raise NoMatch("the built-in copies whole rows as fast")
    return match
