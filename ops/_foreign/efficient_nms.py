"""TensorRT's EfficientNMS_TRT."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ort_lite import Builder, TensorSpec, kernels, onnx_op, require
from ort_lite.kernels import Output, Tensor
from ort_lite.ops._foreign import ranking, suppression
from ort_lite.ops._foreign import suppression_nodes as nodes
from ort_lite.ops._foreign.suppression import Box
from ort_lite.ops._shared import Real, Shaped, cast_node

_MOST_CANDIDATES = 5000


@onnx_op("ort_lite.foreign::EfficientNMS")
@np.errstate(all="ignore")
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
    plugin_namespace: str = "",
) -> tuple[NDArray[np.int32], NDArray[Real], NDArray[Real], NDArray[np.int32]]:
    """For each image: the number of detections, and their corners, scores and classes, best first."""
    _check(boxes, scores, anchors, score_threshold, iou_threshold, max_output_boxes)
    images, count, classes = scores.shape[:3]
    table = scores.reshape(images, count, classes).astype(np.float32)
    corners = np.broadcast_to(_decoded(boxes, anchors, box_coding), (images, count, classes, 4))
    is_candidate = (table >= _lowest(score_threshold, score_activation)) & (np.arange(classes) != background_class)
    rows: tuple[int, int] = images, max_output_boxes
    found, best_classes = np.zeros((images, 1), np.int32), np.zeros(rows, np.int32)
    best_boxes, best_scores = np.zeros((*rows, 4), boxes.dtype), np.zeros(rows, boxes.dtype)
    for image, mask in enumerate(is_candidate):
        box, score, label = corners[image][mask], table[image][mask], mask.nonzero()[1]
        waiting, kept, upright = (
            np.argsort(-score, kind="stable")[:_MOST_CANDIDATES],
            list[int](),
            suppression.rising(box),
        )
        while len(waiting) and len(kept) < max_output_boxes:
            best, waiting = waiting[0], waiting[1:]
            kept.append(best)
            is_close = suppression.overlaps(upright[best], upright[waiting]) >= np.float32(iou_threshold)
            waiting = waiting[~(is_close & (class_agnostic | (label[waiting] == label[best])))]
        found[image] = len(kept)
        best_boxes[image, : len(kept)], best_classes[image, : len(kept)] = box[kept], label[kept]
        best_scores[image, : len(kept)] = 1 / (1 + np.exp(-score[kept])) if score_activation else score[kept]
    return found, best_boxes, best_scores, best_classes


def _decoded(boxes: Any, anchors: Any, is_centred: int) -> Any:
    """Corners, as ``[images, anchors, 1 or classes, 4]``."""
    boxes = (boxes if boxes.ndim == 4 else boxes[:, :, None]).astype(np.float32)
    anchors = None if anchors is None else anchors[:, :, None].astype(np.float32)
    if not is_centred:
        return boxes if anchors is None else suppression.rising(boxes) + suppression.rising(anchors)
    centre, size = boxes[..., :2], boxes[..., 2:]
    if anchors is not None:
        centre, size = centre * anchors[..., 2:] + anchors[..., :2], anchors[..., 2:] * np.exp(size)
    return np.concatenate([centre - size / 2, centre + size / 2], -1)


def _lowest(threshold: float, is_logit: bool) -> np.float32:
    """The lowest score of a candidate, as the input holds it."""
    if not is_logit:
        return np.float32(threshold)
    odds = threshold / (1 - threshold) if threshold < 1 else math.inf
    return np.float32(math.log(odds) if odds > 0 else -32768.0)


def _check(boxes: Shaped, scores: Shaped, anchors: Shaped | None, lowest: float, overlap: float, most: int) -> None:
    require(lowest >= 0, "score_threshold is {}, but must be 0 or more", lowest)
    require(overlap > 0, "iou_threshold is {}, but must be above 0", overlap)
    require(most > 0, "max_output_boxes is {}, but must be above 0", most)
    suppression.check_scores(scores)
    suppression.check_boxes(boxes, scores)
    if anchors is not None:
        message = "anchors has the shape {}, but must be [1, A, 4] or [B, A, 4] for scores of shape {}"
        require(anchors.ndim == 3, message, anchors.shape, scores.shape)
        fits = ((anchors.shape[0] == 1) | (anchors.shape[0] == scores.shape[0])) & (anchors.shape[1] == scores.shape[1])
        require(fits & (anchors.shape[2] == 4), message, anchors.shape, scores.shape)


@efficient_nms.shape
def _shape(
    boxes: TensorSpec,
    scores: TensorSpec,
    anchors: TensorSpec | None,
    *,
    score_threshold: float,
    iou_threshold: float,
    max_output_boxes: int,
) -> Any:
    _check(boxes, scores, anchors, score_threshold, iou_threshold, max_output_boxes)
    rows = scores.shape[0], max_output_boxes
    return (rows[0], 1), (*rows, 4), rows, rows


@efficient_nms.standard
def _standard(
    graph: Builder,
    boxes: Any,
    scores: Any,
    anchors: Any,
    *,
    score_threshold: float,
    iou_threshold: float,
    max_output_boxes: int,
    background_class: int,
    score_activation: bool,
    box_coding: int,
    class_agnostic: bool,
) -> Any:
    call, dtype = graph.call, graph.spec(boxes).dtype
    nodes.check_opset(graph)
    if dtype != np.float32:  # the only type that NonMaxSuppression has
        boxes, scores, anchors = (x and call("Cast", x, to=np.float32) for x in (boxes, scores, anchors))
    scores, lowest = call("Reshape", scores, [0, 0, 0]), _lowest(score_threshold, score_activation)
    passes = call("Or", call("Greater", scores, lowest), call("Equal", scores, lowest))
    table = nodes.candidates(graph, scores, passes, background_class)
    score, position = nodes.best(graph, call("Flatten", table), _MOST_CANDIDATES)
    box, label = nodes.boxes_and_labels(graph, _decoding_nodes(graph, boxes, anchors, box_coding), scores, position)
    by_class = nodes.unsqueezed(graph, score, 1)
    if not class_agnostic:
        classes = nodes.unsqueezed(graph, nodes.class_numbers(graph, scores), 1)
        by_class = call("Where", call("Equal", nodes.unsqueezed(graph, label, 1), classes), by_class, -np.inf)
    # NonMaxSuppression keeps a box whose overlap equals its threshold.
    just_under = float(np.nextafter(np.float32(iou_threshold), np.float32(0)))
    score = nodes.survivors(graph, box, score, by_class, max_output_boxes, just_under)
    score, position = nodes.best(graph, score, max_output_boxes)
    box, label = nodes.picked_boxes(graph, box, position), call("GatherElements", label, position, axis=1)
    is_found = call("Greater", score, -np.inf)
    found = nodes.counts(graph, is_found)
    score = call("Sigmoid", score) if score_activation else score
    box = nodes.padded(graph, box, is_found, max_output_boxes, 0, rank=3)
    score, label = (nodes.padded(graph, x, is_found, max_output_boxes, 0) for x in (score, label))
    box, score = (cast_node(graph, x, dtype) for x in (box, score))
    return found, box, score, call("Cast", label, to=np.int32)


def _decoding_nodes(graph: Builder, boxes: Any, anchors: Any, is_centred: int) -> Any:
    call = graph.call
    boxes, anchors = nodes.with_class_axis(graph, boxes), anchors and nodes.unsqueezed(graph, anchors, 2)
    if not is_centred and anchors is None:
        return boxes
    first, second = nodes.halves(graph, boxes)
    if not is_centred:
        pairs = (first, second), nodes.halves(graph, anchors)
        return call("Concat", *(call("Add", *(call(end, *pair) for pair in pairs)) for end in ("Min", "Max")), axis=3)
    if anchors is not None:
        centre, size = nodes.halves(graph, anchors)
        first, second = call("Add", call("Mul", first, size), centre), call("Mul", size, call("Exp", second))
    half = call("Mul", second, 0.5)
    return call("Concat", call("Sub", first, half), call("Add", first, half), axis=3)


class _Settings(NamedTuple):
    threshold: np.float32
    is_logit: bool
    is_centred: bool
    is_agnostic: bool


@efficient_nms.kernel
def _resize(
    boxes: Tensor,
    scores: Tensor,
    anchors: Tensor | None,
    found: Output,
    best_boxes: Output,
    best_scores: Output,
    best_classes: Output,
    *,
    score_threshold: float,
    iou_threshold: float,
    max_output_boxes: int,
    background_class: int,
    score_activation: bool,
    box_coding: int,
    class_agnostic: bool,
) -> None:
    _check(boxes, scores, anchors, score_threshold, iou_threshold, max_output_boxes)
    images, most = scores.shape[0], max_output_boxes
    results = suppression.Detections(
        found.allocate((images, 1)),
        best_boxes.allocate((images, most, 4)),
        best_scores.allocate((images, most)),
        best_classes.allocate((images, most)),
        None,
    )
    lowest = _lowest(score_threshold, score_activation)
    search = ranking.Search(scores.shape[1], scores.shape[2], background_class, lowest, True, _MOST_CANDIDATES)
    candidates = ranking.find_candidates(scores, images, search)
    settings = _Settings(np.float32(iou_threshold), score_activation, box_coding == 1, class_agnostic)
    kernels.parallel(
        _detect, images, ranking.cost_of(candidates), boxes, scores, anchors, candidates, settings, results
    )


def _detect(
    start: int,
    stop: int,
    boxes: Tensor,
    scores: Tensor,
    anchors: Tensor | None,
    candidates: ranking.Candidates,
    settings: _Settings,
    results: suppression.Detections,
) -> None:
    count, classes, most = scores.shape[1], scores.shape[2], results.classes.shape[1]
    kept = suppression.scratch_for(min(most, _MOST_CANDIDATES))
    for image in range(start, stop):
        keys, ready, found = ranking.keys_of(candidates, image), 0, 0
        for rank in range(min(keys.size, _MOST_CANDIDATES)):
            if rank == ready:
                ready = ranking.sort_more(keys, ready)
            position = ranking.position_of(keys[rank])
            anchor, label = position // classes, position % classes
            box = suppression.box_of(boxes, image * count + anchor, label)
            if anchors is not None:
                prior = suppression.box_of(anchors, image % anchors.shape[0] * count + anchor, 0)
                box = _moved(box, prior) if settings.is_centred else _added(box, prior)
            if settings.is_centred:
                box = _corners(box)
            upright, group = suppression.upright(box), 0 if settings.is_agnostic else label
            if suppression.is_removed(kept, found, upright, group, suppression.overlaps_as_much, settings.threshold):
                continue
            suppression.keep(kept, found, upright, group)
            score = scores[image * count * classes + position]
            written = _sigmoid(score) if settings.is_logit else score
            suppression.write(results, image * most + found, box, written, label, anchor)
            found += 1
            if found == most:
                break
        suppression.finish(results, image, found, 0)


@kernels.inline
def _added(box: Box, anchor: Box) -> Box:
    return Box(*map(np.add, suppression.upright(box), suppression.upright(anchor)))


@kernels.inline
def _moved(delta: Any, anchor: Any) -> Box:
    """Each of the three is a centre and a size."""
    centre = [delta[axis] * anchor[2 + axis] + anchor[axis] for axis in range(2)]
    return Box(*centre, *(anchor[axis] * np.exp(delta[axis]) for axis in (2, 3)))


@kernels.inline
def _corners(centred: Any) -> Box:
    x, y, width, height = centred
    return Box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)


@kernels.inline
def _sigmoid(logit: Any) -> Any:
    return 1 / (1 + np.exp(-logit))
