"""ROIPooling."""

import itertools
import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ort_lite import Builder, TensorSpec, onnx_op, require
from ort_lite.kernels import Output, Tensor
from ort_lite.ops._roi_pooling.bins import Rois, Sizes, bin_range, read_box, survey_boxes
from ort_lite.ops._roi_pooling.channels_first import pool_channels_first
from ort_lite.ops._roi_pooling.channels_last import pool_channels_last
from ort_lite.ops._shared import Float, Shaped, cast_node


@onnx_op("ai.ortlite::ROIPooling")
def roi_pooling(
    features: NDArray[Float],
    rois: NDArray[Float],
    *,
    pooled_h: int,
    pooled_w: int,
    scale: float = 1.0,
    box_order: Literal["yxyx", "xyxy"] = "yxyx",
    layout: Literal["NHWC", "NCHW"] = "NHWC",
) -> NDArray[Float]:
    """The maximum of each of ``pooled_h`` by ``pooled_w`` bins in each box ``[batch, corner, corner]``."""
    _check(features, rois, pooled_h, pooled_w, scale)
    maps = features if layout == "NHWC" else features.transpose(0, 2, 3, 1)
    maps = np.where(maps > -np.inf, maps, np.finfo(maps.dtype).min)
    pooled = np.zeros((len(rois), pooled_h, pooled_w, maps.shape[3]), maps.dtype)
    table = Rois(rois.ravel(), scale, box_order == "xyxy", len(maps))
    with np.errstate(all="ignore"):
        boxes = [read_box(table, index) for index in range(len(rois))]
    if pooled.size:
        channels = np.arange(maps.shape[3])
        for box, bins in zip(boxes, pooled, strict=True):
            rows = [slice(*bin_range(i, pooled_h, box.top, box.bottom, maps.shape[1])) for i in range(pooled_h)]
            columns = [slice(*bin_range(j, pooled_w, box.left, box.right, maps.shape[2])) for j in range(pooled_w)]
            for i, j in itertools.product(range(pooled_h), range(pooled_w)):
                cells = maps[box.image, rows[i], columns[j]].reshape(-1, len(channels))[::-1]
                if len(cells):  # reversed, since between 0 and -0 the last wins, as in MaxRoiPool
                    bins[i, j] = cells[cells.argmax(0), channels]
    return pooled if layout == "NHWC" else pooled.transpose(0, 3, 1, 2)


def _check(features: Shaped, rois: Shaped, pooled_h: int, pooled_w: int, scale: float) -> None:
    require(pooled_h >= 1, "pooled_h is {}, but must be 1 or more", pooled_h)
    require(pooled_w >= 1, "pooled_w is {}, but must be 1 or more", pooled_w)
    require(0 < scale < math.inf, "scale is {}, but must be finite and above 0", scale)
    require(features.ndim == 4, "features has the shape {}, but must have rank 4", features.shape)
    require(rois.ndim == 2 and rois.shape[1] == 5, "rois has the shape {}, but must be [R, 5]", rois.shape)


@roi_pooling.shape
def _shape(features: TensorSpec, rois: TensorSpec, *, pooled_h: int, pooled_w: int, scale: float, layout: str) -> Any:
    _check(features, rois, pooled_h, pooled_w, scale)
    if rois.value is not None and isinstance(features.shape[0], int):
        with np.errstate(all="ignore"):
            for index in range(len(rois.value)):
                read_box(Rois(rois.value.ravel(), scale, False, features.shape[0]), index)
    if layout == "NHWC":
        return rois.shape[0], pooled_h, pooled_w, features.shape[3]
    return rois.shape[0], features.shape[1], pooled_h, pooled_w


