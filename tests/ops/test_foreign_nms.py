"""The operators that suppress boxes, on each path."""

import math

import nms_definitions as definitions
import numpy as np
import pytest
from onnx.helper import make_node as node

from ort_lite import InferenceSession, LoadError, graphs
from ort_lite._library.kernel_choice import kernels_of
from ort_lite.export import export_library
from support import IS_SOAK, assert_same, declared, f32, model_of, node_model, quiet_options, stock, swept

EFFICIENT, BATCHED, ROTATED = "TRT::EfficientNMS_TRT", "mmdeploy::TRTBatchedNMS", "mmdeploy::NMSRotated"
DEFINITIONS = {EFFICIENT: definitions.efficient_nms, BATCHED: definitions.batched_nms, ROTATED: definitions.rotated_nms}
FIXED, DYNAMIC = "BatchedNMS_TRT", "TRT::BatchedNMSDynamic_TRT"
DEFINITIONS |= {FIXED: definitions.tensorrt_nms, DYNAMIC: definitions.tensorrt_dynamic_nms}
OUTPUTS = {EFFICIENT: 4, BATCHED: 3, ROTATED: 1, FIXED: 4, DYNAMIC: 4}
THRESHOLDS = {"score_threshold": 0.25, "iou_threshold": 0.5}
PLUGIN = {"shareLocation": 1, "backgroundLabelId": -1, "numClasses": 3, "topK": 100, "keepTopK": 20}
PLUGIN |= {"scoreThreshold": 0.25, "iouThreshold": 0.5}
USUAL = {
    FIXED: PLUGIN,
    DYNAMIC: PLUGIN,
    EFFICIENT: {**THRESHOLDS, "max_output_boxes": 20},
    BATCHED: {**THRESHOLDS, "keep_topk": 20, "topk": -1, "background_label_id": -1, "clip_boxes": 0, "return_index": 1},
    ROTATED: THRESHOLDS,
}
# A kernel takes seconds to compile, so `make test` has only those of the models as exporters write them.
COMPILED, CHECKED = swept([], ["compiled", "checked"])
SESSIONS = pytest.mark.parametrize("path", ["numpy", COMPILED, CHECKED])
PATHS = pytest.mark.parametrize("path", ["numpy", COMPILED, "standard", CHECKED])
ROUNDS = 400 if IS_SOAK else 12


def run(title, inputs, path, outputs=None, opset=11, shapes="dynamic", threads=1, **attributes):
    model, feeds = node_model(title, inputs, outputs or OUTPUTS[title], shapes, opset, **USUAL[title] | attributes)
    if path == "standard":
        return stock(graphs.lower(model).model).run(None, feeds)
    settings = {"host": path} if path == "extensions" else {"kernels": path}
    return InferenceSession(model, quiet_options(threads), **settings).run(None, feeds)


def check(title, inputs, path, opset=11, threads=1, **attributes):
    """Only what passes through exp may be rounded differently."""
    expected = DEFINITIONS[title](*inputs, **USUAL[title] | attributes)
    is_exact = not (attributes.get("score_activation") or (attributes.get("box_coding") and len(inputs) == 3))
    for found, wanted in zip(
        run(title, inputs, path, opset=opset, threads=threads, **attributes), expected, strict=True
    ):
        if is_exact or wanted.dtype.kind == "i":
            np.testing.assert_array_equal(found, wanted, strict=True)
        else:
            np.testing.assert_allclose(found, wanted, 2 * np.finfo(wanted.dtype).eps, 1e-5, strict=True)
    return expected


def grid_boxes(random, *shape, span=12):
    """Small whole numbers, so that many overlaps equal a threshold. Some are empty, and some flipped."""
    starts = random.integers(0, span, (*shape, 2))
    return f32(np.concatenate([starts, starts + random.integers(-1, 8, (*shape, 2))], -1))


def tied_scores(random, *shape):
    return f32(random.choice([-1, -0.0, 0, 0.125, 0.25, 0.25, 0.5, 0.75, 0.875, 1, 3], shape))


def rotated_boxes(random, *shape, span=30):
    return f32(random.uniform([0, 0, 1, 1, -7], [span, span, 14, 14, 7], (*shape, 5)))


