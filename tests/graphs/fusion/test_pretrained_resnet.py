"""A pretrained ResNet-18, fused, against the stock runtime on a photograph."""

import json
import math
import os
from pathlib import Path

import numpy as np
import pytest

from ort_lite import InferenceSession, graphs
from support import stock

MILITARY_UNIFORM = 652  # ImageNet's class for the portrait of Grace Hopper


def read_safetensors(path):
    """The length of a JSON header, the header, and the data."""
    content = Path(path).read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    entries = {name: found for name, found in json.loads(content[8:start]).items() if found.get("dtype") == "F32"}
    return {
        name: np.frombuffer(content, "<f4", math.prod(x["shape"]), start + x["data_offsets"][0]).reshape(x["shape"])
        for name, x in entries.items()
    }


def resnet18(weights):
    graph = graphs.Graph()
    call = graph.call

    def layer(x, convolution, normalization, stride=1):
        filters = weights[f"{convolution}.weight"]
        y = call("Conv", x, filters, strides=[stride] * 2, pads=[filters.shape[-1] // 2] * 4)
        parts = ("weight", "bias", "running_mean", "running_var")
        return call("BatchNormalization", y, *(weights[f"{normalization}.{part}"] for part in parts))

    x = call("Relu", layer(graph.input("x", np.float32, ["batch", 3, "height", "width"]), "conv1", "bn1", 2))
    x = call("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{position}" for stage in (1, 2, 3, 4) for position in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = layer(call("Relu", layer(x, f"{block}.conv1", f"{block}.bn1", stride)), f"{block}.conv2", f"{block}.bn2")
        shortcut = x if stride == 1 else layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = call("Relu", call("Add", y, shortcut))
    features = call("Flatten", call("GlobalAveragePool", x))
    graph.output("scores", call("Gemm", features, weights["fc.weight"], weights["fc.bias"], transB=1))
    return graph.model()


def portraits(*sizes):
    """A batch of the picture and its mirror image, at each width and height."""
    from matplotlib.cbook import get_sample_data
    from PIL import Image

    picture = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False))
    for size in sizes:
        pixels = (np.asarray(picture.resize(size)) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        yield np.ascontiguousarray(np.stack([pixels, pixels[:, ::-1]]).transpose(0, 3, 1, 2), np.float32)


@pytest.mark.slow
def test_it_gives_the_stock_runtimes_answers():
    if "resnet" not in os.environ.get("ORT_LITE_DOWNLOADS", "").split(","):
        pytest.skip("it downloads a model; set ORT_LITE_DOWNLOADS=resnet and install the bench extra")
    from huggingface_hub import hf_hub_download

    model = resnet18(read_safetensors(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    session, plain = InferenceSession(model, fuse=True), stock(model)
    assert sum(len(record.replaced) for record in session.custom_nodes()) >= 20
    for x in portraits((224, 224), (243, 285)):
        (found,), (expected,) = (one.run(None, {"x": x}) for one in (session, plain))
        np.testing.assert_allclose(found, expected, 0, 2e-5 * abs(expected).max())
        assert (found.argsort(1)[:, -3:] == MILITARY_UNIFORM).any(1).all()