@roi_pooling.standard
def _standard(
    graph: Builder,
    features: Any,
    rois: Any,
    *,
    pooled_h: int,
    pooled_w: int,
    scale: float,
    box_order: str,
    layout: str,
) -> Any:
    """MaxRoiPool checks no corner."""
    rois = cast_node(graph, rois, np.float32)  # in which the corners are computed
    if box_order == "yxyx":
        rois = graph.call("Gather", rois, np.array([0, 2, 1, 4, 3]), axis=1)
    if layout == "NHWC":
        features = graph.call("Transpose", features, perm=[0, 3, 1, 2])
    pooled = _max_roi_pool(graph, features, rois, pooled_shape=[pooled_h, pooled_w], spatial_scale=scale)
    return graph.call("Transpose", pooled, perm=[0, 2, 3, 1]) if layout == "NHWC" else pooled


def _max_roi_pool(graph: Builder, maps: Any, rois: Any, **attributes: Any) -> Any:
    """MaxRoiPool for every floating type. The runtime has it for float32 alone.

    ``maps`` has its channels first, and ``rois`` is float32. A NaN or -inf counts as the least finite number.
    """
    dtype = graph.spec(maps).dtype
    if dtype == np.float16:
        maps = graph.call("Cast", maps, to=np.float32)
    least = np.array(np.finfo(dtype).min, np.promote_types(dtype, np.float32))
    # The runtime's Where keeps a -0 only in its last input, and its optimizer would swap them after a Not.
    is_least = graph.call("Xor", graph.call("Greater", maps, least), np.array(True))
    maps = graph.call("Where", is_least, least, maps)
    if dtype == np.float64:
        return _pool_ranks(graph, maps, rois, attributes)
    pooled = graph.call("MaxRoiPool", maps, rois, **attributes)
    return pooled if dtype == np.float32 else graph.call("Cast", pooled, to=dtype)


def _pool_ranks(graph: Builder, maps: Any, rois: Any, attributes: dict[str, Any]) -> Any:
    """Pools each cell's rank in its plane, which float32 holds, and looks the winners up. An empty bin gives rank 0."""
    shape, planes = graph.call("Shape", maps), graph.call("Flatten", maps, axis=2)
    cells = graph.call("Slice", graph.call("Shape", planes), [1], [2])
    ascending, order = graph.call("TopK", planes, cells, largest=0, outputs=2)
    _, ranks = graph.call("TopK", order, cells, largest=0, outputs=2)
    ranks = graph.call("Reshape", graph.call("Cast", graph.call("Add", ranks, 1), to=np.float32), shape)
    winners = graph.call("Cast", graph.call("MaxRoiPool", ranks, rois, **attributes), to=np.int64)

    table = graph.call("Reshape", graph.call("Pad", ascending, [0, 1, 0, 0]), [-1])
    row_length = graph.call("Add", graph.call("Gather", cells, np.array(0)), 1)
    starts = graph.call("Range", 0, graph.call("Size", table), row_length)
    starts = graph.call("Reshape", starts, graph.call("Concat", graph.call("Slice", shape, [0], [2]), [1, 1], axis=0))
    images = graph.call("Cast", graph.call("Gather", rois, np.array(0), axis=1), to=np.int64)
    return graph.call("Gather", table, graph.call("Add", graph.call("Gather", starts, images), winners))


@roi_pooling.kernel
def _resize(
    features: Tensor,
    rois: Tensor,
    out: Output,
    *,
    pooled_h: int,
    pooled_w: int,
    scale: float,
    box_order: str,
    layout: str,
) -> None:
    _check(features, rois, pooled_h, pooled_w, scale)
    shape, count, channels_last = features.shape, rois.shape[0], layout == "NHWC"
    height, width, channels = (shape[1], shape[2], shape[3]) if channels_last else (shape[2], shape[3], shape[1])
    table = Rois(rois, scale, box_order == "xyxy", shape[0])
    sizes = Sizes(height, width, channels, pooled_h, pooled_w)
    survey = survey_boxes(table, count, sizes)
    y = out.allocate((count, pooled_h, pooled_w, channels) if channels_last else (count, channels, pooled_h, pooled_w))
    if y.size == 0:
        return
    if channels_last and channels > 1:
        pool_channels_last(features, y, table, sizes, survey)
    else:
        pool_channels_first(features, y, table, sizes, survey)
