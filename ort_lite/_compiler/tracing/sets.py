"""``unique``, and the operations on sets. Equal elements are neighbours once they are sorted."""

import math
from typing import Any

import numpy as np

from ort_lite._compiler.program import steps
from ort_lite._compiler.tracing import shapes
from ort_lite._compiler.tracing.array import Array, as_array, new
from ort_lite._compiler.tracing.assumptions import assumptions
from ort_lite._compiler.tracing.dispatch import implements
from ort_lite._compiler.tracing.selection import taken, true_positions
from ort_lite._compiler.tracing.sorting import argsort, order_of_columns, sort
from ort_lite._compiler.tracing.views import moveaxis, ravel


@implements(np.unique, on_data=True)
def _unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    x = as_array(ar)
    along = 0 if axis is None else shapes.one_axis(axis, x.ndim)
    items = ravel(x) if axis is None else moveaxis(x, along, 0)
    length = items.sizes[0]
    if items.ndim == 1:
        order = argsort(items)
    else:
        order = order_of_columns(new(steps.reshape(items.step, (length, math.prod(items.sizes[1:])))).T[::-1])
    is_plain = items.ndim == 1 and not return_index and not return_inverse
    ordered = sort(items) if is_plain else new(taken(items.step, 0, order.step))
    is_first = _differs_from_previous(ordered, equal_nan and items.ndim == 1)
    firsts = true_positions(is_first.step)
    results: list[Any] = [new(moveaxis(new(taken(ordered.step, 0, firsts)), 0, along).step)]
    if return_index:
        results.append(new(taken(order.step, 0, firsts)))
    if return_inverse:
        numbers = (is_first.cumsum() - 1).step
        inverse = steps.update(steps.unwritten((length,), steps.INT64), order.step, numbers)
        results.append(new(steps.reshape(inverse, x.sizes if axis is None else (length,))))
    if return_counts:
        edges = steps.concatenate([firsts, steps.reshape(steps.size_value(length), (1,))], 0)
        results.append(new(steps.slice_of(edges, 0, 1, firsts.count)) - new(firsts))
    return tuple(results) if len(results) > 1 else results[0]


def _differs_from_previous(items: Array, equal_nan: bool) -> Array:
    pairs = assumptions().larger(items.sizes[0] - 1, 0)
    lead = items.sizes[0] - pairs
    earlier, later = (new(steps.slice_of(items.step, 0, start, pairs)) for start in (0, lead))
    differs = (earlier != later) & ~np.isnan(earlier) if equal_nan else earlier != later
    differs = differs.any(tuple(range(1, items.ndim)))
    return new(steps.concatenate([steps.broadcast(steps.constant(True), (lead,)), differs.step], 0))


implements(np.unique_values, on_data=True)(lambda x: _unique(x, equal_nan=False))


def _implement_named(function: Any) -> None:
    """Its result is a named tuple, whose fields say what it holds."""
    kind = type(function([0]))
    options = [name in kind._fields for name in ("indices", "inverse_indices", "counts")]
    implements(function)(lambda x: kind(*_unique(x, *options, equal_nan=False)))


for _function in (np.unique_all, np.unique_counts, np.unique_inverse):
    _implement_named(_function)

implements(np.union1d, on_data=True)(lambda ar1, ar2: _unique(np.concatenate([ravel(ar1), ravel(ar2)])))


@implements(np.intersect1d, on_data=True)
def _intersect1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    both = sort(np.concatenate([ravel(x) if assume_unique else _unique(x) for x in (ar1, ar2)]))
    return both[~_differs_from_previous(both, equal_nan=False)]


@implements(np.setdiff1d, on_data=True)
def _setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    kept = ravel(ar1) if assume_unique else _unique(ar1)
    return kept[np.isin(kept, ar2, invert=True)]