def efficient_case(random, has_anchors):
    images, count, classes = (int(random.integers(1, top)) for top in (4, 70, 6))
    layout = [(), (1,), (classes,)][random.integers(3)]
    inputs = [grid_boxes(random, images, count, *layout), tied_scores(random, images, count, classes)]
    inputs[1] = inputs[1][..., None] if random.integers(2) else inputs[1]
    attributes = {flag: int(random.integers(2)) for flag in ("score_activation", "box_coding", "class_agnostic")}
    attributes |= {"score_threshold": random.choice([0, 0.25, 0.5]), "iou_threshold": random.choice([0.25, 0.5, 1, 2])}
    attributes |= {"max_output_boxes": random.choice([1, 17, 400]), "background_class": random.integers(-1, 3)}
    if has_anchors:
        inputs.append(grid_boxes(random, random.choice([1, images]), count))
        if attributes["box_coding"]:
            inputs[0] = f32(random.normal(0, 0.5, inputs[0].shape))
    return inputs, attributes


@PATHS
@pytest.mark.parametrize(
    ("dtype", "has_anchors"),
    [(np.float32, False), *(pytest.param(dtype, True, marks=pytest.mark.sweep) for dtype in (np.float32, np.float16))],
)
def test_efficient_nms_follows_its_definition(path, dtype, has_anchors):
    if path == "checked" and dtype == np.float16:
        pytest.skip("float32 takes the same indices")
    random = np.random.default_rng(0)
    for turn in range(ROUNDS):
        inputs, attributes = efficient_case(random, has_anchors)
        check(EFFICIENT, [x.astype(dtype) for x in inputs], path, opset=(11, 12, 13, 21)[turn % 4], **attributes)


@PATHS
def test_batched_nms_follows_its_definition(path):
    random = np.random.default_rng(1)
    for turn in range(ROUNDS):
        images, count, classes = (int(random.integers(1, top)) for top in (4, 70, 6))
        boxes = grid_boxes(random, images, count, random.choice([1, classes])) / 8 - 0.5
        attributes = {
            "score_threshold": random.choice([-2, 0, 0.25]),
            "iou_threshold": random.choice([0, 0.25, 0.5, 2]),
        }
        attributes |= {"topk": random.choice([-1, 0, 5, 1000]), "keep_topk": random.choice([1, 17, 400])}
        attributes |= {"background_label_id": random.integers(-1, 3), "clip_boxes": random.integers(2)}
        inputs = [boxes, tied_scores(random, images, count, classes)]
        check(BATCHED, inputs, path, opset=(11, 12, 13, 21)[turn % 4], num_classes=classes, **attributes)


@PATHS
@pytest.mark.parametrize(
    ("title", "dtype"), [(FIXED, np.float32), pytest.param(DYNAMIC, np.float16, marks=pytest.mark.sweep)]
)
def test_tensorrts_batched_nms_follows_its_definition(path, title, dtype):
    if path == "checked" and dtype == np.float16:
        pytest.skip("float32 takes the same indices")
    random = np.random.default_rng(9)
    for turn in range(ROUNDS):
        images, count, classes = (int(random.integers(1, top)) for top in (4, 70, 6))
        attributes = {flag: int(random.integers(2)) for flag in ("shareLocation", "clipBoxes")}
        attributes |= {"isNormalized": int(turn % 3 == 0), "caffeSemantics": turn % 2, "numClasses": classes}
        attributes |= {"scoreThreshold": random.choice([0, 0.25]), "iouThreshold": random.choice([0, 0.25, 0.5, 2])}
        attributes |= {"topK": random.choice([5, 1000]), "keepTopK": random.choice([1, 17, 400])}
        attributes |= {"backgroundLabelId": random.integers(-1, 3)}
        boxes = grid_boxes(random, images, count, 1 if attributes["shareLocation"] else classes) / random.choice([1, 8])
        scores = tied_scores(random, images, count, classes, *[1] * random.integers(2))
        check(title, [boxes.astype(dtype), scores.astype(dtype)], path, opset=(11, 12, 13, 21)[turn % 4], **attributes)


@PATHS
@pytest.mark.parametrize(
    ("is_normalized", "caffe_semantics", "other", "overlap"),
    [
        (1, 1, [3, 1, 1, 0], 2 / 3),
        (0, 1, [1, 0, 3, 1], 6 / 8),
        (0, 0, [1, 0, 3, 1], 2 / 12),
        (0, 1, [9, 0, 9, 1], 1 / 9),
    ],
)
def test_tensorrts_overlaps_worked_by_hand(path, is_normalized, caffe_semantics, other, overlap):
    inputs = [f32([[[[0, 0, 3, 1]], [other]]]), f32([[[0.9], [0.8]]])]
    attributes = {"numClasses": 1, "isNormalized": is_normalized, "caffeSemantics": caffe_semantics}
    counts = [run(FIXED, inputs, path, iouThreshold=overlap + step, **attributes)[0] for step in (-1e-4, 1e-4)]
    assert_same(counts, np.int32([[1], [2]]))


