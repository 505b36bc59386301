"""``ort-lite demo``."""

import math
from argparse import Namespace
from typing import Any

import numpy as np
import onnx
import onnxruntime

from ort_lite import InferenceSession, graphs, ops
from ort_lite._cli.bench import print_times, quiet_options, time_in_turn
from ort_lite._cli.display import print_table

_HEIGHT, _WIDTH, _CHANNELS, _PROPOSALS, _KEPT, _CLASSES = 38, 50, 256, 300, 200, 21
_TOKENS, _FEATURES, _HEADS, _HIDDEN = 256, 128, 4, 384
_SIDE, _NARROW, _WIDE = 128, 32, 192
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


def _transformer_block(generator: np.random.Generator) -> onnx.ModelProto:
    """Causal attention and a gated feed-forward layer, each after an RMS normalization, as exporters write them."""
    graph = graphs.Graph("transformer block")
    call, head_size = graph.call, _FEATURES // _HEADS

    def linear(x: Any, rows: int, columns: int) -> Any:
        return call("MatMul", x, generator.normal(0, rows**-0.5, (rows, columns)).astype(np.float32))

    def normalized(x: Any) -> Any:
        mean_square = call("ReduceMean", call("Mul", x, x), [-1])
        root = call("Sqrt", call("Add", mean_square, np.float32(1e-6)))
        return call("Mul", call("Div", x, root), generator.uniform(0.5, 1.5, _FEATURES).astype(np.float32))

    def heads(x: Any, order: list[int]) -> Any:
        return call(
            "Transpose", call("Reshape", linear(x, _FEATURES, _FEATURES), [_TOKENS, _HEADS, head_size]), perm=order
        )

    tokens = graph.input("tokens", np.float32, [_TOKENS, _FEATURES])
    x = normalized(tokens)
    scores = call("Mul", call("MatMul", heads(x, [1, 0, 2]), heads(x, [1, 2, 0])), np.float32(head_size**-0.5))
    future = np.triu(np.full((_TOKENS, _TOKENS), -1e9, np.float32), 1)
    attended = call("MatMul", call("Softmax", call("Add", scores, future)), heads(x, [1, 0, 2]))
    joined = call("Reshape", call("Transpose", attended, perm=[1, 0, 2]), [_TOKENS, _FEATURES])
    mixed = call("Add", tokens, linear(joined, _FEATURES, _FEATURES))
    x = normalized(mixed)
    gate, up = linear(x, _FEATURES, _HIDDEN), linear(x, _FEATURES, _HIDDEN)
    gated = call("Mul", call("Mul", gate, call("Sigmoid", gate)), up)
    graph.output("result", call("Add", mixed, linear(gated, _HIDDEN, _FEATURES)))
    return graph.model()


def _convolutional_network(generator: np.random.Generator) -> onnx.ModelProto:
    """A stem, a residual block and an inverted one, for images of any size."""
    graph = graphs.Graph("convolutional network")
    call = graph.call

    def layer(x: Any, before: int, after: int, taps: int, groups: int = 1, stride: int = 1) -> Any:
        shape = after, before // groups, taps, taps
        weights, bias = generator.normal(0, math.prod(shape[1:]) ** -0.5, shape), generator.normal(0, 0.1, after)
        settings = {"group": groups, "strides": [stride] * 2, "pads": [taps // 2] * 4}
        return call("Conv", x, np.float32(weights), np.float32(bias), **settings)

    image = graph.input("image", np.float32, ["batch", 3, "height", "width"])
    x = call("Relu", layer(image, 3, _NARROW, 3, stride=2))
    y = call("Relu", layer(x, _NARROW, _NARROW, 3))
    x = call("Relu", call("Add", x, layer(y, _NARROW, _NARROW, 3)))
    y = call("HardSwish", layer(x, _NARROW, _WIDE, 1))
    y = call("HardSwish", layer(y, _WIDE, _WIDE, 3, groups=_WIDE))
    graph.output("features", call("GlobalAveragePool", call("Add", x, layer(y, _WIDE, _NARROW, 1))))
    return graph.model()


def _race(standard: onnx.ModelProto, ours: InferenceSession, feeds: Any, label: str, threads: int | None) -> None:
    settings = quiet_options()
    settings.intra_op_num_threads = threads or 0
    stock = onnxruntime.InferenceSession(standard.SerializeToString(), settings)
    pairs = zip(ours.run(None, feeds), stock.run(None, feeds), strict=True)
    difference = np.max([np.abs(found - expected).max() for found, expected in pairs])
    if not difference <= _TOLERANCE:
        raise RuntimeError(f"the results differ from those of the standard operators by {difference:.2g}")
    title = f"The results match to {difference:.1g}. Time a run:"
    print_times(title, ["standard operators", label], time_in_turn([stock, ours], feeds, 0.4))


def _race_fused(model: onnx.ModelProto, feeds: Any, threads: int | None) -> None:
    session = InferenceSession(model, quiet_options(), threads=threads, fuse=True)
    regions = session.custom_nodes()
    replaced = sum(len(region.replaced) for region in regions)
    print(f"A {model.graph.name}, with {replaced} nodes fused into {len(regions)} regions\n")
    _race(model, session, feeds, "fused", threads)


def demo(options: Namespace) -> None:
    generator = np.random.default_rng(0)
    head = _detection_head(generator)
    session = InferenceSession(head, quiet_options(), threads=options.threads)
    rows = ((node.op_type, node.path) for node in session.custom_nodes())
    print_table("A detection head with every built-in operator", ["operator", "path"], rows)
    _race(graphs.lower(head).model, session, _inputs(generator), "ort-lite", options.threads)

    tokens = generator.standard_normal((_TOKENS, _FEATURES), np.float32)
    _race_fused(_transformer_block(generator), {"tokens": tokens}, options.threads)
    image = generator.standard_normal((1, 3, _SIDE, _SIDE), np.float32)
    _race_fused(_convolutional_network(generator), {"image": image}, options.threads)
