"""Non-maximum suppression of upright boxes, in numpy and for kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ort_lite import kernels, require, simd
from ort_lite.kernels import Tensor
from ort_lite.ops._foreign import ranking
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


_NO_BOX = Box(*np.zeros(4, np.float32))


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
def _clipped(box: Box) -> Box:
    return Box(*(np.clip(side, 0, 1) for side in box))


class Detections(NamedTuple):
    """The outputs of a plugin. Where there are no ``scores``, each one follows its box in ``boxes``."""

    found: Tensor
    boxes: Tensor
    scores: Tensor | None
    classes: Tensor
    indices: Tensor | None


@kernels.inline
def write(results: Detections, row: int, box: Box, score: np.float32, label: int, index: int) -> None:
    numbers = (*box, score) if results.scores is None else box
    for column, number in enumerate(numbers):
        results.boxes[len(numbers) * row + column] = number
    results.classes[row] = label
    if results.scores is not None:
        results.scores[row] = score
    if results.indices is not None:
        results.indices[row] = index


def finish(results: Detections, image: int, found: int, unused_label: int) -> None:
    """Write an image's count, and clear the rows after its detections."""
    most = results.classes.shape[1]
    results.found[image] = found
    for row in range(image * most + found, (image + 1) * most):
        write(results, row, _NO_BOX, np.float32(0), unused_label, -1)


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


class Selection(NamedTuple):
    """How a plugin that suppresses each class apart chooses its detections."""

    background: int
    score_threshold: np.float32
    topk: int
    clips: bool
    makes_upright: bool  # whether a flipped box is put in order before it is compared
    ties_by_class: bool  # whether equal scores go by class, and not by anchor


def detect_by_class(
    boxes: Tensor, scores: Tensor, how: Selection, removes: Any, limit: Any, results: Detections
) -> None:
    """For the resize step. ``removes`` and ``limit`` are those of ``is_removed``."""
    images, count, classes = scores.shape[0], scores.shape[1], scores.shape[2]
    search = ranking.Search(count, classes, how.background, how.score_threshold, False, UNLIMITED)
    candidates = ranking.find_candidates(scores, images, search)
    cost = ranking.cost_of(candidates)
    kernels.parallel(_detect, images, cost, boxes, scores, candidates, how, removes, limit, results)


def _detect(
    start: int,
    stop: int,
    boxes: Tensor,
    scores: Tensor,
    candidates: ranking.Candidates,
    how: Selection,
    removes: Any,
    limit: Any,
    results: Detections,
) -> None:
    """It goes through an image's candidates best first, whatever their classes.

    That removes the same ones, and lets it stop once the output is full.
    """
    count, classes, most = scores.shape[1], scores.shape[2], results.classes.shape[1]
    kept, seen = scratch_for(most), kernels.scratch(classes, np.int64)
    for image in range(start, stop):
        for label in range(classes):
            seen[label] = 0
        keys, ready, found = ranking.keys_of(candidates, image), 0, 0
        if how.ties_by_class:  # from here on, positions count through [classes, anchors]
            for rank in range(keys.size):
                position = ranking.position_of(keys[rank])
                keys[rank] += position % classes * count + position // classes - position
        for rank in range(keys.size):
            if rank == ready:
                ready = ranking.sort_more(keys, ready)
            position = ranking.position_of(keys[rank])
            if how.ties_by_class:
                label, anchor = position // count, position % count
            else:
                anchor, label = position // classes, position % classes
            seen[label] += 1
            box = box_of(boxes, image * count + anchor, label)
            compared = upright(box) if how.makes_upright else box
            if seen[label] > limit_of(how.topk) or is_removed(kept, found, compared, label, removes, limit):
                continue
            keep(kept, found, compared, label)
            score = scores[(image * count + anchor) * classes + label]
            index = label * count + anchor if is_by_class(boxes) else anchor
            write(results, image * most + found, _clipped(box) if how.clips else box, score, label, index)
            found += 1
            if found == most:
                break
        finish(results, image, found, -1)
