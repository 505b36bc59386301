"""The operators that suppress boxes, a box at a time in Python's floats. It never imports ort_lite."""

import math

import numpy as np


def iou(one, other):
    width, height = (min(one[axis + 2], other[axis + 2]) - max(one[axis], other[axis]) for axis in (0, 1))
    if not (width > 0 and height > 0):
        return 0.0
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (one, other))
    return float(np.float32(width * height / (areas - width * height)))


def in_order(box):
    return [min(box[0], box[2]), min(box[1], box[3]), max(box[0], box[2]), max(box[1], box[3])]


def box_for(boxes, image, anchor, label):
    rows = boxes[image, anchor].reshape(-1, 4)
    return rows[label % len(rows)].tolist()


def decoded(box, anchor, box_coding):
    if box_coding == 0:
        return [a + b for a, b in zip(in_order(box), in_order(anchor), strict=True)] if anchor else box
    x, y, w, h = box
    if anchor:
        x, y = x * anchor[2] + anchor[0], y * anchor[3] + anchor[1]
        w, h = anchor[2] * math.exp(w), anchor[3] * math.exp(h)
    return [x - w / 2, y - h / 2, x + w / 2, y + h / 2]


def efficient_nms(boxes, scores, anchors=None, **given):
    most, lowest = given["max_output_boxes"], float(np.float32(given["score_threshold"]))
    overlap = float(np.float32(given["iou_threshold"]))
    if given.get("score_activation"):
        lowest = math.log(lowest / (1 - lowest)) if lowest else -32768
    counts, table = np.zeros((len(scores), 1), np.int32), np.zeros((len(scores), most, 6))
    for image, rows in enumerate(scores.reshape(scores.shape[:3]).astype(np.float64)):
        pairs = [pair for pair in np.argwhere(rows >= lowest).tolist() if pair[1] != given.get("background_class")]
        kept = []
        for anchor, label in sorted(pairs, key=lambda pair: -rows[*pair])[:5000]:
            prior = None if anchors is None else anchors[image % len(anchors), anchor].tolist()
            box = decoded(box_for(boxes, image, anchor, label), prior, given.get("box_coding", 0))
            rivals = (row[:4] for row in kept if given.get("class_agnostic") or row[5] == label)
            if len(kept) < most and all(iou(in_order(box), in_order(rival)) < overlap for rival in rivals):
                score = rows[anchor, label]
                kept.append([*box, 1 / (1 + math.exp(-score)) if given.get("score_activation") else score, label])
        counts[image], table[image, : len(kept)] = len(kept), np.reshape(kept, (-1, 6))
    return counts, table[..., :4].astype(boxes.dtype), table[..., 4].astype(boxes.dtype), table[..., 5].astype(np.int32)


def batched_nms(boxes, scores, **given):
    images, count, classes = scores.shape
    most, lowest = given["keep_topk"], np.float32(given["score_threshold"])
    overlap = float(np.float32(given["iou_threshold"]))
    detections, integers = np.zeros((images, most, 5), np.float32), np.full((2, images, most), -1, np.int32)
    for image in range(images):
        pool = []
        for label in set(range(classes)) - {given["background_label_id"]}:
            passing = [(-scores[image, at, label], at) for at in np.flatnonzero(scores[image, :, label] > lowest)]
            kept = []
            for negated, anchor in sorted(passing)[: given["topk"] if given["topk"] > 0 else count]:
                box = box_for(boxes, image, anchor, label)
                if all(iou(box, rival[3]) <= overlap for rival in kept):
                    kept.append((negated, anchor, label, box))
            pool += kept
        for row, (negated, anchor, label, box) in enumerate(sorted(pool)[:most]):
            detections[image, row] = [*(np.clip(box, 0, 1) if given["clip_boxes"] else box), -negated]
            integers[:, image, row] = label, anchor + label * count * (boxes.shape[2] > 1)
    return detections, *integers


