"""Non-maximum suppression of upright boxes, in numpy and for kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ort_lite import kernels, require, simd
from ort_lite.kernels import Tensor
from ort_lite.ops._shared import Shaped, where

LANES = 16
UNLIMITED = 2**31


def overlaps(box: NDArray[np.float32], others: NDArray[np.float32]) -> NDArray[np.float32]:
    """The intersection over the union of one box with each of some others. A flipped box overlaps nothing."""
    shared = np.maximum(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]), 0).prod(1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1) - shared
    return np.where(union > 0, shared / union, 0)


def rising(boxes: Any) -> Any:
    """With each pair of corners in rising order."""
    return np.concatenate([np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])], -1)


def limit_of(topk: int) -> int:
    """Of the candidates of one class."""
    return topk if topk > 0 else UNLIMITED


def survivors_by_class(
    corners: Any, scores: Any, is_candidate: Any, topk: int, threshold: float, measure: Callable[..., Any] = overlaps
) -> NDArray[np.bool_]:
    """Which of ``scores [images, anchors, classes]`` no better survivor overlaps by more than the threshold."""
    survives = np.zeros(scores.shape, bool)
    for image, label in np.ndindex(scores.shape[::2]):
        box, (waiting,) = corners[image, :, label], is_candidate[image, :, label].nonzero()
        waiting = waiting[np.argsort(-scores[image, waiting, label], kind="stable")][: limit_of(topk)]
        while len(waiting):
            best, waiting = waiting[0], waiting[1:]
            survives[image, best, label] = True
            waiting = waiting[~(measure(box[best], box[waiting]) > np.float32(threshold))]
    return survives


def check_scores(scores: Shaped) -> None:
    """As TensorRT's plugins take them."""
    is_table = scores.ndim == 3 or (scores.ndim == 4 and scores.shape[3] == 1)
    require(is_table, "scores has the shape {}, but must be [B, A, K] or [B, A, K, 1]", scores.shape)


def check_boxes(boxes: Shaped, scores: Shaped) -> None:
    require(scores.shape[2] > 0, "scores has the shape {}, but must have a class", scores.shape)
    message = "boxes has the shape {}, but must be [B, A, 4], [B, A, 1, 4] or [B, A, K, 4] for scores of shape {}"
    require(boxes.ndim == 3 or boxes.ndim == 4, message, boxes.shape, scores.shape)
    per_anchor = boxes.shape[2] if boxes.ndim == 4 else 1
    fits = (boxes.shape[0] == scores.shape[0]) & (boxes.shape[1] == scores.shape[1]) & (boxes.shape[-1] == 4)
    require(fits & ((per_anchor == 1) | (per_anchor == scores.shape[2])), message, boxes.shape, scores.shape)


class Box(NamedTuple):
    left: np.float32
    top: np.float32
    right: np.float32
    bottom: np.float32


NO_BOX = Box(*np.zeros(4, np.float32))


def box_of(boxes: Tensor, anchor: int, label: int) -> Box:
    """``anchor`` counts through all images."""
    start = 4 * (anchor * boxes.shape[2] + label if is_by_class(boxes) else anchor)
    return Box(boxes[start], boxes[start + 1], boxes[start + 2], boxes[start + 3])


def is_by_class(boxes: Shaped) -> bool:
    return boxes.ndim == 4 and boxes.shape[2] > 1


@kernels.inline
def upright(box: Box) -> Box:
    return Box(*map(np.minimum, box[:2], box[2:]), *map(np.maximum, box[:2], box[2:]))


@kernels.inline
def clipped(box: Box) -> Box:
    return Box(*(np.clip(side, 0, 1) for side in box))


class Detections(NamedTuple):
    """The outputs of TensorRT's plugins."""

    found: Tensor
    boxes: Tensor
    scores: Tensor
    classes: Tensor


def write(results: Detections, row: int, box: Box, score: np.float32, label: int) -> None:
    for side in range(4):
        results.boxes[4 * row + side] = box[side]
    results.scores[row], results.classes[row] = score, label


def finish(results: Detections, image: int, found: int, unused_label: int) -> None:
    """Write an image's count, and clear the rows after its detections."""
    most = results.scores.shape[1]
    results.found[image] = found
    for row in range(image * most + found, (image + 1) * most):
        write(results, row, NO_BOX, np.float32(0), unused_label)


class Kept(NamedTuple):
    """The boxes that have survived, by column, so that a candidate meets a vector of them at a time."""

    sides: Tensor  # every left, then every top, right and bottom
    labels: Tensor


@kernels.inline
def scratch_for(most: int) -> Kept:
    """There is a vector to spare, so that every load is whole."""
    return Kept(kernels.scratch(4 * (most + LANES), np.float32), kernels.scratch(most + LANES, np.int32))


def keep(kept: Kept, count: int, box: Box, label: int) -> None:
    step = kept.labels.size
    if count % LANES == 0:  # the unused lanes belong to no class
        kept.labels.store(count, simd.full(LANES, -1, np.int32))
        for side in range(4):
            kept.sides.store(side * step + count, simd.full(LANES, 0, np.float32))
    kept.labels[count] = label
    for side in range(4):
        kept.sides[side * step + count] = box[side]


def is_removed(kept: Kept, count: int, box: Box, label: int, removes: Any, limit: Any) -> bool:
    """Whether one of the first ``count`` has this label and removes the box.

    ``removes(sides, box, limit)`` decides that for a vector of them, as ``overlaps_more`` does.
    """
    for at in range(0, count, LANES):
        competes = kept.labels.load(at, LANES) == np.int32(label)
        if simd.any_of(competes) and simd.any_of(competes & removes(_sides_at(kept, at), box, limit)):
            return True
    return False


@kernels.inline
def _sides_at(kept: Kept, at: int) -> Any:
    return tuple(kept.sides.load(side * kept.labels.size + at, LANES) for side in range(4))


@kernels.inline
def overlaps_more(sides: Any, box: Box, threshold: np.float32) -> Any:
    return _overlaps(sides, box) > threshold


@kernels.inline
def overlaps_as_much(sides: Any, box: Box, threshold: np.float32) -> Any:
    return _overlaps(sides, box) >= threshold


@kernels.inline
def _overlaps(sides: Any, box: Box) -> Any:
    left, top, right, bottom = sides
    width = where(right < box.right, right, box.right) - simd.larger(left, box.left)
    height = where(bottom < box.bottom, bottom, box.bottom) - simd.larger(top, box.top)
    shared = simd.larger(width, 0) * simd.larger(height, 0)
    union = (right - left) * (bottom - top) + (box.right - box.left) * (box.bottom - box.top) - shared
    return where(union > 0, shared / union, 0)
