"""TensorRT's BatchedNMS_TRT and BatchedNMSDynamic_TRT.

mmdeploy's TRTBatchedNMS descends from them. These measure the overlap in another way, and order ties by class.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ort_lite import Builder, TensorSpec, kernels, onnx_op, require
from ort_lite.kernels import Output, Tensor
from ort_lite.ops._foreign import suppression
from ort_lite.ops._foreign import suppression_nodes as nodes
from ort_lite.ops._foreign.suppression import Box
from ort_lite.ops._shared import Real, Shaped, cast_node, where

_STORED_AS = {
    "share_location": "shareLocation",
    "background_label_id": "backgroundLabelId",
    "num_classes": "numClasses",
    "topk": "topK",
    "keep_topk": "keepTopK",
    "score_threshold": "scoreThreshold",
    "iou_threshold": "iouThreshold",
    "is_normalized": "isNormalized",
    "clip_boxes": "clipBoxes",
    "score_bits": "scoreBits",
    "caffe_semantics": "caffeSemantics",
}


class _Margins(NamedTuple):
    """What is added to a side: 1 where corners are pixels that belong to the box, and otherwise 0."""

    of_box: np.float32
    of_intersection: np.float32


def _margins(is_normalized: bool, caffe_semantics: bool) -> _Margins:
    return _Margins(np.float32(0 if is_normalized else 1), np.float32(0 if is_normalized or not caffe_semantics else 1))


@kernels.inline
def _overlap(one: Any, other: Any, margins: _Margins) -> Any:
    """Of upright boxes, as four arrays or vectors each. As in the plugin, boxes that are apart meet in one point."""
    width, height = (np.minimum(one[2 + axis], other[2 + axis]) - np.maximum(one[axis], other[axis]) for axis in (0, 1))
    is_apart = (width < 0) | (height < 0)
    width, height = (where(is_apart, 0, side) + margins.of_intersection for side in (width, height))
    areas = [(box[2] - box[0] + margins.of_box) * (box[3] - box[1] + margins.of_box) for box in (one, other)]
    shared = width * height
    return shared / (areas[0] + areas[1] - shared)


def _define(op_type: str, count_shape: tuple[int, ...]) -> Any:
    """The two plugins differ only in the shape of an image's count."""

    @onnx_op(f"ort_lite.foreign::{op_type}", attribute_names=_STORED_AS)
    @np.errstate(all="ignore")
    def detections(
        boxes: NDArray[Real],
        scores: NDArray[Real],
        *,
        share_location: bool,
        background_label_id: int,
        num_classes: int,
        topk: int,
        keep_topk: int,
        score_threshold: float,
        iou_threshold: float,
        is_normalized: bool = True,
        clip_boxes: bool = True,
        caffe_semantics: bool = True,
        score_bits: int = 16,
        plugin_version: str = "1",
        plugin_namespace: str = "",
    ) -> tuple[NDArray[np.int32], NDArray[Real], NDArray[Real], NDArray[Real]]:
        """For each image: the number of detections, and their corners, scores and classes, best first."""
        _check(boxes, scores, share_location, num_classes, keep_topk, iou_threshold)
        table: Any = scores.reshape(scores.shape[:3]).astype(np.float32)
        corners, margins = np.broadcast_to(boxes, (*table.shape, 4)), _margins(is_normalized, caffe_semantics)
        upright = np.broadcast_to(suppression.rising(boxes.astype(np.float32)), corners.shape)
        is_candidate = (table > np.float32(score_threshold)) & (np.arange(num_classes) != background_label_id)
        survives = suppression.survivors_by_class(
            upright, table, is_candidate, topk, iou_threshold, lambda box, others: _overlap(box, others.T, margins)
        )
        rows: tuple[int, int] = len(table), keep_topk
        found, best_boxes = np.zeros(len(table), np.int32), np.zeros((*rows, 4), boxes.dtype)
        best_scores, best_classes = np.zeros(rows, boxes.dtype), np.full(rows, -1, boxes.dtype)
        for image, mask in enumerate(survives):
            label, anchor = np.argwhere(mask.T)[np.argsort(-table[image].T[mask.T], kind="stable")[:keep_topk]].T
            used, box = (image, slice(len(label))), corners[image, anchor, label]
            found[image], best_boxes[used] = len(label), box.clip(0, 1) if clip_boxes else box
            best_scores[used], best_classes[used] = table[image, anchor, label], label
        return found.reshape(len(table), *count_shape), best_boxes, best_scores, best_classes

    @detections.shape
    def shape(
        boxes: TensorSpec,
        scores: TensorSpec,
        *,
        share_location: bool,
        num_classes: int,
        keep_topk: int,
        iou_threshold: float,
    ) -> Any:
        _check(boxes, scores, share_location, num_classes, keep_topk, iou_threshold)
        rows = scores.shape[0], keep_topk
        return (rows[0], *count_shape), (*rows, 4), rows, rows

    @detections.standard
    def standard(graph: Builder, boxes: Any, scores: Any, **attributes: Any) -> Any:
        found, *others = _standard(graph, boxes, scores, **attributes)
        return graph.call("Reshape", found, [0, *count_shape]), *others

    @detections.kernel
    def resize(
        boxes: Tensor,
        scores: Tensor,
        found: Output,
        best_boxes: Output,
        best_scores: Output,
        best_classes: Output,
        *,
        share_location: bool,
        background_label_id: int,
        num_classes: int,
        topk: int,
        keep_topk: int,
        score_threshold: float,
        iou_threshold: float,
        is_normalized: bool,
        clip_boxes: bool,
        caffe_semantics: bool,
    ) -> None:
        _check(boxes, scores, share_location, num_classes, keep_topk, iou_threshold)
        images, rows = scores.shape[0], (scores.shape[0], keep_topk)
        results = suppression.Detections(
            found.allocate((images, *count_shape)),
            best_boxes.allocate((images, keep_topk, 4)),
            best_scores.allocate(rows),
            best_classes.allocate(rows),
            None,
        )
        how = suppression.Selection(
            background_label_id, np.float32(score_threshold), topk, clip_boxes, makes_upright=True, ties_by_class=True
        )
        limit = np.float32(iou_threshold), _margins(is_normalized, caffe_semantics)
        suppression.detect_by_class(boxes, scores, how, _removes, limit, results)

    return detections


