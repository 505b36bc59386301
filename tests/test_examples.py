import os
import runpy

import numpy as np
import pytest
from onnx.helper import make_node as node

from ort_lite import InferenceSession, graphs
from support import ROOT, f32, model_of, node_model, python, stock

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def efficient_nms():
    return runpy.run_path(str(EXAMPLES / "efficient_nms.py"))["efficient_nms"]


def detect(boxes, scores, **attributes):
    attributes = {
        "score_threshold": 0.3,
        "iou_threshold": 0.4,
        "max_output_boxes": 500,
        "plugin_version": "1",
    } | attributes
    model, feeds = node_model("TRT::EfficientNMS_TRT", [boxes, scores], 4, **attributes)
    return InferenceSession(model).run(None, feeds)


def test_a_detector_goes_from_stubs_to_a_run():
    nodes = [
        node("Sigmoid", ["logits"], ["scores"]),
        node("EfficientNMS_TRT", ["boxes", "scores"], list("nbsc"), domain="TRT2", max_output_boxes=9),
    ]
    source = graphs.inspect(model_of(nodes, {"boxes": f32([[[0] * 4]]), "logits": f32([[[0]]])}, list("nbsc"))).stubs()
    assert (
        "def efficient_nms_trt(" in source
        and "max_output_boxes: int," in source
        and "does not settle the type" in source
    )


@pytest.mark.parametrize("box_coding", [0, 1])
def test_efficient_nms_keeps_what_the_standard_operator_keeps(efficient_nms, box_coding):
    generator = np.random.default_rng(0)
    starts, sizes = f32(generator.uniform(0, 50, (2, 2, 150, 2))) + 5
    boxes = np.concatenate([starts, sizes if box_coding else starts + sizes], -1)
    corners = np.concatenate([starts - sizes / 2, starts + sizes / 2], -1) if box_coding else boxes
    scores = f32(generator.random((2, 150, 3)))
    inputs = [boxes, scores.transpose(0, 2, 1).copy(), np.array([500]), f32([0.4]), f32([0.3])]
    standard, feeds = node_model("NonMaxSuppression", inputs, center_point_box=box_coding)
    (chosen,) = stock(standard).run(None, feeds)
    counts, best_boxes, best_scores, classes = detect(boxes, scores, box_coding=box_coding, background_class=1)
    for image, (count,) in enumerate(counts):
        expected = sorted(
            ((scores[image, box, label], label, box) for at, label, box in chosen if at == image and label != 1),
            reverse=True,
        )
        assert list(zip(best_scores[image, :count], classes[image, :count], strict=True)) == [
            row[:2] for row in expected
        ]
        np.testing.assert_array_equal(best_boxes[image, :count], corners[image, [row[2] for row in expected]])
        assert 20 < count < 200 and not best_scores[image, count:].any()


def test_efficient_nms_options(efficient_nms):
    boxes, logits = f32([[[[0, 0, 2, 2], [0, 0, 2, 2.1]]]]), f32([[[0, np.log(3)]]])
    counts, _, scores, classes = detect(boxes, logits, score_activation=1, max_output_boxes=3)
    assert (counts.tolist(), classes.tolist()) == ([[2]], [[1, 0, 0]])
    np.testing.assert_allclose(scores, [[0.75, 0.5, 0]], 1e-6)
    assert detect(boxes, logits, score_activation=1, class_agnostic=1)[0] == 1
    assert detect(boxes[:, :0], logits[:, :0])[0] == 0


@pytest.mark.parametrize(
    ("name", "expected"), [("minilm", "52 Gather nodes, compiled"), ("kokoro", "regions in place of")]
)
def test_an_example_that_downloads_a_model(name, expected):
    if name not in os.environ.get("ORT_LITE_DOWNLOADS", "").split(","):
        pytest.skip(f"it downloads a model; set ORT_LITE_DOWNLOADS={name} and install the examples extra")
    assert expected in python(str(EXAMPLES / f"{name}.py"), timeout=900).stdout
