"""mmdeploy's NMSRotated. It has no standard form, since NonMaxSuppression takes only upright boxes."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ort_lite import TensorSpec, kernels, onnx_op, require, simd
from ort_lite.kernels import Output, Tensor
from ort_lite.ops._foreign import ranking
from ort_lite.ops._shared import Shaped, where


@onnx_op("ort_lite.foreign::RotatedNMS")
@np.errstate(all="ignore")
def rotated_nms(
    boxes: NDArray[np.float32], scores: NDArray[np.float32], *, iou_threshold: float, score_threshold: float
) -> NDArray[np.int64]:
    """A row of (image, class, box) for each box that survives: by image, by class, and then best first."""
    _check(boxes, scores, iou_threshold)
    rows = []
    for image, label in np.ndindex(scores.shape[:2]):
        box, score = np.array(_rotated(*boxes[image].T)), scores[image, label]
        waiting = np.argsort(-score, kind="stable")
        waiting = waiting[score[waiting] > np.float32(score_threshold)]
        while len(waiting):
            best, waiting = waiting[0], waiting[1:]
            rows.append((image, label, best))
            is_close = _overlap(_Rotated(*box[:, best]), _Rotated(*box[:, waiting])) > np.float32(iou_threshold)
            waiting = waiting[~is_close]
    return np.array(rows, np.int64).reshape(-1, 3)


# The geometry serves the body's arrays and the kernel's vectors alike.


class _Rotated(NamedTuple):
    """Its width lies along (cos, sin), and its height along (-sin, cos)."""

    x: Any
    y: Any
    half_width: Any
    half_height: Any
    cos: Any
    sin: Any
    area: Any


@kernels.inline
def _rotated(x: Any, y: Any, width: Any, height: Any, angle: Any) -> _Rotated:
    cos, sin = (function(angle.astype(np.float64)).astype(np.float32) for function in (np.cos, np.sin))
    return _Rotated(x, y, abs(width) / 2, abs(height) / 2, cos, sin, width * height)


@kernels.inline
def _seen_from(frame: _Rotated, box: _Rotated) -> _Rotated:
    """The box, in coordinates in which ``frame`` is upright and centred."""
    x, y = box.x - frame.x, box.y - frame.y
    return box._replace(
        x=x * frame.cos + y * frame.sin,
        y=y * frame.cos - x * frame.sin,
        cos=box.cos * frame.cos + box.sin * frame.sin,
        sin=box.sin * frame.cos - box.cos * frame.sin,
    )


@kernels.inline
def _crosses(frame: _Rotated, other: _Rotated) -> Any:
    """Whether no side of ``frame`` separates the two."""
    box = _seen_from(frame, other)
    reach_x = box.half_width * abs(box.cos) + box.half_height * abs(box.sin)
    reach_y = box.half_width * abs(box.sin) + box.half_height * abs(box.cos)
    return (abs(box.x) < frame.half_width + reach_x) & (abs(box.y) < frame.half_height + reach_y)


@kernels.inline
def _overlap(one: _Rotated, other: _Rotated) -> Any:
    """The intersection over the union. By Green's theorem, the intersection is a sum over the edges of ``other``."""
    box = _seen_from(one, other)
    sides = [(box.half_width * u, box.half_height * v) for u, v in ((1, 1), (-1, 1), (-1, -1), (1, -1))]
    corners = [(box.x + u * box.cos - v * box.sin, box.y + u * box.sin + v * box.cos) for u, v in sides]
    shared = sum(_edge_integral(corners[at - 1], corners[at], one.half_width, one.half_height) for at in range(4))
    # Rounding must not make boxes that lie apart overlap, nor any overlap pass 1.
    shared = np.minimum(shared, np.minimum(abs(one.area), abs(other.area)))
    return where(_crosses(one, other) & _crosses(other, one), shared / (one.area + other.area - shared), 0)


