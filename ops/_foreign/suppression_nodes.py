"""The parts of the standard forms that suppress boxes. A score of -inf marks what is no candidate."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ort_lite import Builder


def check_opset(graph: Builder) -> None:
    if graph.opset < 11:
        raise NotImplementedError(f"its standard form needs opset 11, to which `repair` converts opset {graph.opset}")


def unsqueezed(graph: Builder, x: Any, axis: int) -> Any:
    return graph.call("Unsqueeze", x, [axis]) if graph.opset >= 13 else graph.call("Unsqueeze", x, axes=[axis])


def counts(graph: Builder, mask: Any) -> Any:
    """Along the second axis, which stays."""
    ones = graph.call("Cast", mask, to=np.int32)
    return graph.call("ReduceSum", ones, [1]) if graph.opset >= 13 else graph.call("ReduceSum", ones, axes=[1])


def smaller(graph: Builder, one: Any, other: Any) -> Any:
    """Min takes integers only from opset 12."""
    return graph.call("Where", graph.call("Less", one, other), one, other)


def sizes(graph: Builder, x: Any, *axes: int) -> Any:
    return graph.call("Gather", graph.call("Shape", x), np.array(axes))


def class_numbers(graph: Builder, scores: Any) -> Any:
    return graph.call("Range", np.int64(0), graph.call("Gather", graph.call("Shape", scores), np.int64(2)), np.int64(1))


def with_class_axis(graph: Builder, boxes: Any) -> Any:
    """``[images, anchors, 1 or classes, 4]``, whichever rank they have."""
    if (dims := graph.spec(boxes).dims) is None:
        return graph.call("Reshape", boxes, [0, 0, -1, 4])
    return boxes if len(dims) == 4 else unsqueezed(graph, boxes, 2)


def halves(graph: Builder, boxes: Any) -> tuple[Any, Any]:
    return graph.call("Slice", boxes, [0], [2], [-1]), graph.call("Slice", boxes, [2], [4], [-1])


def candidates(graph: Builder, scores: Any, passes: Any, background: int) -> Any:
    """The scores ``[images, anchors, classes]`` that pass and are not the background's."""
    if background >= 0:
        is_background = graph.call("Equal", class_numbers(graph, scores), background)
        passes = graph.call("And", passes, graph.call("Not", is_background))
    return graph.call("Where", passes, scores, -np.inf)


def best(graph: Builder, scores: Any, most: Any, axis: int = 1) -> list[Any]:
    """At most so many scores, best first, and their positions."""
    count = smaller(graph, sizes(graph, scores, axis), most)
    # With no rows it asks for none: the TopK of ONNX Runtime 1.24 would divide by zero.
    return graph.call("TopK", scores, smaller(graph, count, graph.call("Size", scores)), axis=axis)


def picked_boxes(graph: Builder, boxes: Any, positions: Any) -> Any:
    """For each row of ``positions``, those among that row's boxes."""
    call = graph.call
    corners = call("Add", call("Mul", unsqueezed(graph, positions, 2), 4), np.arange(4))
    picked = call("GatherElements", call("Flatten", boxes), call("Flatten", corners), axis=1)
    return call("Reshape", picked, call("Shape", corners))


def boxes_and_labels(graph: Builder, boxes: Any, scores: Any, positions: Any) -> tuple[Any, Any]:
    """Those that belong to flat positions among each image's scores."""
    call, classes, per_anchor = graph.call, sizes(graph, scores, 2), sizes(graph, boxes, 2)
    anchor, label = call("Div", positions, classes), call("Mod", positions, classes)
    rows = call("Add", call("Mul", anchor, per_anchor), call("Mod", label, per_anchor))
    return picked_boxes(graph, boxes, rows), label


def survivors(graph: Builder, boxes: Any, scores: Any, by_class: Any, most: int, threshold: float) -> Any:
    """The scores of those boxes that no better one overlaps by more than the threshold.

    ``by_class`` has the same scores as ``[rows, classes, boxes]``.
    """
    settings = np.array([most]), np.array([min(threshold, 1)], np.float32), np.array([-np.inf], np.float32)
    chosen = graph.call("Gather", graph.call("NonMaxSuppression", boxes, by_class, *settings), [0, 2], axis=1)
    return graph.call("ScatterND", nothing_like(graph, scores), chosen, graph.call("GatherND", scores, chosen))


def suppressed_by_class(graph: Builder, boxes: Any, table: Any, limit: int, suppress: Callable[[Any, Any], Any]) -> Any:
    """Each image's scores as one row, without those that are removed.

    ``suppress`` gets the best boxes and their scores, with a row for each class of each image, and returns the scores.
    """
    call = graph.call
    passing = call("Reshape", counts(graph, call("Greater", table, -np.inf)), [-1])
    longest = call("Cast", call("ReduceMax", call("Concat", passing, np.ones(1, np.int32), axis=0)), to=np.int64)
    score, anchor = best(graph, call("Transpose", table, perm=[0, 2, 1]), smaller(graph, longest, limit), axis=2)
    classes = unsqueezed(graph, class_numbers(graph, table), 1)
    position = call("Flatten", call("Add", call("Mul", anchor, sizes(graph, table, 2)), classes))
    box, _ = boxes_and_labels(graph, boxes, table, position)
    score = call("Flatten", score, axis=2)
    score = suppress(call("Reshape", box, call("Concat", call("Shape", score), [4], axis=0)), score)
    nothing = nothing_like(graph, call("Flatten", table))
    return call("ScatterElements", nothing, position, call("Reshape", score, call("Shape", position)), axis=1)


def subgraph(text: str, prefix: str) -> Any:
    """From ONNX's text format. The prefix keeps its values' names apart from those of the model around it."""
    import onnx.compose
    import onnx.parser

    return onnx.compose.add_prefix_graph(onnx.parser.parse_graph(text), prefix)


def nothing_like(graph: Builder, scores: Any) -> Any:
    return graph.call("Expand", np.float32(-np.inf), graph.call("Shape", scores))


def padded(graph: Builder, rows: Any, is_found: Any, length: int, fill: int, rank: int = 2) -> Any:
    """``rows`` made ``length`` long, with ``fill`` wherever nothing is found."""
    found = graph.call("Where", is_found if rank == 2 else unsqueezed(graph, is_found, 2), rows, fill)
    missing = graph.call("Sub", [length], sizes(graph, rows, 1))
    return graph.call("Pad", found, graph.call("Mul", missing, np.eye(2 * rank, dtype=np.int64)[rank + 1]), fill)
