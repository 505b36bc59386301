"""Convolutions, as contractions of windows.

A transposed convolution is an ordinary one for each phase, which is a result's position modulo the stride.
With a stride of 2 and the taps ``[a, b, c]``:

    y[2q] = c * x[q - 1] + a * x[q]
    y[2q + 1] = b * x[q]

Phases that read the same inputs share one convolution, as further output channels. No tap is filled with 0,
which would take time, and make NaN of an infinity that the result does not depend on.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ort_lite._compiler.tracing.assumptions import refuse
from ort_lite.graphs._definitions.arrays import (
    along,
    from_axis,
    is_tracing,
    require,
    require_rank,
    require_shape,
    tensor,
)
from ort_lite.graphs._definitions.calls import DTypes
from ort_lite.graphs._definitions.node import Node
from ort_lite.graphs._definitions.operators import activations
from ort_lite.graphs._definitions.operators.windows import (
    WindowAxis,
    given_axes,
    has_unknown_padding,
    padded_axes,
    windows,
)
from ort_lite.graphs._definitions.sizes import larger
from ort_lite.graphs._definitions.table import MICROSOFT, Size, Tensor, any_of, defines

_POSITIONS, _TAPS = "ABCDEFGHIJKLM", "NOPQRSTUVWXYZ"  # einsum's labels
_LONGEST, _MOST_RUNS = 1 << 16, 64  # limits on the time to compile a ConvTranspose
_MOST_COPIED = 1 << 22  # elements of the windows that numpy copies at a time


def _convolved(x: Tensor, weights: Tensor, axes: Sequence[WindowAxis]) -> Tensor:
    """From ``weights[groups, outputs, channels, *taps]``, the result ``[batch, groups, outputs, *positions]``."""
    seen = windows(x, axes)
    seen = seen.reshape(x.shape[0], weights.shape[0], weights.shape[2], *seen.shape[2:])
    positions, taps = _POSITIONS[: len(axes)], _TAPS[: len(axes)]
    subscripts = f"ngc{positions}{taps},goc{taps}->ngo{positions}"
    if is_tracing():
        return np.einsum(subscripts, seen, weights)
    parts = np.array_split(seen, min(seen.size // _MOST_COPIED + 1, seen.shape[3]), 3)
    return np.concatenate([np.einsum(subscripts, part, weights, optimize=True) for part in parts], 3)


def _kernel_of(x: Tensor, weights: Tensor, kernel_shape: Sequence[int], groups: int) -> Sequence[int]:
    require_rank(x, 3)
    kernel = kernel_shape or [*map(operator.index, weights.shape[2:])]
    require_shape(weights, (*weights.shape[:2], *kernel), "the weight")
    if groups < 1:
        raise ValueError(f"group is {groups}, but must be positive")
    require(weights.shape[0] % groups == 0, f"a weight of the shape {{}} does not make {groups} groups", weights.shape)
    return kernel


def _require_channels(x: Tensor, weights: Tensor, channels: Size) -> None:
    require(x.shape[1] == channels, "an input of the shape {} does not suit a weight of {}", x.shape, weights.shape)


def _biased(y: Tensor, bias: Tensor) -> Tensor:
    if bias is None:
        return y
    require_shape(bias, y.shape[1:2], "the bias")
    return y + from_axis(bias, 1, y.ndim)


@defines("Conv", unless=has_unknown_padding)
def convolution(x: Tensor, weights: Tensor, bias: Tensor = None, *, node: Node) -> Tensor:
    groups = node.get("group", 1)
    kernel = _kernel_of(x, weights, node.get("kernel_shape", ()), groups)
    _require_channels(x, weights, groups * weights.shape[1])
    axes = padded_axes(node, x, kernel)
    for at, axis in enumerate(axes, 2):
        require(axis.room >= 0, f"a window of {axis.span} does not fit axis {at} of the shape {{}}", x.shape)
    y = _convolved(x, weights.reshape(groups, weights.shape[0] // groups, *weights.shape[1:]), axes)
    return _biased(y.reshape(x.shape[0], weights.shape[0], *y.shape[3:]), bias)


# Each with the length of its ``activation_params``.
_ACTIVATIONS: dict[str, tuple[int, Callable[..., Tensor]]] = {
    "": (0, lambda x: x),
    "Relu": (0, activations.relu),
    "Tanh": (0, np.tanh),
    "Sigmoid": (0, activations.sigmoid),
    "HardSwish": (0, activations.hard_swish),
    "LeakyRelu": (1, lambda x, alpha: activations.leaky_relu(x, alpha=alpha)),
    "HardSigmoid": (2, lambda x, alpha, beta: activations.hard_sigmoid(x, alpha=alpha, beta=beta)),
    "Clip": (2, np.clip),
}


def _has_unknown_activation(node: Node, dtypes: DTypes) -> str | None:
    name, parameters = node.get("activation", ""), node.get("activation_params", [])
    is_known = name in _ACTIVATIONS and _ACTIVATIONS[name][0] in (0, len(parameters))
    return None if is_known else f"its activation is {name!r}, with {len(parameters)} parameters"


@defines("FusedConv", MICROSOFT, unless=any_of(has_unknown_padding, _has_unknown_activation))
def _fused_convolution(
    x: Tensor,
    weights: Tensor,
    bias: Tensor = None,
    residual: Tensor = None,
    *,
    node: Node,
    activation: str = "",
    activation_params: list[float] = [],  # noqa: B006
    # ``convolution`` reads the rest from the node. They are here because this signature is the operator's schema.
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    y = convolution(x, weights, bias, node=node)
    if residual is not None:
        require_shape(residual, y.shape, "the residual input")
        y = y + residual
    count, function = _ACTIVATIONS[activation]
    return function(y, *activation_params[:count])


class _Phases(NamedTuple):
    """Neighbouring phases of one axis that read the same inputs."""

    taps: list[list[int]]  # for each phase, in the order of the inputs that they multiply. There may be none.
    reach: int  # ``y[q * stride + phase]`` reads from ``x[q - reach]`` on


def _phases_of(axis: WindowAxis) -> list[_Phases]:
    def reaches(taps: list[int]) -> list[int]:
        return [tap * axis.dilation // axis.stride for tap in taps]

    each: list[list[int]] = [[] for _ in range(axis.stride)]
    for tap in reversed(range(axis.taps)):
        each[tap * axis.dilation % axis.stride].append(tap)
    return [_Phases(list(run), max(found, default=0)) for found, run in itertools.groupby(each, reaches)]


def _runs_of_phases(axes: list[WindowAxis]) -> list[list[_Phases]]:
    if is_tracing() and any(max(axis.taps, axis.stride) > _LONGEST for axis in axes):
        refuse(f"a ConvTranspose with a kernel or a stride of over {_LONGEST}", "leave it to the runtime")
    runs = [*map(_phases_of, axes)]
    if is_tracing() and math.prod(map(len, runs)) > _MOST_RUNS:
        refuse(f"a ConvTranspose that takes over {_MOST_RUNS} convolutions", "leave it to the runtime")
    return runs


@defines("ConvTranspose", unless=has_unknown_padding)
def _transposed_convolution(x: Tensor, weights: Tensor, bias: Tensor = None, *, node: Node) -> Tensor:
    groups = node["group"]
    kernel = _kernel_of(x, weights, node.get("kernel_shape", ()), groups)
    _require_channels(x, weights, weights.shape[0])
    axes = given_axes(node, x, kernel)
    kept = _kept_results(x, axes, node)
    # The values of q that the kept results have.
    rounds = [
        slice(part.start // axis.stride, -(-part.stop // axis.stride)) for axis, part in zip(axes, kept, strict=True)
    ]
    runs = _runs_of_phases(axes)
    grouped = weights.reshape(groups, weights.shape[0] // groups, *weights.shape[1:])

    def joined(*chosen: _Phases) -> Tensor:
        if len(chosen) == len(axes):
            return _phase_results(x, grouped, axes, rounds, chosen)
        return np.concatenate([joined(*chosen, run) for run in runs[len(chosen)]], 4 + 2 * len(chosen))

    lengths = [(part.stop - part.start) * axis.stride for axis, part in zip(axes, rounds, strict=True)]
    y = joined().reshape(x.shape[0], groups * weights.shape[1], *lengths)
    for at, (axis, part) in enumerate(zip(axes, kept, strict=True), 2):
        skipped = part.start % axis.stride
        y = y[along(at, slice(skipped, skipped + part.stop - part.start))]
    return _biased(y, bias)


def _kept_results(x: Tensor, axes: list[WindowAxis], node: Node) -> list[slice]:
    """Padding cuts results away. An ``output_shape`` that is larger than the result adds zeros at the end."""
    extras, auto_pad = node.get("output_padding") or [0] * len(axes), node["auto_pad"]
    wanted = (node.get("output_shape") or [None] * len(axes))[-len(axes) :]
    if len(extras) != len(axes) or len(wanted) != len(axes) or min(extras) < 0:
        raise ValueError(f"output_padding and output_shape must have {len(axes)} sizes, none of them negative")
    kept = []
    for axis, extra, length in zip(axes, extras, wanted, strict=True):
        overlap = axis.span + extra - axis.stride
        whole = axis.size * axis.stride + overlap
        if length is not None:
            axis = axis.padded_by(larger(whole - length, 0), auto_pad)
        elif auto_pad.startswith("SAME"):
            axis = axis.padded_by(max(overlap, 0), auto_pad)
        length = whole - axis.before - axis.after if length is None else length
        require(length > 0, "the padding leaves nothing of the result for the shape {}", x.shape)
        kept.append(slice(axis.before, axis.before + length))
    return kept


def _phase_results(
    x: Tensor, weights: Tensor, axes: list[WindowAxis], rounds: list[slice], chosen: Sequence[_Phases]
) -> Tensor:
    """From ``weights[groups, channels, outputs, *taps]``, ``[batch, groups, outputs, q, phase, q, phase, ...]``."""
    rank, (groups, channels, outputs) = len(axes), weights.shape[:3]
    counts, widths = [part.stop - part.start for part in rounds], [len(run.taps) for run in chosen]
    if not all(run.taps[0] for run in chosen):
        shape = x.shape[0], groups, outputs, *itertools.chain(*zip(counts, widths, strict=True))
        return np.broadcast_to(tensor(0, x.dtype), shape)
    ordinary = []
    for at, (axis, part, run) in enumerate(zip(axes, rounds, chosen, strict=True)):
        weights = np.take(weights, tensor(np.array(run.taps)), 3 + 2 * at)
        taps, dilation = len(run.taps[0]), axis.dilation // math.gcd(axis.dilation, axis.stride)
        before, after = run.reach - part.start, part.stop - run.reach + (taps - 1) * dilation - axis.size
        x, before, after = _without_negative_pads(x, 2 + at, before, after)
        ordinary.append(WindowAxis(x.shape[2 + at], taps, 1, dilation, before, after))
    phases = range(3, 3 + 2 * rank, 2)
    weights = weights.transpose(0, *phases, 2, 1, *(at + 1 for at in phases))
    y = _convolved(x, weights.reshape(groups, math.prod(widths) * outputs, channels, *weights.shape[-rank:]), ordinary)
    y = y.reshape(x.shape[0], groups, *widths, outputs, *counts)
    return y.transpose(0, 1, 2 + rank, *itertools.chain(*((3 + rank + at, 2 + at) for at in range(rank))))


def _without_negative_pads(x: Tensor, axis: int, before: Size, after: Size) -> tuple[Tensor, Size, Size]:
    """A negative pad cuts the input instead, and then the other pad, if it is longer than the input."""
    size = x.shape[axis]
    start, stop = larger(-before, 0), larger(size - larger(-after, 0), 0)
    part = x[along(axis, slice(start, stop))]
    total = before + size + after
    before = larger(before, 0) - larger(before - total, 0)
    return part, before, total - before - part.shape[axis]
