"""Convolutions and pools in float64, a tap at a time, as ONNX's text defines them. It never imports ort_lite.

No tap reads the padding, so a NaN or an infinity reaches just the results that depend on it.
"""

import itertools
import math

import numpy as np
from onnx import helper


def settings(attributes, rank):
    """For each axis its stride, its dilation, and its pads before and after."""
    strides, dilations = (attributes.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads = attributes.get("pads", [0] * 2 * rank)
    return zip(strides, dilations, pads[:rank], pads[rank:], strict=True)


def share_before(total, attributes):
    return total // 2 if attributes.get("auto_pad") == b"SAME_UPPER" else math.ceil(total / 2)


def places_read(sizes, kernel, attributes):
    """For each axis, the places ``[taps, results]`` in the input, and the end of the padding."""
    for size, taps, (stride, dilation, before, after) in zip(
        sizes, kernel, settings(attributes, len(sizes)), strict=True
    ):
        span = dilation * (taps - 1) + 1
        if attributes.get("auto_pad", b"").startswith(b"SAME"):
            count = math.ceil(size / stride)
            total = max((count - 1) * stride + span - size, 0)
            before = share_before(total, attributes)
            after = total - before
        else:
            count = (math.ceil if attributes.get("ceil_mode") else math.floor)(
                (size + before + after - span) / stride + 1
            )
            if attributes.get("ceil_mode") and (count - 1) * stride >= size + before:
                count -= 1
        yield np.arange(taps)[:, None] * dilation + np.arange(count) * stride - before, size + after


def pairs(places, sizes):
    """For each tap: the tap, the columns of ``places`` where it is inside these sizes, and its places there."""
    for tap in itertools.product(*(range(len(table)) for table in places)):
        rows = [table[at] for table, at in zip(places, tap, strict=True)]
        inside = [np.flatnonzero((row >= 0) & (row < size)) for row, size in zip(rows, sizes, strict=True)]
        yield tap, np.ix_(*inside), np.ix_(*(row[kept] for row, kept in zip(rows, inside, strict=True)))


def mixed(x, matrices):
    """``matrices`` is ``[groups, outputs, channels]``."""
    groups, outputs, channels = matrices.shape
    grouped = x.reshape(len(x), groups, channels, math.prod(x.shape[2:]))
    return np.einsum("ngcp,goc->ngop", grouped, matrices).reshape(len(x), groups * outputs, *x.shape[2:])


def biased(y, bias):
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


def convolution(x, w, bias=None, group=1, **attributes):
    places = [table for table, _ in places_read(x.shape[2:], w.shape[2:], attributes)]
    y = np.zeros((len(x), len(w), *(table.shape[1] for table in places)))
    for tap, results, read in pairs(places, x.shape[2:]):
        y[..., *results] += mixed(x[..., *read], w[..., *tap].reshape(group, -1, w.shape[1]))
    return biased(y, bias)


def transposed_convolution(x, w, bias=None, group=1, **attributes):
    rank, places, counts = x.ndim - 2, [], []
    for axis, (stride, dilation, before, after) in enumerate(settings(attributes, rank)):
        size, taps = x.shape[2 + axis], w.shape[2 + axis]
        whole = stride * (size - 1) + attributes.get("output_padding", [0] * rank)[axis] + (taps - 1) * dilation + 1
        count = whole - before - after
        if "output_shape" in attributes or attributes.get("auto_pad", b"").startswith(b"SAME"):
            count = attributes["output_shape"][axis] if "output_shape" in attributes else min(size * stride, whole)
            before = share_before(max(whole - count, 0), attributes)
        counts.append(count)
        places.append(np.arange(taps)[:, None] * dilation + np.arange(size) * stride - before)
    y = np.zeros((len(x), group * w.shape[1], *counts))
    for tap, read, results in pairs(places, counts):
        y[..., *results] += mixed(x[..., *read], w[..., *tap].reshape(group, -1, w.shape[1]).mT)
    return biased(y, bias)


def pooled(x, function, start, attributes):
    places = [table for table, _ in places_read(x.shape[2:], attributes["kernel_shape"], attributes)]
    y = np.full((*x.shape[:2], *(table.shape[1] for table in places)), start)
    for _, results, read in pairs(places, x.shape[2:]):
        y[..., *results] = function(y[..., *results], x[..., *read])
    return y


def average_pool(x, count_include_pad=0, **attributes):
    counts = pooled(np.ones((1, 1, *x.shape[2:])), np.add, 0.0, attributes)
    if count_include_pad:
        axes = places_read(x.shape[2:], attributes["kernel_shape"], attributes)
        counts = math.prod(np.ix_(*((table < end).sum(0) for table, end in axes)))
    return pooled(x, np.add, 0.0, attributes) / counts


OPERATORS = {
    "Add": np.add,
    "AveragePool": average_pool,
    "Clip": np.clip,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Conv": convolution,
    "ConvTranspose": transposed_convolution,
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdims=True),
    "GlobalMaxPool": lambda x: x.max(tuple(range(2, x.ndim)), keepdims=True),
    "LeakyRelu": lambda x, alpha: np.where(x < 0, alpha * x, x),
    "LpPool": lambda x, p, **attributes: pooled(abs(x) ** p, np.add, 0.0, attributes) ** (1 / p),
    "MaxPool": lambda x, **attributes: pooled(x, np.maximum, -np.inf, attributes),
    "Mul": np.multiply,
    "Relu": lambda x: np.maximum(x, 0),
    "Slice": lambda x, starts, ends, axes: x.take(range(*starts, *ends), *axes),
    "Transpose": lambda x, perm: x.transpose(perm),
}


def evaluate(nodes, given):
    """Every value, by name."""
    values = {name: x.astype(float) if x.dtype.kind == "f" else x for name, x in given.items()}
    with np.errstate(invalid="ignore"):
        for node in nodes:
            attributes = {found.name: helper.get_attribute_value(found) for found in node.attribute}
            values[node.output[0]] = OPERATORS[node.op_type](*map(values.get, node.input), **attributes)
    return values
