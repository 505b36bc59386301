import os

import numpy as np
import onnx
import pytest
from onnx.helper import make_node as node

from ort_lite import graphs
from support import ROOT, f32, model_of, normal, python, stock

EXAMPLES = ROOT / "examples"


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


@pytest.mark.parametrize(
    ("name", "expected"), [("minilm", "52 Gather nodes, compiled"), ("kokoro", "regions in place of")]
)
def test_an_example_that_downloads_a_model(name, expected):
    if name not in os.environ.get("ORT_LITE_DOWNLOADS", "").split(","):
        pytest.skip(f"it downloads a model; set ORT_LITE_DOWNLOADS={name} and install the examples extra")
    assert expected in python(str(EXAMPLES / f"{name}.py"), timeout=900).stdout


ON_STOCK = """
import sys, numpy as np, onnxruntime
options = onnxruntime.SessionOptions()
options.register_custom_ops_library("./compiled/libmodel.so")
session = onnxruntime.InferenceSession("compiled/model.onnx", options)
answers = [session.run(None, {"pixels": image}) for image in np.load("images.npz").values()]
np.savez("answers.npz", *(part for answer in answers for part in answer))
assert "ort_lite" not in sys.modules
"""


@pytest.mark.sweep
def test_the_classifier_names_the_colours_of_its_flag(tmp_path):
    lines = python(str(EXAMPLES / "classify_image.py"), tmp_path / "compiled").stdout.splitlines()
    shares = {name: float(share.rstrip("%")) for share, name in map(str.split, lines)}
    white = 100 * (2 * 50 * 300 - 50 * 50) / 300**2  # the cross, in the middle square
    assert len(shares) == 5 and list(shares)[:2] == ["red", "white"] and abs(shares["white"] - white) < 2


@pytest.mark.sweep
def test_your_own_classifier_goes_from_any_image_to_answers_on_a_stock_runtime(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nodes = [node("Flatten", ["image"], ["flat"]), node("MatMul", ["flat", "w"], ["logits"])]
    inputs, weights = {"image": (np.float32, [1, 3, 16, 16])}, {"w": normal(768, 20) / 16}
    onnx.save(model_of(nodes, inputs, ["logits"], weights, opset=11), "own.onnx", save_as_external_data=True)
    sizes = [(16, 16), (1, 1), (2, 9), (37, 5), (480, 641)]
    images = [np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8) for size in sizes]
    np.savez("images.npz", *images)
    python(str(EXAMPLES / "classify_image.py"), "compiled", "--model", "own.onnx", "--size", 16)
    python(ON_STOCK)

    resize = node("Resize", ["x", "", "", "sizes"], ["y"], mode="linear")
    resizer = stock(model_of([resize], {"x": (np.float32, [1, 3, None, None])}, ["y"], {"sizes": [1, 3, 16, 16]}))
    mean, deviation = f32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    answers = iter(np.load("answers.npz").values())
    for image in images:
        side = min(image.shape[:2])
        top, left = ((length - side) // 2 for length in image.shape[:2])
        square = f32(image[top : top + side, left : left + side]).transpose(2, 0, 1)[None]
        (resized,) = resizer.run(None, {"x": square})
        odds = np.exp(((resized / 255 - mean) / deviation).ravel().astype(np.float64) @ weights["w"])
        best = np.argsort(-odds)[:5]
        assert next(answers).tolist() == best.tolist()
        np.testing.assert_allclose(next(answers), odds[best] / odds.sum(), rtol=1e-4)
