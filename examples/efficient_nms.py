"""TensorRT's EfficientNMS_TRT, which ends many YOLO exports, for ONNX Runtime.

It began as the skeleton from `ort-lite inspect detector.onnx --stubs efficient_nms.py`, and follows the
plugin's README in its standard mode, with final boxes and no anchors. Use it as:

    ort-lite run detector.onnx --ops efficient_nms.py --input images.npy
"""

from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from ort_lite import TensorSpec, onnx_op, require

Float = TypeVar("Float", np.float32, np.float16)
_MOST_CANDIDATES = 4096


@onnx_op("TRT::EfficientNMS_TRT")
def efficient_nms(
    boxes: NDArray[Float],
    scores: NDArray[Float],
    *,
    score_threshold: float,
    iou_threshold: float,
    max_output_boxes: int,
    background_class: int | None = None,
    score_activation: bool = False,
    class_agnostic: bool = False,
    box_coding: Literal[0, 1] = 0,
    plugin_version: str = "1",
) -> tuple[NDArray[np.int32], NDArray[Float], NDArray[Float], NDArray[np.int32]]:
    """For each image: how many detections, and their corners, scores and classes, best first and padded with 0."""
    images, count, class_count = scores.shape
    corners = np.broadcast_to(boxes.reshape(images, count, *(boxes.shape[2:-1] or [1]), 4), (*scores.shape, 4)).astype(
        np.float32
    )
    if box_coding == 1:
        corners = np.concatenate([corners[..., :2] - corners[..., 2:] / 2, corners[..., :2] + corners[..., 2:] / 2], -1)
    confidence = (1 + np.tanh(scores.astype(np.float32) / 2)) / 2 if score_activation else scores
    found = np.zeros((images, 1), np.int32)
    best_boxes = np.zeros((images, max_output_boxes, 4), boxes.dtype)
    best_scores, best_classes = (np.zeros((images, max_output_boxes), dtype) for dtype in (scores.dtype, np.int32))
    for image in range(images):
        rows, classes = np.nonzero(
            (confidence[image] >= score_threshold) & (np.arange(class_count) != background_class)
        )
        order = np.argsort(-scores[image, rows, classes], kind="stable")[:_MOST_CANDIDATES]
        rows, classes = rows[order], classes[order]
        kept = _suppress(corners[image, rows, classes], classes * (not class_agnostic), iou_threshold, max_output_boxes)
        found[image] = len(kept)
        best_boxes[image, : len(kept)] = corners[image, rows[kept], classes[kept]]
        best_scores[image, : len(kept)] = confidence[image, rows[kept], classes[kept]]
        best_classes[image, : len(kept)] = classes[kept]
    return found, best_boxes, best_scores, best_classes


def _suppress(corners: NDArray[Any], groups: NDArray[Any], iou_threshold: float, most: int) -> list[int]:
    """The candidates come best first. Each one kept removes those of its group that overlap it too much."""
    low, high = np.minimum(corners[:, :2], corners[:, 2:]), np.maximum(corners[:, :2], corners[:, 2:])
    areas, alive, kept = (high - low).prod(1), np.ones(len(corners), bool), list[int]()
    while alive.any() and len(kept) < most:
        kept.append(best := int(alive.argmax()))
        shared = (np.minimum(high, high[best]) - np.maximum(low, low[best])).clip(0).prod(1)
        alive &= (groups != groups[best]) | (shared <= iou_threshold * (areas + areas[best] - shared))
        alive[best] = False
    return kept


@efficient_nms.shape
def _shapes(boxes: TensorSpec, scores: TensorSpec, *, max_output_boxes: int) -> Any:
    require(scores.ndim == 3, "scores has the shape {}, but must be [images, boxes, classes]", scores.shape)
    images = scores.shape[0]
    return (images, 1), (images, max_output_boxes, 4), (images, max_output_boxes), (images, max_output_boxes)