def _check(boxes: Shaped, scores: Shaped, is_shared: bool, classes: int, most: int, overlap: float) -> None:
    require(most > 0, "keepTopK is {}, but must be above 0", most)
    require(overlap >= 0, "iouThreshold is {}, but must be 0 or more", overlap)
    suppression.check_scores(scores)
    require(scores.shape[2] == classes, "numClasses is {}, but scores has the shape {}", classes, scores.shape)
    per_anchor = 1 if is_shared else classes
    fits = boxes.ndim == 4 and boxes.shape[2] == per_anchor
    require(fits, "boxes has the shape {}, but shareLocation and numClasses say [B, A, {}, 4]", boxes.shape, per_anchor)
    suppression.check_boxes(boxes, scores)


def _standard(
    graph: Builder,
    boxes: Any,
    scores: Any,
    *,
    background_label_id: int,
    topk: int,
    keep_topk: int,
    score_threshold: float,
    iou_threshold: float,
    is_normalized: bool,
    clip_boxes: bool,
    caffe_semantics: bool,
    **_: Any,
) -> list[Any]:
    call, dtype = graph.call, graph.spec(boxes).dtype
    nodes.check_opset(graph)
    boxes, scores = (cast_node(graph, x, np.float32) for x in (boxes, call("Reshape", scores, [0, 0, 0])))
    table = nodes.candidates(graph, scores, call("Greater", scores, score_threshold), background_label_id)
    suppress = functools.partial(
        _survivor_nodes, graph, keep_topk, iou_threshold, _margins(is_normalized, caffe_semantics)
    )
    row = nodes.suppressed_by_class(graph, boxes, table, suppression.limit_of(topk), suppress)
    by_class = call("Transpose", call("Reshape", row, call("Shape", table)), perm=[0, 2, 1])
    score, place = nodes.best(graph, call("Flatten", by_class), keep_topk)
    anchors, classes = nodes.sizes(graph, table, 1), nodes.sizes(graph, table, 2)
    anchors = call("Where", call("Equal", anchors, 0), 1, anchors)  # Div refuses a 0 even if it has nothing to divide
    position = call("Add", call("Mul", call("Mod", place, anchors), classes), call("Div", place, anchors))
    box, label = nodes.boxes_and_labels(graph, boxes, table, position)
    is_found = call("Greater", score, -np.inf)
    results = [
        nodes.padded(graph, call("Clip", box, 0.0, 1.0) if clip_boxes else box, is_found, keep_topk, 0, rank=3),
        nodes.padded(graph, score, is_found, keep_topk, 0),
        nodes.padded(graph, label, is_found, keep_topk, -1),
    ]
    return [nodes.counts(graph, is_found), *(cast_node(graph, x, dtype) for x in results)]


