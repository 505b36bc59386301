"""What onnx's inference cannot say, since it has only numbers and names: sizes that are formulas of other sizes.

A shape rule gives the shape of a node's first output. A contents rule gives the elements of a short tensor of
integers, which is how a model computes a shape. In both, None is a size that is not known.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ort_lite._compiler.program.expressions import Size, exact_quotient
from ort_lite._compiler.program.sizes import ceiling, is_nonnegative, maximum, minimum, quotient, usual_value
from ort_lite.graphs._model.values import plain

Sizes = Sequence[Any]  # each is a Size or None

_FAR = 2**62  # as a bound of a slice, it is past the end of any axis
_FIXED_RANKS = {"GRU": 4, "Gemm": 2, "LSTM": 4, "NonZero": 2, "RNN": 4, "RoiAlign": 4, "STFT": 4}


class NotKnown(Exception):
    """A rule lacks a rank or an input's contents."""


@dataclass(frozen=True)
class Operands:
    node: ir.Node
    shapes: Sequence[Sizes | None]
    arrays: Sequence[NDArray[Any] | None]
    speculates: bool
    broadcast: Callable[[Any, Any], Size | None]

    def get(self, name: str, default: Any = None) -> Any:
        return plain(self.node.attributes[name].value) if name in self.node.attributes else default

    def shape(self, position: int = 0) -> list[Any]:
        if (shape := self.shapes[position]) is None:
            raise NotKnown
        return list(shape)

    def contents(self, position: int = 0) -> NDArray[Any]:
        if (array := self.arrays[position]) is None:
            raise NotKnown
        return array.astype(object)

    def listed(self, position: int, name: str = "", default: Sizes = ()) -> list[Any]:
        """A list that is an input, or at older opsets the attribute ``name``."""
        is_input = position < len(self.node.inputs) and self.node.inputs[position] is not None
        return list(self.contents(position).flat if is_input else self.get(name, default))

    def is_nonnegative(self, size: Size) -> bool:
        return is_nonnegative(size) or (self.speculates and usual_value(size) >= 0)

    def divided(self, dividend: Size, divisor: Size) -> Size | None:
        """The runtime rounds toward zero."""
        if (exact := exact_quotient(dividend, divisor)) is not None:
            return exact
        return quotient(dividend, divisor) if self.is_nonnegative(dividend) and self.is_nonnegative(divisor) else None

    def smaller(self, one: Size, other: Size) -> Size:
        return min(one, other, key=usual_value) if self.speculates else minimum(one, other)

    def larger(self, one: Size, other: Size) -> Size:
        return one + other - self.smaller(one, other)


def _broadcast(given: Operands, shapes: Sequence[Sizes]) -> Sizes:
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return [functools.reduce(given.broadcast, sizes) for sizes in columns][::-1]


def _elementwise(given: Operands) -> Sizes:
    return _broadcast(given, [given.shape(position) for position in range(len(given.shapes))])


def _matmul(given: Operands) -> Sizes:
    left, right = given.shape(0), given.shape(1)
    columns = right[-1:] if len(right) > 1 else []
    return [*_broadcast(given, [left[:-2], right[:-2]]), *left[-2:-1], *columns]


def _reshape(given: Operands) -> Sizes:
    old, wanted = given.shapes[0], given.listed(1)

    def meant(axis: int, size: Any) -> Any:
        """A 0 copies the input's size, so a formula stands only if that is 0 wherever the formula is."""
        copied = old[axis] if old and axis < len(old) else None
        if size == 0 and not given.get("allowzero"):
            return copied
        if size is None or isinstance(size, int) or given.is_nonnegative(size - 1) or given.speculates:
            return size
        keeps_zero = given.get("allowzero") or (copied is not None and exact_quotient(copied, size) is not None)
        return size if size == copied or (keeps_zero and is_nonnegative(size)) else None

    new = [None if size == -1 else meant(axis, size) for axis, size in enumerate(wanted)]
    if old is not None and new.count(None) == 1:
        count, others = math.prod(old), math.prod(size for size in new if size is not None)
        if given.speculates or is_nonnegative(others - 1):
            new[new.index(None)] = given.divided(count, others)
        elif -1 in wanted:
            new[new.index(None)] = exact_quotient(count, others)
    return new


