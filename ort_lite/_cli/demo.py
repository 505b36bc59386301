"""``ort-lite demo``."""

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


def demo(options: Namespace) -> None:
    generator = np.random.default_rng(0)
    head = _detection_head(generator)
    session = InferenceSession(head, quiet_options(), threads=options.threads)
    rows = ((node.op_type, node.path) for node in session.custom_nodes())
    print_table("A detection head with every built-in operator", ["operator", "path"], rows)
    _race(graphs.lower(head).model, session, _inputs(generator), "ort-lite", options.threads)

    block = _transformer_block(generator)
    session = InferenceSession(block, quiet_options(), threads=options.threads, fuse=True)
    regions = session.custom_nodes()
    replaced = sum(len(region.replaced) for region in regions)
    print(f"A transformer block, with {replaced} nodes fused into {len(regions)} regions\n")
    feeds = {"tokens": generator.standard_normal((_TOKENS, _FEATURES), np.float32)}
    _race(block, session, feeds, "fused", options.threads)
