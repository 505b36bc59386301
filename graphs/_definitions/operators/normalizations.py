"""Normalizations, ONNX's and the runtime's."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from onnx import TensorProto

from ort_lite.graphs._definitions.arrays import from_axis, require, require_rank, require_shape, widened
from ort_lite.graphs._definitions.calls import DTypes
from ort_lite.graphs._definitions.node import Node
from ort_lite.graphs._definitions.operators.reductions import Axes, mean, spatial_axes, total
from ort_lite.graphs._definitions.table import MICROSOFT, Tensor, any_of, defines, one_of

_STASHES_FLOAT32 = one_of("stash_type", 1)


def _standardized(x: Tensor, axes: Axes, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """With the mean, and the inverse of the standard deviation."""
    centre = mean(x, axes)
    scaled, inverse = _over_rms(x - centre, axes, epsilon)
    return scaled, centre, inverse


def _over_rms(x: Tensor, axes: Axes, epsilon: float) -> tuple[Tensor, Tensor]:
    inverse = 1 / np.sqrt(mean(x * x, axes) + epsilon)
    return x * inverse, inverse


def _trailing_axes(x: Tensor, first: int) -> Axes:
    return tuple(range(normalize_axis_index(first, x.ndim), x.ndim))


def _affine(x: Tensor, scale: Tensor, bias: Tensor = None) -> Tensor:
    """The scale and the bias broadcast to ``x``, and not the other way."""
    for parameter in (scale, bias) if bias is not None else (scale,):
        message = "the shape {} of a scale or a bias does not broadcast to {}"
        require(parameter.ndim <= x.ndim, message, parameter.shape, x.shape)
        for size, wanted in zip(parameter.shape[::-1], x.shape[::-1], strict=False):
            require((size == wanted) | (size == 1), message, parameter.shape, x.shape)
    return x * scale if bias is None else x * scale + bias


def _by_channel(parameter: Tensor, x: Tensor, name: str) -> Tensor:
    require_shape(parameter, x.shape[1:2] or (1,), name)
    return from_axis(parameter, 1, max(x.ndim, 2)).astype(x.dtype)


@defines("LayerNormalization", widens=False, outputs=(0, 1, 2), unless=_STASHES_FLOAT32)
def _layer(x: Tensor, scale: Tensor, bias: Tensor = None, *, axis: int, epsilon: float) -> tuple[Tensor, ...]:
    y, centre, inverse = _standardized(widened(x), _trailing_axes(x, axis), epsilon)
    return _affine(y, scale, bias).astype(x.dtype), centre.astype(np.float32), inverse.astype(np.float32)


@defines("RMSNormalization", widens=False, unless=_STASHES_FLOAT32)
@defines("SimplifiedLayerNormalization", widens=False, unless=_STASHES_FLOAT32)
def _rms(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return _affine(_over_rms(widened(x), _trailing_axes(x, axis), epsilon)[0], scale).astype(scale.dtype)


def _with_skip(x: Tensor, skip: Tensor, bias: Tensor, *parameters: Tensor) -> Tensor:
    require_rank(x, 2, 3)
    require_rank(skip, 2, x.ndim)
    require_shape(skip, skip.shape[:-2] + x.shape[-2:], "the skip")
    if skip.ndim == 3:
        require(
            (skip.shape[0] == x.shape[0]) | (skip.shape[0] == 1), "the skip {} does not fit {}", skip.shape, x.shape
        )
    for parameter in (bias, *parameters):
        if parameter is not None:
            require_shape(parameter, x.shape[-1:], "a scale or a bias")
    return x + skip if bias is None else x + skip + bias


@defines("SkipLayerNormalization", MICROSOFT, outputs=(0, 3))
def _skip_layer(
    x: Tensor, skip: Tensor, gamma: Tensor, beta: Tensor = None, bias: Tensor = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    joined = _with_skip(x, skip, bias, gamma, beta)
    return _affine(_standardized(joined, (x.ndim - 1,), epsilon)[0], gamma, beta), None, None, joined


@defines("SkipSimplifiedLayerNormalization", MICROSOFT, outputs=(0, 3))
def _skip_rms(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    joined = _with_skip(x, skip, bias, gamma)
    return _over_rms(joined, (x.ndim - 1,), epsilon)[0] * gamma, None, None, joined


@defines("InstanceNormalization")
def _instance(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    y = _standardized(x, spatial_axes(x), epsilon)[0]
    return y * _by_channel(scale, x, "the scale") + _by_channel(bias, x, "the bias")


@defines("GroupNormalization", compiles_unless=_STASHES_FLOAT32)
def _group(x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float, stash_type: int) -> Tensor:
    x = x.astype(np.float64) if stash_type == TensorProto.DOUBLE else x
    require_rank(x, 2)
    require(
        num_groups > 0 and x.shape[1] % num_groups == 0, f"{{}} channels do not make {num_groups} groups", x.shape[1]
    )
    groups = x.reshape(x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:])
    y = _standardized(groups, spatial_axes(groups), epsilon)[0]
    scale, bias = (
        _by_channel(parameter, x, name).reshape(groups.shape[1:3] + (1,) * (x.ndim - 2))
        for parameter, name in ((scale, "the scale"), (bias, "the bias"))
    )
    return (y * scale + bias).reshape(x.shape)


def trains_in_an_old_version(node: Node, dtypes: DTypes) -> str | None:
    has_statistics = node.op_type == "BatchNormalization" and node.version < 14 and any(node.proto.output[1:])
    return f"it is in training mode at version {node.version}" if has_statistics or not node.get("is_test", 1) else None


@defines(
    "BatchNormalization",
    since=7,  # no upgrade holds statistics for each position
    unless=trains_in_an_old_version,
    compiles_unless=any_of(one_of("training_mode", 0), one_of("spatial", 1)),
)
def _batch(x: Tensor, scale: Tensor, bias: Tensor, centre: Tensor, variance: Tensor, *, node: Node) -> Tensor:
    if node.get("training_mode"):
        return node.on_reference(x, scale, bias, centre, variance)

    def aligned(parameter: Tensor, name: str) -> Tensor:
        return _by_channel(parameter, x, name) if node.get("spatial", 1) else from_axis(parameter, 1, x.ndim)

    require_rank(x, 1)
    factor = aligned(scale, "the scale") / np.sqrt(aligned(variance, "the variance") + node["epsilon"])
    return (x - aligned(centre, "the mean")) * factor + aligned(bias, "the bias")


@defines("LpNormalization", unless=one_of("p", 1, 2))
def _lp(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    axes = (normalize_axis_index(axis, x.ndim),)
    norm = total(abs(x), axes) if p == 1 else np.sqrt(total(x * x, axes))
    return np.where(norm == 0, 0, x / norm)


@defines("MeanVarianceNormalization")
def _mean_variance(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    chosen = normalize_axis_tuple(tuple(axes or range(x.ndim)), x.ndim)
    deviation = x - mean(x, chosen)
    return deviation / (np.sqrt(mean(deviation * deviation, chosen)) + epsilon)