# One turn keeps the best waiting box of each row, and drops those that it overlaps. It is ``_overlap`` again.
_TURN = """
    turn (int64 step, bool going, float[?, ?] waiting, float[?, ?] kept, float[?, ?] x1, float[?, ?] y1,
          float[?, ?] x2, float[?, ?] y2, float[?, ?] area)
      => (bool going_on, float[?, ?] still_waiting, float[?, ?] now_kept, float[?, ?] same_x1, float[?, ?] same_y1,
          float[?, ?] same_x2, float[?, ?] same_y2, float[?, ?] same_area)
      <float zero = {{0}}, float margin = {{{margin}}}, float threshold = {{{threshold}}}> {{
        nothing = Log(zero)
        best = ArgMax <axis = 1> (waiting)
        score = GatherElements <axis = 1> (waiting, best)
        earlier = GatherElements <axis = 1> (kept, best)
        higher = Max(score, earlier)
        now_kept = ScatterElements <axis = 1> (kept, best, higher)
        best_x1 = GatherElements <axis = 1> (x1, best)
        best_y1 = GatherElements <axis = 1> (y1, best)
        best_x2 = GatherElements <axis = 1> (x2, best)
        best_y2 = GatherElements <axis = 1> (y2, best)
        best_area = GatherElements <axis = 1> (area, best)
        left = Max(x1, best_x1)
        top = Max(y1, best_y1)
        right = Min(x2, best_x2)
        bottom = Min(y2, best_y2)
        width = Sub(right, left)
        height = Sub(bottom, top)
        shorter = Min(width, height)
        is_apart = Less(shorter, zero)
        shared_width = Where(is_apart, zero, width)
        shared_height = Where(is_apart, zero, height)
        full_width = Add(shared_width, margin)
        full_height = Add(shared_height, margin)
        shared = Mul(full_width, full_height)
        areas = Add(area, best_area)
        union = Sub(areas, shared)
        overlap = Div(shared, union)
        is_removed = Greater(overlap, threshold)
        others = Where(is_removed, nothing, waiting)
        one_for_each_row = Shape(best)
        taken = Expand(nothing, one_for_each_row)
        still_waiting = ScatterElements <axis = 1> (others, best, taken)
        highest = ReduceMax <keepdims = 0> (still_waiting)
        going_on = Greater(highest, nothing)
        same_x1 = Identity(x1)
        same_y1 = Identity(y1)
        same_x2 = Identity(x2)
        same_y2 = Identity(y2)
        same_area = Identity(area)
    }}"""


def _survivor_nodes(graph: Builder, most: int, threshold: float, margins: _Margins, boxes: Any, scores: Any) -> Any:
    """NonMaxSuppression cannot add to a side, so boxes of pixels take a Loop."""
    call = graph.call
    if not margins.of_box:
        return nodes.survivors(graph, boxes, scores, nodes.unsqueezed(graph, scores, 1), most, threshold)
    given = [call("Gather", boxes, np.int64(side), axis=2) for side in range(4)]
    x1, y1, x2, y2 = (call(end, given[axis], given[2 + axis]) for end in ("Min", "Max") for axis in (0, 1))
    area = call("Mul", *(call("Add", call("Sub", *ends), margins.of_box) for ends in ((x2, x1), (y2, y1))))
    turn = nodes.subgraph(_TURN.format(margin=margins.of_intersection, threshold=min(threshold, 1)), "suppression/")
    has_boxes = call("Greater", call("Size", scores), 0)
    carried = scores, nodes.nothing_like(graph, scores), x1, y1, x2, y2, area
    return call("Loop", np.int64(most), has_boxes, *carried, body=turn, outputs=len(carried))[1]


@kernels.inline
def _removes(sides: Any, box: Box, limit: tuple[np.float32, _Margins]) -> Any:
    threshold, margins = limit
    return _overlap(sides, box, margins) > threshold


fixed_nms, dynamic_nms = _define("BatchedNMS_TRT", ()), _define("BatchedNMSDynamic_TRT", (1,))
