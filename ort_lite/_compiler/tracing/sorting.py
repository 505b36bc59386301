"""``sort``, ``argsort`` and their relatives. Every sort is stable, whatever its ``kind``, and a partition is a sort."""

from typing import Any

import numpy as np

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.expressions import Size
from ort_lite._compiler.program.steps import INT64, Step
from ort_lite._compiler.routines import sorting
from ort_lite._compiler.routines.search import sorts_before
from ort_lite._compiler.tracing import barriers, shapes
from ort_lite._compiler.tracing.array import Array, as_array, new
from ort_lite._compiler.tracing.assumptions import assumptions
from ort_lite._compiler.tracing.claims import at_least, equal
from ort_lite._compiler.tracing.dispatch import implements
from ort_lite._compiler.tracing.gathers import take_along_axis
from ort_lite._compiler.tracing.numbers import as_size, python_type_of
from ort_lite._compiler.tracing.views import moveaxis, with_axis

_LONGEST_NETWORK = 8  # an axis of a fixed size up to this is sorted by formulas, which fuse with their neighbours


def sorted_window(rows: Step, start: Size, count: Size, gives_positions: bool = False) -> Step:
    """The values or positions that a sort along the last axis would put at ``start : start + count``."""
    is_negated = isinstance(rows, steps.Map) and rows.function is np.negative
    (window,) = barriers.routine(
        sorting.sort_rows,
        [rows.source if is_negated else rows],
        [(INT64 if gives_positions else rows.dtype, (*rows.shape[:-1], count))],
        (rows.shape[-1], start, count),
        gives_positions=gives_positions,
        is_negated=is_negated,
        is_whole=count == rows.shape[-1],
    )
    return window


def _by_network(x: Array, axis: int, length: int, gives_positions: bool) -> Step:
    """Only neighbours swap, which keeps ties in their order."""
    keys: list[Any] = [new(steps.slice_of(x.step, axis, at, 1)) for at in range(length)]
    places: list[Any] = [np.full_like(keys[0], at, np.int32) for at in range(length)]
    for turn in range(length):
        for at in range(turn % 2, length - 1, 2):
            swaps = sorts_before(keys[at + 1], keys[at])
            for items in (keys, places) if gives_positions else (keys,):
                one, other = items[at : at + 2]
                items[at : at + 2] = np.where(swaps, other, one), np.where(swaps, one, other)
    parts = [place.astype(INT64) for place in places] if gives_positions else keys
    return steps.concatenate([part.step for part in parts], axis)


def _sorted(x: Array, axis: int, gives_positions: bool) -> Array:
    length = x.sizes[axis]
    if isinstance(length, int) and 0 < length <= _LONGEST_NETWORK:
        return new(_by_network(x, axis, length, gives_positions))
    rows = new(sorted_window(moveaxis(x, axis, -1).step, 0, length, gives_positions))
    return new(moveaxis(rows, -1, axis).step, gives_positions or x.is_row_major)


@implements(np.sort, on_data=True)
def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Array:
    np.sort([], kind=kind, stable=stable)  # for numpy's errors
    return _sorted(*with_axis(a, axis), gives_positions=False)


@implements(np.argsort, on_data=True)
def argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Array:
    np.sort([], kind=kind, stable=stable)
    return _sorted(*with_axis(np.atleast_1d(as_array(a)), axis), gives_positions=True)


def _partitioned(gives_positions: bool, a: Any, kth: Any, axis: Any, kind: Any) -> Array:
    np.partition([0], 0, kind=kind)
    (x, axis), wanted, known = with_axis(a, axis), as_array(kth), assumptions()
    if wanted.dtype.kind not in "iu":
        raise TypeError("Partition index must be integer")
    if wanted.ndim > 1:
        raise ValueError("kth array must have dimension <= 1")
    length, message = x.sizes[axis], "kth(={}) out of bounds ({})"
    if python_type_of(kth) is int:
        position, is_empty = as_size(kth), equal(x.step.count, 0)
        for inside in (at_least(position, -length), at_least(length - 1, position)):
            known.require(inside | is_empty, ValueError, message, position, length)
    else:
        signed = wanted.astype(INT64)
        farthest = np.maximum(signed, ~signed).max(initial=-1)
        known.check(((farthest < x.shape[axis]) | (x.size == 0)).step, ValueError, "kth is out of bounds ({})", length)
    return _sorted(x, axis, gives_positions)


implements(np.partition, on_data=True)(
    lambda a, kth, axis=-1, kind="introselect": _partitioned(False, a, kth, axis, kind)
)
implements(np.argpartition, on_data=True)(
    lambda a, kth, axis=-1, kind="introselect": _partitioned(True, a, kth, axis, kind)
)


@implements(np.lexsort, on_data=True)
def lexsort(keys: Any, axis: int = -1) -> Any:
    if isinstance(keys, Array) and keys.ndim in (1, 2):
        shapes.one_axis(axis, 1)
        assumptions().require(at_least(keys.sizes[0], 1), TypeError, "need sequence of keys with len > 0 in lexsort")
        return order_of_columns(keys) if keys.ndim == 2 else as_array(np.int64(0))[()]
    first, *others = map(as_array, keys)
    if not first.sizes:  # each key is one number
        return as_array(np.int64(0))[()]
    order = argsort(first, axis)
    for key in others:
        fitted = new(shapes.require_shape(key.step, first.sizes, ValueError, "all keys need to be the same shape"))
        order = take_along_axis(order, argsort(take_along_axis(fitted, order, axis), axis), axis)
    return order


def order_of_columns(keys: Array) -> Array:
    """The last row decides most."""
    count, length = keys.sizes
    (order,) = barriers.routine(sorting.lexsort, [keys.step], [(INT64, (length,))], (length, count))
    return new(order)