@pytest.mark.parametrize("opset", [9, 13])
def test_two_of_tensorrts_nodes_whose_counts_are_declared_as_columns(opset):
    random = np.random.default_rng(10)
    feeds = {"boxes": grid_boxes(random, 2, 40, 1), "scores": tied_scores(random, 2, 40, 3)}
    attributes = PLUGIN | {"isNormalized": 0, "clipBoxes": 0, "scoreBits": 16, "plugin_version": "1"}
    nodes = [node(FIXED, list(feeds), list(names), **attributes) for names in ("nbsc", "NBSC")]
    outputs = [declared("n", np.int32, [2, 1]), *(declared(name, np.float32) for name in "bSC")]
    model = model_of(nodes, feeds, outputs, opset=opset)
    for session in (InferenceSession(model, kernels="numpy"), stock(graphs.repair(model).model)):
        for pair in zip(session.run(None, feeds), DEFINITIONS[FIXED](*feeds.values(), **attributes), strict=True):
            assert_same(*pair)


@SESSIONS
def test_rotated_nms_follows_its_definition(path):
    random = np.random.default_rng(2)
    for _ in range(ROUNDS // 2):
        images, count, classes = (int(random.integers(1, top)) for top in (3, 70, 4))
        inputs = [rotated_boxes(random, images, count), tied_scores(random, images, classes, count)]
        overlap, lowest = random.choice([0, 0.1, 0.3]), random.choice([-2, 0, 0.25])
        check(ROTATED, inputs, path, iou_threshold=overlap, score_threshold=lowest)


@PATHS
def test_an_overlap_and_a_score_equal_to_their_thresholds(path):
    boxes, scores = f32([[[[0, 0, 2, 2]], [[0, 0, 2, 1]], [[5, 5, 6, 6]]]]), f32([[[0.9], [0.8], [0.25]]])
    assert_same(run(EFFICIENT, [boxes, scores], path, max_output_boxes=3)[2], f32([[0.9, 0.25, 0]]))
    assert_same(run(BATCHED, [boxes, scores], path, keep_topk=3)[0][..., 4], f32([[0.9, 0.8, 0]]))


@SESSIONS
@pytest.mark.parametrize(
    ("one", "other", "overlap"),
    [
        ([0, 0, 2, 2, 0], [0, 0, 2, 2, math.pi / 4], 1 / math.sqrt(2)),  # they share a regular octagon
        ([3, 4, 6, 2, 0.3], [3, 4, 6, 2, 0.3], 1),
        ([3, 4, 6, 2, 0.3], [3, 4, 2, 6, 0.3 + math.pi / 2], 1),
        ([3, 4, 6, 2, 0.3], [3, 4, 6, 2, 0.3 + math.pi / 2], 4 / 20),
        ([0, 0, 8, 8, 1], [1, 0, 2, 1, 2], 2 / 64),
        ([0, 0, 5, 1, math.atan2(4, 3)], [1.5, 2, 5, 1, math.atan2(4, 3)], 1 / 3),  # the angle turns x towards y
        ([1e6, 1e6, 2, 2, 0], [1e6 + 1, 1e6, 2, 2, 0], 1 / 3),
        ([8, 5, 13, 5, -1.6], [5, 6, 13, 7, 1.3], 0.30541),  # these three are from torchvision's box_iou
        ([8, 5, 13, 5, -1.6], [1, 4, 11, 3, 0.5], 0.01275),
        ([8, 5, 13, 5, -1.6], [3, 2, 11, 5, -2.7], 0.13184),
        ([0, 0, 2, 2, 0], [2, 0, 2, 2, 0], 0),
        ([0, 0, 9, 1, 0.8], [2, -2, 9, 1, 0.8], 0),
        ([0, 0, 0, 0, 0], [0, 0, 0, 0, 0], 0),
    ],
)
def test_rotated_overlaps_from_geometry(path, one, other, overlap):
    def survivors(threshold):
        scores = f32([[[0.9, 0.8], [0.8, 0.9]]])
        return len(run(ROTATED, [f32([[one, other]]), scores], path, iou_threshold=threshold)[0]) / 2

    assert survivors(overlap + 1e-5 if 0 < overlap < 1 else float(overlap)) == 2
    assert overlap == 0 or survivors(overlap - 1e-5) == 1


@PATHS
def test_it_keeps_what_torchvision_keeps(path):
    """From ``torchvision.ops.batched_nms`` 0.29."""
    boxes = [[8, 5, 15, 12], [6, 8, 13, 15], [5, 6, 12, 15], [7, 2, 16, 10], [0, 2, 8, 10], [2, 7, 8, 16]]
    boxes += [[8, 0, 15, 6], [4, 7, 13, 12], [1, 7, 10, 15], [1, 4, 6, 9], [7, 2, 14, 7], [3, 2, 8, 9]]
    boxes += [[6, 2, 15, 9], [8, 4, 17, 13]]
    scores = [23, 28, 11, 26, 5, 2, 25, 7, 22, 17, 13, 12, 24, 14, 19, 1, 3, 8, 10, 4, 16, 27, 20, 6, 15, 21, 9, 18]
    inputs = [f32(boxes).reshape(1, 14, 1, 4), f32(scores).reshape(1, 14, 2)]
    expected = f32([[28, 27, 26, 25, 24, 22, 19, 17, 13, 12, 0]])
    assert_same(run(EFFICIENT, inputs, path, iou_threshold=0.37, max_output_boxes=11)[2], expected)
    assert_same(run(BATCHED, inputs, path, iou_threshold=0.37, keep_topk=11)[0][..., 4], expected)


@pytest.mark.parametrize("opset", [9, 10, 11, 12])
def test_as_yolov7_exports_it(opset):
    random = np.random.default_rng(6)
    feeds = {"boxes": grid_boxes(random, 1, 40), "scores": tied_scores(random, 1, 40, 3)}
    written = {"background_class": [-1], "box_coding": [1], "score_activation": 0, "plugin_version": "1"}
    nms = node("EfficientNMS_TRT", list(feeds), list("nbsc"), domain="TRT", **USUAL[EFFICIENT], **written)
    types, sizes = [np.int32, np.float32, np.float32, np.int32], ["1 1", "1 20 4", "1 20", "1 20"]
    outputs = [declared(name, dtype, dims.split()) for name, dtype, dims in zip("nbsc", types, sizes, strict=True)]
    model = model_of([nms], feeds, outputs, opset=opset)
    expected = definitions.efficient_nms(*feeds.values(), **USUAL[EFFICIENT], box_coding=1)
    for session in (InferenceSession(model, kernels="compiled", fallback=False), stock(graphs.repair(model).model)):
        for pair in zip(session.run(None, feeds), expected, strict=True):
            assert_same(*pair)


@pytest.mark.parametrize("is_output", [False, True])
def test_as_mmdeploy_exports_it(is_output):
    """It declares what its stand-in gave: int64 labels, and no more rows than anchors."""
    random = np.random.default_rng(7)
    feeds = {"boxes": grid_boxes(random, 2, 15, 1), "scores": tied_scores(random, 2, 15, 3)}
    attributes = USUAL[BATCHED] | {"return_index": 0, "num_classes": 3, "is_normalized": 0, "topk": 5000}
    nodes = [
        node("TRTBatchedNMS", list(feeds), ["dets", "labels"], domain="mmdeploy", **attributes),
        node("Add", ["labels", "one"], ["from_one"]),
        node("Shape", ["labels"], ["rows"]),
    ]
    outputs = [declared("dets", np.float32, [2, 15, 5]), declared("from_one", np.int64), declared("rows", np.int64)]
    model = model_of(nodes, feeds, outputs, {"one": np.int64(1)}, opset=11)
    (model.graph.output if is_output else model.graph.value_info).append(declared("labels", np.int64, [2, 15]))
    detections, labels, _ = definitions.batched_nms(*feeds.values(), **attributes)
    expected = [detections, labels + np.int64(1), np.array([2, 20]), *[labels.astype(np.int64)] * is_output]
    with pytest.warns(UserWarning, match="declared as int64"):
        mended = InferenceSession(model, kernels="compiled")
    for session in (mended, stock(graphs.repair(model).model)):
        for pair in zip(session.run(None, feeds), expected, strict=True):
            assert_same(*pair)


@PATHS
def test_only_the_best_5000_are_candidates(path):
    boxes, scores = np.tile(f32([0, 0, 1, 1]), (1, 5004, 1)), f32(np.linspace(0.9, 0.5, 5004)).reshape(1, -1, 1)
    boxes[0, 4999:] += f32(np.arange(2, 12, 2))[:, None]
    assert_same(run(EFFICIENT, [boxes, scores], path, max_output_boxes=3)[2][0], f32([*scores[0, [0, 4999], 0], 0]))


@pytest.mark.sweep
@pytest.mark.parametrize("path", ["compiled", CHECKED])
@pytest.mark.parametrize("order", ["shuffled", "rising", "equal"])
def test_more_scores_than_one_task_searches(path, order):
    random = np.random.default_rng(3)
    boxes, scores = grid_boxes(random, 2, 7001, 1, span=4), f32(random.random((2, 7001, 41)))
    scores = {"shuffled": scores, "rising": np.sort(scores, None).reshape(scores.shape), "equal": scores * 0 + 1}[order]
    table = {"class_agnostic": 1, "iou_threshold": 0.1, "max_output_boxes": 5000, "background_class": 3}
    for title, attributes in [(EFFICIENT, table), (BATCHED, {"topk": 30, "keep_topk": 900, "iou_threshold": 0.1})]:
        found, expected = (run(title, [boxes, scores], way, threads=3, **attributes) for way in (path, "standard"))
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)


