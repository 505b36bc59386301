"""Operators that move elements."""

import math

import numpy as np
from onnx import helper, numpy_helper

from reference_cases.drawing import case, recipe


@recipe("Shape Size")
def shape(d):
    return case(d.x(*d.shape(empty=True)), start=d.maybe(d.int(-5, 5)), end=d.maybe(d.int(-5, 5)))


@recipe("NonZero")
def non_zero(d):
    return case(d.tied(*d.shape(1)))


@recipe("OptionalGetElement OptionalHasElement")
def optional(d):
    return case(d.x(*d.shape()), expected=lambda x: x if d.op_type == "OptionalGetElement" else np.array(True))


@recipe("Reshape")
def reshape(d):
    shape = d.shape(1)
    return case(d.x(*shape), shape=d.pick([-1], [0, -1], shape[::-1], [1, math.prod(shape), 1]))


@recipe("Flatten")
def flatten(d):
    shape = d.shape(1, empty=True)
    return case(d.x(*shape), axis=d.maybe(d.int(-len(shape) if d.version >= 11 else 0, len(shape))))


@recipe("Squeeze Unsqueeze")
def squeeze(d):
    shape = d.shape(1)
    axes = d.axes(len(shape))
    axes = axes if d.version >= 11 else [axis % len(shape) for axis in axes]
    for axis in axes:
        shape[axis] = 1
    x = d.x(*shape)
    return case(x, axes=d.maybe(axes)) if d.op_type == "Squeeze" else case(x.squeeze(tuple(axes)), axes=axes)


@recipe("Transpose")
def transpose(d):
    shape = d.shape(1, empty=True)
    return case(d.x(*shape), perm=d.maybe(d.rng.permutation(len(shape)).tolist()))


@recipe("Expand")
def expand(d):
    shape = d.shape()
    return case(d.x(*d.narrowed(shape)), shape=d.narrowed(shape))


@recipe("Tile")
def tile(d):
    shape = d.shape(1)
    return case(d.x(*shape), repeats=d.ints(len(shape), 0, 3))


@recipe("Concat")
def concatenate(d):
    shape = d.shape(1)
    axis = d.int(0, len(shape) - 1)
    parts = (d.x(*shape[:axis], d.int(0, 3), *shape[axis + 1 :]) for _ in range(d.int(1, 3)))
    return case(*parts, axis=axis - d.pick(0, len(shape) * (d.version >= 11)))


@recipe("Split")
def split(d):
    shape, count, lengths = d.shape(1), d.int(1, 3), d.flag()
    axis = d.axis(len(shape))
    lengths = d.ints(count, 0, 3) if lengths else None
    shape[axis] = sum(lengths) if lengths else 3 * count - (d.version >= 18)
    return case(d.x(*shape), axis=axis, split=lengths, num_outputs=None if lengths else count, outputs=count)


@recipe("Slice")
def slices(d):
    shape = d.shape(1)
    axes = d.axes(len(shape))
    steps = [d.pick(1, 2, -1, -2) for _ in axes]
    starts, ends = d.ints(len(axes), -7, 7), d.ints(len(axes), -7, 7)
    return case(d.x(*shape), starts=starts, ends=ends, axes=d.maybe(axes), steps=d.maybe(steps))


@recipe("Pad")
def pad(d):
    shape = [size + 2 for size in d.shape(1, 3)]
    axes = d.maybe(d.axes(len(shape))) if d.has("axes") else None
    mode = d.pick(None, "constant", "edge", "reflect", "wrap" if d.version >= 19 else None)
    pads = d.ints(2 * len(axes or shape), *((-1, 3) if mode in (None, "constant", "edge") else (0, 2)))
    x, value = d.x(*shape), d.factor()
    if d.version == 1:
        return case(x, paddings=pads, mode=mode, value=value, equivalent=case(x, pads=pads, mode=mode, value=value))
    return case(x, pads=pads, mode=mode, value=value, constant_value=d.maybe(d.x()), axes=axes)


@recipe("CenterCropPad")
def center(d):
    shape = d.shape(1)
    axes = d.maybe(d.axes(len(shape)))
    return case(d.x(*shape), shape=d.ints(len(axes or shape), 1, 6), axes=axes)


@recipe("Trilu")
def triangle(d):
    return case(d.x(*d.shape(2, empty=True)), k=d.maybe(np.array(d.int(-3, 3))), upper=d.flag())


@recipe("EyeLike")
def eye(d):
    return case(d.x(*d.shape(2, 2)), k=d.maybe(d.int(-3, 3)), dtype=d.pick(None, 1, 7))


@recipe("ConstantOfShape")
def fill(d):
    value = np.array([3], d.pick(np.float64, np.int16, bool))
    return case(np.array(d.shape(empty=True), np.int64), value=d.maybe(numpy_helper.from_array(value)))