def polygon(x, y, width, height, angle):
    turn = complex(math.cos(angle), math.sin(angle))
    return [complex(x, y) + complex(u * width, v * height) / 2 * turn for u, v in ((1, 1), (-1, 1), (-1, -1), (1, -1))]


def edges(points):
    return zip(points, points[1:] + points[:1], strict=True)


def rotated_iou(one, other):
    """One polygon is cut by each side of the other."""
    if math.dist(one[:2], other[:2]) > (math.hypot(*one[2:4]) + math.hypot(*other[2:4])) / 2:
        return 0.0
    points = polygon(*one)
    for start, end in edges(polygon(*other)):
        inside = []
        for p, q in edges(points):
            p_side, q_side = (((end - start).conjugate() * (point - start)).imag for point in (p, q))
            inside += [p] if p_side >= 0 else []
            inside += [p + (q - p) * p_side / (p_side - q_side)] if p_side * q_side < 0 else []
        points = inside
    shared = sum((p.conjugate() * q).imag for p, q in edges(points)) / 2
    return shared / (one[2] * one[3] + other[2] * other[3] - shared)


def rotated_nms(boxes, scores, *, iou_threshold, score_threshold):
    rows = []
    for image, label in np.ndindex(scores.shape[:2]):
        box, score, kept = boxes[image].tolist(), scores[image, label], []
        for at in sorted(range(len(box)), key=lambda at: -score[at]):
            if all(rotated_iou(box[rival], box[at]) <= iou_threshold for rival in kept):
                kept.append(at)
        rows += [(image, label, at) for at in kept if score[at] > np.float32(score_threshold)]
    return (np.array(rows, np.int64).reshape(-1, 3),)


def tensorrt_iou(one, other, is_normalized, caffe_semantics):
    one, other, pixel = in_order(one), in_order(other), 0 if is_normalized else 1
    common = [*map(max, one[:2], other[:2]), *map(min, one[2:], other[2:])]
    if common[0] > common[2] or common[1] > common[3]:
        common = [0, 0, 0, 0]

    def area(box, extra):
        return (box[2] - box[0] + extra) * (box[3] - box[1] + extra)

    shared = area(common, pixel * caffe_semantics)
    return float(np.float32(shared / (area(one, pixel) + area(other, pixel) - shared))) if shared else 0.0


def tensorrt_nms(boxes, scores, **given):
    most, overlap = given["keepTopK"], float(np.float32(given["iouThreshold"]))
    counts, table = np.zeros(len(scores), np.int32), np.tile([0, 0, 0, 0, 0, -1.0], (len(scores), most, 1))
    rules = given.get("isNormalized", 1), given.get("caffeSemantics", 1)
    for image, rows in enumerate(scores.reshape(scores.shape[:3]).astype(np.float64)):
        pool = []
        for label in sorted(set(range(given["numClasses"])) - {given["backgroundLabelId"]}):
            passing, kept = np.flatnonzero(rows[:, label] > np.float32(given["scoreThreshold"])), []
            for anchor in sorted(passing, key=lambda at: -rows[at, label])[: given["topK"]]:
                box = box_for(boxes, image, anchor, label)
                if all(tensorrt_iou(rival[:4], box, *rules) <= overlap for rival in kept):
                    kept.append([*box, rows[anchor, label], label])
            pool += kept
        best = sorted(pool, key=lambda row: -row[4])[:most]
        counts[image], table[image, : len(best)] = len(best), np.reshape(best, (-1, 6))
    corners = table[..., :4].clip(0, 1) if given.get("clipBoxes", 1) else table[..., :4]
    return counts, *(x.astype(boxes.dtype) for x in (corners, table[..., 4], table[..., 5]))


def tensorrt_dynamic_nms(boxes, scores, **given):
    counts, *others = tensorrt_nms(boxes, scores, **given)
    return counts[:, None], *others