def _flatten(given: Operands) -> Sizes:
    shape, axis = given.shape(), given.get("axis", 1)
    return [math.prod(shape[:axis]), math.prod(shape[axis:])]


def _squeeze(given: Operands) -> Sizes:
    if given.listed(1, "axes") or not given.speculates:
        raise NotKnown
    return [size for size in given.shape() if size != 1]


def _concat(given: Operands) -> Sizes:
    """The runtime lets an empty input differ on the other axes."""
    columns = zip(*map(given.shape, range(len(given.shapes))), strict=True)
    along = given.get("axis") % len(given.shape())
    return [
        sum(sizes) if axis == along else functools.reduce(given.broadcast, sizes) for axis, sizes in enumerate(columns)
    ]


def _slices(given: Operands) -> list[tuple[Any, ...]]:
    """The axis, the start, the end and the step of each."""
    starts, ends = given.listed(1, "starts"), given.listed(2, "ends")
    axes, steps = given.listed(3, "axes", range(len(starts))), given.listed(4, default=[1] * len(starts))
    return list(zip(axes, starts, ends, steps, strict=True))


def _slice(given: Operands) -> Sizes:
    def position(bound: Any, size: Size) -> Size | None:
        if bound is None:
            return None
        if isinstance(bound, int) and abs(bound) >= _FAR:
            return size if bound > 0 else 0
        if given.is_nonnegative(bound):
            is_from_a_table = given.speculates and isinstance(size, int) and not isinstance(bound, int)
            return bound if is_from_a_table or bound == 0 else given.smaller(bound, size)
        return given.larger(size + bound, 0) if given.is_nonnegative(-bound - 1) else None

    shape = given.shape()
    for axis, start, end, step in _slices(given):
        first, last = position(start, shape[axis]), position(end, shape[axis])
        shape[axis] = _steps_between(given, first, last, step)
    return shape


def _steps_between(given: Operands, start: Any, end: Any, step: Any) -> Size | None:
    if start is None or end is None or not isinstance(step, int) or step <= 0:
        return None
    is_likely_ahead = given.speculates and not isinstance(end - start, int)
    return ceiling(end - start if is_likely_ahead else maximum(end - start, 0), step)


def _range(given: Operands) -> Sizes:
    bounds = [given.contents(position).item() for position in range(3)]
    return [None if any(isinstance(bound, float) for bound in bounds) else _steps_between(given, *bounds)]


def _pad(given: Operands) -> Sizes:
    shape, pads = given.shape(), given.listed(1, "pads")
    axes = given.listed(3, default=range(len(shape)))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        shape[axis] = None if None in (before, after) else shape[axis] + before + after
    return shape


def _tile(given: Operands) -> Sizes:
    return [times and size * times for size, times in zip(given.shape(), given.listed(1), strict=True)]


def _resize(given: Operands) -> Sizes:
    crops = given.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if crops or given.get("axes") or given.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NotKnown
    if sizes := given.listed(3):
        return sizes
    pairs = zip(given.shape(), given.listed(min(2, len(given.shapes) - 1)), strict=True)
    # The runtime multiplies in float32, which rounds a large size.
    return [size * int(scale) if given.speculates and scale % 1 == 0 else None for size, scale in pairs]


def _windows(given: Operands) -> Sizes:
    """Of a convolution or a pool. onnx finds the batch and the channels."""
    kernel = given.get("kernel_shape") or given.shape(1)[2:]
    rank, is_transposed = len(kernel), given.node.op_type == "ConvTranspose"
    is_plain = given.get("auto_pad", "NOTSET") == "NOTSET" and not (given.get("ceil_mode") or given.get("output_shape"))
    shape: list[Any] = [None] * (2 + rank)
    for axis, size in enumerate(given.shape()[2:] if is_plain and given.shapes[0] else ()):
        stride, dilation = (given.get(name, [1] * rank)[axis] for name in ("strides", "dilations"))
        margin = (kernel[axis] - 1) * dilation + 1 - sum(given.get("pads", [])[axis::rank])
        if is_transposed:
            shape[2 + axis] = (size - 1) * stride + margin + given.get("output_padding", [0] * rank)[axis]
        elif (steps := given.divided(size - margin, stride)) is not None:
            shape[2 + axis] = steps + 1
    return shape


