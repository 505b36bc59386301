"""Whole models, before and after ``optimize``. It downloads 500 MB, and the two heads need PyTorch."""

import importlib.util
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from benchmarks import peers, zoo
from benchmarks.measuring import interleave, shown
from ort_lite import InferenceSession, graphs

Loaded = tuple[onnx.ModelProto, dict[str, Any]]


def _published(name: str) -> Callable[[], Loaded]:
    return lambda: (onnx.load(zoo.BY_NAME[name].path()), zoo.BY_NAME[name].inputs())


def _exported(layers: Any, forward: Callable[..., Any], **feeds: Any) -> Loaded:
    import torch

    class Head(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers = layers

        def forward(self, *inputs: Any) -> Any:
            return forward(self.layers, *inputs)

    inputs = tuple(map(torch.from_numpy, feeds.values()))
    return torch.onnx.export(
        Head().eval(), inputs, input_names=list(feeds), opset_version=18, verbose=False
    ).model_proto, feeds


def _fast_rcnn_head() -> Loaded:
    import torch
    from torch import nn

    def forward(layers: Any, features: Any, rois: Any) -> Any:
        # The node that torchvision's roi_pool is exported as.
        attributes = {"pooled_shape": [7, 7], "spatial_scale": 1 / 16}
        pooled = torch.onnx.ops.symbolic(
            "MaxRoiPool", [features, rois], attributes, dtype=torch.float32, shape=(300, 256, 7, 7), version=18
        )
        return layers(pooled.flatten(1)).log_softmax(1)

    generator = np.random.default_rng(0)
    corners = generator.uniform(0, 300, (300, 2))
    rois = np.hstack([np.zeros((300, 1)), corners, corners + generator.uniform(32, 400, (300, 2))]).astype(np.float32)
    layers = nn.Sequential(nn.Linear(256 * 49, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 21))
    return _exported(layers, forward, features=generator.random((1, 256, 38, 50), np.float32), rois=rois)


def _segmentation_head() -> Loaded:
    from torch import nn

    layers = nn.Sequential(
        nn.Conv2d(256, 128, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(128, 21, 1),
        nn.Upsample(scale_factor=8, mode="bilinear"),
        nn.LogSoftmax(1),
    )
    return _exported(
        layers, lambda head, x: head(x), features=np.random.default_rng(0).random((1, 256, 64, 64), np.float32)
    )


def _measure(name: str, load: Callable[[], Loaded], options: Namespace) -> dict[str, Any]:
    model, feeds = load()
    rewritten = graphs.optimize(model).model
    contenders = {"before": peers.stock(model, feeds), "after": peers.ours(rewritten, feeds)}
    (expected, *_), (found, *_) = (open_peer(1)() for open_peer in contenders.values())
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
    row: dict[str, Any] = {"Model": name, "Custom nodes": len(InferenceSession(rewritten).custom_nodes())}
    for threads in options.threads:
        before, after = interleave(contenders, threads, options.rounds, patient=True).values()
        row[f"{threads} thread{'s' * (threads > 1)}"] = (
            f"{before.over(after):.2f} ({after.seconds * 1e3:.0f} ms ± {after.spread:.0%})"
        )
    return row


def models(options: Namespace) -> list[dict[str, Any]]:
    chosen: list[Any] = [
        ("MiniLM, optimize", _published("minilm")),
        ("piper en_US-ljspeech-medium, optimize", _published("piper")),
        ("Kokoro, optimize", _published("kokoro")),
    ]
    if importlib.util.find_spec("torch"):
        chosen += [
            ("Fast R-CNN head, optimize", _fast_rcnn_head),
            ("Segmentation head, optimize", _segmentation_head),
        ]
    return [_measure(name, load, options) for name, load in shown(chosen, "Models") if options.only in name]
