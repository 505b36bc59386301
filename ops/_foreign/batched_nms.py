"""mmdeploy's TRTBatchedNMS."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ort_lite import Builder, TensorSpec, kernels, onnx_op, require
from ort_lite.kernels import Output, Tensor
from ort_lite.ops._foreign import suppression
from ort_lite.ops._foreign import suppression_nodes as nodes
from ort_lite.ops._shared import Shaped


@onnx_op("ort_lite.foreign::BatchedNMS")
@np.errstate(all="ignore")
def batched_nms(
    boxes: NDArray[np.float32],
    scores: NDArray[np.float32],
    *,
    keep_topk: int,
    topk: int = 0,
    iou_threshold: float = 0.0,
    score_threshold: float = 0.0,
    background_label_id: int = 0,
    clip_boxes: bool = True,
    num_classes: int = 0,
    is_normalized: bool = False,
    return_index: bool = False,
) -> tuple[NDArray[np.float32], NDArray[np.int32], NDArray[np.int32] | None]:
    """For each image, best first: the corners and score of each detection, its class, and which box it is."""
    _check(boxes, scores, keep_topk, iou_threshold, num_classes)
    images, count, classes = scores.shape
    corners = np.broadcast_to(boxes if boxes.ndim == 4 else boxes[:, :, None], (*scores.shape, 4))
    is_candidate = (scores > np.float32(score_threshold)) & (np.arange(classes) != background_label_id)
    survives = suppression.survivors_by_class(corners, scores, is_candidate, topk, iou_threshold)
    detections = np.zeros((images, keep_topk, 5), np.float32)
    labels, indices = np.full((2, images, keep_topk), -1, np.int32)
    for image, mask in enumerate(survives):
        anchor, label = np.argwhere(mask)[np.argsort(-scores[image][mask], kind="stable")[:keep_topk]].T
        rows, box = (image, slice(len(anchor))), corners[image, anchor, label]
        detections[rows] = np.column_stack([box.clip(0, 1) if clip_boxes else box, scores[image, anchor, label]])
        labels[rows], indices[rows] = label, label * count + anchor if suppression.is_by_class(boxes) else anchor
    return detections, labels, indices


def _check(boxes: Shaped, scores: Shaped, most: int, overlap: float, classes: int) -> None:
    require(most > 0, "keep_topk is {}, but must be above 0", most)
    require(overlap >= 0, "iou_threshold is {}, but must be 0 or more", overlap)
    require(scores.ndim == 3, "scores has the shape {}, but must be [B, A, K]", scores.shape)
    fits = (classes == 0) | (scores.shape[2] == classes)
    require(fits, "num_classes is {}, but scores has the shape {}", classes, scores.shape)
    suppression.check_boxes(boxes, scores)


@batched_nms.shape
def _shape(boxes: TensorSpec, scores: TensorSpec, *, keep_topk: int, iou_threshold: float, num_classes: int) -> Any:
    _check(boxes, scores, keep_topk, iou_threshold, num_classes)
    rows = scores.shape[0], keep_topk
    return (*rows, 5), rows, rows


@batched_nms.standard
def _standard(
    graph: Builder,
    boxes: Any,
    scores: Any,
    *,
    keep_topk: int,
    topk: int,
    iou_threshold: float,
    score_threshold: float,
    background_label_id: int,
    clip_boxes: bool,
    output_count: int,
) -> Any:
    call = graph.call
    nodes.check_opset(graph)
    boxes = nodes.with_class_axis(graph, boxes)
    table = nodes.candidates(graph, scores, call("Greater", scores, score_threshold), background_label_id)
    suppress = functools.partial(_survivor_nodes, graph, keep_topk, iou_threshold)
    table = nodes.suppressed_by_class(graph, boxes, table, suppression.limit_of(topk), suppress)
    score, position = nodes.best(graph, table, keep_topk)
    box, label = nodes.boxes_and_labels(graph, boxes, scores, position)
    box = call("Clip", box, 0.0, 1.0) if clip_boxes else box
    integers, is_found = [label], call("Greater", score, -np.inf)
    if output_count == 3:
        before = call("Mul", call("Mod", label, nodes.sizes(graph, boxes, 2)), nodes.sizes(graph, scores, 1))
        integers.append(call("Add", before, call("Div", position, nodes.sizes(graph, scores, 2))))
    detections = call("Concat", box, nodes.unsqueezed(graph, score, 2), axis=2)
    return [
        nodes.padded(graph, detections, is_found, keep_topk, 0, rank=3),
        *(call("Cast", nodes.padded(graph, x, is_found, keep_topk, -1), to=np.int32) for x in integers),
    ]


def _survivor_nodes(graph: Builder, most: int, threshold: float, boxes: Any, scores: Any) -> Any:
    """NonMaxSuppression would put a flipped box's corners in order, so such a box becomes an empty one."""
    first, second = nodes.halves(graph, boxes)
    boxes = graph.call("Concat", first, graph.call("Max", first, second), axis=2)
    return nodes.survivors(graph, boxes, scores, nodes.unsqueezed(graph, scores, 1), most, threshold)


@batched_nms.kernel
def _resize(
    boxes: Tensor,
    scores: Tensor,
    detections: Output,
    labels: Output,
    indices: Output,
    *,
    keep_topk: int,
    topk: int,
    iou_threshold: float,
    score_threshold: float,
    background_label_id: int,
    clip_boxes: bool,
    num_classes: int,
) -> None:
    _check(boxes, scores, keep_topk, iou_threshold, num_classes)
    images, rows = scores.shape[0], (scores.shape[0], keep_topk)
    found = kernels.scratch(images, np.int32)  # this plugin has no output for the counts
    results = suppression.Detections(
        found, detections.allocate((images, keep_topk, 5)), None, labels.allocate(rows), indices.allocate(rows)
    )
    how = suppression.Selection(
        background_label_id, np.float32(score_threshold), topk, clip_boxes, makes_upright=False, ties_by_class=False
    )
    suppression.detect_by_class(boxes, scores, how, suppression.overlaps_more, np.float32(iou_threshold), results)
