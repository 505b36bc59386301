"""Nodes that move data: reshapes, slices and broadcasts."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.expressions import Size
from ort_lite._compiler.program.sizes import Shape, maximum, minimum, usual_value
from ort_lite._compiler.standard_form.sizes import SizeNodes
from ort_lite._compiler.standard_form.values import Value

END = int(np.iinfo(np.int64).max)
_OPSET_WITH_AXES_AS_INPUT = 13
_OPSET_WITH_ALLOWZERO = 14
_COPY, _INFER = 0, -1  # in Reshape's shape


def expanded(x: Value, old: Shape, new: Shape, sizes: SizeNodes) -> Value:
    if old == new:
        return x
    padded = (1,) * (len(new) - len(old)) + old
    return x.call("Expand", sizes.listed([1 if size == had else size for size, had in zip(new, padded, strict=True)]))


def added_axes(short: Shape, long: Shape) -> list[int] | None:
    """The axes of size 1 that make one shape of the other, if that is all that differs."""
    added, remaining = [], list(short)
    for axis, size in enumerate(long):
        if remaining and remaining[0] == size:
            remaining.pop(0)
        elif size == 1:
            added.append(axis)
        else:
            return None
    return None if remaining else added


def reshaped(x: Value, old: Shape, new: Shape, sizes: SizeNodes) -> Value:
    if old == new:
        return x
    if axes := added_axes(old, new):
        return x.call_on_axes("Unsqueeze", axes, _OPSET_WITH_AXES_AS_INPUT)
    if axes := added_axes(new, old):
        return x.call_on_axes("Squeeze", axes, _OPSET_WITH_AXES_AS_INPUT)
    if (target := _constant_target(old, new)) is not None:
        return x.call("Reshape", target)
    if x.opset >= _OPSET_WITH_ALLOWZERO:
        return x.call("Reshape", sizes.listed(new), allowzero=1)
    # A 0 in the shape copies the input's size. So an empty input first gets a 0 on every axis.
    column = x.call("Reshape", [_INFER] + [1] * (len(new) - 1))
    ends = sizes.listed([END] + [math.prod(old)] * (len(new) - 1))
    return column.call("Slice", [0] * len(new), ends).call("Reshape", sizes.listed(new))


def _constant_target(old: Shape, new: Shape) -> list[int] | None:
    """One size can be inferred, unless another may be 0."""
    target = [
        size if isinstance(size, int) and size else _COPY if old[axis : axis + 1] == (size,) else _INFER
        for axis, size in enumerate(new)
    ]
    is_ambiguous = _INFER in target and target.count(_INFER) + target.count(_COPY) > 1
    return None if is_ambiguous else target


def part_of(x: Value, axis: int, start: int, end: int) -> Value:
    return x.call("Slice", [start], [end], [axis])


def sliced(x: Value, slices: Sequence[steps.Slice], sizes: SizeNodes) -> Value:
    """Each is on another axis."""
    starts, ends = zip(*map(_bounds, slices), strict=True)
    strides = [step.stride for step in slices]
    optional = [strides] if set(strides) != {1} else []
    return x.call("Slice", sizes.listed(starts), sizes.listed(ends), [step.axis for step in slices], *optional)


def _bounds(step: steps.Slice) -> tuple[Size, Size]:
    length, count = step.source.shape[step.axis], step.shape[step.axis]
    end = step.start + count * step.stride
    if step.stride > 0:
        return _as_in_python(step.start, length), _as_in_python(end, length)
    # Counted from the back, since -1 would not mean the place before the first. An empty slice is 0:0.
    is_used = 1 if count == length and step.start == length - 1 else minimum(count, 1)
    return (step.start - length) * is_used, -END if end == -1 and is_used == 1 else (end - length) * is_used


def _as_in_python(position: Size, length: Size) -> Any:
    """Slice counts from the back and clamps as Python does, which often leaves a plain number."""
    if isinstance(position, int):
        return position
    from_front = usual_value(position)
    from_back = from_front - usual_value(length)
    if from_back >= 0 and position == length + from_back:
        return END
    if from_back < 0 and position in (length + from_back, maximum(length + from_back, 0)):
        return from_back
    return from_front if from_front >= 0 and position == minimum(from_front, length) else position