@PATHS
def test_nan_is_no_candidate_and_overlaps_nothing(path):
    boxes = f32([[[[0, 0, 2, 2]], [[0, np.nan, 2, 2]], [[0, 0, np.inf, 2]], [[0, 0, 2, 2]], [[0, 0, 2, 2]]]])
    scores = f32([[[np.nan], [np.inf], [0.8], [0.7], [0.6]]])
    _, best, score, _ = run(EFFICIENT, [boxes, scores], path, max_output_boxes=4)
    expected = f32([[*boxes[0, at, 0], scores[0, at, 0]] for at in (1, 2, 3)] + [[0] * 5])
    assert_same(np.column_stack([best[0], score[0]]), expected)
    assert_same(run(BATCHED, [boxes, scores], path, keep_topk=4)[0][0], expected)


@PATHS
@pytest.mark.parametrize("shape", [(2, 5, 3), (2, 0, 3), (0, 5, 3)])
def test_nothing_to_find(path, shape):
    images, count, classes = shape
    for title, attributes in [(EFFICIENT, {}), (BATCHED, {}), (FIXED, {}), (FIXED, {"isNormalized": 0})]:
        check(title, [np.ones((images, count, 1, 4), np.float32), np.zeros(shape, np.float32)], path, **attributes)
    if path != "standard":
        check(ROTATED, [np.ones((images, count, 5), np.float32), np.zeros((images, classes, count), np.float32)], path)


