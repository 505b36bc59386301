"""``ort-lite demo``."""

import functools
import statistics
from argparse import Namespace
from typing import Any

import numpy as np
import onnx
import onnxruntime

from ort_lite import InferenceSession, graphs, ops
from ort_lite._cli.display import duration_text, print_table
from ort_lite._cli.timing import time_calls

_HEIGHT, _WIDTH, _CHANNELS, _PROPOSALS, _KEPT, _CLASSES = 38, 50, 256, 300, 200, 21
_TOLERANCE = 1e-4


def _detection_head(generator: np.random.Generator) -> onnx.ModelProto:
    """Pools the chosen proposals, and gives each one's class scores and box corrections."""
    graph = graphs.Graph("detection head")
    features = graph.input("features", np.float32, [1, _HEIGHT, _WIDTH, _CHANNELS])
    boxes = graph.call(
        ops.gather, graph.input("proposals", np.float32, ["proposals", 5]), graph.input("keep", np.int64, ["kept"])
    )
    pooled = graph.call(ops.roi_pooling, features, boxes, pooled_h=7, pooled_w=7, scale=1 / 16, box_order="xyxy")
    powered = graph.call(ops.pow_fusion, pooled, np.float32(2.4), scale=0.5, shift=0.25)  # generalized-mean pooling
    summary = graph.call("ReduceMean", powered, [1, 2], keepdims=0)
    class_weights, box_weights = (
        generator.normal(0, 0.1, (_CHANNELS, size)).astype(np.float32) for size in (_CLASSES, 4)
    )
    graph.output("scores", graph.call(ops.log_softmax, graph.call("MatMul", summary, class_weights)))
    for name, correction in zip(
        "xywh", graph.call(ops.unstack, graph.call("MatMul", summary, box_weights), axis=1), strict=True
    ):
        graph.output(f"d{name}", correction)
    return graph.model()


def _inputs(generator: np.random.Generator) -> dict[str, Any]:
    corners = generator.uniform(0, 16 * np.array([_WIDTH, _HEIGHT]) - 200, (_PROPOSALS, 2))
    proposals = np.hstack([np.zeros((_PROPOSALS, 1)), corners, corners + generator.uniform(32, 200, corners.shape)])
    return {
        "features": generator.random((1, _HEIGHT, _WIDTH, _CHANNELS), np.float32),
        "proposals": proposals.astype(np.float32),
        "keep": generator.permutation(_PROPOSALS)[:_KEPT],
    }


def demo(options: Namespace) -> None:
    generator = np.random.default_rng(0)
    model, feeds = _detection_head(generator), _inputs(generator)
    ours = functools.partial(InferenceSession, model, threads=options.threads)
    nodes = ours().custom_nodes()
    print_table(
        "A detection head with every built-in operator",
        ["operator", "path"],
        ((node.op_type, node.path) for node in nodes),
    )
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads or 0
    standard = functools.partial(onnxruntime.InferenceSession, graphs.lower(model).model.SerializeToString(), settings)
    pairs = zip(ours().run(None, feeds), standard().run(None, feeds), strict=True)
    difference = np.max([np.abs(found - expected).max() for found, expected in pairs])
    if not difference <= _TOLERANCE:
        raise RuntimeError(f"the results differ from those of the standard operators by {difference:.2g}")
    durations: dict[Any, list[float]] = {standard: [], ours: []}
    for open_session in [standard, ours] * 3:  # one session at a time: an idle pool spins
        durations[open_session] += time_calls(functools.partial(open_session().run, None, feeds), 0.15)
    slow, fast = map(statistics.median, durations.values())
    rows = [("standard operators", duration_text(slow), "1.0"), ("ort-lite", duration_text(fast), f"{slow / fast:.1f}")]
    print_table(f"The results match to {difference:.1g}. Time a run:", ["model", "median", "speed"], rows)
