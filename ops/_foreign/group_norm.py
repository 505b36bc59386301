"""ONNX Runtime's GroupNorm and SkipGroupNorm, which it has only for GPUs."""

from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from ort_lite import Builder, onnx_op, require
from ort_lite.ops._shared import Real, cast_node, check_per_channel

Scale = TypeVar("Scale", np.float32, np.float16)  # a float16 model usually keeps gamma and beta in float32
_TO_LAST, _TO_SECOND = (0, 2, 3, 1), (0, 3, 1, 2)  # where the channels go


@onnx_op("ort_lite.foreign::GroupNorm", compiled=True)
def group_norm(
    x: NDArray[Real],
    gamma: NDArray[Scale],
    beta: NDArray[Scale],
    *,
    groups: int,
    activation: Literal[0, 1],
    epsilon: float = 1e-5,
    channels_last: bool = True,
) -> NDArray[Real]:
    """Each group of channels of each image gets mean 0 and variance 1. Activation 1 is SiLU."""
    require(x.ndim == 4, "x has the shape {}, but must have rank 4", x.shape)
    y = _normalized(x if channels_last else x.transpose(_TO_LAST), gamma, beta, groups, epsilon)
    y = y / (1 + np.exp(-y)) if activation else y
    return y if channels_last else y.transpose(_TO_SECOND)


def _normalized(x: Any, gamma: Any, beta: Any, groups: int, epsilon: float) -> Any:
    images, _, _, channels = x.shape
    require(epsilon >= 0, "epsilon is {}, but must be 0 or more", epsilon)
    require(groups > 0 and channels % groups == 0, "groups is {}, but must divide {} channels", groups, channels)
    check_per_channel("gamma", gamma, channels)
    check_per_channel("beta", beta, channels)

    def mean_of_group(values: Any) -> Any:
        means = values.mean(2).mean(1).reshape(images, groups, channels // groups).mean(2)
        return np.repeat(means, channels // groups, axis=1)[:, None, None]

    centred = x - mean_of_group(x)
    return centred * (gamma / np.sqrt(mean_of_group(centred * centred) + epsilon)) + beta


@group_norm.standard
def _standard(
    graph: Builder, x: Any, gamma: Any, beta: Any, *, groups: int, activation: int, epsilon: float, channels_last: bool
) -> Any:
    call, dtype = graph.call, graph.spec(x).dtype
    x, gamma, beta = (cast_node(graph, value, np.float32) for value in (x, gamma, beta))
    x = call("Transpose", x, perm=_TO_SECOND) if channels_last else x
    neutral = np.ones(groups, np.float32), np.zeros(groups, np.float32)
    # A -1 for the size of a group would fail on a batch of no images.
    size = call("Div", call("ReduceProd", call("Slice", call("Shape", x), [1], [4])), groups)
    by_group = call("Reshape", x, call("Concat", np.array([-1, groups]), size, axis=0))
    y = call("InstanceNormalization", by_group, *neutral, epsilon=epsilon)
    y = call("Mul", call("Reshape", y, call("Shape", x)), call("Reshape", gamma, [-1, 1, 1]))
    y = call("Add", y, call("Reshape", beta, [-1, 1, 1]))
    y = call("Mul", y, call("Sigmoid", y)) if activation else y
    return cast_node(graph, call("Transpose", y, perm=_TO_LAST) if channels_last else y, dtype)


@onnx_op("ort_lite.foreign::SkipGroupNorm", compiled=True)
def skip_group_norm(
    x: NDArray[Real],
    gamma: NDArray[Scale],
    beta: NDArray[Scale],
    skip: NDArray[Real],
    bias: NDArray[Real] | None = None,
    *,
    groups: int,
    activation: Literal[0, 1],
    epsilon: float = 1e-5,
    channels_last: Literal[1] = 1,
) -> tuple[NDArray[Real], NDArray[Real] | None]:
    """GroupNorm of ``x + skip + bias``, and that sum. Upstream defines ``skip`` only with the channels last."""
    require(x.ndim == 4, "x has the shape {}, but must have rank 4", x.shape)
    message = "skip has the shape {}, but must be [N, H, W, C], [N, 1, 1, C] or [N, C] for x of shape {}"
    require(skip.ndim in (2, 4), message, skip.shape, x.shape)
    maps = skip if skip.ndim == 4 else skip[:, None, None]
    images, height, width, channels = maps.shape
    fits = ((height == x.shape[1]) & (width == x.shape[2])) | ((height == 1) & (width == 1))
    require(fits & (images == x.shape[0]) & (channels == x.shape[3]), message, skip.shape, x.shape)
    total: Any = x + np.broadcast_to(maps, x.shape)
    if bias is not None:
        check_per_channel("bias", bias, channels)
        total = total + bias
    return group_norm(total, gamma, beta, groups=groups, activation=activation, epsilon=epsilon), total


@skip_group_norm.standard
def _skip_standard(
    graph: Builder, x: Any, gamma: Any, beta: Any, skip: Any, bias: Any, *, output_count: int, **attributes: Any
) -> Any:
    call, dtype = graph.call, graph.spec(x).dtype
    total = cast_node(graph, x, np.float32)
    for term in filter(None, (_with_rank_4(graph, skip), bias)):
        total = call("Add", total, cast_node(graph, term, np.float32))
    results = _standard(graph, total, gamma, beta, **attributes), total
    return [cast_node(graph, result, dtype) for result in results[:output_count]]


def _with_rank_4(graph: Builder, skip: Any) -> Any:
    """``[N, C]`` becomes ``[N, 1, 1, C]``. The rank is often not known in a model of the runtime's own operators."""
    call, dims = graph.call, graph.spec(skip).dims
    if dims is not None and len(dims) == 4:
        return skip
    after_batch = call("Concat", np.ones(2, np.int64), call("Slice", call("Shape", skip), [1], [4]), axis=0)
    return call("Reshape", skip, call("Concat", np.zeros(1, np.int64), call("Slice", after_batch, [-3], [5]), axis=0))