@pytest.mark.parametrize("path", ["numpy", "compiled", "standard", pytest.param("extensions", marks=pytest.mark.sweep)])
def test_batched_nms_without_its_index(path):
    random = np.random.default_rng(4)
    inputs = [grid_boxes(random, 2, 30, 1), tied_scores(random, 2, 30, 3)]
    expected = definitions.batched_nms(*inputs, **USUAL[BATCHED])[:2]
    for pair in zip(run(BATCHED, inputs, path, outputs=2, return_index=0), expected, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize(("path", "shapes"), [("numpy", "unknown"), ("compiled", "unknown"), ("compiled", "static")])
@pytest.mark.parametrize(
    ("title", "sizes", "attributes", "message"),
    [
        (EFFICIENT, [(1, 5, 4), (1, 6, 2)], {}, r"boxes has the shape \[1, 5, 4\].*scores of shape \[1, 6, 2\]"),
        (EFFICIENT, [(1, 5, 3, 4), (1, 5, 2)], {}, "boxes has the shape"),
        (EFFICIENT, [(2, 5, 4), (1, 5, 2)], {}, "boxes has the shape"),
        (EFFICIENT, [(1, 5, 4), (1, 5, 0)], {}, "must have a class"),
        (EFFICIENT, [(5, 4), (1, 5, 2)], {}, "boxes has the shape"),
        (EFFICIENT, [(1, 5, 4), (1, 5, 2, 2)], {}, "scores has the shape"),
        (EFFICIENT, [(1, 5, 4), (1, 5, 2)], {"max_output_boxes": 0}, "max_output_boxes is 0"),
        (EFFICIENT, [(1, 5, 4), (1, 5, 2)], {"iou_threshold": 0.0}, "iou_threshold is 0"),
        (EFFICIENT, [(1, 5, 4), (1, 5, 2)], {"score_threshold": -1.0}, "score_threshold is -1"),
        (BATCHED, [(1, 5, 1, 5), (1, 5, 2)], {}, "boxes has the shape"),
        (BATCHED, [(1, 5, 1, 4), (1, 5, 2)], {"num_classes": 3}, "num_classes is 3"),
        (BATCHED, [(1, 5, 1, 4), (1, 5, 2)], {"keep_topk": -1}, "keep_topk is -1"),
        (FIXED, [(1, 5, 1, 4), (1, 5, 2)], {}, "numClasses is 3"),
        (FIXED, [(1, 5, 3, 4), (1, 5, 3)], {}, r"shareLocation and numClasses say \[B, A, 1, 4\]"),
        (FIXED, [(1, 5, 1, 4), (1, 5, 3)], {"keepTopK": -1}, "keepTopK is -1"),
        (ROTATED, [(1, 5, 5), (1, 5, 2)], {}, r"must be \[B, A, 5\] and \[B, K, A\]"),
        (ROTATED, [(1, 5, 5), (1, 2, 5)], {"iou_threshold": -0.5}, "iou_threshold is -0.5"),
    ],
)
def test_bad_nodes_are_refused(path, shapes, title, sizes, attributes, message):
    with pytest.raises(Exception, match=message):
        run(title, [np.ones(size, np.float32) for size in sizes], path, shapes=shapes, **attributes)


@pytest.mark.parametrize("sizes", [(3, 5, 4), (1, 4, 4), (5, 4)])
def test_bad_anchors_are_refused(sizes):
    with pytest.raises(Exception, match="anchors has the shape"):
        run(EFFICIENT, [np.ones(size, np.float32) for size in [(2, 5, 4), (2, 5, 2), sizes]], "numpy")


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("title", ["::EfficientNMS_TRT", BATCHED, ROTATED])
def test_exported(title, tmp_path):
    random, kind = np.random.default_rng(5), title if title in USUAL else EFFICIENT
    inputs = [grid_boxes(random, 2, 30, 1), tied_scores(random, 2, 30, 30)]
    inputs[0] = rotated_boxes(random, 2, 30) if kind == ROTATED else inputs[0]
    as_lists = {name: [value] for name, value in USUAL[kind].items()}
    model, feeds = node_model(title, inputs, 2 if kind == BATCHED else OUTPUTS[kind], opset=9, **as_lists)
    export_library(model, tmp_path / "nms.so", cpu="native")
    found = stock(model, tmp_path / "nms.so").run(None, feeds)
    for pair in zip(found, DEFINITIONS[kind](*inputs, **USUAL[kind])[: len(found)], strict=True):
        assert_same(*pair)


@pytest.mark.slow
@pytest.mark.sweep
def test_a_library_wins_but_cannot_share_its_domain(tmp_path):
    random = np.random.default_rng(8)
    rotated, _ = node_model(ROTATED, [rotated_boxes(random, 1, 3), tied_scores(random, 1, 1, 3)], **USUAL[ROTATED])
    batched, _ = node_model(BATCHED, [grid_boxes(random, 1, 3, 1), tied_scores(random, 1, 3, 1)], 3, **USUAL[BATCHED])
    export_library(rotated, tmp_path / "nms.so", cpu="native")
    options = quiet_options()
    options.register_custom_ops_library(str(tmp_path / "nms.so"))
    assert InferenceSession(rotated, options).custom_nodes() == []
    with pytest.raises(LoadError, match="make new options without that library"):
        InferenceSession(batched, options)


def test_lower_points_to_repair_below_opset_11():
    with pytest.raises(ValueError, match="needs opset 11, to which `repair` converts opset 10"):
        run(EFFICIENT, [np.ones((1, 2, 4), np.float32), np.ones((1, 2, 1), np.float32)], "standard", opset=10)


def test_export_warns_of_a_declaration_that_no_library_can_meet():
    model, _ = node_model(BATCHED, [np.ones((1, 2, 1, 4), np.float32), f32([[[1], [1]]])], 2, **USUAL[BATCHED])
    model.graph.output[1].CopyFrom(declared("y1", np.int64))
    with pytest.warns(UserWarning, match="y1: it is declared as int64, but is int32"):
        assert kernels_of(model)