@kernels.inline
def _edge_integral(start: Any, end: Any, half_width: Any, half_height: Any) -> Any:
    """Of x dy along an edge, with each of its points moved to the nearest one in an upright, centred box."""
    (x, y), run, rise = start, end[0] - start[0], end[1] - start[1]
    heights = [np.clip(point[1], -half_height, half_height) for point in (start, end)]
    ends = [x + run * np.clip(where(rise == 0, 0, (height - y) / rise), 0, 1) for height in heights]
    low, high = np.minimum(*ends), np.maximum(*ends)
    first, last = np.clip(low, -half_width, half_width), np.clip(high, -half_width, half_width)
    before, after = np.maximum(np.minimum(high, first) - low, 0), np.maximum(high - np.maximum(low, last), 0)
    length = before + (last - first) + after
    mean = (before * first + (last - first) * (first + last) / 2 + after * last) / length
    return (heights[1] - heights[0]) * where(length > 0, mean, first)


def _check(boxes: Shaped, scores: Shaped, overlap: float) -> None:
    require(overlap >= 0, "iou_threshold is {}, but must be 0 or more", overlap)
    message = "boxes and scores have the shapes {} and {}, but must be [B, A, 5] and [B, K, A]"
    require(boxes.ndim == 3 and scores.ndim == 3, message, boxes.shape, scores.shape)
    fits = (boxes.shape[0] == scores.shape[0]) & (boxes.shape[1] == scores.shape[2]) & (boxes.shape[2] == 5)
    require(fits, message, boxes.shape, scores.shape)


@rotated_nms.shape
def _shape(boxes: TensorSpec, scores: TensorSpec, *, iou_threshold: float) -> Any:
    _check(boxes, scores, iou_threshold)
    return None, 3


_LANES = 16
_FIELDS = len(_Rotated._fields)


@rotated_nms.kernel
def _resize(boxes: Tensor, scores: Tensor, out: Output, *, iou_threshold: float, score_threshold: float) -> None:
    _check(boxes, scores, iou_threshold)
    classes, count = scores.shape[1], scores.shape[2]
    lists = scores.shape[0] * classes
    search = ranking.Search(count, 1, -1, np.float32(score_threshold), False, count)
    candidates = ranking.find_candidates(scores, lists, search)
    chosen, found = kernels.scratch(scores.size, np.int32), kernels.scratch(lists, np.int64)
    arguments = boxes, classes, candidates, np.float32(iou_threshold), chosen, found
    kernels.parallel(_suppress, lists, 8 * ranking.cost_of(candidates), *arguments)
    total = 0
    for item in range(lists):
        total += found[item]
    rows, row = out.allocate((total, 3)), 0
    for item in range(lists):
        for rank in range(found[item]):
            rows[row, 0], rows[row, 1], rows[row, 2] = item // classes, item % classes, chosen[item * count + rank]
            row += 1


def _suppress(
    start: int,
    stop: int,
    boxes: Tensor,
    classes: int,
    candidates: ranking.Candidates,
    threshold: np.float32,
    chosen: Tensor,
    found: Tensor,
) -> None:
    """Each item is one class of one image."""
    count = boxes.shape[1]
    kept = kernels.scratch(_FIELDS * (count + _LANES), np.float32)
    for item in range(start, stop):
        keys, survivors = ranking.keys_of(candidates, item), 0
        kernels.sort(keys)
        for rank in range(keys.size):
            position = ranking.position_of(keys[rank])
            at = 5 * (item // classes * count + position)
            box = _rotated(boxes[at], boxes[at + 1], boxes[at + 2], boxes[at + 3], boxes[at + 4])
            if not _is_removed(kept, survivors, box, threshold):
                _keep(kept, survivors, box)
                chosen[item * count + survivors] = position
                survivors += 1
        found[item] = survivors


@kernels.inline
def _keep(kept: Tensor, position: int, box: _Rotated) -> None:
    """``kept`` has blocks of boxes, with a vector for each field."""
    start = position // _LANES * _LANES * _FIELDS + position % _LANES
    for field, value in enumerate(box):
        kept[start + field * _LANES] = value


@kernels.inline
def _block(kept: Tensor, first: int, count: int) -> _Rotated:
    """Lanes beyond the last box are NaN, which overlaps nothing."""
    starts = (first * _FIELDS + field * _LANES for field in range(_FIELDS))
    return _Rotated(*(kept.load(start, _LANES, count - first, np.nan) for start in starts))


def _is_removed(kept: Tensor, count: int, box: _Rotated, threshold: np.float32) -> bool:
    for first in range(0, count, _LANES):
        better = _block(kept, first, count)
        if simd.any_of(_crosses(better, box)) and simd.any_of(_overlap(better, box) > threshold):
            return True
    return False