def _by_name(rules: dict[str, Callable[[Operands], Any]]) -> dict[str, Callable[[Operands], Any]]:
    return {op_type: rule for op_types, rule in rules.items() for op_type in op_types.split()}


SHAPE_RULES = _by_name(
    {
        "Add Sub Mul Div Mod Pow Min Max Sum Mean Where And Or Xor": _elementwise,
        "Equal Less LessOrEqual Greater GreaterOrEqual BitShift BitwiseAnd BitwiseOr BitwiseXor": _elementwise,
        "AveragePool Conv ConvTranspose FusedConv MaxPool": _windows,
        "Concat": _concat,
        "ConstantOfShape": lambda given: given.listed(0),
        "Expand": lambda given: _broadcast(given, [given.shape(), given.listed(1)]),
        "Flatten": _flatten,
        "MatMul": _matmul,
        "Pad": _pad,
        "Range": _range,
        "Reshape": _reshape,
        "Resize": _resize,
        "Slice": _slice,
        "Squeeze": _squeeze,
        "Tile": _tile,
        "Transpose": lambda given: [None] * len(given.get("perm")),
        " ".join(_FIXED_RANKS): lambda given: [None] * _FIXED_RANKS[given.node.op_type],
    }
)


def _each(function: Callable[..., Any]) -> Callable[[Operands], Any]:
    """The rule of an elementwise node. ``function`` takes the operands, and then one element of each input."""

    def rule(given: Operands) -> Any:
        inputs = np.broadcast(*map(given.contents, range(len(given.arrays))))
        return [None if None in items else function(given, *items) for items in inputs]

    return rule


def _equal(given: Operands, one: Size, other: Size) -> int | None:
    differs = is_nonnegative(one - other - 1) or is_nonnegative(other - one - 1)
    return int(one == other) if one == other or differs or given.speculates else None


def _remainder(given: Operands, dividend: Size, divisor: Size) -> Size | None:
    if given.is_nonnegative(divisor) and (not given.get("fmod") or given.is_nonnegative(dividend)):
        return dividend - divisor * quotient(dividend, divisor)
    return None


def _sliced(given: Operands) -> Any:
    index = [slice(None)] * len(given.shape())
    for axis, *bounds in _slices(given):
        index[axis] = slice(*map(operator.index, bounds))
    return given.contents()[tuple(index)]


CONTENTS_RULES = _by_name(
    {
        "Shape": lambda given: given.shape()[given.get("start") : given.get("end")],
        "Size": lambda given: math.prod(given.shape()),
        "Cast Flatten Identity Reshape Squeeze Unsqueeze": Operands.contents,
        "Concat": lambda given: np.concatenate([*map(given.contents, range(len(given.arrays)))], given.get("axis")),
        "ConstantOfShape": lambda given: np.full(given.listed(0), given.get("value").item(), object),
        "Gather": lambda given: given.contents().take(given.contents(1).astype(np.int64), given.get("axis", 0)),
        "ReduceProd": lambda given: math.prod(given.contents().flat),
        "Slice": _sliced,
        "Transpose": lambda given: given.contents().transpose(given.get("perm")),
        "Add": _each(lambda given, one, other: one + other),
        "Sub": _each(lambda given, one, other: one - other),
        "Mul": _each(lambda given, one, other: one * other),
        "Neg": _each(lambda given, size: -size),
        "Abs": _each(lambda given, size: given.larger(size, -size)),
        "Div": _each(Operands.divided),
        "Mod": _each(_remainder),
        "Min": _each(Operands.smaller),
        "Max": _each(Operands.larger),
        "Equal": _each(_equal),
        "Where": _each(lambda given, truth, one, other: one if truth else other),
    }
)