@recipe("DepthToSpace SpaceToDepth")
def blocks(d):
    block, (batch, channels, height, width) = d.int(1, 3), d.ints(4, 1, 2)
    spread = [channels * block**2, height, width], [channels, height * block, width * block]
    return case(d.x(batch, *spread[d.op_type == "SpaceToDepth"]), blocksize=block, mode=d.pick(None, "DCR", "CRD"))


@recipe("ReverseSequence")
def reverse(d):
    shape, time = d.shape(2), d.int(0, 1)
    return case(d.x(*shape), d.indices([shape[1 - time]], 0, shape[time]), time_axis=time, batch_axis=1 - time)


@recipe("Compress")
def compress(d):
    shape = d.shape(1)
    axis = d.maybe(d.axis(len(shape)))
    return case(d.x(*shape), d.indices([d.int(1, shape[axis or 0])], 0, 1, bool), axis=axis)


@recipe("Unique")
def unique(d):
    shape = d.shape(1, 3)
    return case(d.tied(*shape), axis=d.maybe(d.axis(len(shape))), sorted=d.flag(), outputs=d.int(1, 4))


@recipe("OneHot", varies=2)
def one_hot(d):
    shape, depth, kind = d.shape(1, 3), d.int(1, 4), d.pick(np.int64, np.int8, np.uint8, np.float32, np.float64)
    indices = d.indices(shape, 0 if kind is np.uint8 else -5, 5)
    values, axis = d.x(2), d.maybe(d.axis(len(shape) + 1))
    equivalent = case(indices, np.array(depth), values, axis=axis)
    fraction = 0.5 if kind is np.float64 else 0  # which is cut off
    given = np.copysign(abs(indices) + fraction, indices).astype(kind)
    return case(given, np.array(d.pick(depth, [depth + fraction]), kind), values, axis=axis, equivalent=equivalent)


@recipe("Gather")
def gather(d):
    shape = d.shape(1)
    axis = d.axis(len(shape))
    indices = d.indices(d.shape(0, 2, empty=True), -shape[axis], shape[axis] - 1, d.pick(np.int32, np.int64))
    x = d.x(*shape)
    equivalent = case(np.where(x == "", "0", x).astype(int), indices, axis=axis) if x.dtype == object else None
    return case(x, indices, axis=axis, equivalent=equivalent)  # the runtime loses strings where it gathers whole rows


def _reduction(d):
    if d.dtype.kind in "bO":
        return None
    return d.pick(None, "add", "mul", *(("max", "min") if d.version >= 18 else ()))


@recipe("GatherElements ScatterElements")
def elements(d):
    shape = d.shape(1)
    axis, inner = d.axis(len(shape)), [d.int(1, size) for size in shape]
    indices = d.indices(inner, -shape[axis], shape[axis] - 1, d.pick(np.int32, np.int64))
    updates = [d.x(*inner)] if d.op_type == "ScatterElements" else []
    return case(d.x(*shape), indices, *updates, axis=axis, reduction=_reduction(d))


@recipe("GatherND ScatterND")
def tuples(d):
    shape, is_gather = d.shape(1), d.op_type == "GatherND"
    batch = d.int(0, len(shape) - 1) if d.has("batch_dims") else 0
    end, outer = d.int(batch + 1, len(shape)), [*shape[:batch], *d.shape(0, 2)]
    indices = np.stack([d.indices(outer, -size, size - 1) for size in shape[batch:end]], -1)
    if is_gather:
        return case(d.x(*shape), indices, batch_dims=batch)
    return case(d.x(*shape), indices, d.x(*outer, *shape[end:]), reduction=_reduction(d))


@recipe("TensorScatter")
def cache(d):
    batch, length, new, mode = d.int(1, 3), d.int(3, 5), d.int(1, 3), d.pick(None, "circular")
    starts = d.indices([batch], 0, 2 * length if mode else length - new)
    return case(d.x(batch, 2, length, 3), d.x(batch, 2, new, 3), d.maybe(starts), mode=mode)


_TARGETS = [helper.tensor_dtype_to_np_dtype(code) for code in (1, 2, 3, 6, 7, 9, 10, 11, 16, 17, 18, 19, 20)]


@recipe("Cast CastLike")
def cast(d):
    to = d.pick(*_TARGETS[: 13 if d.version >= 19 else 9 if d.version >= 13 else 8])
    x = d.x(*d.shape(), low=0, high=9)
    if "float8" in to.name and d.dtype.name in ("float32", "float64", "int32"):
        x *= 100  # past the largest of some
    saturate = d.flag() if "float8" in to.name else None
    if d.op_type == "Cast":
        return case(x, to=helper.np_dtype_to_tensor_dtype(to), saturate=saturate)
    return case(x, np.zeros(1, to), saturate=saturate)


@recipe("BitCast")
def bit_cast(d):
    to = np.dtype(f"u{d.dtype.itemsize}")
    x = d.x(*d.shape(1))
    code = helper.np_dtype_to_tensor_dtype(to)
    return case(x, to=code, expected=lambda _: np.frombuffer(x.tobytes(), to).reshape(x.shape))
