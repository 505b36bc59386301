"""MMCVRoiAlign and MMCVRoIAlignRotated. An upright box is a rotated one with no angle, so they share all else."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ort_lite import Builder, TensorSpec, onnx_op
from ort_lite.kernels import Output, Tensor
from ort_lite.ops._foreign.roi_boxes import LOWEST, Pooling, check, on_map, position, read_box
from ort_lite.ops._foreign.roi_kernel import align
from ort_lite.ops._foreign.sampling import Array, linear

Float = TypeVar("Float", np.float32, np.float16)


@onnx_op("ort_lite.foreign::MMCVRoiAlign")
def roi_align(
    x: NDArray[Float],
    rois: NDArray[Float],
    *,
    output_height: int,
    output_width: int,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    mode: str = "avg",
    aligned: int = 1,
) -> NDArray[Float]:
    """Each box is (image, x1, y1, x2, y2). Any ``mode`` but "max" averages."""
    return _pooled(
        x, rois, Pooling(output_height, output_width, spatial_scale, sampling_ratio, aligned, mode == "max", 0)
    )


@onnx_op("ort_lite.foreign::MMCVRoIAlignRotated")
def roi_align_rotated(
    x: NDArray[Float],
    rois: NDArray[Float],
    *,
    output_height: int,
    output_width: int,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: int = 1,
    clockwise: int = 0,
) -> NDArray[Float]:
    """Each box is (image, centre x, centre y, width, height, radians)."""
    turn = -1 if clockwise else 1
    return _pooled(x, rois, Pooling(output_height, output_width, spatial_scale, sampling_ratio, aligned, False, turn))


def _pooled(features: Array, rois: Array, how: Pooling) -> Array:
    """Each bin is the mean, or the maximum, of a grid of samples."""
    check(features, rois, how)
    images, channels, height, width = features.shape
    maps = np.pad(features.transpose(0, 2, 3, 1).astype(np.float32), [(0, 0), (0, 1), (0, 1), (0, 0)], "edge")
    pooled = np.empty((len(rois), how.rows, how.columns, channels), features.dtype)
    for index in range(len(rois)):
        box = read_box(rois.ravel(), index, images, how)
        counts = how.rows, how.columns, box.down.samples, box.across.samples
        row, column, down, across = np.ix_(*(np.arange(count, dtype=np.float32) for count in counts))
        y, x = on_map(box, position(box.down, row, down), position(box.across, column, across))
        is_near = (y >= -1) & (y <= height) & (x >= -1) & (x <= width)
        samples = np.where(is_near[..., None], linear(maps, box.image, y.clip(0, height - 1), x.clip(0, width - 1)), 0)
        if how.takes_maximum:
            pooled[index] = np.fmax.reduce(samples, (2, 3), initial=LOWEST)
        else:
            pooled[index] = samples.sum((2, 3), np.float64) / max(box.down.samples * box.across.samples, 1)
    return pooled.transpose(0, 3, 1, 2)


def _shape(x: TensorSpec, rois: TensorSpec, rows: int, columns: int, turn: int) -> Any:
    check(x, rois, Pooling(rows, columns, 1.0, 0, 1, False, turn))
    return rois.shape[0], x.shape[1], rows, columns


@roi_align.shape
def _upright_shape(x: TensorSpec, rois: TensorSpec, *, output_height: int, output_width: int) -> Any:
    return _shape(x, rois, output_height, output_width, turn=0)


@roi_align_rotated.shape
def _rotated_shape(x: TensorSpec, rois: TensorSpec, *, output_height: int, output_width: int) -> Any:
    return _shape(x, rois, output_height, output_width, turn=1)


@roi_align.standard
def _standard(graph: Builder, x: Any, rois: Any, *, mode: str, aligned: int, **attributes: Any) -> Any:
    """RoiAlign does not check that a box is finite, and may fail on one that is inside out."""
    if mode == "max":
        raise NotImplementedError("RoiAlign takes the maximum of weighted corners, and not that of samples")
    if graph.opset >= 16:
        attributes["coordinate_transformation_mode"] = "half_pixel" if aligned else "output_half_pixel"
    elif aligned:
        raise NotImplementedError("RoiAlign needs opset 16 for aligned boxes")
    attributes["sampling_ratio"] = max(attributes["sampling_ratio"], 0)
    images = graph.call("Cast", graph.call("Gather", rois, np.array(0), axis=1), to=np.int64)
    return graph.call("RoiAlign", x, graph.call("Gather", rois, np.arange(1, 5), axis=1), images, **attributes)


@roi_align.kernel
def _upright_kernel(
    x: Tensor,
    rois: Tensor,
    out: Output,
    *,
    output_height: int,
    output_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    mode: str,
    aligned: int,
) -> None:
    align(x, rois, out, Pooling(output_height, output_width, spatial_scale, sampling_ratio, aligned, mode == "max", 0))


@roi_align_rotated.kernel
def _rotated_kernel(
    x: Tensor,
    rois: Tensor,
    out: Output,
    *,
    output_height: int,
    output_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: int,
    clockwise: int,
) -> None:
    turn = -1 if clockwise else 1
    align(x, rois, out, Pooling(output_height, output_width, spatial_scale, sampling_ratio, aligned, False, turn))
