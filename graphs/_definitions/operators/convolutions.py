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
from ort_lite.graphs._definitions.arrays import from_axis, is_tracing, require, require_rank, require_shape, tensor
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


# Each with the names of its ``activation_params``.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "": (lambda x: x, ()),
    "Relu": (activations.relu, ()),
    "Tanh": (np.tanh, ()),
    "Sigmoid": (activations.sigmoid, ()),
    "HardSwish": (activations.hard_swish, ()),
    "LeakyRelu": (activations.leaky_relu, ("alpha",)),
    "HardSigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "Clip": (np.clip, ("a_min", "a_max")),
}


def _has_unknown_activation(node: Node, dtypes: DTypes) -> str | None:
    name, parameters = node.get("activation", ""), node.get("activation_params", [])
    is_known = name in _ACTIVATIONS and len(_ACTIVATIONS[name][1]) in (0, len(parameters))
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
    function, names = _ACTIVATIONS[activation]
    return function(y, **dict(zip(names, activation_params, strict=False)))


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
    extras = node.get("output_padding") or [0] * len(axes)
    wanted = (node.get("output_shape") or [None] * len(axes))[-len(axes) :]
    if len(extras) != len(axes) or len(wanted) != len(axes) or min(extras) < 0:
        raise ValueError(f"output_padding and output_shape must have {len(axes)} sizes, none of them negative")
    kept = [_kept_results(x, *given, node["auto_pad"]) for given in zip(axes, extras, wanted, strict=True)]
    y = _whole_result(x, weights.reshape(groups, weights.shape[0] // groups, *weights.shape[1:]), axes, extras)
    if node.get("output_shape"):  # one that is larger than the result adds zeros at the end
        missing = (larger(length - size, 0) for length, size in zip(wanted, y.shape[2:], strict=True))
        y = np.pad(y, [(0, 0), (0, 0), *((0, count) for count in missing)])
    return _biased(y[:, :, *kept], bias)


def _kept_results(x: Tensor, axis: WindowAxis, extra: int, length: Size | None, auto_pad: str) -> slice:
    """Padding cuts results away."""
    overlap = axis.span + extra - axis.stride
    whole = axis.size * axis.stride + overlap
    if length is not None:
        axis = axis.padded_by(larger(whole - length, 0), auto_pad)
    elif auto_pad.startswith("SAME"):
        axis = axis.padded_by(max(overlap, 0), auto_pad)
    length = whole - axis.before - axis.after if length is None else length
    require(length > 0, "the padding leaves nothing of the result for the shape {}", x.shape)
    return slice(axis.before, axis.before + length)


def _whole_result(x: Tensor, weights: Tensor, axes: list[WindowAxis], extras: Sequence[int]) -> Tensor:
    """From ``weights[groups, channels, outputs, *taps]``. Each size is rounded up to a multiple of its stride."""
    runs = _runs_of_phases(axes)
    growths = [(axis.span + extra - 1) // axis.stride for axis, extra in zip(axes, extras, strict=True)]

    def joined(*chosen: _Phases) -> Tensor:
        if len(chosen) == len(axes):
            return _phase_results(x, weights, axes, growths, chosen)
        return np.concatenate([joined(*chosen, run) for run in runs[len(chosen)]], 4 + 2 * len(chosen))

    sizes = [(axis.size + growth) * axis.stride for axis, growth in zip(axes, growths, strict=True)]
    return joined().reshape(x.shape[0], weights.shape[0] * weights.shape[2], *sizes)


def _phase_results(
    x: Tensor, weights: Tensor, axes: list[WindowAxis], growths: list[int], chosen: Sequence[_Phases]
) -> Tensor:
    """``[batch, groups, outputs, q, phase, q, phase, ...]``. Each ``q`` is longer than the input by its growth."""
    rank, (groups, channels, outputs) = len(axes), weights.shape[:3]
    counts = [axis.size + growth for axis, growth in zip(axes, growths, strict=True)]
    widths = [len(run.taps) for run in chosen]
    if not all(run.taps[0] for run in chosen):
        shape = x.shape[0], groups, outputs, *itertools.chain(*zip(counts, widths, strict=True))
        return np.broadcast_to(tensor(0, x.dtype), shape)
    ordinary = []
    for at, (axis, growth, run) in enumerate(zip(axes, growths, chosen, strict=True)):
        weights = np.take(weights, tensor(np.array(run.taps)), 3 + 2 * at)
        taps, dilation = len(run.taps[0]), axis.dilation // math.gcd(axis.dilation, axis.stride)
        after = growth + (taps - 1) * dilation - run.reach
        ordinary.append(WindowAxis(axis.size, taps, 1, dilation, run.reach, after))
    phases = range(3, 3 + 2 * rank, 2)
    weights = weights.transpose(0, *phases, 2, 1, *(at + 1 for at in phases))
    y = _convolved(x, weights.reshape(groups, math.prod(widths) * outputs, channels, *weights.shape[-rank:]), ordinary)
    y = y.reshape(x.shape[0], groups, *widths, outputs, *counts)
    return y.transpose(0, 1, 2 + rank, *itertools.chain(*((3 + rank + at, 2 + at) for at in range(rank))))
