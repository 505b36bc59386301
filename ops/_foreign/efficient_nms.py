"""TensorRT's EfficientNMS_TRT."""

from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from ort_lite import TensorSpec, onnx_op

Real = TypeVar("Real", np.float32, np.float16)
MOST_CANDIDATES = 4096


@onnx_op("ort_lite.foreign::EfficientNMS")
def efficient_nms(
    boxes: NDArray[Real],
    scores: NDArray[Real],
    anchors: NDArray[Real] | None = None,
    *,
    score_threshold: float,
    iou_threshold: float,
    max_output_boxes: int,
    background_class: int = -1,
    score_activation: bool = False,
    box_coding: Literal[0, 1] = 0,
    class_agnostic: bool = False,
    plugin_version: str = "1",
) -> tuple[NDArray[np.int32], NDArray[Real], NDArray[Real], NDArray[np.int32]]:
    """For each image: the number of detections, and their corners, scores and classes, best first."""
    images, count, classes = scores.shape[:3]
    table = scores.reshape(images, count, classes).astype(np.float32)
    corners = _corners(boxes, anchors, box_coding)
    corners = np.broadcast_to(corners, (images, count, classes, 4))
    lowest = np.float32(score_threshold)
    if score_activation:
        with np.errstate(divide="ignore", invalid="ignore"):
            lowest = np.float32(np.log(np.float64(lowest) / (1 - np.float64(lowest))))
    found = np.zeros((images, 1), np.int32)
    best_boxes = np.zeros((images, max_output_boxes, 4), boxes.dtype)
    best_scores = np.zeros((images, max_output_boxes), boxes.dtype)
    best_classes = np.zeros((images, max_output_boxes), np.int32)
    for image in range(images):
        anchor, label = np.nonzero((table[image] >= lowest) & (np.arange(classes) != background_class))
        order = np.argsort(-table[image, anchor, label], kind="stable")[:MOST_CANDIDATES]
        box, score, label = corners[image, anchor, label][order], table[image, anchor, label][order], label[order]
        left, kept = np.arange(len(order)), list[int]()
        while len(left) and len(kept) < max_output_boxes:
            best, left = left[0], left[1:]
            kept.append(best)
            competes = class_agnostic | (label[left] == label[best])
            left = left[~(competes & (_overlap(box[best], box[left]) >= np.float32(iou_threshold)))]
        found[image] = len(kept)
        best_boxes[image, : len(kept)], best_classes[image, : len(kept)] = box[kept], label[kept]
        best_scores[image, : len(kept)] = 1 / (1 + np.exp(-score[kept])) if score_activation else score[kept]
    return found, best_boxes, best_scores, best_classes


def _rising(boxes: Any) -> Any:
    return np.concatenate([np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])], -1)


def _corners(boxes: Any, anchors: Any, is_centred: int) -> Any:
    boxes = (boxes if boxes.ndim == 4 else boxes[:, :, None]).astype(np.float32)
    anchors = None if anchors is None else anchors[:, :, None].astype(np.float32)
    if not is_centred:
        return boxes if anchors is None else _rising(boxes) + _rising(anchors)
    centre, size = boxes[..., :2], boxes[..., 2:]
    if anchors is not None:
        centre, size = centre * anchors[..., 2:] + anchors[..., :2], anchors[..., 2:] * np.exp(size)
    return np.concatenate([centre - size / 2, centre + size / 2], -1)


def _overlap(one: Any, others: Any) -> Any:
    one, others = _rising(one), _rising(others)
    shared = np.maximum(np.minimum(one[2:], others[:, 2:]) - np.maximum(one[:2], others[:, :2]), 0).prod(-1)
    union = (one[2:] - one[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(-1) - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)


@efficient_nms.shape
def _(boxes: TensorSpec, scores: TensorSpec, anchors: TensorSpec | None, *, max_output_boxes: int) -> Any:
    rows = scores.shape[0], max_output_boxes
    return (rows[0], 1), (*rows, 4), rows, rows
