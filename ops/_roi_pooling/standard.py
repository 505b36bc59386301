"""MaxRoiPool for every floating type. The runtime has it for float32 alone."""

from typing import Any

import numpy as np

from ort_lite import Builder


def max_roi_pool(graph: Builder, maps: Any, rois: Any, **attributes: Any) -> Any:
    """``maps`` has its channels first, and ``rois`` is float32. A NaN or -inf counts as the least finite number."""
    dtype = graph.spec(maps).dtype
    if dtype == np.float16:
        maps = graph.call("Cast", maps, to=np.float32)
    least = np.array(np.finfo(dtype).min, np.promote_types(dtype, np.float32))
    # The runtime's Where keeps a -0 only in its last input, and its optimizer would swap them after a Not.
    is_least = graph.call("Xor", graph.call("Greater", maps, least), np.array(True))
    maps = graph.call("Where", is_least, least, maps)
    if dtype == np.float64:
        return _pool_ranks(graph, maps, rois, attributes)
    pooled = graph.call("MaxRoiPool", maps, rois, **attributes)
    return pooled if dtype == np.float32 else graph.call("Cast", pooled, to=dtype)


def _pool_ranks(graph: Builder, maps: Any, rois: Any, attributes: dict[str, Any]) -> Any:
    """Pools each cell's rank in its plane, which float32 holds, and looks the winners up. An empty bin gives rank 0."""
    shape, planes = graph.call("Shape", maps), graph.call("Flatten", maps, axis=2)
    cells = graph.call("Slice", graph.call("Shape", planes), [1], [2])
    ascending, order = graph.call("TopK", planes, cells, largest=0, outputs=2)
    _, ranks = graph.call("TopK", order, cells, largest=0, outputs=2)
    ranks = graph.call("Reshape", graph.call("Cast", graph.call("Add", ranks, 1), to=np.float32), shape)
    winners = graph.call("Cast", graph.call("MaxRoiPool", ranks, rois, **attributes), to=np.int64)

    table = graph.call("Reshape", graph.call("Pad", ascending, [0, 1, 0, 0]), [-1])
    row_length = graph.call("Add", graph.call("Gather", cells, np.array(0)), 1)
    starts = graph.call("Range", 0, graph.call("Size", table), row_length)
    starts = graph.call("Reshape", starts, graph.call("Concat", graph.call("Slice", shape, [0], [2]), [1, 1], axis=0))
    images = graph.call("Cast", graph.call("Gather", rois, np.array(0), axis=1), to=np.int64)
    return graph.call("Gather", table, graph.call("Add", graph.call("Gather", starts, images), winners))
