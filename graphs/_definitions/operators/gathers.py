"""Operators on indices. In the Gather family a negative one counts from the end, and one out of range is an error."""

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ort_lite.graphs._definitions.arrays import along, arange, is_tracing, require, require_rank, require_shape
from ort_lite.graphs._definitions.limits import MOST_FOLDED
from ort_lite.graphs._definitions.node import Node
from ort_lite.graphs._definitions.table import Tensor, defines


@defines("Gather", widens=False)
def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return np.take(x, indices, normalize_axis_index(axis, x.ndim))


@defines("GatherElements", widens=False)
def _gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    """Along the other axes the indices may be shorter than the data, and do not broadcast."""
    axis = normalize_axis_index(axis, x.ndim)
    require_rank(indices, x.ndim, x.ndim)
    for other, size in enumerate(indices.shape):
        if other != axis:
            require(size <= x.shape[other], "indices of shape {} do not fit data of shape {}", indices.shape, x.shape)
            x = x[along(other, slice(size))]
    return np.take_along_axis(x, indices, axis)


@defines("GatherND", widens=False)
def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if not 0 <= batch_dims < min(x.ndim, indices.ndim):
        raise ValueError(f"batch_dims is {batch_dims}, but the inputs have the ranks {x.ndim} and {indices.ndim}")
    depth = int(indices.shape[-1])
    if not 1 <= depth <= x.ndim - batch_dims:
        raise ValueError(f"each index has {depth} parts, but must have from 1 to {x.ndim - batch_dims}")
    require_shape(indices, x.shape[:batch_dims] + indices.shape[batch_dims:], "the tensor of indices")
    if is_tracing() and any(isinstance(size, int) and size > MOST_FOLDED for size in x.shape[:batch_dims]):
        raise ValueError(f"in a region, a batch axis of GatherND may have at most {MOST_FOLDED} elements")
    batches = [
        arange(size).reshape(size, *[1] * (indices.ndim - 2 - axis)) for axis, size in enumerate(x.shape[:batch_dims])
    ]
    return x[(*batches, *(indices[..., part] for part in range(depth)))]


@defines("OneHot", compiles=False)
def _one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, node: Node) -> list[Tensor]:
    """onnx's own does not convert the indices and the depth to int64 first."""
    return node.on_reference(indices.astype(np.int64), depth.astype(np.int64).reshape(()), values)


@defines("Unique", compiles=False)
def _unique(x: Tensor, *, node: Node) -> list[Tensor]:
    """numpy takes no axis for an array of objects."""
    return node.on_reference(x.astype(str) if x.dtype == object else x)
