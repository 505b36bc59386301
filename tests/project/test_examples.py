import os

import pytest
from onnx.helper import make_node as node

from ort_lite import graphs
from support import ROOT, f32, model_of, python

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
