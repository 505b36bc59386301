"""Operators that sort."""

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ort_lite.graphs._definitions.arrays import along, require
from ort_lite.graphs._definitions.calls import DTypes
from ort_lite.graphs._definitions.node import Node
from ort_lite.graphs._definitions.sizes import only_number
from ort_lite.graphs._definitions.table import Size, Tensor, defines


@defines("TopK", sizes=(1,), outputs=(0, 1))
def _top_k(x: Tensor, counts: list[Size], *, axis: int = -1, largest: int = 1) -> list[Tensor]:
    """As in the runtime, NaN is the largest, and of equal elements the earlier comes first. It always sorts."""
    axis, count = normalize_axis_index(axis, x.ndim), only_number(counts, "k")
    size = x.shape[axis]
    for holds in (count >= 0, count <= size):
        require(holds, "k is {}, but must be from 0 to {}", count, size)
    if largest and isinstance(count, int) and count == 1:
        places = np.argmax(x, axis, keepdims=True)
    elif largest:
        rising = np.argsort(np.flip(x, axis), axis, stable=True)
        places = size - 1 - np.flip(rising[along(axis, slice(size - count, size))], axis)
    else:
        places = np.argsort(x, axis, stable=True)[along(axis, slice(count))]
    return [np.take_along_axis(x, places, axis), places]


def _has_an_axis(node: Node, dtypes: DTypes) -> str | None:
    return "it has an axis" if "axis" in node.given else None


@defines("Unique", outputs=range(4), compiles_unless=_has_an_axis)
def _unique(x: Tensor, *, axis: int | None = None, sorted: int = 1, node: Node) -> list[Tensor]:
    """Gives the elements, where each first occurs, which of them each of the input's is, and their counts."""
    items = x.astype(str) if x.dtype == object else x  # numpy takes no axis for an array of objects
    if sorted and node.output_count == 1:
        return [np.unique(items, axis=axis).astype(x.dtype)]
    _, firsts, inverse, counts = np.unique(items, True, True, True, axis)
    if not sorted:
        order = np.argsort(firsts)
        firsts, inverse, counts = firsts[order], np.argsort(order)[inverse], counts[order]
    return [np.take(x, firsts, axis), firsts, inverse.ravel(), counts][: node.output_count]
